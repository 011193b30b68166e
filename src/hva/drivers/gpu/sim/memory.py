"""The simulator's memory. It lives in memfds, so that another process or a NIC can map the same pages."""

import bisect
import ctypes
import mmap
import os
import weakref
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Literal

from hva.drivers.gpu.sim.devices import Device
from hva.drivers.gpu.sim.resources import Context, Resource
from hva.drivers.gpu.sim.status import RefusalError, Status, require
from hva.drivers.linux import memory_file
from hva.drivers.native import native

Kind = Literal["device", "pinned", "registered", "managed"]

PAGE = mmap.PAGESIZE
_ARENA = 64 << 30
_JUNK = 0x6A756E6B << 32
_MAP_FIXED = 0x10
_start = attrgetter("address")

_mmap = ctypes.CDLL(None, use_errno=True).mmap
_mmap.restype = ctypes.c_int64
_mmap.argtypes = [ctypes.c_uint64, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_int64]


def round_up(size: int, multiple: int = PAGE) -> int:
    return -(-size // multiple) * multiple


def _map(address: int, size: int, protection: int, flags: int, descriptor: int = -1, offset: int = 0) -> int:
    start: int = _mmap(address, size, protection, flags | (_MAP_FIXED if address else 0), descriptor, offset)
    require(start != -1, f"mmap: {os.strerror(ctypes.get_errno())}", Status.OUT_OF_MEMORY)
    return start


def unmap(address: int, size: int) -> int:
    """Leaves the addresses reserved, and a touch of them fatal. With address 0 it finds new ones."""
    return _map(address, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)


def fill_with_junk(address: int, size: int) -> None:
    native().hva_pattern_fill(address, size, _JUNK, address)


class Pages:
    """Physical memory. It lasts while anything refers to it."""

    def __init__(self, descriptor: int) -> None:
        """Takes over the descriptor of a memfd."""
        self.descriptor = descriptor
        self.size = os.fstat(descriptor).st_size
        weakref.finalize(self, os.close, descriptor)

    def map(self, address: int, size: int, offset: int = 0) -> None:
        _map(address, size, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_SHARED, self.descriptor, offset)

    @property
    def name(self) -> tuple[int, int, int]:
        """Returns what `reopen` takes."""
        return os.getpid(), self.descriptor, os.fstat(self.descriptor).st_ino

    def admit(self, device: Device | None) -> None:
        """Refuses a device that can't be granted access."""

    def reach(self, device: Device) -> bool:
        """Readies the pages for a copy or a kernel of this device, or refuses. True if the way there damages data."""
        return False


def reopen(process: int, descriptor: int, inode: int | None = None) -> int:
    """Opens a memfd of any simulated driver on this machine, through /proc."""
    link = Path(f"/proc/{process}/fd/{descriptor}")
    try:
        if link.readlink().name.startswith("memfd:hva-sim") and inode in (None, link.stat().st_ino):
            return os.open(link, os.O_RDWR)
    except OSError:
        pass
    raise RefusalError(Status.INVALID_VALUE, "the handle names no live memory")


@dataclass(eq=False, kw_only=True)
class Region(Resource):
    """A range of addresses that the driver knows."""

    kind: Kind
    address: int
    size: int
    # None for memory that the caller owns.
    pages: Pages | None
    flags: int = 0
    # The call that frees it.
    freed_by: str = "free"
    # A synchronous copy waits for its data, even where it usually doesn't.
    synchronous: bool = False

    @property
    def device(self) -> Device | None:
        """Returns the device that holds the memory; None for memory that the host can touch."""
        return self.context.device if self.context and self.kind == "device" else None

    def reachable_from(self, context: Context) -> bool:
        """Tells whether kernels of that context may touch it."""
        return self.device in (None, context.device, *context.peers)

    def release(self) -> None:
        if self.pages:
            unmap(self.address, round_up(self.size))
            self.pages = None

    def __str__(self) -> str:
        return f"{self.size} B of {self.kind} memory at {self.address:#x}"


@contextmanager
def reaching(device: Device, regions: Iterable[Region | None], target: int) -> Iterator[None]:
    """Surrounds a device's work on these regions. If the way to one damages data, a bit at `target` flips."""
    damages = [region.pages.reach(device) for region in regions if region and region.pages]
    yield
    if any(damages):
        ctypes.c_ubyte.from_address(target).value ^= 0x10


class AddressSpace:
    """The simulator's addresses. None is given out twice, so a stale pointer is never taken for a live one."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._arenas: list[range] = []
        self._unused = range(0)
        self._regions: list[Region] = []
        self._charges: weakref.WeakKeyDictionary[Pages, Device] = weakref.WeakKeyDictionary()

    def available(self, device: Device) -> int:
        return self._capacity - sum(pages.size for pages, owner in self._charges.items() if owner == device)

    def new_pages(self, size: int, device: Device | None) -> Pages:
        """Returns zeroed pages, which count against the device's memory, if one is given."""
        size = round_up(size)
        room = self.available(device) if device else self._capacity
        require(size <= room, f"{size} B wanted, {room} B free", Status.OUT_OF_MEMORY)
        try:
            descriptor = memory_file("hva-sim")
            os.ftruncate(descriptor, size)
        except OSError as error:
            raise RefusalError(Status.OUT_OF_MEMORY, f"memfd: {error.strerror}") from None
        pages = Pages(descriptor)
        if device:
            self._charges[pages] = device
        return pages

    def reserve(self, size: int, alignment: int = PAGE) -> int:
        """Returns unmapped addresses, between pages that stay unmapped."""
        needed = round_up(size) + alignment + PAGE
        if len(self._unused) < needed:
            length = max(needed, _ARENA)
            start = unmap(0, length)
            self._unused = range(start, start + length)
            self._arenas.append(self._unused)
        address = round_up(self._unused.start + PAGE, alignment)
        self._unused = self._unused[needed:]
        return address

    def add(self, region: Region) -> None:
        bisect.insort(self._regions, region, key=_start)

    def remove(self, region: Region) -> None:
        self._regions.remove(region)

    def at(self, address: int) -> Region | None:
        return self.overlapping(address, 1)

    def overlapping(self, address: int, size: int) -> Region | None:
        """Returns the last region that has any of these bytes."""
        index = bisect.bisect_left(self._regions, address + size, key=_start)
        region = self._regions[index - 1] if index else None
        return region if region and address < region.address + region.size else None

    def span(self, address: int, size: int) -> tuple[Region, ...]:
        """Returns the regions that hold these bytes; none for the host's pageable memory. Refuses any other range.

        A range may run on into the next region only where both map virtual memory side by side.
        """
        require(address, "the pointer is NULL")
        region = self.at(address)
        if region is None:
            ours = any(address in arena for arena in self._arenas)
            require(not ours, f"{address:#x} is freed, or outside its allocation")
            return ()
        end = region.address + region.size
        if address + size <= end:
            return (region,)
        require(region.kind != "registered" and self.at(end), f"{size} B at {address:#x} run past {region}")
        return (region, *self.span(end, address + size - end))
