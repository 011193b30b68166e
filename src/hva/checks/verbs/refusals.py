"""Errors: what the specification says a NIC must refuse, and a queue pair's way into the error state and out."""

from collections.abc import Callable
from dataclasses import replace

from hva.drivers.call_hooks import falls_back
from hva.drivers.errors import DriverError
from hva.drivers.verbs.constants import IBV_SRQ_LIMIT, Event
from hva.drivers.verbs.structs import SrqAttr
from hva.drivers.verbs.tables import VERBS
from hva.kit.check import check
from hva.kit.faults import driver_fault, drop, flip_bit, lie
from hva.kit.needs import need
from hva.kit.patterns import POISON, Pattern
from hva.kit.peer import Peer
from hva.kit.verbs import Access, Domain, HostRegion, Nic, QpState, Remote, Shape, Status, read, send, write
from hva.kit.verbs.domain import join, join_locally, paired_regions, write_locally, write_to_peer
from hva.kit.verbs.needs import PENSANDO, READS, SOFT_ROCE, SRQS, UNSUPPORTED, unless_nic_has
from hva.kit.verbs.qp import reuses_queue_pairs
from hva.model.spec import Unmet
from hva.model.units import KiB

CATEGORY = "verbs/recovery"
HIDE_ERROR = driver_fault("hide_error", "poll_cq")
# One packet at any MTU, so nothing may be written before the refusal.
SIZE = 256
# A region that must stay untouched, and a way to it that is not allowed.
ForbiddenAccess = Callable[[Nic], tuple[HostRegion, Remote]]

_NO_ERROR_STATE, _NO_RESET = drop("modify_qp.err"), drop("modify_qp.reset")


def _on_soft_roce(nic: Nic, status: Status) -> list[Status]:
    """Allows the error that Linux 6.12's Soft-RoCE gives instead of the specification's. No other NIC may give it."""
    return [status] if nic.port.limits.vendor_id in SOFT_ROCE else []


def wrong_key(nic: Nic) -> tuple[HostRegion, Remote]:
    region = nic.region(SIZE)
    return region, Remote(region.address, region.rkey ^ 0xFF)


def _one_byte_too_far(nic: Nic) -> tuple[HostRegion, Remote]:
    region = nic.region(SIZE)
    return region, region.remote.at(1)


def _read_only(nic: Nic) -> tuple[HostRegion, Remote]:
    region = nic.region(SIZE, access=Access.LOCAL_WRITE | Access.REMOTE_READ)
    return region, region.remote


def _deregistered(nic: Nic) -> tuple[HostRegion, Remote]:
    region = nic.region(SIZE)
    nic.free(region.handle)
    return region, region.remote


def _another_domain(nic: Nic) -> tuple[HostRegion, Remote]:
    region = Domain(nic.port).region(SIZE)
    return region, region.remote


@check("write_with_a_wrong_key_is_refused", category=CATEGORY, catches=[HIDE_ERROR], given={"way": wrong_key})
@check("write_out_of_bounds_is_refused", category=CATEGORY, catches=[HIDE_ERROR], given={"way": _one_byte_too_far})
@check("write_without_the_right_is_refused", category=CATEGORY, catches=[HIDE_ERROR], given={"way": _read_only})
@check("write_to_another_domain_is_refused", category=CATEGORY, catches=[HIDE_ERROR], given={"way": _another_domain})
@check(
    "write_to_a_freed_region_is_refused", category=CATEGORY, catches=[drop("dereg_mr")], given={"way": _deregistered}
)
def forbidden_write_is_refused(nic: Nic, way: ForbiddenAccess) -> None:
    """A stale or mistaken key must end in an error, or it would silently overwrite memory that has another use."""
    near, _ = nic.loopback()
    source = nic.region(SIZE, Pattern(1))
    protected, remote = way(nic)
    near.run(write(source, remote).refused(Status.REM_ACCESS_ERR))
    protected.expect(POISON, "the protected region")


