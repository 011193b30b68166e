"""Turns a sweep's blame into findings."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from hva.diagnose.table import blames_the_machine, finding
from hva.fleet.matrix import REFERENCES, BadPort, Pair, PairMatrix, PairResult, Port, assign_blame, fold_ports
from hva.fleet.planner import PairSchedule
from hva.model.fleet import Flow
from hva.model.parts import THE_FABRIC, Part, one_of
from hva.model.result import Finding, Severity
from hva.views.text import first_few

# What a port does, with `send` or `receive` for the verb; and what happens on a path.
_WORDS: dict[Flow, tuple[str, str]] = {
    "lost": ("doesn't {verb} packets", "packets are lost"),
    "large-lost": ("doesn't {verb} large packets", "large packets are lost"),
    "corrupt": ("{verb}s wrong data", "data arrives wrong"),
    "lossy": ("loses some of the packets that it {verb}s", "some packets are lost"),
    "slow": ("{verb}s slowly", "transfers are slow"),
}
# More failed paths than this on one rail are the rail's.
_PATHS_NAMED = 8
_BETWEEN_HEALTHY_PORTS = ("path-between-good-ports", "rails-not-routed")
# Hosts that are launched or started together have these in common, so one host's diagnosis holds for all that fail.
_OF_MANY_HOSTS = ("efa-security-group", "slingshot-no-service", "slingshot-vni-mismatch")


class Attribution(NamedTuple):
    """A finding, and the failed pair tests that it accounts for."""

    finding: Finding
    # The ports for which the check counts as failed.
    ports: Collection[Port]
    # The pairs that failed, the best one to diagnose first. A bad port is the first of its pairs.
    pairs: Sequence[Pair] = ()


def path_attributions(matrix: PairMatrix, reasons: Mapping[Pair, str]) -> list[Attribution]:
    """Accounts for every pair test that failed. `reasons` holds what a port reported of a partner."""
    blame, words = assign_blame(matrix), _Wording(matrix, reasons)
    sizes = Counter(port.host for port, results in matrix.results.items() if results)
    found: list[Attribution] = []
    by_host: dict[str, list[BadPort]] = {}
    for bad in blame.bad_ports:
        by_host.setdefault(bad.port.host, []).append(bad)
    for host, bad_ports in by_host.items():
        whole = len(bad_ports) == sizes[host] > 1
        found += [words.of_host(bad_ports)] if whole else map(words.of_port, bad_ports)
    by_hosts: dict[tuple[str, ...], list[list[Port]]] = {}
    for ports in blame.inseparable:
        by_hosts.setdefault(tuple(sorted(port.host for port in ports)), []).append(ports)
    for hosts, sets in by_hosts.items():
        if len(sets) > 1 and all(sizes[host] == len(sets) for host in hosts):
            whole_hosts = [Part("host", port.host) for port in sets[0]]
            found.append(words.of_set(whole_hosts, [port for ports in sets for port in ports]))
        else:
            found += [words.of_set([port.part for port in ports], ports) for ports in sets]
    return found + [words.of_paths(part, pairs) for part, pairs in _name_paths(blame.paths, matrix)]


def _name_paths(paths: Sequence[Pair], matrix: PairMatrix) -> Iterator[tuple[Part, list[Pair]]]:
    """Names paths by their rail or their switches where two ports a rail can't explain them, else by their ends."""
    by_rail: dict[str, list[Pair]] = {}
    by_groups: dict[tuple[str, ...], list[Pair]] = {}
    by_ends: list[Pair] = []
    for one, other in paths:
        if any(each.partner == other and "corrupt" in (each.sent, each.received) for each in matrix.failures[one]):
            by_ends.append((one, other))  # A switch that damages a packet has it dropped.
        elif one.is_beside(other):
            by_rail.setdefault(one.rail, []).append((one, other))
        else:
            by_groups.setdefault(tuple(sorted((one.group, other.group))), []).append((one, other))
    shared = [(Part("rail", device=rail), pairs) for rail, pairs in by_rail.items() if len(pairs) > _PATHS_NAMED]
    by_ends += [pair for pairs in by_rail.values() if len(pairs) <= _PATHS_NAMED for pair in pairs]
    while by_groups:
        ((group, count),) = Counter(group for groups in by_groups for group in groups).most_common(1)
        ends = [groups for groups in by_groups if group in groups]
        part = one_of(Part("switch", device=each) for each in (ends[0] if count == 1 else [group]))
        shared.append((part, [pair for groups in ends for pair in by_groups.pop(groups)]))
    for part, pairs in shared:
        rails = {one.rail for one, _ in pairs}
        if not all(_few_ports_explain([pair for pair in pairs if pair[0].rail == rail]) for rail in rails):
            yield part, pairs
        else:
            by_ends += pairs
    yield from ((_either(pair), [pair]) for pair in by_ends)


