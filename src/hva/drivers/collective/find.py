"""Finds and loads the NCCL or RCCL that jobs on this host would load."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Literal, NamedTuple

from hva.drivers.collective.table import make_table
from hva.drivers.errors import LibraryError
from hva.drivers.gpu import libraries
from hva.drivers.library import Library
from hva.drivers.table import Table
from hva.model.facts import GpuRuntime

VARIABLE = "HVA_NCCL_LIBRARY"
# On the simulator, this value of the variable asks for the test double.
DOUBLE = "double"
NAMES = {"cuda": "NCCL", "hip": "RCCL"}
# Where PyTorch's wheels, and those that it depends on, put it.
_IN_WHEELS = {
    "cuda": ("nvidia/nccl/lib/libnccl.so.2",),
    "hip": ("torch/lib/librccl.so", "_rocm_sdk_libraries*/lib/librccl.so.1"),
}


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


class Loaded(NamedTuple):
    table: Table
    path: str
    # It is real NCCL over the simulator, which runs none of its kernels.
    copies_only: bool = False
    # The HIP runtime that RCCL has brought, as PyTorch's may, if that is not hva's. It knows none of hva's streams.
    own_hip: str | None = None


def api_of(runtime: GpuRuntime) -> Literal["hip", "cuda"]:
    return "hip" if runtime.backend in ("hip", "sim-hip") else "cuda"


def open_library(runtime: GpuRuntime, host: str, *, networked: bool) -> Loaded:
    """Loads the library for these GPUs. The simulator must know the host's name, and whether ranks will use a network.

    Raises LibraryError.
    """
    api, named = api_of(runtime), os.environ.get(VARIABLE)
    if runtime.simulated and named == DOUBLE:
        from hva.drivers.gpu.sim.nccl import double

        double.prepare(host)
        return Loaded(make_table(double.address_of(api)), DOUBLE)
    if runtime.simulated and not named and (runtime.no_gpu or api == "hip"):
        raise LibraryError("no library of the host's is for this stand-in", absent=True)
    if runtime.backend == "sim-cuda":
        from hva.drivers.gpu.sim.nccl import real

        real.prepare(host, networked)
    # HIP is loaded first, so that RCCL takes that one if it can.
    our_hip = libraries.hip().address_of("hipInit") if runtime.backend == "hip" else None
    library = library_for(api)
    if not (address := library.address_of("ncclCommInitRank")):
        raise LibraryError(f"{library.handle._name} is no {NAMES[api]}: it lacks ncclCommInitRank; set {VARIABLE}")
    path, their_hip = _file_at(address), our_hip and library.address_of("hipInit")
    if api == "cuda":  # As in a program that is linked with it. aws-ofi-nccl looks its version up by the symbol.
        ctypes.CDLL(library.handle._name, ctypes.RTLD_GLOBAL)
    copies_only = runtime.backend == "sim-cuda" and real.attach(path)
    own_hip = _file_at(their_hip) if their_hip and their_hip != our_hip else None
    return Loaded(make_table(library.address_of), path, copies_only, own_hip)


def library_for(api: str) -> Library:
    """Returns the library, not yet loaded: the one that is named, the loader's, ROCm's, a wheel's, or conda's."""
    installed = ["libnccl.so.2"] if api == "cuda" else libraries.in_rocm("librccl.so.1", "librccl.so")
    wheels = (str(path) for folder in _site_packages() for name in _IN_WHEELS[api] for path in folder.glob(name))
    conda = [f"{prefix}/lib/libnccl.so.2"] if api == "cuda" and (prefix := os.environ.get("CONDA_PREFIX")) else []
    return Library([*installed, *wheels, *conda], VARIABLE)


def _file_at(address: int) -> str:
    """Returns the real path of the loaded library that holds this address."""
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return os.path.realpath(str(info.file, errors="replace"))


def _site_packages() -> Iterator[Path]:
    """Yields the package folders of the Pythons that a job may use. hva often has an environment of its own."""
    python = shutil.which("python3")
    prefixes = [os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX"), python and Path(python).parent.parent]
    for prefix in filter(None, [*prefixes, os.path.expanduser("~/.local"), "/usr/local"]):  # noqa: PTH111
        yield from Path(prefix).glob("lib*/python3*/*-packages")
    # Python puts the current folder first, and a library that lies there is nobody's choice.
    yield from (Path(entry) for entry in sys.path[1:] if Path(entry).is_absolute())
