"""Streams, host functions and events, and a stream's waits for and writes of a word of memory."""

import ctypes
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from hva.drivers.gpu.sim.calls.copies import locate
from hva.drivers.gpu.sim.calls.devices import attribute
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.graphs import Capture, Captures, Node
from hva.drivers.gpu.sim.library import Address, Int, Optional32, Out32, Out64, OutFloat, Size, Unsigned, export
from hva.drivers.gpu.sim.memory import PAGE, Region
from hva.drivers.gpu.sim.resources import Context, Operation, Resource, Stream, Work
from hva.drivers.gpu.sim.shared_events import SharedRecords
from hva.drivers.gpu.sim.status import Status, require, require_flags
from hva.drivers.gpu.tables.streams import CUstreamBatchMemOpParams

CU_STREAM_NON_BLOCKING = hipStreamNonBlocking = 1
CU_STREAM_CAPTURE_MODE_GLOBAL = hipStreamCaptureModeGlobal = 0
CU_STREAM_CAPTURE_MODE_RELAXED = hipStreamCaptureModeRelaxed = 2
# The least and the greatest.
_PRIORITIES = {"hip": (1, -1), "cuda": (0, -5)}

CU_EVENT_DISABLE_TIMING = hipEventDisableTiming = 2
CU_EVENT_INTERPROCESS = hipEventInterprocess = 4
# The two event flags above and a blocking wait; HIP adds three kinds of fence.
_FLAGS = {"cuda": 0x7, "hip": 0xE0000007}

CU_STREAM_WAIT_VALUE_GEQ = hipStreamWaitValueGte = 0
CU_STREAM_WAIT_VALUE_EQ = hipStreamWaitValueEq = 1
CU_STREAM_WAIT_VALUE_AND = hipStreamWaitValueAnd = 2
CU_STREAM_WAIT_VALUE_NOR = hipStreamWaitValueNor = 3
CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER = 1
CU_STREAM_MEM_OP_WAIT_VALUE_32 = hipStreamMemOpWaitValue32 = 1
CU_STREAM_MEM_OP_WRITE_VALUE_32 = hipStreamMemOpWriteValue32 = 2
CU_STREAM_MEM_OP_WAIT_VALUE_64 = hipStreamMemOpWaitValue64 = 4
CU_STREAM_MEM_OP_WRITE_VALUE_64 = hipStreamMemOpWriteValue64 = 5

_WORDS = {32: ctypes.c_uint32, 64: ctypes.c_uint64}
_ALL = (1 << 64) - 1
_POLL_S = 0.0002
_BATCH_LIMIT = 256


class CaptureMode(threading.local):
    value = CU_STREAM_CAPTURE_MODE_GLOBAL


@export(hip="hipStreamCreateWithPriority", cuda="cuStreamCreateWithPriority")
def create_with_priority(driver: Driver, out: Out64, flags: Unsigned, priority: Int) -> None:
    require_flags(flags, CU_STREAM_NON_BLOCKING)
    least, greatest = _PRIORITIES[driver.api]
    stream = Stream(context=driver.context(), blocking=not flags, priority=max(greatest, min(priority, least)))
    out.set(driver.add(stream).handle)


@export(hip="hipStreamCreateWithFlags", cuda="cuStreamCreate")
def create_stream(driver: Driver, out: Out64, flags: Unsigned) -> None:
    create_with_priority(driver, out, flags, 0)


@export(hip="hipStreamDestroy", cuda="cuStreamDestroy_v2")
def destroy_stream(driver: Driver, handle: Address) -> None:
    """Destroys the stream without waiting. Its work stays queued."""
    driver.remove(driver.get(Stream, handle))


@export(hip="hipStreamSynchronize", cuda="cuStreamSynchronize")
def synchronize_stream(driver: Driver, handle: Address) -> None:
    stream = driver.stream(handle)
    driver.wait(stream.context, driver.scheduler.tail(stream))


@export(hip="hipStreamQuery", cuda="cuStreamQuery")
def query_stream(driver: Driver, handle: Address) -> None:
    stream = driver.stream(handle)
    driver.scheduler.poll(driver.scheduler.tail(stream))
    stream.context.check()


