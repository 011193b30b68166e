"""How a check of libfabric ends when its partner dies or a call fails, and what it leaves behind."""

import re
import sys
from pathlib import Path

import pytest

from support.cli import Hva
from support.efa import SILENCE, live
from support.ofi import FEW_BUFFERS, PROVIDERS, over
from support.rails import cray_ex, one_efa

DIES = """
    import os, signal
    from hva import Peer, check
    from hva.kit.ofi import Ofi, trecv, tsend

    @check(category="site/ofi")
    def partner_dies(ofi: Ofi, peer: Peer) -> None:
        endpoint = ofi.connect(peer, "sendrecv")
        region = endpoint.region(64)
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
        endpoint.run((trecv if peer.is_target else tsend)(region, 1))
        peer.barrier()
        if peer.is_initiator:
            os.kill(os.getpid(), signal.SIG{})
        endpoint.run(trecv(region, 2))
"""
BOTH_DIE = """
    import os, signal
    from hva import Peer, check
    from hva.kit.ofi import Ofi

    @check(category="site/ofi")
    def both_die(ofi: Ofi, peer: Peer) -> None:
        ofi.endpoint("sendrecv")
        with open("pids", "a") as file:
            print(os.getpid(), file=file)
        peer.barrier()
        os.kill(os.getpid(), signal.SIGKILL)
"""
GIVES_UP = """
    from hva import check
    from hva.kit.ofi import Ofi, trecv, tsend
    from hva.kit.patterns import Pattern

    @check(category="site/ofi")
    def gives_up_halfway(ofi: Ofi) -> None:
        sender, receiver = ofi.loopback("sendrecv")
        source, target = sender.region(32 << 20, Pattern(1)), receiver.region(32 << 20)
        start = target.part(0, 64)
        poison, request = start.read(), receiver.post(trecv(target, 1))
        sender.post(tsend(source, 1))
        receiver.wait_for(lambda: start.read() != poison, "the first bytes")
        assert not request.done
"""
POSTS_A_RECEIVE = """
    from hva import check
    from hva.kit.ofi import Ofi, trecv

    @check(category="site/ofi")
    def leaves_a_receive(ofi: Ofi) -> None:
        endpoint = ofi.endpoint("sendrecv")
        endpoint.post(trecv(endpoint.region(1 << 20), 1))
"""
OUTLIVES_A_TIMEOUT = """
    from hva import check
    from hva.kit.ofi import Ofi, tsend
    from hva.kit.outcomes import Mismatch

    @check(category="site/ofi")
    def outlives_a_timeout(ofi: Ofi) -> None:
        sender, _ = ofi.loopback("sendrecv")
        try:
            sender.run(tsend(sender.region(64), 1))
        except Mismatch as error:
            assert error.error == "TIMEOUT"
        else:
            assert False
"""
OPENS = """
    from hva import check
    from hva.kit.ofi import Ofi

    @check(category="site/ofi")
    def opens(ofi: Ofi) -> None:
        ofi.endpoint("sendrecv")
"""
NAPS = """
    from hva import Peer, check
    from hva.agent import worker
    from hva.kit.ofi import Ofi

    @check(category="site/ofi")
    def naps(ofi: Ofi, peer: Peer) -> None:
        ofi.connect(peer, "rdma")
        naps, real = [], worker.nap_after

        def after_a_minute(_, **options):
            naps.append(real(60, **options))
            if len(naps) == 1:
                peer.send(None)
            return naps[-1]

        if peer.is_target:
            worker.nap_after = after_a_minute
            peer.receive(None)
            assert max(naps) <= 0.001
        else:
            peer.send(peer.receive(None))
"""
LEAKS = """
    from hva import check
    from hva.kit.ofi import Ofi
    from hva.kit.ofi.loopback import abandon

    @check(category="site/ofi")
    def frees_nothing(ofi: Ofi) -> None:
        ofi.endpoint("rdma").region(64)
        abandon(ofi.trial)
"""
# A walk loses the device at three sites, which its seed chooses.
LOSING_AT_EVERY_SITE = "from hva.prove import walk; walk._LOSSES = 1000; import hva.__main__"


