"""A context on one HIP or CUDA device."""

import ctypes
import itertools
import threading
from collections.abc import Callable, Sequence
from typing import Any

from hva.drivers.call_hooks import spared
from hva.drivers.gpu.backend import Backend, Copy, Feature, Launch, Limits, Memset
from hva.drivers.gpu.hipcuda.driver import OUT, Driver
from hva.drivers.gpu.tables.copies import CUDA_MEMCPY2D, CUmemcpyAttributes
from hva.drivers.gpu.tables.streams import HostFunction
from hva.model.facts import RuntimeGpu


class _Thread(threading.local):
    current: "Context | None" = None


_thread = _Thread()
_host_functions: dict[int, Callable[[], object]] = {}
_keys = itertools.count(1)


# The one callback that drivers get. It is never freed, however late they call it.
_run_host_function = HostFunction(lambda key: _host_functions[key]())


def callback(function: Callable[[], object]) -> tuple[Any, int]:
    """Returns the C function and its argument. They stay valid, because a graph calls it again at each replay."""
    key = next(_keys)
    _host_functions[key] = function
    return _run_host_function, key


def argument_pointers(launch: Launch) -> Any:
    """Returns the array of pointers to a kernel's arguments."""
    return (ctypes.c_void_p * len(launch.args))(*map(ctypes.addressof, launch.args)) if launch.args else None


class Context(Backend):
    """The device's primary context, which NCCL and RCCL use too.

    `call`, `attempt` and `get` reach any operation of the tables, with this device current on the calling thread.
    """

    def __init__(self, driver: Driver, ordinal: int) -> None:
        super().__init__(driver.vendor, driver.table, ordinal)
        self.driver = driver
        driver.table.call("init", 0)
        # The device's name in peer calls: HIP's ordinal or CUDA's context.
        self.handle = ordinal if self.api == "hip" else driver.get("context_retain", OUT, driver.device(ordinal))

    def activate(self) -> None:
        """Makes this device current. Whoever changes the current device by hand calls this afterwards."""
        with spared():
            self.table.call("device_set" if self.api == "hip" else "context_set", self.handle)
        _thread.current = self

    def call(self, op: str, *args: Any) -> Any:
        self.enter()
        return self.table.call(op, *args)

    def attempt(self, op: str, *args: Any) -> int:
        self.enter()
        return self.table.attempt(op, *args)

    def get(self, op: str, *args: Any) -> Any:
        self.enter()
        return self.driver.get(op, *args)

    def attribute(self, key: str) -> int:
        return self.driver.attribute(key, self.ordinal)

    def enter(self) -> None:
        if _thread.current is not self:
            self.activate()

    def identity(self) -> RuntimeGpu:
        return self.driver.describe(self.ordinal)

    def limits(self) -> Limits:
        mapped = self.attribute("can_map_host")
        # HIP registers memory on every device that maps it.
        registers = self.attribute("can_register_host") if self.driver.knows("can_register_host") else mapped
        offered: dict[Feature, int] = {
            "mapped": mapped,
            "register": mapped and registers,
            "managed": self.attribute("managed_memory"),
        }
        return Limits(
            compute_units=self.attribute("compute_units"),
            max_block=self.attribute("max_block"),
            shared_per_block=self.attribute("shared_per_block"),
            features=frozenset(feature for feature, present in offered.items() if present),
        )

    def alloc(self, size: int) -> int:
        return int(self.get("alloc", OUT, size))

    def free(self, address: int) -> None:
        self.call("free", address)

    def alloc_pinned(self, size: int, flags: int = 0) -> int:
        usual = self.driver["pinned_portable"] | self.driver["pinned_mapped"]
        return int(self.get("alloc_pinned", OUT, size, usual | flags))

    def free_pinned(self, address: int) -> None:
        self.call("free_pinned", address)

    def alloc_managed(self, size: int) -> int:
        return int(self.get("alloc_managed", OUT, size, self.driver["attach_global"]))

    def register(self, address: int, size: int, flags: int = 0) -> None:
        usual = self.driver["register_portable"] | self.driver["register_mapped"]
        self.call("host_register", address, size, usual | flags)

    def unregister(self, address: int) -> None:
        self.call("host_unregister", address)

    def device_address(self, address: int) -> int:
        return int(self.get("device_address", OUT, address, 0))

    def _copy(self, copy: Copy, stream: int | None) -> None:
        suffix, queue = ("", []) if stream is None else ("_async", [stream])
        if isinstance(copy.peer, Context):
            ends = copy.target, copy.peer.handle, copy.source, self.handle
            self.call(f"memcpy_peer{suffix}", *ends, copy.size, *queue)
        elif self.driver.knows(copy.direction):
            self.call(f"memcpy{suffix}", copy.target, copy.source, copy.size, self.driver[copy.direction], *queue)
        else:
            self.call(f"memcpy{suffix}.{copy.direction}", copy.target, copy.source, copy.size, *queue)

    def _memset(self, memset: Memset, stream: int | None) -> None:
        if stream is None:
            self.call("memset", memset.target, memset.byte, memset.size)
        else:
            self.call("memset_async", memset.target, memset.byte, memset.size, stream)

    def _launch(self, launch: Launch, stream: int) -> None:
        shape = launch.blocks, 1, 1, launch.threads, 1, 1
        self.call("launch", launch.function, *shape, launch.shared, stream, argument_pointers(launch), None)

    def stream_create(self) -> int:
        return int(self.get("stream_create", OUT, self.driver["stream_non_blocking"]))

    def stream_destroy(self, stream: int) -> None:
        self.call("stream_destroy", stream)

    def stream_wait(self, stream: int) -> None:
        self.call("stream_wait", stream)

    def stream_done(self, stream: int) -> bool:
        return self._done("stream_query", stream)

    def stream_wait_event(self, stream: int, event: int) -> None:
        self.call("stream_wait_event", stream, event, 0)

    def stream_call(self, stream: int, function: Callable[[], object]) -> None:
        self.call("host_func", stream, *callback(function))

    def event_create(self, timing: bool) -> int:
        if timing and self.api == "hip":
            return int(self.get("event_create.plain", OUT))
        return int(self.get("event_create", OUT, 0 if timing else self.driver["event_no_timing"]))

    def event_destroy(self, event: int) -> None:
        self.call("event_destroy", event)

    def event_record(self, event: int, stream: int) -> None:
        self.call("event_record", event, stream)

    def event_wait(self, event: int) -> None:
        self.call("event_wait", event)

    def event_done(self, event: int) -> bool:
        return self._done("event_query", event)

    def event_elapsed(self, start: int, end: int) -> float:
        return float(self.get("event_elapsed", OUT, start, end)) / 1000

    def module_load(self, image: bytes) -> int:
        return int(self.get("module_load", OUT, image))

    def module_unload(self, module: int) -> None:
        self.call("module_unload", module)

    def module_function(self, module: int, name: str) -> int:
        return int(self.get("module_function", OUT, module, name.encode()))

    def _done(self, op: str, handle: int) -> bool:
        code = self.attempt(op, handle)
        if code not in (0, self.driver["not_ready"]):
            raise self.table.error(op, code, [handle])
        return code == 0


