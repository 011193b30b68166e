"""Memory: allocation, pools, pointers and IPC handles."""

from ctypes import POINTER, Structure, c_int, c_size_t, c_ubyte, c_uint, c_uint64, c_void_p

from hva.drivers.gpu.tables._declare import constant, function, struct
from hva.drivers.gpu.tables.virtual import Location


class hipPointerAttribute_t(Structure):
    _fields_ = (
        ("type", c_int),
        ("device", c_int),
        ("devicePointer", c_void_p),
        ("hostPointer", c_void_p),
        ("isManaged", c_int),
        ("allocationFlags", c_uint),
    )


class hipMemPoolProps(Structure):
    # Later versions name parts of the last field. Zero is the default of each.
    _fields_ = (
        ("allocType", c_int),
        ("handleTypes", c_int),
        ("location", Location),
        ("win32SecurityAttributes", c_void_p),
        ("_reserved", c_ubyte * 64),
    )


class CUmemPoolProps(Structure):
    _fields_ = hipMemPoolProps._fields_


_ALLOC = [POINTER(c_void_p), c_size_t]
_ATTRIBUTE = [c_void_p, c_int, POINTER(c_uint64)]


class hipIpcMemHandle_t(Structure):
    _fields_ = (("reserved", c_ubyte * 64),)


class CUipcMemHandle(Structure):
    _fields_ = hipIpcMemHandle_t._fields_