def _few_ports_explain(pairs: Sequence[Pair], most: int = REFERENCES - 1) -> bool:
    """Returns whether some `most` ports are, between them, in all the pairs."""
    if not pairs or not most:
        return not pairs
    return any(_few_ports_explain([pair for pair in pairs if port not in pair], most - 1) for port in pairs[0])


def _either(ports: Iterable[Port]) -> Part:
    return one_of(port.part for port in ports)


class _Wording:
    """Says what the pair tests showed. The cause that it gives is the fallback, for where no diagnosis finds one."""

    def __init__(self, matrix: PairMatrix, reasons: Mapping[Pair, str]) -> None:
        self._matrix, self._reasons = matrix, reasons

    def of_port(self, bad: BadPort) -> Attribution:
        pairs = self._pairs_of(bad)
        summary = f"{bad.port.nic} {self._directions(pairs)}{' at times' * bad.intermittent}"
        if bad.references:
            summary += f", with {first_few(bad.references)}, which passed with other ports afterwards"
        found = self._attribution("port-fails-with-all", bad.port.part, summary, [bad.port], pairs)
        ruled_out = ("the ports at the other end, which work with others",) if bad.references else ()
        return found._replace(finding=replace(found.finding, ruled_out=ruled_out))

    def of_host(self, bad_ports: Sequence[BadPort]) -> Attribution:
        ports, pairs = [bad.port for bad in bad_ports], [pair for bad in bad_ports for pair in self._pairs_of(bad)]
        summary = f"on all its {len(ports)} ports the host {self._directions(pairs)}, with partners that are healthy"
        return self._attribution("port-fails-with-all", Part("host", ports[0].host), summary, ports, pairs)

    def of_set(self, parts: Sequence[Part], ports: Sequence[Port]) -> Attribution:
        pairs = [(port, each.partner) for port in ports for each in self._matrix.recent_failures(port)]
        shared = len({port.group for port in ports}) == 1 and ports[0].group
        switch = Part("switch", device=ports[0].group) if shared else None
        summary = (
            f"{self._fate(pairs)}, and too few healthy ports are beside {fold_ports(ports)}, so the tests "
            f"can't separate them from {'each other, or from ' if ports[1:] else ''}{switch or 'the fabric between'}"
        )
        part = one_of([*parts, switch] if switch and not parts[1:] else parts)
        return self._attribution("ports-inseparable", part, summary, ports, pairs)

    def of_paths(self, part: Part, pairs: Sequence[Pair]) -> Attribution:
        between = first_few([f"{one} with {other}{_switches(one, other)}" for one, other in pairs])
        at_times = any(other in self._matrix.former_partners(one) for one, other in pairs)
        summary = f"{self._fate(pairs)}{' at times' * at_times} between ports that pass with others: {between}"
        ports = {port for pair in pairs for port in pair}
        return self._attribution("path-between-good-ports", part, summary, ports, pairs)

    def _pairs_of(self, bad: BadPort) -> list[Pair]:
        """Returns its failed pairs: the latest first, since a port that was dying may have failed only in part."""
        partners = bad.references or [each.partner for each in self._matrix.failures.get(bad.port, ())]
        in_order = sorted(partners, key=self._matrix.healthy.__contains__)[::-1]
        return [(bad.port, partner) for partner in in_order]

    def _attribution(
        self, cause: str, part: Part, summary: str, ports: Collection[Port], pairs: Sequence[Pair]
    ) -> Attribution:
        ways = (way for pair in pairs for way in (pair, pair[::-1]))
        said = next((f"; {way[0]} reported: {self._reasons[way]}" for way in ways if way in self._reasons), "")
        return Attribution(finding(cause, part, summary + said, "observed"), ports, pairs)

    def _failures(self, pairs: Iterable[Pair]) -> list[PairResult]:
        return [each for one, other in pairs for each in self._matrix.failures.get(one, ()) if each.partner == other]

    def _fate(self, pairs: Sequence[Pair]) -> str:
        flows = _shown(flow for each in self._failures(pairs) for flow in (each.sent, each.received))
        return " or ".join(_WORDS[flow][1] for flow in flows) or "no transfer completes"

    def _directions(self, pairs: Sequence[Pair]) -> str:
        """Says what the first port of each pair does."""
        failures = self._failures(pairs)
        sent, received = _shown(each.sent for each in failures), _shown(each.received for each in failures)
        clauses = []
        # Judged over both directions, since a dead one loses the other's acknowledgements too.
        for flow in _shown(sent + received):
            words = _WORDS[flow][0]
            if verbs := ["send"] * (flow in sent) + ["receive"] * (flow in received):
                clauses.append(words.format(verb=("s or " if "{verb}s" in words else " or ").join(verbs)))
        return ", and ".join(clauses) or "completes no transfer"


