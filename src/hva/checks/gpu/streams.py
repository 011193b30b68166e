"""Streams, events and host functions."""

import ctypes
import time

from hva.drivers.call_hooks import spared
from hva.drivers.gpu.hipcuda.context import Context
from hva.drivers.gpu.hipcuda.driver import OUT
from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit, lie, reorder
from hva.kit.gpu import Gpu, indices
from hva.kit.gpu.needs import hip_or_cuda, kernels, operation
from hva.kit.outcomes import expect_equal
from hva.kit.patterns import Pattern, render
from hva.model.units import KiB

CATEGORY = "gpu/streams"
# The most by which the device's clock may differ: a share of the interval, and the cost of taking a stamp.
_CLOCK_SHARE, _CLOCK_SLACK_S = 0.1, 0.001


@check(
    "Stream_Create_Flags_Lifecycle",
    category=CATEGORY,
    catches=[
        *(lie("stream_query"), drop("stream_wait"), reorder("memset_async"), fail("stream_destroy")),
        lie("stream_flags").where(hip_or_cuda),
    ],
)
def stream_keeps_order_and_knows_when_it_is_done(gpu: Gpu) -> None:
    """A communicator works on non-blocking streams of its own, and polls them to learn what has finished."""
    size = gpu.size(4 * KiB)
    source, target, stream = gpu.pinned(size, Pattern(1)), gpu.alloc(3 * size), gpu.stream()
    if gpu.api != "opencl":
        expect_equal(
            gpu.context.get("stream_flags", stream.handle, OUT),
            gpu.context.driver["stream_non_blocking"],
            "the stream's flags",
        )
        least, greatest = gpu.context.get("stream_priorities", OUT, OUT)
        assert greatest <= least, f"the priorities run from {least} up to {greatest}, but lower numbers come first"
    pause = stream.pause()
    stream.memset(target, 0)
    stream.copy(target.part(2 * size, size), source)
    assert not stream.done() or pause.seconds is not None, "the stream says it is done, with work still queued"
    stream.wait()
    target.expect(bytes(2 * size) + render(Pattern(1), size), "a copy over the end of a memset")
    assert stream.done(), "the stream is not done after a wait for it"


@check(category=CATEGORY, needs=[hip_or_cuda, kernels], catches=[lie("stream_priority"), flip_bit("launch")])
def stream_has_the_priority_it_was_made_with(gpu: Gpu) -> None:
    """NVSHMEM and DeepEP communicate on streams of the highest priority, so that compute doesn't hold them up."""
    greatest = gpu.context.get("stream_priorities", OUT, OUT)[1]
    stream, target = gpu.prioritized_stream(greatest), gpu.alloc(gpu.size(4 * KiB))
    expect_equal(gpu.context.get("stream_priority", stream.handle, OUT), greatest, "the stream's priority")
    stream.launch(gpu.kernel("write_indices"), target, target.words, 1)
    stream.wait()
    target.expect(indices(target.words, 1), f"a kernel at priority {greatest}")


@check(
    "Event_DisableTiming_CrossStream_Sync",
    category=CATEGORY,
    needs=[kernels],
    catches=[drop("stream_wait_event"), drop("event_record"), flip_bit("launch", 1)],
)
def event_orders_two_streams(gpu: Gpu) -> None:
    """A collective joins the user's stream and its own with events. If they don't hold, it reduces stale data."""
    size = gpu.size(4 * KiB)
    write, copy = gpu.kernel("write_indices"), gpu.kernel("copy_words")
    data, seen = gpu.alloc(size), gpu.alloc(size)
    producer, consumer, written = gpu.stream(), gpu.stream(), gpu.event()
    producer.pause()
    producer.launch(write, data, data.words, 1)
    producer.record(written)
    consumer.wait_for(written)
    consumer.launch(copy, seen, data, data.words)
    consumer.wait()
    seen.expect(indices(seen.words, 1), "what the second stream read")


