"""Sends jobs to the workers: questions, and runs of checks on their groups."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from msgspec import msgpack
from msgspec.structs import replace

from hva.gate.devices import busy_slots
from hva.gate.judge import reduce_outcomes
from hva.gate.plan import groups_of
from hva.gate.selection import time_limit, wants_gpu_alone
from hva.launch.session import Session
from hva.measure.crippled import better_try, is_crippled, judged, to_try_again
from hva.measure.samples import pooled
from hva.measure.shortfalls import best_of_two, to_measure_again
from hva.model.facts import Group, HostFacts, RankSlot
from hva.model.messages import Borrows, Job, RunCheck, Task, WorkerUse
from hva.model.result import Result
from hva.model.spec import CheckSpec
from hva.placement.burn import burn_groups
from hva.placement.ofi import nic_for


def ask_hosts(
    session: Session,
    task: Task,
    kind: Any,
    *,
    fresh: bool = False,
    only: Sequence[str] | None = None,
    limit_s: float = math.inf,
) -> dict[str, Any]:
    """Returns the answer of each host that isn't lost, or the Result of its failure to give one."""
    # Slot 0 is the first local rank's, which so inherits a worker that has already loaded the driver.
    slots = [RankSlot(rank=0, host=host, worker_index=0) for host in (session.hosts if only is None else only)]
    answers = zip(slots, ask_slots(session, slots, task, kind, fresh=fresh, limit_s=limit_s), strict=True)
    return {slot.host: answer for slot, answer in answers if slot.host not in session.lost}


def ask_slots(
    session: Session,
    slots: Sequence[RankSlot],
    task: Task,
    kind: Any,
    *,
    fresh: bool = False,
    limit_s: float = math.inf,
) -> list[Any]:
    """Returns each slot's answer, or the Result of its failure to give one."""
    limit = min(limit_s, session.settings.config.probe_timeout_s)
    jobs = [Job(slot, task, limit, "new" if fresh else "reuse") for slot in slots]
    return [
        msgpack.decode(done.answer, type=kind) if done.result.outcome == "pass" else done.result
        for done in session.run(jobs)
    ]


def check_jobs(
    session: Session,
    spec: CheckSpec,
    groups: Sequence[Group],
    *,
    use: WorkerUse | None = None,
    limit_s: float | None = None,
    tasks: Sequence[RunCheck] = (),
) -> list[list[Job]]:
    """Returns each group's jobs, for `Session.run_groups`. A proof gives the rest: `tasks` has one for each member."""
    isolate = session.settings.isolate
    usual: WorkerUse = "new" if isolate == "all" else "reuse_after_failure" if isolate == "none" else "reuse"
    worker: WorkerUse = "new" if spec.fresh_process else use or usual
    limit_s = limit_s or time_limit(spec, session.settings, session.gpus)
    shares_gpus = "gpu" in spec.parts and (worker == "new" or spec.scope == "host")
    alone = wants_gpu_alone(spec)
    plain, jobs = RunCheck(spec.id), []
    for group in groups:
        busy = busy_slots(spec, group) if any(slot.busy_gpus for slot in group) else {}
        own = [
            replace(task, busy=busy[slot]) if slot in busy else task
            for slot, task in zip(group, tasks or [plain] * len(group), strict=True)
        ]
        if "collective" in spec.uses:
            own[0] = replace(own[0], members=tuple(_gpu_name(session, slot) for slot in group))
        # What a fault does to a borrowed worker would outlast the check.
        borrows = "" if worker == "new" or any(task.injection for task in own) else _borrows(spec)
        job = partial(Job, timeout_s=limit_s, worker=worker, shares_gpus=shares_gpus, borrows=borrows, alone=alone)
        jobs.append(list(map(job, group, own)))
    return jobs


def _borrows(spec: CheckSpec) -> Borrows:
    if "second process" not in spec.uses or spec.group != "rank" or spec.scope == "gpu":
        return ""
    return "any" if spec.scope == "host" else "neighbour"


def _gpu_name(session: Session, slot: RankSlot) -> str:
    return f"GPU {slot.placement.gpu}" + (f" of {slot.host}" if session.settings.hosts[1:] else "")


