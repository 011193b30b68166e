"""One GPU and its host signal through memory, and batches of writes and copies."""

import ctypes

from hva.drivers.gpu.hipcuda.context import copy_batch
from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit, lie
from hva.kit.gpu import Gpu, indices
from hva.kit.gpu.buffers import copy_between
from hva.kit.gpu.finegrained import fine_grained, fine_grained_memory, large_bar
from hva.kit.gpu.flags import (
    Spinner,
    expect_still_waiting,
    expect_woken,
    set_value,
    stream_values,
    value_of,
    wait_value,
    write_batch,
    write_value,
)
from hva.kit.gpu.flush import flush_from_a_proxy, host_flush
from hva.kit.gpu.needs import feature, hip_or_cuda, kernels, operation, runs_on
from hva.kit.needs import lacks_by_design, need
from hva.kit.outcomes import expect_equal
from hva.kit.patterns import POISON, ZEROS, Pattern, render, write
from hva.model.spec import Unmet
from hva.model.units import KiB

CATEGORY = "gpu/datamovement"
_BATCH = 8
_FLUSHED_BY_HAND = ("gfx900", "gfx906", "gfx908")


@check(
    "StreamBatchMemOp_WriteValue",
    category=CATEGORY,
    needs=[stream_values, operation("stream_batch")],
    catches=[drop("stream_batch", 1), drop("stream_batch", 2), fail("stream_batch")],
)
def batch_writes_each_of_its_words(gpu: Gpu) -> None:
    """Copy-engine collectives set and clear all their peers' flags with one call."""
    target, stream = gpu.alloc(8 * _BATCH), gpu.stream()
    # The word before each flag must keep what the memset put there.
    flags, kept = [target.part(8 * index + 4, 4) for index in range(_BATCH)], b"\xff" * 4
    stream.memset(target, 0xFF)
    write_batch(stream, [(flag, 0) for flag in flags])
    stream.wait()
    target.expect((kept + bytes(4)) * _BATCH, "a batch of zeros behind a memset")
    write_batch(stream, [(flag, 1 + index) for index, flag in enumerate(flags)])
    stream.wait()
    target.expect(b"".join(kept + indices(1, 1 + index) for index in range(_BATCH)), "a batch of different values")


@check(
    category=CATEGORY,
    needs=[stream_values, feature("mapped")],
    catches=[drop("stream_wait_value", 1), drop("stream_wait_value", 2), drop("stream_write_value")],
)
def stream_waits_for_its_flag_and_answers(gpu: Gpu) -> None:
    """A proxy thread holds a stream until the network's data is there, and learns from a word that it has moved on."""
    size, stream = gpu.size(4 * KiB), gpu.stream()
    source, target = gpu.pinned(size), gpu.alloc(size)
    # The first value of the wide flag is the larger one in its lower half.
    for width, early, value in ((4, 6, 7), (8, 9, (1 << 32) + 7)):
        flag, answer = gpu.pinned(width, ZEROS), gpu.pinned(width, ZEROS)
        set_value(flag, early)
        wait_value(stream, flag, value)
        stream.copy(target, source)
        write_value(stream, answer, value)
        expect_still_waiting(stream, f"a {8 * width}-bit wait for {value} ended at {early}")
        source.fill(Pattern(width))
        set_value(flag, value)
        expect_woken(gpu, stream)
        expect_equal(value_of(answer), value, f"the stream's {8 * width}-bit write")
        target.expect(Pattern(width), "the copy behind the wait")


@check(
    category=CATEGORY,
    needs=[hip_or_cuda, feature("mapped"), kernels],
    catches=[drop("launch"), lie("device_address")],
)
def running_kernel_sees_the_hosts_data_with_its_flag(gpu: Gpu) -> None:
    """A collective's kernel is already running when the proxy thread puts received data into host memory."""
    size = gpu.size(16 * KiB)
    source, flag, seen, spinner = gpu.pinned(size), gpu.pinned(8, ZEROS), gpu.alloc(size), Spinner(gpu)
    spinner.start(seen, source, source.words, flag, 1)
    spinner.expect_running()
    source.fill(Pattern(1))
    set_value(flag, 1)
    spinner.expect_finished()
    seen.expect(Pattern(1), "what the kernel read behind its flag")


