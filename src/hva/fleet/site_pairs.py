"""Runs a site's check of two ranks across a fleet, and finds the ranks that it fails for.

The ranks of a rail form rings, so each runs the check once in each role, with two different partners.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import product

from msgspec.structs import replace

from hva.diagnose.table import SITE_CODE_FAILED, finding
from hva.fleet.place import ports_of
from hva.gate.judge import reduce_outcomes
from hva.gate.plan import Step
from hva.model.facts import RankSlot
from hva.model.parts import Part, one_of
from hva.model.result import Result
from hva.placement.fabric import rail_at
from hva.runner.execute import Executor
from hva.runner.jobs import Runs, run_groups
from hva.runner.report import UNEXPLAINED
from hva.runner.state import Layout

Pair = tuple[RankSlot, RankSlot]
Outcomes = Mapping[Pair, Sequence[Result]]

# How many rounds may follow the ring. Failures that are still unexplained then name both their ranks.
_RETEST_ROUNDS = 4


def run_site_pairs(executor: Executor, step: Step, unfit: Collection[RankSlot]) -> Runs:
    """Returns each slot's result. A rank passes once it has passed in both roles. `unfit` have a bad port."""
    layout, spec = executor.state.layout, replace(step.spec, group="pair")
    outcomes: dict[Pair, Sequence[Result]] = {}

    def run(pairs: Sequence[Pair]) -> None:
        for _ in range(layout.settings.repeat):
            pairs = [pair for pair in pairs if not _failed(outcomes.get(pair, ()))]
            results = run_groups(executor.session, spec, pairs)
            for pair in pairs:
                outcomes[pair] = [results[slot] for slot in pair]
                executor.tally.add({slot: results[slot] for slot in pair}, paired=True)

    def of_live_hosts() -> Outcomes:
        lost = executor.session.lost
        return {pair: results for pair, results in outcomes.items() if not any(slot.host in lost for slot in pair)}

    rings = _rings(layout, step, unfit if "nic" in spec.parts else ())
    for pairs in _ring_rounds(rings):
        run(pairs)
    for _ in range(_RETEST_ROUNDS):
        run(
            _retests(
                [[slot for slot in ring if slot.host not in executor.session.lost] for ring in rings], of_live_hosts()
            )
        )
    results = _judge(layout, step, of_live_hosts())
    unpaired = {slot: Result("na", "no healthy partner was found for it", slot.rank) for slot in step.slots}
    return Runs(unpaired | results, 0, 0)


def _rings(layout: Layout, step: Step, unfit: Collection[RankSlot]) -> list[list[RankSlot]]:
    """Divides the slots into those that may be partners: by rail if the check has a NIC, and by place on their host."""
    slots = [slot for slot in step.slots if slot not in unfit]
    rails = dict.fromkeys(slots, "")
    if "nic" in step.spec.parts:
        by_port = {_port_of(slot): port.rail for port, slot in ports_of(layout, slots, (), {}).items()}
        rails = {slot: by_port[_port_of(slot)] for slot in slots if _port_of(slot) in by_port}
    rings: dict[tuple[str, int], list[RankSlot]] = {}
    places = Counter[tuple[str, str]]()
    for slot, rail in rails.items():
        rings.setdefault((rail, places[slot.host, rail]), []).append(slot)
        places[slot.host, rail] += 1
    # A rank in a place that no other host fills joins its rail's first ring.
    for rail, place in [key for key, ring in rings.items() if key[1] and len(ring) == 1]:
        rings[rail, 0] += rings.pop((rail, place))
    one_host = len({slot.host for slot in slots}) == 1
    return [ring for ring in rings.values() if len(ring if one_host else {slot.host for slot in ring}) > 1]


def _port_of(slot: RankSlot) -> object:
    return slot.host, slot.placement.hca, slot.placement.port


def _ring_rounds(rings: Iterable[Sequence[RankSlot]]) -> list[list[Pair]]:
    rounds: list[list[Pair]] = [[], [], []]
    for ring in rings:
        for index, slot in enumerate(ring):
            closes_an_odd_ring = len(ring) % 2 and index == len(ring) - 1
            rounds[2 if closes_an_odd_ring else index % 2].append((slot, ring[(index + 1) % len(ring)]))
    return rounds


