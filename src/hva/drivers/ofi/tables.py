"""The functions of libfabric. It exports a few; the rest are inline, and go through their object's operations."""

import ctypes
import errno
import os
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_ssize_t, c_uint32, c_uint64, c_void_p
from typing import Any, NamedTuple

from hva.drivers.call_hooks import CALL_HOOKS
from hva.drivers.library import Library, variable_set
from hva.drivers.ofi import structs as s
from hva.drivers.ofi.constants import FI_PROV_ATTR_ONLY, Error, error_name
from hva.drivers.ofi.effects import EFFECTS
from hva.drivers.table import Convention, Entry, Infallible, Retry, Table


class _Negated(Convention):
    """The convention of a count, or a negated error. Those in `answers` are no failures."""

    def __init__(self, ctype: Any, answers: Sequence[int] = ()) -> None:
        self.ctype, self._answers = ctype, answers

    def code(self, result: Any, args: Sequence[Any]) -> int:
        return 0 if -result in self._answers else max(0, -int(result))

    def feign(self, code: int, args: Sequence[Any]) -> Any:
        return -code


class _Allocated(Convention):
    ctype = c_void_p

    def code(self, result: Any, args: Sequence[Any]) -> int:
        return 0 if result else errno.ENOMEM

    def feign(self, code: int, args: Sequence[Any]) -> Any:
        return None


_STATUS, _POSTED = _Negated(c_int), _Negated(c_ssize_t)
_POLLED = _Negated(c_ssize_t, (errno.EAGAIN, Error.EAVAIL))
_WAITED = _Negated(c_int, (errno.ETIMEDOUT, errno.EINTR, Error.EAVAIL))
_P, _OUT, _U64 = c_void_p, POINTER(c_void_p), c_uint64
# An endpoint, and a buffer with its length and descriptor.
_DATA = [_P, _P, c_size_t, _P]
# An endpoint and its atomic request; and further operands, with their descriptors and their number.
_ATOMIC, _OPERANDS = [_P, POINTER(s.MsgAtomic)], [POINTER(s.Ioc), _OUT, c_size_t]

_EXPORTED = [
    Entry("version", "fi_version", [], Infallible(c_uint32)),
    Entry("strerror", "fi_strerror", [c_int], Infallible(c_char_p)),
    Entry("getinfo", "fi_getinfo", [c_uint32, c_char_p, c_char_p, _U64, POINTER(s.Info), _OUT], _STATUS),
    Entry("dupinfo", "fi_dupinfo", [POINTER(s.Info)], _Allocated()),
    Entry("allocinfo", "fi_allocinfo", [POINTER(s.Info)], _Allocated()),
    Entry("freeinfo", "fi_freeinfo", [POINTER(s.Info)], Infallible(None)),
    Entry("getparams", "fi_getparams", [POINTER(POINTER(s.Param)), POINTER(c_int)], _STATUS),
    Entry("freeparams", "fi_freeparams", [POINTER(s.Param)], Infallible(None)),
    Entry("fabric", "fi_fabric", [POINTER(s.FabricAttr), _OUT, _P], _STATUS),
]


class Inline(NamedTuple):
    """An inline function: the object that is its first argument, and the operation of it that the function calls."""

    owner: Any
    ops: str
    slot: str
    args: Sequence[Any]
    returns: Convention = _STATUS


