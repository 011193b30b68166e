"""Stream-ordered allocation, its pools, and HIP's special kinds of device memory."""

from dataclasses import dataclass, field

from hva.drivers.gpu.sim.calls.devices import attribute
from hva.drivers.gpu.sim.calls.virtual import CU_MEM_ALLOCATION_TYPE_PINNED, CU_MEM_LOCATION_TYPE_DEVICE
from hva.drivers.gpu.sim.devices import Device
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Int, Out64, Size, Unsigned, export
from hva.drivers.gpu.sim.memory import Region
from hva.drivers.gpu.sim.resources import Resource, Work
from hva.drivers.gpu.sim.status import RefusalError, Status, require
from hva.drivers.gpu.tables.memory import CUmemPoolProps

CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = hipMemPoolAttrReleaseThreshold = 4
CU_MEMPOOL_ATTR_USED_MEM_CURRENT = hipMemPoolAttrUsedMemCurrent = 7
hipDeviceMallocDefault = 0
hipDeviceMallocFinegrained = 1
hipMallocSignalMemory = 2
hipDeviceMallocUncached = 3

attribute(1, hip=("MemoryPoolsSupported", 88), cuda=("MEMORY_POOLS_SUPPORTED", 115))
attribute(1, hip=("FineGrainSupport", 10016))


@dataclass(eq=False, kw_only=True)
class Pool(Resource):
    """A memory pool. It keeps no freed memory, which any release threshold allows."""

    context: None = None
    device: Device
    threshold: int = 0
    regions: list[Region] = field(default_factory=list)


class _Defaults(dict[Device, Pool]):
    pass


def _default(driver: Driver, device: Device) -> Pool:
    pools = driver.state(_Defaults)
    if device not in pools:
        pools[device] = driver.add(Pool(device=device, owned_by_caller=False))
    return pools[device]


def _pool(driver: Driver, handle: int) -> Pool:
    return driver.get(Pool, handle, Status.INVALID_VALUE)


@export(hip="hipDeviceGetDefaultMemPool", cuda="cuDeviceGetDefaultMemPool")
def default_pool(driver: Driver, out: Out64, ordinal: Int) -> None:
    out.set(_default(driver, driver.device(ordinal)).handle)


@export(hip="hipMemPoolCreate", cuda="cuMemPoolCreate")
def create(driver: Driver, out: Out64, address: Address) -> None:
    require(address, "the properties are NULL")
    properties = CUmemPoolProps.from_address(address)
    require(properties.allocType == CU_MEM_ALLOCATION_TYPE_PINNED, "a pool's memory is pinned")
    require(properties.location.type == CU_MEM_LOCATION_TYPE_DEVICE, "a pool is on a device")
    out.set(driver.add(Pool(device=driver.device(properties.location.id))).handle)


@export(hip="hipMemPoolDestroy", cuda="cuMemPoolDestroy")
def destroy(driver: Driver, handle: Address) -> None:
    pool = _pool(driver, handle)
    require(pool.owned_by_caller, "a device's default pool can't be destroyed")
    driver.remove(pool)


@export(hip="hipMallocFromPoolAsync", cuda="cuMemAllocFromPoolAsync")
def alloc_from(driver: Driver, out: Out64, size: Size, handle: Address, stream: Address) -> None:
    pool = _pool(driver, handle)
    require(not driver.stream(stream).capture, "a graph's own memory is not simulated", Status.NOT_SUPPORTED)
    require(pool.device == driver.context().device, "another device's pool is not simulated", Status.NOT_SUPPORTED)
    require(size, "the size is 0")
    pool.regions.append(driver.allocate("device", size, freed_by="free_async"))
    out.set(pool.regions[-1].address)


@export(hip="hipMallocAsync", cuda="cuMemAllocAsync")
def alloc(driver: Driver, out: Out64, size: Size, stream: Address) -> None:
    alloc_from(driver, out, size, _default(driver, driver.stream(stream).context.device).handle, stream)


@export(hip="hipFreeAsync", cuda="cuMemFreeAsync")
def free(driver: Driver, address: Address, handle: Address) -> None:
    """Hides the memory from later calls, and frees it in stream order, even if other streams still need it."""
    stream, region = driver.stream(handle), driver.memory.at(address)
    if not region or (region.address, region.freed_by) != (address, "free_async"):
        raise RefusalError(Status.INVALID_VALUE, f"{address:#x} is not the start of live memory from a pool")
    del driver.resources[region.handle]
    driver.memory.remove(region)
    driver.scheduler.enqueue(stream, Work(run=region.release))


@export(hip="hipMemPoolSetAttribute", cuda="cuMemPoolSetAttribute")
def set_attribute(driver: Driver, handle: Address, number: Int, value: Out64) -> None:
    require(number == CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, f"attribute {number} can't be set")
    _pool(driver, handle).threshold = value.ctype.from_address(value.address).value


@export(hip="hipMemPoolGetAttribute", cuda="cuMemPoolGetAttribute")
def get_attribute(driver: Driver, handle: Address, number: Int, out: Out64) -> None:
    pool = _pool(driver, handle)
    answers = {
        CU_MEMPOOL_ATTR_RELEASE_THRESHOLD: pool.threshold,
        CU_MEMPOOL_ATTR_USED_MEM_CURRENT: sum(region.size for region in pool.regions if region.pages),
    }
    require(number in answers, f"attribute {number} is unknown")
    out.set(answers[number])


@export(hip="hipMemPoolTrimTo", cuda="cuMemPoolTrimTo")
def trim(driver: Driver, handle: Address, keep: Size) -> None:
    _pool(driver, handle)


@export(hip="hipExtMallocWithFlags")
def alloc_flagged(driver: Driver, out: Out64, size: Size, flags: Unsigned) -> None:
    require(hipDeviceMallocDefault <= flags <= hipDeviceMallocUncached, f"{flags:#x} is no kind of memory")
    require(flags != hipMallocSignalMemory or size == 8, "a signal has 8 bytes")
    out.set(driver.allocate("device", size, flags=flags).address if size else 0)
