"""Kernels that are linked as in a compiled program, and the ways to launch other than the plain one.

Each way to launch is a `Launch.via`, and takes a kernel by its symbol.
"""

import ctypes
import mmap
import struct
from collections.abc import Mapping, Sequence
from typing import Any

from hva.drivers.gpu.backend import Launch
from hva.drivers.gpu.hipcuda.context import Context, argument_pointers
from hva.drivers.gpu.hipcuda.driver import OUT
from hva.drivers.gpu.tables.launches import CUlaunchConfig, dim3, hipLaunchConfig_t

_WRAPPER_MAGIC, _WRAPPER_VERSION = 0x48495046, 1
_BUNDLE_MAGIC = b"__CLANG_OFFLOAD_BUNDLE__"
_ENTRY = struct.Struct("<QQQ")


def bundle(code_objects: Mapping[str, bytes]) -> bytes:
    """Returns Clang's offload bundle, with a code object for each architecture and the empty entry for the host."""
    entries = {b"host-x86_64-unknown-linux-": b""}
    entries |= {f"hipv4-amdgcn-amd-amdhsa--{arch}".encode(): code for arch, code in code_objects.items()}
    head, body = _BUNDLE_MAGIC + struct.pack("<Q", len(entries)), b""
    for name, code in entries.items():
        head += _ENTRY.pack(mmap.PAGESIZE + len(body), len(code), len(name)) + name
        body += code + bytes(-len(code) % mmap.PAGESIZE)
    return head.ljust(mmap.PAGESIZE, b"\0") + body


class FatBinary:
    """A unit that is registered with HIP. A symbol may be any host address, so that of the name's text serves."""

    def __init__(self, context: Context, code_objects: Mapping[str, bytes]) -> None:
        content = bundle(code_objects)
        self._context = context
        # HIP reads all of these late, and keeps pointers into them.
        self._bundle = mmap.mmap(-1, len(content), flags=mmap.MAP_PRIVATE)
        self._bundle.write(content)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._bundle))
        self._wrapper = ctypes.create_string_buffer(struct.pack("<IIQQ", _WRAPPER_MAGIC, _WRAPPER_VERSION, start, 0))
        self._names: dict[str, ctypes.Array[ctypes.c_char]] = {}
        self.handle = context.call("register_binary", self._wrapper)

    def kernel(self, name: str) -> int:
        return self._symbol("register_kernel", name, 0xFFFFFFFF, *[None] * 5)

    def variable(self, name: str, size: int) -> int:
        return self._symbol("register_variable", name, 0, size, 0, 0)

    def _symbol(self, op: str, name: str, *rest: int | None) -> int:
        if name not in self._names:
            text = self._names[name] = ctypes.create_string_buffer(name.encode())
            self._context.call(op, self.handle, text, text, text, *rest)
        return ctypes.addressof(self._names[name])


class KernelLibrary:
    """A unit that is loaded as a CUDA library."""

    def __init__(self, context: Context, ptx: bytes) -> None:
        self._context = context
        self.handle = context.get("library_load", OUT, ptx, None, None, 0, None, None, 0)

    def kernel(self, name: str) -> int:
        return int(self._context.get("library_kernel", OUT, self.handle, name.encode()))


def shape(context: Context, launch: Launch) -> list[Any]:
    """Returns the grid and the block, as the vendor takes them."""
    grid, block = (launch.blocks, 1, 1), (launch.threads, 1, 1)
    return [dim3(*grid), dim3(*block)] if context.api == "hip" else [*grid, *block]


def function_of(context: Context, symbol: int) -> int:
    return int(context.get("symbol_function", OUT, symbol))


def by_symbol(context: Context, launch: Launch, stream: int) -> None:
    if context.api == "hip":
        context.call(
            "launch.symbol", launch.function, *shape(context, launch), argument_pointers(launch), launch.shared, stream
        )
    else:
        context.call(
            "launch", launch.function, *shape(context, launch), launch.shared, stream, argument_pointers(launch), None
        )


def between_events(context: Context, start: int, stop: int, launch: Launch, stream: int) -> None:
    """Launches with a start and a stop event. Only HIP has this call."""
    arguments = *shape(context, launch), argument_pointers(launch), launch.shared, stream
    context.call("launch.events", launch.function, *arguments, start, stop, 0)


def cooperative(context: Context, launch: Launch, stream: int) -> None:
    if context.api == "hip":
        function, rest = launch.function, (argument_pointers(launch), launch.shared, stream)
        context.call("launch.cooperative", function, *shape(context, launch), *rest)
    else:
        function = function_of(context, launch.function)
        context.call(
            "launch.cooperative", function, *shape(context, launch), launch.shared, stream, argument_pointers(launch)
        )


def extended(context: Context, attributes: Mapping[str, Sequence[int]], launch: Launch, stream: int) -> None:
    """Launches with attributes: the 32-bit words of each one's value, by the key of its constant."""
    records = (context.driver.structs["launch_attribute"] * len(attributes))()
    for record, (key, words) in zip(records, attributes.items(), strict=True):
        record.id = context.driver[key]
        (ctypes.c_uint * len(words)).from_buffer(record.value)[:] = list(words)
    fields = *shape(context, launch), launch.shared, stream, records, len(records)
    if context.api == "hip":
        context.call(
            "launch.extended", ctypes.pointer(hipLaunchConfig_t(*fields)), launch.function, argument_pointers(launch)
        )
    else:
        function = function_of(context, launch.function)
        context.call(
            "launch.extended", ctypes.pointer(CUlaunchConfig(*fields)), function, argument_pointers(launch), None
        )