@pytest.mark.parametrize(("provider", "signal"), [*((provider, "KILL") for provider in PROVIDERS), ("shm", "SEGV")])
def test_a_partner_that_dies_is_named_with_no_wait_for_a_deadline(hva, provider, signal):
    run = hva.site(DIES.format(signal), "-n", 2, "--set", "completion_timeout_s=3600", env=over(provider))
    assert (run.code, run.with_status("fail")) == (1, {"partner_dies"}), run
    assert re.search(rf"rank 1\b.*SIG{signal}", run.checks["partner_dies"]["reason"]), run
    assert "timeout" not in run.checks["partner_dies"]["reason"]
    pids = (hva.folder / "pids").read_text().split()
    assert [file for pid in pids for file in Path("/dev/shm").glob(f"{pid}:*")] == []


def test_ranks_that_are_all_killed_leave_no_shared_memory(hva):
    run = hva.site(BOTH_DIE, "-n", 2, env=over("shm"))
    pids = (hva.folder / "pids").read_text().split()
    assert (run.code, bool(pids)) == (1, True), run
    assert [file for pid in pids for file in Path("/dev/shm").glob(f"{pid}:*")] == []


@pytest.mark.parametrize("release", ["1.17", "2.6"])
def test_a_message_that_is_given_up_halfway_fails_no_close(hva, release):
    run = hva.site(GIVES_UP, env=over("tcp", release))
    assert run.with_status("pass") == {"gives_up_halfway"}, run


def test_cassini_closes_an_endpoint_before_the_memory_of_its_receives_is_freed(hva):
    run = hva.site(POSTS_A_RECEIVE, env=live(cray_ex(), hva.folder))
    assert run.with_status("pass") == {"leaves_a_receive"}, run


def test_efa_is_not_made_to_wait_for_a_stalled_send(hva):
    env = live(one_efa(), hva.folder, failing={"efa_0": SILENCE})
    run = hva.site(OUTLIVES_A_TIMEOUT, "--set", "completion_timeout_s=0.1", env=env)
    assert run.with_status("pass") == {"outlives_a_timeout"}, run


def test_a_rank_that_waits_for_its_partner_keeps_serving_its_reads(hva):
    run = hva.site(NAPS, "-n", 2, env=over("shm"))
    assert run.with_status("pass") == {"naps"}, run


@pytest.mark.parametrize("as_efa", [False, True])
def test_an_endpoint_that_could_not_be_bound_crashes_nothing(tmp_path, tcp, as_efa):
    hva = Hva(tmp_path, (sys.executable, "-c", LOSING_AT_EVERY_SITE))
    flags = ("--checks", hva.write("site.py", OPENS), "--filter", "opens", "--verbose")
    run = hva("prove", "--walk", *flags, env=(live(one_efa(), tmp_path) if as_efa else tcp) | FEW_BUFFERS)
    assert run.code == 0, run
    assert re.findall(r"named +(fail|lose) fi_ep_bind .*, 0\) failed", run.stdout) == ["fail", "lose"], run
    assert int(re.search(r"named=(\d+)", run.stdout)[1]) >= 20


def test_cassini_closes_an_endpoint_although_its_memory_could_not_be_closed(tmp_path):
    hva = Hva(tmp_path, (sys.executable, "-c", LOSING_AT_EVERY_SITE))
    flags = ("--checks", hva.write("site.py", POSTS_A_RECEIVE), "--filter", "leaves_a_receive")
    run = hva("prove", "--walk", *flags, env=live(cray_ex(), tmp_path) | FEW_BUFFERS)
    assert run.code == 0, run


def test_each_call_may_fail_and_nothing_is_left(hva):
    run = hva("prove", "--walk", "-n", 2, "--filter", "ofi_control_write_*", env=over("shm", "2.6"))
    assert run.code == 0, run
    assert int(re.search(r"named=(\d+)", run.stdout)[1]) >= 30


def test_the_walk_names_each_kind_of_object_that_is_left(hva, tcp):
    flags = ("--checks", hva.write("site.py", LEAKS), "--filter", "frees_nothing")
    run = hva("prove", "--walk", *flags, env=tcp)
    assert run.code == 1, run
    for maker in ("fabric", "domain", "cq_open", "av_open", "endpoint", "mr_regattr"):
        assert f"1 from fi_{maker}" in run.stdout, run


def test_the_sweep_spoils_libfabrics_transfers(hva):
    run = hva("prove", "--sweep", "-n", 2, "--filter", "ofi_read_arrives_intact", env=over("shm", "2.6"))
    assert run.code == 0, run
    assert "data faults caught 2 of 2" in run.stdout
