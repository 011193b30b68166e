"""The HSA runtime below the simulated HIP. Its functions return their own status codes.

There is one CPU agent with a fine-grained and a coarse-grained pool, and an agent for each GPU.
"""

import ctypes
import os
from collections.abc import Iterable

from hva.drivers.gpu import hsa as hsa
from hva.drivers.gpu.hsa import Handle, HsaStatus, Visitor, hsa_amd_pointer_info_t
from hva.drivers.gpu.sim import variants
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Int, Out32, Out64, Size, Unsigned, export
from hva.drivers.gpu.sim.memory import Region

_CPU, _FIRST_GPU = 0x45A0_0000_0000, 0x45A0_0000_0100
# The CPU's pools and their flags.
_POOLS = {
    _CPU + 1: hsa.HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED,
    _CPU + 2: hsa.HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED,
}


def refuse(status: HsaStatus, why: str) -> int:
    os.write(2, f"simulator: HSA: {why}\n".encode())
    return status


@export(hip="hsa_init")
def init(driver: Driver) -> Int:
    return HsaStatus.SUCCESS


def _agents(driver: Driver) -> list[int]:
    return [_CPU, *(_FIRST_GPU + device.index for device in driver.devices)]


def _visit(handles: Iterable[int], visitor: int, data: int) -> int:
    """Stops at the first status that isn't success, and returns it."""
    return next(filter(None, (Visitor(visitor)(Handle(handle), data) for handle in handles)), HsaStatus.SUCCESS)


@export(hip="hsa_iterate_agents")
def agents(driver: Driver, visitor: Address, data: Address) -> Int:
    return _visit(_agents(driver), visitor, data)


@export(hip="hsa_agent_get_info")
def agent_info(driver: Driver, agent: Handle, number: Int, out: Out32) -> Int:
    if agent.handle not in _agents(driver):
        return refuse(HsaStatus.ERROR_INVALID_AGENT, f"{agent.handle:#x} is no agent")
    if number != hsa.HSA_AGENT_INFO_DEVICE:
        return refuse(HsaStatus.ERROR_INVALID_ARGUMENT, f"attribute {number} is not simulated")
    out.set(hsa.HSA_DEVICE_TYPE_CPU if agent.handle == _CPU else hsa.HSA_DEVICE_TYPE_GPU)
    return HsaStatus.SUCCESS


@export(hip="hsa_amd_agent_iterate_memory_pools")
def pools(driver: Driver, agent: Handle, visitor: Address, data: Address) -> Int:
    if agent.handle != _CPU:
        return refuse(HsaStatus.ERROR_INVALID_AGENT, "only the CPU's pools are simulated")
    return _visit(_POOLS, visitor, data)


@export(hip="hsa_amd_memory_pool_get_info")
def pool_info(driver: Driver, pool: Handle, number: Int, out: Out32) -> Int:
    answers = {
        hsa.HSA_AMD_MEMORY_POOL_INFO_SEGMENT: hsa.HSA_AMD_SEGMENT_GLOBAL,
        hsa.HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS: _POOLS.get(pool.handle, 0),
    }
    if pool.handle not in _POOLS or number not in answers:
        return refuse(HsaStatus.ERROR_INVALID_ARGUMENT, f"{pool.handle:#x} is no pool with an attribute {number}")
    out.set(answers[number])
    return HsaStatus.SUCCESS


@export(hip="hsa_amd_memory_lock_to_pool")
def lock(
    driver: Driver, address: Address, size: Size, array: Address, count: Int, pool: Handle, flags: Unsigned, out: Out64
) -> Int:
    if not address or not size or flags or pool.handle not in _POOLS or bool(array) != bool(count):
        return refuse(HsaStatus.ERROR_INVALID_ARGUMENT, "no memory, unknown flags, no pool of a CPU, or half a list")
    if not set((ctypes.c_uint64 * count).from_address(array)) <= set(_agents(driver)):
        return refuse(HsaStatus.ERROR_INVALID_AGENT, "one of the agents is none")
    driver.add(Region(context=None, kind="registered", address=address, size=size, pages=None, freed_by="unlock"))
    out.set(address)
    return HsaStatus.SUCCESS


@export(hip="hsa_amd_memory_unlock")
def unlock(driver: Driver, address: Address) -> Int:
    region = driver.memory.at(address)
    if not region or (region.address, region.freed_by) != (address, "unlock"):
        return refuse(HsaStatus.ERROR_INVALID_ARGUMENT, f"{address:#x} is not the start of locked memory")
    driver.remove(region)
    return HsaStatus.SUCCESS


@export(hip="hsa_amd_pointer_info")
def pointer_info(
    driver: Driver, address: Address, out: Out64, allocate: Address, count: Address, array: Address
) -> Int:
    """Describes a pointer. One that HSA doesn't know is no error."""
    info = hsa_amd_pointer_info_t.from_address(out.address)
    if not address or info.size < ctypes.sizeof(info) or allocate or count or array:
        return refuse(HsaStatus.ERROR_INVALID_ARGUMENT, "no pointer, too small a record, or a list of agents wanted")
    info.type = hsa.HSA_EXT_POINTER_TYPE_UNKNOWN
    if region := driver.memory.at(address):
        info.type = hsa.HSA_EXT_POINTER_TYPE_LOCKED if region.kind == "registered" else hsa.HSA_EXT_POINTER_TYPE_HSA
        info.agentBaseAddress, info.sizeInBytes = region.address, region.size
        info.agentOwner.handle = _FIRST_GPU + region.device.index if region.device else _CPU
    return HsaStatus.SUCCESS


@export(hip="hsa_system_get_info")
def system_info(driver: Driver, number: Int, out: Address) -> Int:
    if number != hsa.HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED or not out:
        return refuse(HsaStatus.ERROR_INVALID_ARGUMENT, f"no result pointer, or attribute {number} is not simulated")
    ctypes.c_bool.from_address(out).value = not variants.has("no-dmabuf-export")
    return HsaStatus.SUCCESS
