"""Queue pairs: their states, the requests that are posted to them, and what some drivers misreport about them."""

import ctypes
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass

from msgspec import Struct

from hva.drivers.errors import DriverError
from hva.drivers.library import variable_set
from hva.drivers.verbs import structs
from hva.drivers.verbs.constants import IBV_ATOMIC_NONE, Access, QpMask, QpState, QpType, Status, WcOpcode, name_of
from hva.drivers.verbs.tables import VERBS
from hva.kit.outcomes import Mismatch
from hva.kit.verbs.completions import Cq, PostedRequest, WorkQueue
from hva.kit.verbs.port import Address, Port, mtu_bytes
from hva.kit.verbs.work import QKEY, ExpectedCompletion, Local, Work, chain_of, regions_of, scatter_list
from hva.model.units import format_size

RNR_RETRY_FOREVER = 7
_MOST_READS = 16
_RNR_TIMER_640_US = 12

# The bit of `ibv_modify_qp`'s mask that goes with each attribute.
_MASKS = {
    "qp_state": QpMask.STATE,
    "qp_access_flags": QpMask.ACCESS_FLAGS,
    "pkey_index": QpMask.PKEY_INDEX,
    "port_num": QpMask.PORT,
    "qkey": QpMask.QKEY,
    "ah_attr": QpMask.AV,
    "path_mtu": QpMask.PATH_MTU,
    "timeout": QpMask.TIMEOUT,
    "retry_cnt": QpMask.RETRY_CNT,
    "rnr_retry": QpMask.RNR_RETRY,
    "rq_psn": QpMask.RQ_PSN,
    "max_rd_atomic": QpMask.MAX_QP_RD_ATOMIC,
    "min_rnr_timer": QpMask.MIN_RNR_TIMER,
    "sq_psn": QpMask.SQ_PSN,
    "max_dest_rd_atomic": QpMask.MAX_DEST_RD_ATOMIC,
    "dest_qp_num": QpMask.DEST_QPN,
}

_BROADCOM = 0x14E4
_INTEL = 0x8086


class Endpoint(Struct, frozen=True):
    """A queue pair's address, number and first PSN, as the other end needs them. It can be sent to a Peer."""

    address: Address
    number: int
    psn: int


@dataclass(frozen=True, kw_only=True)
class Shape:
    """The type, capacities and options of a queue pair."""

    kind: QpType = QpType.RC
    sends: int = 64
    receives: int = 64
    # The most entries in a scatter or gather list.
    entries: int = 1
    inline: int = 0
    # The retries of a send that finds no receive.
    rnr_retries: int = RNR_RETRY_FOREVER
    sq_sig_all: int = 0
    # True if the CPU can't reach the receives. mlx5 would deliver a send of up to 64 bytes with the CPU, and crash.
    into_gpu: bool = False
    # The completion queue; by default the domain's own.
    cq: Cq | None = None
    srq: int | None = None
    # Stands in for `ibv_create_qp`, given the protection domain.
    create: Callable[[int, structs.QpInitAttr], int] | None = None


