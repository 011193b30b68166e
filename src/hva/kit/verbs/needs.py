"""The needs that a check can declare on a working NIC: a vendor, a symbol or a capability."""

import ctypes
import errno

from hva.drivers.errors import LibraryError
from hva.drivers.table import Table
from hva.drivers.verbs.constants import IBV_ATOMIC_NONE
from hva.drivers.verbs.tables import MLX5, VERBS
from hva.kit.needs import Need, lacks_by_design, lacks_hardware, lacks_software, need
from hva.kit.verbs.domain import Domain
from hva.kit.verbs.nic import Nic
from hva.model.spec import Unmet
from hva.model.units import KiB

# The errors with which a provider or a kernel says that it doesn't have a call.
UNSUPPORTED = (errno.EOPNOTSUPP, errno.EPROTONOSUPPORT, errno.ENOSYS)
# The `vendor_id` of `ibv_device_attr`, which is an OUI for some and a PCI id for others.
NVIDIA = (0x02C9, 0x15B3)
PENSANDO = (0x1DD8,)
SOFT_ROCE = (0xFFFFFF,)

DATA_DIRECT_PATH = "mlx5dv_get_data_direct_sysfs_path"


def unless_nic_has(nic: Domain, has: object, what: str) -> Unmet | None:
    return None if has else lacks_hardware(f"{nic.port} has no {what}")


def made_by(vendors: tuple[int, ...], kind: str) -> Need:
    return need(kind, vendors=vendors, kind=kind)(_is_made_by)


def _is_made_by(nic: Nic, vendors: tuple[int, ...], kind: str) -> Unmet | None:
    return None if nic.port.limits.vendor_id in vendors else lacks_by_design(f"{nic.port} is not {kind}")


def symbol(table: Table, op: str, *after: Need) -> Need:
    """Requires an installed library that is new enough to have the operation."""
    return need(table.entries[op].symbol, after=(*Nic.needs, *after), table=table, op=op)(_has_symbol)


def _has_symbol(table: Table, op: str) -> Unmet | None:
    try:
        return None if table.has(op) else lacks_software(f"the installed library lacks {table.entries[op].symbol}")
    except LibraryError as error:
        return lacks_software(str(error))


@need("RDMA read")
def READS(nic: Nic) -> Unmet | None:
    return unless_nic_has(nic, nic.port.limits.max_qp_rd_atom and nic.port.limits.max_qp_init_rd_atom, "RDMA read")


@need("RDMA atomics")
def ATOMICS(nic: Nic) -> Unmet | None:
    return unless_nic_has(nic, nic.port.limits.atomic_cap != IBV_ATOMIC_NONE, "atomics")


@need("address handles")
def DATAGRAMS(nic: Nic) -> Unmet | None:
    return unless_nic_has(nic, nic.port.limits.max_ah, "address handles, and so no datagrams")


@need("shared receive queues")
def SRQS(nic: Nic) -> Unmet | None:
    return unless_nic_has(nic, nic.port.limits.max_srq, "shared receive queues")


def takes_dmabuf(domain: int) -> bool:
    """Probes for dma-buf support as NCCL does: a driver that has the call complains of the descriptor instead."""
    return VERBS.attempt("reg_dmabuf_mr", domain, 0, 0, 0, -1, 0) not in UNSUPPORTED


def why_no_dmabuf_registration(domain: Domain) -> Unmet | None:
    return _has_symbol(VERBS, "reg_dmabuf_mr") or unless_nic_has(domain, takes_dmabuf(domain.pd), "dma-buf support")


@need("dma-buf registration")
def DMABUF(nic: Nic) -> Unmet | None:
    return why_no_dmabuf_registration(nic)


@need("an mlx5 NIC", after=[symbol(MLX5, "mlx5dv_is_supported", made_by(NVIDIA, "an NVIDIA NIC"))])
def MLX5_NIC(nic: Nic) -> Unmet | None:
    return unless_nic_has(nic, MLX5.call("mlx5dv_is_supported", nic.port.opened.device), "mlx5 direct verbs")


@need("a Data Direct path", after=[symbol(MLX5, DATA_DIRECT_PATH, MLX5_NIC)])
def DATA_DIRECT(nic: Nic) -> Unmet | None:
    code = MLX5.attempt(DATA_DIRECT_PATH, nic.port.context, ctypes.create_string_buffer(4 * KiB), 4 * KiB)
    return unless_nic_has(nic, code not in (*UNSUPPORTED, errno.ENODEV), "Data Direct path")


def data_direct_path(domain: Domain) -> str:
    """Returns the path under /sys of the NIC's second PCI function, the one beside a GPU."""
    MLX5.call(DATA_DIRECT_PATH, domain.port.context, buffer := ctypes.create_string_buffer(4 * KiB), len(buffer))
    return buffer.value.decode(errors="replace")
