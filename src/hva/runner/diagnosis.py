"""Narrows failures down: runs the experiments that the rules ask for, and remembers what is dead."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from hva.agent.worker import AWAITING
from hva.diagnose.case import EXPERIMENTS, Case, End, Question, observation_of, unstarted_case
from hva.diagnose.limits import limit_finding
from hva.diagnose.reasoning import Conclusion, next_step
from hva.diagnose.table import finding
from hva.gate.judge import known_bug
from hva.gate.plan import Step, groups_of
from hva.launch.session import Session
from hva.model.diagnosis import Observation
from hva.model.facts import RankSlot
from hva.model.messages import Job, JobResult, RunExperiment, WorkerUse
from hva.model.parts import Part
from hva.model.result import Finding, Result
from hva.model.spec import CheckSpec, Unmet, Use
from hva.placement.fabric import all_rails, rail_at
from hva.placement.gids import job_gid
from hva.runner.jobs import Runs, device_name, runs_of
from hva.runner.state import Layout

_STATES = ("NIC state", "GPU state")


class _Dead(NamedTuple):
    use: Use
    # The GPU, the port, or the two ports of the path.
    parts: frozenset[Part]
    finding: Finding


class Diagnosis:
    """The diagnosis of one run. It only adds findings to checks that fail the gate, so it changes no verdict."""

    def __init__(self, session: Session, layout: Layout, most: float = math.inf) -> None:
        """Prepares to narrow down the `most` first failures."""
        self._cases_left = most
        self._session, self._layout = session, layout
        self._enabled = session.settings.config.diagnose and session.settings.sysroot is None
        self._remembered: dict[tuple[object, ...], Observation] = {}
        self._dead: list[_Dead] = []
        self._has_reproduced = False

    def runs_of(self, step: Step) -> Iterator[Runs]:
        """Runs a step, and adds the findings that explain each failure. What needs a dead part fails at once."""
        spec = step.spec
        blocked = self._blocked(spec, step.slots)
        settled = {**blocked, **self._unstarted(step)}
        explained: dict[RankSlot, Conclusion] = {}
        # A second run comes before the experiments, so that its worker is fresh, unless they have found a fault before.
        repeating = self._session.settings.repeat > 1
        early = repeating or self._has_reproduced
        hopeful = [slot for slot in step.slots if slot not in blocked]
        for runs in map(self._with_own_limits, runs_of(self._session, spec, hopeful)):
            yield _with(runs, settled, explained)  # An interrupt during the experiments must not lose the result.
            if early and not explained and (explained := self._unexpected_failures(step, runs)):
                yield _with(runs, settled, explained)
                if not repeating and all(each.reproduced for each in explained.values()):
                    return
        if not explained:
            yield _with(runs, settled, self._unexpected_failures(step, runs))

    def _with_own_limits(self, runs: Runs) -> Runs:
        """Replaces a failure's findings where a limit of hva's process explains it."""
        if not runs.failed:
            return runs
        worst = dict(runs.worst)
        for slot in _failed(worst):
            if limit := limit_finding(self._layout.facts[slot.host], worst[slot]):
                worst[slot] = replace(worst[slot], findings=(limit,))
        return Runs(worst, runs.count, runs.failed)

    def _unexpected_failures(self, step: Step, runs: Runs) -> dict[RankSlot, Conclusion]:
        """Diagnoses the failures, unless they are known ones: the policy explains those."""
        if any(step.decisions[slot].check_class != "must_pass" for slot in _failed(runs.worst)):
            return {}
        return self._conclude(step.spec, runs.worst)

    def explain(self, failures: Sequence[tuple[CheckSpec, Mapping[RankSlot, Result]]]) -> list[Finding | None]:
        """Returns the cause of each failure of a group, or None if none is known. The experiments run at once."""
        causes: list[Finding | None] = [None] * len(failures)
        cases: dict[int, tuple[Case, Sequence[RankSlot]]] = {}
        for number, (spec, group) in enumerate(failures):
            limits = (limit_finding(self._layout.facts[slot.host], group[slot]) for slot in _failed(group))
            causes[number] = next(filter(None, limits), None)
            if not causes[number] and self._session.settings.config.diagnose and (case := self._case(spec, group)):
                cases[number] = case
        for number, conclusion in zip(cases, self._conclusions(list(cases.values())), strict=True):
            causes[number] = conclusion.finding if conclusion.rule else None
        return causes

    def observe(self, experiments: Sequence[tuple[str, Sequence[RankSlot]]]) -> list[Observation]:
        """Runs each experiment on one slot, or on two, of which the second sends. Separate slots work at once."""
        config = self._session.settings.config
        limit_s = config.experiment_timeout_s * config.timeout_scale
        observations: dict[int, Observation] = {}
        while len(observations) < len(experiments):
            groups, busy = dict[int, list[Job]](), set[tuple[str, int]]()
            for number, (name, slots) in enumerate(experiments):
                workers = {(slot.host, slot.worker_index) for slot in slots}
                if number not in observations and busy.isdisjoint(workers):
                    busy |= workers
                    # A library says why it finds no device only the first time that a process asks.
                    use: WorkerUse = "new" if name in _STATES else "reuse"
                    groups[number] = [Job(slot, RunExperiment(name), limit_s, use) for slot in slots]
            observations.update(
                zip(groups, map(_observed, self._session.run_groups(list(groups.values()))), strict=True)
            )
        return [observations[number] for number in range(len(experiments))]

    def end_of(self, slot: RankSlot) -> End:
        facts, placement = self._layout.facts[slot.host], slot.placement
        own = rail_at(facts, slot)
        return End(
            host=facts.name,
            nic=str(own) if own else placement.hca,
            gpu=facts.runtime.gpu_name(placement.gpu) if placement.gpu < len(facts.runtime.devices) else None,
            gid=own.port.gid(placement.gid_index) if own and own.port.link_layer == "Ethernet" else None,
            api=self._layout.api,
        )

    def _conclude(self, spec: CheckSpec, results: Mapping[RankSlot, Result]) -> dict[RankSlot, Conclusion]:
        if not self._enabled or not spec.parts:
            return {}
        conclusions = {}
        for group in ({slot: results[slot] for slot in members} for members in groups_of(spec, list(results))):
            if self._enabled and (case := self._case(spec, group)):
                conclusions[min(_failed(group), key=lambda slot: _secondary(group[slot]))] = self._reason(*case)
        return conclusions

    def _case(self, spec: CheckSpec, group: Mapping[RankSlot, Result]) -> tuple[Case, Sequence[RankSlot]] | None:
        """Returns what is known of a group's failure, and the slots of its ends; None if it needs no diagnosis."""
        failed = sorted(_failed(group), key=lambda slot: _secondary(group[slot]))
        failures = [group[slot] for slot in failed]
        if not failed or any(map(_needs_no_diagnosis, failures)):
            return None
        slots = [*failed, *(slot for slot in group if slot not in failed)][: 2 if spec.group == "pair" else 1]
        if failures[0].failed_ports:
            slots = [self._on_port(failures[0].failed_ports[0], slots[0])]
        ends, ticket = [self.end_of(slot) for slot in slots], known_bug(spec, failures, self._layout.api)
        case = Case(spec, frozenset(spec.uses), failures, ends, ticket=ticket)
        return case, slots

    def _on_port(self, port: str, slot: RankSlot) -> RankSlot:
        """Returns the slot, moved to another port of its host."""
        topology = self._layout.facts[slot.host].topology
        for rail in all_rails(topology):
            if str(rail) == port != self.end_of(slot).nic:
                index = gid.index if (gid := job_gid(rail.port, topology.environ)) else -1
                placement = replace(slot.placement, hca=rail.nic.name, port=rail.port.number, gid_index=index)
                return replace(slot, placement=placement)
        return slot

    def _unstarted(self, step: Step) -> dict[RankSlot, Result]:
        broken = {slot: each.unmet for slot, each in step.decisions.items() if each.unmet_fails and each.unmet}
        return {
            slot: replace(unmet.as_result(slot.rank), findings=(self._why_broken(step.spec, slot, unmet),))
            for slot, unmet in broken.items()
            if unmet.kind == "broken" and self._enabled and not step.spec.synthetic
        }

    def _why_broken(self, spec: CheckSpec, slot: RankSlot, unmet: Unmet) -> Finding:
        if limit := limit_finding(self._layout.facts[slot.host], unmet.as_result()):
            return limit
        if unmet == self._layout.facts[slot.host].runtime.problem:
            unmet = replace(unmet, of_the_gpu=True)
        return self._reason(unstarted_case(spec, unmet, self.end_of(slot)), [slot]).finding

    def _reason(self, case: Case, slots: Sequence[RankSlot]) -> Conclusion:
        [step] = self._conclusions([(case, slots)])
        if self._layout.facts[slots[0].host].runtime.no_gpu and case.started and "nic" not in case.uses:
            part, summary = Part("run", device=f"the stand-in on {case.ends[0].host}"), step.finding.summary
            step = step._replace(finding=finding("stand-in-failed", part, summary, "observed"))
        self._cases_left -= 1
        self._enabled &= self._cases_left > 0
        self._has_reproduced |= step.reproduced
        if step.rule and (use := step.rule.kills):
            ends = case.ends if use == "path" else [case.ends[step.end]]
            self._dead.append(_Dead(use, frozenset(_part(end, use) for end in ends), step.finding))
        return step

    def _conclusions(self, cases: Sequence[tuple[Case, Sequence[RankSlot]]]) -> list[Conclusion]:
        """Answers the rules' questions, for all cases at once.

        What failed once isn't tried again, since failing takes long. What worked may have broken since.
        """
        steps = [next_step(case) for case, _ in cases]
        while questions := {number: step for number, step in enumerate(steps) if isinstance(step, Question)}:
            keys, needed = {}, {}
            for number, (name, end) in questions.items():
                slots = cases[number][1]
                asked = [slots[1 - end], slots[end]] if EXPERIMENTS[name].paired else [slots[end]]
                keys[number] = key = (name, slots[end].host) if name in _STATES else (name, *asked)
                if key not in self._remembered:
                    needed[key] = name, asked
            seen = dict(zip(needed, self.observe(list(needed.values())), strict=True))
            for key, observation in seen.items():
                if key[0] in _STATES or observation.seen not in ("works", "erratic"):
                    self._remembered[key] = observation
            for number, question in questions.items():
                case = cases[number][0]
                case.observations[question] = seen.get(keys[number]) or self._remembered[keys[number]]
                steps[number] = next_step(case)
        return [step for step in steps if isinstance(step, Conclusion)]

    def _blocked(self, spec: CheckSpec, slots: Sequence[RankSlot]) -> dict[RankSlot, Result]:
        blocked = {}
        for use, parts, why in self._dead:
            hit = [slot for slot in slots if use in spec.uses and _part(self.end_of(slot), use) in parts]
            if use == "path" and not (len(hit) == 2 and "traffic" in spec.uses):
                continue
            reason = f"not run, because of {why.cause} at {why.part}"
            for slot in hit[-1:] if use == "path" else hit:
                blocked[slot] = Result(
                    "fail", reason, slot.rank, device_name(spec, slot), symptom="blocked", findings=(why,)
                )
        for group in groups_of(spec, slots) if blocked else ():
            if first := next(filter(None, map(blocked.get, group)), None):
                others = (slot for slot in group if slot not in blocked)
                blocked |= {slot: Result("fail", first.reason, slot.rank, failed_by="partner") for slot in others}
        return blocked