_CLOSE = Inline(s.Fid, "ops", "close", [_P])
_BIND = Inline(s.Fid, "ops", "bind", [_P, _P, _U64])
_CONTROL = Inline(s.Fid, "ops", "control", [_P, c_int, _P])
INLINE = {
    **{f"close.{kind}": _CLOSE for kind in ("fabric", "domain", "av", "cq", "cntr", "endpoint", "mr")},
    "ep_bind": _BIND,
    "mr_bind": _BIND,
    "enable": _CONTROL,
    "mr_enable": _CONTROL,
    "open_ops": Inline(s.Fid, "ops", "ops_open", [_P, c_char_p, _U64, _OUT, _P]),
    "domain": Inline(s.FidFabric, "ops", "domain", [_P, POINTER(s.Info), _OUT, _P]),
    "av_open": Inline(s.FidDomain, "ops", "av_open", [_P, POINTER(s.AvAttr), _OUT, _P]),
    "cq_open": Inline(s.FidDomain, "ops", "cq_open", [_P, POINTER(s.CqAttr), _OUT, _P]),
    "endpoint": Inline(s.FidDomain, "ops", "endpoint", [_P, POINTER(s.Info), _OUT, _P]),
    "cntr_open": Inline(s.FidDomain, "ops", "cntr_open", [_P, POINTER(s.CntrAttr), _OUT, _P]),
    "query_atomic": Inline(s.FidDomain, "ops", "query_atomic", [_P, c_int, c_int, POINTER(s.AtomicAttr), _U64]),
    "mr_reg": Inline(s.FidDomain, "mr", "reg", [_P, _P, c_size_t, _U64, _U64, _U64, _U64, _OUT, _P]),
    "mr_regattr": Inline(s.FidDomain, "mr", "regattr", [_P, POINTER(s.MrAttr), _U64, _OUT]),
    "av_insert": Inline(s.FidAv, "ops", "insert", [_P, _P, c_size_t, POINTER(_U64), _U64, _P]),
    "cq_read": Inline(s.FidCq, "ops", "read", [_P, _P, c_size_t], _POLLED),
    "cq_readfrom": Inline(s.FidCq, "ops", "readfrom", [_P, _P, c_size_t, POINTER(_U64)], _POLLED),
    "cq_readerr": Inline(s.FidCq, "ops", "readerr", [_P, POINTER(s.CqErrEntry), _U64], _POLLED),
    "cq_strerror": Inline(s.FidCq, "ops", "strerror", [_P, c_int, _P, _P, c_size_t], Infallible(c_char_p)),
    "cntr_read": Inline(s.FidCntr, "ops", "read", [_P], Infallible(_U64)),
    "cntr_readerr": Inline(s.FidCntr, "ops", "readerr", [_P], Infallible(_U64)),
    "cntr_wait": Inline(s.FidCntr, "ops", "wait", [_P, _U64, c_int], _WAITED),
    "cancel": Inline(s.FidEp, "ops", "cancel", [_P, _P], _POSTED),
    "getopt": Inline(s.FidEp, "ops", "getopt", [_P, c_int, c_int, _P, POINTER(c_size_t)]),
    "setopt": Inline(s.FidEp, "ops", "setopt", [_P, c_int, c_int, _P, c_size_t]),
    "getname": Inline(s.FidEp, "cm", "getname", [_P, _P, POINTER(c_size_t)]),
    "send": Inline(s.FidEp, "msg", "send", [*_DATA, _U64, _P], _POSTED),
    "recv": Inline(s.FidEp, "msg", "recv", [*_DATA, _U64, _P], _POSTED),
    "sendmsg": Inline(s.FidEp, "msg", "sendmsg", [_P, POINTER(s.Msg), _U64], _POSTED),
    "recvmsg": Inline(s.FidEp, "msg", "recvmsg", [_P, POINTER(s.Msg), _U64], _POSTED),
    "tsend": Inline(s.FidEp, "tagged", "send", [*_DATA, _U64, _U64, _P], _POSTED),
    "trecv": Inline(s.FidEp, "tagged", "recv", [*_DATA, _U64, _U64, _U64, _P], _POSTED),
    "read": Inline(s.FidEp, "rma", "read", [*_DATA, _U64, _U64, _U64, _P], _POSTED),
    "readmsg": Inline(s.FidEp, "rma", "readmsg", [_P, POINTER(s.MsgRma), _U64], _POSTED),
    "write": Inline(s.FidEp, "rma", "write", [*_DATA, _U64, _U64, _U64, _P], _POSTED),
    "writedata": Inline(s.FidEp, "rma", "writedata", [*_DATA, _U64, _U64, _U64, _U64, _P], _POSTED),
    "writemsg": Inline(s.FidEp, "rma", "writemsg", [_P, POINTER(s.MsgRma), _U64], _POSTED),
    "atomicmsg": Inline(s.FidEp, "atomic", "writemsg", [*_ATOMIC, _U64], _POSTED),
    "fetch_atomicmsg": Inline(s.FidEp, "atomic", "readwritemsg", [*_ATOMIC, *_OPERANDS, _U64], _POSTED),
    "compare_atomicmsg": Inline(s.FidEp, "atomic", "compwritemsg", [*_ATOMIC, *_OPERANDS, *_OPERANDS, _U64], _POSTED),
}
# The inline functions that only read a field of an FidMr.
MR_FIELDS = {"fi_mr_desc": "mem_desc", "fi_mr_key": "key"}

