"""The functions and constants of nccl.h. RCCL has the same."""

from collections.abc import Callable
from ctypes import POINTER, Structure, c_char, c_int, c_size_t, c_void_p

from hva.drivers.collective.effects import data_effects
from hva.drivers.table import Entry, Table

RESULTS = (
    "ncclSuccess",
    "ncclUnhandledCudaError",
    "ncclSystemError",
    "ncclInternalError",
    "ncclInvalidArgument",
    "ncclInvalidUsage",
    "ncclRemoteError",
    "ncclInProgress",
)
CONSTANTS = {
    **{name: code for code, name in enumerate(RESULTS)},
    "ncclSum": 0,
    "ncclInt32": 2,
    "ncclFloat32": 7,
    "ncclBfloat16": 9,
    "NCCL_UNIQUE_ID_BYTES": 128,
    "NCCL_WIN_COLL_SYMMETRIC": 1,
}


class ncclUniqueId(Structure):
    _fields_ = (("internal", c_char * CONSTANTS["NCCL_UNIQUE_ID_BYTES"]),)


_COMM = _STREAM = c_void_p
# The source, the target, the count and the type.
_DATA = (c_void_p, c_void_p, c_size_t, c_int)
_MESSAGE = (c_void_p, c_size_t, c_int, c_int, _COMM, _STREAM)


def _grouped(op: str) -> list[Entry]:
    """Returns the calls of an operation that is a group of sends and receives. A fault on `op` meets them all."""
    return [
        Entry(f"{op}.send", "ncclSend", _MESSAGE),
        Entry(f"{op}.receive", "ncclRecv", _MESSAGE),
        Entry(f"{op}.end", "ncclGroupEnd", ()),
    ]


ENTRIES = (
    Entry("collective_version", "ncclGetVersion", (POINTER(c_int),)),
    Entry("unique_id", "ncclGetUniqueId", (POINTER(ncclUniqueId),)),
    Entry("comm_init", "ncclCommInitRank", (POINTER(_COMM), c_int, ncclUniqueId, c_int)),
    Entry("comm_count", "ncclCommCount", (_COMM, POINTER(c_int))),
    Entry("comm_rank", "ncclCommUserRank", (_COMM, POINTER(c_int))),
    Entry("comm_error", "ncclCommGetAsyncError", (_COMM, POINTER(c_int))),
    Entry("comm_abort", "ncclCommAbort", (_COMM,)),
    Entry("comm_destroy", "ncclCommDestroy", (_COMM,)),
    Entry("group_start", "ncclGroupStart", ()),
    Entry("all_reduce", "ncclAllReduce", (*_DATA, c_int, _COMM, _STREAM)),
    Entry("reduce_scatter", "ncclReduceScatter", (*_DATA, c_int, _COMM, _STREAM)),
    Entry("all_gather", "ncclAllGather", (*_DATA, _COMM, _STREAM)),
    Entry("broadcast", "ncclBroadcast", (*_DATA, c_int, _COMM, _STREAM)),
    # NCCL has it since 2.28, and RCCL has always had it under the other name.
    Entry("all_to_all", "ncclAlltoAll", (*_DATA, _COMM, _STREAM)),
    Entry("all_to_all.rccl", "ncclAllToAll", (*_DATA, _COMM, _STREAM)),
    *_grouped("all_to_all"),
    *_grouped("send_receive"),
    Entry("mem_alloc", "ncclMemAlloc", (POINTER(c_void_p), c_size_t)),
    Entry("mem_free", "ncclMemFree", (c_void_p,)),
    Entry("window_register", "ncclCommWindowRegister", (_COMM, c_void_p, c_size_t, POINTER(c_void_p), c_int)),
    Entry("window_deregister", "ncclCommWindowDeregister", (_COMM, c_void_p)),
)


def make_table(address_of: Callable[[str], int | None]) -> Table:
    table = Table(ENTRIES, address_of, error_name=_error_name, injected_error=CONSTANTS["ncclSystemError"])
    table.effects = data_effects()
    return table


def release_of(table: Table) -> tuple[int, int, int]:
    """Asks the library for its version. Up to 2.8 the code had one digit less."""
    table.call("collective_version", code := c_int())
    major, rest = divmod(code.value, 1000 if code.value < 10_000 else 10_000)
    return major, *divmod(rest, 100)


def _error_name(code: int) -> str:
    names = (*RESULTS, "ncclTimeout")  # Only newer headers have the last.
    return names[code] if 0 <= code < len(names) else f"ncclResult_t {code}"
