from hva.model.facts import Placement, RankSlot
from hva.model.report import Exercised
from hva.model.result import Result
from hva.runner.execute import DeviceTally


def counted(*calls):
    """Of a pair on two hosts whose sender fails, and takes its partner with it."""
    slots = [
        RankSlot(rank=rank, host=host, worker_index=0, placement=Placement(hca="a", port=1))
        for rank, host in enumerate("xy")
    ]
    target = Result("fail", failed_by="partner", ports=("a:1",))
    sender = Result("fail", failed_by="call", ports=("a:1",), calls=calls)
    tally = DeviceTally()
    tally.add(dict(zip(slots, (target, sender), strict=True)), paired=True)
    return tally.counts()


def test_a_pair_and_both_its_ports_count_only_if_data_was_sent():
    assert counted("ibv_post_send") == Exercised(ports=2, port_pairs=1, host_pairs=1)
    assert counted("ibv_modify_qp") == Exercised()
