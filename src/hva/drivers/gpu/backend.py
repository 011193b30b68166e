"""The interface of every GPU back end, on one device.

Each method names the operation of the table that it calls. Faults use these names, on every back end.

An address is an integer, and adding to it gives an address in the same allocation. A back end whose memory has
no addresses makes them up, outside the host's. Handles are integers too.
"""

import ctypes
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from hva.drivers.call_hooks import spared
from hva.drivers.table import Table
from hva.model.facts import RuntimeGpu

Api = Literal["hip", "cuda", "opencl"]
Direction = Literal["h2d", "d2h", "d2d"]
# Optional features. `mapped`: kernels reach pinned memory. `register`: they reach memory that the host already has.
Feature = Literal["mapped", "register", "managed"]
# A kernel's argument. An address is a `c_void_p`.
Argument = ctypes.c_void_p | ctypes.c_uint32 | ctypes.c_uint64

# The stream that synchronous work is ordered on. It never waits for the others, nor they for it.
NULL_STREAM = 0


@dataclass(frozen=True, kw_only=True)
class Limits:
    """The limits and features that a device reports."""

    compute_units: int
    max_block: int
    # The shared memory that a block may have without opting in to more.
    shared_per_block: int
    features: frozenset[Feature]
    # The largest single allocation, where the driver sets a limit.
    max_allocation: int | None = None
    # OpenCL makes both optional.
    fp64: bool = True
    fp32_denormals: bool = True


@dataclass(frozen=True)
class Copy:
    """A copy: `memcpy`, or `memcpy_async` on a stream. The host's side is pageable, pinned or registered memory."""

    target: int
    source: int
    size: int
    direction: Direction
    # The other device, if the target is on one: `memcpy_peer` and `memcpy_peer_async`, on HIP and CUDA.
    peer: "Backend | None" = None


@dataclass(frozen=True)
class Memset:
    """A fill: `memset`, or `memset_async` on a stream."""

    target: int
    byte: int
    size: int


@dataclass(frozen=True)
class Launch:
    """A `launch` in one dimension. `shared` is each block's dynamic shared memory, in bytes."""

    function: int
    blocks: int
    threads: int
    args: Sequence[Argument]
    shared: int = 0
    # Makes the launch on the given stream in another way than the plain call, on HIP and CUDA.
    via: "Callable[[Launch, int], None] | None" = None


Work = Copy | Memset | Launch


class Submission(NamedTuple):
    backend: "Backend"
    work: Work
    stream: int | None


class _Submitting(threading.local):
    """The work that a thread is submitting, kept so that a fault need not decode each vendor's arguments."""

    current: Submission | None = None
    # The work that a `reorder` fault has held back, until more work has gone to the same stream.
    held: Submission | None = None


SUBMITTING = _Submitting()


class Backend(ABC):
    """A context on one device. It lasts as long as the process. A failed call raises DriverError."""

    def __init__(self, api: Api, table: Table, ordinal: int) -> None:
        self.api = api
        self.table = table
        self.ordinal = ordinal

    def enter(self) -> None:  # noqa: B027
        """Makes this the calling thread's device, where the driver has such a thing. Every call does so by itself."""

    @abstractmethod
    def identity(self) -> RuntimeGpu:
        """Asks the driver again for what detection lists."""

    @abstractmethod
    def limits(self) -> Limits:
        """Queries the device's limits (`device_attribute`)."""

    @abstractmethod
    def alloc(self, size: int) -> int:
        """Allocates device memory."""

    @abstractmethod
    def free(self, address: int) -> None:
        """Frees device or managed memory."""

    @abstractmethod
    def alloc_pinned(self, size: int) -> int:
        """Returns the host's address of new page-locked memory, which is mapped if the device has that feature."""

    @abstractmethod
    def free_pinned(self, address: int) -> None:
        """Frees page-locked memory."""

    @abstractmethod
    def alloc_managed(self, size: int) -> int:
        """Allocates memory with one address for both sides. The host may touch it while the device is idle."""

    @abstractmethod
    def register(self, address: int, size: int) -> None:
        """Pins and maps whole pages that the host already has (`host_register`)."""

    @abstractmethod
    def unregister(self, address: int) -> None:
        """Undoes `register` (`host_unregister`)."""

    @abstractmethod
    def device_address(self, address: int) -> int:
        """Returns the address at which kernels find the pinned or registered allocation that starts at `address`."""

    def submit(self, work: Work, stream: int | None = None) -> None:
        """Queues the work on a stream, or with None makes the synchronous call.

        Synchronous work may still be running on NULL_STREAM on return, as CUDA allows. Only this much is sure: a
        copy to the host has arrived, and the source of a copy from the host may be reused.
        """
        held, outer = SUBMITTING.held, SUBMITTING.current
        SUBMITTING.current = Submission(self, work, stream)
        try:
            if isinstance(work, Copy):
                self._copy(work, stream)
            elif isinstance(work, Memset):
                self._memset(work, stream)
            else:
                (work.via or self._launch)(work, stream or NULL_STREAM)
        finally:
            SUBMITTING.current = outer
        if held and (held.backend, held.stream) == (self, stream):
            SUBMITTING.held = None
            with spared():
                self.submit(held.work, stream)

    @abstractmethod
    def _copy(self, copy: Copy, stream: int | None) -> None: ...

    @abstractmethod
    def _memset(self, memset: Memset, stream: int | None) -> None: ...

    @abstractmethod
    def _launch(self, launch: Launch, stream: int) -> None: ...

    @abstractmethod
    def stream_create(self) -> int:
        """Creates an in-order stream that doesn't wait for NULL_STREAM."""

    @abstractmethod
    def stream_destroy(self, stream: int) -> None:
        """Destroys the stream."""

    @abstractmethod
    def stream_wait(self, stream: int) -> None:
        """Waits until all the stream's work is done."""

    @abstractmethod
    def stream_done(self, stream: int) -> bool:
        """Tells whether all the stream's work is done, without blocking (`stream_query`)."""

    @abstractmethod
    def stream_wait_event(self, stream: int, event: int) -> None:
        """Makes the stream's later work wait for the event's last record. The host doesn't wait."""

    @abstractmethod
    def stream_call(self, stream: int, function: Callable[[], object]) -> None:
        """Calls the function after the stream's earlier work, and holds its later work meanwhile (`host_func`)."""

    @abstractmethod
    def event_create(self, timing: bool) -> int:
        """Creates an event."""

    @abstractmethod
    def event_destroy(self, event: int) -> None:
        """Destroys the event."""

    @abstractmethod
    def event_record(self, event: int, stream: int) -> None:
        """Records the event behind the stream's queued work."""

    @abstractmethod
    def event_wait(self, event: int) -> None:
        """Waits for the event's last record."""

    @abstractmethod
    def event_done(self, event: int) -> bool:
        """Tells whether the event's last record is reached, without blocking (`event_query`)."""

    @abstractmethod
    def event_elapsed(self, start: int, end: int) -> float:
        """Returns the seconds between two completed timing events, by the device's clock."""

    @abstractmethod
    def module_load(self, image: bytes) -> int:
        """Loads an image from `drivers.gpu.kernels`."""

    @abstractmethod
    def module_unload(self, module: int) -> None:
        """Unloads the module."""

    @abstractmethod
    def module_function(self, module: int, name: str) -> int:
        """Returns a kernel's handle, which is valid until its module is unloaded."""