def _switches(one: Port, other: Port) -> str:
    return "" if one.is_beside(other) else f" (from {one.group} to {other.group})"


def _shown(flows: Iterable[Flow]) -> list[Flow]:
    """Returns the ways of failing that are worth a mention. A port that has died may have failed in part first."""
    seen = set(flows)
    return [flow for flow in _WORDS if flow in seen and not (flow in ("large-lost", "lossy") and "lost" in seen)]


def with_cause(attribution: Attribution, diagnosed: Finding) -> list[Finding]:
    """Joins the part that the sweep has found with the cause that the diagnosis of its first pair has found."""
    own, ports, pair = attribution.finding, attribution.ports, attribution.pairs[0]
    hosts = {port.host for port in ports}
    named = [port for port in pair if port.part in diagnosed.parts]
    if diagnosed.cause in _OF_MANY_HOSTS and own.cause == "ports-inseparable" and len(hosts) > 2:
        summary = f"{fold_ports(ports)} all fail; on {pair[0].host}, {diagnosed.summary}"
        return [finding(diagnosed.cause, one_of(own.parts), summary, diagnosed.evidence)]
    if len(named) == 2:
        # Among many hosts `path-dead` says no more than the sweep does, whose remedy names the switches.
        if diagnosed.cause == "path-dead" and (own.cause in _BETWEEN_HEALTHY_PORTS or len(hosts) > 2):
            return [own]
    elif not hosts.issuperset(part.host for part in diagnosed.parts) or not set(named).issubset(ports):
        return [own, diagnosed]  # The reference port has broken since.
    elif not blames_the_machine(diagnosed) and len(hosts) <= 2:
        return [diagnosed]
    elif len(hosts) > 1 or (len(ports) > 1 and own.parts[1:]):
        return [diagnosed] if set(ports) == set(pair) else [own, diagnosed]
    summary = f"{own.summary}; {diagnosed.summary}"
    ruled_out = (*own.ruled_out, *diagnosed.ruled_out)
    return [
        replace(diagnosed, part=own.part, parts=own.parts, severity=own.severity, summary=summary, ruled_out=ruled_out)
    ]


def retransmission_findings(matrix: PairMatrix, warnings: Mapping[Pair, Finding]) -> list[Finding]:
    """Puts slight loss on the port that has it with all its partners, and else on its path."""
    partners: dict[Port, set[Port]] = {}
    for pair in warnings:
        for port, partner in (pair, pair[::-1]):
            partners.setdefault(port, set()).add(partner)
    always = {
        port
        for port, some in partners.items()
        if len(some) > 1 and port in matrix.results and some.issuperset(matrix.former_partners(port))
    }
    by_part: dict[Part, Finding] = {}
    for pair, warning in warnings.items():
        by_part.setdefault(_either(sorted(always.intersection(pair) or pair)), warning)
    if len(by_part) > _PATHS_NAMED:
        example = next(iter(warnings.values())).summary
        summary = f"{len(warnings)} pairs of {fold_ports(partners)} send packets again; for example, {example}"
        return [finding("packet-loss", THE_FABRIC, summary, "observed", severity="warning")]
    return [finding(each.cause, part, each.summary, "observed", severity="warning") for part, each in by_part.items()]