def has_hung(spec: CheckSpec, result: Result) -> bool:
    """Tells whether a check has used up its time. A collective ends itself just before its limit."""
    return result.synth == "timeout" or ("collective" in spec.uses and result.symptom == "stuck")


def run_check(session: Session, spec: CheckSpec, slots: Sequence[RankSlot]) -> dict[RankSlot, Result]:
    """Runs a check once. Ranks that measure alone take turns on each host, whose devices share links and memory."""
    if spec.is_the_burn:
        return _run_burn(session, spec, slots)
    if not (session.settings.measuring and spec.measures and spec.group == "rank"):
        return run_groups(session, spec, groups_of(spec, slots))
    results: dict[RankSlot, Result] = {}
    for worker_index in sorted({slot.worker_index for slot in slots}):
        results |= run_groups(session, spec, [(slot,) for slot in slots if slot.worker_index == worker_index])
    return {slot: results[slot] for slot in slots}


def _run_burn(session: Session, spec: CheckSpec, slots: Sequence[RankSlot]) -> dict[RankSlot, Result]:
    """Runs the burn once on each idle GPU. Its readings renew its limit, so a hang shows long before its end."""
    busy, settings = busy_slots(spec, slots), session.settings
    shares = burn_groups([slot for slot in slots if slot not in busy], session.facts, settings.config)
    limit_s = time_limit(spec, replace(settings, duration_s=0), session.gpus)
    groups = []
    for group in shares:
        tasks = [RunCheck(spec.id, burn=share) for share in group.values()]
        tasks[0] = replace(tasks[0], members=tuple(_gpu_name(session, slot) for slot in group))
        [jobs] = check_jobs(session, spec, [tuple(group)], limit_s=limit_s, tasks=tasks)
        groups.append([replace(job, outlives_partners=True) for job in jobs])
    results = {
        slot: Result("na", busy[slot], slot.rank) if slot in busy else Result("none", rank=slot.rank) for slot in slots
    }
    for group, done in zip(shares, session.run_groups(groups), strict=True):
        results.update(zip(group, (each.result for each in done), strict=True))
    return {slot: located(session, spec, (slot,), slot, result) for slot, result in results.items()}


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
        results = with_rates_judged(session, spec, run_check(session, spec, slots))
        failed += any(result.outcome == "fail" for result in results.values())
        worst = {slot: _worse(worst[slot], result) if worst else result for slot, result in results.items()}
        yield Runs(worst, count, failed)
        if spec.disruptive and any(has_hung(spec, result) for result in results.values()):
            return
    # Beside a failure, figures count only if a waiver may excuse it.
    figures_count = spec.level != "burn" and (settings.config.waivers or not failed)
    if figures_count and (short := to_measure_again(list(worst.values()), settings.config)):
        worst = _measured_again(session, spec, worst, short)
        yield Runs(worst, count, failed or any(result.outcome == "fail" for result in worst.values()))
    if failed and settings.repeat == 1 and settings.isolate != "none" and settings.config.rerun_failed:
        yield Runs(_with_second_run(session, spec, worst), 1, failed)


def with_rates_judged(session: Session, spec: CheckSpec, results: dict[RankSlot, Result]) -> dict[RankSlot, Result]:
    """Fails each slot that has a crippled part. It first gets a second try, with nothing else running on its host."""
    results, tried = dict(results), set[tuple[RankSlot, str]]()
    # A second try may raise the siblings' rate, and so make another part fall short.
    while due := {
        slot.host: (slot, short)
        for slot, short in reversed(to_try_again(results).items())
        if any((slot, name) not in tried for name, _ in short)
    }:
        tried.update((slot, name) for slot, short in due.values() for name, _ in short)
        alone = {replace(slot, second_try=short): slot for slot, short in due.values()}
        for slot, second in run_groups(session, spec, [(slot,) for slot in alone]).items():
            results[alone[slot]] = better_try(results[alone[slot]], second)
    return judged(results)


