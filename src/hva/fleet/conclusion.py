"""Turns what a sweep has shown into its checks' results, findings and figures."""

from collections import Counter
from collections.abc import Collection, Mapping

from msgspec.structs import replace

from hva.diagnose.parts import pieces
from hva.diagnose.table import finding
from hva.fleet.evidence import Port, fold_ports
from hva.fleet.findings import Charge, crossing_charges, gpu_charges, path_charges, speed_findings
from hva.fleet.meetings import Meetings
from hva.fleet.place import rail_at
from hva.fleet.report import with_parts
from hva.fleet.sweep import Sweep
from hva.gate.plan import Step
from hva.model.facts import RankSlot
from hva.model.fleet import DIRECTIONS, GPU_MEMORY_CHECK, HOST_MEMORY_CHECK, Fleet
from hva.model.hosts import fold_hosts
from hva.model.result import Finding, Result
from hva.placement.fabric import fabric_rails
from hva.placement.scope import devices_of
from hva.runner.execute import Conclusion
from hva.runner.jobs import Runs, device_name
from hva.runner.state import Layout, Remarks

_NO_PARTNER = "no partner was found on its rail"
_NO_GPU_PARTNER = "its GPU's memory, for want of a sound path to another GPU"


class SweepResult:
    def __init__(self, layout: Layout, sweep: Sweep, meetings: Meetings, slots: Mapping[Port, RankSlot]) -> None:
        self._layout, self._sweep, self._passes, self._slots = layout, sweep, meetings.passes, slots
        reasons = meetings.reasons
        self._charges: dict[str, list[Charge]] = {
            HOST_MEMORY_CHECK: [*path_charges(sweep.evidence, reasons), *crossing_charges(sweep, reasons)],
            GPU_MEMORY_CHECK: list(gpu_charges(sweep, reasons)),
        }
        self._gpus_work = {port for port, record in sweep.gpus.items() if record.works.issuperset(DIRECTIONS)}

    def runs_of(self, step: Step) -> tuple[Step, Runs]:
        """Returns the step on the ports that took part, and their results. Only a port that is charged has failed."""
        check, results = step.spec.id, {}
        charged = {port: charge.finding for charge in self._charges[check] for port in charge.ports}
        for port, slot in self._slots.items():
            if slot not in step.decisions or not step.decisions[slot].runs:
                continue
            if port in charged:
                result = Result("fail", charged[port].summary, failed_by="comparison")
            else:
                result = self._pass_of(port, check)
            results[slot] = replace(result, rank=slot.rank, device=device_name(step.spec, slot))
        decisions = {slot: each for slot, each in step.decisions.items() if slot in results or not each.runs}
        for slot in step.decisions if not decisions else ():
            decisions[slot], results[slot] = step.decisions[slot], Result("na", _NO_GPU_PARTNER, slot.rank)
        unstarted = Step(step.spec, {slot: each for slot, each in decisions.items() if each.unmet_fails})
        results |= with_parts(self._layout, unstarted, Runs({}, 0, 0)).worst
        return Step(step.spec, decisions), Runs(results, 0, 0)

    def cut_short(self) -> Conclusion:
        """Keeps the parts that are singled out. Where several share the blame, a further round might clear some."""
        sweep = self._sweep
        alone = [each for each in self._findings() if len(list(pieces(each.part))) == 1]
        met = sum(map(bool, sweep.evidence.contacts.values()))
        untested = {f"the run stopped in round {sweep.round_count} of the sweep": "the rest of the fabric"}
        figures = Fleet(ports=met, rounds=sweep.round_count - 1, pairs=sweep.pair_count)
        return Conclusion(Remarks(alone, untested=untested), figures)

    def _findings(self) -> list[Finding]:
        return [replace(each.finding, checks=(check,)) for check, charges in self._charges.items() for each in charges]

    def _pass_of(self, port: Port, check: str) -> Result:
        own, with_gpu = self._passes[check].get(port), self._passes[GPU_MEMORY_CHECK].get(port)
        if check == GPU_MEMORY_CHECK:
            return own or Result("pass") if port in self._gpus_work else Result("na", _NO_GPU_PARTNER)
        if port not in self._sweep.evidence.good:
            return Result("na", _NO_PARTNER)
        # The check of GPU memory begins with all of this one.
        return own or (replace(with_gpu, metrics=(), withheld=()) if with_gpu else Result("pass"))

    def sum_up(self, lost: Collection[str], *, cross_rail: bool) -> Conclusion:
        """Concludes a sweep that has run to its end. `lost` are hosts."""
        sweep, slots, settings = self._sweep, self._slots, self._layout.settings
        findings, untested = [], {}
        if cross_rail and not sweep.crossings:
            why = "--cross-rail needs two hosts with sound ports on two rails"
            untested[why] = "routes between rails"
            findings.append(finding("request-unmet", "routes between rails", why))
        findings += self._findings()
        met = [port for port, contacts in sweep.evidence.contacts.items() if contacts or port in sweep.evidence.good]
        reached = {*lost, *(slots[port].host for port in met)}
        if not sweep.pair_count:
            findings.append(finding("nothing-paired", "the fabric", "no two ports could be paired"))
        elif apart := fold_hosts(facts.name for host, facts in self._layout.facts.items() if host not in reached):
            untested["none of its ports met another"] = apart
            findings.append(finding("nothing-paired", "the fabric", f"no port of {apart} could be paired"))
        slow = speed_findings(sweep, settings.config.link_share, "error" if settings.gate_perf else "warning")
        findings += [replace(each, checks=(HOST_MEMORY_CHECK,)) for each in slow]
        bandwidth: dict[str, dict[str, float]] = {}
        for port in (port for port in met if port in sweep.speeds.best):
            bandwidth.setdefault(port.host, {})[port.nic] = sweep.speeds.of(port).rate
        figures = Fleet(
            ports=len(met),
            rounds=sweep.round_count,
            pairs=sweep.pair_count,
            gpu_ports=len(self._gpus_work),
            bandwidth=bandwidth,
        )
        untested |= {reason: fold_ports(ports) for reason, ports in self._untested(set(met), lost).items() if ports}
        untested |= {reason: fold_hosts(hosts) for reason, hosts in self._out_of_scope().items() if hosts}
        working = [
            (slots[port], slots[partner])
            for port, contacts in sweep.evidence.contacts.items()
            for partner, contact in contacts.items()
            if port < partner and not contact.failed
        ]
        return Conclusion(Remarks(findings, untested=untested), figures, working)

    def _out_of_scope(self) -> dict[str, list[str]]:
        settings = self._layout.settings
        idle = () if settings.rank_per_nic else settings.hosts[len(settings.hosts_with_ranks) :]
        hosts = {"-n leaves no rank there": list(idle)}
        for facts in self._layout.facts.values():
            causes = Counter(device.withheld_by for device in devices_of(facts) if device.scope == "withheld")
            for cause, count in causes.items():
                hosts.setdefault(f"{count} GPU(s), withheld by {cause}", []).append(facts.name)
        return hosts

    def _untested(self, met: set[Port], lost: Collection[str]) -> dict[str, list[Port]]:
        sweep, layout = self._sweep, self._layout
        alive = sweep.evidence.contacts
        good = [port for port in alive if port in sweep.evidence.good]
        ranked = {
            (slot.host, str(rail_at(layout.facts[slot.host], slot))) for slot in layout.slots if not slot.extra_gpu
        }
        paired = {(slot.host, port.nic) for port, slot in self._slots.items()}
        left = [
            ((host, str(rail)), Port(facts.name, str(rail), ""), rail.port.active)
            for host, facts in layout.facts.items()
            for rail in fabric_rails(facts.topology, layout.config)
            if (host, str(rail)) not in paired and host not in lost
        ]
        untried = {port for port, record in sweep.gpus.items() if not record.failed} - self._gpus_work
        return {
            "the port is not ACTIVE": [port for _, port, active in left if not active],
            "no rank is on it": [port for key, port, active in left if active and key not in ranked],
            "its rank can't use it": [port for key, port, active in left if active and key in ranked],
            _NO_PARTNER: [port for port in alive if port not in met],
            "GPU memory, which it can't reach or wasn't asked to": [port for port in good if not port.gpu],
            _NO_GPU_PARTNER: [port for port in alive if port in untried and port in met],
            "a second partner: only one was sound": [port for port in good if len(sweep.evidence.witnesses(port)) < 2],
            "a distant partner: none was sound": sweep.without_distant_partner(),
            "its speed": [port for port in good if self._layout.settings.measuring and port not in sweep.speeds.best],
        }
