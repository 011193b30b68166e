"""The kernels: their sources, their signatures, and the image that each back end loads.

A unit is one source file here, compiled on its own and only when a check uses it.
The shipped PTX must load on sm_70 and CUDA 12.0, so it is retargeted for later features. Only the units whose every
kernel needs more have a later target.
"""

import hashlib
import re
from collections.abc import Mapping
from ctypes import c_int32, c_int64, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent

_SCALARS = {"u32": c_uint32, "u64": c_uint64, "i32": c_int32, "i64": c_int64}
_INCLUDE = re.compile(r'^#include "(\w+\.h)"$', re.MULTILINE)
_KERNEL = re.compile(r"^(WAITING_)?KERNEL (\w+)\(([^)]*?)( WITH_SHARED)?\)", re.MULTILINE)

_STAND_IN = re.compile(rb"^(\s*)(?:ld|st)\.global\.u32 [^\n]*// (multimem\.)", re.MULTILINE)


@dataclass(frozen=True)
class Signature:
    name: str
    # The ctypes type of each parameter; c_void_p for a pointer.
    parameters: tuple[Any, ...]
    # True if the kernel uses dynamic shared memory, which OpenCL passes as one more argument.
    shares: bool
    # True if the kernel spins until something outside the launch, or another of its blocks, acts.
    waits: bool
    # The name of each parameter.
    names: tuple[str, ...] = ()


@dataclass(frozen=True)
class PtxTarget:
    """The oldest GPU and the oldest driver that load a unit's PTX."""

    sm: int = 70
    cuda: tuple[int, int] = (12, 0)


def ptx_target(unit: str) -> PtxTarget:
    later = {"tensor": PtxTarget(80), "tensor_fp8": PtxTarget(89, (12, 4)), "dependent": PtxTarget(90)}
    return later.get(unit, PtxTarget())


def units() -> list[str]:
    return sorted(file.stem for file in FOLDER.glob("*.c"))


@cache
def source(unit: str) -> str:
    return with_headers((FOLDER / f"{unit}.c").read_text())


def with_headers(text: str) -> str:
    """Puts this folder's headers in place, since run-time compilers have no include path."""
    return _INCLUDE.sub(lambda include: (FOLDER / include[1]).read_text(), text)


def stamp(unit: str) -> str:
    """Returns a comment that names the unit and this version of its source."""
    return f"// hva unit {unit} {hashlib.sha256(source(unit).encode()).hexdigest()[:16]}\n"


@cache
def signatures(unit: str) -> Mapping[str, Signature]:
    """Returns the unit's kernels by name."""
    return {
        name: Signature(name, _types(name, parameters), bool(shares), bool(waits), _names(parameters))
        for waits, name, parameters, shares in _KERNEL.findall(source(unit))
    }


def _names(parameters: str) -> tuple[str, ...]:
    return () if parameters == "void" else tuple(text.split()[-1].lstrip("*") for text in parameters.split(","))


def _types(kernel: str, parameters: str) -> tuple[Any, ...]:
    if parameters == "void":
        return ()
    try:
        return tuple(c_void_p if "*" in text else _SCALARS[text.split()[0]] for text in parameters.split(","))
    except KeyError as error:
        raise TypeError(f"{kernel} takes a {error}; a parameter is a pointer or one of {', '.join(_SCALARS)}") from None


def module_globals(unit: str) -> list[str]:
    return re.findall(r"^MODULE_GLOBAL\(\w+, (\w+),", source(unit), re.MULTILINE)


@cache
def image(unit: str, backend: str, arch: str = "") -> bytes:
    """Returns the unit's code for a back end, by its `--backend` name. Raises LibraryError and DriverError.

    Only `hip` needs `arch`, the device's `gcnArchName`. The simulator knows a unit by the stamp that starts its image.
    """
    if backend == "hip":
        from hva.drivers.gpu.kernels.hiprtc import code_object

        return code_object(source(unit), arch)
    if backend in ("cuda", "sim-cuda"):
        return (FOLDER / f"{unit}.ptx").read_bytes() + b"\0"
    if backend == "sim-hip":
        return stamp(unit).encode() + b"\0"
    if backend == "opencl":
        return source(unit).encode()
    raise ValueError(f"no back end is called {backend}")


def for_sm_90(ptx: bytes) -> bytes:
    """Retargets PTX to sm_90, the first target with clusters. Assembled code keeps a note of its PTX's target."""
    return re.sub(rb"(?m)^\.target .*$", b".target sm_90", ptx)


def with_multimem(ptx: bytes) -> bytes:
    """Puts the multimem instructions into the unit `multicast`. They take PTX 8.1 and sm_90, as multicast does."""
    return _STAND_IN.sub(rb"\1\2", re.sub(rb"(?m)^\.version .*$", b".version 8.1", for_sm_90(ptx)))
