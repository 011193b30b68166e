"""Memory and events that leave the process: descriptors, fabric handles, IPC handles and dma-bufs.

A dma-buf's descriptor is the allocation's memfd, so it can be mapped.
Fabric and IPC handles name the exporter's memfd by process and number, and the importer opens it through /proc.
"""

import ctypes
import os
import struct
from dataclasses import dataclass, field

from hva.drivers.gpu.hsa import HsaStatus
from hva.drivers.gpu.sim import rack, variants
from hva.drivers.gpu.sim.calls.contexts import is_first_to_claim
from hva.drivers.gpu.sim.calls.devices import attribute
from hva.drivers.gpu.sim.calls.hsa import refuse
from hva.drivers.gpu.sim.calls.memory import allocation_at
from hva.drivers.gpu.sim.calls.multicast import Multicast, new_object
from hva.drivers.gpu.sim.calls.streams import CU_EVENT_DISABLE_TIMING, CU_EVENT_INTERPROCESS, Event
from hva.drivers.gpu.sim.calls.virtual import (
    CU_MEM_ALLOCATION_TYPE_PINNED,
    CU_MEM_HANDLE_TYPE_FABRIC,
    CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
    CU_MEM_LOCATION_TYPE_DEVICE,
    Allocation,
    MappedRegion,
    Properties,
    allocation_of,
    require_handle_types,
    since,
)
from hva.drivers.gpu.sim.devices import Device, release_of
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Int, Out32, Out64, Size, Unsigned, export
from hva.drivers.gpu.sim.memory import PAGE, Pages, reopen, round_up
from hva.drivers.gpu.sim.shared_events import SharedRecords
from hva.drivers.gpu.sim.status import RefusalError, Status, require, require_flags
from hva.drivers.gpu.tables.memory import CUipcMemHandle
from hva.drivers.gpu.tables.streams import CUipcEventHandle

CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS = hipIpcMemLazyEnablePeerAccess = 1

# The exporter's process, its descriptor, the file's inode, the size and the device's index, in 64 bytes.
_HANDLE = struct.Struct("5Q24x")
# The first four of those, then how many devices a multicast object has, and the exporter's place in the rack.
_FABRIC_HANDLE = struct.Struct("5Q24s")

CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD = hipMemRangeHandleTypeDmaBufFd = 1
CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE = hipMemRangeFlagDmaBufMappingTypePcie = 1

CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST = 1
CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX = 0
CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER = 100
CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES = 200


@dataclass
class _Bugs:
    """The state that the simulated bugs of ROCm keep."""

    leaked: list[Pages] = field(default_factory=list)
    # Another process has opened handles on this one's device too.
    crowded: bool = False


def _pack_handle(pages: Pages, size: int, device: Device | None) -> bytes:
    return _HANDLE.pack(*pages.name, size, device.index if device else 0)


def _fabric_handle(allocation: Allocation) -> bytes:
    place = rack.place_of(allocation.device).pack()
    if isinstance(allocation, Multicast):
        return _FABRIC_HANDLE.pack(*allocation.team.roster.name, allocation.pages.size, allocation.team.wanted, place)
    return _FABRIC_HANDLE.pack(*allocation.pages.name, allocation.pages.size, 0, place)


def _import_fabric_handle(driver: Driver, packed: bytes, properties: Properties) -> Allocation:
    *name, size, wanted, place = _FABRIC_HANDLE.unpack(packed)
    device, home = driver.context().device, rack.Place.unpack(place)
    here = rack.place_of(device)
    require(home.host, "the handle is empty")
    rack.require_one_domain(here, home)
    if wanted:
        return new_object(driver, size, wanted, properties.requestedHandleTypes, roster=Pages(reopen(*name)))
    pages = Pages(reopen(*name)) if home.host == here.host else rack.RemotePages(reopen(*name), home)
    return Allocation(pages=pages, device=device, properties=properties)


@export(hip="hipMemExportToShareableHandle", cuda="cuMemExportToShareableHandle")
def export_allocation(driver: Driver, out: Out32, handle: Address, kind: Int, flags: Size) -> None:
    allocation = allocation_of(driver, handle)
    require_flags(flags, 0)
    require(kind in (CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, CU_MEM_HANDLE_TYPE_FABRIC), f"{kind} is no handle type")
    require(kind & allocation.handle_types, "the allocation was not made for this type of handle")
    if kind == CU_MEM_HANDLE_TYPE_FABRIC:
        ctypes.memmove(out.address, _fabric_handle(allocation), _FABRIC_HANDLE.size)
        return
    if variants.has("vmm-import-leak"):  # Only this process counts the memory that the importer will keep.
        driver.state(_Bugs).leaked.append(allocation.pages)
    try:
        out.set(os.dup(allocation.pages.descriptor))
    except OSError as error:
        raise RefusalError(Status.OPERATING_SYSTEM, str(error), hip=Status.INVALID_VALUE) from error


