"""The names of driver calls: which API each belongs to, and what it is called in the others."""

import re
from functools import cache
from pathlib import Path
from typing import Literal

from hva.gaps.libfabric import EFA_TABLES, FUNCTIONS

Kind = Literal["hip", "cuda", "verbs", "ofi"]
GPU_KINDS = ("hip", "cuda")
# scripts/declared_calls.py writes it.
DECLARED_FILE = Path(__file__).with_name("declared.txt")

# A regular expression for any name of these APIs. Types and constants match too.
API_NAME = r"(?:(?:cu|cuda|hip)[A-Z]|(?:hsa|ibv|rdma|mlx5dv|ionic_dv|efadv|bnxt_re_dv|fi)_[a-z])\w*"

# The suffixes of one call's versions and variants. HSA's `_v2` is another function.
_VARIANT = re.compile(r"(?:_v\d+|R0\d00)?(?:_pt[sd][sz]|_spt)?$")
_NOT_A_CALL = re.compile(r"(?:cuda|hip)(?:Error[A-Z]|Success$)|\w+_(?:t|func|fn|symbols)$|cu(?:Float|Double)?Complex")

# The CUDA runtime's calls whose driver call has another name, beyond `cu` for `cuda`. None: the driver has none.
_DRIVER_CALLS = {
    "cuGraphInstantiate": "cuGraphInstantiateWithFlags",  # An alias in cuda.h.
    "cudaDeviceDisablePeerAccess": "cuCtxDisablePeerAccess",
    "cudaDeviceEnablePeerAccess": "cuCtxEnablePeerAccess",
    "cudaDeviceGetLimit": "cuCtxGetLimit",
    "cudaDeviceGetStreamPriorityRange": "cuCtxGetStreamPriorityRange",
    "cudaDeviceReset": "cuDevicePrimaryCtxReset",
    "cudaDeviceSetLimit": "cuCtxSetLimit",
    "cudaDeviceSynchronize": "cuCtxSynchronize",
    "cudaEventCreateWithFlags": "cuEventCreate",
    "cudaFree": "cuMemFree",
    "cudaFreeAsync": "cuMemFreeAsync",
    "cudaFreeHost": "cuMemFreeHost",
    "cudaFuncGetAttributes": "cuFuncGetAttribute",
    "cudaGetDevice": "cuCtxGetDevice",
    "cudaGetDeviceCount": "cuDeviceGetCount",
    "cudaGetDeviceFlags": "cuCtxGetFlags",
    "cudaGetDeviceProperties": "cuDeviceGetAttribute",
    "cudaGetDriverEntryPoint": "cuGetProcAddress",
    "cudaGetDriverEntryPointByVersion": "cuGetProcAddress",
    "cudaGetFuncBySymbol": "cuModuleGetFunction",
    "cudaGetLastError": None,
    "cudaGetSymbolAddress": "cuModuleGetGlobal",
    "cudaGetSymbolSize": "cuModuleGetGlobal",
    "cudaGraphInstantiate": "cuGraphInstantiateWithFlags",
    # A kernel makes these two, so the check that launches it records them by name.
    "cudaGridDependencySynchronize": "cudaGridDependencySynchronize",
    "cudaTriggerProgrammaticLaunchCompletion": "cudaTriggerProgrammaticLaunchCompletion",
    "cudaHostAlloc": "cuMemHostAlloc",
    "cudaHostGetDevicePointer": "cuMemHostGetDevicePointer",
    "cudaHostGetFlags": "cuMemHostGetFlags",
    "cudaHostRegister": "cuMemHostRegister",
    "cudaHostUnregister": "cuMemHostUnregister",
    "cudaLaunchKernelExC": "cuLaunchKernelEx",
    "cudaMalloc": "cuMemAlloc",
    "cudaMallocAsync": "cuMemAllocAsync",
    "cudaMallocFromPoolAsync": "cuMemAllocFromPoolAsync",
    "cudaMallocHost": "cuMemHostAlloc",
    "cudaMallocManaged": "cuMemAllocManaged",
    "cudaMallocPitch": "cuMemAllocPitch",
    "cudaMemcpy": "cuMemcpyHtoD",
    "cudaMemcpyAsync": "cuMemcpyHtoDAsync",
    **dict.fromkeys(
        (f"cudaMemcpy{way}Symbol{manner}" for way in ("To", "From") for manner in ("", "Async")), "cuModuleGetGlobal"
    ),
    "cudaMemset2D": "cuMemsetD2D8",
    "cudaMemset2DAsync": "cuMemsetD2D8Async",
    "cudaMemset": "cuMemsetD8",
    "cudaMemsetAsync": "cuMemsetD8Async",
    "cudaPeekAtLastError": None,
    "cudaPointerGetAttributes": "cuPointerGetAttribute",
    "cudaRuntimeGetVersion": None,
    "cudaSetDevice": "cuCtxSetCurrent",
    "cudaSetDeviceFlags": "cuDevicePrimaryCtxSetFlags",
    "cudaStreamCreateWithFlags": "cuStreamCreate",
}
# CUDA's calls whose HIP twin has another name, beyond `hip` for `cu` or `cuda`.
_HIP_TWINS = {
    "cuGetErrorName": "hipDrvGetErrorName",
    "cuGetErrorString": "hipDrvGetErrorString",
    "cuLaunchKernel": "hipModuleLaunchKernel",
    "cuLaunchKernelEx": "hipDrvLaunchKernelEx",
    "cuMemAlloc": "hipMalloc",
    "cuMemFree": "hipFree",
    "cudaFreeHost": "hipHostFree",
    "cudaGetDriverEntryPoint": "hipGetProcAddress",
    "cudaGetDriverEntryPointByVersion": "hipGetProcAddress",
    "cudaHostAlloc": "hipHostMalloc",
    "cudaMallocHost": "hipHostMalloc",
}


def base_name(name: str) -> str:
    """Returns the name without the suffix that tells its versions apart: `cuMemAlloc_v2` is `cuMemAlloc`."""
    return name if name.startswith("hsa_") else _VARIANT.sub("", name, count=1)


@cache
def declared() -> frozenset[str]:
    """Returns the functions that the vendors' headers have."""
    tables = (f"{table}.{member}" for member, table in EFA_TABLES.items())
    return FUNCTIONS.union(DECLARED_FILE.read_text().split(), tables)


def may_be_call(name: str) -> bool:
    return not _NOT_A_CALL.match(name)


def kind_of(name: str) -> Kind:
    if name.startswith("fi_"):
        return "ofi"
    return "cuda" if name.startswith("cu") else "hip" if name.startswith(("hip", "hsa_")) else "verbs"


def hip_twin(name: str) -> str:
    """Returns what a CUDA call becomes when a source is translated to HIP, as RCCL's is."""
    return _HIP_TWINS.get(name) or re.sub(r"^cu(da)?", "hip", name)


def exercised_as(name: str) -> str:
    """Returns the call that a check must make to cover this one. hva drives CUDA through the driver API alone."""
    if not name.startswith("cuda"):
        return _DRIVER_CALLS.get(name) or name
    return _DRIVER_CALLS.get(name, "cu" + name.removeprefix("cuda")) or hip_twin(name)
