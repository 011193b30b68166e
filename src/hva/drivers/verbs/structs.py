"""The structures of rdma-core, with their C field names.

One that the library allocates is declared only as far as the last field that hva reads.
"""

from ctypes import (
    POINTER,
    Structure,
    Union,
    c_char,
    c_int,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
    sizeof,
)
from typing import Any


def _all(ctype: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, ctype) for name in names.split()]


class Device(Structure):
    c_name = "ibv_device"
    _fields_ = (("_ops", c_void_p * 2), ("node_type", c_int), ("transport_type", c_int))


class ContextOps(Structure):
    """The provider's data path. The header's `ibv_post_send` and its kin are inline calls through these."""

    c_name = "ibv_context_ops"
    _fields_ = (
        ("_before_poll_cq", c_void_p * 11),
        *_all(c_void_p, "poll_cq req_notify_cq"),
        ("_before_post_srq_recv", c_void_p * 7),
        ("post_srq_recv", c_void_p),
        ("_before_post_send", c_void_p * 4),
        *_all(c_void_p, "post_send post_recv"),
        ("_after_post_recv", c_void_p * 5),
    )


class Context(Structure):
    c_name = "ibv_context"
    _fields_ = (("device", c_void_p), ("ops", ContextOps), ("cmd_fd", c_int), ("async_fd", c_int))


class ExtendedOps(Structure):
    """The end of a `verbs_context`, which lies just before its `ibv_context` and grows away from it."""

    _fields_ = (("alloc_parent_domain", c_void_p), ("_between", c_void_p * 23), ("_unused", c_uint64), ("sz", c_size_t))

    @classmethod
    def of(cls, context: int) -> "ExtendedOps":
        """Every provider since rdma-core 17 has one that reaches this far."""
        return cls.from_address(context - sizeof(cls))


class ParentDomainInitAttr(Structure):
    c_name = "ibv_parent_domain_init_attr"
    _fields_ = (*_all(c_void_p, "pd td"), ("comp_mask", c_uint32), *_all(c_void_p, "alloc free pd_context"))


class DeviceAttr(Structure):
    c_name = "ibv_device_attr"
    _fields_ = (
        ("fw_ver", c_char * 64),
        *_all(c_uint64, "node_guid sys_image_guid max_mr_size page_size_cap"),
        *_all(c_uint32, "vendor_id vendor_part_id hw_ver"),
        *_all(c_int, "max_qp max_qp_wr"),
        ("device_cap_flags", c_uint32),
        *_all(c_int, "max_sge max_sge_rd max_cq max_cqe max_mr max_pd max_qp_rd_atom max_ee_rd_atom max_res_rd_atom"),
        *_all(c_int, "max_qp_init_rd_atom max_ee_init_rd_atom atomic_cap max_ee max_rdd max_mw max_raw_ipv6_qp"),
        *_all(c_int, "max_raw_ethy_qp max_mcast_grp max_mcast_qp_attach max_total_mcast_qp_attach max_ah max_fmr"),
        *_all(c_int, "max_map_per_fmr max_srq max_srq_wr max_srq_sge"),
        ("max_pkeys", c_uint16),
        *_all(c_uint8, "local_ca_ack_delay phys_port_cnt"),
    )


class PortAttr(Structure):
    c_name = "ibv_port_attr"
    _fields_ = (
        *_all(c_int, "state max_mtu active_mtu gid_tbl_len"),
        *_all(c_uint32, "port_cap_flags max_msg_sz bad_pkey_cntr qkey_viol_cntr"),
        *_all(c_uint16, "pkey_tbl_len lid sm_lid"),
        *_all(c_uint8, "lmc max_vl_num sm_sl subnet_timeout init_type_reply active_width active_speed phys_state"),
        *_all(c_uint8, "link_layer flags"),
        ("port_cap_flags2", c_uint16),
        ("active_speed_ex", c_uint32),
    )


class Mr(Structure):
    c_name = "ibv_mr"
    _fields_ = (*_all(c_void_p, "context pd addr"), ("length", c_size_t), *_all(c_uint32, "handle lkey rkey"))


class CompChannel(Structure):
    c_name = "ibv_comp_channel"
    _fields_ = (("context", c_void_p), ("fd", c_int))


class Qp(Structure):
    c_name = "ibv_qp"
    _fields_ = (*_all(c_void_p, "context qp_context pd send_cq recv_cq srq"), *_all(c_uint32, "handle qp_num"))


class Gid(Union):
    c_name = "ibv_gid"
    _fields_ = (("raw", c_uint8 * 16), ("_aligned", c_uint64 * 2))


class GlobalRoute(Structure):
    c_name = "ibv_global_route"
    _fields_ = (("dgid", Gid), ("flow_label", c_uint32), *_all(c_uint8, "sgid_index hop_limit traffic_class"))


class AhAttr(Structure):
    c_name = "ibv_ah_attr"
    _fields_ = (
        ("grh", GlobalRoute),
        ("dlid", c_uint16),
        *_all(c_uint8, "sl src_path_bits static_rate is_global port_num"),
    )


