import random

import pytest

from hva.diagnose.loss import FEWEST_PACKETS, Spell, judge_spells

PACKETS = 100_000
MLX5 = ("port_xmit_packets", "port_rcv_packets")


def spell(risen, *, lost=0, copies=0, at_rest=None, at_the_target=None, names=MLX5):
    """The target acknowledges every hundredth packet."""
    sent, received = names
    sender = {sent: PACKETS + copies, received: PACKETS // 100, **risen}
    target = {sent: PACKETS // 100, received: PACKETS + copies - lost}
    ends = (
        [dict.fromkeys(busy, 0), busy, {name: count + (more or {}).get(name, 0) for name, count in busy.items()}]
        for busy, more in ((sender, at_rest), (target, at_the_target))
    )
    return Spell(PACKETS, *ends)


def lossy(count, name="packet_seq_err", **more):
    return spell({name: count}, lost=count, copies=count, **more)


@pytest.mark.parametrize(
    "name", ["packet_seq_err", "local_ack_timeout_err", "to_retransmits", "tx_rdma_retx_pkts", "req_rx_pkt_seq_err"]
)
@pytest.mark.parametrize(("count", "seen"), [(0, "works"), (900, "retransmits"), (1000, "loses many")])
def test_one_packet_in_a_hundred_is_too_many(name, count, seen):
    assert judge_spells([lossy(count, name)] * 2).seen == seen


@pytest.mark.parametrize(("second", "seen"), [(0, "works"), (50, "retransmits")])
def test_a_second_run_must_confirm_it(second, seen):
    assert judge_spells([lossy(5000), lossy(second)]).seen == seen


def test_two_counters_of_the_same_packets_do_not_add_up():
    both = spell({"completer_retry_err": 600, "rcvd_seq_err": 600}, lost=600, copies=600)
    assert judge_spells([both] * 2).seen == "retransmits"


@pytest.mark.parametrize("end", ["at_rest", "at_the_target"])
def test_a_port_that_others_use_only_warns(end):
    observation = judge_spells([lossy(5000, **{end: {"port_rcv_packets": PACKETS}})] * 2)
    assert observation.seen == "retransmits"
    assert "other traffic" in observation.detail


def test_management_packets_do_not_make_a_port_shared():
    assert judge_spells([lossy(5000, at_rest={"port_rcv_packets": 20})] * 2).seen == "loses many"


def test_retransmissions_that_go_on_without_our_traffic_are_not_ours():
    assert judge_spells([lossy(5000, at_rest={"packet_seq_err": 2000})] * 2).seen == "untried"


def test_a_late_retransmission_in_a_rest_hides_no_loss():
    assert judge_spells([lossy(5000, at_rest={"packet_seq_err": 1})] * 2).seen == "loses many"


def test_congestion_marks_and_packets_out_of_order_are_no_loss():
    marks = dict.fromkeys(("np_ecn_marked_roce_packets", "rp_cnp_handled", "rx_rdma_cnp_pkts", "out_of_sequence"), 9000)
    assert judge_spells([spell(marks)] * 2).seen == "works"
    assert judge_spells([spell({"packet_seq_err": 5000}, copies=40_000)] * 2).seen == "works"


def test_counts_of_packets_that_are_absent_or_leave_out_the_copies_excuse_nothing():
    assert judge_spells([lossy(5000, names=("a", "b"))] * 2).seen == "loses many"
    assert judge_spells([spell({"packet_seq_err": 5000})] * 2).seen == "loses many"


@pytest.mark.parametrize(("share", "least", "most"), [(0.01, 195, 200), (0.001, 0, 0)])
def test_chance_hardly_decides_whether_the_shortest_spells_lose_too_many(share, least, most):
    rng = random.Random(1)

    def short_spell():
        counts = [{"packet_seq_err": n} for n in (0, *[sum(rng.random() < share for _ in range(FEWEST_PACKETS))] * 2)]
        return Spell(FEWEST_PACKETS, counts, [{}] * 3)

    assert least <= sum(judge_spells([short_spell(), short_spell()]).seen == "loses many" for _ in range(200)) <= most
