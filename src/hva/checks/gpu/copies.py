"""Copies and memsets."""

import ctypes
from collections.abc import Callable
from functools import partial

from hva.drivers.gpu.backend import Copy
from hva.drivers.gpu.hipcuda.context import copy_rows
from hva.drivers.gpu.hipcuda.driver import OUT
from hva.kit.check import check
from hva.kit.faults import Fault, corrupt, drop, flip_bit, lie, overrun, shift, shorten
from hva.kit.gpu import Buffer, Gpu, Stream
from hva.kit.gpu.buffers import copy_between
from hva.kit.gpu.needs import a_peer, hip_or_cuda, operation, runs_on
from hva.kit.gpu.peers import peers_of, reach
from hva.kit.gpu.timers import time_blocking_copy, time_queued_copy
from hva.kit.meter import Meter
from hva.kit.needs import lacks_software, need
from hva.kit.patterns import POISON, ZEROS, Fill, Pattern, render
from hva.model.spec import Unmet
from hva.model.units import KiB, MiB, format_size

CATEGORY = "gpu/datamovement"
SWEEP = (1, 3, 1 * KiB, 64 * KiB, 1 * MiB, 16 * MiB, 256 * MiB)

# Within a device, CUDA promises only the pitches that it would choose itself: multiples of 512.
_ROW, _SOURCE_PITCH, _TARGET_PITCH = 8, 512, 1024

_LEGS = {"h2d": "host to device", "d2d": "device to device", "d2h": "device to host"}

Allocate = Callable[[Gpu, int], Buffer]


def _spoiling(op: str) -> list[Fault]:
    return [fault(op) for fault in (drop, flip_bit, shift, shorten, overrun)]


_SYNC = _spoiling("memcpy")
_ASYNC = [*_spoiling("memcpy_async"), drop("stream_wait")]


@check("Memcpy_D2H_Sync", category=CATEGORY, catches=_SYNC, given={"into": Gpu.pageable, "out_of": Gpu.alloc})
@check("Memcpy_D2D_Sync", category=CATEGORY, catches=_SYNC, given={"into": Gpu.alloc, "out_of": Gpu.alloc})
@check("Memcpy_H2D_Sync", category=CATEGORY, catches=_SYNC, given={"into": Gpu.alloc, "out_of": Gpu.pageable})
def synchronous_copy_arrives_intact(gpu: Gpu, into: Allocate, out_of: Allocate) -> None:
    """A communicator's tables move between ordinary host memory and the GPU with blocking copies."""
    size = gpu.size(4 * KiB)
    source, target = out_of(gpu, size), into(gpu, size)
    source.fill(Pattern(1))
    gpu.copy(target, source)
    target.expect(Pattern(1), "the target")
    source.expect(Pattern(1), "the source")


@check("Memcpy_D2H_Async", category=CATEGORY, catches=_ASYNC, given={"into": Gpu.pinned, "out_of": Gpu.alloc})
@check("Memcpy_D2D_Async", category=CATEGORY, catches=_ASYNC, given={"into": Gpu.alloc, "out_of": Gpu.alloc})
@check(
    "Memcpy_H2D_Async",
    category=CATEGORY,
    catches=_ASYNC,
    given={"into": Gpu.alloc, "out_of": Gpu.pinned},
    level="quick",
    scope="gpu",
)
def queued_copy_arrives_intact(gpu: Gpu, into: Allocate, out_of: Allocate) -> None:
    """Collectives stage payloads through pinned memory on a stream of their own, and rely on its wait."""
    size = gpu.size(4 * KiB)
    source, target = out_of(gpu, size), into(gpu, size)
    source.fill(Pattern(1))
    stream = gpu.stream()
    stream.pause()
    stream.copy(target, source)
    stream.wait()
    target.expect(Pattern(1), "the target")
    source.expect(Pattern(1), "the source")


@check(
    "Memcpy_Size_Sweep",
    category=CATEGORY,
    timeout_s=180,
    uses=["optional peers"],
    catches=[
        *(fault(op) for op in ("memcpy", "memcpy_async") for fault in (flip_bit, overrun)),
        *(fault(op).where(a_peer) for op in ("memcpy_peer", "memcpy_peer_async") for fault in (drop, flip_bit)),
    ],
)
def copies_of_every_size_arrive_intact(gpu: Gpu, meter: Meter) -> None:
    """Drivers choose among CPU stores, kernels and DMA engines by a copy's size, and messages come in all sizes."""
    peer = next((reach(gpu, ordinal) for ordinal in peers_of(gpu)), None)
    stream, sizes = gpu.stream(), gpu.sizes(*SWEEP)
    for tag, size in enumerate(sizes):
        host, first, second = gpu.pinned(size, Pattern(tag)), gpu.alloc(size), gpu.alloc(size)
        legs = [("h2d", first, host), ("d2d", second, first), ("d2h", host, second)]
        if peer:
            legs.append(("p2p", peer.alloc(size), first))
        for name, target, source in legs:
            if target is host:
                host.fill(POISON)
            _copy_both_ways(
                gpu, stream, target, source, Pattern(tag), _LEGS.get(name) or f"to GPU {target.backend.ordinal}"
            )
            time_blocking_copy(gpu, meter, f"{name}.sync", target, source, Pattern(tag))
            time_queued_copy(gpu, meter, f"{name}.async", target, source, Pattern(tag))
    gpu.trial.note(f"up to {format_size(sizes[-1])}, " + (f"also to GPU {peer.ordinal}" if peer else "no peer GPU"))


