"""Opens a device of the back end that detection chose."""

from hva.drivers.gpu import opencl
from hva.drivers.gpu.backend import Backend
from hva.drivers.gpu.effects import data_effects
from hva.drivers.gpu.hipcuda.context import Context
from hva.drivers.gpu.hipcuda.driver import load
from hva.model.facts import GpuRuntime


def connect(runtime: GpuRuntime, ordinal: int) -> Backend:
    """Creates a context. Raises LibraryError and DriverError."""
    if runtime.backend is None or not 0 <= ordinal < len(runtime.devices):
        raise ValueError(f"there is no GPU {ordinal}: the back end lists {len(runtime.devices)}")
    backend: Backend
    if runtime.backend == "opencl":
        backend = opencl.open_backend(ordinal, runtime.cpu_platform if runtime.cpu else None)
    else:
        backend = Context(load(runtime.backend), ordinal)
    backend.table.effects = {**data_effects(), **backend.table.effects}
    return backend
