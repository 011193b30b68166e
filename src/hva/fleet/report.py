"""What a fleet's report has beyond a plain run's: a part for every failure, and the key `fleet`."""

from collections import Counter

from msgspec.structs import replace

from hva.diagnose.parts import either, pieces
from hva.diagnose.table import blames_the_machine, finding
from hva.fleet.odd_ones import odd_ones
from hva.fleet.place import gpu_at, rail_at
from hva.gate.judge import undelivered
from hva.gate.plan import Plan, Step
from hva.model.fleet import PAIR_CHECKS, Fleet
from hva.model.hosts import fold_hosts
from hva.model.report import Entry, Report
from hva.runner.jobs import Runs
from hva.runner.report import UNEXPLAINED
from hva.runner.state import Layout, RunState

# An entry keeps this many passes that have nothing more to say.
_PLAIN_PASSES = 64


def with_parts(layout: Layout, step: Step, runs: Runs) -> Runs:
    """Gives each failure that has none a finding, so that its part is listed and its host excluded."""
    results = dict(runs.worst)
    # A two-rank check fails here only for want of -n 2, which is no part's fault.
    for slot, decision in step.decisions.items() if step.spec.group != "pair" else ():
        result = results.get(slot) or (undelivered(slot, decision) if decision.unmet_fails else None)
        if not result or result.outcome not in ("fail", "skip") or decision.check_class != "must_pass":
            continue
        facts = layout.facts[slot.host]
        errors = [each for each in result.findings if each.severity == "error"]
        named = any(host == facts.name for each in errors for host, _ in pieces(each.part))
        if not named and result.failed_by != "partner" and all(map(blames_the_machine, errors)):
            present = {"gpu": facts.runtime.devices and gpu_at(facts, slot), "nic": rail_at(facts, slot)}
            devices = [f"{facts.name}/{present[part]}" for part in step.spec.parts if present[part]]
            part = either(devices) if devices and step.spec.scope != "host" else facts.name
            unexplained = finding(UNEXPLAINED, part, f"{step.spec.id}: {result.reason}", "observed")
            results[slot] = replace(result, findings=(*result.findings, unexplained))
    return Runs(results, runs.count, runs.failed)


def shortened(entry: Entry, ranks: int) -> Entry:
    """Drops most of the passes that say nothing more, so that a large fleet's report stays small."""
    plain = [
        n for n, each in enumerate(entry.results) if each.outcome == "pass" and not (each.metrics or each.findings)
    ]
    if not (dropped := set(plain[_PLAIN_PASSES:])) and ranks <= _PLAIN_PASSES:
        return entry
    kept = tuple(each for n, each in enumerate(entry.results) if n not in dropped)
    kept_ranks = dict.fromkeys(str(each.rank) for each in kept)
    return replace(entry, results=kept, reduced_from={rank: entry.reduced_from[rank] for rank in kept_ranks})


def with_fleet(hosts: int, report: Report, state: RunState) -> Report:
    """Adds the key `fleet`. `hosts` counts those that the flags give a rank. A heading gets no more than that."""
    if report.verdict is None:
        return replace(report, fleet=Fleet(hosts=hosts))
    allowed = {entry.id for entry in report.tests if entry.status == "fail" and not entry.gate_fail}
    errors = filter(blames_the_machine, report.findings)
    bad = tuple(dict.fromkeys(each.part for each in errors if not (each.checks and allowed.issuperset(each.checks))))
    names = {*(each.name for each in state.layout.facts.values()), *state.settings.hosts}
    fleet = replace(
        state.sweep or Fleet(),
        hosts=hosts,
        untested={**state.remarks.untested, **_run_only_elsewhere(state.plan)},
        bad_parts=bad,
        exclude=fold_hosts(host for part in bad for host, _ in pieces(part) if host in names),
        odd_ones=odd_ones(state.layout),
    )
    return replace(report, fleet=fleet)


def _run_only_elsewhere(plan: Plan) -> dict[str, str]:
    """Lists the hosts on which a check was not covered, which its entry doesn't. The sweep lists its own checks."""
    counts: Counter[tuple[str, str]] = Counter()
    for step in plan.steps:
        if step.spec.id not in PAIR_CHECKS and (running := {slot.host for slot in step.slots}):
            idle = ((slot, each) for slot, each in step.decisions.items() if slot.host not in running)
            why = {slot.host: each.unmet.reason for slot, each in idle if each.unmet and not each.unmet_fails}
            counts.update(why.items())
    hosts: dict[str, list[str]] = {}
    for (host, reason), count in counts.items():
        hosts.setdefault(f"{count} check(s) that other hosts run: {reason}", []).append(host)
    return {reason: fold_hosts(names) for reason, names in hosts.items()}
