"""Calls that applications make around their collectives: textures, advice and questions about memory."""

import ctypes

from hva.drivers.gpu.hipcuda.driver import OUT
from hva.drivers.gpu.tables.textures import CUDA_RESOURCE_DESC, CUDA_TEXTURE_DESC, hipResourceDesc, hipTextureDesc
from hva.drivers.gpu.tables.virtual import Location
from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit, lie
from hva.kit.gpu import Buffer, Gpu
from hva.kit.gpu.buffers import with_guards
from hva.kit.gpu.needs import advertises, feature, hip_or_cuda, kernels, runs_on
from hva.kit.gpu.refusals import attempt, why_advice_is_optional
from hva.kit.outcomes import expect_equal
from hva.kit.patterns import Pattern
from hva.model.units import KiB

CATEGORY = "gpu/libsurface"


@check(
    "Texture_Object_Lifecycle",
    category=CATEGORY,
    needs=[advertises("has_textures", "textures"), kernels],
    catches=[drop("texture_create"), flip_bit("launch"), fail("texture_destroy")],
)
def texture_returns_its_memory(gpu: Gpu) -> None:
    """Texture fetches take a path and a cache of their own to the buffers that a collective fills."""
    size, alignment = gpu.size(4 * KiB), gpu.context.attribute("texture_alignment")
    room, seen, stream = gpu.alloc(size + alignment, Pattern(1)), gpu.alloc(size), gpu.stream()
    offset = -room.address % alignment
    texture = _texture_of(gpu, room.part(offset, size))
    assert texture, "the new texture is NULL"
    gpu.defer(lambda: gpu.context.call("texture_destroy", texture))
    stream.launch(gpu.kernel("fetch_texels", "textures"), seen, seen.words, texture)
    stream.wait()
    seen.expect(Pattern(1).at(offset), "the fetched words")


def _texture_of(gpu: Gpu, words: Buffer) -> int:
    driver = gpu.context.driver
    resource = (hipResourceDesc if gpu.api == "hip" else CUDA_RESOURCE_DESC)(driver["linear_resource"])
    sampler = hipTextureDesc() if gpu.api == "hip" else CUDA_TEXTURE_DESC(flags=driver["read_as_integer"])
    linear = resource.res.linear
    linear.devPtr, linear.sizeInBytes = words.address, words.size
    if gpu.api == "hip":
        linear.desc.x, linear.desc.f = 32, driver["unsigned_texels"]
    else:
        linear.format, linear.numChannels = driver["unsigned_texels"], 1
    return int(gpu.context.get("texture_create", OUT, ctypes.pointer(resource), ctypes.pointer(sampler), None))


@check(
    "Mem_Advise_Info",
    category=CATEGORY,
    needs=[hip_or_cuda, kernels],
    catches=[
        drop("memory_info"),
        lie("pointer_size").where(runs_on("hip")),
        *(fault.where(feature("managed")) for fault in (drop("advise"), drop("launch", 2))),
    ],
)
def advice_is_kept_and_sizes_add_up(gpu: Gpu) -> None:
    """Frameworks size buffers by the free memory, and share weights as read-mostly copies that must not go stale."""
    context, size = gpu.context, gpu.size(64 * KiB)
    seen, (free, total) = gpu.alloc(size), context.get("memory_info", OUT, OUT)
    assert total >= max(free, size), f"{free} of {total} bytes are said to be free"
    if gpu.api == "hip":
        extent = context.get("pointer_size", seen.base, OUT)
        assert extent >= with_guards(size), f"an allocation of {with_guards(size)} bytes is reported as {extent}"
    if "managed" not in gpu.limits.features:
        gpu.trial.note("no advice: the device offers no managed memory")
        return
    shared, stream = gpu.managed(size), gpu.stream()
    attempt(
        gpu,
        lambda: _advise_read_mostly(gpu, shared.base, with_guards(size)),
        optional_because=why_advice_is_optional(gpu),
    )
    for turn in (1, 2):
        shared.fill(Pattern(turn))
        stream.launch(gpu.kernel("copy_words"), seen, shared, shared.words)
        stream.wait()
        seen.expect(Pattern(turn), "a kernel's copy of read-mostly memory")


def _advise_read_mostly(gpu: Gpu, address: int, size: int) -> None:
    context, driver = gpu.context, gpu.context.driver
    advice, device = driver["set_read_mostly"], driver.device(gpu.ordinal)
    if driver.offers("advise.location"):
        context.call("advise.location", address, size, advice, Location(driver["at_device"], device))
    else:
        context.call("advise", address, size, advice, device)
    expect_equal(context.get("range_attribute", OUT, 4, driver["is_read_mostly"], address, size), 1, "read-mostly")


@check(category="gpu/device", needs=[hip_or_cuda], catches=[lie("pointer_attribute", nth) for nth in (1, 2)])
def pointer_leads_to_its_allocation(gpu: Gpu) -> None:
    """A registration cache finds a buffer's range from a pointer into it, and tells allocations apart by their id."""
    context, size = gpu.context, gpu.size(4 * KiB)
    op = "pointer_attribute.one" if gpu.api == "hip" else "pointer_attribute"
    one, other = gpu.alloc(size), gpu.alloc(size)

    def ask(key: str, address: int) -> int:
        # Some releases of HIP fill only the lower half.
        answer = ctypes.c_uint64()
        context.call(op, ctypes.pointer(answer), context.driver[key], address)
        return answer.value

    start, extent = ask("pointer_range_start", one.address), ask("pointer_range_size", one.address)
    assert start <= one.base <= start + extent - with_guards(size), f"{one.base:#x} is in {extent} bytes at {start:#x}"
    ids = [ask("pointer_buffer_id", address) for address in (one.base, one.address, other.address)]
    assert ids[0] == ids[1] != ids[2], f"two pointers into one allocation and one into another have the ids {ids}"


@check(category="gpu/device", needs=[hip_or_cuda], catches=[drop("pointer_attributes", nth) for nth in (1, 2)])
def one_query_tells_device_memory_from_the_hosts(gpu: Gpu) -> None:
    """The libfabric plug-in asks in one call whether a buffer is a GPU's, and which one's, before it registers it."""
    context, driver, size = gpu.context, gpu.context.driver, gpu.size(4 * KiB)
    keys = (ctypes.c_int * 2)(driver["pointer_memory_type"], driver["pointer_device"])

    def ask(buffer: Buffer) -> tuple[int, int]:
        kind, ordinal = ctypes.c_int(-1), ctypes.c_int(-1)
        answers = (ctypes.c_void_p * 2)(ctypes.addressof(kind), ctypes.addressof(ordinal))
        context.call("pointer_attributes", len(keys), keys, answers, buffer.address)
        return kind.value, ordinal.value

    expect_equal(ask(gpu.alloc(size)), (driver["device_memory"], gpu.ordinal), "the type and GPU of device memory")
    expect_equal(ask(gpu.pinned(size))[0], driver["host_memory"], "the type of pinned memory")
    assert ask(gpu.pageable(size))[0] != driver["device_memory"], "ordinary host memory is said to be a GPU's"
