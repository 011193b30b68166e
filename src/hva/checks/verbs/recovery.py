"""A queue pair's way into the error state and out again, and the events that announce trouble."""

from hva.checks.verbs.refusals import CATEGORY, HIDE_ERROR, SIZE, wrong_key
from hva.drivers.call_hooks import falls_back
from hva.drivers.errors import DriverError
from hva.drivers.verbs.constants import IBV_SRQ_LIMIT, Event
from hva.drivers.verbs.structs import SrqAttr
from hva.drivers.verbs.tables import VERBS
from hva.kit.check import check
from hva.kit.faults import drop, flip_bit, lie
from hva.kit.needs import need
from hva.kit.patterns import POISON, Pattern
from hva.kit.peer import Peer
from hva.kit.verbs import Nic, QpState, Shape, Status, send, write
from hva.kit.verbs.domain import join, join_locally
from hva.kit.verbs.needs import PENSANDO, SOFT_ROCE, SRQS, UNSUPPORTED, unless
from hva.kit.verbs.quirks import reuses_queue_pairs
from hva.kit.verbs.transfers import facing_regions, write_locally, write_to_peer
from hva.model.spec import Unmet
from hva.model.units import KiB

_NO_ERROR_STATE, _NO_RESET = drop("modify_qp.err"), drop("modify_qp.reset")


@need("reuse of a queue pair after a reset")
def REUSE(nic: Nic) -> Unmet | None:
    return unless(nic, reuses_queue_pairs(nic.port), "way to reuse a queue pair after a reset")


@check("vat_qp_err_transition", category=CATEGORY, catches=[_NO_ERROR_STATE, _NO_RESET.where(REUSE), HIDE_ERROR])
def error_state_flushes_what_is_pending(nic: Nic, peer: Peer) -> None:
    """An abort gets its buffers back by forcing the error state: every pending receive returns, in order, unused."""
    qp, buffers = nic.connect(peer), nic.region(4 * KiB)
    pending = [qp.receive_error(part, Status.WR_FLUSH_ERR) for part in buffers.split(4)]
    qp.move_to(QpState.ERR)
    qp.expect_state(QpState.ERR)
    pending[-1].wait()
    buffers.expect(POISON, "the flushed receives")
    if reuses_queue_pairs(nic.port):
        qp.reset()
    else:
        nic.trial.note("not reset: this driver can't reuse a queue pair")


@check(
    "vat_rc_qp_reset_recovery",
    category=CATEGORY,
    needs=[REUSE],
    timeout_s=45,
    catches=[_NO_ERROR_STATE, _NO_RESET, flip_bit("post_send", nth=3)],
)
def reset_queue_pairs_carry_data_again(nic: Nic, peer: Peer) -> None:
    """After a link flap NCCL resets and reconnects the queue pairs that it has, instead of making new ones."""
    qp = nic.connect(peer)
    write_to_peer(nic, qp, peer, tag=1)
    ours, theirs = facing_regions(nic, peer, 4 * KiB, tag=2)
    if peer.is_initiator:
        qp.move_to(QpState.ERR)
        try:
            with falls_back("some providers know the state, and refuse the request outright"):
                qp.run(write(ours, theirs).refused(Status.WR_FLUSH_ERR))
        except DriverError as error:
            if error.call != "ibv_post_send":
                raise
    peer.barrier()
    qp.reset()
    join(qp, peer)
    write_to_peer(nic, qp, peer, tag=3)
    if peer.is_target:
        ours.expect(POISON, "the target of a write that was posted in the error state")


@check(
    "vat_rc_qp_reset_recovery_loopback", category=CATEGORY, needs=[REUSE], catches=[_NO_RESET, drop("post_send", nth=2)]
)
def reset_loopback_carries_data_again(nic: Nic) -> None:
    """The same recovery within one NIC, which tells a fault of its firmware from one of the fabric."""
    near, far = nic.loopback(Shape(inline=0))
    write_locally(nic, near, nic.region(64), tag=1)
    near.move_to(QpState.ERR)
    near.reset()
    far.reset()
    join_locally(near, far)
    write_locally(nic, near, nic.region(64), tag=2)


@need("events for access errors")
def ACCESS_EVENTS(nic: Nic) -> Unmet | None:
    """No attribute tells. These two are known to report a wrong key only in the sender's completion."""
    return unless(nic, nic.port.limits.vendor_id not in (*PENSANDO, *SOFT_ROCE), "event for an access error")


@check(
    "vat_async_event_monitor", category=CATEGORY, needs=[ACCESS_EVENTS], catches=[lie("get_async_event"), HIDE_ERROR]
)
def access_error_raises_an_event(nic: Nic) -> None:
    """The target of a bad write has no completion to look at. NCCL's event thread is how it learns of the failure."""
    near, far = nic.loopback()
    _, forbidden = wrong_key(nic)
    near.run(write(nic.region(SIZE, Pattern(1)), forbidden).refused(Status.REM_ACCESS_ERR))
    kinds = (Event.QP_FATAL, Event.QP_REQ_ERR, Event.QP_ACCESS_ERR)
    nic.trial.note(nic.port.expect_event([far.handle, near.handle], kinds))


@need("a limit on shared receive queues", after=[SRQS])
def SRQ_LIMIT(nic: Nic) -> Unmet | None:
    code = VERBS.attempt("modify_srq", nic.srq(depth=16), SrqAttr(srq_limit=0), IBV_SRQ_LIMIT)
    return unless(nic, code not in UNSUPPORTED, "limit on shared receive queues")


@check(category=CATEGORY, needs=[SRQ_LIMIT], catches=[lie("get_async_event")])
def draining_shared_queue_raises_an_event(nic: Nic) -> None:
    """Events reach a process by a path of their own. This one can be provoked without breaking anything."""
    # bnxt_re has the event only on a queue that was made with a limit, and arms it at the next receive that is posted.
    srq = nic.srq(depth=16, limit=8)
    near, far = nic.loopback(Shape(srq=srq))
    source, target = nic.region(16 * SIZE, Pattern(1)), nic.region(16 * SIZE)
    *earlier, last = target.split(16)
    for part in earlier:
        far.receive(part)
    VERBS.call("modify_srq", srq, SrqAttr(srq_limit=8), IBV_SRQ_LIMIT)
    arrival = far.receive(last)
    near.run(*map(send, source.split(16)))
    arrival.wait()
    target.expect(Pattern(1))
    nic.trial.note(nic.port.expect_event([srq], [Event.SRQ_LIMIT_REACHED]))
