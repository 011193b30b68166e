"""Finds a loaded library's private symbols, and redirects them in this process's memory. The file never changes."""

import ctypes
import mmap
import os
import platform
import re
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from hva.drivers.errors import LibraryError

# The offset and length of the list of sections, and the section that holds their names.
_HEADER = struct.Struct("<40xQ12xHH")
_SECTION = struct.Struct("<II16xQQI20x")
# The name, the value and the size.
_SYMBOL = struct.Struct("<I4xQQ")
# The address to fill in, and the symbol's number.
_RELOCATION = struct.Struct("<Q4xI8x")
_SHT_SYMTAB = 2
_SHT_RELA = 4
_RTLD_DI_LINKMAP = 2
# x86-64: movabs rax, TARGET; jmp rax. Only a call with variable arguments passes anything in rax.
_JUMP = struct.Struct("<2sQ2s")

_libc = ctypes.CDLL(None, use_errno=True)


class Symbol(NamedTuple):
    name: str
    address: int
    size: int


class _Section(NamedTuple):
    name: int
    kind: int
    offset: int
    size: int
    link: int


class Image:
    """An ELF64 library that this process has loaded."""

    def __init__(self, path: str) -> None:
        handle, link_map = ctypes.c_void_p(ctypes.CDLL(path, os.RTLD_NOLOAD)._handle), ctypes.c_void_p()
        ctypes.CDLL("libdl.so.2").dlinfo(handle, _RTLD_DI_LINKMAP, ctypes.byref(link_map))
        self._base = ctypes.cast(link_map, ctypes.POINTER(ctypes.c_uint64))[0]
        with Path(path).open("rb") as file:
            self._data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        start, count, self._titles = _HEADER.unpack_from(self._data)
        self._sections = [_Section(*_SECTION.unpack_from(self._data, start + n * _SECTION.size)) for n in range(count)]

    def has_section(self, name: str) -> bool:
        return any(self._text(self._titles, section.name) == name for section in self._sections)

    def symbols(self, names: re.Pattern[bytes]) -> list[Symbol]:
        """Returns the defined symbols that match, each named by the pattern's first group; none if it is stripped."""
        return [
            Symbol(match[1].decode(), self._base + value, size)
            for table in self._sections
            if table.kind == _SHT_SYMTAB
            for name, value, size in self._rows(table, _SYMBOL)
            if value and (match := names.match(self._data, self._sections[table.link].offset + name))
        ]

    def rebind(self, function: str, target: int) -> None:
        """Makes this library, and no other, call the target in place of a function that it imports."""
        for table in (section for section in self._sections if section.kind == _SHT_RELA):
            imports = self._sections[table.link]
            rows = enumerate(self._rows(imports, _SYMBOL))
            numbers = {number for number, (name, *_) in rows if self._text(imports.link, name) == function}
            for slot in (self._base + at for at, number in self._rows(table, _RELOCATION) if number in numbers):
                _protect(slot, slot + 8, mmap.PROT_WRITE)
                ctypes.c_uint64.from_address(slot).value = target

    def _rows(self, table: _Section, row: struct.Struct) -> Iterator[tuple[int, ...]]:
        return row.iter_unpack(self._data[table.offset : table.offset + table.size])

    def _text(self, table: int, index: int) -> str:
        start = self._sections[table].offset + index
        return self._data[start : self._data.find(b"\0", start)].decode(errors="replace")


def redirect(targets: dict[Symbol, int]) -> None:
    """Makes each function jump to its target. One too short for the jump is left: it only calls another."""
    if platform.machine() != "x86_64":
        raise LibraryError("NCCL runs over the simulator on x86-64 only")
    span = min(each.address for each in targets), max(each.address + each.size for each in targets)
    _protect(*span, mmap.PROT_WRITE)
    for function, target in targets.items():
        if function.size >= _JUMP.size:
            ctypes.memmove(function.address, _JUMP.pack(b"\x48\xb8", target, b"\xff\xe0"), _JUMP.size)
    _protect(*span, mmap.PROT_EXEC)


def _protect(start: int, stop: int, right: int) -> None:
    start -= start % mmap.PAGESIZE
    if _libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.PROT_READ | right):
        raise LibraryError(f"NCCL can't run over the simulator here: mprotect: {os.strerror(ctypes.get_errno())}")
