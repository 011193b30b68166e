"""Turns the results of one check on all its slots into its entry in the report."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from hva.gate.plan import Decision, Step, neutral_status
from hva.model.facts import RankSlot
from hva.model.report import Entry, Status
from hva.model.result import Outcome, Result, distance_from_the_cause
from hva.model.settings import Settings
from hva.model.spec import CheckSpec

# From best to worst.
_ORDER: tuple[Outcome, ...] = ("none", "pass", "na", "skip", "fail")
_KNOWN_FAILURE = "known failure"
_NO_RESULT = "no result arrived"


def reduce_outcomes(outcomes: Iterable[Outcome]) -> Outcome:
    return max(outcomes, key=_ORDER.index, default="none")


@dataclass(frozen=True)
class _Judgement:
    """The judgement of the slots on which a check has the same expectation."""

    decision: Decision
    status: Status
    reason: str = ""
    gate_fail: bool = False
    note: str | None = None
    not_covered: str | None = None
    took_part: bool = True

    @property
    def badness(self) -> tuple[bool, bool, int, bool]:
        """Ranks a judgement. A known failure on one host must not hide a new failure on another."""
        return self.gate_fail, self.took_part, _ORDER.index(self.status), self.note != _KNOWN_FAILURE


def judge(step: Step, delivered: Mapping[RankSlot, Result], settings: Settings, api: str) -> Entry:
    """Returns a check's entry. A slot that should have run the check and isn't in `delivered` fails it."""
    running = set(step.slots)
    results: list[Result] = []
    groups: dict[tuple[str, str], list[tuple[Decision, Result]]] = {}
    judgements = []
    for slot, decision in step.decisions.items():
        if slot in running or decision.unmet_fails:
            results.append(delivered.get(slot) or undelivered(slot, decision))
            groups.setdefault((decision.check_class, decision.row.expected), []).append((decision, results[-1]))
        elif not decision.runs:
            judgements.append(_not_run(decision))
    judgements += [_ran(group, settings, step.spec, api) for group in groups.values()]

    worst = max(judgements, key=lambda judgement: judgement.badness)
    decision, row = worst.decision, worst.decision.row
    passes = [result for result in results if result.outcome == "pass"]
    synths = [result.synth for result in results if result.synth]
    return Entry(
        id=step.spec.id,
        category=step.spec.category_on(api),
        check_class=decision.check_class,
        topology=step.spec.topology,
        status=worst.status,
        reduced_from=_by_rank(results, settings.ranks) if results else {},
        expected_status=row.expected if decision.check_class == "known_failure" else None,
        reason=worst.reason or None,
        when_matched=row.when if decision.matched and row.when else None,
        ticket=row.ticket or known_bug(step.spec, results, api),
        synth="missing" if "missing" in synths else next(iter(synths), ""),
        duration_ms=max((result.duration_ms for result in results), default=0.0),
        gate_fail=worst.gate_fail,
        flagged="missing" in synths,
        note=worst.note,
        results=tuple(map(_in_brief, results)),
        calls=tuple(sorted({call for result in passes for call in result.calls})),
        oracles=tuple(sorted({oracle for result in passes for oracle in result.oracles})),
        unmet=decision.unmet.kind if decision.unmet and not decision.unmet_fails else None,
        not_covered=next((judgement.not_covered for judgement in judgements if judgement.not_covered), None),
    )


def is_known_failure(entry: Entry) -> bool:
    """Tells whether the check failed as its row expects, and in no other way on any host."""
    return entry.note == _KNOWN_FAILURE


def _in_brief(result: Result) -> Result:
    return replace(result, calls=(), oracles=(), gpus=(), ports=(), rerun=result.rerun and _in_brief(result.rerun))


def undelivered(slot: RankSlot, decision: Decision) -> Result:
    if decision.unmet is None:
        return Result("fail", _NO_RESULT, rank=slot.rank, synth="missing")
    return decision.unmet.as_result(slot.rank)


def _not_run(decision: Decision) -> _Judgement:
    row, unmet = decision.row, decision.unmet
    status: Status = "skip" if (neutral_status(unmet) if unmet else decision.check_class) == "skip" else "na"
    if unmet:
        reason = unmet.reason if decision.matched else row.reason or unmet.reason
        return _Judgement(decision, status, reason, not_covered=unmet.reason)
    return _Judgement(decision, status, row.reason or ("" if decision.matched else f"needs {row.when}"))


def _ran(group: Sequence[tuple[Decision, Result]], settings: Settings, spec: CheckSpec, api: str) -> _Judgement:
    results = [result for _, result in group]
    reduced = reduce_outcomes(result.outcome for result in results)
    decision = next(decision for decision, result in group if result.outcome == reduced)
    reason = next((result.reason for result in results if result.outcome == reduced and result.reason), "")
    if spec.group in ("host", "all") and reduced == "fail" and len(results) > 1:
        first = min((each for each in results if each.outcome == "fail"), key=_distance_from_the_cause)
        who = f"rank {first.rank}" + (f", {first.device}" if "collective" in spec.uses and first.device else "")
        reason = first.reason if _is_the_groups(spec, first) else f"{who}: {first.reason}"
    unseen = next((result.reason or "it could not be observed" for result in results if result.outcome == "na"), None)

    def failure(note: str | None, gate_fail: bool = True) -> _Judgement:
        return _Judgement(decision, "fail", reason, gate_fail, note, unseen)

    def with_reason(note: str) -> _Judgement:
        """Fails with a note of our own. Some readers show only the note, so it has the cause too."""
        return failure(note if reason in ("", _NO_RESULT) else f"{note}: {reason}")

    if silent := [str(result.rank) for result in results if result.synth == "missing"]:
        return with_reason(f"no result from rank {', '.join(dict.fromkeys(silent))}")
    if any(each.unmet and each.unmet.kind == "broken" for each, _ in group):
        return with_reason("it could not start")
    if reduced == "none":
        return _Judgement(decision, "na", "no rank took part", took_part=False)
    if reduced == "na":
        if settings.strict and any(result.outcome == "na" and not each.foreign for each, result in group):
            return with_reason("not covered, under --strict")
        return _Judgement(decision, "na", reason, not_covered=unseen)
    if decision.check_class == "known_failure":
        intermittent = decision.row.expected == "any"
        if not _has_its_symptoms(decision.row.ticket, spec, results, api):
            return with_reason(f"it failed otherwise than {decision.row.ticket} does")
        if reduced == ("fail" if intermittent else decision.row.expected):
            return failure(_KNOWN_FAILURE, gate_fail=not settings.allow_known_failures)
        if not intermittent:
            return failure("known failure possibly fixed")
    if reduced == "pass":
        return _Judgement(decision, "pass", reason)
    return failure("unexpected skip of a MUST_PASS test" if reduced == "skip" else None)


def _is_the_groups(spec: CheckSpec, failure: Result) -> bool:
    """Tells whether a reason speaks of other ranks too, so that its own rank must not be put in front of it."""
    by_verdict = "collective" in spec.uses and failure.failed_by == "comparison"
    return failure.failed_by == "partner" or by_verdict


def _distance_from_the_cause(failure: Result) -> tuple[bool, bool, bool]:
    """Ranks a group's failures, with a crash or a named rank first."""
    return failure.synth != "crash" and not failure.suspects, *distance_from_the_cause(failure)


