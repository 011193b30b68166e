"""What the launcher, a host's supervisor and its workers say to each other."""

from typing import Literal

from msgspec import Struct

from hva.model.burn import BurnShare
from hva.model.facts import CpuPlatform, HostFacts, RankSlot
from hva.model.injection import Injection
from hva.model.occupancy import Devices
from hva.model.result import Result
from hva.model.settings import Backend, Settings
from hva.model.telemetry import Readings

# A worker's end of its channel. It is far from the low numbers that a careless check or driver may write to.
RESULT_DESCRIPTOR = 60
# As the receiver of a PeerMessage: all other members of the group.
EVERYONE = -1


class ReadMachine(Struct, tag=True):
    """Answered with the host's name and topology, as HostFacts."""


class DetectGpus(Struct, tag=True):
    """Answered with a GpuRuntime."""

    # The simulator that is to stand in, on a host that has no GPU.
    backend: Backend | None = None


class TryCpu(Struct, tag=True):
    """Runs a kernel on the platform, or fails. Answered with a GpuRuntime; with None if there is no such platform."""

    platform: CpuPlatform


class FindCollectiveLibrary(Struct, tag=True):
    """Answered with a CollectiveLibrary."""


class FindLibfabric(Struct, tag=True):
    """Answered with an OfiStack."""

    wanted_by: str


class ReadMembership(Struct, tag=True):
    """Answered with a Membership."""

    # The run's simulated hosts, of which the simulator makes its IMEX domains.
    simulated: tuple[str, ...] = ()


class LookUpSymbols(Struct, tag=True):
    """Answered with whether each is there."""

    names: tuple[str, ...]


class AskMachine(Struct, tag=True):
    """Answered with the JSON that a snapshot keeps for the host checks' question of this name."""

    name: str


class JudgeNeed(Struct, tag=True):
    """Answered with an Unmet, or None."""

    name: str
    of_the_gpu: bool = False


class ReadOccupancy(Struct, tag=True):
    """Answered with an Occupancy."""

    ordinals: tuple[int, ...]


class Claim(Struct, tag=True):
    """Asks for devices' locks. The supervisor, which is to hold them, answers it itself, with a Grant."""

    folder: str
    devices: Devices
    purpose: str
    # What this run's processes know each other by, and the runs whose locks it has inherited.
    run: str
    inherited: tuple[str, ...] = ()


class RunCheck(Struct, tag=True, omit_defaults=True):
    id: str
    # With one, the answer is a Trace.
    injection: Injection | None = None
    # What keeps a GPU that it works on busy.
    busy: str = ""
    # Variables to set on top of the check's own. The job must ask for a new worker.
    env: tuple[tuple[str, str], ...] = ()
    # For member 0 of a collective: what to call each member's GPU.
    members: tuple[str, ...] = ()
    burn: BurnShare | None = None


class RunExperiment(Struct, tag=True):
    """Answered with an Observation."""

    name: str


class ReadCards(Struct, tag=True):
    """Reads every card's error counters from the host's files."""


class ReadNicLabels(Struct, tag=True):
    """Reads the NICs' serial numbers, which a bad card may be slow to give."""


class ReadCounters(Struct, tag=True):
    """Answered with the Counters of these GPUs and ports."""

    ordinals: tuple[int, ...]
    ports: tuple[str, ...]


class ReadKernelLog(Struct, tag=True):
    """Answered with a LogReading of what follows the record of this number. None asks only where the log ends."""

    after: int | None = None


Task = (
    RunExperiment
    | ReadCounters
    | ReadCards
    | ReadNicLabels
    | ReadKernelLog
    | ReadMachine
    | DetectGpus
    | TryCpu
    | FindCollectiveLibrary
    | FindLibfabric
    | ReadMembership
    | LookUpSymbols
    | AskMachine
    | JudgeNeed
    | ReadOccupancy
    | Claim
    | RunCheck
)
# `reuse`: the slot's worker, which a failure ends. `reuse_after_failure`: only a crash or a timeout ends it.
# `discard_after`: the slot's worker, ended afterwards. `new`: a new process for this job alone.
WorkerUse = Literal["reuse", "reuse_after_failure", "discard_after", "new"]
# `neighbour`: that of the next rank, which waits meanwhile. `any`: all, as the job is its host's only one.
Borrows = Literal["", "neighbour", "any"]


class Setup(Struct, tag=True):
    """The launcher's first message."""

    settings: Settings
    # The link can be cut without notice, so the supervisor gives up a launcher that falls silent.
    remote: bool = False


class HostFactsUpdate(Struct, tag=True):
    """The host's facts, for all its workers from now on."""

    facts: HostFacts


class Job(Struct, tag=True, omit_defaults=True):
    slot: RankSlot
    task: Task
    timeout_s: float
    worker: WorkerUse = "reuse"
    # The session fills in these three: the job's id, its index in its group, and the size of that group.
    number: int = 0
    member: int = 0
    group_size: int = 1
    # It opens GPUs on which a warm worker other than its own has a context.
    shares_gpus: bool = False
    # The workers that it may borrow for its children. Without any, each child is a new process.
    borrows: Borrows = ""
    # It fills or loads its GPU, so what earlier checks have kept for each other is given up first.
    alone: bool = False
    # It goes on when another member of its group fails.
    outlives_partners: bool = False


class JobReadings(Struct, tag=True):
    """What a running job has measured since its last such message. Each starts the job's time limit again."""

    job: int
    readings: Readings


class JobResult(Struct, tag=True, omit_defaults=True):
    job: int
    result: Result
    # The answer to a task that has one, encoded.
    answer: bytes = b""


class PeerMessage(Struct, tag=True):
    """A message between two members of a group, one of which is member 0.

    The sender gives its own job, and the receiver as `member`. The receiver gets its own job, and the sender.
    """

    job: int
    # Member 0 may give EVERYONE.
    member: int
    payload: bytes


class PeerBroadcast(Struct, tag=True):
    """Member 0's message for these jobs of one host, which crosses the network once."""

    jobs: list[int]
    payload: bytes


class PeerExited(Struct, tag=True):
    """Another member of this job's group has ended."""

    job: int
    member: int
    partner: Result


class Ping(Struct, tag=True):
    """A supervisor's question whether a worker that waits for another rank is alive. The worker sends it back."""

    job: int


class Hello(Struct, tag=True):
    """A supervisor's first message. Its form never changes, so that any two versions can tell that they differ."""

    version: str


ToSupervisor = Setup | HostFactsUpdate | Job | PeerMessage | PeerBroadcast | PeerExited
# What a worker sends for the launcher.
FromJob = JobResult | JobReadings | PeerMessage
FromSupervisor = Hello | FromJob
ToWorker = HostFactsUpdate | Job | PeerMessage | PeerExited | Ping
FromWorker = FromJob | Ping
