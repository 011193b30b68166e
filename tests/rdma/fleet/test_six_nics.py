"""A sweep over real Soft-RoCE devices, one of which a firewall rule breaks."""

import pytest

from hva.diagnose.loss import FEWEST_PACKETS
from hva.model.fleet import GPU_MEMORY_CHECK, HOST_MEMORY_CHECK
from support.rdma import PAIR, SMALL, proofs, shell

SIX = ("fleet", "-n", "6", "--hca", "rxe0,rxe1,rxe2,rxe3,rxe4,rxe5")
THREE = ("fleet", "--hca", "rxe1,rxe2,rxe3")
FABRIC = ("--filter", "pair_*")
IMPATIENT = ("--set", "qp_timeout=14")
RXE3 = "192.0.2.4"


@pytest.fixture(scope="module", autouse=True)
def _four_more_nics():
    shell("""for nic in 2 3 4 5; do
        ip link add eth$nic mtu 4200 type veth peer name cable$nic mtu 4200
        ip link set cable$nic master switch up
        ip address add 192.0.2.$((nic + 1))/24 dev eth$nic
        ip link set eth$nic up
        rdma link add rxe$nic type rxe netdev eth$nic
    done""")
    yield
    shell("for nic in 2 3 4 5; do rdma link delete rxe$nic; ip link delete eth$nic; done")


def errors_of(run):
    return [finding for finding in run.report["findings"] if finding["severity"] == "error"]


def test_six_healthy_nics_pass_with_a_rank_each(forked):
    run = forked("fleet", "--level", "quick")
    assert run.code == 0, run
    assert {HOST_MEMORY_CHECK, "every_active_port_carries_a_loopback"} <= run.with_status("pass")
    assert [node["topology"]["hca"] for node in run.report["nodes"]] == [f"rxe{nic}" for nic in range(6)]
    fleet = run.report["fleet"]
    assert (fleet["ports"], fleet["bad_parts"], fleet["exclude"]) == (6, [], "")
    seen = run.report["exercised"]
    assert (seen["ports"], 3 <= seen["port_pairs"] <= fleet["pairs"], seen["host_pairs"]) == (6, True, 0)


@pytest.mark.parametrize(
    ("rules", "cause", "words"),
    [
        ([f"ip saddr {RXE3}", f"ip daddr {RXE3}"], "gid-unreachable", "rxe3 doesn't send or receive packets,"),
        ([f"ip daddr {RXE3} meta length > 1200"], "path-mtu", "rxe3 doesn't receive large packets,"),
    ],
    ids=["IPv4 cut off", "large packets"],
)
def test_the_one_broken_nic_is_named(forked, wire, rules, cause, words):
    for rule in rules:
        wire.lose(rule)
    run = forked(*SIX, *FABRIC, *IMPATIENT)
    assert (run.code, [(each["part"], each["cause"]) for each in errors_of(run)]) == (1, [("rdma-vm/rxe3", cause)]), run
    assert errors_of(run)[0]["summary"].startswith(words)
    guid = shell("cat /sys/class/infiniband/rxe3/node_guid").strip()
    assert errors_of(run)[0]["serials"] == [f"rdma-vm/rxe3: GUID {guid}"]
    outcomes = run.checks[HOST_MEMORY_CHECK]["reduced_from"]
    assert outcomes == {str(rank): "fail" if rank == 3 else "pass" for rank in range(6)}
    assert "--exclude=rdma-vm\n" in run.stdout


def test_a_nic_that_loses_one_in_a_hundred_of_the_packets_that_it_sends_is_named(forked, wire):
    wire.lose(f"ip saddr {RXE3} numgen inc mod 100 == 7")
    run = forked(*THREE, *FABRIC)
    assert [(each["part"], each["cause"]) for each in errors_of(run)] == [("rdma-vm/rxe3", "packet-loss")], run
    assert (run.code, run.report["fleet"]["bad_parts"]) == (1, ["rdma-vm/rxe3"])


def test_a_nic_that_dies_after_its_first_test_is_named_alone(forked, wire):
    wire.lose(f"ip daddr {RXE3} numgen inc mod 1000000 > {FEWEST_PACKETS + 200}")
    run = forked(*THREE, *FABRIC, *IMPATIENT)
    assert [(each["part"], each["cause"]) for each in errors_of(run)] == [("rdma-vm/rxe3", "path-one-way")], run


def test_ports_meet_from_simulated_gpu_memory_and_are_measured(forked):
    flags = "--hca", "rxe0,rxe1", "--backend", "sim-hip", "--device", "0,1"
    run = forked("fleet", *flags, *FABRIC, *SMALL, "--kind", "perf", "--set", "perf_samples=3")
    assert (run.code, run.with_status("pass")) == (0, {HOST_MEMORY_CHECK, GPU_MEMORY_CHECK}), run
    fleet = run.report["fleet"]
    assert (fleet["gpu_ports"], list(fleet["bandwidth"]["rdma-vm"])) == (2, ["rxe0", "rxe1"])


def test_the_pair_checks_catch_their_faults(forked):
    run = forked("prove", "--verbose", *PAIR, *FABRIC, *SMALL, "--backend", "sim-hip")
    assert (run.code, proofs(run, "PROVEN")) == (0, {HOST_MEMORY_CHECK, GPU_MEMORY_CHECK}), run
