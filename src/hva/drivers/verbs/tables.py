"""The functions of libibverbs, librdmacm, libmlx5 and libionic."""

import ctypes
import errno
from collections.abc import Iterable, Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p
from typing import Any

from hva.drivers.library import Library
from hva.drivers.table import Convention, Entry, Infallible, Table
from hva.drivers.verbs import structs as s
from hva.drivers.verbs.effects import EFFECTS


class _Errno(Convention):
    """The convention of 0 or an error number. Some functions and providers negate it, or return -1 and set errno."""

    def code(self, result: Any, args: Sequence[Any]) -> int:
        return (ctypes.get_errno() or errno.EIO) if result == -1 else abs(int(result))


class _Handle(Convention):
    """The convention of a pointer, or NULL with errno set."""

    ctype = c_void_p

    def code(self, result: Any, args: Sequence[Any]) -> int:
        return 0 if result else ctypes.get_errno() or errno.EIO

    def feign(self, code: int, args: Sequence[Any]) -> Any:
        ctypes.set_errno(code)


class _Count(Convention):
    """The convention of a count, which is negative on failure."""

    def code(self, result: Any, args: Sequence[Any]) -> int:
        return max(0, -int(result))

    def feign(self, code: int, args: Sequence[Any]) -> Any:
        return -code


_ERRNO, _HANDLE, _COUNT = _Errno(), _Handle(), _Count()
_VOID, _TEXT, _BOOL = Infallible(None), Infallible(c_char_p), Infallible(c_bool)
_P, _OUT = c_void_p, POINTER(c_void_p)


def _entries(prefix: str, rows: Iterable[tuple[str, Convention, Sequence[Any]]]) -> list[Entry]:
    return [Entry(op, prefix + op.partition(".")[0], args, returns) for op, returns, args in rows]


_VERBS = _entries(
    "ibv_",
    [
        ("fork_init", _ERRNO, []),
        ("get_device_list", _HANDLE, [POINTER(c_int)]),
        ("free_device_list", _VOID, [_P]),
        ("get_device_name", _TEXT, [_P]),
        ("open_device", _HANDLE, [_P]),
        ("close_device", _ERRNO, [_P]),
        ("query_device", _ERRNO, [_P, POINTER(s.DeviceAttr)]),
        ("query_port", _ERRNO, [_P, c_uint8, POINTER(s.PortAttr)]),
        ("query_port_speed", _ERRNO, [_P, c_uint32, POINTER(c_uint64)]),
        ("query_gid", _ERRNO, [_P, c_uint8, c_int, POINTER(s.Gid)]),
        ("query_pkey", _ERRNO, [_P, c_uint8, c_int, POINTER(c_uint16)]),
        ("get_async_event", _ERRNO, [_P, POINTER(s.AsyncEvent)]),
        ("ack_async_event", _VOID, [POINTER(s.AsyncEvent)]),
        ("event_type_str", _TEXT, [c_int]),
        ("alloc_pd", _HANDLE, [_P]),
        ("dealloc_pd", _ERRNO, [_P]),
        ("reg_mr", _HANDLE, [_P, _P, c_size_t, c_int]),
        ("reg_mr_iova", _HANDLE, [_P, _P, c_size_t, c_uint64, c_int]),
        ("reg_mr_iova2", _HANDLE, [_P, _P, c_size_t, c_uint64, c_uint]),
        ("reg_dmabuf_mr", _HANDLE, [_P, c_uint64, c_size_t, c_uint64, c_int, c_int]),
        ("dereg_mr", _ERRNO, [_P]),
        ("create_comp_channel", _HANDLE, [_P]),
        ("destroy_comp_channel", _ERRNO, [_P]),
        ("get_cq_event", _ERRNO, [_P, _OUT, _OUT]),
        ("ack_cq_events", _VOID, [_P, c_uint]),
        ("create_cq", _HANDLE, [_P, c_int, _P, _P, c_int]),
        ("destroy_cq", _ERRNO, [_P]),
        ("create_qp", _HANDLE, [_P, POINTER(s.QpInitAttr)]),
        ("destroy_qp", _ERRNO, [_P]),
        # The suffix is the state that the call leads to, so that a fault can single one out.
        *(
            (f"modify_qp.{state}", _ERRNO, [_P, POINTER(s.QpAttr), c_int])
            for state in ("reset", "init", "rtr", "rts", "err")
        ),
        ("query_qp", _ERRNO, [_P, POINTER(s.QpAttr), c_int, POINTER(s.QpInitAttr)]),
        ("query_ece", _ERRNO, [_P, POINTER(s.Ece)]),
        ("set_ece", _ERRNO, [_P, POINTER(s.Ece)]),
        ("create_srq", _HANDLE, [_P, POINTER(s.SrqInitAttr)]),
        ("modify_srq", _ERRNO, [_P, POINTER(s.SrqAttr), c_int]),
        ("destroy_srq", _ERRNO, [_P]),
        ("create_ah", _HANDLE, [_P, POINTER(s.AhAttr)]),
        ("destroy_ah", _ERRNO, [_P]),
        # These have no symbol: they are called `at` the address in `structs.ContextOps`.
        ("post_send", _ERRNO, [_P, POINTER(s.SendWr), _OUT]),
        ("post_recv", _ERRNO, [_P, POINTER(s.RecvWr), _OUT]),
        ("post_srq_recv", _ERRNO, [_P, POINTER(s.RecvWr), _OUT]),
        ("poll_cq", _COUNT, [_P, c_int, POINTER(s.Wc)]),
        ("req_notify_cq", _ERRNO, [_P, c_int]),
        # This one's address is in `structs.ExtendedOps`.
        ("alloc_parent_domain", _HANDLE, [_P, POINTER(s.ParentDomainInitAttr)]),
    ],
)