def _worse(earlier: Result, later: Result) -> Result:
    """Returns the worse result, with both runs' findings and samples."""
    kept = earlier if reduce_outcomes([earlier.outcome, later.outcome]) == earlier.outcome else later
    if earlier.outcome == later.outcome == "fail" and _way_of_failing(earlier) != _way_of_failing(later):
        kept = replace(kept, varied=True)
    findings = tuple(dict.fromkeys((*earlier.findings, *later.findings)))
    return replace(kept, findings=findings, metrics=pooled(kept, later if kept is earlier else earlier))


def _way_of_failing(result: Result) -> object:
    return result.explained_by, result.failed_by, result.synth, result.failed_ports


def _with_second_run(session: Session, spec: CheckSpec, results: dict[RankSlot, Result]) -> dict[RankSlot, Result]:
    """Runs a failed check again, in the new worker that took the failed one's place.

    That tells a broken primitive from an intermittent one, or from an earlier check's damage. A burn is too long,
    and a crippled part has had its second try.
    """
    failed = [slot for slot, result in results.items() if result.outcome == "fail" and not is_crippled(result)]
    again = {} if spec.level == "burn" else run_check(session, spec, _with_partners(spec, results, failed))
    again = with_rates_judged(session, spec, again)
    return {slot: replace(result, rerun=again.get(slot)) for slot, result in results.items()}


def _measured_again(
    session: Session, spec: CheckSpec, results: dict[RankSlot, Result], short: dict[int, set[str]]
) -> dict[RankSlot, Result]:
    """Measures again the figures in `short`, which holds them by their slot's position. A failure counts as usual."""
    labels = {slot: short.get(position, set()) for position, slot in enumerate(results)}
    again = run_check(session, spec, _with_partners(spec, results, [slot for slot in results if labels[slot]]))
    return results | {slot: _with_second_figures(results[slot], again[slot], labels[slot]) for slot in again}


def _with_second_figures(first: Result, second: Result, labels: set[str]) -> Result:
    if second.outcome != "fail":
        return best_of_two(first, second, labels)
    if first.outcome != "fail":
        return second
    return replace(_worse(first, second), metrics=best_of_two(first, second, labels).metrics)


def _with_partners(spec: CheckSpec, results: dict[RankSlot, Result], slots: Sequence[RankSlot]) -> list[RankSlot]:
    wanted = set(slots)
    return [slot for group in groups_of(spec, list(results)) if not wanted.isdisjoint(group) for slot in group]


def run_groups(session: Session, spec: CheckSpec, groups: Sequence[Group]) -> dict[RankSlot, Result]:
    """Runs a check on these groups at once. One that is disruptive keeps off a busy GPU."""
    busy = {slot: why for group in groups if spec.disruptive for slot, why in busy_slots(spec, group).items()}
    results = {slot: Result("na", why, slot.rank) for slot, why in busy.items()}
    idle = [group for group in groups if group[0] not in busy]
    for group, done in zip(idle, session.run_groups(check_jobs(session, spec, idle)), strict=True):
        results.update(zip(group, (each.result for each in done), strict=True))
    return {slot: located(session, spec, group, slot, results[slot]) for group in groups for slot in group}


def located(session: Session, spec: CheckSpec, group: Group, slot: RankSlot, result: Result) -> Result:
    """Adds the slot's device, and to a collective's failure its group."""
    facts = session.facts.get(slot.host) if "ofi" in spec.uses else None
    result = replace(result, device=device_name(spec, slot, facts))
    if "collective" not in spec.uses or result.outcome != "fail" or len(group) == 1:
        return result
    return replace(result, group=slot.host if spec.group == "host" and session.settings.hosts[1:] else "")


def device_name(spec: CheckSpec, slot: RankSlot, facts: HostFacts | None = None) -> str:
    """Names what a check runs on. Without the host's facts, its NIC is taken to be the slot's."""
    names = {"gpu": f"GPU {slot.placement.gpu}", "nic": nic_for(spec, facts, slot) if facts else slot.placement.hca}
    return "" if spec.scope == "host" else " + ".join(name for part in spec.parts if (name := names[part]))
