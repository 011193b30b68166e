"""Virtual memory: physical allocations, their mappings and shared handles, and multicast objects."""

from ctypes import POINTER, Structure, c_int, c_size_t, c_ubyte, c_uint, c_ulonglong, c_ushort, c_void_p
from typing import Any

from hva.drivers.gpu.tables._declare import Row, Versions, constant, function, struct

_SINCE: Versions = {"cuda": (12, 1)}


class Location(Structure):
    _fields_ = (("type", c_int), ("id", c_int))


class AllocationFlags(Structure):
    _fields_ = (("compressionType", c_ubyte), ("gpuDirectRDMACapable", c_ubyte), ("usage", c_ushort))


_PLACE = (("location", Location), ("win32HandleMetaData", c_void_p))


class hipMemAllocationProp(Structure):
    _fields_ = (("type", c_int), ("requestedHandleType", c_int), *_PLACE, ("allocFlags", AllocationFlags))


class CudaAllocationFlags(Structure):
    _fields_ = (*AllocationFlags._fields_, ("reserved", c_ubyte * 4))


class CUmemAllocationProp(Structure):
    _fields_ = (("type", c_int), ("requestedHandleTypes", c_int), *_PLACE, ("allocFlags", CudaAllocationFlags))


class hipMemAccessDesc(Structure):
    _fields_ = (("location", Location), ("flags", c_int))


class CUmemAccessDesc(Structure):
    _fields_ = hipMemAccessDesc._fields_


def _both(op: str, name: str, args: list[Any]) -> Row:
    return function(op, args, hip=f"hipMem{name}", cuda=f"cuMem{name}")


_HANDLE = POINTER(c_void_p)


class CUmulticastObjectProp(Structure):
    _fields_ = (("numDevices", c_uint), ("size", c_size_t), ("handleTypes", c_ulonglong), ("flags", c_ulonglong))


def _call(op: str, name: str, args: list[Any]) -> Row:
    return function(f"multicast_{op}", args, cuda=f"cuMulticast{name}", since=_SINCE)


