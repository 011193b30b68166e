"""Runs one check on its slots."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from hva.gate.judge import reduce_outcomes
from hva.gate.selection import time_limit
from hva.gate.sharing import busy_slots
from hva.launch.session import Session
from hva.measure.blame import to_measure_again, with_second_opinion
from hva.measure.repeats import pooled
from hva.model.facts import RankSlot
from hva.model.injection import Injection
from hva.model.messages import Job, RunCheck, WorkerUse
from hva.model.result import Result
from hva.model.spec import CheckSpec


def run_check(session: Session, spec: CheckSpec, slots: Sequence[RankSlot]) -> dict[RankSlot, Result]:
    isolate = session.settings.isolate
    use: WorkerUse = (
        "new" if spec.fresh_process or isolate == "all" else "reuse_after_failure" if isolate == "none" else "reuse"
    )
    limit_s = time_limit(spec, session.settings, session.gpus)
    results: dict[RankSlot, Result] = {}
    for turn in _turns(slots) if session.settings.measuring and spec.measures and spec.ranks == 1 else [slots]:
        results |= _run(session, spec, turn, use, limit_s)
    return {slot: results[slot] for slot in slots}


def _turns(slots: Sequence[RankSlot]) -> list[Sequence[RankSlot]]:
    """One slot of each host at a time, because a host's devices share links and memory."""
    return [
        [slot for slot in slots if slot.worker_index == worker_index]
        for worker_index in sorted({slot.worker_index for slot in slots})
    ]


@dataclass(frozen=True)
class Runs:
    """A check's runs so far: each slot's worst result, and how many runs failed on any slot."""

    worst: dict[RankSlot, Result]
    count: int
    failed: int


def runs_of(session: Session, spec: CheckSpec, slots: Sequence[RankSlot]) -> Iterator[Runs]:
    """Runs a check as often as the settings say. It yields after each run, so an interrupt loses none."""
    settings = session.settings
    worst: dict[RankSlot, Result] = {}
    failed = 0
    for count in range(1, settings.repeat + 1 if slots else 2):
        results = run_check(session, spec, slots)
        failed += any(result.outcome == "fail" for result in results.values())
        worst = {slot: _worse(worst[slot], result) if worst else result for slot, result in results.items()}
        yield Runs(worst, count, failed)
        if spec.disruptive and any(result.synth == "timeout" for result in results.values()):
            return
    if failed and settings.repeat == 1 and settings.isolate != "none" and settings.config.rerun_failed:
        yield Runs(_with_second_run(session, spec, worst), 1, failed)
    elif not failed and spec.level != "burn" and (short := to_measure_again(list(worst.values()), settings.config)):
        worst = _measured_again(session, spec, worst, short)
        yield Runs(worst, count, any(result.outcome == "fail" for result in worst.values()))


def _worse(earlier: Result, later: Result) -> Result:
    """Whichever counts, with the findings and the samples of both."""
    kept = earlier if reduce_outcomes([earlier.outcome, later.outcome]) == earlier.outcome else later
    findings = tuple(dict.fromkeys((*earlier.findings, *later.findings)))
    return replace(kept, findings=findings, metrics=pooled(kept, later if kept is earlier else earlier))


def _with_second_run(session: Session, spec: CheckSpec, results: dict[RankSlot, Result]) -> dict[RankSlot, Result]:
    """Runs a failed check again, in the new worker that took the failed one's place.

    That tells a broken primitive from an intermittent one, or from an earlier check's damage. A burn is too long.
    """
    failed = [slot for slot, result in results.items() if result.outcome == "fail"]
    again = {} if spec.level == "burn" else run_check(session, spec, list(results) if spec.ranks > 1 else failed)
    return {slot: replace(result, rerun=again.get(slot)) for slot, result in results.items()}


def _measured_again(
    session: Session, spec: CheckSpec, results: dict[RankSlot, Result], short: dict[int, set[str]]
) -> dict[RankSlot, Result]:
    """`short` holds the figures that fell short, by the position of their slot. A failure now counts like any other."""
    labels = {slot: short.get(position, set()) for position, slot in enumerate(results)}
    again = run_check(session, spec, [slot for slot in results if labels[slot] or spec.ranks > 1])
    return results | {
        slot: second if second.outcome == "fail" else with_second_opinion(results[slot], second, labels[slot])
        for slot, second in again.items()
    }


def run_with_fault(
    session: Session, spec: CheckSpec, slots: Sequence[RankSlot], fault: int, limit_s: float, *, keep_worker: bool
) -> dict[RankSlot, Result]:
    """A fault may leave damage that the next one would be credited with, so a worker that is kept must first show,
    by a clean run, that it has none. That is worth it where a run costs less than a new context.
    """
    if spec.fresh_process or not keep_worker:
        return _run(session, spec, slots, "new" if spec.fresh_process else "discard_after", limit_s, fault)
    results = _run(session, spec, slots, "reuse_after_failure", limit_s, fault)
    _run(session, spec, slots, "reuse", time_limit(spec, session.settings, session.gpus))
    return results


def _run(
    session: Session,
    spec: CheckSpec,
    slots: Sequence[RankSlot],
    use: WorkerUse,
    limit_s: float,
    fault: int | None = None,
) -> dict[RankSlot, Result]:
    busy, injection = busy_slots(spec, slots), None if fault is None else Injection(declared=fault)
    results = {slot: Result("na", why, slot.rank) for slot, why in busy.items() if spec.disruptive}
    jobs = [
        Job(
            slot, RunCheck(spec.id, injection, index % 2 if spec.ranks == 2 else None, busy.get(slot, "")), limit_s, use
        )
        for index, slot in enumerate(slots)
        if slot not in results
    ]
    if shares_gpus(spec, use):
        jobs = [replace(job, shares_gpus=True) for job in jobs]
    results |= {job.slot: done.result for job, done in zip(jobs, session.run(jobs), strict=True)}
    return {slot: replace(results[slot], device=device_name(spec, slot)) for slot in slots}


def shares_gpus(spec: CheckSpec, use: WorkerUse) -> bool:
    """Whether the run opens a GPU on which another worker may have a context."""
    return "gpu" in spec.parts and (use == "new" or spec.scope == "host")


def device_name(spec: CheckSpec, slot: RankSlot) -> str:
    names = {"gpu": f"GPU {slot.placement.gpu}", "nic": slot.placement.hca}
    return "" if spec.scope == "host" else " + ".join(name for part in spec.parts if (name := names[part]))
