"""Kernels as a compiled program has them, by symbol, and the launches that take a symbol."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from hva.drivers.gpu.hipcuda import launches
from hva.drivers.gpu.hipcuda.driver import OUT
from hva.drivers.gpu.hipcuda.launches import FatBinary, KernelLibrary
from hva.drivers.gpu.kernels import for_sm_90, image, signatures
from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.needs import capability
from hva.kit.gpu.streams import Kernel
from hva.kit.trial import warm


def binary(gpu: Gpu, unit: str = "basic") -> FatBinary | KernelLibrary:
    """Links the unit in for the worker's life. HIP wants code for every device that the process sees."""

    def link() -> FatBinary | KernelLibrary:
        if gpu.api == "cuda":
            ptx = gpu.image(unit)
            return KernelLibrary(gpu.context, for_sm_90(ptx) if capability(gpu, "can_cluster") else ptx)
        archs = {str(device.arch) for device in gpu.runtime.devices}
        return FatBinary(gpu.context, {arch: image(unit, str(gpu.runtime.backend), arch) for arch in sorted(archs)})

    return warm(("linked", gpu.runtime.backend, unit), link)


def linked(gpu: Gpu, name: str, unit: str = "basic") -> Kernel:
    """Returns a kernel whose handle is its symbol. A stream launches it as the vendor's runtime would."""
    symbol = warm(("symbol", gpu.runtime.backend, name), lambda: binary(gpu, unit).kernel(name))
    return _through(gpu, Kernel(symbol, signatures(unit)[name]), launches.by_symbol)


def of_library(gpu: Gpu, library: int, name: str, unit: str = "basic") -> Kernel:
    """Returns a kernel of a library that the check has loaded. Its handle serves as a symbol does."""
    handle = gpu.context.get("library_kernel", OUT, library, name.encode())
    return _through(gpu, Kernel(handle, signatures(unit)[name]), launches.by_symbol)


def resolved(gpu: Gpu, kernel: Kernel) -> Kernel:
    """Returns the function that a linked kernel stands for on this device, for the plain launch."""
    return Kernel(launches.function_of(gpu.context, kernel.handle), kernel.signature)


def cooperative(gpu: Gpu, kernel: Kernel) -> Kernel:
    """Returns the linked kernel for cooperative launches: all blocks run at once, or the launch is refused."""
    return _through(gpu, kernel, launches.cooperative)


def with_attributes(gpu: Gpu, kernel: Kernel, **attributes: Sequence[int]) -> Kernel:
    return _through(gpu, kernel, launches.extended, attributes)


def between_events(gpu: Gpu, kernel: Kernel, start: int, stop: int) -> Kernel:
    """Returns the linked kernel for launches that record the events with these handles, unless they are 0."""
    return _through(gpu, kernel, launches.between_events, start, stop)


def _through(gpu: Gpu, kernel: Kernel, launch: Callable[..., None], *args: Any) -> Kernel:
    return replace(kernel, via=partial(launch, gpu.context, *args))
