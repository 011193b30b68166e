"""The structures of libfabric, with their C field names.

One that the library allocates is declared only as far as the last field that hva reads. One that hva allocates has
room for the fields that later releases have added.
"""

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    Union,
    c_bool,
    c_char_p,
    c_int,
    c_size_t,
    c_uint8,
    c_uint16,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any


def _all(ctype: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, ctype) for name in names.split()]


def _ops(names: str) -> list[tuple[str, Any]]:
    return [("size", c_size_t), *_all(c_void_p, names)]


class Ops(Structure):
    c_name = "fi_ops"
    _fields_ = _ops("close bind control ops_open")


class FabricOps(Structure):
    c_name = "fi_ops_fabric"
    _fields_ = _ops("domain")


class DomainOps(Structure):
    c_name = "fi_ops_domain"
    _fields_ = _ops("av_open cq_open endpoint scalable_ep cntr_open poll_open stx_ctx srx_ctx query_atomic")


class MrOps(Structure):
    c_name = "fi_ops_mr"
    _fields_ = _ops("reg regv regattr")


class AvOps(Structure):
    c_name = "fi_ops_av"
    _fields_ = _ops("insert")


class CqOps(Structure):
    c_name = "fi_ops_cq"
    _fields_ = _ops("read readfrom readerr sread sreadfrom signal strerror")


class CntrOps(Structure):
    c_name = "fi_ops_cntr"
    _fields_ = _ops("read readerr add set wait")


class EpOps(Structure):
    c_name = "fi_ops_ep"
    _fields_ = _ops("cancel getopt setopt")


class CmOps(Structure):
    c_name = "fi_ops_cm"
    _fields_ = _ops("setname getname")


class MsgOps(Structure):
    c_name = "fi_ops_msg"
    _fields_ = _ops("recv recvv recvmsg send sendv sendmsg inject")


class RmaOps(Structure):
    c_name = "fi_ops_rma"
    _fields_ = _ops("read readv readmsg write writev writemsg inject writedata")


class TaggedOps(Structure):
    c_name = "fi_ops_tagged"
    _fields_ = _ops("recv recvv recvmsg send")


class AtomicOps(Structure):
    c_name = "fi_ops_atomic"
    _fields_ = _ops("write writev writemsg inject readwrite readwritev readwritemsg compwrite compwritev compwritemsg")


class EfaFeatureOps(Structure):
    c_name = "fi_efa_feature_ops"
    _fields_ = (("query", CFUNCTYPE(c_bool, c_char_p)),)


class Fid(Structure):
    c_name = "fid"
    _fields_ = (("fclass", c_size_t), ("context", c_void_p), ("ops", POINTER(Ops)))


class FidFabric(Structure):
    c_name = "fid_fabric"
    _fields_ = (("fid", Fid), ("ops", POINTER(FabricOps)))


class FidDomain(Structure):
    c_name = "fid_domain"
    _fields_ = (("fid", Fid), ("ops", POINTER(DomainOps)), ("mr", POINTER(MrOps)))


class FidAv(Structure):
    c_name = "fid_av"
    _fields_ = (("fid", Fid), ("ops", POINTER(AvOps)))


class FidCq(Structure):
    c_name = "fid_cq"
    _fields_ = (("fid", Fid), ("ops", POINTER(CqOps)))


class FidCntr(Structure):
    c_name = "fid_cntr"
    _fields_ = (("fid", Fid), ("ops", POINTER(CntrOps)))


class FidMr(Structure):
    c_name = "fid_mr"
    _fields_ = (("fid", Fid), ("mem_desc", c_void_p), ("key", c_uint64))


class FidEp(Structure):
    c_name = "fid_ep"
    _fields_ = (
        ("fid", Fid),
        ("ops", POINTER(EpOps)),
        ("cm", POINTER(CmOps)),
        ("msg", POINTER(MsgOps)),
        ("rma", POINTER(RmaOps)),
        ("tagged", POINTER(TaggedOps)),
        ("atomic", POINTER(AtomicOps)),
    )


class TxAttr(Structure):
    c_name = "fi_tx_attr"
    _fields_ = (
        *_all(c_uint64, "caps mode op_flags msg_order comp_order"),
        *_all(c_size_t, "inject_size size iov_limit rma_iov_limit"),
        ("tclass", c_uint32),
    )


class RxAttr(Structure):
    c_name = "fi_rx_attr"
    _fields_ = (*_all(c_uint64, "caps mode op_flags msg_order comp_order"), *_all(c_size_t, "total_buffered_recv size"))


class EpAttr(Structure):
    c_name = "fi_ep_attr"
    _fields_ = (
        ("type", c_int),
        *_all(c_uint32, "protocol protocol_version"),
        *_all(c_size_t, "max_msg_size msg_prefix_size max_order_raw_size max_order_war_size max_order_waw_size"),
        ("mem_tag_format", c_uint64),
    )


class DomainAttr(Structure):
    c_name = "fi_domain_attr"
    _fields_ = (
        ("domain", c_void_p),
        ("name", c_char_p),
        *_all(c_int, "threading control_progress data_progress resource_mgmt av_type mr_mode"),
        *_all(c_size_t, "mr_key_size cq_data_size"),
    )


class FabricAttr(Structure):
    c_name = "fi_fabric_attr"
    _fields_ = (("fabric", c_void_p), *_all(c_char_p, "name prov_name"), *_all(c_uint32, "prov_version api_version"))


class PciAttr(Structure):
    c_name = "fi_pci_attr"
    _fields_ = (("domain_id", c_uint16), *_all(c_uint8, "bus_id device_id function_id"))


