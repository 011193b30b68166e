"""The result of one run of one check on one slot, and its findings."""

from datetime import date
from signal import SIGKILL, SIGTERM
from typing import Literal

from msgspec import Struct

from hva.model.collective import Route
from hva.model.metric import Metric
from hva.model.parts import Part
from hva.model.rate import Rate

# `none`: the rank took no part. `na`: the check could not observe what it needs.
Outcome = Literal["pass", "fail", "skip", "none", "na"]
# Set when the harness had to make up the result, because the check delivered none.
Synth = Literal["", "crash", "timeout", "corrupt", "missing"]
# What ended a failed check: a wrong value, a failed driver call, the other rank, or any other exception.
FailedBy = Literal["comparison", "call", "partner", "exception"]
Severity = Literal["warning", "error"]
# `observed`: something was executed. `static`: it was read from the machine's state.
Evidence = Literal["observed", "static", "hypothesis", "refuted"]
# What a check saw, where the failed call and its error don't say it. `stuck`: the GPU didn't finish in time.
# `no-gid`: the port has no usable GID. `mixed-link-layers`: one port is RoCE and the other InfiniBand.
# `undelivered`: a write did not complete, and `error` has something other than its status.
# `blocked`: the check was not run, because an experiment had found its device or path dead.
Symptom = Literal["", "stuck", "undelivered", "no-gid", "mixed-link-layers", "blocked"]
# Where a failure may come from. `environment`: other jobs, the scheduler, or what this process was started with.
# `hva`: its own code or a check's, or a time limit too short to mean anything. Only `machine` can drain a node.
Origin = Literal["machine", "environment", "hva"]
# What is in flight until a new worker has started.
STARTING = "hva's own start"
# How the name of the call in flight begins while a rank waits for another.
AWAITING = "a wait for the other rank", "a wait for rank "


class WaiverMark(Struct, frozen=True, kw_only=True):
    """What a site's waiver says of a finding."""

    reason: str
    # The last day on which it holds.
    until: date
    expired: bool = False
    # The finding's own. While the waiver holds, an error is reported as a warning.
    severity: Severity = "error"

    def __str__(self) -> str:
        return f"{'its waiver ran out after' if self.expired else 'waived until'} {self.until}: {self.reason}"


class Finding(Struct, frozen=True, kw_only=True):
    """A statement about a part of the machine. One of severity `error` fails the gate."""

    part: str
    # The single parts that `part` names. Code reads these; `part` is for people, and serves as a key.
    parts: tuple[Part, ...] = ()
    cause: str
    severity: Severity
    evidence: Evidence
    summary: str
    remedy: str
    checks: tuple[str, ...] = ()
    # The command that shows it again. The report fills it in.
    repeat: str | None = None
    # What a repair ticket calls each device in `part`, such as `node7/mlx5_3: GUID a088:c203:0000:0003`.
    serials: tuple[str, ...] = ()
    # The kernel's last lines about the part, if they gave the finding.
    log: tuple[str, ...] = ()
    # The other causes that experiments have excluded.
    ruled_out: tuple[str, ...] = ()
    # For a host, or the PCIe switch of a GPU, that has too few devices: how many it lacks.
    lacking: int | None = None
    waiver: WaiverMark | None = None

    @property
    def waived(self) -> bool:
        """Tells whether it would fail the gate but for a waiver. The part is as bad as with an error."""
        return self.waiver is not None and not self.waiver.expired and self.waiver.severity == "error"

    @property
    def grade(self) -> Severity | Literal["waived"]:
        return "waived" if self.waived else self.severity

    @property
    def is_error(self) -> bool:
        """Tells whether it is an error, waived or not."""
        return self.severity == "error" or self.waived