DECLARATIONS = [
    # Allocation, and what the driver knows of a pointer.
    function("alloc", [POINTER(c_void_p), c_size_t], hip="hipMalloc", cuda="cuMemAlloc_v2"),
    function("free", [c_void_p], hip="hipFree", cuda="cuMemFree_v2"),
    function("memory_info", [POINTER(c_size_t), POINTER(c_size_t)], hip="hipMemGetInfo", cuda="cuMemGetInfo_v2"),
    function("alloc_managed", [POINTER(c_void_p), c_size_t, c_uint], hip="hipMallocManaged", cuda="cuMemAllocManaged"),
    constant("attach_global", hip=("hipMemAttachGlobal", 1), cuda=("CU_MEM_ATTACH_GLOBAL", 1)),
    function("alloc_pinned", [POINTER(c_void_p), c_size_t, c_uint], hip="hipHostMalloc", cuda="cuMemHostAlloc"),
    function("free_pinned", [c_void_p], hip="hipHostFree", cuda="cuMemFreeHost"),
    constant("pinned_portable", hip=("hipHostMallocPortable", 1), cuda=("CU_MEMHOSTALLOC_PORTABLE", 1)),
    constant("pinned_mapped", hip=("hipHostMallocMapped", 2), cuda=("CU_MEMHOSTALLOC_DEVICEMAP", 2)),
    constant("pinned_uncached", hip=("hipHostMallocUncached", 0x10000000), since={"hip": (7, 0)}),
    function("host_register", [c_void_p, c_size_t, c_uint], hip="hipHostRegister", cuda="cuMemHostRegister_v2"),
    function("host_unregister", [c_void_p], hip="hipHostUnregister", cuda="cuMemHostUnregister"),
    constant("register_portable", hip=("hipHostRegisterPortable", 1), cuda=("CU_MEMHOSTREGISTER_PORTABLE", 1)),
    constant("register_mapped", hip=("hipHostRegisterMapped", 2), cuda=("CU_MEMHOSTREGISTER_DEVICEMAP", 2)),
    constant("register_uncached", hip=("hipExtHostRegisterUncached", 0x80000000), since={"hip": (7, 0)}),
    function(
        "device_address",
        [POINTER(c_void_p), c_void_p, c_uint],
        hip="hipHostGetDevicePointer",
        cuda="cuMemHostGetDevicePointer_v2",
    ),
    function(
        "address_range",
        [POINTER(c_void_p), POINTER(c_size_t), c_void_p],
        hip="hipMemGetAddressRange",
        cuda="cuMemGetAddressRange_v2",
    ),
    struct("pointer_attributes", hip=hipPointerAttribute_t),
    function("pointer_attribute", [POINTER(hipPointerAttribute_t), c_void_p], hip="hipPointerGetAttributes"),
    function("pointer_attribute", [c_void_p, c_int, c_void_p], cuda="cuPointerGetAttribute"),
    constant(
        "pointer_memory_type",
        hip=("HIP_POINTER_ATTRIBUTE_MEMORY_TYPE", 2),
        cuda=("CU_POINTER_ATTRIBUTE_MEMORY_TYPE", 2),
    ),
    constant(
        "pointer_device",
        hip=("HIP_POINTER_ATTRIBUTE_DEVICE_ORDINAL", 9),
        cuda=("CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL", 9),
    ),
    constant("host_memory", hip=("hipMemoryTypeHost", 1), cuda=("CU_MEMORYTYPE_HOST", 1)),
    constant("device_memory", hip=("hipMemoryTypeDevice", 2), cuda=("CU_MEMORYTYPE_DEVICE", 2)),
    # The kinds of pinned memory that a NIC may be given, and whether a GPU lets a NIC into its own.
    constant("pinned_write_combined", hip=("hipHostMallocWriteCombined", 4), cuda=("CU_MEMHOSTALLOC_WRITECOMBINED", 4)),
    constant("pinned_coherent", hip=("hipHostMallocCoherent", 0x40000000)),
    constant("pinned_noncoherent", hip=("hipHostMallocNonCoherent", 0x80000000)),
    constant("has_gpudirect", cuda=("CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED", 116)),
    # The flush that makes a NIC's writes visible to the GPU.
    function("flush_remote_writes", [c_int, c_int], cuda="cuFlushGPUDirectRDMAWrites"),
    constant("flush_options", cuda=("CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS", 117)),
    constant("flush_by_host", cuda=("CU_FLUSH_GPU_DIRECT_RDMA_WRITES_OPTION_HOST", 1)),
    constant("flush_current_context", cuda=("CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TARGET_CURRENT_CTX", 0)),
    constant("flush_to_owner", cuda=("CU_FLUSH_GPU_DIRECT_RDMA_WRITES_TO_OWNER", 100)),
    # Stream-ordered allocation, its pools, and HIP's special kinds of device memory.
    function("alloc_async", [*_ALLOC, c_void_p], hip="hipMallocAsync", cuda="cuMemAllocAsync"),
    function("free_async", [c_void_p, c_void_p], hip="hipFreeAsync", cuda="cuMemFreeAsync"),
    struct("pool", hip=hipMemPoolProps, cuda=CUmemPoolProps),
    function("pool_create", [POINTER(c_void_p), c_void_p], hip="hipMemPoolCreate", cuda="cuMemPoolCreate"),
    function("pool_destroy", [c_void_p], hip="hipMemPoolDestroy", cuda="cuMemPoolDestroy"),
    function(
        "pool_default", [POINTER(c_void_p), c_int], hip="hipDeviceGetDefaultMemPool", cuda="cuDeviceGetDefaultMemPool"
    ),
    function("pool_alloc", [*_ALLOC, c_void_p, c_void_p], hip="hipMallocFromPoolAsync", cuda="cuMemAllocFromPoolAsync"),
    function("pool_set", _ATTRIBUTE, hip="hipMemPoolSetAttribute", cuda="cuMemPoolSetAttribute"),
    function("pool_get", _ATTRIBUTE, hip="hipMemPoolGetAttribute", cuda="cuMemPoolGetAttribute"),
    function("pool_trim", [c_void_p, c_size_t], hip="hipMemPoolTrimTo", cuda="cuMemPoolTrimTo"),
    constant(
        "pool_release_threshold",
        hip=("hipMemPoolAttrReleaseThreshold", 4),
        cuda=("CU_MEMPOOL_ATTR_RELEASE_THRESHOLD", 4),
    ),
    constant("pool_used", hip=("hipMemPoolAttrUsedMemCurrent", 7), cuda=("CU_MEMPOOL_ATTR_USED_MEM_CURRENT", 7)),
    constant(
        "has_pools",
        hip=("hipDeviceAttributeMemoryPoolsSupported", 88),
        cuda=("CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED", 115),
    ),
    function("alloc_flagged", [*_ALLOC, c_uint], hip="hipExtMallocWithFlags"),
    constant("fine_grained", hip=("hipDeviceMallocFinegrained", 1)),
    constant("uncached", hip=("hipDeviceMallocUncached", 3)),
    constant("has_large_bar", hip=("hipDeviceAttributeIsLargeBar", 10011)),
    constant("has_fine_grain", hip=("hipDeviceAttributeFineGrainSupport", 10016)),
    # The IPC handles that share an ordinary allocation with another process.
    struct("ipc_handle", hip=hipIpcMemHandle_t, cuda=CUipcMemHandle),
    function("ipc_export", [POINTER(hipIpcMemHandle_t), c_void_p], hip="hipIpcGetMemHandle"),
    function("ipc_export", [POINTER(CUipcMemHandle), c_void_p], cuda="cuIpcGetMemHandle"),
    function("ipc_open", [POINTER(c_void_p), hipIpcMemHandle_t, c_uint], hip="hipIpcOpenMemHandle"),
    function("ipc_open", [POINTER(c_void_p), CUipcMemHandle, c_uint], cuda="cuIpcOpenMemHandle_v2"),
    function("ipc_close", [c_void_p], hip="hipIpcCloseMemHandle", cuda="cuIpcCloseMemHandle"),
    constant(
        "ipc_enable_peer", hip=("hipIpcMemLazyEnablePeerAccess", 1), cuda=("CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS", 1)
    ),
    constant("compute_mode", cuda=("CU_DEVICE_ATTRIBUTE_COMPUTE_MODE", 20)),
    constant("one_process_only", cuda=("CU_COMPUTEMODE_EXCLUSIVE_PROCESS", 3)),
]
