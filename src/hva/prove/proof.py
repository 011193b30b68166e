"""What the runs of one check, clean and under its faults, show."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from hva.inject.effects import STALLED
from hva.model.result import Finding, Result
from hva.model.spec import CheckSpec, FaultSpec

# `untried`: the fault is for a part of the check that this machine doesn't run.
Fate = Literal["caught", "survived", "never fired", "untried"]
_ALREADY_THERE = "the check makes that finding here even without a fault"


@dataclass(frozen=True)
class FaultOutcome:
    label: str
    fate: Fate
    detail: str


@dataclass(frozen=True)
class Proof:
    spec: CheckSpec
    # `partly`: some of the sweep's faults survived.
    status: Literal["proven", "partly", "unproven", "failed"]
    reason: str = ""
    faults: tuple[FaultOutcome, ...] = ()


def fault_outcome(
    fault: FaultSpec, results: Collection[Result], pair: bool, known: Collection[Finding] = ()
) -> FaultOutcome:
    """A pair catches a fault if either rank does. Ranks that run alone must each catch it.

    `known` are the findings of the clean run, which so can't be the fault's doing.
    """
    if fault.caught_by in ("finding", "gating finding"):
        return _outcome_by_finding(fault, results, known)
    failures = [result for result in results if result.outcome == "fail"]
    catches = [result for result in failures if _catches(fault, result)]
    fired = any(result.faults_fired or result.call.endswith(STALLED) for result in results)
    if fired and catches and (pair or len(catches) == sum(result.outcome != "none" for result in results)):
        return FaultOutcome(fault.label, "caught", catches[0].reason)
    # A worker that was killed, or crashed, can't say whether the fault fired.
    if not fired and not any(result.synth for result in results):
        early = [f"the check ended first: {each.reason}" for each in results if each.outcome not in ("pass", "none")]
        why = early[0] if early else "the check made no such call, or the driver has no such fault"
        return FaultOutcome(fault.label, "never fired", why)
    if others := [result for result in failures if result not in catches]:
        culprit = min(others, key=lambda result: result.failed_by == "partner")
        return FaultOutcome(fault.label, "survived", f"it failed, but not by a {fault.caught_by}: {culprit.reason}")
    return FaultOutcome(fault.label, "survived", "the check did not fail")


def _outcome_by_finding(fault: FaultSpec, results: Collection[Result], known: Collection[Finding]) -> FaultOutcome:
    summary = ""
    for result in results:
        if not result.faults_fired:
            return FaultOutcome(fault.label, "never fired", result.reason or "the check did not look at the machine")
        new = [each for each in result.findings if each.cause == fault.op and each not in known]
        fitting = [each for each in new if each.severity == "error" or fault.caught_by == "finding"]
        if not fitting and any(each.cause == fault.op for each in known):
            return FaultOutcome(fault.label, "untried", _ALREADY_THERE)
        if not fitting:
            return FaultOutcome(fault.label, "survived", f"the check made no new {fault.caught_by} of that cause")
        summary = f"{fitting[0].part}: {fitting[0].summary}"
    return FaultOutcome(fault.label, "caught", summary)


def conclude(spec: CheckSpec, faults: list[FaultOutcome]) -> Proof:
    fates = {fault.fate for fault in faults}
    if fates == {"untried"} and any(fault.detail == _ALREADY_THERE for fault in faults):
        return Proof(spec, "unproven", _ALREADY_THERE, tuple(faults))
    if fates == {"untried"}:
        return Proof(spec, "failed", "it runs here, and none of its faults applies", tuple(faults))
    return Proof(spec, "proven" if fates <= {"caught", "untried"} else "failed", faults=tuple(faults))


def _catches(fault: FaultSpec, failure: Result) -> bool:
    if fault.caught_by == "timeout":
        return failure.synth == "timeout"
    return failure.failed_by in ("comparison", fault.caught_by)


def why_proof_fails(proofs: Collection[Proof]) -> str | None:
    if failed := sum(proof.status == "failed" for proof in proofs):
        return f"{failed} check(s) not shown to fail"
    return None if any(proof.status == "proven" for proof in proofs) else "no check could be proven here"
