"""Copies, memsets and peer access. Every device can reach every other.

Whether a call waits follows CUDA's "API synchronization behavior", which HIP mirrors.
"""

import ctypes
from typing import Literal

from hva.drivers.gpu.sim.calls.contexts import CU_CTX_SYNC_MEMOPS, live_context
from hva.drivers.gpu.sim.devices import Device
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Int, Out32, Size, Unsigned, export
from hva.drivers.gpu.sim.memory import Region, reaching
from hva.drivers.gpu.sim.rates import Rates
from hva.drivers.gpu.sim.resources import Work
from hva.drivers.gpu.sim.starts import record
from hva.drivers.gpu.sim.status import Status, require, require_flags
from hva.drivers.gpu.tables.copies import CUDA_MEMCPY2D

# The side that the caller says a pointer is on.
Side = Literal["host", "device", "any"]

# The target's side and the source's, by hipMemcpyKind.
_KINDS: dict[int, tuple[Side, Side]] = {
    0: ("host", "host"),
    1: ("device", "host"),
    2: ("host", "device"),
    3: ("device", "device"),
    4: ("any", "any"),
    1024: ("device", "device"),
}

hipMemcpyDeviceToDevice = 3
hipDevP2PAttrNativeAtomicSupported = 2
CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED = 3
_XGMI = 4

CU_MEMORYTYPE_DEVICE = 2
# What cuMemAllocPitch rounds to. CUDA may refuse any other pitch within a device.
_PITCH = 512


def locate(driver: Driver, address: int, size: int, side: Side) -> tuple[Region, ...]:
    regions = driver.memory.span(address, size)
    require(regions or side != "device", f"{address:#x} is no memory that a device can reach")
    require(side != "host" or not _on_device(regions), f"{address:#x} is no host memory")
    return regions


def _owner(regions: tuple[Region, ...]) -> Device | None:
    return regions[0].device if regions else None


def _on_device(regions: tuple[Region, ...]) -> bool:
    return _owner(regions) is not None


def copy(driver: Driver, target: int, source: int, size: int, sides: tuple[Side, Side], handle: int | None) -> None:
    """Queues a copy. With no stream's handle, this is the synchronous call."""
    stream = driver.stream(handle or 0)
    if not size:
        return
    targets, sources = locate(driver, target, size, sides[0]), locate(driver, source, size, sides[1])
    require(abs(target - source) >= size, "the ranges overlap")
    staged = None
    if _on_device(targets) and not sources:
        # Pageable memory is staged before the call returns, and arrives later.
        if handle is None:
            driver.wait(stream.context, driver.scheduler.tail(stream))
        staged = ctypes.string_at(source, size)
    seconds = driver.state(Rates).copy_seconds(size, _owner(sources), _owner(targets))

    def run() -> None:
        with reaching(stream.context.device, targets + sources, target):
            ctypes.memmove(target, staged or source, size)

    work = Work(run=run, seconds=seconds, uses=targets + sources)
    operation = driver.scheduler.enqueue(stream, work)
    usually = not staged and not stream.capture and _waits(targets, sources, synchronous=handle is None)
    if usually or (handle is None and _is_told_to_wait(driver, targets + sources)):
        driver.wait(stream.context, [operation])


def _is_told_to_wait(driver: Driver, regions: tuple[Region, ...]) -> bool:
    """Tells whether SYNC_MEMOPS is set on the context, or on all of the memory, as HIP wants it."""
    return bool(driver.context().flags & CU_CTX_SYNC_MEMOPS) or all(region.synchronous for region in regions)


def _waits(targets: tuple[Region, ...], sources: tuple[Region, ...], *, synchronous: bool) -> bool:
    if synchronous:
        return not (_on_device(targets) and _on_device(sources))
    return not (targets and sources)


def fill(driver: Driver, target: int, element: bytes, count: int, handle: int | None) -> None:
    """Queues a memset. Even the synchronous call waits only for memory that the host can see."""
    stream = driver.stream(handle or 0)
    if not count:
        return
    size = count * len(element)
    targets = locate(driver, target, size, "device")
    require(target % len(element) == 0, f"{target:#x} is misaligned")

    def run() -> object:
        if len(element) == 1:
            return ctypes.memset(target, element[0], size)
        return ctypes.memmove(target, element * count, size)

    seconds = driver.state(Rates).fill_seconds(size, stream.context.device, _owner(targets))
    operation = driver.scheduler.enqueue(stream, Work(run=run, seconds=seconds, uses=targets))
    if handle is None and not _on_device(targets):
        driver.wait(stream.context, [operation])


