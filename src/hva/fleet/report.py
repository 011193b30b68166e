"""A fleet's additions to the report: a part for every failure, and its own keys."""

from collections import Counter

from msgspec.structs import replace

from hva.diagnose.table import blames_the_machine, finding
from hva.files.hosts import parse_hosts
from hva.fleet.outliers import outliers
from hva.fleet.place import gpu_at
from hva.gate.judge import undelivered
from hva.gate.plan import Decision, Plan, Step
from hva.model.facts import HostFacts
from hva.model.fleet import PAIR_CHECKS, Fleet
from hva.model.hosts import fold_hosts
from hva.model.parts import Part, one_of
from hva.model.report import Entry, Report
from hva.model.result import Finding
from hva.placement.fabric import rail_at
from hva.placement.ofi import nic_for
from hva.runner.jobs import Runs
from hva.runner.report import UNEXPLAINED
from hva.runner.state import Layout, RunState

# An entry keeps this many passes that have nothing more to say.
_PLAIN_PASSES = 64


def with_parts(layout: Layout, step: Step, runs: Runs) -> Runs:
    """Gives each failure that has none a finding, so that its part is listed and its host excluded."""
    results = dict(runs.worst)
    own_failures = (each.outcome == "fail" and each.failed_by != "partner" for each in results.values())
    if step.spec.group == "all" and len({slot.host for slot in results}) > 1 and all(own_failures):
        return runs  # All ranks have seen the same, which says nothing of whose fault it is.
    # A collective fails on ranks that only saw the fault, so its host is all that a failure names.
    of_a_group = "collective" in step.spec.uses and step.spec.group == "host"
    errors_of_all = (each for result in results.values() for each in result.findings if each.severity == "error")
    explained = {part.host for each in errors_of_all for part in each.parts} if of_a_group else set()
    # A two-rank check fails here only for want of -n 2, which is no part's fault.
    for slot, decision in step.decisions.items() if step.spec.group != "pair" else ():
        result = results.get(slot) or (undelivered(slot, decision) if decision.unmet_fails else None)
        if not result or result.outcome not in ("fail", "skip") or decision.check_class != "must_pass":
            continue
        facts = layout.facts[slot.host]
        errors = [each for each in result.findings if each.severity == "error"]
        named = facts.name in explained or any(part.host == facts.name for each in errors for part in each.parts)
        if not named and result.failed_by != "partner" and all(map(blames_the_machine, errors)):
            gpus = [gpu_at(facts, slot)] if "gpu" in step.spec.parts and facts.runtime.devices else []
            nic = nic_for(step.spec, facts, slot) if "nic" in step.spec.parts else None
            port = rail_at(facts, slot) if nic and nic == slot.placement.hca else nic
            devices = [*gpus, *([Part("nic", facts.name, str(port))] if port else [])]
            lacks_library = "collective" in step.spec.uses and decision.unmet and decision.unmet.kind == "software"
            lacks_library = lacks_library or is_of_libfabric(facts, decision)
            whole = not devices or step.spec.scope == "host" or (of_a_group and decision.runs) or lacks_library
            part = Part("host", facts.name) if whole else one_of(devices)
            unexplained = finding(UNEXPLAINED, part, f"{step.spec.id}: {result.reason}", "observed")
            results[slot] = replace(result, findings=(*result.findings, unexplained))
    return Runs(results, runs.count, runs.failed)


def is_of_libfabric(facts: HostFacts, decision: Decision) -> bool:
    """Tells whether a check can't start because the host's libfabric offers nothing."""
    return bool(facts.ofi and decision.unmet and decision.unmet == facts.ofi.problem)


def shortened(entry: Entry, ranks: int) -> Entry:
    """Drops most of the results that say nothing more, so that a large fleet's report stays small."""
    plain = [
        n
        for n, each in enumerate(entry.results)
        if (each.outcome == "pass" or each.failed_by == "partner") and not (each.metrics or each.findings)
    ]
    if not (dropped := set(plain[_PLAIN_PASSES:])) and ranks <= _PLAIN_PASSES:
        return entry
    kept = tuple(each for n, each in enumerate(entry.results) if n not in dropped)
    kept_ranks = dict.fromkeys(str(each.rank) for each in kept)
    reduced_from = {rank: entry.reduced_from[rank] for rank in kept_ranks}
    return replace(entry, results=kept, omitted_results=len(dropped) or None, reduced_from=reduced_from)


def with_fleet(hosts: int, report: Report, state: RunState) -> Report:
    """Adds the key `fleet`. `hosts` counts those that the flags give a rank. A heading gets no more than that."""
    if report.verdict is None:
        return replace(report, fleet=Fleet(hosts=hosts))
    report = with_cluster(report, state)
    fleet = replace(
        state.sweep or Fleet(),
        hosts=hosts,
        untested={**state.remarks.untested, **_run_only_elsewhere(state.plan)},
        bad_parts=tuple(dict.fromkeys(each.part for each in _bad_findings(report))),
        exclude=report.cluster.exclude if report.cluster else fold_hosts(_bad_hosts(report, state)),
        odd_ones=outliers(state.layout, report.inventory),
    )
    return replace(report, fleet=fleet)


def with_cluster(report: Report, state: RunState) -> Report:
    """Adds the key `cluster`, with its lists for a scheduler. A run that was stopped recommends no host."""
    if (cluster := state.cluster) is None:
        return report
    if report.stopped:
        cluster = replace(cluster, passed="", undecided="")
    bad, passed = _bad_hosts(report, state), set(_unfolded(cluster.passed))
    left_out = _unfolded(cluster.bad, cluster.slow, cluster.undecided if passed else "")
    cluster = replace(cluster, nodelist=fold_hosts(passed - bad), exclude=fold_hosts([*bad, *left_out]))
    return replace(report, cluster=cluster)


def _unfolded(*lists: str) -> list[str]:
    return [host for text in lists if text for host in parse_hosts(text, "the report")]


def _bad_findings(report: Report) -> list[Finding]:
    allowed = {entry.id for entry in report.tests if entry.status == "fail" and not (entry.gate_fail or entry.waived)}
    errors = filter(blames_the_machine, report.findings)
    return [each for each in errors if not (each.checks and allowed.issuperset(each.checks))]


def _bad_hosts(report: Report, state: RunState) -> set[str]:
    names = {*(each.name for each in state.layout.facts.values()), *state.settings.hosts}
    return {part.host for each in _bad_findings(report) for part in each.parts if part.host in names}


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
