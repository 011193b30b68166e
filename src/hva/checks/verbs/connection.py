"""The ways of bringing two reliable queue pairs together."""

from hva.drivers.verbs.structs import Ece
from hva.drivers.verbs.tables import CM, VERBS
from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit, lie
from hva.kit.needs import lacks_software, need
from hva.kit.outcomes import NotCovered, expect_equal
from hva.kit.patterns import Pattern, render
from hva.kit.peer import Peer
from hva.kit.verbs import Endpoint, Nic, Qp, QpState
from hva.kit.verbs.cm import ConnectionManager, ip_of, ipoib_subnets, why_ipoib_is_unfit
from hva.kit.verbs.domain import write_to_peer
from hva.kit.verbs.needs import UNSUPPORTED, symbol, unless_nic_has
from hva.kit.verbs.qp import reported_mtu, reported_port
from hva.machine.files import Root
from hva.model.spec import Unmet

CATEGORY = "verbs/connection"
POST = "post_send"


@check(
    "vat_rc_qp_lifecycle",
    category="verbs/datapath",
    catches=[fail("create_qp"), fail("modify_qp.rtr"), drop("modify_qp.rts"), lie("query_qp"), drop(POST)],
)
def queue_pair_goes_through_its_states(nic: Nic, peer: Peer) -> None:
    """NCCL walks each queue pair to RTS by hand. It must then hold what it was told, and carry data."""
    qp = nic.fresh_qp()
    qp.expect_state(QpState.RESET)
    qp.initialise()
    qp.expect_state(QpState.INIT)
    other = peer.exchange(qp.endpoint)
    qp.connect(other)
    qp.expect_state(QpState.RTS)
    expect_as_told(qp, other)
    write_to_peer(nic, qp, peer)
    nic.trial.note(f"MTU {qp.mtu}")


def expect_as_told(qp: Qp, other: Endpoint) -> None:
    expect_equal(qp.query("dest_qp_num").dest_qp_num, other.number, "the queue pair's destination")
    expect_equal(reported_mtu(qp), qp.mtu, "the queue pair's MTU")
    expect_equal(reported_port(qp), qp.port.number, "the queue pair's port")


@need("enhanced connection establishment", after=[symbol(VERBS, "query_ece"), symbol(VERBS, "set_ece")])
def ECE(nic: Nic) -> Unmet | None:
    qp, options = nic.qp(), Ece()
    offered = all(VERBS.attempt(op, qp.handle, options) not in UNSUPPORTED for op in ("query_ece", "set_ece"))
    return unless_nic_has(nic, offered, "ECE")


@check("vat_ece_negotiation", category=CATEGORY, needs=[ECE], catches=[fail("set_ece"), lie("query_ece"), drop(POST)])
def negotiated_options_carry_data(nic: Nic, peer: Peer) -> None:
    """As in NCCL, one end offers its NIC's options, such as selective repeat, and the other says which it took."""
    qp = nic.qp()
    other = peer.exchange(qp.endpoint)
    if peer.is_initiator:
        peer.send(_options_of(qp))
    vendor, options = peer.receive(tuple[int, int])
    VERBS.call("set_ece", qp.handle, Ece(vendor, options))
    qp.connect(other)
    if peer.is_target:
        peer.send(_options_of(qp))
    write_to_peer(nic, qp, peer)
    nic.trial.note(f"options {options:#x}")


def _options_of(qp: Qp) -> tuple[int, int]:
    VERBS.call("query_ece", qp.handle, ece := Ece())
    assert ece.vendor_id, "the NIC's ECE options name no vendor"
    return ece.vendor_id, ece.options


@need("RDMA CM", after=[symbol(CM, "establish")])
def CONNECTION_MANAGER(nic: Nic) -> Unmet | None:
    if Root().access("/dev/infiniband/rdma_cm"):
        return lacks_software("/dev/infiniband/rdma_cm, which the kernel module rdma_ucm provides, can't be opened")
    if not ip_of(nic):
        return lacks_software(f"{nic.port} has no routable IP address for RDMA CM")
    return lacks_software(why) if (why := why_ipoib_is_unfit(nic, Root())) else None


@check(category=CATEGORY, needs=[CONNECTION_MANAGER], catches=[fail("connect"), lie("get_cm_event"), flip_bit(POST)])
def rdma_cm_connects_by_ip_address(nic: Nic, peer: Peer) -> None:
    """UCX, MPI and storage clients connect through the kernel's manager, which needs routes that NCCL doesn't."""
    ours = list(ipoib_subnets(nic, Root()))
    theirs = peer.exchange(ours, list[str])
    if ours and theirs and set(ours).isdisjoint(theirs):
        raise NotCovered(f"the two ports are on different IPoIB subnets, {ours[0]} and {theirs[0]}")
    manager, qp = ConnectionManager(nic), nic.fresh_qp()
    private_data, answer = render(Pattern(10 + peer.rank), 32), render(Pattern(11 - peer.rank), 32)
    if peer.is_target:
        peer.send(manager.listen())
    else:
        manager.resolve(*peer.receive(tuple[str, int]))
    peer.barrier()
    heard = manager.accept(qp, private_data) if peer.is_target else manager.connect(qp, private_data)
    expect_equal(heard[: len(answer)].hex(), answer.hex(), "the other end's private data")
    write_to_peer(nic, qp, peer)
    manager.disconnect(first=peer.is_initiator)
    peer.barrier()