def _sides(kind: int) -> tuple[Side, Side]:
    require(kind in _KINDS, f"{kind} is no direction", Status.INVALID_MEMCPY_DIRECTION)
    return _KINDS[kind]


@export(hip="hipMemcpy")
def hip_copy(driver: Driver, target: Address, source: Address, size: Size, kind: Int) -> None:
    copy(driver, target, source, size, _sides(kind), None)


@export(hip="hipMemcpyAsync")
def hip_copy_async(driver: Driver, target: Address, source: Address, size: Size, kind: Int, stream: Address) -> None:
    copy(driver, target, source, size, _sides(kind), stream)


def _export_cuda_copies(synchronous: str, asynchronous: str, sides: tuple[Side, Side]) -> None:
    @export(cuda=synchronous)
    def cuda_copy(driver: Driver, target: Address, source: Address, size: Size) -> None:
        copy(driver, target, source, size, sides, None)

    @export(cuda=asynchronous)
    def cuda_copy_async(driver: Driver, target: Address, source: Address, size: Size, stream: Address) -> None:
        copy(driver, target, source, size, sides, stream)


_export_cuda_copies("cuMemcpyHtoD_v2", "cuMemcpyHtoDAsync_v2", ("device", "host"))
_export_cuda_copies("cuMemcpyDtoH_v2", "cuMemcpyDtoHAsync_v2", ("host", "device"))
_export_cuda_copies("cuMemcpyDtoD_v2", "cuMemcpyDtoDAsync_v2", ("device", "device"))
_export_cuda_copies("cuMemcpy", "cuMemcpyAsync", ("any", "any"))


@export(hip="hipMemcpy2DAsync")
def copy_rows(
    driver: Driver,
    target: Address,
    target_pitch: Size,
    source: Address,
    source_pitch: Size,
    width: Size,
    rows: Size,
    kind: Int,
    stream: Address,
) -> None:
    require(width <= min(target_pitch, source_pitch), "a row is longer than its pitch")
    sides = _sides(kind)
    for address, pitch, side in zip((target, source), (target_pitch, source_pitch), sides, strict=True):
        if rows and width:
            locate(driver, address, (rows - 1) * pitch + width, side)
    for row in range(rows):
        copy(driver, target + row * target_pitch, source + row * source_pitch, width, sides, stream)


@export(cuda="cuMemcpy2DAsync_v2")
def cuda_copy_rows(driver: Driver, address: Address, stream: Address) -> None:
    require(address, "the copy is NULL")
    given = CUDA_MEMCPY2D.from_address(address)
    plain = not (given.srcXInBytes or given.srcY or given.dstXInBytes or given.dstY)
    within = given.srcMemoryType == given.dstMemoryType == CU_MEMORYTYPE_DEVICE
    require(plain and within, "only whole rows of device memory are simulated", Status.NOT_SUPPORTED)
    require(not (given.srcPitch % _PITCH or given.dstPitch % _PITCH), f"a pitch is no multiple of {_PITCH}")
    ends = given.dstDevice or 0, given.dstPitch, given.srcDevice or 0, given.srcPitch
    copy_rows(driver, *ends, given.WidthInBytes, given.Height, hipMemcpyDeviceToDevice, stream)


@export(hip="hipMemset", cuda="cuMemsetD8_v2")
def memset(driver: Driver, target: Address, value: Int, size: Size) -> None:
    fill(driver, target, bytes([value & 0xFF]), size, None)


@export(hip="hipMemsetAsync", cuda="cuMemsetD8Async")
def memset_async(driver: Driver, target: Address, value: Int, size: Size, stream: Address) -> None:
    fill(driver, target, bytes([value & 0xFF]), size, stream)


@export(hip="hipMemsetD32", cuda="cuMemsetD32_v2")
def memset_words(driver: Driver, target: Address, value: Unsigned, count: Size) -> None:
    fill(driver, target, value.to_bytes(4, "little"), count, None)