_CM = _entries(
    "rdma_",
    [
        ("create_event_channel", _HANDLE, []),
        ("destroy_event_channel", _VOID, [_P]),
        ("create_id", _ERRNO, [_P, _OUT, _P, c_int]),
        ("destroy_id", _ERRNO, [_P]),
        ("bind_addr", _ERRNO, [_P, _P]),
        ("get_src_port", Infallible(c_uint16), [_P]),
        ("listen", _ERRNO, [_P, c_int]),
        ("resolve_addr", _ERRNO, [_P, _P, _P, c_int]),
        ("resolve_route", _ERRNO, [_P, c_int]),
        ("init_qp_attr", _ERRNO, [_P, POINTER(s.QpAttr), POINTER(c_int)]),
        ("connect", _ERRNO, [_P, POINTER(s.ConnParam)]),
        ("accept", _ERRNO, [_P, POINTER(s.ConnParam)]),
        ("establish", _ERRNO, [_P]),
        ("disconnect", _ERRNO, [_P]),
        ("get_cm_event", _ERRNO, [_P, _OUT]),
        ("ack_cm_event", _ERRNO, [_P]),
    ],
)

_MLX5 = _entries(
    "",
    [
        ("mlx5dv_is_supported", _BOOL, [_P]),
        ("mlx5dv_query_device", _ERRNO, [_P, POINTER(s.Mlx5Context)]),
        ("mlx5dv_create_qp", _HANDLE, [_P, POINTER(s.QpInitAttrEx), POINTER(s.Mlx5QpInitAttr)]),
        ("mlx5dv_get_data_direct_sysfs_path", _ERRNO, [_P, _P, c_size_t]),
        ("mlx5dv_reg_dmabuf_mr", _HANDLE, [_P, c_uint64, c_size_t, c_uint64, c_int, c_int, c_int]),
    ],
)

_IONIC = _entries(
    "",
    [
        ("ionic_dv_pd_set_udma_mask", _ERRNO, [_P, c_uint8]),
        ("ionic_dv_pd_set_sqcmb", _ERRNO, [_P, c_bool, c_bool, c_bool]),
        ("ionic_dv_qp_set_gda", _ERRNO, [_P, c_bool, c_bool]),
    ],
)


def _error_name(code: int) -> str:
    return "EOPNOTSUPP" if code == errno.EOPNOTSUPP else errno.errorcode.get(code, "an unknown error")


def _table(entries: list[Entry], library: Library) -> Table:
    table = Table(entries, library.address_of, error_name=_error_name, injected_error=errno.EIO)
    table.effects = EFFECTS
    return table


LIBIBVERBS = Library(["libibverbs.so.1"], "HVA_VERBS_LIBRARY")
LIBRDMACM = Library(["librdmacm.so.1"], "HVA_RDMACM_LIBRARY")
LIBMLX5 = Library(["libmlx5.so.1"], "HVA_MLX5_LIBRARY")
LIBIONIC = Library(["libionic.so.1", "libionic.so"], "HVA_IONIC_LIBRARY")

VERBS = _table(_VERBS, LIBIBVERBS)
CM = _table(_CM, LIBRDMACM)
MLX5 = _table(_MLX5, LIBMLX5)
IONIC = _table(_IONIC, LIBIONIC)


def call_by_symbol(symbol: str, args: Sequence[Any], returns_pointer: bool) -> int:
    """Calls a function that the tables lack, in the library that its prefix names."""
    table = {"rdma": CM, "mlx5dv": MLX5, "ionic": IONIC}.get(symbol.partition("_")[0], VERBS)
    return int(table.call_symbol(symbol, args, _HANDLE if returns_pointer else _ERRNO))
