"""Narrows each failure down to its cause, and remembers what is dead."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from hva.diagnose.blame import broken_library
from hva.diagnose.case import Case, End, unstarted_case
from hva.diagnose.limits import limit_finding
from hva.diagnose.reasoning import UNKNOWN, Conclusion
from hva.diagnose.table import finding
from hva.gate.judge import known_bug
from hva.gate.plan import Step, groups_of
from hva.gate.waivers import Waivers
from hva.launch.session import Session
from hva.model.facts import RankSlot
from hva.model.parts import Part
from hva.model.result import Finding, Result, is_secondary
from hva.model.spec import CheckSpec, Unmet, Use
from hva.runner.collective_diagnosis import CollectiveDiagnosis
from hva.runner.experiments import Experiments
from hva.runner.jobs import Runs, device_name, located, runs_of
from hva.runner.state import Layout
from hva.runner.waivers import waivers_on


class _Dead(NamedTuple):
    use: Use
    # The GPU, the port, or the two ports of the path.
    parts: frozenset[Part]
    finding: Finding
    # It was found through libfabric. That says nothing of verbs on the same port, nor the other way round.
    by_ofi: bool


class Diagnosis:
    """The diagnosis of one run. It only adds findings to failed checks, so only through a waiver can it count."""

    def __init__(self, session: Session, layout: Layout, most: float = math.inf) -> None:
        """Prepares to narrow down the `most` first failures."""
        self._cases_left = most
        self._session, self._layout = session, layout
        self._enabled = session.settings.config.diagnose and session.settings.sysroot is None
        self._experiments = Experiments(session, layout)
        self._collectives = CollectiveDiagnosis(session, layout, self._experiments)
        self.observe, self.end_of = self._experiments.observe, self._experiments.end_of
        self._dead: list[_Dead] = []
        self._has_reproduced = False
        # The hosts on which a collective has failed without any other host.
        self.fail_by_themselves: set[str] = set()

    @cached_property
    def _waivers(self) -> Waivers:
        """Returns the waivers. Their failures don't count against the bound, since each needs its cause to pass."""
        return waivers_on(self._layout.facts.values(), self._layout.config)

    def runs_of(self, step: Step) -> Iterator[Runs]:
        """Runs a step, and adds the findings that explain each failure. What needs a dead part fails at once."""
        for runs in self._collective_runs(step) if "collective" in step.spec.uses else self._runs(step):
            yield runs
        if runs.failed and self._session.settings.config.waivers:
            worst = {slot: self._with_other_ports(step.spec, slot, each) for slot, each in runs.worst.items()}
            yield Runs(worst, runs.count, runs.failed)
        if runs.failed:
            unexpected = [slot for slot in _failed(runs.worst) if step.decisions[slot].check_class == "must_pass"]
            if "collective" in step.spec.uses and step.spec.group == "host":
                self.fail_by_themselves.update(slot.host for slot in unexpected)
            self._collectives.learn(step.spec, (each for slot in unexpected for each in runs.worst[slot].findings))

    def _with_other_ports(self, spec: CheckSpec, slot: RankSlot, result: Result) -> Result:
        """Diagnoses each failed port after the first, since a waiver needs the cause of each."""
        for port in result.failed_ports[1:] if result.explained_by == "diagnosis" else ():
            alone = Result("fail", result.reason, slot.rank, failed_by="comparison", failed_ports=(port,))
            if self._enabled and (case := self._case(spec, {slot: alone})):
                result = replace(result, findings=(*result.findings, self._reason(*case).finding))
        return result

    def _runs(self, step: Step) -> Iterator[Runs]:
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

    def _collective_runs(self, step: Step) -> Iterator[Runs]:
        """Runs a collective. A group's failure is run again and diagnosed only if it is the group's first."""
        spec, collectives = step.spec, self._collectives
        blocked = self._blocked(spec, step.slots)
        settled = {**blocked, **self._unstarted(step)}
        hopeful = [slot for slot in step.slots if slot not in blocked]
        for runs in map(self._with_own_limits, runs_of(self._session, spec, hopeful)):
            yield _with(runs, settled, {})
            groups = _failed_groups(spec, runs.worst) if runs.failed else []
            if self._session.settings.repeat == 1 and groups and all(collectives.recall(spec, each) for each in groups):
                break
        # All groups are diagnosed side by side, so the bound on the number of cases is not for them.
        if groups and self._session.settings.config.diagnose and _is_unexpected(step, runs):
            causes = zip(groups, collectives.diagnose(spec, groups), strict=True)
            yield _with(runs, settled, {_first_failed(group): Conclusion(cause) for group, cause in causes})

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
        """Diagnoses the failures, unless they are known ones."""
        return self._conclude(step.spec, runs.worst) if _is_unexpected(step, runs) else {}

    def explain(self, failures: Sequence[tuple[CheckSpec, Mapping[RankSlot, Result]]]) -> list[Finding | None]:
        """Returns the cause of each failure of a group, or None if none is known. The experiments run at once.

        A collective's group has all its members, in their order.
        """
        causes: list[Finding | None] = [None] * len(failures)
        cases: dict[int, tuple[Case, Sequence[RankSlot]]] = {}
        collectives: dict[int, tuple[CheckSpec, Mapping[RankSlot, Result]]] = {}
        for number, (spec, group) in enumerate(failures):
            limits = (limit_finding(self._layout.facts[slot.host], group[slot]) for slot in _failed(group))
            causes[number] = next(filter(None, limits), None)
            if causes[number] or not self._session.settings.config.diagnose:
                continue
            if "collective" in spec.uses:
                collectives |= {number: (spec, group)} if _wants_a_cause(group) else {}
            elif case := self._case(spec, group):
                cases[number] = case
        for number, conclusion in zip(cases, self._experiments.conclusions(list(cases.values())), strict=True):
            causes[number] = conclusion.finding if conclusion.rule else None
            self._collectives.learn(failures[number][0], [conclusion.finding])
        for number, cause in zip(collectives, self._collectives.causes(list(collectives.values())), strict=True):
            causes[number] = None if cause.cause == UNKNOWN else cause
        return causes

    def _conclude(self, spec: CheckSpec, results: Mapping[RankSlot, Result]) -> dict[RankSlot, Conclusion]:
        if not self._enabled or not spec.parts:
            return {}
        conclusions = {}
        for group in ({slot: results[slot] for slot in members} for members in groups_of(spec, list(results))):
            if self._enabled and (case := self._case(spec, group)):
                conclusions[_first_failed(group)] = self._reason(*case)
        return conclusions

    def _case(self, spec: CheckSpec, group: Mapping[RankSlot, Result]) -> tuple[Case, Sequence[RankSlot]] | None:
        """Returns what is known of a group's failure, and the slots of its ends; None if it needs no diagnosis."""
        failed = sorted(_failed(group), key=lambda slot: is_secondary(group[slot]))
        failures = [group[slot] for slot in failed]
        if not failed or any(map(_needs_no_diagnosis, failures)):
            return None
        slots = [*failed, *(slot for slot in group if slot not in failed)][: 2 if spec.group == "pair" else 1]
        if failures[0].failed_ports:
            slots = [self._experiments.on_port(failures[0].failed_ports[0], slots[0])]
        ends, ticket = [self.end_of(slot, spec.uses) for slot in slots], known_bug(spec, failures, self._layout.api)
        case = Case(spec, frozenset(spec.uses), failures, ends, ticket=ticket)
        return case, slots

    def _unstarted(self, step: Step) -> dict[RankSlot, Result]:
        broken = {slot: each.unmet for slot, each in step.decisions.items() if each.unmet_fails and each.unmet}
        return {
            slot: replace(
                unmet.as_result(slot.rank),
                findings=(self._why_broken(step.spec, slot, unmet),),
                explained_by="diagnosis",
            )
            for slot, unmet in broken.items()
            if unmet.kind == "broken" and self._enabled and not step.spec.synthetic
        }

    def _why_broken(self, spec: CheckSpec, slot: RankSlot, unmet: Unmet) -> Finding:
        if limit := limit_finding(self._layout.facts[slot.host], unmet.as_result()):
            return limit
        if (library := self._layout.facts[slot.host].collectives) and unmet == library.problem:
            return broken_library(self.end_of(slot), unmet.reason)
        if unmet == self._layout.facts[slot.host].runtime.problem:
            unmet = replace(unmet, of_the_gpu=True)
        return self._reason(unstarted_case(spec, unmet, self.end_of(slot, spec.uses)), [slot]).finding

    def _reason(self, case: Case, slots: Sequence[RankSlot]) -> Conclusion:
        [step] = self._experiments.conclusions([(case, slots)])
        if self._layout.facts[slots[0].host].runtime.no_gpu and case.started and "nic" not in case.uses:
            part, summary = Part("run", device=f"the stand-in on {case.ends[0].host}"), step.finding.summary
            step = step._replace(finding=finding("stand-in-failed", part, summary, "observed"))
        self._cases_left -= not (self._layout.config.waivers and self._waivers.applied(step.finding).waived)
        self._enabled &= self._cases_left > 0
        self._has_reproduced |= step.reproduced
        if step.rule and (use := step.rule.kills):
            ends = case.ends if use == "path" else [case.ends[step.end]]
            self._dead.append(_Dead(use, frozenset(_part(end, use) for end in ends), step.finding, "ofi" in case.uses))
        return step

    def _blocked(self, spec: CheckSpec, slots: Sequence[RankSlot]) -> dict[RankSlot, Result]:
        blocked: dict[RankSlot, Result] = {}
        for use, parts, why, by_ofi in self._dead:
            if use != "gpu" and by_ofi != ("ofi" in spec.uses):
                continue
            hit = [slot for slot in slots if use in spec.uses and _part(self.end_of(slot, spec.uses), use) in parts]
            if use == "path" and not (len(hit) == 2 and "traffic" in spec.uses):
                continue
            blocked |= {slot: self._not_run(spec, slot, why) for slot in (hit[-1:] if use == "path" else hit)}
        for group in groups_of(spec, slots) if "collective" in spec.uses else ():
            if blocked.keys().isdisjoint(group) and (hang := self._collectives.hang_of(spec, group)):
                check, cause = hang
                unrun = replace(self._not_run(spec, group[0], cause), reason=f"not run, because {check} hung")
                blocked[group[0]] = replace(unrun, failed_by="partner")
        for group in groups_of(spec, slots) if blocked else ():
            if first := next(filter(None, map(blocked.get, group)), None):
                others = (slot for slot in group if slot not in blocked)
                blocked |= {slot: Result("fail", first.reason, slot.rank, failed_by="partner") for slot in others}
                if "collective" in spec.uses:
                    blocked |= {slot: located(self._session, spec, group, slot, blocked[slot]) for slot in group}
        return blocked

    def _not_run(self, spec: CheckSpec, slot: RankSlot, why: Finding) -> Result:
        reason = f"not run, because of {why.cause} at {why.part}"
        device = device_name(spec, slot, self._layout.facts[slot.host])
        return Result("fail", reason, slot.rank, device, symptom="blocked", findings=(why,), explained_by="diagnosis")