@need("gpu.hdp_flush", after=[runs_on("hip")])
def _flushed_by_hand(gpu: Gpu) -> Unmet | None:
    arch = str(gpu.device.arch).partition(":")[0]
    return None if arch in _FLUSHED_BY_HAND else lacks_by_design(f"{arch} needs no flush of its host data path")


@check(
    "Hdp_Flush_Ordering",
    category="gpu/device",
    needs=[_flushed_by_hand, large_bar, fine_grained_memory, kernels],
    catches=[drop("launch"), drop("device_attribute")],
)
def flush_makes_writes_through_the_bar_visible(gpu: Gpu) -> None:
    """Before gfx90a, what a NIC writes to a GPU can sit in the host data path until RCCL writes this register."""
    context, size, register = gpu.context, gpu.size(4 * KiB), ctypes.c_void_p()
    # HIP stores a whole address where the call's type promises an int.
    out = ctypes.cast(ctypes.pointer(register), ctypes.POINTER(ctypes.c_int))
    context.call("device_attribute", out, context.driver["hdp_flush"], gpu.ordinal)
    assert register.value, "the device has no flush register"
    data, flag, seen, spinner = fine_grained(gpu, size), gpu.pinned(8, ZEROS), gpu.alloc(size), Spinner(gpu)
    for turn in range(1, gpu.rounds(8) + 1):
        spinner.start(seen, data, data.words, flag, turn)
        spinner.expect_running()
        write(Pattern(turn), data.address, size)
        flush = ctypes.c_uint32.from_address(register.value)
        flush.value = 1
        _ = flush.value  # A read returns only after the posted writes before it.
        set_value(flag, turn)
        spinner.expect_finished()
        seen.expect(Pattern(turn), "what a running kernel read after the flush")


@check(
    category="gpu/device",
    needs=[host_flush, feature("mapped"), kernels],
    catches=[fail("flush_remote_writes"), drop("launch")],
)
def flush_of_remote_writes_returns_beside_a_waiting_kernel(gpu: Gpu) -> None:
    """NVSHMEM's proxy has CUDA flush a NIC's writes while a kernel waits for them, so the call must not wait."""
    size, flag, spinner = gpu.size(4 * KiB), gpu.pinned(8, ZEROS), Spinner(gpu)
    data, seen = gpu.alloc(size, Pattern(1)), gpu.alloc(size)
    spinner.start(seen, data, data.words, flag, 1)
    spinner.expect_running()
    flush_from_a_proxy(gpu)
    assert spinner.running, "the flush returned only after the kernel that waits for it had ended"
    set_value(flag, 1)
    spinner.expect_finished()
    seen.expect(Pattern(1), "what a kernel that ran throughout read after the flush")


@check(
    "Ce_BatchCopy_Ordered",
    category=CATEGORY,
    needs=[hip_or_cuda, operation("memcpy_batch")],
    catches=[drop("memcpy_batch"), fail("memcpy_batch"), drop("stream_wait_event"), flip_bit("memcpy_async", 2)],
)
def batch_of_copies_keeps_its_place(gpu: Gpu) -> None:
    """Copy-engine collectives send to all peers with one call, behind the user's work and ahead of another stream's."""
    size = gpu.size(4 * KiB)
    host, device = gpu.pinned(_BATCH * size, Pattern(1)), gpu.alloc(_BATCH * size)
    gathered, seen = gpu.alloc(_BATCH * size), gpu.alloc(_BATCH * size)
    producer, consumer, sent = gpu.stream(), gpu.stream(), gpu.event()
    # Pieces of different lengths, with gaps, in turn from the host and from where the stream has just copied it.
    pieces = [(index * size, size - index) for index in range(_BATCH) if size > index]
    sources = [(host, device)[number % 2].part(*piece) for number, piece in enumerate(pieces)]
    copies = [
        copy_between(gathered.part(*piece), source, gpu.backend) for piece, source in zip(pieces, sources, strict=True)
    ]
    producer.pause()
    producer.copy(device, host)
    copy_batch(gpu.context, copies, producer.handle)
    producer.record(sent)
    consumer.wait_for(sent)
    consumer.copy(seen, gathered)
    consumer.wait()
    expected = bytearray(render(POISON, seen.size))
    for offset, length in pieces:
        expected[offset : offset + length] = render(Pattern(1), length, offset)
    seen.expect(bytes(expected), "the batch, as another stream read it")
    device.expect(Pattern(1), "the copy ahead of the batch")
