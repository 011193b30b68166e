"""The collective checks on the test double, which stands in for the kernels that the simulator can't run."""

import pytest

DOUBLE = {"HVA_NCCL_LIBRARY": "double"}
SMALL = ("--max-bytes", "32KiB")
OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "send_receive")
PARTS = (*OPERATIONS, "collective_graph")


@pytest.mark.parametrize(("backend", "words"), [("sim-cuda", "flood"), ("sim-cuda", "version=2.21.5"), ("sim-hip", "")])
def test_a_lone_rank_runs_every_operation_on_all_gpus_with_one_communicator(hva, backend, words):
    run = hva(
        "--backend", backend, "--filter-category", "collective/*", *SMALL, env=DOUBLE | {"HVA_SIM_COLLECTIVE": words}
    )
    assert (run.code, run.report["findings"]) == (0, []), run
    passed = [run.checks[f"host_{name}"] for name in PARTS]
    assert [[each["outcome"] for each in entry["results"]] for entry in passed] == [["pass"] * 4] * len(PARTS)
    assert sum("ncclCommInitRank" in entry["calls"] for entry in passed) == 1
    assert ("ncclSend" in run.checks["host_all_to_all"]["calls"]) == words.startswith("version")
    assert max(len(each.get("output", "")) for entry in passed for each in entry["results"]) < 1000


def test_several_hosts_run_every_operation_together_with_one_rank_to_a_gpu(hva):
    hosts = ("-n", 6, "-hosts", "127.0.0.[1-2]", "--device", "0,1,0")
    run = hva(*hosts, "--backend", "sim-cuda", "--filter-category", "collective/cluster", *SMALL, env=DOUBLE)
    assert run.with_status("pass") >= {f"cluster_{name}" for name in PARTS}, run
    assert [each.get("rank", 0) for each in run.checks["cluster_all_reduce"]["results"]] == [0, 1, 3, 4]


def test_a_proof_catches_each_fault_on_each_rank_and_names_that_rank(hva):
    command = (
        "prove",
        "--backend",
        "sim-cuda",
        "-n",
        3,
        "--filter",
        "host_all_reduce",
        "--max-bytes",
        "4KiB",
        "--verbose",
    )
    started = [hva.start(*command, "--seed", seed, "--allow-busy", env=DOUBLE) for seed in range(3)]
    lines = [line.strip() for process in started for line in hva.finish(process).lines]
    for kind in ("drop", "flip_bit", "stale", "stall"):
        for rank in range(3):
            [line] = [line for line in lines if f"{kind}(all_reduce) on rank {rank}:" in line]
            assert line.startswith("caught")
            assert f"rank {rank} (GPU {rank})" in line


STUCK = """
    import threading
    from hva import check
    from hva.kit.collective.fixture import HostCommunicator

    @check(category="site/stuck", scope="gpu", uses=["collective"], timeout_s=8, disruptive=True)
    def one_rank_never_comes(communicator: HostCommunicator):
        [case, *_] = communicator.cases("all_reduce")
        buffer = communicator.buffer(case.extent)
        if communicator.rank == {rank}:
            threading.Event().wait()
        communicator.verify(case, buffer)
"""


@pytest.mark.parametrize("rank", [0, 2])
def test_a_hang_aborts_the_communicator_and_names_the_rank_that_never_arrived(hva, rank):
    run = hva.site(STUCK.format(rank=rank), "--backend", "sim-cuda", "--set", "diagnose=false", env=DOUBLE)
    entry = run.checks["one_rank_never_comes"]
    assert run.code == 1
    assert f"hung until the limit of 8 s: rank {rank}" in entry["reason"]
    assert entry["reason"].endswith("never arrived; the communicator was aborted")
    assert {tuple(each["suspects"]) for each in entry["results"] if "suspects" in each} == {(rank,)}