class Qp:
    """A queue pair, which starts in the state RESET. `Domain.qp` gives one that is ready to connect."""

    def __init__(self, port: Port, pd: int, cq: Cq, shape: Shape, psn: int) -> None:
        self.port = port
        self.cq = cq
        self.shape = shape
        self.psn = psn
        # The other end's name, once connected.
        self.partner = ""
        # The path's, in bytes.
        self.mtu = mtu_bytes(port.attributes.active_mtu)
        receives = (0, 0) if shape.srq else (shape.receives, shape.entries)
        wanted = structs.QpCap(shape.sends, receives[0], shape.entries, receives[1], shape.inline)
        init = structs.QpInitAttr(None, cq.handle, cq.handle, shape.srq, wanted, shape.kind, shape.sq_sig_all)
        with variable_set("MLX5_SCATTER_TO_CQE", "0") if shape.into_gpu else nullcontext():
            self.handle: int = shape.create(pd, init) if shape.create else VERBS.call("create_qp", pd, init)
        port.trial.defer(self.destroy)
        self.granted: structs.QpCap = init.cap
        self.number: int = structs.Qp.from_address(self.handle).qp_num
        self._sends, self._receives = WorkQueue(cq, self.number), WorkQueue(cq, self.number)

    def destroy(self) -> None:
        if self.handle:
            handle, self.handle = self.handle, 0
            VERBS.call("destroy_qp", handle)

    @property
    def endpoint(self) -> Endpoint:
        return Endpoint(self.port.address, self.number, self.psn)

    def move_to(self, state: QpState, **attributes: object) -> None:
        """Moves to the state. `attributes` are fields of `ibv_qp_attr`."""
        attributes["qp_state"] = state
        self.modify(structs.QpAttr(**attributes), sum(_MASKS[name] for name in attributes))

    def modify(self, attributes: structs.QpAttr, mask: int) -> None:
        VERBS.call(f"modify_qp.{QpState(attributes.qp_state).name.lower()}", self.handle, attributes, mask)

    def initialise(self) -> None:
        """Moves from RESET to INIT, where receives can be posted. A datagram queue pair goes on to RTS."""
        place = {"port_num": self.port.number, "pkey_index": self.port.pkey_index}
        if self.shape.kind == QpType.UD:
            self.move_to(QpState.INIT, qkey=QKEY, **place)
            self.move_to(QpState.RTR)
            self.move_to(QpState.RTS, sq_psn=self.psn)
            return
        access = Access.REMOTE_WRITE
        if self.port.limits.max_qp_rd_atom:
            access |= Access.REMOTE_READ
        if self.port.limits.atomic_cap != IBV_ATOMIC_NONE:
            access |= Access.REMOTE_ATOMIC
        self.move_to(QpState.INIT, qp_access_flags=access, **place)

    def connect(self, other: Endpoint) -> None:
        """Moves from INIT to RTS, with the smaller MTU of the two ends."""
        here, there, config = self.port.address, other.address, self.port.trial.settings.config
        mtu = min(here.mtu, there.mtu)
        self.mtu, self.partner = mtu_bytes(mtu), there.name
        self._sends.path, self._receives.path = f"to {there.name}", f"from {there.name}"
        self.move_to(
            QpState.RTR,
            ah_attr=self.port.route_to(there),
            path_mtu=mtu,
            dest_qp_num=other.number,
            rq_psn=other.psn,
            max_dest_rd_atomic=min(here.reads, _MOST_READS),
            min_rnr_timer=_RNR_TIMER_640_US,
        )
        self.move_to(
            QpState.RTS,
            sq_psn=self.psn,
            timeout=config.qp_timeout,
            retry_cnt=config.qp_retries,
            rnr_retry=self.shape.rnr_retries,
            max_rd_atomic=min(self.port.limits.max_qp_init_rd_atom, there.reads, _MOST_READS),
        )

    def reset(self) -> None:
        """Moves from any state to INIT, with nothing pending."""
        self.move_to(QpState.RESET)
        self.expect_state(QpState.RESET)
        for queue in (self._sends, self._receives):
            queue.forget(len(queue.pending))
        # Far from the last connection's, so that its late packets mean nothing to the next.
        self.psn ^= 1 << 23
        self.initialise()

    def query(self, *names: str) -> structs.QpAttr:
        """Queries the named attributes. The result's other fields are undefined."""
        attributes = structs.QpAttr()
        VERBS.call("query_qp", self.handle, attributes, sum(_MASKS[name] for name in names), structs.QpInitAttr())
        return attributes

    def expect_state(self, state: QpState) -> None:
        seen = name_of(QpState, self.query("qp_state").qp_state)
        if seen != state.name:
            raise Mismatch(f"the queue pair is in {seen}, expected {state.name}", call="ibv_query_qp", error=seen)

    def prepare(self, *works: Work) -> tuple["ctypes.Array[structs.SendWr]", PostedRequest]:
        """Returns the requests as one chain, for the caller to post, and the last as a PostedRequest."""
        posted_requests = [self._sends.admit(work.expected) for work in works]
        return chain_of(works, [posted.wr_id for posted in posted_requests]), posted_requests[-1]

    def submit(self, chain: "ctypes.Array[structs.SendWr]") -> None:
        try:
            VERBS.call("post_send", self.handle, chain, ctypes.c_void_p(), at=self.port.ops.post_send)
        except DriverError:
            self._sends.forget(len(chain))
            raise

    def post(self, *works: Work) -> PostedRequest:
        """Posts the requests in one call, and returns the last."""
        chain, posted = self.prepare(*works)
        self.submit(chain)
        return posted

    def run(self, *works: Work) -> None:
        """Posts the requests and waits for the last."""
        self.post(*works).wait()

    def receive(self, target: Local, size: int | None = None, immediate: int | None = None) -> PostedRequest:
        """Posts a receive for a send of `size` bytes; by default, one that fills the target."""
        size = sum(region.size for region in regions_of(target)) if size is None else size
        what = f"{format_size(size)} receive"
        return self._post_receive(
            target, ExpectedCompletion("RECV", what, WcOpcode.RECV, length=size, immediate=immediate)
        )

    def receive_write(self, size: int, immediate: int) -> PostedRequest:
        """Posts the receive that a write with an immediate consumes."""
        what, opcode = f"receive of a {format_size(size)} write", WcOpcode.RECV_RDMA_WITH_IMM
        return self._post_receive((), ExpectedCompletion(opcode.name, what, opcode, length=size, immediate=immediate))

    def receive_error(self, target: Local, *statuses: Status) -> PostedRequest:
        """Posts a receive that must end with one of these errors."""
        return self._post_receive(target, ExpectedCompletion("RECV", "receive", WcOpcode.RECV, statuses))

    def _post_receive(self, target: Local, expected: ExpectedCompletion) -> PostedRequest:
        posted = self._receives.admit(expected)
        request = structs.RecvWr(posted.wr_id, None, *scatter_list(regions_of(target)))
        if self.shape.srq:
            VERBS.call("post_srq_recv", self.shape.srq, request, ctypes.c_void_p(), at=self.port.ops.post_srq_recv)
        else:
            VERBS.call("post_recv", self.handle, request, ctypes.c_void_p(), at=self.port.ops.post_recv)
        return posted


def reported_mtu(qp: Qp) -> int:
    """Returns the MTU that the driver reports. bnxt_re shifts it twice and always says 256, so there we return ours."""
    return qp.mtu if qp.port.limits.vendor_id == _BROADCOM else mtu_bytes(qp.query("path_mtu").path_mtu)


def reported_port(qp: Qp) -> int:
    """Returns the port that the driver reports, if it has several. ionic and older bnxt_re call their one port 0."""
    return qp.port.number if qp.port.limits.phys_port_cnt == 1 else int(qp.query("port_num").port_num)


def source_mask(port: Port) -> int:
    """Returns the bits of a completion's `src_qp` that can be trusted. bnxt_re's provider garbles the top byte."""
    return 0xFFFF if port.limits.vendor_id == _BROADCOM else 0xFF_FFFF


def reuses_queue_pairs(port: Port) -> bool:
    """Tells whether a reset queue pair works again. irdma takes RESET for its error state, and then refuses INIT."""
    return bool(port.limits.vendor_id != _INTEL)