def copy_batch(context: Context, copies: Sequence[Copy], stream: int) -> None:
    """Queues copies in one call, each read in stream order. CUDA must be told so, and HIP takes no attributes."""
    driver, count = context.driver, len(copies)
    targets = (ctypes.c_void_p * count)(*(copy.target for copy in copies))
    sources = (ctypes.c_void_p * count)(*(copy.source for copy in copies))
    sizes = (ctypes.c_size_t * count)(*(copy.size for copy in copies))
    attributes: Sequence[object] = None, None, 0
    if context.api == "cuda":
        attributes = ctypes.pointer(CUmemcpyAttributes(driver["read_in_stream_order"])), (ctypes.c_size_t * 1)(0), 1
    if driver.offers("memcpy_batch.plain"):
        context.call("memcpy_batch.plain", targets, sources, sizes, count, *attributes, stream)
    else:
        context.get("memcpy_batch", targets, sources, sizes, count, *attributes, OUT, stream)


def copy_rows(context: Context, first: Copy, rows: int, target_pitch: int, source_pitch: int, stream: int) -> None:
    """Queues a copy of rows within the device. `first` is the first row, and a pitch is the step to the next."""
    driver = context.driver
    if context.api == "hip":
        ends = first.target, target_pitch, first.source, source_pitch
        context.call("memcpy_rows", *ends, first.size, rows, driver["d2d"], stream)
        return
    copy = CUDA_MEMCPY2D(WidthInBytes=first.size, Height=rows)
    copy.dstMemoryType, copy.dstDevice, copy.dstPitch = driver["device_memory"], first.target, target_pitch
    copy.srcMemoryType, copy.srcDevice, copy.srcPitch = driver["device_memory"], first.source, source_pitch
    context.call("memcpy_rows", ctypes.pointer(copy), stream)
