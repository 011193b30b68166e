"""The HSA runtime below HIP: agents, memory pools and dma-bufs. RCCL calls it for what HIP doesn't offer."""

from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_int, c_size_t, c_uint32, c_uint64, c_void_p
from enum import IntEnum
from functools import cache
from typing import Any

from hva.drivers.call_hooks import spared
from hva.drivers.gpu import libraries
from hva.drivers.gpu.hipcuda.driver import load as load_hip
from hva.drivers.gpu.hipcuda.driver import results_of
from hva.drivers.gpu.hipcuda.effects import lies
from hva.drivers.table import Entry, Table

HSA_AGENT_INFO_DEVICE = 17
HSA_DEVICE_TYPE_CPU = 0
HSA_DEVICE_TYPE_GPU = 1
HSA_AMD_MEMORY_POOL_INFO_SEGMENT = 0
HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS = 1
HSA_AMD_SEGMENT_GLOBAL = 0
HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_FINE_GRAINED = 2
HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED = 4
HSA_EXT_POINTER_TYPE_UNKNOWN = 0
HSA_EXT_POINTER_TYPE_HSA = 1
HSA_EXT_POINTER_TYPE_LOCKED = 2

HSA_AMD_DMABUF_MAPPING_TYPE_PCIE = 1
HSA_AMD_SYSTEM_INFO_DMABUF_SUPPORTED = 0x204


class Handle(Structure):
    """An agent or a pool."""

    c_name = "hsa_agent_t"
    _fields_ = (("handle", c_uint64),)


class hsa_amd_pointer_info_t(Structure):
    """HSA's record of a pointer. HSA fills no more than `size` says, so later releases' fields do no harm."""

    _fields_ = (
        ("size", c_uint32),
        ("type", c_int),
        ("agentBaseAddress", c_void_p),
        ("hostBaseAddress", c_void_p),
        ("sizeInBytes", c_size_t),
        ("userData", c_void_p),
        ("agentOwner", Handle),
        ("global_flags", c_uint32),
    )


Visitor = CFUNCTYPE(c_int, Handle, c_void_p)
_INFO = [Handle, c_int, POINTER(c_uint32)]
_LOCK = [c_void_p, c_size_t, POINTER(Handle), c_int, Handle, c_uint32, POINTER(c_void_p)]

AGENT_ENTRIES = [
    Entry("hsa_agents", "hsa_iterate_agents", [Visitor, c_void_p]),
    Entry("hsa_agent_info", "hsa_agent_get_info", _INFO),
    Entry("hsa_pools", "hsa_amd_agent_iterate_memory_pools", [Handle, Visitor, c_void_p]),
    Entry("hsa_pool_info", "hsa_amd_memory_pool_get_info", _INFO),
    Entry("hsa_lock", "hsa_amd_memory_lock_to_pool", _LOCK),
    Entry("hsa_unlock", "hsa_amd_memory_unlock", [c_void_p]),
    Entry("hsa_pointer_info", "hsa_amd_pointer_info", [c_void_p, POINTER(hsa_amd_pointer_info_t), *[c_void_p] * 3]),
]


class HsaStatus(IntEnum):
    SUCCESS = 0
    INFO_BREAK = 1
    ERROR = 0x1000
    ERROR_INVALID_ARGUMENT = 0x1001
    ERROR_INVALID_ALLOCATION = 0x1003
    ERROR_INVALID_AGENT = 0x1004
    ERROR_INVALID_REGION = 0x1005
    ERROR_OUT_OF_RESOURCES = 0x1008
    ERROR_RESOURCE_FREE = 0x100A
    ERROR_NOT_INITIALIZED = 0x100B

    __c_prefix__ = "HSA_STATUS_"


_EXPORT = [c_void_p, c_size_t, POINTER(c_int), POINTER(c_uint64)]

ENTRIES = [
    Entry("hsa_init", "hsa_init", []),
    Entry("hsa_system_flag", "hsa_system_get_info", [c_int, POINTER(c_bool)]),
    Entry("dmabuf_export.v1", "hsa_amd_portable_export_dmabuf", _EXPORT),
    Entry("dmabuf_export.v2", "hsa_amd_portable_export_dmabuf_v2", [*_EXPORT, c_uint64]),
    Entry("dmabuf_close", "hsa_amd_portable_close_dmabuf", [c_int]),
    *AGENT_ENTRIES,
]


def _error_name(code: int) -> str:
    return next((f"HSA_STATUS_{status.name}" for status in HsaStatus if status == code), f"HSA status {code:#x}")


class Hsa:
    def __init__(self, address_of: Callable[[str], int | None]) -> None:
        self.table = Table(ENTRIES, address_of, error_name=_error_name, injected_error=HsaStatus.ERROR)
        self.table.effects = lies(self.table, not_ready=HsaStatus.ERROR)

    def get(self, op: str, *args: Any) -> Any:
        """Makes a call with `OUT` results, as HIP's `Driver.get` does."""
        return results_of(self.table, op, args)


@cache
def load(backend: str) -> Hsa:
    """Returns the process's one runtime for `hip` or `sim-hip`. HSA counts its users, so HIP is undisturbed."""
    hsa = Hsa(load_hip(backend).address_of if backend == "sim-hip" else libraries.hsa().address_of)
    with spared():
        hsa.table.call("hsa_init")
    return hsa
