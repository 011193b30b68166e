"""OpenCL's functions and constants. All but the calls for shared virtual memory (SVM) are in version 1.2."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from ctypes import (
    POINTER,
    Structure,
    byref,
    c_char_p,
    c_int32,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
    create_string_buffer,
    pointer,
    sizeof,
)
from enum import IntEnum
from typing import Any

from hva.drivers.call_hooks import spared
from hva.drivers.errors import DriverError
from hva.drivers.table import Call, Convention, Entry, Table

CL_COMPLETE = 0
CL_DEVICE_TYPE_CPU = 1 << 1
CL_DEVICE_TYPE_GPU = 1 << 2
CL_DEVICE_TYPE = 0x1000
CL_DEVICE_MAX_COMPUTE_UNITS = 0x1002
CL_DEVICE_MAX_WORK_GROUP_SIZE = 0x1004
CL_DEVICE_MAX_MEM_ALLOC_SIZE = 0x1010
CL_DEVICE_SINGLE_FP_CONFIG = 0x101B
CL_FP_DENORM = 1 << 0
CL_DEVICE_GLOBAL_MEM_SIZE = 0x101F
CL_DEVICE_LOCAL_MEM_SIZE = 0x1023
CL_DEVICE_NAME = 0x102B
CL_DEVICE_VERSION = 0x102F
CL_DEVICE_EXTENSIONS = 0x1030
CL_DEVICE_SVM_CAPABILITIES = 0x1053
CL_DEVICE_UUID_KHR = 0x106A
CL_DEVICE_PCI_BUS_INFO_KHR = 0x410F
CL_DEVICE_SVM_FINE_GRAIN_BUFFER = 1 << 1
CL_CONTEXT_PLATFORM = 0x1084
CL_QUEUE_PROFILING_ENABLE = 1 << 1
CL_MEM_READ_WRITE = 1 << 0
CL_MEM_ALLOC_HOST_PTR = 1 << 4
CL_MEM_SVM_FINE_GRAIN_BUFFER = 1 << 10
CL_MAP_READ = 1 << 0
CL_MAP_WRITE = 1 << 1
CL_PROGRAM_BUILD_LOG = 0x1183
CL_KERNEL_NUM_ARGS = 0x1191
CL_EVENT_COMMAND_EXECUTION_STATUS = 0x11D3
CL_PROFILING_COMMAND_END = 0x1283


class Error(IntEnum):
    CL_DEVICE_NOT_FOUND = -1
    CL_DEVICE_NOT_AVAILABLE = -2
    CL_COMPILER_NOT_AVAILABLE = -3
    CL_MEM_OBJECT_ALLOCATION_FAILURE = -4
    CL_OUT_OF_RESOURCES = -5
    CL_OUT_OF_HOST_MEMORY = -6
    CL_PROFILING_INFO_NOT_AVAILABLE = -7
    CL_MEM_COPY_OVERLAP = -8
    CL_BUILD_PROGRAM_FAILURE = -11
    CL_MAP_FAILURE = -12
    CL_EXEC_STATUS_ERROR_FOR_EVENTS_IN_WAIT_LIST = -14
    CL_INVALID_VALUE = -30
    CL_INVALID_DEVICE_TYPE = -31
    CL_INVALID_PLATFORM = -32
    CL_INVALID_DEVICE = -33
    CL_INVALID_CONTEXT = -34
    CL_INVALID_QUEUE_PROPERTIES = -35
    CL_INVALID_COMMAND_QUEUE = -36
    CL_INVALID_HOST_PTR = -37
    CL_INVALID_MEM_OBJECT = -38
    CL_INVALID_BUILD_OPTIONS = -43
    CL_INVALID_PROGRAM = -44
    CL_INVALID_PROGRAM_EXECUTABLE = -45
    CL_INVALID_KERNEL_NAME = -46
    CL_INVALID_KERNEL_DEFINITION = -47
    CL_INVALID_KERNEL = -48
    CL_INVALID_ARG_INDEX = -49
    CL_INVALID_ARG_VALUE = -50
    CL_INVALID_ARG_SIZE = -51
    CL_INVALID_KERNEL_ARGS = -52
    CL_INVALID_WORK_DIMENSION = -53
    CL_INVALID_WORK_GROUP_SIZE = -54
    CL_INVALID_WORK_ITEM_SIZE = -55
    CL_INVALID_EVENT_WAIT_LIST = -57
    CL_INVALID_EVENT = -58
    CL_INVALID_OPERATION = -59
    CL_INVALID_BUFFER_SIZE = -61
    CL_INVALID_GLOBAL_WORK_SIZE = -63
    CL_INVALID_PROPERTY = -64
    CL_PLATFORM_NOT_FOUND_KHR = -1001


class PciBusInfo(Structure):
    c_name = "cl_device_pci_bus_info_khr"
    _fields_ = [(name, c_uint32) for name in ("pci_domain", "pci_bus", "pci_device", "pci_function")]


class _Creates(Convention):
    """The convention of a call that returns a handle, and leaves the error code where its last argument points."""

    ctype = c_void_p

    def code(self, result: Any, args: Sequence[Any]) -> int:
        return int(args[-1].value)

    def feign(self, code: int, args: Sequence[Any]) -> Any:
        args[-1].value = code


class _Allocates(Convention):
    """The convention of a call that returns NULL on failure, with no error code."""

    ctype = c_void_p

    def code(self, result: Any, args: Sequence[Any]) -> int:
        return 0 if result else Error.CL_MEM_OBJECT_ALLOCATION_FAILURE

    def feign(self, code: int, args: Sequence[Any]) -> Any:
        return None


class _Silent(Convention):
    """The convention of a call that returns nothing, so that only a fault can make it fail."""

    ctype = None

    def code(self, result: Any, args: Sequence[Any]) -> int:
        return int(result or 0)


_CREATES, _ALLOCATES, _SILENT = _Creates(), _Allocates(), _Silent()
_HANDLE, _HANDLES, _FLAGS, _CODE = c_void_p, POINTER(c_void_p), c_uint64, POINTER(c_int32)
_SIZE, _SIZES = c_size_t, POINTER(c_size_t)
# The last arguments of every clGet...Info call: the query, the room for its answer, the answer, and its size.
_INFO = [c_uint32, _SIZE, c_void_p, _SIZES]
# The last arguments of every clEnqueue... call: the events that it waits for, and its own.
_EVENTS = [c_uint32, _HANDLES, _HANDLES]
_BUFFER = [_HANDLE, _FLAGS, _SIZE, c_void_p, _CODE]
_SVM = [_HANDLE, _FLAGS, _SIZE, c_uint32]
_TRANSFER = [_HANDLE, _HANDLE, c_uint32, _SIZE, _SIZE, c_void_p, *_EVENTS]


def _work(suffix: str) -> list[Entry]:
    """Declares the copies and fills. The same functions serve synchronous operations and those on a stream."""
    copy, fill = f"memcpy{suffix}", f"memset{suffix}"
    return [
        Entry(f"{copy}.h2d", "clEnqueueWriteBuffer", _TRANSFER),
        Entry(f"{copy}.d2h", "clEnqueueReadBuffer", _TRANSFER),
        Entry(f"{copy}.d2d", "clEnqueueCopyBuffer", [_HANDLE, _HANDLE, _HANDLE, _SIZE, _SIZE, _SIZE, *_EVENTS]),
        Entry(f"{copy}.svm", "clEnqueueSVMMemcpy", [_HANDLE, c_uint32, c_void_p, c_void_p, _SIZE, *_EVENTS]),
        Entry(fill, "clEnqueueFillBuffer", [_HANDLE, _HANDLE, c_void_p, _SIZE, _SIZE, _SIZE, *_EVENTS]),
        Entry(f"{fill}.svm", "clEnqueueSVMMemFill", [_HANDLE, c_void_p, c_void_p, _SIZE, _SIZE, *_EVENTS]),
    ]


ENTRIES = [
    Entry("platforms", "clGetPlatformIDs", [c_uint32, _HANDLES, POINTER(c_uint32)]),
    Entry("devices", "clGetDeviceIDs", [_HANDLE, _FLAGS, c_uint32, _HANDLES, POINTER(c_uint32)]),
    Entry("device_properties", "clGetDeviceInfo", [_HANDLE, *_INFO]),
    Entry("device_attribute", "clGetDeviceInfo", [_HANDLE, *_INFO]),
    Entry("context_create", "clCreateContext", [_HANDLES, c_uint32, _HANDLES, c_void_p, c_void_p, _CODE], _CREATES),
    Entry("alloc", "clCreateBuffer", _BUFFER, _CREATES),
    Entry("free", "clReleaseMemObject", [_HANDLE]),
    Entry("alloc_pinned", "clCreateBuffer", _BUFFER, _CREATES),
    Entry("map", "clEnqueueMapBuffer", [_HANDLE, _HANDLE, c_uint32, _FLAGS, _SIZE, _SIZE, *_EVENTS, _CODE], _CREATES),
    Entry("unmap", "clEnqueueUnmapMemObject", [_HANDLE, _HANDLE, c_void_p, *_EVENTS]),
    Entry("free_pinned", "clReleaseMemObject", [_HANDLE]),
    Entry("alloc_pinned.svm", "clSVMAlloc", _SVM, _ALLOCATES),
    Entry("alloc_managed", "clSVMAlloc", _SVM, _ALLOCATES),
    Entry("free.svm", "clSVMFree", [_HANDLE, c_void_p], _SILENT),
    Entry("free_pinned.svm", "clSVMFree", [_HANDLE, c_void_p], _SILENT),
    *_work(""),
    *_work("_async"),
    Entry("stream_create", "clCreateCommandQueue", [_HANDLE, _HANDLE, _FLAGS, _CODE], _CREATES),
    Entry("stream_destroy", "clReleaseCommandQueue", [_HANDLE]),
    Entry("stream_flush", "clFlush", [_HANDLE]),
    Entry("stream_wait", "clFinish", [_HANDLE]),
    Entry("stream_query", "clGetEventInfo", [_HANDLE, *_INFO]),
    Entry("stream_wait_event", "clEnqueueBarrierWithWaitList", [_HANDLE, *_EVENTS]),
    Entry("host_func", "clEnqueueBarrierWithWaitList", [_HANDLE, *_EVENTS]),
    Entry("event_create", "clCreateUserEvent", [_HANDLE, _CODE], _CREATES),
    Entry("event_complete", "clSetUserEventStatus", [_HANDLE, c_int32]),
    Entry("event_retain", "clRetainEvent", [_HANDLE]),
    Entry("event_destroy", "clReleaseEvent", [_HANDLE]),
    Entry("event_record", "clEnqueueMarkerWithWaitList", [_HANDLE, *_EVENTS]),
    Entry("event_wait", "clWaitForEvents", [c_uint32, _HANDLES]),
    Entry("event_query", "clGetEventInfo", [_HANDLE, *_INFO]),
    Entry("event_elapsed", "clGetEventProfilingInfo", [_HANDLE, *_INFO]),
    Entry("module_load", "clCreateProgramWithSource", [_HANDLE, c_uint32, POINTER(c_char_p), _SIZES, _CODE], _CREATES),
    Entry("module_build", "clBuildProgram", [_HANDLE, c_uint32, _HANDLES, c_char_p, c_void_p, c_void_p]),
    Entry("module_log", "clGetProgramBuildInfo", [_HANDLE, _HANDLE, *_INFO]),
    Entry("module_unload", "clReleaseProgram", [_HANDLE]),
    Entry("module_function", "clCreateKernel", [_HANDLE, c_char_p, _CODE], _CREATES),
    Entry("function_info", "clGetKernelInfo", [_HANDLE, *_INFO]),
    Entry("function_release", "clReleaseKernel", [_HANDLE]),
    Entry("argument", "clSetKernelArg", [_HANDLE, c_uint32, _SIZE, c_void_p]),
    Entry("argument.svm", "clSetKernelArgSVMPointer", [_HANDLE, c_uint32, c_void_p]),
    Entry("launch", "clEnqueueNDRangeKernel", [_HANDLE, _HANDLE, c_uint32, _SIZES, _SIZES, _SIZES, *_EVENTS]),
]


def error_name(code: int) -> str:
    return next((error.name for error in Error if error == code), "an unknown OpenCL error")


def _lie(question: int, wrong: Callable[[int], int]) -> Callable[[Call], Any]:
    def effect(call: Call) -> Any:
        _, asked, _, answer, _ = call.args
        if asked != question:
            return call.decline()
        result = call.proceed()
        answer.contents.value = wrong(answer.contents.value)
        return result

    return effect


def bind(address_of: Callable[[str], int | None]) -> Table:
    table = Table(ENTRIES, address_of, error_name=error_name, injected_error=Error.CL_OUT_OF_RESOURCES)
    inverted = _lie(CL_EVENT_COMMAND_EXECUTION_STATUS, lambda status: int(status == CL_COMPLETE))
    table.effects = {
        ("lie", "device_attribute"): _lie(CL_DEVICE_MAX_COMPUTE_UNITS, lambda _: 0),
        ("lie", "event_elapsed"): _lie(CL_PROFILING_COMMAND_END, lambda _: 0),
        ("lie", "event_query"): inverted,
        ("lie", "stream_query"): inverted,
    }
    return table


def create(table: Table, op: str, *args: Any) -> int:
    """Makes an object, and returns its handle."""
    return int(table.call(op, *args, c_int32()) or 0)


def ask(table: Table, op: str, handle: int, question: int, answer: Any) -> Any:
    """Fills in `answer`, a ctypes value, and returns it."""
    table.call(op, handle, question, sizeof(answer), pointer(answer), None)
    return answer


def ask_text(table: Table, op: str, *about: int) -> str:
    size = c_size_t()
    table.call(op, *about, 0, None, byref(size))
    text = create_string_buffer(size.value + 1)
    table.call(op, *about, size.value, text, None)
    return text.value.decode(errors="replace").strip()


def counted(handles: Sequence[int]) -> tuple[int, Any]:
    """Returns a list as two arguments, its length and its array. OpenCL insists that an empty one is NULL."""
    return len(handles), (c_void_p * len(handles))(*handles) if handles else None


@contextmanager
def on_error(clean_up: Callable[[], object]) -> Iterator[None]:
    """Calls `clean_up` if the block raises DriverError, and raises that error whatever the clean-up does."""
    try:
        yield
    except DriverError:
        with spared(), suppress(DriverError):
            clean_up()
        raise