DECLARATIONS = [
    # Virtual memory: physical allocations, the addresses that they are mapped at, and the handles that share them.
    struct("allocation", hip=hipMemAllocationProp, cuda=CUmemAllocationProp),
    struct("access", hip=hipMemAccessDesc, cuda=CUmemAccessDesc),
    # A `c_void_p` stands for a pointer to either vendor's struct.
    _both("vmm_granularity", "GetAllocationGranularity", [POINTER(c_size_t), c_void_p, c_int]),
    _both("vmm_create", "Create", [_HANDLE, c_size_t, c_void_p, c_ulonglong]),
    _both("vmm_release", "Release", [c_void_p]),
    _both("vmm_reserve", "AddressReserve", [POINTER(c_void_p), c_size_t, c_size_t, c_void_p, c_ulonglong]),
    _both("vmm_unreserve", "AddressFree", [c_void_p, c_size_t]),
    _both("vmm_map", "Map", [c_void_p, c_size_t, c_size_t, c_void_p, c_ulonglong]),
    _both("vmm_unmap", "Unmap", [c_void_p, c_size_t]),
    _both("vmm_set_access", "SetAccess", [c_void_p, c_size_t, c_void_p, c_size_t]),
    _both("vmm_get_access", "GetAccess", [POINTER(c_ulonglong), POINTER(Location), c_void_p]),
    _both("vmm_retain", "RetainAllocationHandle", [_HANDLE, c_void_p]),
    _both("vmm_properties", "GetAllocationPropertiesFromHandle", [c_void_p, c_void_p]),
    _both("vmm_export", "ExportToShareableHandle", [c_void_p, c_void_p, c_int, c_ulonglong]),
    _both("vmm_import", "ImportFromShareableHandle", [_HANDLE, c_void_p, c_int]),
    function(
        "dmabuf_export",
        [c_void_p, c_void_p, c_size_t, c_int, c_ulonglong],
        hip="hipMemGetHandleForAddressRange",
        cuda="cuMemGetHandleForAddressRange",
        since={"hip": (7, 0)},
    ),
    constant(
        "range_dmabuf",
        hip=("hipMemRangeHandleTypeDmaBufFd", 1),
        cuda=("CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD", 1),
        since={"hip": (7, 0)},
    ),
    constant("range_over_pcie", cuda=("CU_MEM_RANGE_FLAG_DMA_BUF_MAPPING_TYPE_PCIE", 1), since={"cuda": (12, 8)}),
    constant("allocation_pinned", hip=("hipMemAllocationTypePinned", 1), cuda=("CU_MEM_ALLOCATION_TYPE_PINNED", 1)),
    constant("allocation_uncached", hip=("hipMemAllocationTypeUncached", 0x40000000), since={"hip": (7, 0)}),
    constant("at_device", hip=("hipMemLocationTypeDevice", 1), cuda=("CU_MEM_LOCATION_TYPE_DEVICE", 1)),
    constant("at_host_numa", cuda=("CU_MEM_LOCATION_TYPE_HOST_NUMA", 3), since={"cuda": (12, 2)}),
    constant("share_none", hip=("hipMemHandleTypeNone", 0), cuda=("CU_MEM_HANDLE_TYPE_NONE", 0)),
    constant(
        "share_descriptor",
        hip=("hipMemHandleTypePosixFileDescriptor", 1),
        cuda=("CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR", 1),
    ),
    constant(
        "share_fabric",
        hip=("hipMemHandleTypeFabric", 8),
        cuda=("CU_MEM_HANDLE_TYPE_FABRIC", 8),
        since={"hip": (7, 14), "cuda": (12, 3)},
    ),
    constant("access_read", hip=("hipMemAccessFlagsProtRead", 1), cuda=("CU_MEM_ACCESS_FLAGS_PROT_READ", 1)),
    constant(
        "access_read_write", hip=("hipMemAccessFlagsProtReadWrite", 3), cuda=("CU_MEM_ACCESS_FLAGS_PROT_READWRITE", 3)
    ),
    constant(
        "granularity_minimum",
        hip=("hipMemAllocationGranularityMinimum", 0),
        cuda=("CU_MEM_ALLOC_GRANULARITY_MINIMUM", 0),
    ),
    constant(
        "granularity_recommended",
        hip=("hipMemAllocationGranularityRecommended", 1),
        cuda=("CU_MEM_ALLOC_GRANULARITY_RECOMMENDED", 1),
    ),
    constant(
        "has_vmm",
        hip=("hipDeviceAttributeVirtualMemoryManagementSupported", 89),
        cuda=("CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED", 102),
    ),
    constant("has_descriptor_handles", cuda=("CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED", 103)),
    constant(
        "has_dmabuf",
        hip=("hipDeviceAttributeDmaBufSupported", 93),
        cuda=("CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED", 124),
        since={"hip": (7, 12)},
    ),
    constant(
        "has_host_dmabuf", cuda=("CU_DEVICE_ATTRIBUTE_HOST_ALLOC_DMA_BUF_SUPPORTED", 146), since={"cuda": (13, 0)}
    ),
    constant(
        "has_rdma_vmm",
        hip=("hipDeviceAttributeGPUDirectRDMAWithHipVMMSupported", 94),
        cuda=("CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED", 110),
        since={"hip": (7, 13)},
    ),
    constant(
        "has_fabric_handles",
        hip=("hipDeviceAttributeHandleTypeFabricSupported", 95),
        cuda=("CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_FABRIC_SUPPORTED", 128),
        since={"hip": (7, 14), "cuda": (12, 3)},
    ),
    constant(
        "has_host_numa_vmm",
        cuda=("CU_DEVICE_ATTRIBUTE_HOST_NUMA_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED", 141),
        since={"cuda": (12, 9)},
    ),
    constant("shares_host_page_tables", cuda=("CU_DEVICE_ATTRIBUTE_PAGEABLE_MEMORY_ACCESS_USES_HOST_PAGE_TABLES", 100)),
    constant("out_of_memory", hip=("hipErrorOutOfMemory", 2), cuda=("CUDA_ERROR_OUT_OF_MEMORY", 2)),
    constant("not_permitted", cuda=("CUDA_ERROR_NOT_PERMITTED", 800)),
    constant("not_supported", hip=("hipErrorNotSupported", 801), cuda=("CUDA_ERROR_NOT_SUPPORTED", 801)),
    # Multicast objects, which only CUDA has.
    struct("multicast", cuda=CUmulticastObjectProp, since=_SINCE),
    _call("granularity", "GetGranularity", [POINTER(c_size_t), POINTER(CUmulticastObjectProp), c_int]),
    _call("create", "Create", [POINTER(c_void_p), POINTER(CUmulticastObjectProp)]),
    _call("add", "AddDevice", [c_void_p, c_int]),
    _call("bind.memory", "BindMem", [c_void_p, c_size_t, c_void_p, c_size_t, c_size_t, c_ulonglong]),
    _call("bind.address", "BindAddr", [c_void_p, c_size_t, c_void_p, c_size_t, c_ulonglong]),
    _call("unbind", "Unbind", [c_void_p, c_int, c_size_t, c_size_t]),
    constant("multicast_minimum", cuda=("CU_MULTICAST_GRANULARITY_MINIMUM", 0), since=_SINCE),
    constant("has_multicast", cuda=("CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED", 132), since=_SINCE),
]