def _observed(done: Sequence[JobResult]) -> Observation:
    if unfinished := [each.result for each in reversed(done) if each.result.outcome != "pass"]:
        return observation_of(min(unfinished, key=_secondary))
    return msgpack.decode(done[-1].answer, type=Observation)


def _part(end: End, use: Use) -> Part:
    return end.gpu_part if use == "gpu" else end.nic_part


def _failed(results: Mapping[RankSlot, Result]) -> list[RankSlot]:
    return [slot for slot, result in results.items() if result.outcome == "fail"]


def _secondary(result: Result) -> bool:
    """Tells whether a rank only lost its partner, or timed out waiting for it. That says nothing of the cause."""
    return result.failed_by == "partner" or result.call.startswith(AWAITING)


def _needs_no_diagnosis(failure: Result) -> bool:
    """Tells whether the check has named the cause itself, its host was lost, or its own code has a bug."""
    return bool(failure.findings) or failure.synth == "missing" or failure.failed_by == "exception"


def _with(runs: Runs, settled: Mapping[RankSlot, Result], explained: Mapping[RankSlot, Conclusion]) -> Runs:
    results, count = {**runs.worst, **settled}, runs.count if runs.worst else 0
    for slot, conclusion in explained.items():
        results[slot] = replace(results[slot], findings=(conclusion.finding, *results[slot].findings))
    return Runs(results, count, count if settled else runs.failed)