def _retests(rings: Iterable[Sequence[RankSlot]], outcomes: Outcomes) -> list[Pair]:
    """Gives each rank a role again in which it has yet to pass, with a new partner that has passed.

    That includes the partners of a bad rank, which may hide that they are bad too.
    """
    cleared, culprits = _cleared(outcomes), _culprits(outcomes)
    pairs, busy = [], set[RankSlot]()
    for ring in ([slot for slot in ring if slot not in culprits] for ring in rings):
        passes = {slot: ((slot, 0) in cleared) + ((slot, 1) in cleared) for slot in ring}
        # The best partners are last.
        free = sorted(filter(passes.__getitem__, ring), key=passes.__getitem__)
        for slot, role in product(ring, (0, 1)):
            if (slot, role) in cleared or slot in busy:
                continue
            candidates = ((other, slot) if role else (slot, other) for other in reversed(free) if other != slot)
            if pair := next((each for each in candidates if each not in outcomes and busy.isdisjoint(each)), None):
                pairs.append(pair)
                busy.update(pair)
                while free and free[-1] in busy:
                    free.pop()
    return pairs


def _cleared(outcomes: Outcomes) -> set[tuple[RankSlot, int]]:
    """Returns each rank with each role in which it has passed."""
    return {(slot, role) for pair, each in outcomes.items() if not _failed(each) for role, slot in enumerate(pair)}


def _culprits(outcomes: Outcomes) -> dict[RankSlot, list[Pair]]:
    """Returns the ranks that never passed in a role, and failed in it with two partners that pass in theirs."""
    cleared = _cleared(outcomes)
    failures: dict[RankSlot, list[Pair]] = {}
    for pair in (pair for pair, results in outcomes.items() if _failed(results)):
        for role, slot in enumerate(pair):
            if (slot, role) not in cleared and (pair[1 - role], 1 - role) in cleared:
                failures.setdefault(slot, []).append(pair)
    return {slot: pairs for slot, pairs in failures.items() if len({each for pair in pairs for each in pair}) > 2}


def _judge(layout: Layout, step: Step, outcomes: Outcomes) -> dict[RankSlot, Result]:
    results: dict[RankSlot, Result] = {}
    for pair, both in outcomes.items():
        for slot, result in zip(pair, both, strict=True) if not _failed(both) else ():
            earlier = results.get(slot, result)
            results[slot] = earlier if reduce_outcomes([earlier.outcome, result.outcome]) == earlier.outcome else result
    cleared, culprits = _cleared(outcomes), _culprits(outcomes)
    results = {slot: result for slot, result in results.items() if {(slot, 0), (slot, 1)} <= cleared}
    unexplained = (pair for pair, both in outcomes.items() if _failed(both) and culprits.keys().isdisjoint(pair))
    blamed = {frozenset(pair): pair for pair in unexplained}
    blamed |= {frozenset([slot]): pairs[0] for slot, pairs in culprits.items()}
    for slots, pair in blamed.items():
        failures = (result for result in outcomes[pair] if result.outcome == "fail")
        failure = min(failures, key=lambda result: result.failed_by == "partner")
        parts = {slot: _part_of(layout, step, slot) for slot in pair}
        summary = f"{step.spec.id} fails between {' and '.join(map(str, parts.values()))}: {failure.reason}"
        found = finding(
            UNEXPLAINED, one_of(dict.fromkeys(parts[slot] for slot in pair if slot in slots)), summary, "observed"
        )
        for slot, own in zip(pair, outcomes[pair], strict=True):
            if slot in slots:
                in_its_code = any(each.cause == SITE_CODE_FAILED for each in failure.findings)
                findings = failure.findings if in_its_code else (*failure.findings, found)
                results[slot] = replace(failure, rank=slot.rank, device=own.device, findings=findings)
    return results


def _part_of(layout: Layout, step: Step, slot: RankSlot) -> Part:
    facts = layout.facts[slot.host]
    port = rail_at(facts, slot) if "nic" in step.spec.parts else None
    return Part("nic", facts.name, str(port)) if port else Part("host", facts.name)


def _failed(results: Iterable[Result]) -> bool:
    return any(result.outcome == "fail" for result in results)
