"""Stream-ordered allocation, memory pools, and fine-grained memory."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

from hva.drivers.gpu.hipcuda.driver import OUT
from hva.kit.check import check
from hva.kit.faults import drop, fail, lie
from hva.kit.gpu import Buffer, Gpu, Stream
from hva.kit.gpu.buffers import with_guards
from hva.kit.gpu.exercise import KERNEL_FAULTS, expect_kernels_to_use
from hva.kit.gpu.finegrained import fine_grained, fine_grained_memory, large_bar
from hva.kit.gpu.needs import advertises, kernels
from hva.kit.gpu.virtual import not_null
from hva.kit.outcomes import expect_equal
from hva.kit.patterns import GUARD_SIZE, Pattern
from hva.model.units import KiB, MiB

CATEGORY = "gpu/memmgr"

_NEEDS = [advertises("has_pools", "memory pools"), kernels]
_THRESHOLD = 64 * MiB


@check(
    "MallocAsync_FreeAsync",
    category=CATEGORY,
    needs=_NEEDS,
    catches=[*KERNEL_FAULTS, lie("alloc_async"), fail("free_async")],
)
def stream_ordered_memory_needs_no_wait(gpu: Gpu) -> None:
    """NCCL allocates, uses and frees scratch memory on a stream, without the host ever waiting in between."""
    _expect_relays(gpu, gpu.stream(), None)


@check(
    "MemPool_Alloc",
    category=CATEGORY,
    needs=_NEEDS,
    catches=[*KERNEL_FAULTS, lie("pool_alloc"), lie("pool_get"), fail("pool_destroy")],
)
def a_pool_of_ones_own_serves_a_stream(gpu: Gpu) -> None:
    """Each communicator takes its scratch memory from a pool of its own, and destroys that at the end."""
    pool, stream = _pool(gpu), gpu.stream()
    _expect_relays(gpu, stream, pool)
    with _allocated(gpu, stream, pool, gpu.size(64 * KiB)) as held:
        stream.wait()
        used = gpu.context.get("pool_get", pool, gpu.context.driver["pool_used"], OUT)
    stream.wait()
    assert used >= held.size, f"the pool has {used} B in use, after giving out {held.size} B"


@check(
    "MemPool_SetAttribute",
    category=CATEGORY,
    needs=_NEEDS,
    catches=[drop("pool_set"), fail("pool_trim"), drop("launch", 5)],
)
def a_pool_keeps_its_threshold_and_survives_trimming(gpu: Gpu) -> None:
    """NCCL raises the release threshold, so that its pool doesn't go back to the driver at every wait."""
    pool, stream, context = _pool(gpu), gpu.stream(), gpu.context
    threshold = context.driver["pool_release_threshold"]
    context.call("pool_set", pool, threshold, ctypes.pointer(ctypes.c_uint64(_THRESHOLD)))
    expect_equal(context.get("pool_get", pool, threshold, OUT), _THRESHOLD, "the release threshold")
    with _allocated(gpu, stream, pool, gpu.size(64 * KiB)) as held:
        _expect_relays(gpu, stream, pool)
        held.fill(Pattern(9))
        context.call("pool_trim", pool, 0)
        _expect_relays(gpu, stream, pool)
        held.expect(Pattern(9), "memory that was in use while the pool was trimmed")
    stream.wait()


def _pool(gpu: Gpu) -> int:
    context, driver = gpu.context, gpu.context.driver
    properties = driver.structs["pool"](driver["allocation_pinned"], 0, (driver["at_device"], gpu.ordinal))
    pool = not_null(context.get("pool_create", OUT, ctypes.byref(properties)), "the creation of a pool")
    gpu.defer(lambda: context.call("pool_destroy", pool))
    return pool


@contextmanager
def _allocated(gpu: Gpu, stream: Stream, pool: int | None, size: int) -> Iterator[Buffer]:
    """Yields stream-ordered memory, which the stream frees with no wait. The host must wait before it touches it."""
    op, source = ("alloc_async", []) if pool is None else ("pool_alloc", [pool])
    buffer = gpu.borrow(gpu.context.get(op, OUT, size, *source, stream.handle), size)
    with gpu.trial.scope():
        gpu.trial.defer(lambda: gpu.context.call("free_async", buffer.address, stream.handle))
        yield buffer


def _expect_relays(gpu: Gpu, stream: Stream, pool: int | None) -> None:
    """Passes data through two allocations in turn. The second may reuse the first while that is still in use."""
    size, copy = gpu.size(1 * MiB), gpu.kernel("copy_words")
    relays = [(pattern, gpu.alloc(size, pattern), gpu.alloc(size)) for pattern in (Pattern(1), Pattern(2))]
    for _, source, target in relays:
        # With a margin, stores that miss show as wrong data, and don't fault the GPU.
        with _allocated(gpu, stream, pool, with_guards(size)) as memory:
            scratch = memory.part(GUARD_SIZE, size)
            stream.launch(copy, scratch, source, source.words)
            stream.launch(copy, target, scratch, source.words)
    stream.wait()
    for pattern, _, target in relays:
        target.expect(pattern, "what passed through stream-ordered memory")


@check(
    "ExtMalloc_FineGrain",
    category=CATEGORY,
    needs=[fine_grained_memory, large_bar, kernels],
    catches=[*KERNEL_FAULTS, fail("alloc_flagged")],
)
def the_cpu_reads_fine_grained_memory_with_no_copy(gpu: Gpu) -> None:
    """RCCL's proxy thread polls flags that lie in the GPU's own memory."""
    expect_kernels_to_use(gpu, replace(fine_grained(gpu, gpu.size(4 * KiB)), kind="host-visible"))
