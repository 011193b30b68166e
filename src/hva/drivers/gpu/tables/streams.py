"""Streams, events, host functions, and a stream's waits for and writes of a word of memory."""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    Union,
    c_float,
    c_int,
    c_ubyte,
    c_uint,
    c_uint32,
    c_uint64,
    c_ulonglong,
    c_void_p,
)

from hva.drivers.gpu.tables._declare import Versions, constant, function, struct

HostFunction = CFUNCTYPE(None, c_void_p)

_BATCHES: Versions = {"hip": (6, 4)}


class _Value(Union):
    _fields_ = (("value", c_uint32), ("value64", c_uint64))


class _ValueOperation(Structure):
    _anonymous_ = ("_value",)
    _fields_ = (("operation", c_int), ("address", c_void_p), ("_value", _Value), ("flags", c_uint), ("alias", c_void_p))


_OPERATION = (
    ("operation", c_int),
    ("waitValue", _ValueOperation),
    ("writeValue", _ValueOperation),
    ("pad", c_uint64 * 6),
)


class hipStreamBatchMemOpParams(Union):
    _fields_ = _OPERATION


class CUstreamBatchMemOpParams(Union):
    _fields_ = _OPERATION


class hipIpcEventHandle_t(Structure):
    _fields_ = (("reserved", c_ubyte * 64),)


class CUipcEventHandle(Structure):
    _fields_ = hipIpcEventHandle_t._fields_


_32 = [c_void_p, c_void_p, c_uint32, c_uint]
_64 = [c_void_p, c_void_p, c_uint64, c_uint]


