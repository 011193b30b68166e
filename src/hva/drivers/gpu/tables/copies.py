"""Copies and memsets, singly and in batches, and advice about where managed memory should lie."""

from ctypes import POINTER, Structure, c_int, c_size_t, c_ubyte, c_uint, c_void_p

from hva.drivers.gpu.tables._declare import constant, function
from hva.drivers.gpu.tables.virtual import Location

_COPY = [c_void_p, c_void_p, c_size_t]
_HIP_PEER_COPY = [c_void_p, c_int, c_void_p, c_int, c_size_t]
_CUDA_PEER_COPY = [c_void_p, c_void_p, c_void_p, c_void_p, c_size_t]


class CUmemcpyAttributes(Structure):
    _fields_ = (
        ("srcAccessOrder", c_int),
        ("srcLocHint", Location),
        ("dstLocHint", Location),
        ("flags", c_uint),
    )


class CUDA_MEMCPY2D(Structure):
    _fields_ = (
        *(
            field
            for end in ("src", "dst")
            for field in (
                (f"{end}XInBytes", c_size_t),
                (f"{end}Y", c_size_t),
                (f"{end}MemoryType", c_int),
                (f"{end}Host", c_void_p),
                (f"{end}Device", c_void_p),
                (f"{end}Array", c_void_p),
                (f"{end}Pitch", c_size_t),
            )
        ),
        ("WidthInBytes", c_size_t),
        ("Height", c_size_t),
    )


_SIZES = POINTER(c_size_t)
# Targets, sources, sizes and their count.
_COPIES = [POINTER(c_void_p), POINTER(c_void_p), _SIZES, c_size_t]
# A batch adds attributes, the first copy that each is for, and their count.
_BATCH = [*_COPIES, POINTER(CUmemcpyAttributes), _SIZES, c_size_t]
_RANGE = [c_void_p, c_size_t]


