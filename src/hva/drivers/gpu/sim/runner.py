"""Binds the library that holds runner.c and every kernel unit."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

from hva.drivers.gpu.sim.status import RefusalError, Status
from hva.drivers.library import Library

_Arguments = ctypes.c_uint64 * 12
_Run = ctypes.CFUNCTYPE(
    ctypes.c_int, ctypes.c_void_p, _Arguments, ctypes.c_uint32, ctypes.c_uint32, ctypes.c_uint64, ctypes.c_bool
)
# The errors for runner.c's `enum outcome`.
_FAULTS = {
    1: (Status.LAUNCH_OUT_OF_RESOURCES, "has more threads or shared arrays than the simulator can hold"),
    2: (Status.LAUNCH_FAILED, "has a barrier that only some threads of a block reach"),
    3: (Status.ILLEGAL_ADDRESS, "wrote past its shared memory"),
    4: (Status.LAUNCH_FAILED, "pauses, and is no WAITING_KERNEL"),
}


class Runner:
    def __init__(self, library: Library) -> None:
        self._library = library

    def run(self, kernel: str, args: Sequence[int], blocks: int, threads: int, shared: int, *, waits: bool) -> None:
        handle = self._library.handle
        if outcome := _Run(("hva_run", handle))(handle[kernel], _Arguments(*args), blocks, threads, shared, waits):
            status, why = _FAULTS[outcome]
            raise RefusalError(status, f"{kernel} {why}")

    def module_global(self, name: str) -> "ctypes.Array[ctypes.c_char]":
        """Returns the variable that the kernels use."""
        size = ctypes.c_uint64.in_dll(self._library.handle, f"{name}_bytes").value
        return (ctypes.c_char * size).in_dll(self._library.handle, name)


RUNNER = Runner(Library([str(Path(__file__).with_name("libhva.sim.so"))], "HVA_SIM_LIBRARY"))