def _part(end: End, use: Use) -> Part:
    return end.gpu_part if use == "gpu" else end.nic_part


def _failed(results: Mapping[RankSlot, Result]) -> list[RankSlot]:
    return [slot for slot, result in results.items() if result.outcome == "fail"]


def _first_failed(group: Mapping[RankSlot, Result]) -> RankSlot:
    return min(_failed(group), key=lambda slot: is_secondary(group[slot]))


def _is_unexpected(step: Step, runs: Runs) -> bool:
    """Tells whether no failure is a known one, which the policy explains."""
    return all(step.decisions[slot].check_class == "must_pass" for slot in _failed(runs.worst))


def _failed_groups(spec: CheckSpec, results: Mapping[RankSlot, Result]) -> list[dict[RankSlot, Result]]:
    groups = ({slot: results[slot] for slot in members} for members in groups_of(spec, list(results)))
    return list(filter(_wants_a_cause, groups))


def _wants_a_cause(group: Mapping[RankSlot, Result]) -> bool:
    """Tells whether a collective's group has failed, and needs a diagnosis. A warning of its own is no cause."""
    failures = [
        replace(result, findings=tuple(each for each in result.findings if each.severity == "error"))
        for result in group.values()
        if result.outcome == "fail"
    ]
    return bool(failures) and not any(map(_needs_no_diagnosis, failures))


def _needs_no_diagnosis(failure: Result) -> bool:
    """Tells whether the check has named the cause itself, its host was lost, or its own code has a bug."""
    return bool(failure.findings) or failure.synth == "missing" or failure.failed_by == "exception"


def _with(runs: Runs, settled: Mapping[RankSlot, Result], explained: Mapping[RankSlot, Conclusion]) -> Runs:
    results, count = {**runs.worst, **settled}, runs.count if runs.worst else 0
    for slot, conclusion in explained.items():
        findings = (conclusion.finding, *results[slot].findings)
        results[slot] = replace(results[slot], findings=findings, explained_by="diagnosis")
    return Runs(results, count, count if settled else runs.failed)
