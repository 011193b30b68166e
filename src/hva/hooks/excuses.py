"""Which failures may be no fault of the machine, but of the hook's set-up, of a job that came in between, or of hva."""

from collections.abc import Sequence

from hva.diagnose.limits import limit_finding
from hva.diagnose.table import blames_the_machine
from hva.launch.session import Failure
from hva.model.facts import HostFacts
from hva.model.messages import ReadMachine, RunExperiment
from hva.model.result import Finding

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


class Exemptions:
    """The findings of one run that must not drain the node. What follows from a failure shares its origin."""

    def __init__(self, facts: HostFacts, failures: Sequence[Failure], expected_gpus: int) -> None:
        self._facts, self._expected_gpus = facts, expected_gpus
        self._jobs = [each.job for each in failures if each.result.origin != "machine"]

    def covers_finding(self, finding: Finding) -> bool:
        if finding.cause in CAUSES or not blames_the_machine(finding) or self._cover(ReadMachine):
            return True
        if finding.cause == "partition-key-unusable":  # Jobs may set the index themselves, unless the host does.
            return self._facts.topology.setting_files.get("NCCL_IB_PKEY") not in _SYSTEM_FILES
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
