"""Device, pinned, registered and managed memory, and what the driver knows of a pointer."""

import ctypes

from hva.drivers.gpu.sim import variants
from hva.drivers.gpu.sim.calls.devices import attribute
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Int, Optional64, Out32, Out64, Size, Unsigned, export
from hva.drivers.gpu.sim.memory import Kind, Region
from hva.drivers.gpu.sim.status import RefusalError, Status, crash, require, require_flags
from hva.drivers.gpu.tables.memory import hipPointerAttribute_t

CU_MEM_ATTACH_GLOBAL = hipMemAttachGlobal = 1
CU_MEM_ATTACH_HOST = hipMemAttachHost = 2
hipHostMallocCoherent = 0x40000000
hipHostMallocNonCoherent = 0x80000000
# Portable, mapped and write-combined; HIP adds uncached, NUMA and the two above.
_PINNED_FLAGS = {"cuda": 0x7, "hip": 0xF0000007}
# Portable, mapped, I/O memory and read-only; HIP adds uncached.
_REGISTER_FLAGS = {"cuda": 0xF, "hip": 0x8000000F}

hipMemoryTypeUnregistered = 0
CU_MEMORYTYPE_HOST = hipMemoryTypeHost = 1
CU_MEMORYTYPE_DEVICE = hipMemoryTypeDevice = 2
hipMemoryTypeManaged = 3
hipInvalidDeviceId = -2

CU_POINTER_ATTRIBUTE_CONTEXT = 1
CU_POINTER_ATTRIBUTE_MEMORY_TYPE = 2
CU_POINTER_ATTRIBUTE_DEVICE_POINTER = 3
CU_POINTER_ATTRIBUTE_HOST_POINTER = 4
CU_POINTER_ATTRIBUTE_SYNC_MEMOPS = 6
CU_POINTER_ATTRIBUTE_BUFFER_ID = 7
CU_POINTER_ATTRIBUTE_IS_MANAGED = 8
CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL = 9
CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE = 10
CU_POINTER_ATTRIBUTE_RANGE_START_ADDR = 11
CU_POINTER_ATTRIBUTE_RANGE_SIZE = 12


attribute(1, hip=("CanMapHostMemory", 3), cuda=("CAN_MAP_HOST_MEMORY", 19))
attribute(1, hip=("HostRegisterSupported", 90), cuda=("HOST_REGISTER_SUPPORTED", 99))
attribute(1, hip=("UnifiedAddressing", 85), cuda=("UNIFIED_ADDRESSING", 41))
attribute(1, hip=("ManagedMemory", 24), cuda=("MANAGED_MEMORY", 83))
attribute(1, hip=("ConcurrentManagedAccess", 9), cuda=("CONCURRENT_MANAGED_ACCESS", 89))
attribute(0, hip=("PageableMemoryAccess", 65), cuda=("PAGEABLE_MEMORY_ACCESS", 88))


def allocation_at(driver: Driver, address: int, freed_by: str, status: Status = Status.INVALID_VALUE) -> Region:
    """Returns the region that starts at the address, if that kind of call may free it."""
    region = driver.memory.at(address)
    if not region or region.address != address or region.freed_by != freed_by:
        raise RefusalError(status, f"{address:#x} is not the start of live memory that this call frees")
    return region


def _allocate(driver: Driver, kind: Kind, size: int, flags: int = 0, freed_by: str = "free") -> int:
    """Allocates memory. For 0 bytes HIP gives NULL, and CUDA refuses."""
    driver.context()
    require(size or driver.api == "hip", "the size is 0")
    return driver.allocate(kind, size, flags=flags, freed_by=freed_by).address if size else 0


def _free(driver: Driver, address: int, freed_by: str) -> None:
    """Frees memory. HIP waits for the whole device; CUDA promises no wait, so only the work that uses it runs."""
    context = driver.context()
    if address:
        region = allocation_at(driver, address, freed_by)
        if driver.api == "hip":
            driver.scheduler.finish(driver.scheduler.queued_in(region.context or context))
        driver.remove(region)
        context.check()