@export(hip="hipStreamGetFlags", cuda="cuStreamGetFlags")
def get_flags(driver: Driver, handle: Address, out: Out32) -> None:
    out.set(0 if driver.stream(handle).blocking else CU_STREAM_NON_BLOCKING)


@export(hip="hipStreamGetPriority", cuda="cuStreamGetPriority")
def get_priority(driver: Driver, handle: Address, out: Out32) -> None:
    out.set(driver.stream(handle).priority)


@export(hip="hipStreamGetId", cuda="cuStreamGetId")
def get_id(driver: Driver, handle: Address, out: Out64) -> None:
    stream = driver.stream(handle)
    out.set((stream.handle or stream.context.handle) & 0xFFFFFFFF | 1)


@export(hip="hipDeviceGetStreamPriorityRange", cuda="cuCtxGetStreamPriorityRange")
def priority_range(driver: Driver, least: Optional32, greatest: Optional32) -> None:
    driver.context()
    least.set(_PRIORITIES[driver.api][0])
    greatest.set(_PRIORITIES[driver.api][1])


def host_work(driver: Driver, function: int, argument: int) -> Work:
    require(function, "the function is NULL")

    def run() -> None:
        driver.thread.in_host_function = True
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)(argument)

    return Work(run=run, seconds=None, threaded=True, watched=True)


@export(hip="hipLaunchHostFunc", cuda="cuLaunchHostFunc")
def launch_host_function(driver: Driver, handle: Address, function: Address, argument: Address) -> None:
    driver.scheduler.enqueue(driver.stream(handle), host_work(driver, function, argument))


@export(hip="hipThreadExchangeStreamCaptureMode", cuda="cuThreadExchangeStreamCaptureMode")
def exchange_capture_mode(driver: Driver, mode: Out32) -> None:
    state, wanted = driver.state(CaptureMode), ctypes.c_int.from_address(mode.address).value
    require(CU_STREAM_CAPTURE_MODE_GLOBAL <= wanted <= CU_STREAM_CAPTURE_MODE_RELAXED, f"{wanted} is no mode")
    mode.set(state.value)
    state.value = wanted


@dataclass(eq=False, kw_only=True)
class Event(Resource):
    context: Context
    flags: int
    # The event's last record, if any, and what the stream's clock read when it got there.
    record: list[Operation] = field(default_factory=list)
    times: list[int] = field(default_factory=list)
    # If that record was on a capturing stream: the capture, and the nodes that the event stands for.
    captured: tuple[Capture, list[Node]] | None = None
    # Set for an event that other processes may open.
    shared: SharedRecords | None = None

    def records(self) -> SharedRecords:
        """Returns what the processes share. Using an event that its exporter has destroyed is undefined."""
        assert self.shared
        require(not self.shared.is_destroyed(), "the exporter has destroyed the event", Status.INVALID_HANDLE)
        return self.shared

    def release(self) -> None:
        if self.shared:
            self.shared.close()
            self.shared = None


@export(hip="hipEventCreateWithFlags", cuda="cuEventCreate")
def create_event(driver: Driver, out: Out64, flags: Unsigned) -> None:
    require_flags(flags, _FLAGS[driver.api])
    require(flags & CU_EVENT_DISABLE_TIMING or not flags & CU_EVENT_INTERPROCESS, "a shared event can't keep time")
    shared = SharedRecords(driver.memory.new_pages(PAGE, None)) if flags & CU_EVENT_INTERPROCESS else None
    out.set(driver.add(Event(context=driver.context(), flags=flags, shared=shared)).handle)


@export(hip="hipEventCreate")
def create_plain(driver: Driver, out: Out64) -> None:
    create_event(driver, out, 0)


@export(hip="hipEventDestroy", cuda="cuEventDestroy_v2")
def destroy_event(driver: Driver, handle: Address) -> None:
    driver.remove(driver.get(Event, handle))


@export(hip="hipEventRecord", cuda="cuEventRecord")
def record_event(driver: Driver, handle: Address, stream_handle: Address) -> None:
    event, stream = driver.get(Event, handle), driver.stream(stream_handle)
    require(event.context is stream.context, "the stream is in another context", Status.INVALID_HANDLE)
    if capture := driver.state(Captures).get(stream):
        event.captured = capture, capture.dependencies[stream]
    else:
        record_on(driver, event, stream, [])


