"""Which failures may be no fault of the machine, but of the hook's set-up, of a job that came in between, or of hva."""

from collections.abc import Sequence
from signal import SIGKILL, SIGTERM

from hva.diagnose.limits import limit_reached
from hva.diagnose.table import blames_the_machine
from hva.launch.session import Failure
from hva.model.facts import HostFacts, RankSlot
from hva.model.messages import DetectGpus, JudgeNeed, ReadMachine, RunCheck, RunExperiment
from hva.model.result import STARTING, Finding, Result
from hva.model.spec import CheckSpec, Unmet

# These describe the hook's own process, or a job that came in between. Jobs start with other limits and variables.
CAUSES = (
    *("memlock-low", "shm-small", "shm-unwritable", "device-permission", "no-devices"),
    *("masks-stacked", "mask-names-no-gpu", "nccl-setting-unmatched", "gpu-memory-full"),
    *("open-files-low", "thread-limit-low", "memory-limit-low", "stack-limit-unsafe", "file-size-limited"),
    *("cpu-time-limited", "map-count-low", "nccl-conf-misread", "nccl-net-unavailable"),
    *("socket-interface-local", "socket-interface-down", "socket-interface-no-address", "gloo-interface-missing"),
    *("nccl-file-unreadable", "nccl-file-malformed", "nccl-file-of-another-machine", "nccl-rails-left-out"),
)
_OF_THE_RUNTIME = ("gpu-runtime-down", "gpu-library-unusable")
_SYSTEM_FILES = ("/etc/nccl.conf", "/etc/rccl.conf")
# Another process has the GPU, or has used up its memory or the host's.
_NO_ROOM = (
    *("hipErrorOutOfMemory", "CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_DEVICE_UNAVAILABLE"),
    *("CL_MEM_OBJECT_ALLOCATION_FAILURE", "CL_OUT_OF_HOST_MEMORY", "ENOMEM", "EMFILE", "ENFILE"),
)
# They work the disk and the CPU, and no device.
_CALLS_OF_NO_DEVICE = ("dlopen", "hiprtc", STARTING)
# As the kernel sends when memory runs out, or a scheduler when it cleans up.
_SIGNALS_FROM_OUTSIDE = (SIGKILL, SIGTERM)


def is_excused(failure: Failure) -> bool:
    """A crash or a hang counts against the machine only inside a driver, or where the kernel won't let go."""
    result = failure.result
    if result.call.startswith(_CALLS_OF_NO_DEVICE) or result.error in _NO_ROOM:
        return True
    if result.failed_by:
        # A failed call that has no name is a library that could not be loaded.
        return result.failed_by == "exception" or (result.failed_by == "call" and not result.call)
    return failure.hurried or result.signal in _SIGNALS_FROM_OUTSIDE or not (result.call or result.unkillable)


class Excuses:
    """What follows from a failure shares its excuse."""

    def __init__(self, facts: HostFacts, failures: Sequence[Failure], expected_gpus: int) -> None:
        self._facts, self._expected_gpus = facts, expected_gpus
        self._jobs = [each.job for each in failures if is_excused(each)]
        self._runs = {
            (each.job.task.id, each.result.reason): each for each in failures if isinstance(each.job.task, RunCheck)
        }

    def run_of(self, check: str, result: Result) -> Failure | None:
        """The failure as its worker gave it, before any diagnosis. None if the check didn't run."""
        return self._runs.get((check, result.reason))

    def covers_need(self, spec: CheckSpec, slot: RankSlot, unmet: Unmet) -> bool:
        """One that isn't broken is a policy's demand that the host doesn't meet, as on a node of another kind."""
        if unmet == self._facts.runtime.problem:
            return self._cover_the_runtime
        asked = (job.task.name for job in self._jobs if isinstance(job.task, JudgeNeed) and job.slot == slot)
        return _is_ours(unmet) or not set(asked).isdisjoint(spec.needs)

    def covers_finding(self, finding: Finding) -> bool:
        if finding.cause in CAUSES or not blames_the_machine(finding) or self._cover(ReadMachine):
            return True
        if finding.cause == "partition-key-unusable":  # Jobs may set the index themselves, unless the host does.
            return self._facts.topology.setting_files.get("NCCL_IB_PKEY") not in _SYSTEM_FILES
        if finding.cause == "verbs-library-missing":  # In a container it is the image that lacks it.
            return self._facts.in_container
        # A runtime that doesn't start lists no GPU, and then only the bus can tell how many there are.
        uncounted = finding.cause == "fewer-than-expected" and finding.part == f"{self._facts.name}/GPUs"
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
        return _is_ours(problem) or self._cover(DetectGpus) or bool(limit_reached(self._facts.limits, problem.reason))

    def _cover(self, task: type) -> bool:
        return any(isinstance(job.task, task) for job in self._jobs)


def _is_ours(unmet: Unmet) -> bool:
    return unmet.kind != "broken" or unmet.for_us_alone