@export(hip="hipMalloc", cuda="cuMemAlloc_v2")
def alloc(driver: Driver, out: Out64, size: Size) -> None:
    out.set(_allocate(driver, "device", size))


@export(hip="hipMallocManaged", cuda="cuMemAllocManaged")
def alloc_managed(driver: Driver, out: Out64, size: Size, flags: Unsigned) -> None:
    require(size, "the size is 0")
    require(flags in (CU_MEM_ATTACH_GLOBAL, CU_MEM_ATTACH_HOST), f"{flags:#x} is no way to attach memory")
    out.set(_allocate(driver, "managed", size, flags))


@export(hip="hipFree", cuda="cuMemFree_v2")
def free(driver: Driver, address: Address) -> None:
    _free(driver, address, "free")


@export(hip="hipHostMalloc", cuda="cuMemHostAlloc")
def alloc_pinned(driver: Driver, out: Out64, size: Size, flags: Unsigned) -> None:
    require_flags(flags, _PINNED_FLAGS[driver.api])
    require(not (flags & hipHostMallocCoherent and flags & hipHostMallocNonCoherent), "both coherent and not")
    out.set(_allocate(driver, "pinned", size, flags, "free_pinned"))


@export(hip="hipHostFree", cuda="cuMemFreeHost")
def free_pinned(driver: Driver, address: Address) -> None:
    _free(driver, address, "free_pinned")


@export(hip="hipHostRegister", cuda="cuMemHostRegister_v2")
def register(driver: Driver, address: Address, size: Size, flags: Unsigned) -> None:
    context = driver.context()
    require_flags(flags, _REGISTER_FLAGS[driver.api])
    require(size, "the size is 0")
    if known := driver.memory.overlapping(address, size):
        status = Status.HOST_MEMORY_ALREADY_REGISTERED if known.kind == "registered" else Status.INVALID_VALUE
        raise RefusalError(status, f"the range overlaps {known}")
    driver.memory.span(address, size)
    driver.add(
        Region(
            context=context,
            kind="registered",
            address=address,
            size=size,
            pages=None,
            flags=flags,
            freed_by="unregister",
        )
    )


@export(hip="hipHostUnregister", cuda="cuMemHostUnregister")
def unregister(driver: Driver, address: Address) -> None:
    driver.context()
    driver.remove(allocation_at(driver, address, "unregister", Status.HOST_MEMORY_NOT_REGISTERED))


@export(hip="hipHostGetDevicePointer", cuda="cuMemHostGetDevicePointer_v2")
def device_address(driver: Driver, out: Out64, address: Address, flags: Unsigned) -> None:
    driver.context()
    require_flags(flags, 0)
    region = driver.memory.at(address)
    require(region and region.kind in ("pinned", "registered"), f"{address:#x} is not page-locked")
    out.set(address)


@export(hip="hipMemGetInfo", cuda="cuMemGetInfo_v2")
def memory_info(driver: Driver, available: Optional64, total: Optional64) -> None:
    available.set(driver.memory.available(driver.context().device))
    total.set(driver.model.memory)


def _known(driver: Driver, address: int, status: Status) -> Region:
    region = driver.memory.at(address)
    if region is None:
        raise RefusalError(status, f"{address:#x} is in no live allocation")
    return region


def _ordinal(driver: Driver, region: Region) -> int:
    device = region.device or (region.context and region.context.device)
    return driver.devices.index(device) if device else 0


def _memory_type(region: Region) -> int:
    return CU_MEMORYTYPE_HOST if region.kind in ("pinned", "registered") else CU_MEMORYTYPE_DEVICE


