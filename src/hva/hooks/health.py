"""Judges a hook's run: which failures are faults of the machine, and of which part."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hva.diagnose.limits import limit_finding
from hva.diagnose.reasoning import UNKNOWN
from hva.diagnose.table import blames_the_machine
from hva.hooks.status import WHOLE_RUN, HealthStatus
from hva.launch.session import Failure
from hva.model.facts import HostFacts
from hva.model.messages import DetectGpus, Job, JudgeNeed, ReadMachine, ReadOccupancy, RunCheck, RunExperiment, TryCpu
from hva.model.parts import Part, device_part
from hva.model.report import Report
from hva.model.result import Finding, Result
from hva.placement.ofi import device_provider
from hva.views.coverage import unheeded

# These describe the hook's own process, or a job that came in between. Jobs start with other limits and variables.
CAUSES_OF_THE_ENVIRONMENT = (
    *("memlock-low", "shm-small", "shm-unwritable", "device-permission", "no-devices"),
    *("masks-stacked", "mask-names-no-gpu", "nccl-setting-unmatched", "gpu-memory-full"),
    *("open-files-low", "thread-limit-low", "memory-limit-low", "stack-limit-unsafe", "file-size-limited"),
    *("cpu-time-limited", "map-count-low", "nccl-conf-misread", "nccl-net-unavailable"),
    *("socket-interface-local", "socket-interface-down", "socket-interface-no-address", "gloo-interface-missing"),
    *("nccl-file-unreadable", "nccl-file-malformed", "nccl-file-of-another-machine", "nccl-rails-left-out"),
    *("libfabric-missing", "libfabric-too-old", "libfabric-provider-missing", "libfabric-wrong-provider"),
    *("libfabric-no-interface", "libfabric-setting-harmful"),
)
# These are faults only where the host has devices that need libfabric.
_OF_A_PROVIDER = ("libfabric-no-device", "libfabric-omits-port", "libfabric-crashes")
# Only a job step has a VNI, so on most Slingshot hosts a hook can never use the ports.
_OUTSIDE_A_STEP = ("slingshot-no-service", "slingshot-vni-mismatch")
_OF_THE_RUNTIME = ("gpu-runtime-down", "gpu-library-unusable")
_SYSTEM_FILES = ("/etc/nccl.conf", "/etc/rccl.conf")


class Exemptions:
    """The findings of one run that must not drain the node. What follows from a failure shares its origin."""

    def __init__(self, facts: HostFacts, failures: Sequence[Failure], expected_gpus: int) -> None:
        self._facts, self._expected_gpus = facts, expected_gpus
        self._jobs = [each.job for each in failures if each.result.origin != "machine"]

    def covers_finding(self, finding: Finding) -> bool:
        if finding.cause in CAUSES_OF_THE_ENVIRONMENT or not blames_the_machine(finding) or self._cover(ReadMachine):
            return True
        if finding.cause == "partition-key-unusable":  # Jobs may set the index themselves, unless the host does.
            return self._facts.topology.setting_files.get("NCCL_IB_PKEY") not in _SYSTEM_FILES
        if finding.cause in _OF_A_PROVIDER:
            return device_provider(self._facts.topology) is None
        if finding.cause == "verbs-library-missing":  # In a container it is the image that lacks it.
            return self._facts.in_container
        # A runtime that doesn't start lists no GPU, and then only the bus can tell how many there are.
        uncounted = finding.cause == "fewer-than-expected" and finding.parts[0].device == "GPUs"
        on_the_bus = len(self._facts.topology.gpus) >= self._expected_gpus
        return self._cover_the_runtime and (finding.cause in _OF_THE_RUNTIME or (uncounted and on_the_bus))

    @property
    def cover_an_experiment(self) -> bool:
        return self._cover(RunExperiment)

    @property
    def _cover_the_runtime(self) -> bool:
        problem = self._facts.runtime.problem
        if problem is None:
            return False
        result = problem.as_result()
        return result.outcome == "skip" or result.origin != "machine" or bool(limit_finding(self._facts, result))

    def _cover(self, task: type) -> bool:
        return any(isinstance(job.task, task) for job in self._jobs)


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
    # The names of the NICs that it is about.
    nics: frozenset[str] = frozenset()

    def __str__(self) -> str:
        return ": ".join(filter(None, (f"{self.part} {self.cause}".strip(), self.text)))


def health_of(report: Report, facts: HostFacts, failures: Sequence[Failure], spared: Mapping[str, str]) -> HealthStatus:
    """Returns the node's health from a run. `spared` holds the checks that some device was spared, and why."""
    problems = list(_Judge(report, facts, failures).problems())
    if faults := sorted((each for each in problems if not each.excused), key=lambda each: not each.cause):
        others = len({each.part for each in faults if each.part} - {faults[0].part})
        message = str(faults[0]) + (f" (and {others} more part(s))" if others else "")
        names = {name for each in faults for name in each.nics}
        at_fault = (_address(nic.bdf) for nic in facts.topology.nics if nic.bdf and nic.name in names)
        return HealthStatus("faulty", message, failed=(*dict.fromkeys(each.check for each in faults), *at_fault))

    passes = [entry.id for entry in report.tests if any(result.outcome == "pass" for result in entry.results)]
    whole = [entry.id for entry in report.tests if (entry.status == "pass" or entry.waived) and not entry.not_covered]
    shut_out = bool(passes and problems) and all(each.cause in _OUTSIDE_A_STEP for each in problems)
    problems = [] if shut_out else problems
    idle = None if passes else report.failure
    doubt = str(problems[0]) if problems else report.stopped or idle
    passed = () if report.stopped else (*whole, *([] if doubt or spared else [WHOLE_RUN]))
    gpus, nics = _accounted_for(report, facts)
    if doubt:
        return HealthStatus("unknown", doubt, passed=passed, gpus=gpus, nics=nics)
    where = " on simulated GPUs" if report.simulated else " on a CPU" if report.cpu_stand_in else ""
    left = f"; left alone: {next(iter(spared.values()))}" if spared else ""
    left += "; left alone: the ports, for want of a CXI service or VNI" * shut_out
    left += "".join(f"; {_named(each)} is {each.waiver}" for each in report.findings if each.waived)
    left += "".join(f"; {line}" for line in unheeded(report))
    return HealthStatus("healthy", f"{len(passes)} check(s) passed{where}{left}", passed=passed, gpus=gpus, nics=nics)