def _descriptor_in(driver: Driver, argument: int) -> int:
    """Returns the descriptor that the argument gives. Before 7.1, HIP took the descriptor's address."""
    if driver.api == "cuda" or release_of("hip") >= (7, 1) or variants.has("descriptor-by-value"):
        return ctypes.c_int(argument).value
    if argument < 16 * PAGE:
        raise MemoryError(f"the real runtime would crash on reading address {argument}")
    return ctypes.c_int.from_address(argument).value


@export(hip="hipMemImportFromShareableHandle", cuda="cuMemImportFromShareableHandle")
def import_allocation(driver: Driver, out: Out64, shared: Address, kind: Int) -> None:
    require_handle_types(driver, kind)
    require(shared and kind, "there is no handle")
    device = driver.context().device
    place = CU_MEM_LOCATION_TYPE_DEVICE, driver.devices.index(device)
    properties = Properties(CU_MEM_ALLOCATION_TYPE_PINNED, kind, place)
    if kind == CU_MEM_HANDLE_TYPE_FABRIC:
        packed = ctypes.string_at(shared, _FABRIC_HANDLE.size)
        out.set(driver.add(_import_fabric_handle(driver, packed, properties)).handle)
        return
    pages = Pages(reopen(os.getpid(), _descriptor_in(driver, shared)))
    foreign = not _is_ours(driver, pages)
    out.set(driver.add(Allocation(pages=pages, device=device, properties=properties, foreign=foreign)).handle)


def _is_ours(driver: Driver, pages: Pages) -> bool:
    ours = (each.pages for each in driver.resources.values() if isinstance(each, Allocation) and not each.foreign)
    return any(os.path.sameopenfile(each.descriptor, pages.descriptor) for each in ours)


@dataclass(eq=False, kw_only=True)
class IpcMapping(MappedRegion):
    packed_handle: bytes
    references: int = 1


@export(hip="hipIpcGetMemHandle", cuda="cuIpcGetMemHandle")
def get_handle(driver: Driver, out: Out64, address: Address) -> None:
    driver.context()
    region = allocation_at(driver, address, "free")
    legacy = driver.api == "hip" and os.environ.get("HSA_ENABLE_IPC_MODE_LEGACY") == "1"
    require(not (legacy and variants.has("no-legacy-ipc")), "the kernel driver has no legacy IPC")
    require(not driver.state(_Bugs).crowded, "the export has lost a race with another process's import")
    if not region.device or not region.pages:
        raise RefusalError(Status.INVALID_VALUE, f"{region} can't be shared")
    ctypes.memmove(out.address, _pack_handle(region.pages, region.size, region.device), _HANDLE.size)


@export(hip="hipIpcOpenMemHandle", cuda="cuIpcOpenMemHandle_v2")
def open_handle(driver: Driver, out: Out64, handle: CUipcMemHandle, flags: Unsigned) -> None:
    context, packed_handle = driver.context(), bytes(handle)
    process, descriptor, inode, size, index = _HANDLE.unpack(packed_handle)
    require(flags == CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, "the one flag is required")
    require(process != os.getpid(), "the handle is this process's own", Status.INVALID_CONTEXT)
    if variants.has("ipc-export-bug") and not is_first_to_claim(driver, f"importer-{context.device.index}"):
        driver.state(_Bugs).crowded = True
    for each in driver.resources.values():
        if isinstance(each, IpcMapping) and (each.context, each.packed_handle) == (context, packed_handle):
            each.references += 1
            out.set(each.address)
            return
    pages = Pages(reopen(process, descriptor, inode))
    address = driver.memory.reserve(size)
    pages.map(address, pages.size)
    opened = IpcMapping(
        context=context,
        kind="device",
        address=address,
        size=size,
        pages=pages,
        freed_by="close",
        home=Device(driver.api, index),
        access={context.device: 3},
        packed_handle=packed_handle,
    )
    out.set(driver.add(opened).address)


@export(hip="hipIpcCloseMemHandle", cuda="cuIpcCloseMemHandle")
def close_handle(driver: Driver, address: Address) -> None:
    driver.context()
    opened = allocation_at(driver, address, "close")
    assert isinstance(opened, IpcMapping)
    opened.references -= 1
    if not opened.references:
        driver.remove(opened)


attribute(1, cuda=("IPC_EVENT_SUPPORTED", 125))


@export(hip="hipIpcGetEventHandle", cuda="cuIpcGetEventHandle")
def get_event_handle(driver: Driver, out: Out64, handle: Address) -> None:
    event = driver.get(Event, handle)
    require(event.shared and not event.shared.imported, "the event was not made to be shared", Status.INVALID_HANDLE)
    ctypes.memmove(out.address, _pack_handle(event.records().pages, 0, None), _HANDLE.size)