def _copy_both_ways(gpu: Gpu, stream: Stream, target: Buffer, source: Buffer, pattern: Pattern, leg: str) -> None:
    gpu.copy(target, source)
    target.expect(pattern, f"synchronous copy {leg}")
    target.fill(POISON)
    stream.copy(target, source)
    stream.wait()
    target.expect(pattern, f"queued copy {leg}")


@check(category=CATEGORY, needs=[hip_or_cuda], catches=[fault("memcpy_rows") for fault in (drop, corrupt, shift)])
def strided_copy_moves_its_rows_and_nothing_between(gpu: Gpu) -> None:
    """NVSHMEM's strided puts and gets are copies in two dimensions, with one element to a row."""
    rows, stream = gpu.rounds(16, _TARGET_PITCH), gpu.stream()
    source, target = gpu.alloc(rows * _SOURCE_PITCH, Pattern(1)), gpu.alloc(rows * _TARGET_PITCH, Pattern(2))
    first = Copy(target.address, source.address, _ROW, "d2d")
    copy_rows(gpu.context, first, rows, _TARGET_PITCH, _SOURCE_PITCH, stream.handle)
    stream.wait()
    expected = bytearray(render(Pattern(2), target.size))
    for row in range(rows):
        expected[row * _TARGET_PITCH : row * _TARGET_PITCH + _ROW] = render(Pattern(1).at(row * _SOURCE_PITCH), _ROW)
    target.expect(bytes(expected), f"{rows} rows of {_ROW} bytes")


@need("gpu.sync_memops", after=[hip_or_cuda])
def _heeds_the_mark(gpu: Gpu) -> Unmet | None:
    ignores = gpu.api == "hip" and gpu.context.driver.version < (6, 4)
    return lacks_software("before HIP 6.4, a copy ignores SYNC_MEMOPS") if ignores else None


@check(category=CATEGORY, needs=[_heeds_the_mark], catches=[drop("pointer_set"), drop("memcpy")])
def copy_between_marked_buffers_is_done_on_return(gpu: Gpu) -> None:
    """NVSHMEM marks its heap with SYNC_MEMOPS, or a NIC could read it before a blocking copy has arrived."""
    context, key, size = gpu.context, gpu.context.driver["pointer_synchronous"], gpu.size(4 * KiB)
    source, target = gpu.alloc(size, Pattern(1)), gpu.alloc(size)

    def mark(buffer: Buffer, value: int) -> None:
        context.call("pointer_set", ctypes.byref(ctypes.c_uint(value)), key, buffer.base)

    for buffer in (source, target):
        mark(buffer, 1)
        gpu.defer(partial(mark, buffer, 0))  # Small allocations share a block, which later checks may get.
    _expect_copy_to_block(gpu, target, source)


@check(
    category=CATEGORY,
    needs=[runs_on("cuda"), operation("context_set_flags")],
    catches=[drop("context_set_flags", 1), lie("context_flags", 2), drop("memcpy")],
)
def copy_in_a_marked_context_is_done_on_return(gpu: Gpu) -> None:
    """Virtual memory can't be marked with SYNC_MEMOPS, so NVSHMEM sets that flag on the job's whole context."""
    context, flag, size = gpu.context, gpu.context.driver["context_synchronous"], gpu.size(4 * KiB)
    source, target, before = gpu.alloc(size, Pattern(1)), gpu.alloc(size), context.get("context_flags", OUT)
    gpu.defer(lambda: context.call("context_set_flags", before))
    context.call("context_set_flags", before | flag)
    assert (flags := context.get("context_flags", OUT)) & flag, f"the context's flags are {flags:#x}, without {flag:#x}"
    _expect_copy_to_block(gpu, target, source)


def _expect_copy_to_block(gpu: Gpu, target: Buffer, source: Buffer) -> None:
    """Makes the blocking copy within the device, which returns early unless SYNC_MEMOPS is set."""
    pause = gpu.null_stream().pause()
    gpu.backend.submit(copy_between(target, source, gpu.backend))
    assert pause.seconds is not None, (
        "with SYNC_MEMOPS set, a blocking copy returned before the work ahead of it was done"
    )
    target.expect(Pattern(1), "the target")


@check("Memset_Sync", category=CATEGORY, catches=_spoiling("memset"))
def synchronous_memset_sets_its_range(gpu: Gpu) -> None:
    """Flags and counters must start at zero, or a collective's first step reads as already done."""
    _expect_memsets(gpu, gpu.memset)


@check("Memset_Async", category=CATEGORY, catches=[*_spoiling("memset_async"), drop("stream_wait")])
def queued_memset_sets_its_range(gpu: Gpu) -> None:
    """Connection buffers are cleared on a stream, just before the kernels that poll them."""
    stream = gpu.stream()

    def memset(target: Buffer, byte: int) -> None:
        stream.pause()
        stream.memset(target, byte)
        stream.wait()

    _expect_memsets(gpu, memset)


def _expect_memsets(gpu: Gpu, memset: Callable[[Buffer, int], None]) -> None:
    """Sets zeros, and then another byte with both ends unaligned, which drivers split into three fills."""
    target = gpu.alloc(gpu.size(4 * KiB))
    memset(target, 0)
    target.expect(ZEROS)
    inner = target.part(1, target.size - 2)
    memset(inner, 0x3C)
    inner.expect(Fill(0x3C), "an unaligned range")
    target.expect(b"\0" + b"\x3c" * inner.size + b"\0", "around an unaligned range")
