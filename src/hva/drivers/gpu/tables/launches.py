"""The other ways to launch a kernel, and what can be asked about one.

HIP's launches take a kernel's host symbol (see `modules.py`) where CUDA's take a function.
"""

from ctypes import POINTER, Structure, Union, c_char, c_int, c_size_t, c_uint, c_void_p

from hva.drivers.gpu.tables._declare import Versions, constant, function, struct

_EXTENDED: Versions = {"hip": (7, 0)}


class dim3(Structure):
    _fields_ = (("x", c_uint), ("y", c_uint), ("z", c_uint))


class hipLaunchAttributeValue(Union):
    _fields_ = (("pad", c_char * 64), ("cooperative", c_int), ("_alignment", c_void_p))


class CUlaunchAttributeValue(Union):
    _fields_ = (*hipLaunchAttributeValue._fields_, ("clusterDim", c_uint * 3))


class hipLaunchAttribute(Structure):
    _fields_ = (("id", c_int), ("value", hipLaunchAttributeValue))


class CUlaunchAttribute(Structure):
    _fields_ = (("id", c_int), ("value", CUlaunchAttributeValue))


# CUDA spells a grid and a block out.
SHAPE = tuple((f"{what}Dim{axis}", c_uint) for what in ("grid", "block") for axis in "XYZ")


class hipLaunchConfig_t(Structure):
    _fields_ = (
        ("gridDim", dim3),
        ("blockDim", dim3),
        ("dynamicSmemBytes", c_size_t),
        ("stream", c_void_p),
        ("attrs", POINTER(hipLaunchAttribute)),
        ("numAttrs", c_uint),
    )


class CUlaunchConfig(Structure):
    _fields_ = (
        *SHAPE,
        ("sharedMemBytes", c_uint),
        ("hStream", c_void_p),
        ("attrs", POINTER(CUlaunchAttribute)),
        ("numAttrs", c_uint),
    )


class hipFuncAttributes(Structure):
    _fields_ = (
        ("binaryVersion", c_int),
        ("cacheModeCA", c_int),
        ("constSizeBytes", c_size_t),
        ("localSizeBytes", c_size_t),
        ("maxDynamicSharedSizeBytes", c_int),
        ("maxThreadsPerBlock", c_int),
        ("numRegs", c_int),
        ("preferredShmemCarveout", c_int),
        ("ptxVersion", c_int),
        ("sharedSizeBytes", c_size_t),
    )


_ARGS = POINTER(c_void_p)
_BY_SYMBOL = [c_void_p, dim3, dim3, _ARGS]
_SUGGESTION = [POINTER(c_int), POINTER(c_int), c_void_p]

DECLARATIONS = [
    function("launch.symbol", [*_BY_SYMBOL, c_size_t, c_void_p], hip="hipLaunchKernel"),
    function("launch.events", [*_BY_SYMBOL, c_size_t, c_void_p, c_void_p, c_void_p, c_int], hip="hipExtLaunchKernel"),
    function("launch.cooperative", [*_BY_SYMBOL, c_uint, c_void_p], hip="hipLaunchCooperativeKernel"),
    function("launch.cooperative", [c_void_p, *[c_uint] * 7, c_void_p, _ARGS], cuda="cuLaunchCooperativeKernel"),
    function(
        "launch.extended", [POINTER(hipLaunchConfig_t), c_void_p, _ARGS], hip="hipLaunchKernelExC", since=_EXTENDED
    ),
    function("launch.extended", [POINTER(CUlaunchConfig), c_void_p, _ARGS, _ARGS], cuda="cuLaunchKernelEx"),
    struct("launch_attribute", hip=hipLaunchAttribute, cuda=CUlaunchAttribute, since=_EXTENDED),
    constant(
        "launch_cooperative",
        hip=("hipLaunchAttributeCooperative", 2),
        cuda=("CU_LAUNCH_ATTRIBUTE_COOPERATIVE", 2),
        since=_EXTENDED,
    ),
    constant("launch_cluster", cuda=("CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION", 4)),
    constant("launch_early", cuda=("CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION", 6)),
    constant(
        "can_cooperate",
        hip=("hipDeviceAttributeCooperativeLaunch", 10),
        cuda=("CU_DEVICE_ATTRIBUTE_COOPERATIVE_LAUNCH", 95),
    ),
    constant("can_cluster", cuda=("CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH", 120)),
    constant(
        "grid_too_large",
        hip=("hipErrorCooperativeLaunchTooLarge", 720),
        cuda=("CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE", 720),
    ),
    function("function_attributes", [POINTER(hipFuncAttributes), c_void_p], hip="hipFuncGetAttributes"),
    constant(
        "function_max_block",
        hip=("HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK", 0),
        cuda=("CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK", 0),
    ),
    function("occupancy_block", [*_SUGGESTION, c_size_t, c_int], hip="hipModuleOccupancyMaxPotentialBlockSize"),
    function("occupancy_block", [*_SUGGESTION, c_void_p, c_size_t, c_int], cuda="cuOccupancyMaxPotentialBlockSize"),
    function(
        "occupancy_resident",
        [POINTER(c_int), c_void_p, c_int, c_size_t],
        hip="hipModuleOccupancyMaxActiveBlocksPerMultiprocessor",
        cuda="cuOccupancyMaxActiveBlocksPerMultiprocessor",
    ),
    constant(
        "threads_per_unit",
        hip=("hipDeviceAttributeMaxThreadsPerMultiProcessor", 57),
        cuda=("CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR", 39),
    ),
]
