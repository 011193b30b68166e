"""Virtual memory within one process."""

import ctypes
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any

from hva.drivers.gpu.backend import NULL_STREAM
from hva.drivers.gpu.hipcuda.driver import OUT
from hva.drivers.table import Call
from hva.inject.injector import injects_declared_fault
from hva.kit.check import check
from hva.kit.faults import Fault, drop, fail, flip_bit, lie
from hva.kit.gpu import Buffer, Gpu
from hva.kit.gpu.buffers import with_guards
from hva.kit.gpu.dmabuf import export_dmabuf, exports_dmabuf, why_no_dmabuf
from hva.kit.gpu.exercise import KERNEL_FAULTS, expect_kernels_to_use
from hva.kit.gpu.flags import Spinner, set_value
from hva.kit.gpu.needs import a_peer, capability, feature, kernels, refusal, runs_on
from hva.kit.gpu.peers import peers_of
from hva.kit.gpu.refusals import attempt, likely_cause, why_dmabuf_is_optional
from hva.kit.gpu.room import fitting
from hva.kit.gpu.virtual import (
    Vmm,
    descriptor_handles,
    nccl_uses_host_numa,
    not_null,
    numa_nodes_of_gpus,
    rdma_capable,
    uncached_allocations,
    virtual_memory,
)
from hva.kit.gpudirect import advertised_routes, why_unreachable
from hva.kit.gpudirect.regions import over, register
from hva.kit.meter import Meter
from hva.kit.needs import lacks_software, need
from hva.kit.outcomes import expect_equal
from hva.kit.patterns import ZEROS, Pattern
from hva.kit.verbs import Nic, write
from hva.kit.verbs.nic import USABLE_NIC
from hva.model.spec import KnownBug, Unmet
from hva.model.units import KiB, MiB, format_size

CATEGORY = "gpu/memmgr"

# With its guards, a buffer of this size fills the 2 MiB to which collective libraries round theirs.
_BLOCK = 2 * MiB - with_guards(0)
_MAPPINGS = 16
_MAP_PATIENCE_S = 20.0
_MAP_PATIENCE_UNDER_FAULT_S = 0.2


@check(
    "Vmm_Granularity",
    category=CATEGORY,
    needs=[virtual_memory],
    catches=[lie("vmm_granularity", 1), lie("vmm_granularity", 2), fail("vmm_create")],
)
def one_granule_is_enough(gpu: Gpu) -> None:
    """Collective libraries round every buffer to the granularity, and expect the result to map."""
    vmm = Vmm(gpu)
    least, best = vmm.granularity("minimum"), vmm.granularity("recommended")
    assert least & (least - 1) == 0, f"the granularity, {least} B, is not a power of two"
    assert best % least == 0, f"the recommended granularity, {best} B, is not a multiple of the minimum, {least} B"
    address = vmm.attach(vmm.create(least), least)
    expect_equal(address % least, 0, "the misalignment of a reservation")
    vmm.buffer(address, least - with_guards(0), Pattern(1)).expect(Pattern(1))
    gpu.trial.note(f"{format_size(least)}, {format_size(best)} recommended")


@check(
    "Vmm_Uncached_Type",
    category=CATEGORY,
    needs=[uncached_allocations, kernels],
    catches=[*KERNEL_FAULTS, fail("vmm_create")],
    given={"uncached": True, "metric": ("vmm.uncached.create_map", "vmm_create", "vmm_map")},
)
@check(
    "Vmm_Create_Map_Roundtrip",
    category=CATEGORY,
    needs=[virtual_memory, kernels],
    catches=[*KERNEL_FAULTS, lie("vmm_create"), fail("vmm_map"), fail("vmm_unmap"), fail("vmm_release")],
    given={"uncached": False, "metric": ("vmm.map_unmap", "vmm_map", "vmm_unmap")},
)
def mapped_memory_keeps_its_data_at_any_address(
    gpu: Gpu, meter: Meter, uncached: bool, metric: tuple[str, ...]
) -> None:
    """NCCL and RCCL allocate their buffers this way, and map the same memory again to register it."""
    vmm, size = Vmm(gpu, uncached=uncached), gpu.size(_BLOCK)
    for _ in meter.rounds(*metric):
        with gpu.trial.scope():
            vmm.alloc(size)
    total = vmm.rounded(size)
    handle, first, second = vmm.create(total), vmm.reserve(total), vmm.reserve(total)
    with gpu.trial.scope():
        vmm.map(first, total, handle)
        vmm.grant(first, total)
        buffer = vmm.buffer(first, size)
        expect_kernels_to_use(gpu, buffer)
        buffer.fill(Pattern(9))
    vmm.map(second, total, handle)
    vmm.grant(second, total)
    gpu.borrow(second + buffer.address - first, size).expect(Pattern(9), "the same memory at another address")


