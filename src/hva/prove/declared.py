"""The proof by declared faults: runs each check clean, and then under each fault that it declares."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from hva.drivers.call_hooks import STALLED
from hva.model.result import Finding, Result
from hva.model.spec import CheckSpec, FaultSpec, Unmet
from hva.prove.fault_runner import FaultRunner
from hva.prove.proof import InjectionResult, Method, Proof, first_cause, unless_passed
from hva.runner.reserve import Needs

# A stalled call is given this long, on top of a multiple of the clean run, instead of the check's whole limit.
_STALL_LIMIT_S = 5.0
# About what a new worker and its context cost.
_CONTEXT_S = 1.0
_ALREADY_THERE = "the check makes that finding here even without a fault"


class Declared(Method):
    def most_runs(self, spec: CheckSpec) -> int:
        return 1 + len(spec.faults)

    def unless_suitable(self, spec: CheckSpec) -> Proof | None:
        return None if spec.faults else Proof("failed", "it declares no fault that it catches")

    def prove(self, runner: FaultRunner, needs: Needs) -> Proof:
        clean = runner.run_clean()
        if proof := unless_passed(clean):
            return proof
        slots = [slot for group in runner.groups for slot in group]
        unmet = [list(needs.first_unmet(fault.needs, slots).values()) for fault in runner.spec.faults]
        faults = list(_inject_each(runner, unmet, clean))
        outcomes = {fault.outcome for fault in faults}
        if outcomes == {"untried"}:
            if all(unmet):
                return Proof("failed", "it runs here, and none of its faults applies", faults)
            return Proof("unproven", _ALREADY_THERE, faults)
        caught = ", ".join(fault.label for fault in faults if fault.outcome == "caught")
        return Proof("proven" if outcomes <= {"caught", "untried"} else "failed", f"caught {caught or 'none'}", faults)

    def totals(self) -> str:
        checks, faults = self.statuses, self.outcomes
        return (
            f"prove: proven={checks['proven']} failed={checks['failed']} unproven={checks['unproven']} | "
            f"faults caught={faults['caught']} survived={faults['survived']} never_fired={faults['never fired']}"
        )

    def failure(self) -> str | None:
        if failed := self.statuses["failed"]:
            return f"{failed} check(s) not shown to fail"
        return None if self.statuses["proven"] else "no check could be proven here"


def _inject_each(
    runner: FaultRunner, unmet: Sequence[Sequence[Unmet]], clean: Collection[Result]
) -> Iterator[InjectionResult]:
    """Injects each declared fault that has no unmet need. `unmet` has a list for each fault."""
    spec, clean_s = runner.spec, max(result.duration_ms for result in clean) / 1000
    known = {finding for result in clean for finding in result.findings}
    for index, fault in enumerate(spec.faults):
        if unmet[index]:
            yield InjectionResult(fault.label, "untried", unmet[index][0].reason)
            continue
        limit_s = min(runner.limit_s, _STALL_LIMIT_S + 5 * clean_s) if fault.caught_by == "timeout" else runner.limit_s
        # A check's last fault always ends the worker, so that no other check meets what its faults left behind.
        # Keeping it costs a clean run, which is worth it only where that is cheaper than a new context.
        keep = not all(unmet[index + 1 :]) and clean_s < _CONTEXT_S and not spec.disruptive
        if "collective" in spec.uses:
            # The faults take the ranks in turn, and another seed begins with another.
            member = (runner.seed + index) % min(map(len, runner.groups))
            yield _judge_by_suspect(
                fault, runner.inject_declared(index, limit_s, keep_workers=keep, member=member), member
            )
            continue
        groups = runner.inject_declared(index, limit_s, keep_workers=keep)
        if fault.caught_by in ("finding", "gating finding"):
            yield _judge_by_finding(fault, groups, known)
        else:
            yield _judge_by_failure(fault, groups)


def _judge_by_failure(fault: FaultSpec, groups: Sequence[Sequence[Result]]) -> InjectionResult:
    """Requires each group that took part to catch the fault. A group catches it if any of its ranks does."""
    results = [result for group in groups for result in group]
    catches = [result for result in results if _catches(fault, result)]
    missed = [result for group in groups if not any(_catches(fault, each) for each in group) for result in group]
    fired = any(result.faults_fired or result.call.endswith(STALLED) for result in results)
    if fired and catches and all(result.outcome == "none" for result in missed):
        return InjectionResult(fault.label, "caught", catches[0].reason)
    # A worker that was killed, or crashed, can't say whether the fault fired. Its last call does show a stall.
    if not fired and (fault.caught_by == "timeout" or not any(result.synth for result in results)):
        why = "the check made no such call, or the driver has no such fault"
        if early := [result for result in results if result.outcome not in ("pass", "none")]:
            why = f"the check ended first: {first_cause(early).reason}"
        return InjectionResult(fault.label, "never fired", why)
    if others := [result for result in missed if result.outcome == "fail"]:
        why = f"it failed, but not by a {fault.caught_by}: {first_cause(others).reason}"
        return InjectionResult(fault.label, "survived", why)
    return InjectionResult(fault.label, "survived", "the check did not fail")


def _judge_by_suspect(fault: FaultSpec, groups: Sequence[Sequence[Result]], member: int) -> InjectionResult:
    """Requires each group to catch a fault that only one member has, and to name that member and no other."""
    judged = replace(_judge_by_failure(fault, groups), label=f"{fault.label} on rank {member}")
    for group in groups if judged.outcome == "caught" else ():
        if {result.suspects for result in group if result.suspects} != {(member,)}:
            why = f"it failed, but did not name that rank alone: {first_cause(group).reason}"
            return replace(judged, outcome="survived", detail=why)
    return judged


def _catches(fault: FaultSpec, result: Result) -> bool:
    if result.outcome != "fail":
        return False
    if fault.caught_by == "timeout":
        return result.synth == "timeout" or (result.symptom == "stuck" and result.call.endswith(STALLED))
    return result.failed_by in ("comparison", fault.caught_by)


def _judge_by_finding(
    fault: FaultSpec, groups: Sequence[Sequence[Result]], known: Collection[Finding]
) -> InjectionResult:
    """Requires each group to make a finding of the fault's cause that is not among those of the clean run."""
    summary = ""
    for group in groups:
        if not any(result.faults_fired for result in group):
            why = first_cause(group).reason or "the check did not look at the machine"
            return InjectionResult(fault.label, "never fired", why)
        new = [each for result in group for each in result.findings if each.cause == fault.op and each not in known]
        fitting = [each for each in new if each.severity == "error" or fault.caught_by == "finding"]
        if not fitting and any(each.cause == fault.op for each in known):
            return InjectionResult(fault.label, "untried", _ALREADY_THERE)
        if not fitting:
            return InjectionResult(fault.label, "survived", f"the check made no new {fault.caught_by} of that cause")
        summary = f"{fitting[0].part}: {fitting[0].summary}"
    return InjectionResult(fault.label, "caught", summary)