def _has_its_symptoms(ticket: str | None, spec: CheckSpec, results: Sequence[Result], api: str) -> bool:
    """Tells whether a row covers these failures.

    A row for a bug that the check knows excuses no other failure, and no runtime's bug is an ECC error.
    """
    if not any((bug.ticket, bug.backend) == (ticket, api) for bug in spec.known_bugs):
        return True
    failures = (result for result in results if result.outcome == "fail")
    return all(known_bug(spec, [result], api) and "ECCNotCorrectable" not in result.error for result in failures)


def _by_rank(results: Sequence[Result], ranks: int) -> dict[str, str]:
    outcomes: dict[int, Outcome] = dict.fromkeys(range(ranks), "none")
    for result in results:
        # Readers of schema 1.3 know four outcomes, and a rank that could observe nothing took no part.
        outcomes[result.rank] = reduce_outcomes(
            [outcomes[result.rank], "none" if result.outcome == "na" else result.outcome]
        )
    return {str(rank): outcome for rank, outcome in outcomes.items()}


def known_bug(spec: CheckSpec, results: Sequence[Result], api: str) -> str | None:
    """Returns the ticket of the vendor's bug that these failures look like."""
    reasons = [result.reason for result in results if result.outcome == "fail"]
    bugs = (bug for bug in spec.known_bugs if bug.backend == api)
    return next((bug.ticket for bug in bugs if any(re.search(bug.symptom, reason) for reason in reasons)), None)