@check(category=CATEGORY, catches=[HIDE_ERROR, drop("post_send")])
def write_from_a_wrong_local_key_is_refused(nic: Nic) -> None:
    """The sender's own key is checked too, or a mistaken one would send whatever lies at that address."""
    near, _ = nic.loopback()
    source, target = nic.region(SIZE, Pattern(1)), nic.region(SIZE)
    lax = _on_soft_roce(nic, Status.WR_FLUSH_ERR)
    near.run(write(replace(source, lkey=source.lkey ^ 0xFF), target.remote).refused(Status.LOC_PROT_ERR, *lax))
    target.expect(POISON, "the refused write's target")


@check(category=CATEGORY, needs=[READS], catches=[HIDE_ERROR])
def read_without_the_right_is_refused(nic: Nic) -> None:
    """A region that was registered for writing must not give its contents away."""
    near, _ = nic.loopback()
    secret, target = nic.region(SIZE, Pattern(1), Access.LOCAL_WRITE | Access.REMOTE_WRITE), nic.region(SIZE)
    near.run(read(target, secret.remote).refused(Status.REM_ACCESS_ERR))
    target.expect(POISON, "the refused read's target")


@check(category=CATEGORY, catches=[HIDE_ERROR])
def send_without_a_receive_is_refused(nic: Nic) -> None:
    """A sender that has run out of retries must learn that its message went nowhere."""
    near, _ = nic.loopback(Shape(rnr_retries=0))
    near.run(send(nic.region(SIZE, Pattern(1))).refused(Status.RNR_RETRY_EXC_ERR))


@check("vat_cqe_error_codes", category=CATEGORY, catches=[HIDE_ERROR, drop("post_send")])
def each_mistake_has_its_own_status(nic: Nic, peer: Peer) -> None:
    """NCCL logs the status and nothing else, so it must tell one mistake from another, and from the fallout."""
    ours = nic.region(SIZE, Pattern(1) if peer.is_initiator else POISON)
    theirs = peer.exchange(ours.remote)
    wrong_rkey, too_long = nic.connect(peer), nic.connect(peer)
    # NICs differ in which end they blame for a send that is longer than its receive.
    if peer.is_initiator:
        refused = write(ours, Remote(theirs.address, theirs.rkey ^ 0xFF)).refused(Status.REM_ACCESS_ERR)
        # Under adaptive routing the second may arrive first, so it is empty.
        wrong_rkey.run(refused, write((), theirs).refused(Status.WR_FLUSH_ERR))
        too_long.run(send(ours).refused(Status.REM_INV_REQ_ERR, Status.REM_OP_ERR))
    else:
        lax = _on_soft_roce(nic, Status.LOC_QP_OP_ERR)
        too_long.receive_error(nic.region(SIZE // 2), Status.LOC_LEN_ERR, Status.REM_INV_REQ_ERR, *lax).wait()
        ours.expect(POISON, "the target of the refused write")
    peer.barrier()


@need("reuse of a queue pair after a reset")
def REUSE(nic: Nic) -> Unmet | None:
    return unless_nic_has(nic, reuses_queue_pairs(nic.port), "way to reuse a queue pair after a reset")


@check(
    "vat_qp_err_transition",
    category=CATEGORY,
    sends=False,
    catches=[_NO_ERROR_STATE, _NO_RESET.where(REUSE), HIDE_ERROR],
)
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
    ours, theirs = paired_regions(nic, peer, 4 * KiB, tag=2)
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
    """Excludes the two NICs that report a wrong key only in the sender's completion. No attribute shows this."""
    return unless_nic_has(nic, nic.port.limits.vendor_id not in (*PENSANDO, *SOFT_ROCE), "event for an access error")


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
    return unless_nic_has(nic, code not in UNSUPPORTED, "limit on shared receive queues")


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
