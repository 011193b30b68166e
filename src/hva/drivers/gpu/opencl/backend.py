"""The back end's interface over OpenCL. Only waits, synchronous copies and pinned or managed memory block."""

from collections.abc import Callable
from ctypes import c_size_t, c_uint32, c_uint64, c_void_p
from typing import Any

from hva.drivers.errors import DriverError, LibraryError
from hva.drivers.gpu.backend import NULL_STREAM, Backend, Copy, Launch, Limits, Memset
from hva.drivers.gpu.opencl import api
from hva.drivers.gpu.opencl.api import ask, counted, create
from hva.drivers.gpu.opencl.devices import Device, find_devices
from hva.drivers.gpu.opencl.memory import Memory
from hva.drivers.gpu.opencl.programs import Programs
from hva.drivers.gpu.opencl.streams import Events, Stream
from hva.model.facts import CpuPlatform, RuntimeGpu


def open_backend(ordinal: int, cpu: CpuPlatform | None) -> Backend:
    """Starts a context on one of the devices that `list_devices` gives."""
    devices = find_devices(cpu)
    if not 0 <= ordinal < len(devices):
        raise LibraryError(f"OpenCL lists {len(devices)} devices, so there is no device {ordinal}")
    return OpenClBackend(devices[ordinal], ordinal)


class OpenClBackend(Backend):
    def __init__(self, device: Device, ordinal: int) -> None:
        super().__init__("opencl", device.table, ordinal)
        self._device = device
        properties = (c_void_p * 3)(api.CL_CONTEXT_PLATFORM, device.platform, None)
        self._context = create(self.table, "context_create", properties, *counted([device.handle]), None, None)
        self._streams = {NULL_STREAM: Stream(self.table, self._context, device.handle)}
        self._events = Events(self.table, self._context)
        self._memory = Memory(self.table, self._context, device.shares_memory(), lambda: [*self._streams.values()])
        self._programs = Programs(device, self._context, self._memory)

    def identity(self) -> RuntimeGpu:
        return self._device.identity()

    def limits(self) -> Limits:
        def attribute(question: int, answer: Any) -> int:
            return int(ask(self.table, "device_attribute", self._device.handle, question, answer).value)

        return Limits(
            compute_units=attribute(api.CL_DEVICE_MAX_COMPUTE_UNITS, c_uint32()),
            max_block=attribute(api.CL_DEVICE_MAX_WORK_GROUP_SIZE, c_size_t()),
            shared_per_block=attribute(api.CL_DEVICE_LOCAL_MEM_SIZE, c_uint64()),
            features=frozenset(("mapped", "managed") if self._memory.shares else ()),
            max_allocation=attribute(api.CL_DEVICE_MAX_MEM_ALLOC_SIZE, c_uint64()),
            fp64="cl_khr_fp64" in self._device.text(api.CL_DEVICE_EXTENSIONS).split(),
            fp32_denormals=bool(attribute(api.CL_DEVICE_SINGLE_FP_CONFIG, c_uint64()) & api.CL_FP_DENORM),
        )

    def alloc(self, size: int) -> int:
        return self._memory.alloc(size)

    def free(self, address: int) -> None:
        self._memory.free(address)

    def alloc_pinned(self, size: int) -> int:
        return self._memory.alloc_pinned(size)

    def free_pinned(self, address: int) -> None:
        self._memory.free_pinned(address)

    def alloc_managed(self, size: int) -> int:
        return self._memory.alloc_shared("alloc_managed", size)

    def register(self, address: int, size: int) -> None:
        raise DriverError("host_register", 0, "no such operation in OpenCL")

    def unregister(self, address: int) -> None:
        raise DriverError("host_unregister", 0, "no such operation in OpenCL")

    def device_address(self, address: int) -> int:
        if not self._memory.shares:
            raise DriverError("device_address", 0, "no fine-grained SVM on this device")
        return address

    def _copy(self, copy: Copy, stream: int | None) -> None:
        if copy.size:  # OpenCL refuses empty work, which HIP and CUDA accept.
            self._memory.copy(copy, self._streams[stream or NULL_STREAM], blocking=stream is None)

    def _memset(self, memset: Memset, stream: int | None) -> None:
        if memset.size:
            op = "memset" if stream is None else "memset_async"
            self._memory.fill(memset, self._streams[stream or NULL_STREAM], op)

    def _launch(self, launch: Launch, stream: int) -> None:
        self._programs.launch(launch, self._streams[stream])

    def stream_create(self) -> int:
        stream = Stream(self.table, self._context, self._device.handle)
        self._streams[stream.queue] = stream
        return stream.queue

    def stream_destroy(self, stream: int) -> None:
        self._streams.pop(stream).destroy()

    def stream_wait(self, stream: int) -> None:
        self._streams[stream].wait()

    def stream_done(self, stream: int) -> bool:
        return self._streams[stream].done()

    def stream_wait_event(self, stream: int, event: int) -> None:
        self._streams[stream].enqueue("stream_wait_event", after=[self._events[event]])

    def stream_call(self, stream: int, function: Callable[[], object]) -> None:
        self._streams[stream].call(function)

    def event_create(self, timing: bool) -> int:
        return self._events.create()

    def event_destroy(self, event: int) -> None:
        self._events.destroy(event)

    def event_record(self, event: int, stream: int) -> None:
        self._events.record(event, self._streams[stream])

    def event_wait(self, event: int) -> None:
        self._events[event].wait()

    def event_done(self, event: int) -> bool:
        return self._events[event].done("event_query")

    def event_elapsed(self, start: int, end: int) -> float:
        return (self._events[end].end_ns() - self._events[start].end_ns()) / 1e9

    def module_load(self, image: bytes) -> int:
        return self._programs.load(image)

    def module_unload(self, module: int) -> None:
        self._programs.unload(module)

    def module_function(self, module: int, name: str) -> int:
        return self._programs.function(module, name)