def _accounted_for(report: Report, facts: HostFacts) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the GPUs and the NICs that keep no node drained: those at work, and those whose error is waived."""
    waived = (each for each in report.findings if each.waived)
    parts = [part for each in waived for part in each.parts]
    gpus = [_gpu(facts, ordinal) for ordinal in range(len(facts.runtime.devices))]
    gpus += [_short(part.label) for part in parts if part.kind == "gpu"]
    names = {part.nic_name for part in parts}
    nics = [nic.bdf for nic in facts.topology.nics if nic.name in names or any(port.active for port in nic.ports)]
    nics += [part.device for part in parts if part.kind == "card"]
    return tuple(dict.fromkeys(gpus)), tuple(_address(bdf) for bdf in nics if bdf)


class _Judge:
    def __init__(self, report: Report, facts: HostFacts, failures: Sequence[Failure]) -> None:
        self._report, self._facts, self._failures = report, facts, failures
        self._exemptions = Exemptions(facts, failures, report.config["expect"].get("gpus", 0))
        self._marks = {(each.part, each.cause): each.waiver for each in report.findings}
        # The findings that checks made themselves, as against those of the diagnosis.
        self._own = {
            found for each in failures if isinstance(each.job.task, RunCheck) for found in each.result.findings
        }

    def problems(self) -> Iterator[_Problem]:
        for entry in self._report.tests:
            if entry.gate_fail and entry.check_class == "must_pass":
                for result in entry.results:
                    if result.outcome in ("fail", "skip") and result.synth != "missing" and not result.waived:
                        nics = {Part("nic", device=port).nic_name for port in result.failed_ports}
                        yield from (each._replace(nics=each.nics | nics) for each in self._of_result(result, entry.id))
        for finding in self._report.findings:
            if finding.severity == "error" and not finding.checks and finding.cause != _ECHO_OF_A_FAILURE:
                yield self._of_finding(finding, WHOLE_RUN)
        # The run may have ended before any check could fail for these.
        runtime = self._facts.runtime
        of_a_stand_in = (TryCpu, DetectGpus) if runtime.no_gpu and runtime.devices else TryCpu
        for each in self._failures:
            if not isinstance(each.job.task, (RunCheck, RunExperiment, of_a_stand_in)):
                excused = each.result.origin != "machine" or bool(limit_finding(self._facts, each.result))
                yield self._problem(self._asked(each.job), each.result.reason, WHOLE_RUN, excused)

    def _asked(self, job: Job) -> Sequence[Part]:
        """Returns the part that a job other than a check asked about."""
        match job.task:
            case JudgeNeed(of_the_gpu=True):
                return [Part("gpu", device=str(job.slot.placement.gpu))]
            case JudgeNeed() if job.slot.placement.hca:
                return [Part("nic", device=job.slot.placement.hca)]
            case DetectGpus() | ReadOccupancy():
                return [Part("component", device="GPU driver")]
        return []

    def _of_result(self, result: Result, check: str) -> Iterator[_Problem]:
        if limits := [each for each in result.findings if each.severity == "error" and not blames_the_machine(each)]:
            yield self._of_finding(limits[0], check)
            return
        errors = [each for each in result.findings if each.severity == "error"]
        if own := [each for each in errors if each in self._own]:
            yield from (self._of_finding(finding, check) for finding in own)
            return
        blocked = result.symptom == "blocked"
        # An experiment that failed for no fault of the machine casts doubt on all that rests on experiments.
        doubtful = bool(blocked or result.failed_by or result.synth) and self._exemptions.cover_an_experiment
        excused = result.outcome == "skip" or result.origin != "machine" or (blocked and doubtful)
        if excused or not errors:
            yield self._problem(device_part("", result.device).leaves, result.reason, check, excused)
            return
        for finding in errors:
            problem = self._of_finding(finding, check)
            # An experiment that proves nothing doesn't undo the failure that it was to explain.
            inconclusive = finding.cause == UNKNOWN or (doubtful and not problem.excused)
            yield problem._replace(cause="", text=result.reason, excused=False) if inconclusive else problem

    def _of_finding(self, finding: Finding, check: str) -> _Problem:
        cause = "" if finding.cause in _VAGUE_CAUSES else finding.cause
        nics = frozenset(part.nic_name for part in finding.parts)
        mark = self._marks.get((finding.part, finding.cause))
        text = finding.summary + (f"; {mark}" if mark else "")
        return _Problem(_label(finding), cause, text, check, self._exemptions.covers_finding(finding), nics)

    def _problem(self, parts: Sequence[Part], text: str, check: str, excused: bool) -> _Problem:
        """Returns a problem with no known cause. The GPUs among its parts are given by ordinal."""
        labels = (_gpu(self._facts, int(part.device)) if part.kind == "gpu" else part.label for part in parts)
        return _Problem(" + ".join(labels), "", text, check, excused, frozenset(part.nic_name for part in parts))


def _label(finding: Finding) -> str:
    return _short(" + ".join(filter(None, (part.label for part in finding.parts))))


def _named(finding: Finding) -> str:
    return f"{_label(finding)} {finding.cause}".strip()


def _gpu(facts: HostFacts, ordinal: int) -> str:
    """Names a GPU by its address, because an ordinal counts within the job's mask."""
    return _short(facts.runtime.label(ordinal))


def _address(bdf: str) -> str:
    return bdf.removeprefix("0000:")


def _short(part: str) -> str:
    """Drops the usual PCI domain, so that a GPU fits the 20 characters that `sinfo -R` shows."""
    return part.replace(" 0000:", " ")