def record_on(driver: Driver, event: Event, stream: Stream, after: list[Operation]) -> Operation:
    times = event.times = []
    event.captured = None
    event.record = [driver.scheduler.enqueue(stream, Work(run=lambda: times.append(stream.clock.picoseconds)), after)]
    if event.shared:
        # Another process may wait for this record while this one makes no call.
        number = event.records().add()
        announce = Work(run=lambda: event.records().reach(number), uses=(event,), watched=True)
        event.record = [driver.scheduler.enqueue(stream, announce)]
    return event.record[0]


def _wait_for_record(event: Event, stream: Stream) -> Work:
    """Returns the work that waits for the event's last record so far. Another process may have made that."""
    if not event.shared:
        return Work()
    number = event.records().last()

    def run() -> None:
        while not (event.records().has_reached(number) or stream.context.fault):
            time.sleep(_POLL_S)

    return Work(run=run, uses=(event,), threaded=True)


@export(hip="hipStreamWaitEvent", cuda="cuStreamWaitEvent")
def stream_wait(driver: Driver, stream: Address, handle: Address, flags: Unsigned) -> None:
    """Makes the stream wait for the event's last record so far, and for nothing if there is none."""
    require_flags(flags, 0)
    event = driver.get(Event, handle)
    if event.captured:
        event.captured[0].join(driver.stream(stream), event.captured[1])
    else:
        driver.scheduler.enqueue(waiting := driver.stream(stream), _wait_for_record(event, waiting), event.record)


@export(hip="hipEventSynchronize", cuda="cuEventSynchronize")
def synchronize_event(driver: Driver, handle: Address) -> None:
    event = driver.get(Event, handle)
    driver.wait(event.context, event.record)
    if event.shared:
        apart = Stream(context=event.context, blocking=False)
        driver.wait(event.context, [driver.scheduler.enqueue(apart, _wait_for_record(event, apart))])


@export(hip="hipEventQuery", cuda="cuEventQuery")
def query_event(driver: Driver, handle: Address) -> None:
    event = driver.get(Event, handle)
    driver.scheduler.poll(event.record)
    event.context.check()
    if event.shared:
        records = event.records()
        require(records.has_reached(records.last()), "another process's work is still queued", Status.NOT_READY)


@export(hip="hipEventElapsedTime", cuda="cuEventElapsedTime cuEventElapsedTime_v2")
def elapsed(driver: Driver, milliseconds: OutFloat, start_handle: Address, end_handle: Address) -> None:
    start, end = driver.get(Event, start_handle), driver.get(Event, end_handle)
    require(start.context is end.context, "the events are in different contexts", Status.INVALID_HANDLE)
    require(not (start.flags | end.flags) & CU_EVENT_DISABLE_TIMING, "timing is disabled", Status.INVALID_HANDLE)
    require(start.record and end.record, "an event was never recorded", Status.INVALID_HANDLE)
    driver.scheduler.poll(start.record + end.record)
    start.context.check()
    milliseconds.set((end.times[-1] - start.times[-1]) / 1e9)


attribute(1, hip=("CanUseStreamWaitValue", 10013), cuda=("CAN_USE_64_BIT_STREAM_MEM_OPS", 122))


