import json
import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

from support.rdma import IN_HOST_MEMORY, NOT_ON_SOFT_ROCE, ONCE, PAIR, PATH, named, shell

IMPATIENT = (*ONCE, "--set", "qp_timeout=14")


def initiator_of(run, name):
    return next(result for result in run.checks[name]["results"] if result.get("rank") == 1)


def test_with_every_packet_lost_each_check_that_crosses_the_wire_fails_for_one_finding(forked, wire):
    wire.lose()
    run = forked(*PAIR, *IN_HOST_MEMORY, *IMPATIENT, "--set", "completion_timeout_s=3")
    assert (run.code, run.report["verdict"], run.report["stopped"]) == (1, "FAIL", None), run
    pairs = {name for name, entry in run.checks.items() if entry["topology"] == "two_node"}
    sends_nothing = {"vat_qp_err_transition"}
    assert pairs - run.with_status("fail") - NOT_ON_SOFT_ROCE == sends_nothing, run
    assert {entry["synth"] for entry in run.checks.values()} == {""}, run
    assert named(run) == [(PATH, "path-dead")], run
    assert set(run.report["findings"][0]["checks"]) == run.with_status("fail") <= pairs
    assert run.checks["vat_rdma_write"]["reason"] == f"not run, because of path-dead at {PATH}"


def test_with_only_large_packets_lost_small_transfers_pass_and_large_ones_fail(forked, wire):
    wire.lose("meta length > 1200")
    run = forked(*PAIR, "--filter", "vat_[ir][nd]*", *ONCE)
    assert (run.code, run.report["stopped"]) == (1, None), run
    assert run.with_status("pass") == {"vat_inline_send"}, run
    assert "4 KiB write to rdma-vm/rxe0 ended with RETRY_EXC_ERR" in initiator_of(run, "vat_rdma_write")["reason"]
    assert named(run) == [(PATH, "path-mtu")], run
    assert "packets above 1024 B are lost" in run.report["findings"][0]["summary"]


def test_the_loss_of_one_packet_in_fifty_is_repaired_and_fails_the_gate(forked, wire):
    wire.lose("numgen inc mod 50 == 7")
    run = forked(*PAIR, "--filter", "vat_rdma_write")
    assert (run.code, run.with_status("pass")) == (1, {"vat_rdma_write"}), run
    assert named(run) == [(PATH, "packet-loss")], run


def test_the_loss_of_one_packet_in_four_hundred_passes_with_a_warning(forked, wire):
    wire.lose("numgen inc mod 400 == 7")
    run = forked(*PAIR, "--filter", "vat_rdma_write")
    assert (run.code, named(run)) == (0, [(PATH, "packet-loss")]), run


def test_packets_that_arrive_out_of_order_are_no_loss(forked):
    """Soft-RoCE gives a whole write one set of retries, which reordering can use up. So it gets NCCL's endless 7."""

    def sent_again():
        return int(Path("/sys/class/infiniband/rxe1/ports/1/hw_counters/completer_retry_err").read_text())

    before = sent_again()
    # About every 20th packet overtakes. A mere rate could miss all of the check's 82 packets.
    shell("tc qdisc add dev eth1 root netem delay 2ms reorder 50% gap 19 limit 100000")
    try:
        run = forked(*PAIR, "--filter", "vat_rdma_write", "--set", "qp_retries=7")
    finally:
        shell("tc qdisc del dev eth1 root")
    assert sent_again() > before
    assert (run.code, named(run)) == (0, []), run


def test_packets_that_are_damaged_on_the_wire_are_repaired_and_fail_the_gate(forked, wire):
    wire.damage("numgen inc mod 50 == 7")
    run = forked(*PAIR, "--filter", "vat_rdma_write")
    assert (run.code, run.with_status("pass")) == (1, {"vat_rdma_write"}), run
    assert named(run) == [(PATH, "packet-loss")], run


def test_a_rank_killed_in_mid_transfer_fails_that_check_alone(hva, wire):
    wire.lose()
    patient = ("--set", "qp_timeout=20", "--set", "completion_timeout_s=60")
    process = hva.start(*PAIR, "--filter", "vat_rdma_write*", *ONCE, *patient)
    while not wire.has_lost_any():
        with suppress(subprocess.TimeoutExpired):
            process.wait(0.5)
        assert process.returncode is None, hva.finish(process)
    (worker,) = {qp["pid"] for qp in json.loads(shell("rdma -j resource show qp link rxe1/1")) if "pid" in qp}
    assert process.pid in ancestors_of(worker)
    os.kill(worker, signal.SIGKILL)
    wire.mend()
    run = hva.finish(process)
    assert (run.code, run.report["stopped"]) == (1, None), run
    assert run.with_status("fail") == {"vat_rdma_write"}, run
    assert run.with_status("pass") == {"vat_rdma_write_with_imm", "vat_rdma_write_chain"}
    target, initiator = run.checks["vat_rdma_write"]["results"]
    assert (target["failed_by"], initiator["synth"]) == ("partner", "crash")


def ancestors_of(pid):
    while pid > 1:
        pid = int(Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[1])
        yield pid