@export(hip="hipMemGetAddressRange", cuda="cuMemGetAddressRange_v2")
def address_range(driver: Driver, start: Optional64, size: Optional64, address: Address) -> None:
    driver.context()
    region = _known(driver, address, Status.NOT_FOUND)
    if not (start.address and size.address) and variants.has("range-query-crash"):
        crash()
    start.set(region.address)
    size.set(region.size)


@export(hip="hipPointerGetAttributes")
def hip_attributes(driver: Driver, out: Out64, address: Address) -> None:
    """Describes a pointer. Since ROCm 6, one that HIP doesn't know is no error."""
    require(address, "the pointer is NULL")
    record = hipPointerAttribute_t(type=hipMemoryTypeUnregistered, device=hipInvalidDeviceId)
    if region := driver.memory.at(address):
        record = hipPointerAttribute_t(
            type=hipMemoryTypeManaged if region.kind == "managed" else _memory_type(region),
            device=_ordinal(driver, region),
            devicePointer=address,
            hostPointer=None if region.device else address,
            isManaged=region.kind == "managed",
            allocationFlags=region.flags,
        )
    ctypes.memmove(out.address, bytes(record), ctypes.sizeof(record))


@export(hip="hipPointerGetAttribute", cuda="cuPointerGetAttribute")
def one_attribute(driver: Driver, out: Address, number: Int, address: Address) -> None:
    """Reads one attribute of a pointer. HIP numbers them as CUDA does."""
    region = _known(driver, address, Status.INVALID_VALUE)
    answers = {
        CU_POINTER_ATTRIBUTE_CONTEXT: (Out64, region.context.handle if region.context else 0),
        CU_POINTER_ATTRIBUTE_MEMORY_TYPE: (Out32, _memory_type(region)),
        CU_POINTER_ATTRIBUTE_DEVICE_POINTER: (Out64, address),
        CU_POINTER_ATTRIBUTE_SYNC_MEMOPS: (Out32, region.synchronous),
        CU_POINTER_ATTRIBUTE_BUFFER_ID: (Out64, region.handle),
        CU_POINTER_ATTRIBUTE_IS_MANAGED: (Out32, region.kind == "managed"),
        CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: (Out32, _ordinal(driver, region)),
        CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE: (Out32, region.kind == "device" and region.freed_by == "free"),
        CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: (Out64, region.address),
        CU_POINTER_ATTRIBUTE_RANGE_SIZE: (Out64, region.size),
    }
    if not region.device:
        answers[CU_POINTER_ATTRIBUTE_HOST_POINTER] = (Out64, address)
    require(number in answers, f"{region} has no attribute {number}")
    result, value = answers[number]
    result(out).set(value)


@export(hip="hipDrvPointerGetAttributes", cuda="cuPointerGetAttributes")
def several_attributes(driver: Driver, count: Unsigned, numbers: Address, outs: Address, address: Address) -> None:
    """Reads attributes of a pointer. One that the driver doesn't know is no error, and gets defaults."""
    require(count and numbers and outs, "no attribute is asked for")
    defaults = {CU_POINTER_ATTRIBUTE_MEMORY_TYPE: 0, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: hipInvalidDeviceId}
    asked = (ctypes.c_int * count).from_address(numbers), (ctypes.c_uint64 * count).from_address(outs)
    for number, out in zip(*asked, strict=True):
        if driver.memory.at(address):
            one_attribute(driver, out, number, address)
        else:
            require(number in defaults, f"the default of attribute {number} is not simulated", Status.NOT_SUPPORTED)
            Out32(out).set(defaults[number])


@export(hip="hipPointerSetAttribute", cuda="cuPointerSetAttribute")
def set_attribute(driver: Driver, value: Address, number: Int, address: Address) -> None:
    require(value and number == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, f"attribute {number} can't be set")
    region = _known(driver, address, Status.INVALID_VALUE)
    require(driver.api == "hip" or region.freed_by != "unmap", "virtual memory takes none", Status.NOT_SUPPORTED)
    region.synchronous = bool(ctypes.c_uint.from_address(value).value)
