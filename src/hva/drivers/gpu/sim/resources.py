"""The objects that every family of calls shares: contexts, and what is made in one."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from hva.drivers.gpu.sim.devices import Device
from hva.drivers.gpu.sim.status import RefusalError


@dataclass(eq=False, kw_only=True)
class Resource:
    """An object with a handle. It dies with its context, if it has one."""

    context: "Context | None"
    # False for what the driver makes and frees by itself. Only the others can leak.
    owned_by_caller: bool = True
    handle: int = 0

    def release(self) -> None:
        """Gives back what it holds, once no queued work uses it."""

    def __str__(self) -> str:
        return f"{type(self).__name__.lower()} {self.handle:#x}"


@dataclass(eq=False, kw_only=True)
class Context(Resource):
    """A CUDA context, or what HIP keeps for a device."""

    device: Device
    context: None = None
    # The retains of a primary context.
    references: int = 0
    flags: int = 0
    # The devices whose memory its kernels may reach.
    peers: set[Device] = field(default_factory=set)
    # The error of its queued work, if any. From then on every call in the context reports it.
    fault: RefusalError | None = None

    def __post_init__(self) -> None:
        self.null_stream = Stream(context=self, blocking=True)

    def check(self) -> None:
        if self.fault:
            raise self.fault.with_traceback(None)


@dataclass
class Clock:
    """The time that a stream's finished work has taken. It is a whole number, so that differences are exact."""

    picoseconds: int = 0


@dataclass(eq=False, kw_only=True)
class Stream(Resource):
    context: Context
    # A blocking stream waits for the null stream, and the null stream for it.
    blocking: bool
    priority: int = 0
    clock: Clock = field(default_factory=Clock)
    pending: deque["Operation"] = field(default_factory=deque)
    # While set, it takes the stream's work in place of the scheduler, as a graph that is being captured does.
    capture: Callable[["Work"], "Operation"] | None = None


@dataclass(frozen=True, kw_only=True)
class Work:
    """A task that a stream can run any number of times. `run` raises RefusalError to fault the context."""

    run: Callable[[], object] = lambda: None
    # Its time by `rates.py`. None for code of the host's, which takes as long as it really does.
    seconds: float | None = 0.0
    # Releasing one of these waits for the work.
    uses: tuple[Resource, ...] = ()
    # `run` may block, so it gets a thread and doesn't hold the driver's lock.
    threaded: bool = False
    # The work waits for a store that any other work may make, so while it runs nothing is held back.
    spins: bool = False
    # The host may wait for its effect without making a call, so it is held back only for a while.
    watched: bool = False
    # For a wait: tells whether it is over. One that is by its turn needs no thread.
    is_met: Callable[[], object] | None = None


@dataclass(eq=False)
class Operation:
    """One queued run of some work on a stream."""

    work: Work
    stream: Stream
    serial: int
    after: list["Operation"]
    polled: bool = False
    wanted: bool = False
    started: bool = False
    done: bool = False
    seconds: float = 0.0