class QpCap(Structure):
    c_name = "ibv_qp_cap"
    _fields_ = _all(c_uint32, "max_send_wr max_recv_wr max_send_sge max_recv_sge max_inline_data")


_QP_INIT = (*_all(c_void_p, "qp_context send_cq recv_cq srq"), ("cap", QpCap), *_all(c_int, "qp_type sq_sig_all"))


class QpInitAttr(Structure):
    c_name = "ibv_qp_init_attr"
    _fields_ = _QP_INIT


class QpInitAttrEx(Structure):
    c_name = "ibv_qp_init_attr_ex"
    _fields_ = (*_QP_INIT, ("comp_mask", c_uint32), ("pd", c_void_p), ("_unused", c_uint64 * 8))


class QpAttr(Structure):
    c_name = "ibv_qp_attr"
    _fields_ = (
        *_all(c_int, "qp_state cur_qp_state path_mtu path_mig_state"),
        *_all(c_uint32, "qkey rq_psn sq_psn dest_qp_num qp_access_flags"),
        ("cap", QpCap),
        *_all(AhAttr, "ah_attr alt_ah_attr"),
        *_all(c_uint16, "pkey_index alt_pkey_index"),
        *_all(c_uint8, "en_sqd_async_notify sq_draining max_rd_atomic max_dest_rd_atomic min_rnr_timer port_num"),
        *_all(c_uint8, "timeout retry_cnt rnr_retry alt_port_num alt_timeout"),
        ("rate_limit", c_uint32),
    )


class SrqAttr(Structure):
    c_name = "ibv_srq_attr"
    _fields_ = _all(c_uint32, "max_wr max_sge srq_limit")


class SrqInitAttr(Structure):
    c_name = "ibv_srq_init_attr"
    _fields_ = (("srq_context", c_void_p), ("attr", SrqAttr))


class Sge(Structure):
    c_name = "ibv_sge"
    _fields_ = (("addr", c_uint64), *_all(c_uint32, "length lkey"))


class _RdmaTarget(Structure):
    _fields_ = (("remote_addr", c_uint64), ("rkey", c_uint32))


class _AtomicTarget(Structure):
    _fields_ = (*_all(c_uint64, "remote_addr compare_add swap"), ("rkey", c_uint32))


class _UdTarget(Structure):
    _fields_ = (("ah", c_void_p), *_all(c_uint32, "remote_qpn remote_qkey"))


class _Target(Union):
    _fields_ = (("rdma", _RdmaTarget), ("atomic", _AtomicTarget), ("ud", _UdTarget))


_REQUEST = (("wr_id", c_uint64), ("next", c_void_p), ("sg_list", POINTER(Sge)), ("num_sge", c_int))


class SendWr(Structure):
    c_name = "ibv_send_wr"
    _fields_ = (
        *_REQUEST,
        ("opcode", c_int),
        *_all(c_uint32, "send_flags imm_data"),
        ("wr", _Target),
        ("_unused", c_uint64 * 7),
    )


class RecvWr(Structure):
    c_name = "ibv_recv_wr"
    _fields_ = _REQUEST


class Wc(Structure):
    c_name = "ibv_wc"
    _fields_ = (
        ("wr_id", c_uint64),
        *_all(c_int, "status opcode"),
        *_all(c_uint32, "vendor_err byte_len imm_data qp_num src_qp wc_flags"),
        *_all(c_uint16, "pkey_index slid"),
        *_all(c_uint8, "sl dlid_path_bits"),
    )


class AsyncEvent(Structure):
    c_name = "ibv_async_event"
    _fields_ = (("element", c_void_p), ("event_type", c_int))


class Ece(Structure):
    c_name = "ibv_ece"
    _fields_ = _all(c_uint32, "vendor_id options comp_mask")


class CmChannel(Structure):
    c_name = "rdma_event_channel"
    _fields_ = (("fd", c_int),)


class ConnParam(Structure):
    c_name = "rdma_conn_param"
    _fields_ = (
        ("private_data", c_void_p),
        *_all(c_uint8, "private_data_len responder_resources initiator_depth flow_control retry_count"),
        *_all(c_uint8, "rnr_retry_count srq"),
        ("qp_num", c_uint32),
    )


class _CmParam(Union):
    _fields_ = (("conn", ConnParam),)


class CmEventRecord(Structure):
    c_name = "rdma_cm_event"
    _fields_ = (*_all(c_void_p, "id listen_id"), *_all(c_int, "event status"), ("param", _CmParam))


class Mlx5Context(Structure):
    """The library fills in later fields only where `comp_mask` asks for them."""

    c_name = "mlx5dv_context"
    _fields_ = (("version", c_uint8), *_all(c_uint64, "flags comp_mask"), ("_optional", c_uint64 * 61))


class Mlx5QpInitAttr(Structure):
    c_name = "mlx5dv_qp_init_attr"
    _fields_ = (("comp_mask", c_uint64), ("create_flags", c_uint32), ("_unused", c_uint64 * 3))
