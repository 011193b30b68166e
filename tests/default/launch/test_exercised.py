from hva.launch.exercised import DeviceTally
from hva.model.facts import Placement, Seat
from hva.model.report import Exercised
from hva.model.result import Result


def counted(*calls):
    """Of a pair on two hosts whose sender fails, and takes its partner with it."""
    seats = [Seat(rank=rank, host=host, slot=0, placement=Placement(hca="a", port=1)) for rank, host in enumerate("xy")]
    target = Result("fail", failed_by="partner", ports=("a:1",))
    sender = Result("fail", failed_by="call", ports=("a:1",), calls=calls)
    tally = DeviceTally()
    tally.add(dict(zip(seats, (target, sender), strict=True)), paired=True)
    return tally.counts()


def test_a_pair_and_both_its_ports_count_only_if_data_was_sent():
    assert counted("ibv_post_send") == Exercised(ports=2, port_pairs=1, host_pairs=1)
    assert counted("ibv_modify_qp") == Exercised()
