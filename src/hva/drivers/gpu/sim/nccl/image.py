"""Finds a loaded library's private symbols, and redirects them in this process's memory. The file never changes."""

import ctypes
import mmap
import os
import platform
import re
import struct
from pathlib import Path
from typing import NamedTuple

from hva.drivers.errors import LibraryError

# ELF64: where the sections are listed; a section's type, offset, size and link; a symbol's name, value and size.
_HEADER = struct.Struct("<40xQ12xH")
_SECTION = struct.Struct("<4xI16xQQI20x")
_SYMBOL = struct.Struct("<I4xQQ")
_SHT_SYMTAB = 2
_RTLD_DI_LINKMAP = 2
# x86-64: movabs rax, TARGET; jmp rax. Only a call with variable arguments passes anything in rax.
_JUMP = struct.Struct("<2sQ2s")

_libc = ctypes.CDLL(None, use_errno=True)


class Symbol(NamedTuple):
    name: str
    address: int
    size: int


def symbols(path: str, names: re.Pattern[bytes]) -> list[Symbol]:
    """Returns the defined symbols that match, each named by the pattern's first group. A stripped library has none."""
    library = ctypes.CDLL(path, os.RTLD_NOLOAD | os.RTLD_LAZY)
    link_map = ctypes.c_void_p()
    ctypes.CDLL("libdl.so.2").dlinfo(ctypes.c_void_p(library._handle), _RTLD_DI_LINKMAP, ctypes.byref(link_map))
    base, file_name = struct.unpack("QQ", ctypes.string_at(link_map, 16))
    with (
        Path(os.fsdecode(ctypes.string_at(file_name))).open("rb") as file,
        mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data,
    ):
        start, count = _HEADER.unpack_from(data)
        sections = list(_SECTION.iter_unpack(data[start : start + count * _SECTION.size]))
        return [
            Symbol(match[1].decode(), base + value, size)
            for kind, offset, length, link in sections
            if kind == _SHT_SYMTAB
            for name, value, size in _SYMBOL.iter_unpack(data[offset : offset + length])
            if value and (match := names.match(data, sections[link][1] + name))
        ]


def redirect(targets: dict[Symbol, int]) -> None:
    """Makes each function jump to its target. One too short for the jump is left: it only calls another."""
    if platform.machine() != "x86_64":
        raise LibraryError("NCCL runs over the simulator on x86-64 only")
    start = min(function.address for function in targets) // mmap.PAGESIZE * mmap.PAGESIZE
    size = max(function.address + function.size for function in targets) - start
    _protect(start, size, mmap.PROT_READ | mmap.PROT_WRITE)
    for function, target in targets.items():
        if function.size >= _JUMP.size:
            ctypes.memmove(function.address, _JUMP.pack(b"\x48\xb8", target, b"\xff\xe0"), _JUMP.size)
    _protect(start, size, mmap.PROT_READ | mmap.PROT_EXEC)


def _protect(start: int, size: int, protection: int) -> None:
    if _libc.mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), protection):
        raise LibraryError(f"NCCL can't run over the simulator here: mprotect: {os.strerror(ctypes.get_errno())}")
