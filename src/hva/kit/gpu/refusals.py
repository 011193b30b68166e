"""Calls that a healthy machine may advertise and then refuse, because none of its jobs would depend on them."""

import ctypes
import os
from collections.abc import Callable

from hva.drivers.call_hooks import falls_back
from hva.drivers.errors import DriverError
from hva.drivers.gpu.sim import variants
from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.virtual import Vmm
from hva.kit.gpu.virtual_needs import host_numa_allocations
from hva.kit.needs import need
from hva.machine.files import Root
from hva.model.spec import Unmet
from hva.placement.job_settings import nccl_number

# Every release of gVisor gives this as its kernel's build.
_GVISOR_BUILD = "#1 SMP Sun Jan 10 15:06:54 PST 2016"
# Slingshot's cards take dma-bufs too, and are no RDMA devices.
_SLINGSHOT_CARDS = "/sys/class/cxi"
_HOST_NUMA_BY_DEFAULT_SINCE = (12, 6)


def attempt(gpu: Gpu, call: Callable[[], object], *, excuse: str | None) -> bool:
    """Returns whether the call worked. With an excuse, its refusal is a note; without one, it fails the check."""
    if excuse is None:
        call()
        return True
    try:
        with falls_back(excuse):
            call()
    except DriverError as error:
        gpu.trial.note(f"{excuse} ({error.call} gave {error.name})")
        return False
    return True


def excuse_for_dmabuf(gpu: Gpu) -> str | None:
    """NVIDIA's attribute describes the host's kernel module. A sandbox that has no NIC may refuse the export."""
    has_a_nic = any(not nic.withheld_by for nic in gpu.trial.facts.topology.nics) or Root().names(_SLINGSHOT_CARDS)
    return "no dma-buf: the export is refused, and no NIC would use it" if gpu.api == "cuda" and not has_a_nic else None


def excuse_for_advice(gpu: Gpu) -> str | None:
    """gVisor passes read-mostly advice on to NVIDIA's driver only from 2026."""
    in_gvisor = variants.has("gvisor") if gpu.runtime.simulated else os.uname().version == _GVISOR_BUILD
    return "no advice: gVisor refuses it" if gpu.api == "cuda" and in_gvisor else None


def numa_nodes_of_gpus(gpu: Gpu) -> list[int]:
    ordinals = range(len(gpu.runtime.devices))
    return sorted({max(0, gpu.context.driver.attribute("host_numa_id", ordinal)) for ordinal in ordinals})


@need("gpu.vmm.host_numa.used", after=[host_numa_allocations])
def nccl_uses_host_numa(gpu: Gpu) -> Unmet | None:
    """Each rank tries one allocation on its GPU's node, and takes /dev/shm after any error. If all do, they meet."""
    environ = gpu.trial.facts.topology.environ
    for name in ("NCCL_CUMEM_ENABLE", "NCCL_CUMEM_HOST_ENABLE"):
        if nccl_number(environ, name, -1) == 0:
            return Unmet("withheld", f"with {name}=0, NCCL uses /dev/shm and no virtual memory on NUMA nodes")
    by_default = nccl_number(environ, "NCCL_CUMEM_HOST_ENABLE", -1) == -1
    if by_default and gpu.context.driver.version < _HOST_NUMA_BY_DEFAULT_SINCE:
        return Unmet("withheld", "before CUDA 12.6, NCCL uses /dev/shm and no virtual memory on NUMA nodes")
    errors = [_refusal_on(gpu, node) for node in numa_nodes_of_gpus(gpu)]
    if all(errors):
        return Unmet("withheld", f"no GPU's NUMA node gives virtual memory ({errors[0]}), so NCCL uses /dev/shm")
    return None


def _refusal_on(gpu: Gpu, node: int) -> str | None:
    vmm, handle = Vmm(gpu, sharing="descriptor", node=node), ctypes.c_void_p()
    wanted = ctypes.pointer(handle), vmm.granularity(), ctypes.byref(vmm.properties()), 0
    if code := gpu.context.attempt("vmm_create", *wanted):
        return gpu.context.driver.error_name(code)
    vmm.own(handle.value or 0)
    return None