LIBFABRIC = Library(["libfabric.so.1"], "HVA_LIBFABRIC_LIBRARY")


def _address_of(symbol: str) -> int | None:
    # The PSM libraries, which many builds link, would take over the signals and leave files in the working folder.
    with variable_set("IPATH_NO_BACKTRACE", "1"), variable_set("HFI_NO_BACKTRACE", "1"):
        return LIBFABRIC.address_of("fi_dupinfo" if symbol == "fi_allocinfo" else symbol)


OFI = Table(
    [*_EXPORTED, *(Entry(op, f"fi_{op.partition('.')[0]}", each.args, each.returns) for op, each in INLINE.items())],
    _address_of,
    error_name=error_name,
    injected_error=errno.EIO,
)
OFI.effects = EFFECTS


def initialize() -> None:
    """Has libfabric load its providers, which read their settings once, now."""
    # The plugin sets the first. The second keeps EFA's data on the NIC where no endpoint option does.
    with (
        variable_set("FI_EFA_FORK_SAFE", os.environ.get("FI_EFA_FORK_SAFE", "1")),
        variable_set("FI_EFA_ENABLE_SHM_TRANSFER", "0"),
    ):
        if not OFI.attempt("getinfo", OFI.call("version"), None, None, FI_PROV_ATTR_ONLY, None, head := c_void_p()):
            OFI.call("freeinfo", ctypes.cast(head, POINTER(s.Info)))


def address_in(fid: int, op: str) -> int:
    """Returns the address of the provider's function for an inline operation on this object; 0 if it has none."""
    inline = INLINE[op]
    ops = getattr(inline.owner.from_address(fid), inline.ops)
    return (ops and getattr(ops.contents, inline.slot)) or 0


def call(op: str, fid: int, *args: Any, retry: Retry | None = None) -> Any:
    """Calls an inline function. Raises DriverError."""
    return OFI.call(op, fid, *args, at=address_in(fid, op), retry=retry)


def attempt(op: str, fid: int, *args: Any) -> int:
    """Calls an inline function that may be refused, and returns its error code: 0 for success."""
    return OFI.attempt(op, fid, *args, at=address_in(fid, op))


def mr_field(mr: int, symbol: str) -> int:
    """Does what `fi_mr_desc` or `fi_mr_key` does."""
    CALL_HOOKS.calls.add(symbol)
    return getattr(s.FidMr.from_address(mr), MR_FIELDS[symbol]) or 0


def library_path() -> str:
    """Returns the file that the loader chose. Raises LibraryError."""

    class Found(ctypes.Structure):
        _fields_ = (("file", c_char_p), ("_rest", c_void_p * 3))

    ctypes.CDLL(None).dladdr(c_void_p(_address_of("fi_getinfo")), ctypes.byref(found := Found()))
    return str(found.file.decode(errors="replace"))