def gpu_attributions(schedule: PairSchedule, reasons: Mapping[Pair, str]) -> Iterator[Attribution]:
    for port, record in schedule.gpus.items():
        failed = record.broken or list(record.failed)
        partners = list(dict.fromkeys(partner for direction in failed for partner in record.failed[direction]))
        if not partners:
            continue
        verbs = " or ".join({"send": "send from", "receive": "receive into"}[direction] for direction in failed)
        can = "can't" if record.broken else "at times can't"
        said = reasons.get((port, partners[0]), "")
        summary = f"{port.nic} {can} {verbs} the GPU's memory, with {first_few(partners)}; host memory works: {said}"
        others = () if record.broken else (port, *partners)
        part = one_of([Part("gpu", port.host, port.gpu), *(each.part for each in others)])
        yield Attribution(finding("gpudirect-broken", part, summary, "observed"), [port], [(port, partners[0])])


def crossing_attributions(schedule: PairSchedule, reasons: Mapping[Pair, str]) -> Iterator[Attribution]:
    """Names two rails if they never reached each other, and else both ends of each pair that failed."""
    tried: dict[tuple[str, ...], list[Pair]] = {}
    for pair in schedule.crossings:
        if schedule.matrix.healthy.issuperset(pair):
            tried.setdefault(tuple(sorted(port.rail for port in pair)), []).append(pair)
    for rails, pairs in tried.items():
        failed = [pair for pair in pairs if schedule.crossings[pair] != ("works", "works")]
        whole = (failed == pairs and len(pairs) > 1) or len(failed) > _PATHS_NAMED
        both_rails = one_of(Part("rail", device=rail) for rail in rails)
        for part, some in [(both_rails, failed)] if whole else [(_either(pair), [pair]) for pair in failed]:
            one, other = some[0]
            summary = (
                f"{len(failed)} of {len(pairs)} pair(s) between these rails failed, although each port passes on "
                f"its own rail; {one} with {other}: {reasons.get((one, other)) or reasons.get((other, one))}"
            )
            ports = {port for pair in some for port in pair}
            yield Attribution(finding("rails-not-routed", part, summary, "observed"), ports, some)


def speed_findings(schedule: PairSchedule, link_share: float, severity: Severity) -> list[Finding]:
    """Compares each port with the fleet, and then with its link, which alone shows a fleet that is slow throughout."""
    speeds = schedule.speeds
    matrix, usual = speeds.matrix(schedule.matrix.last_pass), speeds.usual()
    reasons = {
        way: f"{each.rate:.4g} GB/s, against the fleet's {usual[each.kind][0]:.4g}"
        for pair, forth, back in speeds.tests
        for way, each in ((pair, forth), (pair[::-1], back))
        if each.kind in usual and each.rate < usual[each.kind][1]
    }
    slower = path_attributions(matrix, reasons)
    rates = {port: speeds.of(port) for port in matrix.results}
    shares = {port: each.rate / each.link for port, each in rates.items() if each.link}
    short = [port for port, share in shares.items() if share < link_share]
    if 2 * len(short) > len(shares) and len(short) > 2:
        share = median(shares[port] for port in short)
        text = f"{len(short)} of {len(shares)} ports are slow, and reach {share:.0%} of their links' rate"
        slow = {replace(THE_FABRIC, device="the fleet"): text}
    else:
        named = {port for each in slower for port in each.ports} - matrix.healthy
        slow = {
            port.part: f"{port.nic} reaches {rates[port].rate:.4g} GB/s, {shares[port]:.0%} of its link's rate"
            for port in short
            if port not in named
        }
    return [
        *(_as_cause("slower-than-siblings", each.finding, severity) for each in slower),
        *(finding("slow-for-its-link", part, text, "observed", severity=severity) for part, text in slow.items()),
    ]


def _as_cause(cause: str, found: Finding, severity: Severity) -> Finding:
    return finding(cause, one_of(found.parts), found.summary, found.evidence, severity=severity)
