from hva.measure.perf_keys import parse
from support.rdma import ONCE, PAIR

PERF = (*PAIR, *ONCE, "--kind", "perf", "--set", "perf_samples=3", "--max-bytes", "4KiB")
METRICS = {f"{verb}.{what}" for verb in ("write", "read", "send") for what in ("bw", "lat", "lat.p99")}


def test_each_verb_has_a_bandwidth_and_a_latency_that_soft_roce_is_not_judged_by(forked):
    run = forked(*PERF, "--filter-category", "verbs/speed", "--gate-perf")
    assert run.code == 0, run
    assert {metric.name for entry in run.checks.values() for metric in parse(entry["perf"])} == METRICS
    [receipt] = [metric["receipt"] for metric in run.checks["deep_queue_of_writes_arrives"]["results"][1]["metrics"]]
    assert (receipt["depth"], receipt["stand_in"], receipt.get("link")) == (128, "a software NIC", None)
    assert "from rdma-vm/rxe1 to queue pair" in receipt["path"]
    assert receipt["path"].endswith("relaxed ordering")
    assert "not judged: a software NIC" in run.stdout


def test_a_dead_wire_ends_both_ranks_loops_with_the_nics_status_and_no_figure(forked, wire):
    wire.lose()
    run = forked(*PERF, "--filter", "ping_pong_of_writes_arrives", "--set", "qp_timeout=10")
    entry = run.checks["ping_pong_of_writes_arrives"]
    assert (entry["status"], entry["synth"], entry["perf"]) == ("fail", "", {}), run
    assert entry["results"][1]["error"] == "RETRY_EXC_ERR"
