"""The HSA runtime, which RCCL calls behind HIP's back."""

import ctypes

from hva.drivers.gpu import hsa as names
from hva.drivers.gpu.hipcuda.driver import OUT
from hva.drivers.gpu.hsa import Handle, Hsa, Visitor, hsa_amd_pointer_info_t, load
from hva.kit.check import check
from hva.kit.faults import drop, fail, lie
from hva.kit.gpu import Gpu, indices
from hva.kit.gpu.buffers import address_of, host_pages, with_guards
from hva.kit.gpu.needs import kernels, runs_on
from hva.kit.needs import lacks_hardware, need
from hva.kit.outcomes import expect_equal
from hva.kit.patterns import POISON
from hva.model.spec import Unmet
from hva.model.units import KiB

CATEGORY = "gpu/hsa"


def _hsa(gpu: Gpu) -> Hsa:
    return load(str(gpu.runtime.backend))


def _listed(hsa: Hsa, op: str, *args: Handle) -> list[Handle]:
    found: list[Handle] = []

    def visit(each: Handle, data: int) -> int:
        found.append(Handle(each.handle))
        return 0

    hsa.table.call(op, *args, Visitor(visit), None)
    return found


def _kind(hsa: Hsa, agent: Handle) -> int:
    return int(hsa.get("hsa_agent_info", agent, names.HSA_AGENT_INFO_DEVICE, OUT))


def _coarse_host_pools(hsa: Hsa) -> list[Handle]:
    """Returns the CPUs' coarse-grained pools. Only a pool of the global segment has flags."""
    cpus = [agent for agent in _listed(hsa, "hsa_agents") if _kind(hsa, agent) == names.HSA_DEVICE_TYPE_CPU]
    return [
        pool
        for cpu in cpus
        for pool in _listed(hsa, "hsa_pools", cpu)
        if hsa.get("hsa_pool_info", pool, names.HSA_AMD_MEMORY_POOL_INFO_SEGMENT, OUT) == names.HSA_AMD_SEGMENT_GLOBAL
        and hsa.get("hsa_pool_info", pool, names.HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS, OUT)
        & names.HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED
    ]


def _about(hsa: Hsa, address: int) -> hsa_amd_pointer_info_t:
    info = hsa_amd_pointer_info_t(size=ctypes.sizeof(hsa_amd_pointer_info_t))
    hsa.table.call("hsa_pointer_info", address, ctypes.pointer(info), None, None, None)
    return info


@need("gpu.hsa.coarse_host_pool", after=[runs_on("hip")])
def _a_coarse_host_pool(gpu: Gpu) -> Unmet | None:
    return None if _coarse_host_pools(_hsa(gpu)) else lacks_hardware("no CPU has a coarse-grained memory pool")


@check(
    "Hsa_MemoryPool_LockHostToPool",
    category=CATEGORY,
    needs=[_a_coarse_host_pool, kernels],
    catches=[drop("hsa_agents"), drop("hsa_lock"), drop("launch"), fail("hsa_unlock")],
)
def memory_locked_into_a_pool_takes_a_kernels_stores(gpu: Gpu) -> None:
    """Network plug-ins and profilers hand ordinary host memory to a GPU through HSA, without HIP knowing of it."""
    hsa, size = _hsa(gpu), gpu.size(4 * KiB)
    # The owner of an allocation is this GPU's agent, whatever masks and partitions have done to their order.
    agent, pools = _about(hsa, gpu.alloc(size).address).agentOwner, _coarse_host_pools(hsa)
    assert pools, "HSA no longer lists a coarse-grained pool of the host's"
    memory = host_pages(with_guards(size))
    gpu.defer(memory.close)
    mapped = hsa.get("hsa_lock", address_of(memory), len(memory), ctypes.pointer(agent), 1, pools[0], 0, OUT)
    assert mapped, "the GPU's address of the locked memory is NULL"
    host = gpu.adopt("pageable", address_of(memory), size, POISON, lambda base: hsa.table.call("hsa_unlock", base))
    stream = gpu.stream()
    stream.launch(gpu.kernel("write_indices"), mapped + host.address - host.base, host.words, 1)
    stream.wait()
    host.expect(indices(host.words, 1), "a kernel's stores to locked memory")


@check(
    category=CATEGORY,
    needs=[runs_on("hip")],
    catches=[lie("hsa_pointer_info", 1), lie("hsa_agent_info"), fail("hsa_pointer_info")],
)
def hsa_knows_hips_allocations(gpu: Gpu) -> None:
    """RCCL asks HSA where a buffer's allocation starts and whose it is, before it exports the buffer to a NIC."""
    hsa, size = _hsa(gpu), gpu.size(4 * KiB)
    device = gpu.alloc(size)
    info = _about(hsa, device.address)
    expect_equal(info.type, names.HSA_EXT_POINTER_TYPE_HSA, "the type of device memory")
    start, extent = info.agentBaseAddress or 0, info.sizeInBytes
    assert start <= device.base <= start + extent - with_guards(size), f"{device} is in {extent} bytes at {start:#x}"
    expect_equal(_kind(hsa, info.agentOwner), names.HSA_DEVICE_TYPE_GPU, "the kind of agent that owns device memory")
    # Pageable memory may count as locked, if HIP still holds a pin from an earlier copy at this address.
    assert _about(hsa, gpu.pageable(size).address).type != names.HSA_EXT_POINTER_TYPE_HSA, "HSA claims pageable memory"
