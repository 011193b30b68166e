"""Advice about managed memory, and copies in batches."""

import ctypes
import weakref

from hva.drivers.gpu.sim import variants
from hva.drivers.gpu.sim.calls.copies import copy
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Int, Out32, Out64, Size, export
from hva.drivers.gpu.sim.memory import Region
from hva.drivers.gpu.sim.status import Status, require
from hva.drivers.gpu.tables.copies import CUmemcpyAttributes
from hva.drivers.gpu.tables.virtual import Location

CU_MEM_ADVISE_SET_READ_MOSTLY = hipMemAdviseSetReadMostly = 1
CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY = hipMemRangeAttributeReadMostly = 1
CU_MEMCPY_SRC_ACCESS_ORDER_STREAM = 1


class _ReadMostly(weakref.WeakSet[Region]):
    """The allocations that have had the advice."""


def _managed(driver: Driver, address: int, size: int) -> Region:
    regions = driver.memory.span(address, size)
    require(size and regions and regions[0].kind == "managed", "the range is no managed memory")
    return regions[0]


@export(hip="hipMemAdvise", cuda="cuMemAdvise")
def advise(driver: Driver, address: Address, size: Size, advice: Int, ordinal: Int) -> None:
    require(advice == CU_MEM_ADVISE_SET_READ_MOSTLY, f"advice {advice} is not simulated", Status.NOT_SUPPORTED)
    require(not variants.has("gvisor"), "the sandbox passes no advice on")
    driver.state(_ReadMostly).add(_managed(driver, address, size))


@export(cuda="cuMemAdvise_v2")
def advise_13(driver: Driver, address: Address, size: Size, advice: Int, location: Location) -> None:
    advise(driver, address, size, advice, location.id)


@export(hip="hipMemRangeGetAttribute", cuda="cuMemRangeGetAttribute")
def range_attribute(driver: Driver, out: Out32, out_size: Size, number: Int, address: Address, size: Size) -> None:
    require((number, out_size) == (CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY, 4), f"no attribute {number} of {out_size} B")
    out.set(_managed(driver, address, size) in driver.state(_ReadMostly))


@export(hip="hipMemPtrGetInfo")
def pointer_size(driver: Driver, address: Address, out: Out64) -> None:
    region = driver.memory.at(address)
    require(region, f"{address:#x} is in no live allocation")
    out.set(region.size if region else 0)


@export(cuda="cuMemcpyBatchAsync_v2")
def copy_batch(
    driver: Driver,
    targets: Address,
    sources: Address,
    sizes: Address,
    count: Size,
    attributes: Address,
    firsts: Address,
    attribute_count: Size,
    stream: Address,
) -> None:
    """Queues the copies last first, since a batch has no order. CUDA demands attributes, and HIP supports none."""
    require(targets and sources and sizes and count, "the batch is empty")
    if driver.api == "hip":
        require(not attribute_count, "attributes are not supported")
    else:
        require(driver.stream(stream).handle, "a batch can't use the null stream")
        require(attributes and firsts and 0 < attribute_count <= count, "each copy needs attributes")
        require(ctypes.c_size_t.from_address(firsts).value == 0, "the first copy has no attributes")
        orders = {each.srcAccessOrder for each in (CUmemcpyAttributes * attribute_count).from_address(attributes)}
        require(orders == {CU_MEMCPY_SRC_ACCESS_ORDER_STREAM}, "only stream order is simulated")
    columns = [(ctypes.c_uint64 * count).from_address(array)[::-1] for array in (targets, sources, sizes)]
    for target, source, size in zip(*columns, strict=True):
        copy(driver, target, source, size, ("any", "any"), stream)


@export(hip="hipMemcpyBatchAsync", cuda="cuMemcpyBatchAsync")
def copy_batch_with_index(
    driver: Driver,
    targets: Address,
    sources: Address,
    sizes: Address,
    count: Size,
    attributes: Address,
    firsts: Address,
    attribute_count: Size,
    refused: Out64,
    stream: Address,
) -> None:
    refused.set(-1)
    copy_batch(driver, targets, sources, sizes, count, attributes, firsts, attribute_count, stream)
