"""Runs each check clean, and then under each fault that it declares."""

from collections.abc import Collection, Iterator, Sequence

from hva.gate.judge import reduce_outcomes
from hva.gate.plan import slots_for
from hva.gate.selection import time_limit
from hva.launch.session import Session
from hva.model.facts import RankSlot
from hva.model.result import Result
from hva.model.spec import CheckSpec
from hva.prove.proof import FaultOutcome, Proof, conclude, fault_outcome
from hva.runner.jobs import run_check, run_with_fault
from hva.runner.reserve import Needs

# A stalled call is given this long, on top of a multiple of the clean run, instead of the check's whole limit.
_STALL_LIMIT_S = 5.0
# About what a new worker and its context cost.
_CONTEXT_S = 1.0


def prove_check(session: Session, needs: Needs, spec: CheckSpec, all_slots: Sequence[RankSlot]) -> Proof:
    if not spec.faults:
        return Proof(spec, "failed", "it declares no fault that it catches")
    if proof := unless_runnable(needs, spec, all_slots):
        return proof
    slots = slots_for(spec, all_slots)
    clean = run_check(session, spec, slots).values()
    return unless_passed(spec, clean) or conclude(spec, list(_inject_each(session, needs, spec, slots, clean)))


def unless_runnable(needs: Needs, spec: CheckSpec, all_slots: Sequence[RankSlot]) -> Proof | None:
    slots = slots_for(spec, all_slots)
    if not slots:
        return Proof(spec, "unproven", "it needs -n 2")
    if unmet := needs.of_check(spec, slots).values():
        worst = max(unmet, key=lambda each: each.kind == "broken")
        return Proof(spec, "failed" if worst.kind == "broken" else "unproven", worst.reason)
    return None


def unless_passed(spec: CheckSpec, clean: Collection[Result]) -> Proof | None:
    outcome = reduce_outcomes(result.outcome for result in clean)
    if outcome != "pass":
        reason = next(result.reason for result in clean if result.outcome == outcome)
        if outcome in ("na", "none"):
            return Proof(spec, "unproven", reason or "no rank took part")
        return Proof(spec, "failed", f"it doesn't pass without a fault: {reason}")
    return None


def _inject_each(
    session: Session, needs: Needs, spec: CheckSpec, slots: Sequence[RankSlot], clean: Collection[Result]
) -> Iterator[FaultOutcome]:
    clean_s = max(result.duration_ms for result in clean) / 1000
    known = {finding for result in clean for finding in result.findings}
    lacks = [list(needs.first_unmet(fault.needs, slots).values()) for fault in spec.faults]
    for index, fault in enumerate(spec.faults):
        if lacks[index]:
            yield FaultOutcome(fault.label, "untried", lacks[index][0].reason)
            continue
        limit = time_limit(spec, session.settings, session.gpus)
        if fault.caught_by == "timeout":
            limit = min(limit, _STALL_LIMIT_S + 5 * clean_s)
        # A check's last fault always ends the worker, so that no other check meets what its faults left behind.
        keep = not all(lacks[index + 1 :]) and clean_s < _CONTEXT_S and not spec.disruptive
        results = run_with_fault(session, spec, slots, index, limit, keep_worker=keep)
        yield fault_outcome(fault, results.values(), pair=spec.group != "rank", known=known)
