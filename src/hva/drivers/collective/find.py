"""Finds the NCCL or RCCL that jobs on this host would load."""

import ctypes
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path

from hva.drivers.gpu.libraries import in_rocm
from hva.drivers.library import Library

VARIABLE = "HVA_NCCL_LIBRARY"
NAMES = {"cuda": "NCCL", "hip": "RCCL"}
# Where PyTorch's wheels, and those that it depends on, put it.
_IN_WHEELS = {
    "cuda": ("nvidia/nccl/lib/libnccl.so.2",),
    "hip": ("torch/lib/librccl.so", "_rocm_sdk_libraries*/lib/librccl.so.1"),
}


class _SymbolInfo(ctypes.Structure):
    _fields_ = (("file", ctypes.c_char_p), ("rest", ctypes.c_void_p * 3))


def library_for(api: str) -> Library:
    """Returns the library, not yet loaded: the one that the variable names, the loader's, ROCm's, or a wheel's."""
    installed = ["libnccl.so.2"] if api == "cuda" else in_rocm("librccl.so.1", "librccl.so")
    wheels = (str(path) for folder in _site_packages() for name in _IN_WHEELS[api] for path in folder.glob(name))
    return Library([*installed, *wheels], VARIABLE)


def file_at(address: int) -> str:
    """Returns the real path of the loaded library that holds this address."""
    info = _SymbolInfo()
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), ctypes.byref(info))
    return os.path.realpath(info.file.decode(errors="replace"))


def _site_packages() -> Iterator[Path]:
    """Yields the package folders of the Pythons that a job may use. hva often has an environment of its own."""
    python = shutil.which("python3")
    prefixes = [os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX"), python and Path(python).parent.parent]
    for prefix in filter(None, [*prefixes, os.path.expanduser("~/.local"), "/usr/local"]):  # noqa: PTH111
        yield from Path(prefix).glob("lib*/python3*/*-packages")
    # Python puts the current folder first, and a library that lies there is nobody's choice.
    yield from (Path(entry) for entry in sys.path[1:] if Path(entry).is_absolute())
