"""Graphs, stream capture and user objects.

CUDA 13 gave four calls an argument for the edges' data. Its form of each has the suffix `.data`.
"""

from ctypes import POINTER, Structure, c_int, c_size_t, c_uint, c_ulonglong, c_void_p
from typing import Any

from hva.drivers.gpu.tables._declare import Row, constant, function, struct
from hva.drivers.gpu.tables.launches import SHAPE, dim3
from hva.drivers.gpu.tables.streams import HostFunction


class hipHostNodeParams(Structure):
    _fields_ = (("fn", HostFunction), ("userData", c_void_p))


class CUDA_HOST_NODE_PARAMS(Structure):
    _fields_ = hipHostNodeParams._fields_


class hipKernelNodeParams(Structure):
    _fields_ = (
        ("blockDim", dim3),
        ("extra", c_void_p),
        ("func", c_void_p),
        ("gridDim", dim3),
        ("kernelParams", c_void_p),
        ("sharedMemBytes", c_uint),
    )


class CUDA_KERNEL_NODE_PARAMS(Structure):
    _fields_ = (
        ("func", c_void_p),
        *SHAPE,
        ("sharedMemBytes", c_uint),
        ("kernelParams", c_void_p),
        ("extra", c_void_p),
        ("kern", c_void_p),
        ("ctx", c_void_p),
    )


def _revised(op: str, before: list[Any], after: list[Any], *, hip: str, cuda: str, cuda_13: str) -> list[Row]:
    """Declares both forms of a call. CUDA 13's takes the edges' data between the arguments `before` and `after`."""
    return [
        function(op, [*before, *after], hip=hip, cuda=cuda, until={"cuda": (13, 0)}),
        function(f"{op}.data", [*before, c_void_p, *after], cuda=cuda_13, since={"cuda": (13, 0)}),
    ]


_HANDLES = POINTER(c_void_p)
# The new node, its graph, and what it depends on.
_NODE = [_HANDLES, c_void_p, _HANDLES, c_size_t]

DECLARATIONS = [
    function("capture_begin", [c_void_p, c_int], hip="hipStreamBeginCapture", cuda="cuStreamBeginCapture_v2"),
    function("capture_end", [c_void_p, _HANDLES], hip="hipStreamEndCapture", cuda="cuStreamEndCapture"),
    function("capture_status", [c_void_p, POINTER(c_int)], hip="hipStreamIsCapturing", cuda="cuStreamIsCapturing"),
    constant("not_capturing", hip=("hipStreamCaptureStatusNone", 0), cuda=("CU_STREAM_CAPTURE_STATUS_NONE", 0)),
    constant("capturing", hip=("hipStreamCaptureStatusActive", 1), cuda=("CU_STREAM_CAPTURE_STATUS_ACTIVE", 1)),
    *_revised(
        "capture_info",
        [c_void_p, POINTER(c_int), POINTER(c_ulonglong), _HANDLES, _HANDLES],
        [POINTER(c_size_t)],
        hip="hipStreamGetCaptureInfo_v2",
        cuda="cuStreamGetCaptureInfo_v2",
        cuda_13="cuStreamGetCaptureInfo_v3",
    ),
    *_revised(
        "capture_update",
        [c_void_p, _HANDLES],
        [c_size_t, c_uint],
        hip="hipStreamUpdateCaptureDependencies",
        cuda="cuStreamUpdateCaptureDependencies",
        cuda_13="cuStreamUpdateCaptureDependencies_v2",
    ),
    constant(
        "set_dependencies", hip=("hipStreamSetCaptureDependencies", 1), cuda=("CU_STREAM_SET_CAPTURE_DEPENDENCIES", 1)
    ),
    *_revised(
        "graph_add_edges",
        [c_void_p, _HANDLES, _HANDLES],
        [c_size_t],
        hip="hipGraphAddDependencies",
        cuda="cuGraphAddDependencies",
        cuda_13="cuGraphAddDependencies_v2",
    ),
    *_revised(
        "graph_edges",
        [c_void_p, _HANDLES, _HANDLES],
        [POINTER(c_size_t)],
        hip="hipGraphGetEdges",
        cuda="cuGraphGetEdges",
        cuda_13="cuGraphGetEdges_v2",
    ),
    function("graph_create", [_HANDLES, c_uint], hip="hipGraphCreate", cuda="cuGraphCreate"),
    function("graph_destroy", [c_void_p], hip="hipGraphDestroy", cuda="cuGraphDestroy"),
    function(
        "graph_add_record", [*_NODE, c_void_p], hip="hipGraphAddEventRecordNode", cuda="cuGraphAddEventRecordNode"
    ),
    function("graph_add_wait", [*_NODE, c_void_p], hip="hipGraphAddEventWaitNode", cuda="cuGraphAddEventWaitNode"),
    struct("host_node", hip=hipHostNodeParams, cuda=CUDA_HOST_NODE_PARAMS),
    function("graph_add_host", [*_NODE, POINTER(hipHostNodeParams)], hip="hipGraphAddHostNode"),
    function("graph_add_host", [*_NODE, POINTER(CUDA_HOST_NODE_PARAMS)], cuda="cuGraphAddHostNode"),
    function("graph_add_kernel", [*_NODE, POINTER(hipKernelNodeParams)], hip="hipGraphAddKernelNode"),
    function("graph_add_kernel", [*_NODE, POINTER(CUDA_KERNEL_NODE_PARAMS)], cuda="cuGraphAddKernelNode_v2"),
    function(
        "graph_instantiate",
        [_HANDLES, c_void_p, c_ulonglong],
        hip="hipGraphInstantiateWithFlags",
        cuda="cuGraphInstantiateWithFlags",
    ),
    function("graph_launch", [c_void_p, c_void_p], hip="hipGraphLaunch", cuda="cuGraphLaunch"),
    function("executable_destroy", [c_void_p], hip="hipGraphExecDestroy", cuda="cuGraphExecDestroy"),
    function(
        "object_create",
        [_HANDLES, c_void_p, HostFunction, c_uint, c_uint],
        hip="hipUserObjectCreate",
        cuda="cuUserObjectCreate",
    ),
    function("object_release", [c_void_p, c_uint], hip="hipUserObjectRelease", cuda="cuUserObjectRelease"),
    constant("object_no_sync", hip=("hipUserObjectNoDestructorSync", 1), cuda=("CU_USER_OBJECT_NO_DESTRUCTOR_SYNC", 1)),
    function(
        "graph_retain_object",
        [c_void_p, c_void_p, c_uint, c_uint],
        hip="hipGraphRetainUserObject",
        cuda="cuGraphRetainUserObject",
    ),
    constant("object_move", hip=("hipGraphUserObjectMove", 1), cuda=("CU_GRAPH_USER_OBJECT_MOVE", 1)),
]