DECLARATIONS = [
    # Copies and memsets. HIP takes a copy's direction as an argument, and CUDA has a function for each.
    function("memcpy", [*_COPY, c_int], hip="hipMemcpy"),
    function("memcpy_async", [*_COPY, c_int, c_void_p], hip="hipMemcpyAsync"),
    constant("h2d", hip=("hipMemcpyHostToDevice", 1)),
    constant("d2h", hip=("hipMemcpyDeviceToHost", 2)),
    constant("d2d", hip=("hipMemcpyDeviceToDevice", 3)),
    function("memcpy.h2d", _COPY, cuda="cuMemcpyHtoD_v2"),
    function("memcpy.d2h", _COPY, cuda="cuMemcpyDtoH_v2"),
    function("memcpy.d2d", _COPY, cuda="cuMemcpyDtoD_v2"),
    function("memcpy_async.h2d", [*_COPY, c_void_p], cuda="cuMemcpyHtoDAsync_v2"),
    function("memcpy_async.d2h", [*_COPY, c_void_p], cuda="cuMemcpyDtoHAsync_v2"),
    function("memcpy_async.d2d", [*_COPY, c_void_p], cuda="cuMemcpyDtoDAsync_v2"),
    function("memset", [c_void_p, c_int, c_size_t], hip="hipMemset"),
    function("memset", [c_void_p, c_ubyte, c_size_t], cuda="cuMemsetD8_v2"),
    function("memset_async", [c_void_p, c_int, c_size_t, c_void_p], hip="hipMemsetAsync"),
    function("memset_async", [c_void_p, c_ubyte, c_size_t, c_void_p], cuda="cuMemsetD8Async"),
    # The target and its pitch, the source and its pitch, a row's bytes, and the number of rows.
    function("memcpy_rows", [*_RANGE, *_RANGE, c_size_t, c_size_t, c_int, c_void_p], hip="hipMemcpy2DAsync"),
    function("memcpy_rows", [POINTER(CUDA_MEMCPY2D), c_void_p], cuda="cuMemcpy2DAsync_v2"),
    # The peer calls name a device by its ordinal on HIP, and by its context on CUDA.
    function("memcpy_peer", _HIP_PEER_COPY, hip="hipMemcpyPeer"),
    function("memcpy_peer", _CUDA_PEER_COPY, cuda="cuMemcpyPeer"),
    function("memcpy_peer_async", [*_HIP_PEER_COPY, c_void_p], hip="hipMemcpyPeerAsync"),
    function("memcpy_peer_async", [*_CUDA_PEER_COPY, c_void_p], cuda="cuMemcpyPeerAsync"),
    function("peer_enable", [c_int, c_uint], hip="hipDeviceEnablePeerAccess"),
    function("peer_enable", [c_void_p, c_uint], cuda="cuCtxEnablePeerAccess"),
    function("peer_disable", [c_int], hip="hipDeviceDisablePeerAccess"),
    function("peer_disable", [c_void_p], cuda="cuCtxDisablePeerAccess"),
    function("peer_query", [POINTER(c_int), c_int, c_int], hip="hipDeviceCanAccessPeer", cuda="cuDeviceCanAccessPeer"),
    # Advice about managed memory, copies in batches, and single facts about a pointer.
    function(
        "memcpy_batch",
        [*_COPIES, c_void_p, _SIZES, c_size_t, _SIZES, c_void_p],
        hip="hipMemcpyBatchAsync",
        since={"hip": (7, 1)},
    ),
    # CUDA 13 no longer says which copy it refuses.
    function(
        "memcpy_batch",
        [*_BATCH, _SIZES, c_void_p],
        cuda="cuMemcpyBatchAsync",
        since={"cuda": (12, 8)},
        until={"cuda": (13, 0)},
    ),
    function("memcpy_batch.plain", [*_BATCH, c_void_p], cuda="cuMemcpyBatchAsync_v2", since={"cuda": (13, 0)}),
    constant("read_in_stream_order", cuda=("CU_MEMCPY_SRC_ACCESS_ORDER_STREAM", 1), since={"cuda": (12, 8)}),
    function("advise", [*_RANGE, c_int, c_int], hip="hipMemAdvise", cuda="cuMemAdvise", until={"cuda": (13, 0)}),
    function("advise.location", [*_RANGE, c_int, Location], cuda="cuMemAdvise_v2", since={"cuda": (13, 0)}),
    constant("set_read_mostly", hip=("hipMemAdviseSetReadMostly", 1), cuda=("CU_MEM_ADVISE_SET_READ_MOSTLY", 1)),
    function(
        "range_attribute",
        [POINTER(c_int), c_size_t, c_int, *_RANGE],
        hip="hipMemRangeGetAttribute",
        cuda="cuMemRangeGetAttribute",
    ),
    constant(
        "is_read_mostly", hip=("hipMemRangeAttributeReadMostly", 1), cuda=("CU_MEM_RANGE_ATTRIBUTE_READ_MOSTLY", 1)
    ),
    function("pointer_size", [c_void_p, POINTER(c_size_t)], hip="hipMemPtrGetInfo"),
    function("pointer_attribute.one", [c_void_p, c_int, c_void_p], hip="hipPointerGetAttribute"),
    constant(
        "pointer_buffer_id", hip=("HIP_POINTER_ATTRIBUTE_BUFFER_ID", 7), cuda=("CU_POINTER_ATTRIBUTE_BUFFER_ID", 7)
    ),
    constant(
        "pointer_range_start",
        hip=("HIP_POINTER_ATTRIBUTE_RANGE_START_ADDR", 11),
        cuda=("CU_POINTER_ATTRIBUTE_RANGE_START_ADDR", 11),
    ),
    constant(
        "pointer_range_size", hip=("HIP_POINTER_ATTRIBUTE_RANGE_SIZE", 12), cuda=("CU_POINTER_ATTRIBUTE_RANGE_SIZE", 12)
    ),
    function(
        "pointer_attributes",
        [c_uint, POINTER(c_int), POINTER(c_void_p), c_void_p],
        hip="hipDrvPointerGetAttributes",
        cuda="cuPointerGetAttributes",
    ),
    function("pointer_set", [c_void_p, c_int, c_void_p], hip="hipPointerSetAttribute", cuda="cuPointerSetAttribute"),
    constant(
        "pointer_synchronous",
        hip=("HIP_POINTER_ATTRIBUTE_SYNC_MEMOPS", 6),
        cuda=("CU_POINTER_ATTRIBUTE_SYNC_MEMOPS", 6),
    ),
]
