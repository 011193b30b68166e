"""CUDA's multicast objects. An object's own memory is the list of its copies that kernels/multicast.c reads."""

import os
from array import array
from dataclasses import dataclass, field

from hva.drivers.gpu.sim import variants
from hva.drivers.gpu.sim.calls.devices import attribute
from hva.drivers.gpu.sim.calls.virtual import (
    GRANULARITY,
    Allocation,
    Properties,
    allocation_of,
    mapping_at,
    require_granules,
    require_handle_types,
    since,
)
from hva.drivers.gpu.sim.devices import Device
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Int, Out64, Size, export
from hva.drivers.gpu.sim.memory import unmap
from hva.drivers.gpu.sim.status import Status, require, require_flags
from hva.drivers.gpu.tables.virtual import CUmulticastObjectProp

attribute(since((0, 0), (12, 1), whole_gpu=True), cuda=("MULTICAST_SUPPORTED", 132))


@dataclass(eq=False, kw_only=True)
class Multicast(Allocation):
    wanted: int
    team: list[Device] = field(default_factory=list)
    # The address at which kernels find each device's bound memory, and its size.
    copies: dict[Device, tuple[int, int]] = field(default_factory=dict)

    def require_mappable(self, size: int) -> None:
        super().require_mappable(size)
        require(len(self.team) == self.wanted, "this would block until all devices are added", Status.ILLEGAL_STATE)

    def publish(self) -> None:
        os.pwrite(self.pages.descriptor, array("Q", [*(address for address, _ in self.copies.values()), 0]), 0)


def _properties(driver: Driver, address: int) -> CUmulticastObjectProp:
    require(address, "the properties are NULL")
    require(not variants.has("partitioned"), "a partition has no multicast", Status.NOT_SUPPORTED)
    properties = CUmulticastObjectProp.from_address(address)
    require_flags(properties.flags, 0)
    require_handle_types(driver, properties.handleTypes)
    return properties


def _object(driver: Driver, handle: int) -> Multicast:
    return driver.get(Multicast, handle, Status.INVALID_VALUE)


@export(cuda="cuMulticastGetGranularity")
def granularity(driver: Driver, out: Out64, properties: Address, recommended: Int) -> None:
    _properties(driver, properties)
    require_flags(recommended, 1)
    out.set(512 << 20 if recommended else GRANULARITY["cuda"])


@export(cuda="cuMulticastCreate")
def create(driver: Driver, out: Out64, address: Address) -> None:
    wanted = _properties(driver, address)
    require(wanted.numDevices > 1 and wanted.size, "an object has some size, and two devices or more")
    require_granules(driver, wanted.size)
    team = Multicast(
        pages=driver.memory.new_pages(wanted.size, None),
        device=driver.context().device,
        properties=Properties(requestedHandleTypes=wanted.handleTypes),
        wanted=wanted.numDevices,
    )
    out.set(driver.add(team).handle)


@export(cuda="cuMulticastAddDevice")
def add_device(driver: Driver, handle: Address, ordinal: Int) -> None:
    multicast, device = _object(driver, handle), driver.device(ordinal)
    require(device not in multicast.team and len(multicast.team) < multicast.wanted, "the team has no place for it")
    multicast.team.append(device)


def _bind(driver: Driver, handle: int, offset: int, memory: Allocation, start: int, size: int, flags: int) -> None:
    multicast = _object(driver, handle)
    require_flags(flags, 0)
    require_granules(driver, start, size)
    require(not offset, "an offset in the object is not simulated", Status.NOT_SUPPORTED)
    multicast.require_mappable(size)
    memory.require_mappable(start + size)
    require(memory.device in multicast.team, "the memory is on no device of the team")
    require(memory.device not in multicast.copies, "the device has bound memory there already")
    require(memory.handle_types or not multicast.handle_types, "a shareable object takes shareable memory")
    require(not variants.has("fabric-manager-restarted"), "the fabric manager doesn't know these GPUs")
    assert memory.device
    address = driver.memory.reserve(size)
    memory.pages.map(address, size, start)
    multicast.copies[memory.device] = address, size
    multicast.publish()


@export(cuda="cuMulticastBindMem")
def bind_memory(
    driver: Driver, handle: Address, offset: Size, memory: Address, start: Size, size: Size, flags: Size
) -> None:
    _bind(driver, handle, offset, allocation_of(driver, memory), start, size, flags)


@export(cuda="cuMulticastBindAddr")
def bind_address(driver: Driver, handle: Address, offset: Size, address: Address, size: Size, flags: Size) -> None:
    mapping = mapping_at(driver, address)
    _bind(driver, handle, offset, mapping.allocation, address - mapping.address, size, flags)


@export(cuda="cuMulticastUnbind")
def unbind(driver: Driver, handle: Address, ordinal: Int, offset: Size, size: Size) -> None:
    multicast, device = _object(driver, handle), driver.device(ordinal)
    require(
        not offset and multicast.copies.get(device, (0, 0))[1] == size > 0, "the range is not the one that was bound"
    )
    unmap(*multicast.copies.pop(device))
    multicast.publish()
