"""Copies and memsets."""

from collections.abc import Callable

from hva.kit.check import check
from hva.kit.faults import Fault, drop, flip_bit, overrun, shift, shorten
from hva.kit.gpu import Buffer, Gpu, Stream
from hva.kit.gpu.needs import a_peer
from hva.kit.gpu.peers import peers_of, reach
from hva.kit.gpu.timers import time_blocking_copy, time_queued_copy
from hva.kit.meter import Meter
from hva.kit.patterns import POISON, ZEROS, Fill, Pattern
from hva.model.units import KiB, MiB, format_size

CATEGORY = "gpu/datamovement"
SWEEP = (1, 3, 1 * KiB, 64 * KiB, 1 * MiB, 16 * MiB, 256 * MiB)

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