DECLARATIONS = [
    # Streams, events and host functions.
    function("stream_create", [POINTER(c_void_p), c_uint], hip="hipStreamCreateWithFlags", cuda="cuStreamCreate"),
    function(
        "stream_create.priority",
        [POINTER(c_void_p), c_uint, c_int],
        hip="hipStreamCreateWithPriority",
        cuda="cuStreamCreateWithPriority",
    ),
    function("stream_priority", [c_void_p, POINTER(c_int)], hip="hipStreamGetPriority", cuda="cuStreamGetPriority"),
    constant("stream_non_blocking", hip=("hipStreamNonBlocking", 1), cuda=("CU_STREAM_NON_BLOCKING", 1)),
    function("stream_destroy", [c_void_p], hip="hipStreamDestroy", cuda="cuStreamDestroy_v2"),
    function("stream_wait", [c_void_p], hip="hipStreamSynchronize", cuda="cuStreamSynchronize"),
    function("stream_query", [c_void_p], hip="hipStreamQuery", cuda="cuStreamQuery"),
    function("stream_flags", [c_void_p, POINTER(c_uint)], hip="hipStreamGetFlags", cuda="cuStreamGetFlags"),
    function(
        "stream_id", [c_void_p, POINTER(c_ulonglong)], hip="hipStreamGetId", cuda="cuStreamGetId", since={"hip": (7, 1)}
    ),
    function(
        "stream_priorities",
        [POINTER(c_int), POINTER(c_int)],
        hip="hipDeviceGetStreamPriorityRange",
        cuda="cuCtxGetStreamPriorityRange",
    ),
    function("stream_wait_event", [c_void_p, c_void_p, c_uint], hip="hipStreamWaitEvent", cuda="cuStreamWaitEvent"),
    function("host_func", [c_void_p, HostFunction, c_void_p], hip="hipLaunchHostFunc", cuda="cuLaunchHostFunc"),
    function(
        "capture_mode_exchange",
        [POINTER(c_int)],
        hip="hipThreadExchangeStreamCaptureMode",
        cuda="cuThreadExchangeStreamCaptureMode",
    ),
    constant("capture_global", hip=("hipStreamCaptureModeGlobal", 0), cuda=("CU_STREAM_CAPTURE_MODE_GLOBAL", 0)),
    constant(
        "capture_thread_local",
        hip=("hipStreamCaptureModeThreadLocal", 1),
        cuda=("CU_STREAM_CAPTURE_MODE_THREAD_LOCAL", 1),
    ),
    constant("capture_relaxed", hip=("hipStreamCaptureModeRelaxed", 2), cuda=("CU_STREAM_CAPTURE_MODE_RELAXED", 2)),
    function("event_create", [POINTER(c_void_p), c_uint], hip="hipEventCreateWithFlags", cuda="cuEventCreate"),
    function("event_create.plain", [POINTER(c_void_p)], hip="hipEventCreate"),
    constant("event_no_timing", hip=("hipEventDisableTiming", 2), cuda=("CU_EVENT_DISABLE_TIMING", 2)),
    function("event_destroy", [c_void_p], hip="hipEventDestroy", cuda="cuEventDestroy_v2"),
    function("event_record", [c_void_p, c_void_p], hip="hipEventRecord", cuda="cuEventRecord"),
    function("event_wait", [c_void_p], hip="hipEventSynchronize", cuda="cuEventSynchronize"),
    function("event_query", [c_void_p], hip="hipEventQuery", cuda="cuEventQuery"),
    function(
        "event_elapsed",
        [POINTER(c_float), c_void_p, c_void_p],
        hip="hipEventElapsedTime",
        cuda="cuEventElapsedTime",
        until={"cuda": (13, 0)},
    ),
    # The handles that share an event with another process.
    constant("event_interprocess", hip=("hipEventInterprocess", 4), cuda=("CU_EVENT_INTERPROCESS", 4)),
    constant("has_ipc_events", cuda=("CU_DEVICE_ATTRIBUTE_IPC_EVENT_SUPPORTED", 125)),
    struct("event_handle", hip=hipIpcEventHandle_t, cuda=CUipcEventHandle),
    function("event_export", [POINTER(hipIpcEventHandle_t), c_void_p], hip="hipIpcGetEventHandle"),
    function("event_export", [POINTER(CUipcEventHandle), c_void_p], cuda="cuIpcGetEventHandle"),
    function("event_open", [POINTER(c_void_p), hipIpcEventHandle_t], hip="hipIpcOpenEventHandle"),
    function("event_open", [POINTER(c_void_p), CUipcEventHandle], cuda="cuIpcOpenEventHandle"),
    # A stream waits for a word of memory or writes one, singly or in a batch. HIP's waits also take a mask.
    function("stream_wait_value.32", [*_32, c_uint32], hip="hipStreamWaitValue32"),
    function("stream_wait_value.64", [*_64, c_uint64], hip="hipStreamWaitValue64"),
    function("stream_wait_value.32", _32, cuda="cuStreamWaitValue32_v2"),
    function("stream_wait_value.64", _64, cuda="cuStreamWaitValue64_v2"),
    function("stream_write_value.32", _32, hip="hipStreamWriteValue32", cuda="cuStreamWriteValue32_v2"),
    function("stream_write_value.64", _64, hip="hipStreamWriteValue64", cuda="cuStreamWriteValue64_v2"),
    constant("wait_at_least", hip=("hipStreamWaitValueGte", 0), cuda=("CU_STREAM_WAIT_VALUE_GEQ", 0)),
    constant(
        "stream_values",
        hip=("hipDeviceAttributeCanUseStreamWaitValue", 10013),
        cuda=("CU_DEVICE_ATTRIBUTE_CAN_USE_64_BIT_STREAM_MEM_OPS", 122),
    ),
    struct("batch_operation", hip=hipStreamBatchMemOpParams, cuda=CUstreamBatchMemOpParams, since=_BATCHES),
    function(
        "stream_batch",
        [c_void_p, c_uint, POINTER(hipStreamBatchMemOpParams), c_uint],
        hip="hipStreamBatchMemOp",
        since=_BATCHES,
    ),
    function(
        "stream_batch", [c_void_p, c_uint, POINTER(CUstreamBatchMemOpParams), c_uint], cuda="cuStreamBatchMemOp_v2"
    ),
    constant(
        "batch_write_32",
        hip=("hipStreamMemOpWriteValue32", 2),
        cuda=("CU_STREAM_MEM_OP_WRITE_VALUE_32", 2),
        since=_BATCHES,
    ),
    function(
        "memset_words_async", [c_void_p, c_uint, c_uint64, c_void_p], hip="hipMemsetD32Async", cuda="cuMemsetD32Async"
    ),
]
