"""The calls of the CUDA runtime that NCCL makes, served by the simulated driver. No kernel of NCCL's can run."""

import ctypes
import struct
from collections.abc import Callable
from functools import wraps
from typing import Any

from hva.drivers.gpu.sim.calls import contexts, copies, devices, hints, memory, streams
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import (
    EXPORTS,
    Address,
    Export,
    Function,
    Int,
    Optional32,
    Optional64,
    Out64,
    Size,
    Text,
)
from hva.drivers.gpu.sim.status import RefusalError, Status, require

# cudaDeviceProp up to totalGlobalMem, after which releases differ: the name, the UUID and that size.
_PROPERTIES = struct.Struct("256s16s16xQ")

# The driver's call that takes the same arguments and numbers its errors alike.
_SAME = {
    "cudaDeviceCanAccessPeer": "cuDeviceCanAccessPeer",
    "cudaDeviceGetAttribute": "cuDeviceGetAttribute",
    "cudaDeviceGetByPCIBusId": "cuDeviceGetByPCIBusId",
    "cudaDeviceGetPCIBusId": "cuDeviceGetPCIBusId",
    "cudaDeviceSetLimit": "cuCtxSetLimit",
    "cudaDeviceSynchronize": "cuCtxSynchronize",
    "cudaDriverGetVersion": "cuDriverGetVersion",
    "cudaRuntimeGetVersion": "cuDriverGetVersion",
    "cudaGetDevice": "cuCtxGetDevice",
    "cudaGetDeviceCount": "cuDeviceGetCount",
    "cudaEventCreateWithFlags": "cuEventCreate",
    "cudaEventDestroy": "cuEventDestroy_v2",
    "cudaEventQuery": "cuEventQuery",
    "cudaEventRecord": "cuEventRecord",
    "cudaEventSynchronize": "cuEventSynchronize",
    "cudaMalloc": "cuMemAlloc_v2",
    "cudaFree": "cuMemFree_v2",
    "cudaHostAlloc": "cuMemHostAlloc",
    "cudaFreeHost": "cuMemFreeHost",
    "cudaHostGetDevicePointer": "cuMemHostGetDevicePointer_v2",
    "cudaHostRegister": "cuMemHostRegister_v2",
    "cudaHostUnregister": "cuMemHostUnregister",
    "cudaIpcGetMemHandle": "cuIpcGetMemHandle",
    "cudaIpcOpenMemHandle": "cuIpcOpenMemHandle_v2",
    "cudaIpcCloseMemHandle": "cuIpcCloseMemHandle",
    "cudaMemPoolCreate": "cuMemPoolCreate",
    "cudaMemPoolDestroy": "cuMemPoolDestroy",
    "cudaMemPoolSetAttribute": "cuMemPoolSetAttribute",
    "cudaMallocFromPoolAsync": "cuMemAllocFromPoolAsync",
    "cudaFreeAsync": "cuMemFreeAsync",
    "cudaMemsetAsync": "cuMemsetD8Async",
    "cudaLaunchHostFunc": "cuLaunchHostFunc",
    "cudaStreamCreateWithFlags": "cuStreamCreate",
    "cudaStreamDestroy": "cuStreamDestroy_v2",
    "cudaStreamGetId": "cuStreamGetId",
    "cudaStreamIsCapturing": "cuStreamIsCapturing",
    "cudaStreamSynchronize": "cuStreamSynchronize",
    "cudaStreamWaitEvent": "cuStreamWaitEvent",
    "cudaStreamGetCaptureInfo": "cuStreamGetCaptureInfo_v3",
    "cudaStreamGetCaptureInfo_v2": "cuStreamGetCaptureInfo_v2",
    "cudaStreamGetCaptureInfo_v3": "cuStreamGetCaptureInfo_v3",
    "cudaThreadExchangeStreamCaptureMode": "cuThreadExchangeStreamCaptureMode",
}
# What CUDA's runtime shares with HIP's.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "cudaEventCreate": streams.create_plain,
    "cudaGetLastError": devices.last_error,
    "cudaMemcpy": copies.hip_copy,
    "cudaMemcpyAsync": copies.hip_copy_async,
}