@export(hip="hipIpcOpenEventHandle", cuda="cuIpcOpenEventHandle")
def open_event_handle(driver: Driver, out: Out64, handle: CUipcEventHandle) -> None:
    process, descriptor, inode, size, _ = _HANDLE.unpack(bytes(handle))
    require(process != os.getpid(), "the handle is this process's own", Status.INVALID_CONTEXT)
    require(not size, "the handle is an allocation's", Status.INVALID_HANDLE)
    shared = SharedRecords(Pages(reopen(process, descriptor, inode)), imported=True)
    flags = CU_EVENT_DISABLE_TIMING | CU_EVENT_INTERPROCESS
    out.set(driver.add(Event(context=driver.context(), flags=flags, shared=shared)).handle)


attribute(CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST, cuda=("GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS", 117))


@export(cuda="cuFlushGPUDirectRDMAWrites")
def flush_remote_writes(driver: Driver, target: Int, scope: Int) -> None:
    """Runs no queued work. A NIC writes straight into the memfd, so none of its writes is ever pending."""
    driver.context()
    require(target == CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX, f"{target} is no target")
    scopes = CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER, CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_ALL_DEVICES
    require(scope in scopes, f"{scope} is no scope")


attribute(since((7, 12)), hip=("DmaBufSupported", 93), cuda=("DMA_BUF_SUPPORTED", 124))
attribute(1, cuda=("GPU_DIRECT_RDMA_SUPPORTED", 116))
attribute(since((0, 0), (13, 0)), cuda=("HOST_ALLOC_DMA_BUF_SUPPORTED", 146))
# The simulated GPU has a coherent link to its CPU, the only kind that has a choice of mapping.
attribute(1, cuda=("PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES", 100))


@export(hip="hipMemGetHandleForAddressRange", cuda="cuMemGetHandleForAddressRange")
def export_range(driver: Driver, out: Out32, address: Address, size: Size, kind: Int, flags: Size) -> None:
    driver.context()
    require(not variants.has("gvisor"), "the sandbox passes no export on")
    require(kind == CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, f"{kind} is no type of handle")
    require_flags(flags, CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE)
    require(size and not address % PAGE and not size % PAGE, "the range is not in whole pages")
    region = driver.memory.at(address)
    if not region or not region.pages or address + size > region.address + round_up(region.size):
        raise RefusalError(Status.INVALID_VALUE, f"{size} B at {address:#x} are not in one allocation")
    from_host = region.kind == "pinned" and driver.api == "cuda" and release_of("cuda") >= (13, 0)
    require(region.device or from_host, f"{region} can't be exported")
    require(address == region.address, "a memfd can't start inside its allocation", Status.NOT_SUPPORTED)
    out.set(os.dup(region.pages.descriptor))


@export(hip="hsa_amd_portable_export_dmabuf")
def export_v1(driver: Driver, address: Address, size: Size, descriptor: Address, offset: Address) -> Int:
    """Exports memory from a GPU's pool, and no other. Managed and virtual memory come from no pool."""
    if not (address and size and descriptor and offset):
        return refuse(HsaStatus.ERROR_INVALID_ARGUMENT, "an argument is NULL")
    if variants.has("no-dmabuf-export"):
        return refuse(HsaStatus.ERROR, "the kernel driver has no such request")
    region = driver.memory.at(address)
    if not region or not region.pages or region.kind == "managed" or region.freed_by == "unmap":
        return refuse(HsaStatus.ERROR_INVALID_ALLOCATION, f"{address:#x} is in no allocation from a pool")
    if address + size > region.address + round_up(region.size):
        return refuse(HsaStatus.ERROR_INVALID_ALLOCATION, f"{size} B at {address:#x} run past {region}")
    if not region.device:
        return refuse(HsaStatus.ERROR_INVALID_AGENT, f"{region} is not a GPU's")
    Out32(descriptor).set(os.dup(region.pages.descriptor))
    Out64(offset).set(address - region.address)
    return HsaStatus.SUCCESS


@export(hip="hsa_amd_portable_export_dmabuf_v2")
def export_v2(driver: Driver, address: Address, size: Size, descriptor: Address, offset: Address, flags: Size) -> Int:
    if flags > 1:
        return refuse(HsaStatus.ERROR_INVALID_ARGUMENT, f"{flags:#x} is no type of mapping")
    return export_v1(driver, address, size, descriptor, offset)


@export(hip="hsa_amd_portable_close_dmabuf")
def close(driver: Driver, descriptor: Int) -> Int:
    try:
        os.close(descriptor)
    except OSError as error:
        return refuse(HsaStatus.ERROR_RESOURCE_FREE, f"descriptor {descriptor}: {error.strerror}")
    return HsaStatus.SUCCESS
