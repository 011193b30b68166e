"""Streams, and the kernels and events that are queued on them."""

import threading
import time
from array import array
from collections.abc import Callable, Sequence
from ctypes import c_void_p
from dataclasses import dataclass

from hva.drivers.call_hooks import spared
from hva.drivers.gpu.backend import Argument, Backend, Launch, Limits, Memset
from hva.drivers.gpu.kernels import Signature, signatures
from hva.inject.injector import active_injector, injects_declared_fault
from hva.kit.gpu.buffers import Buffer, copy_between
from hva.kit.outcomes import Mismatch

_THREADS = 256
_BLOCKS_PER_UNIT = 4
_PAUSE_S = 0.02
# Under a fault that takes a wait away, the proof must not depend on how soon a busy host gets to look.
_PAUSE_UNDER_FAULT_S = 10.0
# `hva prove --sweep` removes waits that no check has declared, and pays this for each that survives.
_PAUSE_IN_A_SWEEP_S = 0.5
_WAITS = ("stream_wait", "stream_wait_event", "stream_wait_value", "event_record", "event_wait", "device_wait")
# The calls that make a later copy wait.
_MARKS = ("pointer_set",)


@dataclass(frozen=True)
class Kernel:
    handle: int
    signature: Signature
    # The way to launch it, as in `Launch.via`.
    via: Callable[[Launch, int], None] | None = None

    def pack(self, values: Sequence[Buffer | int]) -> list[Argument]:
        """Converts the values to the types that the kernel's source declares."""
        kinds = self.signature.parameters
        if len(values) != len(kinds):
            raise TypeError(f"{self.signature.name} takes {len(kinds)} arguments, not {len(values)}")
        if any(isinstance(value, Buffer) and kind is not c_void_p for kind, value in zip(kinds, values, strict=True)):
            raise TypeError(f"{self.signature.name} takes a number where it was given a buffer")
        numbers = [value.device_address() if isinstance(value, Buffer) else value for value in values]
        return [kind(number) for kind, number in zip(kinds, numbers, strict=True)]


@dataclass(frozen=True)
class Module:
    """A unit of `drivers.gpu.kernels` on one device."""

    backend: Backend
    handle: int
    unit: str

    def kernel(self, name: str) -> Kernel:
        return Kernel(self.backend.module_function(self.handle, name), signatures(self.unit)[name])


def indices(count: int, first: int = 0) -> bytes:
    """Returns the 32-bit words that `write_indices` must give."""
    return array("I", range(first, first + count)).tobytes()


@dataclass(frozen=True)
class Event:
    backend: Backend
    handle: int

    def wait(self) -> None:
        self.backend.event_wait(self.handle)

    def done(self) -> bool:
        return self.backend.event_done(self.handle)

    def seconds_since(self, start: "Event") -> float:
        return self.backend.event_elapsed(start.handle, self.handle)


class Pause:
    """A host function that holds a stream briefly, so that a missing wait shows. Its length fails no healthy device."""

    def __init__(self, limit_s: float = _PAUSE_S) -> None:
        self._limit = _PAUSE_UNDER_FAULT_S if injects_declared_fault(*_WAITS, *_MARKS) else limit_s
        self._released = threading.Event()
        # The pause's length; None until it is over.
        self.seconds: float | None = None

    def __call__(self) -> None:
        started = time.perf_counter()
        if not self._released.wait(self._limit) and (injector := active_injector()) and injector.dropped_wait:
            self._released.wait(_PAUSE_IN_A_SWEEP_S)
        self.seconds = time.perf_counter() - started

    def release(self) -> None:
        self._released.set()


class Stream:
    """An in-order queue of work. It waits for no other, and not for the null stream either."""

    def __init__(self, backend: Backend, limits: Limits, handle: int) -> None:
        self.backend = backend
        self.handle = handle
        self.pauses: list[Pause] = []
        # The functions that release the stream if the check ends first, by the address that it waits on.
        self.releases: dict[int, Callable[[], object]] = {}
        self._limits = limits

    def copy(self, target: Buffer, source: Buffer) -> None:
        self.backend.submit(copy_between(target, source, self.backend), self.handle)

    def memset(self, target: Buffer, byte: int) -> None:
        self.backend.submit(Memset(target.address, byte, target.size), self.handle)

    def launch(self, kernel: Kernel, *args: Buffer | int, blocks: int = 0, threads: int = 0, shared: int = 0) -> None:
        """Queues a kernel. By default the grid has a thread for each word of the largest buffer, or fills the GPU."""
        threads = threads or min(_THREADS, self._limits.max_block)
        words = max((arg.words for arg in args if isinstance(arg, Buffer)), default=1)
        blocks = blocks or max(1, min(-(-words // threads), _BLOCKS_PER_UNIT * self._limits.compute_units))
        self.backend.submit(Launch(kernel.handle, blocks, threads, kernel.pack(args), shared, kernel.via), self.handle)

    def call(self, function: Callable[[], object]) -> None:
        """Queues a host function, which must make no GPU call."""
        self.backend.stream_call(self.handle, function)

    def pause(self, limit_s: float = _PAUSE_S) -> Pause:
        """Keeps the work that is queued next from being done before anybody could have looked."""
        pause = Pause(limit_s)
        self.pauses.append(pause)
        with spared():
            self.call(pause)
        return pause

    def record(self, event: Event) -> None:
        self.backend.event_record(event.handle, self.handle)

    def wait_for(self, event: Event) -> None:
        """Makes the stream wait, not the host."""
        self.backend.stream_wait_event(self.handle, event.handle)

    def wait(self) -> None:
        """Waits, and verifies that the pauses are over. Data may not show that: HIP can queue our read behind it."""
        self.backend.stream_wait(self.handle)
        if any(pause.seconds is None for pause in self.pauses):
            raise Mismatch("the wait for a stream returned before its work was done")

    def done(self) -> bool:
        return self.backend.stream_done(self.handle)
