"""The speed checks, on the test double and on real NCCL. No figure here is a speed of anything real."""

import pytest

DOUBLE = {"HVA_NCCL_LIBRARY": "double"}
PERF = ("--backend", "sim-cuda", "--kind", "perf", "--set", "perf_samples=3")
HOST = ("--filter", "host_collective_speed", "--set", "rerun_failed=false")
TWO_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1"}

# Changes the double's AllReduce of 1 MiB, from its fourth call on. The first three come before the timed ones.
MISBEHAVING = """
    import itertools
    from hva import check
    from hva.drivers.gpu.sim.nccl.double_communicator import Communicator

    healthy, calls = Communicator.all_reduce, itertools.count()

    def all_reduce(self, call):
        healthy(self, call)
        if self.rank == 1 and call.target.size == 1 << 20 and next(calls) >= 3:
            ACTION

    Communicator.all_reduce = all_reduce

    @check(category="site/unused")
    def unused(): ...
"""


def metrics_of(entry):
    [metrics] = [result["metrics"] for result in entry["results"] if "metrics" in result]
    return {(metric["name"], metric["size"]): metric for metric in metrics}


def test_a_cluster_reports_each_figure_once_and_a_floor_blames_no_one_gpu(hva):
    hosts = ("-n", 6, "-hosts", "127.0.0.[1-3]", "--filter", "cluster_collective_speed", "--max-bytes", "64KiB")
    floor = ("--gate-perf", "--set", "floors.cluster.busbw=1000")
    run = hva(*PERF, *hosts, *floor, env=DOUBLE | TWO_GPUS)
    metrics = metrics_of(run.checks["cluster_collective_speed"])
    assert {size for name, size in metrics if name == "latency"} == {8, 1024, 16384}
    # Each of 6 ranks has a whole number of 16-byte blocks.
    for prefix, size, factor in (("", 65536, 10 / 6), ("all_gather.", 65472, 5 / 6), ("all_to_all.", 65472, 5 / 6)):
        bus, algorithm = (metrics[prefix + name, size] for name in ("busbw", "algbw"))
        assert bus["samples"] == pytest.approx([factor * each for each in algorithm["samples"]], rel=2e-5)
    assert metrics["busbw", 65536]["receipt"]["device"] == "6 GPUs on 3 hosts"
    found = [(each["cause"], each["part"]) for each in run.report["findings"]]
    assert (run.code, found) == (1, [("slower-than-required", "the fabric")]), run


def test_the_time_of_a_call_includes_the_librarys_work(hva):
    run = hva(*PERF, *HOST, "--max-bytes", "4KiB", env=DOUBLE | TWO_GPUS | {"HVA_SIM_COLLECTIVE": "slow=p2p"})
    assert metrics_of(run.checks["host_collective_speed"])["latency", 8]["min"] >= 20_000


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        ("call.target.view()[-1] ^= 1", "AllReduce of 1 MiB of fp32, timed: the result is wrong within"),
        ("call.target.view()[0] ^= 1", "only rank 1 (GPU 1) got a wrong result"),
        ("self.aborted.wait()", "the communicator was aborted"),
    ],
)
def test_a_wrong_result_or_a_hang_among_the_timed_calls_fails_and_leaves_no_figure(hva, action, reason):
    site = hva.write("site.py", MISBEHAVING.replace("ACTION", action))
    limit = ("--set", "timeouts.host_collective_speed=8") if "wait" in action else ()
    run = hva(*PERF, *HOST, "--checks", site, *limit, env=DOUBLE | TWO_GPUS)
    entry = run.checks["host_collective_speed"]
    assert (entry["status"], entry.get("perf", {})) == ("fail", {}), run
    assert reason in entry["reason"]


def test_real_nccl_is_timed_in_the_operations_that_need_no_kernel(hva, nccl_library):
    run = hva(*PERF, *HOST, "--max-bytes", "256KiB", env=TWO_GPUS | {"HVA_NCCL_LIBRARY": nccl_library})
    assert run.code == 0, run
    names = {name for name, _ in metrics_of(run.checks["host_collective_speed"])}
    assert names == {"all_gather.algbw", "all_gather.busbw", "all_to_all.algbw", "all_to_all.busbw"}
