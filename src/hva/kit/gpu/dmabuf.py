"""GPU memory that is exported to a NIC as a dma-buf."""

import ctypes
import mmap
import os
from typing import Literal, NamedTuple

from hva.drivers.gpu import hsa
from hva.drivers.gpu.hipcuda.driver import OUT
from hva.kit.gpu.buffers import Buffer
from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.needs import capability, hip_or_cuda, unless_advertised
from hva.kit.gpu.virtual import open_descriptor
from hva.kit.needs import Need, lacks_by_design, lacks_hardware, lacks_software, need
from hva.model.spec import Unmet
from hva.model.units import round_up

# On HIP `v1` and `v2_pcie` are HSA's two calls, and `range` is HIP's own, for virtual memory. CUDA has one call,
# and `v2_pcie` gives it the flag that asks for a mapping over PCIe.
Route = Literal["v1", "v2_pcie", "range"]
Memory = Literal["device", "pinned", "managed"]

_HSA_OPS = {"v1": "dmabuf_export.v1", "v2_pcie": "dmabuf_export.v2"}


class Dmabuf(NamedTuple):
    descriptor: int
    # The position of the buffer's first byte in the dma-buf.
    offset: int


def export_dmabuf(gpu: Gpu, buffer: Buffer, route: Route = "v1") -> Dmabuf:
    """Exports a dma-buf, which is closed when the check or scope ends. Faults call every route `dmabuf_export`."""
    if gpu.api == "hip" and route != "range":
        runtime = hsa.load(str(gpu.runtime.backend))
        flags = [hsa.HSA_AMD_DMABUF_MAPPING_TYPE_PCIE] if route == "v2_pcie" else []
        number, offset = runtime.get(_HSA_OPS[route], buffer.address, buffer.size, OUT, OUT, *flags)
        descriptor = open_descriptor(number)
        gpu.defer(lambda: runtime.table.call("dmabuf_close", descriptor))
        return Dmabuf(descriptor, offset)
    driver, result = gpu.context.driver, ctypes.c_int(-1)
    start = buffer.base - buffer.base % mmap.PAGESIZE
    size = round_up(buffer.address + buffer.size - start, mmap.PAGESIZE)
    flag = driver["range_over_pcie"] if route == "v2_pcie" else 0
    gpu.context.call("dmabuf_export", ctypes.pointer(result), start, size, driver["range_dmabuf"], flag)
    descriptor = open_descriptor(result.value)
    gpu.defer(lambda: os.close(descriptor))
    return Dmabuf(descriptor, buffer.address - start)


def why_no_dmabuf(gpu: Gpu, route: Route, memory: Memory = "device") -> Unmet | None:
    """Returns the vendor's documented limit that applies, if any. Fine-grained and virtual memory are `device`."""
    if memory == "managed" or (memory == "pinned" and gpu.api == "hip"):
        return lacks_by_design(f"{'HSA' if gpu.api == 'hip' else 'CUDA'} exports no {memory} memory as a dma-buf")
    if gpu.api == "cuda":
        return _why_not_on_cuda(gpu, route, memory)
    runtime = hsa.load(str(gpu.runtime.backend))
    table, op = gpu.backend.table if route == "range" else runtime.table, _HSA_OPS.get(route, "dmabuf_export")
    if not table.has(op):
        return lacks_software(f"the installed library has no {table.entries[op].symbol}")
    if not runtime.get("hsa_system_flag", hsa.HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED, OUT):
        return lacks_software("the amdgpu kernel driver is too old to export a dma-buf")
    return lacks_hardware("the device has no dma-buf export") if capability(gpu, "has_dmabuf") == 0 else None


def _why_not_on_cuda(gpu: Gpu, route: Route, memory: Memory) -> Unmet | None:
    if route == "v2_pcie":
        if not gpu.context.driver.knows("range_over_pcie"):
            return lacks_software("a dma-buf that is mapped over PCIe needs CUDA 12.8")
        if memory != "device" or not capability(gpu, "shares_host_page_tables"):
            return lacks_by_design("CUDA offers a choice of mapping only for a GPU with a coherent link to its CPU")
    if memory == "pinned":
        return unless_advertised(gpu, "has_host_dmabuf", "dma-buf export of host memory")
    return unless_advertised(gpu, "has_dmabuf", "dma-buf export")


def exports_dmabuf(route: Route = "v1", memory: Memory = "device") -> Need:
    return need(f"gpu.dmabuf.{route}.{memory}", after=[hip_or_cuda], route=route, memory=memory)(why_no_dmabuf)
