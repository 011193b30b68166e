"""A `--checks` file that dresses Soft-RoCE as the NIC that STAND_IN names, and keeps only the checks for that NIC.

The calls that Soft-RoCE lacks are simulated, after their manual pages. The data still moves through the real stack.
So this tests hva's side of those calls, and says nothing of any vendor's. For mlx5, give dmabuf.py before it.
"""

import ctypes
import errno
import os
import sys
from fnmatch import fnmatchcase
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests"))

from hva.drivers.verbs import structs
from hva.drivers.verbs.constants import IBV_QP_INIT_ATTR_PD, Event, QpMask, QpState, Status
from hva.drivers.verbs.tables import IONIC, MLX5, VERBS
from hva.kit.check import REGISTRY
from support.stand_in import address_of, stand_in

KIND = os.environ["STAND_IN"]
VENDOR, KEPT = {
    "ionic": (0x1DD8, ["*ionic*"]),
    "mlx5": (
        0x02C9,
        ["mlx5*", "vat_ece_*", "vat_async_*", "*__data_direct", "dmabuf_probe_*", "active_port_reports_*"],
    ),
}[KIND]
options_of, last_qp, parent_domains = {}, [], {}


def query_device(context, limits):
    code = real("query_device")(context, limits)
    limits[0].vendor_id = VENDOR
    return code


def query_ece(qp, ece):
    ece[0] = structs.Ece(VENDOR, options_of.get(qp, 0b111))
    return 0


def set_ece(qp, ece):
    """Options are agreed on before the queue pair can receive, and only between NICs of one vendor."""
    real("query_qp")(qp, attributes := structs.QpAttr(), QpMask.STATE, structs.QpInitAttr())
    if ece[0].vendor_id != VENDOR or attributes.qp_state != QpState.INIT:
        return errno.EINVAL
    options_of[qp] = ece[0].options & 0b101
    return 0


def query_port_speed(context, port, speed):
    speed[0] = 4000
    return 0


def open_device(device):
    """After a completion with an access error, the context has one event, which comes from us."""
    handle = real("open_device")(device)
    context = structs.Context.from_address(handle)
    real_poll = VERBS.entries["poll_cq"].prototype(context.ops.poll_cq)

    def poll_cq(cq, room, completions):
        count = real_poll(cq, room, completions)
        if any(completion.status == Status.REM_ACCESS_ERR for completion in completions[:count]):
            os.close(context.async_fd)
            context.async_fd = os.eventfd(1)
        return count

    context.ops.poll_cq = address_of(VERBS, "poll_cq", poll_cq)
    extended = structs.ExtendedOps.of(handle)
    extended.alloc_parent_domain = address_of(VERBS, "alloc_parent_domain", alloc_parent_domain)
    return handle


def alloc_parent_domain(context, attributes):
    """It is a second `ibv_pd` for the kernel's same domain: a context and a handle."""
    copy = ctypes.create_string_buffer(ctypes.string_at(attributes[0].pd, 12), 16)
    parent_domains[ctypes.addressof(copy)] = copy
    return ctypes.addressof(copy)


def dealloc_pd(pd):
    return 0 if parent_domains.pop(pd, None) else real("dealloc_pd")(pd)


def create_qp(pd, init):
    last_qp[:] = [real("create_qp")(pd, init)]
    return last_qp[0]


def get_async_event(context, event):
    os.eventfd_read(structs.Context.from_address(context).async_fd)
    event[0] = structs.AsyncEvent(last_qp[0], Event.QP_ACCESS_ERR)
    return 0


def mlx5dv_create_qp(context, extended, vendors):
    if not extended[0].comp_mask & IBV_QP_INIT_ATTR_PD:
        ctypes.set_errno(errno.EINVAL)
        return None
    return real("create_qp")(extended[0].pd, ctypes.cast(extended, ctypes.POINTER(structs.QpInitAttr)))


def data_direct_path(context, buffer, size):
    ctypes.memmove(buffer, b"/devices/pci0000:00\0", 20)
    return 0


verbs = [query_device]
if KIND == "mlx5":
    verbs += [query_ece, set_ece, query_port_speed, open_device, create_qp, get_async_event, dealloc_pd]
real = stand_in(VERBS, {function.__name__: function for function in verbs} | {"ack_async_event": lambda event: None})
stand_in(
    MLX5,
    {
        "mlx5dv_is_supported": lambda device: True,
        "mlx5dv_query_device": lambda context, attributes: 0,
        "mlx5dv_create_qp": mlx5dv_create_qp,
        "mlx5dv_get_data_direct_sysfs_path": data_direct_path,
    },
)
stand_in(
    IONIC,
    {
        "ionic_dv_pd_set_udma_mask": lambda pd, mask: 0 if mask in (1, 2, 3) else errno.EINVAL,
        "ionic_dv_pd_set_sqcmb": lambda pd, enable, express, require: errno.EINVAL if require else 0,
        # With the send queue's doorbell left to a GPU, nothing would ever be sent.
        "ionic_dv_qp_set_gda": lambda qp, send, receive: errno.EINVAL if send else 0,
    },
)
for name in [name for name in REGISTRY if not any(fnmatchcase(name, pattern) for pattern in KEPT)]:
    del REGISTRY[name]
