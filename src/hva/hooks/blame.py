"""From a run to a hook's answer: the faults of the machine, each with its part."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hva.diagnose.limits import limit_finding
from hva.diagnose.reasoning import UNKNOWN
from hva.diagnose.table import blames_the_machine
from hva.gate.plan import Plan
from hva.hooks.answer import WHOLE_RUN, Answer
from hva.hooks.excuses import Excuses, is_excused
from hva.launch.session import Failure
from hva.model.facts import HostFacts
from hva.model.messages import DetectGpus, Job, JudgeNeed, ReadOccupancy, RunCheck, RunExperiment, TryCpu
from hva.model.report import Report
from hva.model.result import Finding, Result
from hva.views.coverage import unheeded

# Their code adds nothing to their summary.
_VAGUE_CAUSES = (UNKNOWN, "need-broken")
_ECHO_OF_A_FAILURE = "probe-failed"


class _Problem(NamedTuple):
    part: str
    cause: str
    text: str
    check: str
    # It may be no fault of the machine.
    excused: bool

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"{self.part} {self.cause}".strip(), self.text)))


def answer_from(
    report: Report, plan: Plan, facts: HostFacts, failures: Sequence[Failure], spared: Mapping[str, str]
) -> Answer:
    """`spared` holds the checks that some device was spared, and why."""
    problems = list(_Judge(report, plan, facts, failures).problems())
    if faults := sorted((each for each in problems if not each.excused), key=lambda each: not each.cause):
        others = len({each.part for each in faults if each.part} - {faults[0].part})
        message = str(faults[0]) + (f" (and {others} more part(s))" if others else "")
        words = set(re.findall(r"[\w.-]*\w", " ".join(map(str, faults))))
        at_fault = (_address(nic.bdf) for nic in facts.topology.nics if nic.bdf and nic.name in words)
        return Answer("faulty", message, failed=(*dict.fromkeys(each.check for each in faults), *at_fault))

    passes = [entry.id for entry in report.tests if any(result.outcome == "pass" for result in entry.results)]
    whole = [entry.id for entry in report.tests if entry.status == "pass" and not entry.not_covered]
    doubt = str(problems[0]) if problems else report.stopped or (None if passes else report.failure or "no check ran")
    passed = () if report.stopped else (*whole, *([] if doubt or spared else [WHOLE_RUN]))
    gpus = tuple(_gpu(facts, ordinal) for ordinal in range(len(facts.runtime.devices)))
    nics = tuple(_address(nic.bdf) for nic in facts.topology.nics if nic.bdf and any(port.active for port in nic.ports))
    if doubt:
        return Answer("unknown", doubt, passed=passed, gpus=gpus, nics=nics)
    where = " on simulated GPUs" if report.simulated else " on a CPU" if report.cpu_stand_in else ""
    left = f"; left alone: {next(iter(spared.values()))}" if spared else ""
    left += "".join(f"; {line}" for line in unheeded(report))
    return Answer("healthy", f"{len(passes)} check(s) passed{where}{left}", passed=passed, gpus=gpus, nics=nics)


class _Judge:
    def __init__(self, report: Report, plan: Plan, facts: HostFacts, failures: Sequence[Failure]) -> None:
        self._report, self._facts, self._failures = report, facts, failures
        self._excuses = Excuses(facts, failures, report.config["expect"].get("gpus", 0))
        # Whether each check that could not start is excused, by its id and the reason that it fails with.
        self._unstarted = {
            (step.spec.id, decision.unmet.reason): self._excuses.covers_need(step.spec, slot, decision.unmet)
            for step in plan.steps
            for slot, decision in step.decisions.items()
            if decision.unmet
        }

    def problems(self) -> Iterator[_Problem]:
        for entry in self._report.tests:
            if entry.gate_fail and entry.check_class == "must_pass":
                for result in entry.results:
                    if result.outcome in ("fail", "skip") and result.synth != "missing":
                        yield from self._of_result(result, entry.id)
        for finding in self._report.findings:
            if finding.severity == "error" and not finding.checks and finding.cause != _ECHO_OF_A_FAILURE:
                yield self._of_finding(finding, WHOLE_RUN)
        # The run may have ended before any check could fail for these.
        runtime = self._facts.runtime
        of_a_stand_in = (TryCpu, DetectGpus) if runtime.no_gpu and runtime.devices else TryCpu
        for each in self._failures:
            if not isinstance(each.job.task, (RunCheck, RunExperiment, of_a_stand_in)):
                excused = is_excused(each) or bool(limit_finding(self._facts, each.result))
                yield _Problem(self._asked(each.job), "", each.result.reason, WHOLE_RUN, excused)

    def _asked(self, job: Job) -> str:
        match job.task:
            case JudgeNeed(name) if name.startswith("gpu"):
                return _gpu(self._facts, job.slot.placement.gpu)
            case JudgeNeed():
                return job.slot.placement.hca or ""
            case DetectGpus() | ReadOccupancy():
                return "GPU driver"
        return ""

    def _of_result(self, result: Result, check: str) -> Iterator[_Problem]:
        if limits := [each for each in result.findings if each.severity == "error" and not blames_the_machine(each)]:
            yield self._of_finding(limits[0], check)
            return
        run, unstarted = self._excuses.run_of(check, result), self._unstarted.get((check, result.reason))
        if run and (own := [each for each in run.result.findings if each.severity == "error"]):
            yield from (self._of_finding(finding, check) for finding in own)
            return
        # What neither ran nor lacked a need was left out because an experiment had found its device dead.
        doubtful = unstarted is None and self._excuses.cover_an_experiment
        excused = result.outcome == "skip" or (is_excused(run) if run else unstarted or doubtful)
        diagnoses = [each for each in result.findings if each.severity == "error"]
        if excused or not diagnoses:
            yield _Problem(self._device(result), "", result.reason, check, excused)
            return
        for finding in diagnoses:
            problem = self._of_finding(finding, check)
            # An experiment that proves nothing doesn't undo the failure that it was to explain.
            inconclusive = finding.cause == UNKNOWN or (doubtful and not problem.excused)
            yield _Problem(problem.part, "", result.reason, check, False) if inconclusive else problem

    def _of_finding(self, finding: Finding, check: str) -> _Problem:
        part = "" if finding.part == self._facts.name else finding.part.removeprefix(f"{self._facts.name}/")
        cause = "" if finding.cause in _VAGUE_CAUSES else finding.cause
        return _Problem(_short(part), cause, finding.summary, check, self._excuses.covers_finding(finding))

    def _device(self, result: Result) -> str:
        return re.sub(r"^GPU (\d+)", lambda match: _gpu(self._facts, int(match[1])), result.device)


def _gpu(facts: HostFacts, ordinal: int) -> str:
    """By its address, because an ordinal counts within the job's mask."""
    return _short(facts.runtime.label(ordinal))


def _address(bdf: str) -> str:
    return bdf.removeprefix("0000:")


def _short(part: str) -> str:
    """Without the usual PCI domain, a GPU fits the 20 characters that `sinfo -R` shows."""
    return part.replace(" 0000:", " ")