@check(
    "Vmm_SetGetAccess",
    category=CATEGORY,
    needs=[virtual_memory],
    catches=[drop("vmm_set_access", 2), lie("vmm_get_access"), fail("vmm_set_access")],
)
def access_reads_back_as_granted(gpu: Gpu, meter: Meter) -> None:
    """A mapping is closed until access is granted, and a registered user buffer may be read-only."""
    vmm, size = Vmm(gpu), gpu.size(4 * KiB)
    total = vmm.rounded(size)
    handle, address = vmm.create(total), vmm.reserve(total)
    vmm.map(address, total, handle)

    def granted() -> Any:
        return gpu.context.get("vmm_get_access", OUT, ctypes.pointer(vmm.location()), address)

    for access in ("access_read", "access_read_write"):
        vmm.grant(address, total, access=access)
        expect_equal(granted(), gpu.context.driver[access], "the access that was granted")
    for _ in meter.rounds("vmm.get_access", "vmm_get_access"):
        granted()
    vmm.buffer(address, size, Pattern(1)).expect(Pattern(1))


@need("gpu.vmm.rdma_attribute", after=[virtual_memory])
def _rdma_attribute(gpu: Gpu) -> Unmet | None:
    return lacks_software("this HIP has no such attribute") if capability(gpu, "has_rdma_vmm") is None else None


@check(
    "Vmm_GPUDirectRdmaVmm_Attribute",
    category=CATEGORY,
    needs=[_rdma_attribute],
    catches=[
        fail("device_attribute"),
        lie("device_attribute", 1).where(runs_on("hip")),
        fail("vmm_create").where(rdma_capable),
    ],
    known_bugs=[KnownBug("ROCM-2550", "RDMA attribute")],
)
def the_rdma_attribute_tells_the_truth(gpu: Gpu, meter: Meter) -> None:
    """This attribute decides whether a collective library asks for virtual memory that a NIC can reach."""
    for _ in meter.rounds("vmm.rdma_attr_query", "device_attribute"):
        gpu.context.attribute("has_rdma_vmm")
    rdma, vmm, dmabuf = (bool(gpu.context.attribute(key)) for key in ("has_rdma_vmm", "has_vmm", "has_dmabuf"))
    # NVIDIA has a second route, its peer-memory module, and so defines no such rule.
    if gpu.api == "hip":
        expect_equal(rdma, vmm and dmabuf, f"with virtual memory {vmm} and dma-buf {dmabuf}, the RDMA attribute")
    if rdma:
        Vmm(gpu, rdma=True).alloc(gpu.size(4 * KiB), Pattern(1)).expect(Pattern(1))
    gpu.trial.note("set" if rdma else "not set")


@need("gpu.vmm.nic")
def _a_nic_reaches_it(gpu: Gpu, nic: Nic) -> Unmet | None:
    """Requires a route to virtual memory. Of the peer-memory modules, only CUDA's takes it."""
    return why_unreachable(gpu, nic, "virtual", "dmabuf_v1" if gpu.api == "hip" else None)


@check(
    "Vmm_RDMA_MultiMap_NoFlag",
    category=CATEGORY,
    needs=[virtual_memory, kernels],
    catches=[drop("launch", 3), flip_bit("launch", 8), fail("vmm_map", _MAPPINGS)],
    timeout_s=60,
    given={"rdma": False, "metric": "vmm.multimap_noflag"},
)
@check(
    "Vmm_GpuDirectRDMACapable_MultiMap",
    category=CATEGORY,
    needs=[rdma_capable, kernels],
    uses=["optional nic"],
    catches=[
        drop("launch", 3),
        flip_bit("launch", 8),
        fail("dmabuf_export", _MAPPINGS).where(exports_dmabuf("range")),
        flip_bit("post_send", _MAPPINGS).where(_a_nic_reaches_it),
    ],
    timeout_s=60,
    given={"rdma": True, "metric": "vmm.rdma_multimap"},
)
def many_mappings_each_hold_their_own_data(gpu: Gpu, meter: Meter, rdma: bool, metric: str) -> None:
    """A communicator keeps buffers mapped for every channel and peer, and hands those for the network to a NIC."""
    vmm, size = Vmm(gpu, rdma=rdma), fitting(gpu, _BLOCK, copies=2 * _MAPPINGS)
    for _ in meter.rounds(metric, "vmm_create", "vmm_reserve", "vmm_map", "vmm_set_access"):
        with gpu.trial.scope():
            for _ in range(_MAPPINGS):
                vmm.alloc(size)
    buffers = [vmm.alloc(size) for _ in range(_MAPPINGS)]
    if rdma and not why_no_dmabuf(gpu, "range"):
        _export_each(gpu, buffers)
    expect_kernels_to_use(gpu, *buffers)
    if rdma:
        _expect_a_nic_to_write(gpu, buffers)