class _Bus(Union):
    _fields_ = (("pci", PciAttr),)


class BusAttr(Structure):
    c_name = "fi_bus_attr"
    _fields_ = (("bus_type", c_int), ("attr", _Bus))


class FidNic(Structure):
    c_name = "fid_nic"
    _fields_ = (("fid", Fid), ("device_attr", c_void_p), ("bus_attr", POINTER(BusAttr)))


class Info(Structure):
    c_name = "fi_info"
    _fields_ = (
        ("next", c_void_p),
        *_all(c_uint64, "caps mode"),
        ("addr_format", c_uint32),
        *_all(c_size_t, "src_addrlen dest_addrlen"),
        *_all(c_void_p, "src_addr dest_addr handle"),
        ("tx_attr", POINTER(TxAttr)),
        ("rx_attr", POINTER(RxAttr)),
        ("ep_attr", POINTER(EpAttr)),
        ("domain_attr", POINTER(DomainAttr)),
        ("fabric_attr", POINTER(FabricAttr)),
        ("nic", POINTER(FidNic)),
    )


class Param(Structure):
    c_name = "fi_param"
    _fields_ = (("name", c_char_p), ("type", c_int), *_all(c_char_p, "help_string value"))


class AvAttr(Structure):
    c_name = "fi_av_attr"
    _fields_ = (
        *_all(c_int, "type rx_ctx_bits"),
        *_all(c_size_t, "count ep_per_node"),
        *_all(c_void_p, "name map_addr"),
        ("flags", c_uint64),
    )


class CqAttr(Structure):
    c_name = "fi_cq_attr"
    _fields_ = (
        ("size", c_size_t),
        ("flags", c_uint64),
        *_all(c_int, "format wait_obj signaling_vector wait_cond"),
        ("wait_set", c_void_p),
        ("_later", c_void_p * 4),
    )


class CntrAttr(Structure):
    c_name = "fi_cntr_attr"
    _fields_ = (*_all(c_int, "events wait_obj"), ("wait_set", c_void_p), ("flags", c_uint64), ("_later", c_void_p * 4))


class AtomicAttr(Structure):
    c_name = "fi_atomic_attr"
    _fields_ = _all(c_size_t, "count size")


class Iovec(Structure):
    c_name = "iovec"
    _fields_ = (("iov_base", c_void_p), ("iov_len", c_size_t))


class MrDmabuf(Structure):
    c_name = "fi_mr_dmabuf"
    _fields_ = (("fd", c_int), ("offset", c_uint64), ("len", c_size_t), ("base_addr", c_void_p))


class MrAttr(Structure):
    """`mr_iov` points to an Iovec, or under FI_MR_DMABUF to an MrDmabuf."""

    c_name = "fi_mr_attr"
    _fields_ = (
        ("mr_iov", c_void_p),
        ("iov_count", c_size_t),
        *_all(c_uint64, "access offset requested_key"),
        ("context", c_void_p),
        ("auth_key_size", c_size_t),
        ("auth_key", c_void_p),
        ("iface", c_int),
        ("device", c_uint64),
        ("_later", c_void_p * 8),
    )


_ENTRY = (("op_context", c_void_p), ("flags", c_uint64), ("len", c_size_t), ("buf", c_void_p), ("data", c_uint64))


class CqDataEntry(Structure):
    c_name = "fi_cq_data_entry"
    _fields_ = _ENTRY


class CqTaggedEntry(Structure):
    c_name = "fi_cq_tagged_entry"
    _fields_ = (*_ENTRY, ("tag", c_uint64))


class CqErrEntry(Structure):
    c_name = "fi_cq_err_entry"
    _fields_ = (
        *_ENTRY,
        ("tag", c_uint64),
        ("olen", c_size_t),
        *_all(c_int, "err prov_errno"),
        ("err_data", c_void_p),
        ("err_data_size", c_size_t),
        ("_later", c_void_p * 4),
    )


class RmaIov(Structure):
    c_name = "fi_rma_iov"
    _fields_ = (("addr", c_uint64), ("len", c_size_t), ("key", c_uint64))


_MESSAGE = (("msg_iov", POINTER(Iovec)), ("desc", POINTER(c_void_p)), ("iov_count", c_size_t), ("addr", c_uint64))


class Msg(Structure):
    c_name = "fi_msg"
    _fields_ = (*_MESSAGE, ("context", c_void_p), ("data", c_uint64))


class MsgRma(Structure):
    c_name = "fi_msg_rma"
    _fields_ = (
        *_MESSAGE,
        ("rma_iov", POINTER(RmaIov)),
        ("rma_iov_count", c_size_t),
        ("context", c_void_p),
        ("data", c_uint64),
    )


class Ioc(Structure):
    c_name = "fi_ioc"
    _fields_ = (("addr", c_void_p), ("count", c_size_t))


class RmaIoc(Structure):
    c_name = "fi_rma_ioc"
    _fields_ = (("addr", c_uint64), ("count", c_size_t), ("key", c_uint64))


class MsgAtomic(Structure):
    c_name = "fi_msg_atomic"
    _fields_ = (
        ("msg_iov", POINTER(Ioc)),
        *_MESSAGE[1:],
        ("rma_iov", POINTER(RmaIoc)),
        ("rma_iov_count", c_size_t),
        *_all(c_int, "datatype op"),
        ("context", c_void_p),
        ("data", c_uint64),
    )


class Context2(Structure):
    """The room that a provider may use while a request is pending. Its address names the request."""

    c_name = "fi_context2"
    _fields_ = (("internal", c_void_p * 8),)
