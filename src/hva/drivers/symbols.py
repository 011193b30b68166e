"""Answers a policy's `sym:` terms by asking the machine's own libraries."""

import ctypes
import re
from collections.abc import Callable, Iterable
from functools import cache

from hva.drivers.call_hooks import in_flight
from hva.drivers.errors import LibraryError
from hva.drivers.gpu import libraries
from hva.drivers.gpu.hipcuda.driver import load
from hva.drivers.verbs.tables import LIBIBVERBS, LIBRDMACM
from hva.model.facts import GpuRuntime

# The symbols that every report lists: the ways to hand GPU memory to a NIC, and the virtual memory calls.
DEFAULT_SYMBOLS = (
    "hipMemGetHandleForAddressRange",
    "hipMemCreate",
    "hipStreamWaitValue64",
    "hsa_amd_portable_export_dmabuf",
    "hsa_amd_portable_export_dmabuf_v2",
    "cuMemGetHandleForAddressRange",
    "cuMemCreate",
    "ibv_reg_dmabuf_mr",
    "ibv_reg_mr_iova2",
    "libionic",
)

AddressOf = Callable[[str], int | None]

_SONAME_VERSIONS = ("", ".1", ".0", *(f".{number}" for number in range(2, 14)))


def lookup(names: Iterable[str], runtime: GpuRuntime) -> dict[str, bool]:
    """Tells whether each name is a symbol of HIP, HSA, CUDA, libibverbs or librdmacm, or a library that loads."""
    sources = _sources(runtime)
    return {name: _is_library(name) if name.startswith("lib") else _is_symbol(name, sources) for name in names}


def _sources(runtime: GpuRuntime) -> list[AddressOf]:
    """Returns the libraries to ask. Another vendor's is left out: it says nothing about the GPUs in use."""
    sources: list[AddressOf] = [LIBIBVERBS.address_of, LIBRDMACM.address_of]
    if runtime.simulated:
        sources.append(load(str(runtime.backend)).address_of)
    if runtime.backend in (None, "opencl", "hip"):
        sources += [libraries.hip().address_of, libraries.hsa().address_of]
    if runtime.backend in (None, "opencl", "cuda"):
        sources.append(libraries.cuda().address_of)
    return list(filter(_loads, sources))


def _loads(source: AddressOf) -> bool:
    try:
        source("main")
    except LibraryError:
        return False
    return True


def _is_symbol(name: str, sources: Iterable[AddressOf]) -> bool:
    return bool(re.fullmatch(r"\w+", name, re.ASCII)) and any(source(name) for source in sources)


@cache
def _is_library(name: str) -> bool:
    """Tells whether a library of that name, never a path, loads. Without its -dev package it is only `NAME.so.N`."""
    if not re.fullmatch(r"[\w.+-]+", name, re.ASCII):
        return False
    for file in [name] if ".so" in name else [f"{name}.so{version}" for version in _SONAME_VERSIONS]:
        try:
            with in_flight(f"dlopen({file})"):
                ctypes.CDLL(file)
        except OSError:
            continue
        return True
    return False
