"""Builds the kernels, and launches them."""

import re
import threading
from contextlib import ExitStack, suppress
from ctypes import byref, c_char_p, c_size_t, c_uint32, c_uint64, c_void_p, sizeof

from hva.drivers.errors import DriverError
from hva.drivers.gpu.backend import Argument, Launch
from hva.drivers.gpu.opencl import api
from hva.drivers.gpu.opencl.api import ask, ask_text, counted, create
from hva.drivers.gpu.opencl.devices import Device
from hva.drivers.gpu.opencl.memory import Memory
from hva.drivers.gpu.opencl.streams import Stream

_KERNEL = re.compile(r"^((?:WAITING_)?KERNEL \w+\()([^)]*)\)\s*\{", re.MULTILINE)
_POINTER = re.compile(r"(GLOBAL [^,]*\*) ?(\w+)")


def with_offsets(source: str) -> str:
    """Follows each pointer that a kernel takes with a byte offset, which the kernel adds first.

    A kernel can only be given the start of a buffer, or a sub-buffer at a coarse alignment. Checks pass any address.
    """

    def rewrite(kernel: re.Match[str]) -> str:
        start, parameters = kernel.groups()
        moves = (
            f" {name} = ({kind})((GLOBAL u8 *){name} + {name}_offset);" for kind, name in _POINTER.findall(parameters)
        )
        return start + _POINTER.sub(r"\g<0>, u64 \2_offset", parameters) + ") {" + "".join(moves)

    return _KERNEL.sub(rewrite, source)


class Programs:
    def __init__(self, device: Device, context: int, memory: Memory) -> None:
        self._table, self._device, self._context, self._memory = device.table, device.handle, context, memory
        self._kernels: dict[int, list[int]] = {}
        # A kernel object holds its arguments, so setting them and launching is one step.
        self._launching = threading.RLock()

    def load(self, image: bytes) -> int:
        table, source = self._table, c_char_p(with_offsets(image.decode(errors="replace")).encode())
        program = create(table, "module_load", self._context, 1, byref(source), None)
        if code := table.attempt("module_build", program, *counted([self._device]), b"", None, None):
            log = "it has no log"
            with suppress(DriverError):
                log = ask_text(table, "module_log", program, self._device, api.CL_PROGRAM_BUILD_LOG)
            table.call("module_unload", program)
            raise DriverError("clBuildProgram", code, f"{api.error_name(code)}: {log}")
        self._kernels[program] = []
        return program

    def unload(self, program: int) -> None:
        with ExitStack() as releases:
            releases.callback(self._table.call, "module_unload", program)
            for kernel in self._kernels.pop(program):
                releases.callback(self._table.call, "function_release", kernel)

    def function(self, program: int, name: str) -> int:
        kernel = create(self._table, "module_function", program, name.encode())
        self._kernels[program].append(kernel)
        return kernel

    def launch(self, launch: Launch, stream: Stream) -> None:
        kernel = launch.function
        with self._launching:
            index = 0
            for argument in launch.args:
                index = self._pass(kernel, index, argument)
            # Dynamic shared memory is one more argument, of the kernels that use it.
            if index < ask(self._table, "function_info", kernel, api.CL_KERNEL_NUM_ARGS, c_uint32()).value:
                self._table.call("argument", kernel, index, max(launch.shared, 1), None)
            grid, block = c_size_t(launch.blocks * launch.threads), c_size_t(launch.threads)
            stream.enqueue("launch", kernel, 1, None, byref(grid), byref(block))

    def _pass(self, kernel: int, index: int, argument: Argument) -> int:
        """Sets one argument, and returns the next one's index."""
        if not isinstance(argument, c_void_p):
            return self._set(kernel, index, argument)
        place = self._memory.place(argument.value or 0)
        if place or not argument.value:
            self._set(kernel, index, c_void_p(place.buffer if place else None))
        else:
            self._table.call("argument.svm", kernel, index, argument)
        return self._set(kernel, index + 1, c_uint64(place.offset if place else 0))

    def _set(self, kernel: int, index: int, value: Argument) -> int:
        self._table.call("argument", kernel, index, sizeof(value), byref(value))
        return index + 1