def _export_each(gpu: Gpu, buffers: list[Buffer]) -> None:
    if attempt(gpu, lambda: export_dmabuf(gpu, buffers[0], "range"), optional_because=why_dmabuf_is_optional(gpu)):
        for buffer in buffers[1:]:
            export_dmabuf(gpu, buffer, "range")
        gpu.trial.note("each exported as a dma-buf")


def _expect_a_nic_to_write(gpu: Gpu, buffers: list[Buffer]) -> None:
    """Registers all the buffers, then has the NIC write to all, and then reads all."""
    if unmet := USABLE_NIC.judge(gpu.trial) or _a_nic_reaches_it.judge(gpu.trial):
        gpu.trial.note(f"no NIC took part: {unmet.reason}")
        return
    nic = gpu.trial.fixture(Nic)
    route, qp, source = advertised_routes(gpu, nic, "virtual")[0], nic.loopback()[0], nic.region(buffers[0].size)
    regions = [over(gpu, each, register(gpu, nic, each, "virtual", route), "virtual", route) for each in buffers]
    for index, region in enumerate(regions):
        source.fill(Pattern(1 + index))
        qp.run(write(source, region.remote))
    for index, region in enumerate(regions):
        region.expect(Pattern(1 + index), f"what the NIC wrote to mapping {index}")
    gpu.trial.note(f"each written by {nic.port}")


@check(
    "Vmm_Negative_ZeroSize_Unaligned",
    category=CATEGORY,
    needs=[virtual_memory],
    catches=[drop("vmm_create", 1), drop("vmm_create", 2), drop("vmm_reserve", 1), drop("vmm_reserve", 2)],
)
def impossible_sizes_are_refused_cleanly(gpu: Gpu) -> None:
    """A library that gets a size wrong must get an error, not a handle to less memory than it asked for."""
    vmm, result = Vmm(gpu), ctypes.c_void_p()
    granule, errors = vmm.granularity(), ("invalid_value", "out_of_memory")
    for size in (0, granule + 1):
        error = refusal(
            gpu, "vmm_create", ctypes.pointer(result), size, ctypes.byref(vmm.properties()), 0, among=errors
        )
        assert error, f"an allocation of {size} B was accepted, with a granularity of {granule} B"
    error = refusal(gpu, "vmm_reserve", ctypes.pointer(result), 0, 0, None, 0, among=errors)
    assert error, "a reservation of 0 B was accepted"
    # Some HIP releases round this one up. Then it must be as good as any other.
    if refusal(gpu, "vmm_reserve", ctypes.pointer(result), granule + 1, granule, None, 0, among=errors):
        address = vmm.reserve(granule)
    else:
        address = not_null(result.value or 0, f"a reservation of {granule + 1} B")
        gpu.defer(lambda: gpu.context.call("vmm_unreserve", address, granule + 1))
    vmm.map(address, granule, vmm.create(granule))
    vmm.grant(address, granule)
    vmm.buffer(address, gpu.size(granule - with_guards(0)), Pattern(1)).expect(Pattern(1))


def _behind_the_null_stream(call: Call) -> Any:
    call.table.call("stream_wait", NULL_STREAM)
    return call.proceed()


@check(
    "Vmm_Map_NoDeadlock_KernelInFlight",
    category=CATEGORY,
    needs=[virtual_memory, feature("mapped"), kernels],
    catches=[Fault("block", "vmm_map", _behind_the_null_stream), drop("launch")],
    timeout_s=60,
    disruptive=True,
    known_bugs=[KnownBug("ROCM-25387", "behind a running kernel")],
)
def mapping_does_not_wait_for_a_running_kernel(gpu: Gpu) -> None:
    """The proxy thread maps a peer's buffer while a kernel already spins, waiting for data from that very peer."""
    vmm, size = Vmm(gpu), gpu.size(4 * KiB)
    total, flag, spinner = vmm.rounded(size), gpu.pinned(8, ZEROS), Spinner(gpu, on_null_stream=True)
    address, source, seen = vmm.reserve(total), gpu.alloc(size, Pattern(2)), gpu.alloc(size)
    faulty = injects_declared_fault("vmm_map", "launch")
    patience = _MAP_PATIENCE_UNDER_FAULT_S if faulty else _MAP_PATIENCE_S * gpu.trial.settings.config.timeout_scale

    def map_memory() -> None:
        vmm.map(address, total, vmm.create(total))
        if gpu.api == "hip":  # cuda.h marks this step as synchronous.
            vmm.grant(address, total)

    spinner.start(seen, source, source.words, flag, 1)
    spinner.expect_running()
    with ThreadPoolExecutor(1) as proxy:
        mapping = proxy.submit(map_memory)
        # A kernel that has given up by itself has let the mapping through.
        unhindered = wait([mapping], patience).done and spinner.running
        set_value(flag, 1)
    mapping.result()
    assert unhindered, f"mapping was held up behind a running kernel, for up to {patience:g} s"
    spinner.expect_finished()
    seen.expect(Pattern(2), "what the kernel copied once the mapping was made")
    if gpu.api != "hip":
        vmm.grant(address, total)
    vmm.buffer(address, size, Pattern(1)).expect(Pattern(1))


