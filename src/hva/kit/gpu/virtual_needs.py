"""What the rarer kinds of virtual memory need, and what sharing any memory with a second process does."""

import ctypes
import errno
import platform

from hva.kit.gpu.capabilities import capability, refusal, unless_advertised
from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.needs import hip_or_cuda, runs_on
from hva.kit.gpu.virtual import Vmm, virtual_memory
from hva.kit.needs import lacks_hardware, lacks_software, need
from hva.model.spec import Unmet
from hva.placement.job_settings import why_cliques_are_unused

_GET_MEMPOLICY = {"x86_64": 239, "aarch64": 236, "ppc64le": 260}


@need("gpu.second_process", after=[hip_or_cuda])
def a_second_process(gpu: Gpu) -> Unmet | None:
    return Unmet("withheld", "the GPU's compute mode admits one process") if gpu.device.exclusive else None


@need("gpu.vmm.rdma", after=[virtual_memory])
def rdma_capable(gpu: Gpu) -> Unmet | None:
    """HIP took the flag before it had the attribute."""
    return (
        lacks_hardware("no NIC can reach the device's virtual memory") if capability(gpu, "has_rdma_vmm") == 0 else None
    )


@need("gpu.vmm.uncached", after=[runs_on("hip"), virtual_memory])
def uncached_allocations(gpu: Gpu) -> Unmet | None:
    """They came with ROCm 7.0.2, which HIP's version doesn't tell from 7.0.0. Its granularity query does."""
    driver = gpu.context.driver
    if driver.version == (7, 0):
        query = ctypes.pointer(ctypes.c_size_t()), ctypes.byref(Vmm(gpu, uncached=True).properties()), 0
        known = not refusal(gpu, "vmm_granularity", *query, among=("invalid_value", "not_supported"))
    else:
        known = driver.knows("allocation_uncached")
    return None if known else lacks_software("uncached virtual memory takes ROCm 7.0.2")


@need("gpu.vmm.descriptor", after=[virtual_memory])
def descriptor_handles(gpu: Gpu) -> Unmet | None:
    if gpu.api == "cuda":
        return unless_advertised(gpu, "has_descriptor_handles", "descriptors for its allocations")
    return None if gpu.context.driver.version >= (6, 2) else lacks_software("exporting an allocation takes HIP 6.2")


@need("gpu.vmm.fabric", after=[virtual_memory])
def fabric_handles(gpu: Gpu) -> Unmet | None:
    """The attribute describes the GPU. Whether the service runs, the driver tells only by two documented refusals."""
    if unmet := unless_advertised(gpu, "has_fabric_handles", "fabric handles"):
        return unmet
    vmm, handle = Vmm(gpu, sharing="fabric"), ctypes.c_void_p()
    wanted = ctypes.pointer(handle), vmm.granularity(), ctypes.byref(vmm.properties()), 0
    if error := refusal(gpu, "vmm_create", *wanted, among=("not_permitted", "not_supported")):
        service = "no IMEX channel is open to us" if gpu.api == "cuda" else "no fabric is set up"
        reason, facts = f"fabric handles are advertised, but {service} ({error})", gpu.trial.facts
        # Many sites set IMEX up for each job, and NCCL needs it only between the hosts of a clique.
        needed = facts.runtime.clique_peers and not why_cliques_are_unused(facts.topology.environ)
        return Unmet("broken", reason) if needed else lacks_hardware(reason)
    vmm.own(handle.value or 0)
    return None


@need("gpu.vmm.host_numa", after=[runs_on("cuda"), virtual_memory])
def host_numa_allocations(gpu: Gpu) -> Unmet | None:
    if not gpu.context.driver.knows("at_host_numa"):
        return lacks_software("virtual memory on a NUMA node takes CUDA 12.2")
    if capability(gpu, "has_host_numa_vmm") == 0:
        return lacks_hardware("the device has no virtual memory on NUMA nodes")
    if not gpu.runtime.simulated and _numa_calls_are_forbidden():
        return Unmet("withheld", "this container forbids the NUMA system calls; give it CAP_SYS_NICE")
    return None


def _numa_calls_are_forbidden() -> bool:
    number = _GET_MEMPOLICY.get(platform.machine())
    if number is None:
        return False
    failed = ctypes.CDLL(None, use_errno=True).syscall(*map(ctypes.c_long, (number, 0, 0, 0, 0, 0)))
    return bool(failed) and ctypes.get_errno() == errno.EPERM