class Result(Struct, frozen=True, omit_defaults=True):
    outcome: Outcome
    reason: str = ""
    rank: int = 0
    device: str = ""
    duration_ms: float = 0.0
    synth: Synth = ""
    # The signal that a crashed worker died of, and whether a worker outlived SIGKILL.
    signal: int = 0
    unkillable: bool = False
    failed_by: FailedBy | None = None
    # The driver call that failed or never returned, and the name of its error.
    call: str = ""
    error: str = ""
    # The number that a libfabric provider gave with a failed completion, in its own numbering.
    provider_error: int = 0
    symptom: Symptom = ""
    origin: Origin = "machine"
    # The ports that failed, if a check tries several: `mlx5_3` or `mlx5_3:2`. `call` and `error` are the first's.
    failed_ports: tuple[str, ...] = ()
    # In a failed collective: the ranks of its group whose data was wrong or missing, or that never arrived.
    suspects: tuple[int, ...] = ()
    # Set in a failed collective of several ranks: the host of its group, or empty if the run has no other group.
    group: str | None = None
    # What the check and its drivers printed.
    output: str = ""
    findings: tuple[Finding, ...] = ()
    # What ties a failure to its error findings. `findings`: the check ran to its end, and failed only by reporting
    # them. `diagnosis`: they were found afterwards, as its cause. Without either, it may have failed for more.
    explained_by: Literal["", "findings", "diagnosis"] = ""
    # Under `--repeat`: another of its runs failed in another way.
    varied: bool = False
    # It failed only through findings that are waived.
    waived: bool = False
    # Only a pass has any. `withheld` says why it lacks some or all.
    metrics: tuple[Metric, ...] = ()
    withheld: tuple[str, ...] = ()
    # The rates of the parts that it loaded. The launcher judges them, and the report has only its verdict.
    rates: tuple[Rate, ...] = ()
    # The driver functions that it called, and what it compared with. The report has both once, in the check's entry.
    calls: tuple[str, ...] = ()
    oracles: tuple[str, ...] = ()
    # The shared libraries that its worker had mapped, if it measured. The report lists them once, for the whole run.
    libraries: tuple[str, ...] = ()
    # The GPUs and ports that it opened. The report counts them, under `exercised`.
    gpus: tuple[int, ...] = ()
    ports: tuple[str, ...] = ()
    # What NCCL or RCCL used, if the check ran a collective.
    route: Route | None = None
    # How often an injected fault took effect.
    faults_fired: int = 0
    # The second run of a failed check, in a fresh process.
    rerun: "Result | None" = None

    @property
    def speaks_for_its_group(self) -> bool:
        """Tells whether the reason names its own ranks. The rank that gave it may only have seen another's fault."""
        return self.group is not None and self.failed_by in ("comparison", "partner")


def is_secondary(result: Result) -> bool:
    """Tells whether a rank only lost its partner, or timed out waiting for it. That says nothing of the cause."""
    return result.failed_by == "partner" or result.call.startswith(AWAITING)


def distance_from_the_cause(failure: Result) -> tuple[bool, bool]:
    """Ranks a group's failures. A collective library also fails on the ranks that have lost another."""
    return failure.failed_by == "partner", failure.error == "ncclRemoteError"


# Another process has the GPU, or has used up its memory or the host's.
_NO_ROOM = (
    *("hipErrorOutOfMemory", "CUDA_ERROR_OUT_OF_MEMORY", "CUDA_ERROR_DEVICE_UNAVAILABLE"),
    *("CL_MEM_OBJECT_ALLOCATION_FAILURE", "CL_OUT_OF_HOST_MEMORY", "ENOMEM", "FI_ENOMEM", "EMFILE", "ENFILE"),
)
# These work the disk and the CPU, and no device.
_CALLS_OF_NO_DEVICE = ("dlopen", "hiprtc", STARTING)


def origin_of(failure: Result, hurried: bool = False) -> Origin:
    """Returns the origin of a worker's failure. `hurried` says that it ran out of a shortened time limit.

    A crash or a hang is the machine's only inside a driver, or where the kernel can't end the process.
    """
    if failure.call.startswith(_CALLS_OF_NO_DEVICE) or failure.error in _NO_ROOM:
        return "environment"
    if (failure.call, failure.error) == ("fi_domain", "FI_ENOSYS"):  # The scheduler gave us no CXI service.
        return "environment"
    if failure.failed_by == "exception":
        return "hva"
    if failure.failed_by:
        # A failed call that has no name is a library that could not be loaded.
        return "environment" if failure.failed_by == "call" and not failure.call else "machine"
    if failure.signal in (SIGKILL, SIGTERM):  # From the kernel when memory runs out, or from a scheduler.
        return "environment"
    return "hva" if hurried or not (failure.call or failure.unkillable) else "machine"
