"""Memory and the work that moves it. OpenCL's buffers have no addresses, so we make some up."""

from collections.abc import Callable
from ctypes import byref, c_ubyte
from itertools import count
from typing import NamedTuple

from hva.drivers.call_hooks import spared
from hva.drivers.gpu.backend import Copy, Memset
from hva.drivers.gpu.opencl import api
from hva.drivers.gpu.opencl.api import create, on_error
from hva.drivers.gpu.opencl.streams import Stream
from hva.drivers.table import Table

# Each buffer gets a slot of addresses, above any that a host has.
_FIRST, _SLOT, _SLOTS = 1 << 62, 1 << 40, 1 << 22


class Place(NamedTuple):
    buffer: int
    offset: int


class Memory:
    """The allocator. Device memory is a buffer; pinned and managed are fine-grained SVM if the device `shares`.

    Without that there is no managed memory, and pinned memory is a host buffer that stays mapped for copies to use.
    """

    def __init__(self, table: Table, context: int, shares: bool, streams: Callable[[], list[Stream]]) -> None:
        """Starts with no allocation. `streams` returns all the streams, the null stream first."""
        self.shares = shares
        self._table, self._context, self._streams = table, context, streams
        self._buffers: dict[int, int] = {}
        self._mapped: dict[int, int] = {}
        self._slots = count()

    def place(self, address: int) -> Place | None:
        """Returns the buffer and offset of a made-up address; None for a real one. A freed buffer is NULL."""
        offset = address % _SLOT
        return Place(self._buffers.get(address - offset, 0), offset) if address >= _FIRST else None

    def alloc(self, size: int) -> int:
        buffer = create(self._table, "alloc", self._context, api.CL_MEM_READ_WRITE, size, None)
        addresses = (_FIRST + slot % _SLOTS * _SLOT for slot in self._slots)
        address = next(each for each in addresses if each not in self._buffers)
        self._buffers[address] = buffer
        return address

    def free(self, address: int) -> None:
        if address >= _FIRST:
            self._table.call("free", self._buffers.pop(address, 0))
        else:
            self._free_shared("free.svm", address)

    def alloc_shared(self, op: str, size: int) -> int:
        flags = api.CL_MEM_READ_WRITE | api.CL_MEM_SVM_FINE_GRAIN_BUFFER
        return int(self._table.call(op, self._context, flags, size, 0))

    def alloc_pinned(self, size: int) -> int:
        if self.shares:
            return self.alloc_shared("alloc_pinned.svm", size)
        flags, access = api.CL_MEM_READ_WRITE | api.CL_MEM_ALLOC_HOST_PTR, api.CL_MAP_READ | api.CL_MAP_WRITE
        buffer = create(self._table, "alloc_pinned", self._context, flags, size, None)
        address = create(self._table, "map", self._streams()[0].queue, buffer, True, access, 0, size, 0, None, None)
        self._mapped[address] = buffer
        return address

    def free_pinned(self, address: int) -> None:
        if self.shares:
            self._free_shared("free_pinned.svm", address)
        else:
            buffer = self._mapped.pop(address, 0)
            self._drain()
            self._streams()[0].enqueue("unmap", buffer, address)
            self._table.call("free_pinned", buffer)

    def _free_shared(self, op: str, address: int) -> None:
        # clEnqueueSVMFree would need no wait, but corrupts the heap in PoCL 3.0.
        with on_error(lambda: self._table.call(op, self._context, address)):
            self._drain()
        self._table.call(op, self._context, address)

    def _drain(self) -> None:
        """Waits for the device, as HIP and CUDA do when they free host memory: queued work may still point to it."""
        with spared():
            for stream in self._streams():
                self._table.call("stream_wait", stream.queue)

    def copy(self, copy: Copy, stream: Stream, blocking: bool) -> None:
        op = "memcpy" if blocking else "memcpy_async"
        target, source = self.place(copy.target), self.place(copy.source)
        if target and source:
            stream.enqueue(f"{op}.d2d", source.buffer, target.buffer, source.offset, target.offset, copy.size)
        elif target:
            stream.enqueue(f"{op}.h2d", target.buffer, blocking, target.offset, copy.size, copy.source)
        elif source:
            stream.enqueue(f"{op}.d2h", source.buffer, blocking, source.offset, copy.size, copy.target)
        else:
            stream.enqueue(f"{op}.svm", blocking, copy.target, copy.source, copy.size)

    def fill(self, memset: Memset, stream: Stream, op: str) -> None:
        byte = byref(c_ubyte(memset.byte))
        if target := self.place(memset.target):
            stream.enqueue(op, target.buffer, byte, 1, target.offset, memset.size)
        else:
            stream.enqueue(f"{op}.svm", memset.target, byte, 1, memset.size)