def _word(driver: Driver, stream: Stream, address: int, bits: int) -> tuple[Region, ...]:
    regions = locate(driver, address, bits // 8, "device")
    require(address % (bits // 8) == 0, f"{address:#x} is misaligned")
    require(regions[0].kind != "managed", "the word is in managed memory")
    require(regions[0].reachable_from(stream.context), f"the stream's device can't reach {regions[0]}")
    return regions


def _wait(driver: Driver, stream: Stream, address: int, bits: int, value: int, flags: int, mask: int = _ALL) -> Work:
    """Returns work that polls the word, and so sees a NIC's write. CUDA's "at least" is cyclic; HIP's is not."""
    top = 1 << bits
    conditions: dict[int, Callable[[int], object]] = {
        CU_STREAM_WAIT_VALUE_GEQ: lambda seen: (
            seen >= value if driver.api == "hip" else (seen - value) % top < top // 2
        ),
        CU_STREAM_WAIT_VALUE_EQ: lambda seen: seen == value,
        CU_STREAM_WAIT_VALUE_AND: lambda seen: seen & value,
        CU_STREAM_WAIT_VALUE_NOR: lambda seen: ~(seen | value & mask) % top,
    }
    require(flags in conditions, f"{flags:#x} is no condition that the device can wait for")
    regions = _word(driver, stream, address, bits)
    word = _WORDS[bits].from_address(address)

    def is_met() -> object:
        return conditions[flags](word.value & mask)

    def run() -> None:
        while not (is_met() or stream.context.fault):
            time.sleep(_POLL_S)

    return Work(run=run, uses=regions, threaded=True, spins=True, watched=True, is_met=is_met)


def _write(driver: Driver, stream: Stream, address: int, bits: int, value: int, flags: int) -> Work:
    require_flags(flags, CU_STREAM_WRITE_VALUE_NO_MEMORY_BARRIER if driver.api == "cuda" else 0)
    regions = _word(driver, stream, address, bits)
    return Work(run=lambda: setattr(_WORDS[bits].from_address(address), "value", value), uses=regions, watched=True)


def _queue(driver: Driver, handle: int, make: Callable[..., Work], *args: int) -> None:
    stream = driver.stream(handle)
    driver.scheduler.enqueue(stream, make(driver, stream, *args))


@export(hip="hipStreamWaitValue32")
def hip_wait_32(driver: Driver, stream: Address, at: Address, value: Unsigned, flags: Unsigned, mask: Unsigned) -> None:
    _queue(driver, stream, _wait, at, 32, value, flags, mask)


@export(hip="hipStreamWaitValue64")
def hip_wait_64(driver: Driver, stream: Address, at: Address, value: Size, flags: Unsigned, mask: Size) -> None:
    _queue(driver, stream, _wait, at, 64, value, flags, mask)


@export(cuda="cuStreamWaitValue32_v2")
def cuda_wait_32(driver: Driver, stream: Address, at: Address, value: Unsigned, flags: Unsigned) -> None:
    _queue(driver, stream, _wait, at, 32, value, flags)


@export(cuda="cuStreamWaitValue64_v2")
def cuda_wait_64(driver: Driver, stream: Address, at: Address, value: Size, flags: Unsigned) -> None:
    _queue(driver, stream, _wait, at, 64, value, flags)


@export(hip="hipStreamWriteValue32", cuda="cuStreamWriteValue32_v2")
def write_32(driver: Driver, stream: Address, at: Address, value: Unsigned, flags: Unsigned) -> None:
    _queue(driver, stream, _write, at, 32, value, flags)


@export(hip="hipStreamWriteValue64", cuda="cuStreamWriteValue64_v2")
def write_64(driver: Driver, stream: Address, at: Address, value: Size, flags: Unsigned) -> None:
    _queue(driver, stream, _write, at, 64, value, flags)


_BATCHED: dict[int, tuple[Callable[..., Work], int]] = {
    CU_STREAM_MEM_OP_WAIT_VALUE_32: (_wait, 32),
    CU_STREAM_MEM_OP_WRITE_VALUE_32: (_write, 32),
    CU_STREAM_MEM_OP_WAIT_VALUE_64: (_wait, 64),
    CU_STREAM_MEM_OP_WRITE_VALUE_64: (_write, 64),
}


@export(hip="hipStreamBatchMemOp", cuda="cuStreamBatchMemOp_v2")
def batch(driver: Driver, handle: Address, count: Unsigned, array: Address, flags: Unsigned) -> None:
    """Queues waits and writes, whose layout is the same for both vendors. One bad operation refuses all."""
    stream, works = driver.stream(handle), []
    require_flags(flags, 0)
    require(array and 0 < count < _BATCH_LIMIT, f"a batch of {count} operations")
    for entry in (CUstreamBatchMemOpParams * count).from_address(array):
        require(entry.operation in _BATCHED, f"operation {entry.operation} is not simulated")
        (make, bits), given = _BATCHED[entry.operation], entry.writeValue
        value = given.value if bits == 32 else given.value64
        works.append(make(driver, stream, given.address or 0, bits, value, given.flags))
    for work in works:
        driver.scheduler.enqueue(stream, work)