@export(hip="hipMemsetD32Async", cuda="cuMemsetD32Async")
def memset_words_async(driver: Driver, target: Address, value: Unsigned, count: Size, stream: Address) -> None:
    fill(driver, target, value.to_bytes(4, "little"), count, stream)


@export(hip="hipDeviceCanAccessPeer", cuda="cuDeviceCanAccessPeer")
def can_access(driver: Driver, out: Out32, ordinal: Int, peer: Int) -> None:
    out.set(driver.device(ordinal) != driver.device(peer))


def _peer(driver: Driver, name: int) -> Device:
    """Returns the peer's device. HIP names a peer by its ordinal, and CUDA by its context."""
    return driver.device(name) if driver.api == "hip" else live_context(driver, name).device


def _enable(driver: Driver, name: int, flags: int) -> None:
    context, peer = driver.context(), _peer(driver, name)
    require_flags(flags, 0)
    require(peer != context.device, "a device is not its own peer", Status.INVALID_DEVICE)
    require(peer not in context.peers, "access is already enabled", Status.PEER_ACCESS_ALREADY_ENABLED)
    context.peers.add(peer)
    record("peer", context.device.index, peer.index)


def _disable(driver: Driver, name: int) -> None:
    context, peer = driver.context(), _peer(driver, name)
    require(peer in context.peers, "access is not enabled", Status.PEER_ACCESS_NOT_ENABLED)
    context.peers.remove(peer)


def _copy(driver: Driver, target: int, to: int, source: int, of: int, size: int, stream: int | None) -> None:
    for address, device in ((target, _peer(driver, to)), (source, _peer(driver, of))):
        if size:
            region = locate(driver, address, size, "device")[0]
            require(region.device in (device, None), f"{region} is on another device")
    copy(driver, target, source, size, ("device", "device"), stream)


@export(hip="hipDeviceEnablePeerAccess")
def hip_enable(driver: Driver, peer: Int, flags: Unsigned) -> None:
    _enable(driver, peer, flags)


@export(cuda="cuCtxEnablePeerAccess")
def cuda_enable(driver: Driver, peer: Address, flags: Unsigned) -> None:
    _enable(driver, peer, flags)


@export(hip="hipDeviceDisablePeerAccess")
def hip_disable(driver: Driver, peer: Int) -> None:
    _disable(driver, peer)


@export(cuda="cuCtxDisablePeerAccess")
def cuda_disable(driver: Driver, peer: Address) -> None:
    _disable(driver, peer)


@export(hip="hipMemcpyPeer")
def hip_copy_peer(driver: Driver, target: Address, to: Int, source: Address, of: Int, size: Size) -> None:
    _copy(driver, target, to, source, of, size, None)


@export(cuda="cuMemcpyPeer")
def cuda_copy(driver: Driver, target: Address, to: Address, source: Address, of: Address, size: Size) -> None:
    _copy(driver, target, to, source, of, size, None)


@export(hip="hipMemcpyPeerAsync")
def hip_copy_peer_async(
    driver: Driver, target: Address, to: Int, source: Address, of: Int, size: Size, stream: Address
) -> None:
    _copy(driver, target, to, source, of, size, stream)


@export(cuda="cuMemcpyPeerAsync")
def cuda_copy_async(
    driver: Driver, target: Address, to: Address, source: Address, of: Address, size: Size, stream: Address
) -> None:
    _copy(driver, target, to, source, of, size, stream)


@export(hip="hipDeviceGetP2PAttribute", cuda="cuDeviceGetP2PAttribute")
def link_attribute(driver: Driver, out: Out32, number: Int, ordinal: Int, peer: Int) -> None:
    require(driver.device(ordinal) != driver.device(peer), "a device is not its own peer", Status.INVALID_DEVICE)
    atomics = (
        hipDevP2PAttrNativeAtomicSupported if driver.api == "hip" else CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED
    )
    require(number == atomics, f"attribute {number} is not simulated")
    out.set(1)


@export(hip="hipExtGetLinkTypeAndHopCount")
def link_type(driver: Driver, ordinal: Int, peer: Int, kind: Out32, hops: Out32) -> None:
    require(driver.device(ordinal) != driver.device(peer), "a device has no link to itself")
    kind.set(_XGMI)
    hops.set(1)