@check(
    category=CATEGORY,
    needs=[virtual_memory, kernels],
    catches=[drop("launch", 5), fail("vmm_set_access", 7)],
    known_bugs=[KnownBug("rocm-systems#6977", "hipMemSetAccess"), KnownBug("rocm-systems#11693", "a fresh mapping")],
)
def growing_reservations_are_usable_at_once(gpu: Gpu) -> None:
    """Frameworks grow their buffers by mapping more memory at the tail, and launch a collective on it straight away."""
    vmm, stream, kernel = Vmm(gpu), gpu.stream(), gpu.kernel("copy_words")
    unit, steps = vmm.rounded(fitting(gpu, _BLOCK, copies=24)), (2, 1, 3)
    source = gpu.alloc(min(gpu.size(64 * KiB), unit))
    tails = [vmm.reserve(sum(steps) * unit) for _ in range(3)]
    written: dict[Pattern, Buffer] = {}
    for size in (units * unit for units in steps):
        for index, tail in enumerate(tails):
            pattern = Pattern(len(written))
            source.fill(pattern)
            vmm.map(tail, size, vmm.create(size))
            vmm.grant(tail, size)
            fresh = written[pattern] = gpu.borrow(tail + size - source.size, source.size)
            stream.launch(kernel, fresh, source, source.words)
            stream.wait()
            fresh.expect(pattern, "a fresh mapping")
            tails[index] += size
    for pattern, buffer in written.items():
        buffer.expect(pattern, "an earlier part of a reservation that has grown")


@check(
    category=CATEGORY,
    needs=[descriptor_handles],
    catches=[lie("vmm_retain"), drop("vmm_properties"), lie("address_range").where(runs_on("cuda"))],
)
def an_address_leads_back_to_its_allocation(gpu: Gpu) -> None:
    """To register or free a buffer, NCCL finds its handle, size and properties from nothing but a pointer."""
    vmm, size, context = Vmm(gpu, sharing="descriptor"), gpu.size(_BLOCK), gpu.context
    total = vmm.rounded(size)
    handle = vmm.create(total)
    buffer = vmm.buffer(vmm.attach(handle, total), size, Pattern(1))
    with gpu.trial.scope():
        found = context.get("vmm_retain", OUT, buffer.address + size // 2)
        expect_equal(found, handle, "the handle behind an address")
        if gpu.api == "cuda":  # HIP promises no new reference, and many releases take none, or crash on the NULL.
            vmm.own(found)
            expect_equal(context.get("address_range", None, OUT, buffer.base), total, "the size of the mapping")
        seen, wanted = context.driver.structs["allocation"](), vmm.properties()
        context.call("vmm_properties", ctypes.byref(seen), found)
        for name, _ in wanted._fields_[:2]:
            expect_equal(getattr(seen, name), getattr(wanted, name), f"the allocation's {name}")
        expect_equal((seen.location.type, seen.location.id), (wanted.location.type, gpu.ordinal), "its location")
    buffer.expect(Pattern(1), "after the retained handle was released")


@check(category=CATEGORY, needs=[virtual_memory, a_peer, kernels], catches=[*KERNEL_FAULTS, fail("vmm_set_access", 2)])
def a_peer_uses_virtual_memory_that_is_granted_to_it(gpu: Gpu) -> None:
    """Virtual memory ignores peer access. Each buffer is opened to the neighbour in the ring by itself."""
    vmm, size, peer = Vmm(gpu), gpu.size(_BLOCK), gpu.other(peers_of(gpu)[0])
    buffer = vmm.alloc(size)
    vmm.grant(buffer.base, vmm.rounded(size), to=peer)
    expect_kernels_to_use(peer, buffer)


@check(category="gpu/hostmem", needs=[nccl_uses_host_numa, kernels], catches=[*KERNEL_FAULTS, fail("vmm_create")])
def each_gpus_numa_node_gives_virtual_memory(gpu: Gpu) -> None:
    """NCCL shares host buffers this way. If one GPU's node refuses, the ranks choose mechanisms that don't meet."""
    nodes = numa_nodes_of_gpus(gpu)
    for node in nodes:
        with likely_cause(gpu, "numa-node-empty", f"NUMA node {node}"):
            buffer = Vmm(gpu, sharing="descriptor", node=node).alloc(gpu.size(64 * KiB))
        expect_kernels_to_use(gpu, buffer)
    gpu.trial.note(f"NUMA node {', '.join(map(str, nodes))}")