def export_of(symbol: str, runtime: int) -> Export:
    """Returns what serves a symbol in a runtime of that major release."""
    function = EXPORTS["cuda", _SAME[symbol]].function if symbol in _SAME else _FUNCTIONS.get(symbol)
    if symbol == "cudaMemcpyBatchAsync":
        function = hints.copy_batch if runtime >= 13 else copy_batch_12
    return Export(_in_a_context(function) if function else refuse, before_init=False)


def _in_a_context(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a thread that has chosen no device the first one, as the runtime does."""

    @wraps(function)
    def call(driver: Driver, *args: object) -> Any:
        if not driver.thread.contexts and function is not set_device:
            set_device(driver, 0)
        return function(driver, *args)

    return call


def serves(symbols: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _FUNCTIONS.update(dict.fromkeys(symbols.split(), function))
        return function

    return register


def refuse(driver: Driver) -> None:
    raise RefusalError(Status.NOT_SUPPORTED, "the call is not simulated")


@serves("cudaGetFuncBySymbol cudaLaunchKernel cudaLaunchKernelExC __cudaGetKernel __cudaPushCallConfiguration")
def refuse_kernel(driver: Driver) -> None:
    raise RefusalError(Status.NOT_SUPPORTED, "NCCL's kernels can't run on the simulator")


@serves("cudaFuncGetAttributes cudaFuncSetAttribute")
def ignore_kernel_attributes(driver: Driver) -> None:
    """Leaves the attributes as the zeros that NCCL starts with. It asks about every kernel, used or not."""


@serves("cudaGetErrorString")
def error_text(driver: Driver, code: Int) -> Address:
    names = devices.error_names("cuda")
    return ctypes.addressof(names.get(code, names[Status.UNKNOWN]))


@serves("cudaGetDriverEntryPoint")
def entry_point(driver: Driver, name: Text, out: Out64, flags: Size, found: Optional32) -> None:
    devices.proc_address(driver, name, out, driver.model.version, flags, found)


@serves("cudaGetDriverEntryPointByVersion")
def entry_point_of(driver: Driver, name: Text, out: Out64, version: Int, flags: Size, found: Optional32) -> None:
    entry_point(driver, name, out, flags, found)


@serves("cudaSetDevice")
def set_device(driver: Driver, ordinal: Int) -> None:
    """Makes the device's primary context current, and retains it only if nothing else does."""
    context = driver.primary(driver.device(ordinal))
    context.references = context.references or 1
    contexts.set_current(driver, context.handle)


@serves("cudaGetDeviceProperties cudaGetDeviceProperties_v2")
def properties(driver: Driver, out: Out64, ordinal: Int) -> None:
    record = _PROPERTIES.pack(driver.model.name.encode(), driver.device(ordinal).uuid, driver.model.memory)
    ctypes.memmove(out.address, record, len(record))


@serves("cudaDeviceEnablePeerAccess")
def enable_peer(driver: Driver, ordinal: Int, flags: Int) -> None:
    context, peer = driver.context(), driver.device(ordinal)
    require(peer not in context.peers, "access is already enabled", Status.PEER_ACCESS_ALREADY_ENABLED)
    context.peers.add(peer)


@serves("cudaMemset")
def memset(driver: Driver, target: Address, value: Int, size: Size) -> None:
    """Fills at once. NCCL clears the words that NICs signal to, and never waits for that."""
    copies.memset(driver, target, value, size)
    streams.synchronize_stream(driver, 0)


@serves("cudaMallocHost")
def alloc_pinned(driver: Driver, out: Out64, size: Size) -> None:
    memory.alloc_pinned(driver, out, size, 0)


def copy_batch_12(
    driver: Driver,
    targets: Address,
    sources: Address,
    sizes: Address,
    count: Size,
    attributes: Address,
    firsts: Address,
    attribute_count: Size,
    refused: Optional64,
    stream: Address,
) -> None:
    """Serves the form of CUDA 12, to which NCCL passes NULL for the index of a refused copy."""
    hints.copy_batch_with_index(
        driver, targets, sources, sizes, count, attributes, firsts, attribute_count, refused, stream
    )