@check(
    "Event_Timing_Query_Elapsed",
    category=CATEGORY,
    needs=[kernels],
    catches=[lie("event_elapsed"), lie("event_query"), drop("event_wait")],
)
def events_measure_the_time_between_them(gpu: Gpu) -> None:
    """Tuning and every benchmark of a collective rest on event times, and progress on event queries."""
    kernel, target, stream = gpu.kernel("write_indices"), gpu.alloc(256), gpu.stream()
    start, end = gpu.event(timing=True), gpu.event(timing=True)
    began = time.perf_counter()
    stream.record(start)
    stream.launch(kernel, target, target.words, 1)
    pause = stream.pause()
    stream.record(end)
    assert not end.done() or pause.seconds is not None, "an event is complete before the work ahead of it"
    end.wait()
    most, least = time.perf_counter() - began, pause.seconds
    assert least is not None, "the wait for an event returned before the work ahead of it was done"
    assert end.done(), "an event is not complete after a wait for it"
    target.expect(indices(target.words, 1), "the work between the events")
    elapsed = end.seconds_since(start)
    assert least * (1 - _CLOCK_SHARE) - _CLOCK_SLACK_S <= elapsed <= most * (1 + _CLOCK_SHARE) + _CLOCK_SLACK_S, (
        f"the events are {elapsed * 1e3:.3f} ms apart, but {least * 1e3:.3f} to {most * 1e3:.3f} ms passed"
    )


@check(
    "LaunchHostFunc_StreamCallback",
    category=CATEGORY,
    catches=[drop("host_func"), reorder("memcpy_async", 1), drop("stream_wait")],
)
def host_function_runs_once_and_in_its_place(gpu: Gpu) -> None:
    """A host function starts the network proxy, after the work ahead of it and before the work behind it."""
    size = gpu.size(4 * KiB)
    before, host, after = gpu.alloc(size, Pattern(1)), gpu.pinned(size), gpu.alloc(size)
    stream, seen = gpu.stream(), []

    def swap() -> None:
        seen.append(host.read())
        host.fill(Pattern(2))

    stream.pause()
    stream.copy(host, before)
    stream.call(swap)
    stream.copy(after, host)
    stream.wait()
    expect_equal(len(seen), 1, "the number of calls")
    assert seen[0] == render(Pattern(1), size), "the host function ran before the copy ahead of it had arrived"
    after.expect(Pattern(2), "the copy behind the host function")


@check(
    "StreamCaptureMode_Exchange",
    category=CATEGORY,
    needs=[hip_or_cuda],
    catches=[lie("capture_mode_exchange"), drop("capture_mode_exchange")],
)
def capture_mode_exchange_returns_the_last_mode(gpu: Gpu) -> None:
    """A communicator relaxes the capture mode around its allocations, and must be able to put the user's back."""
    context = gpu.context
    previous = context.driver["capture_relaxed"]
    original = _exchange(context, previous)

    def restore() -> None:
        with spared():
            _exchange(context, original)

    gpu.trial.defer(restore)
    for mode in (context.driver["capture_global"], context.driver["capture_thread_local"], original):
        expect_equal(_exchange(context, mode), previous, "the mode handed back")
        previous = mode


def _exchange(context: Context, mode: int) -> int:
    slot = ctypes.c_int(mode)
    context.call("capture_mode_exchange", ctypes.pointer(slot))
    return slot.value


@check(
    "StreamGetId_Stable",
    category=CATEGORY,
    needs=[hip_or_cuda, operation("stream_id")],
    catches=[lie("stream_id"), lie("stream_id", 3)],
)
def stream_ids_are_stable_and_distinct(gpu: Gpu) -> None:
    """A library that remembers work by stream id would mix up two streams that share one."""
    streams = gpu.stream(), gpu.stream()
    first, again = ([gpu.context.get("stream_id", stream.handle, OUT) for stream in streams] for _ in range(2))
    expect_equal(again, first, "the second reading of two streams' ids")
    assert 0 not in first, "a stream's id is 0"
    assert first[0] != first[1], f"two streams have the id {first[0]}"
