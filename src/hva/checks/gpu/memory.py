"""Device, pinned, registered and managed memory, and a test of the device's memory cells."""

from collections.abc import Callable

from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit, lie, shorten
from hva.kit.gpu import Buffer, Gpu, indices
from hva.kit.gpu.exercise import KERNEL_FAULTS
from hva.kit.gpu.memtest import MemoryUnderTest
from hva.kit.gpu.needs import feature, hip_or_cuda, kernels
from hva.kit.gpu.pattern_kernel import Words
from hva.kit.gpu.timers import time_blocking_copy
from hva.kit.meter import Meter
from hva.kit.patterns import POISON, ZEROS, Fill, Pattern
from hva.model.units import KiB, MiB

CATEGORY = "gpu/memmgr"

_MAPPING_FAULTS = [*KERNEL_FAULTS, lie("device_address").where(hip_or_cuda)]

_memtest = check(
    category="gpu/memtest",
    scope="gpu",
    disruptive=True,
    timeout_s=120,
    needs=[kernels],
    catches=[drop("launch"), flip_bit("launch")],
)


@check(
    "HipMalloc_Free_Integrity",
    category=CATEGORY,
    level="quick",
    scope="gpu",
    needs=[kernels],
    catches=[*KERNEL_FAULTS, fail("alloc"), fail("free")],
)
def allocations_hold_their_own_data(gpu: Gpu) -> None:
    """Each channel has buffers of its own, from small flags to large FIFOs, and none may overlap another."""
    buffers = [gpu.alloc(gpu.size(size)) for size in (4, 4 * KiB, 4 * KiB, 2 * MiB + 4)]
    stream = gpu.stream()
    for number, buffer in enumerate(buffers):
        stream.launch(gpu.kernel("write_indices"), buffer, buffer.words, number << 24)
    stream.wait()
    for number, buffer in enumerate(buffers):
        buffer.expect(indices(buffer.words, number << 24), f"allocation {number}")


@check(
    "HostAlloc_Pinned",
    category=CATEGORY,
    needs=[feature("mapped"), kernels],
    catches=[*_MAPPING_FAULTS, shorten("memcpy", 1), flip_bit("memcpy", 2), fail("free_pinned")],
)
def pinned_memory_serves_kernels_and_copies(gpu: Gpu, meter: Meter) -> None:
    """Without GPUDirect, every byte that crosses the network is staged in pinned memory."""
    _expect_kernels_to_share(gpu, gpu.pinned(gpu.size(4 * KiB)))
    size = gpu.size(32 * MiB)
    host, device = gpu.pinned(size, Pattern(9)), gpu.alloc(size)
    gpu.copy(device, host)
    device.expect(Pattern(9), "the upload")
    host.fill(POISON)
    gpu.copy(host, device)
    host.expect(Pattern(9), "the download")
    time_blocking_copy(gpu, meter, "hostpinned.h2d", device, host, Pattern(9))
    time_blocking_copy(gpu, meter, "hostpinned.d2h", host, device, Pattern(9))


@check(
    "HostRegister_Mapped_Uncached",
    category="gpu/hostmem",
    needs=[feature("register"), kernels],
    catches=[*_MAPPING_FAULTS, fail("host_register"), fail("host_unregister")],
    given={"allocate": Gpu.registered, "uncached": "register_uncached"},
)
@check(
    "HostMalloc_Mapped_Uncached_DevPtr",
    category="gpu/hostmem",
    needs=[feature("mapped"), kernels],
    catches=[*_MAPPING_FAULTS, fail("alloc_pinned")],
    given={"allocate": Gpu.pinned, "uncached": "pinned_uncached"},
)
def mapped_host_memory_is_never_stale(gpu: Gpu, allocate: Callable[..., Buffer], uncached: str) -> None:
    """Kernels and the proxy thread signal each other through host memory, so no cache may keep an old value."""
    flags = gpu.context.driver[uncached] if gpu.api != "opencl" and gpu.context.driver.knows(uncached) else 0
    if not flags:
        gpu.trial.note("mapped only: the uncached flag needs HIP 7")
    _expect_kernels_to_share(gpu, allocate(gpu, gpu.size(1 * KiB), flags=flags))


def _expect_kernels_to_share(gpu: Gpu, shared: Buffer) -> None:
    """Has the host and a kernel each read what the other wrote. The second round finds stale data in a cache."""
    seen, stream = gpu.alloc(shared.size), gpu.stream()
    for turn in (1, 2):
        shared.fill(Pattern(turn))
        stream.launch(gpu.kernel("copy_words"), seen, shared, shared.words)
        stream.launch(gpu.kernel("write_indices"), shared, shared.words, turn << 24)
        stream.wait()
        shared.expect(indices(shared.words, turn << 24), "a kernel's stores")
        seen.expect(Pattern(turn), "what a kernel loaded from the host")


@check(
    "MallocManaged_Access",
    category=CATEGORY,
    needs=[feature("managed"), kernels],
    catches=[*KERNEL_FAULTS, fail("alloc_managed")],
)
def managed_memory_follows_its_user(gpu: Gpu) -> None:
    """Applications hand managed buffers to collectives, and read the result from the CPU with no copy."""
    size = gpu.size(64 * KiB)
    shared, stream = gpu.managed(size), gpu.stream()
    for first in (0, 1 << 24):
        shared.fill(indices(shared.words, first))
        stream.launch(gpu.kernel("add_constant"), shared, shared.words, 7)
        stream.wait()
        shared.expect(indices(shared.words, first + 7))


@_memtest
def every_word_keeps_its_own_address(gpu: Gpu) -> None:
    """A bad address line or page mapping makes two buffers one, so a message overwrites another."""
    memory = MemoryUnderTest(gpu, gpu.trial.settings.config.memtest_share)
    memory.write_and_invert(lambda piece: Words.addresses(piece.address), "addresses")
    memory.verify()


@_memtest
def every_bit_survives_moving_inversions(gpu: Gpu) -> None:
    """A cell that sticks, or that follows its neighbour, changes a weight or a gradient where ECC is off or blind."""
    memory = MemoryUnderTest(gpu, gpu.trial.settings.config.memtest_share)
    memory.write_and_invert(memory.holding(ZEROS), "zeros")
    memory.write_and_invert(memory.holding(Fill(0x55)), "alternating bits")
    memory.write_and_invert(memory.holding(Pattern(1)), "random bits")
    memory.verify()
