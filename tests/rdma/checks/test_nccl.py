"""Real NCCL over the simulator, through Soft-RoCE, between two ranks that it takes for two hosts."""

from pathlib import Path

import pytest

from support.nccl import libnccl
from support.rdma import ONCE, PAIR, PATH, named

THROUGH_THE_NICS = ("--backend", "sim-cuda", *PAIR, "--filter", "nics_collectives", "--max-bytes", "64KiB", *ONCE)


@pytest.fixture(autouse=True)
def _real_nccl(monkeypatch):
    monkeypatch.setenv("HVA_NCCL_LIBRARY", str(libnccl()))


def packets_received():
    counters = (Path(f"/sys/class/infiniband/{nic}/ports/1/hw_counters/rcvd_pkts") for nic in ("rxe0", "rxe1"))
    return [int(counter.read_text()) for counter in counters]


def test_verified_collectives_cross_the_wire(forked):
    before = packets_received()
    run = forked(*THROUGH_THE_NICS)
    assert (run.code, run.with_status("pass"), named(run)) == (0, {"nics_collectives"}, []), run
    assert [result["route"]["network"] for result in run.checks["nics_collectives"]["results"]] == ["IB", "IB"]
    # The test of the rails takes two packets.
    assert all(after - first > 100 for first, after in zip(before, packets_received(), strict=True))


def test_a_collective_that_hangs_where_large_packets_are_lost_ends_in_path_mtu(forked, wire):
    wire.lose("ip daddr 192.0.2.2 meta length > 1200")
    run = forked(*THROUGH_THE_NICS, "--set", "timeouts.nics_collectives=60")
    assert (run.code, run.with_status("fail"), run.report["stopped"]) == (1, {"nics_collectives"}, None), run
    assert "AllGather of" in run.checks["nics_collectives"]["reason"], run
    assert named(run) == [(PATH, "path-mtu")], run
    lost = "packets above 1024 B are lost on the way from rdma-vm/rxe0 to rdma-vm/rxe1"
    assert run.report["findings"][0]["summary"].endswith(lost)


def test_rails_that_do_not_reach_each_other_are_not_covered(forked, wire):
    wire.lose()
    run = forked(*THROUGH_THE_NICS)
    assert (run.with_status("na"), named(run)) == ({"nics_collectives"}, []), run
    assert "rails are apart" in run.checks["nics_collectives"]["not_covered"]
