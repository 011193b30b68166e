"""A check's second process, through the real command."""

from pathlib import Path

import pytest

from support.cli import Hva
from support.gpu import proofs

SOURCE = """
    import ctypes, os, signal, threading
    from hva import check
    from hva.drivers.call_hooks import in_flight
    from hva.kit.child import Child, Parent, in_child
    from hva.kit.faults import drop, fail
    from hva.kit.gpu import Gpu
    from hva.kit.outcomes import NotCovered
    from hva.kit.patterns import Pattern, render

    def echo(gpu: Gpu, parent: Parent, word: str):
        large = parent.receive(bytes)
        os.write(parent.descriptors[0], word.encode())
        parent.send((len(large), gpu.ordinal, os.environ["MOOD"], gpu.alloc(64, Pattern(3)).read()))

    @check("talks", category="site/x")
    def talks(gpu: Gpu, child: Child):
        source, sink = os.pipe()
        other = child.start(echo, gpu=2, environment={"MOOD": "calm"}, word="hello")
        other.send(bytes(1 << 20), [sink])
        assert other.receive(tuple[int, int, str, bytes]) == (1 << 20, 2, "calm", render(Pattern(3), 64))
        other.finish()
        assert os.read(source, 9) == b"hello"

    def tell_pid(parent: Parent):
        parent.send(os.getpid())
        parent.wait()

    @check("crowd", category="site/x")
    def crowd(child: Child):
        others = [child.start(tell_pid) for _ in range(32)]
        assert len({other.receive(int) for other in others}) == 32
        for other in others:
            other.send()
            other.finish()

    def misbehave(gpu: Gpu, parent: Parent, how: str):
        print(os.getpid(), file=open("pids", "a"), flush=True)
        with in_flight("someCall"):
            assert how != "mismatches", "wrong data"
            if how == "refused": gpu.backend.free(8)
            if how == "raises": {}["key"]
            if how == "uncovered": raise NotCovered("can't see")
            if how == "crashes": ctypes.string_at(0)
            if how == "exits": os._exit(0)
            if how == "starves": parent.wait()
            if how == "chatters": parent.send(1)
            if how in ("forgotten", "orphaned"): parent.send()
            if how in ("hangs", "forgotten", "orphaned"): threading.Event().wait()

    def declare(how):
        @check(how, category="site/x", timeout_s=2 if how == "hangs" else 60)
        def run(gpu: Gpu, child: Child):
            other = child.start(misbehave, how=how)
            if how in ("forgotten", "orphaned", "mute"):
                other.wait()
            if how == "orphaned":
                os.kill(os.getpid(), signal.SIGKILL)
            if how != "forgotten":
                other.finish()

    for how in os.environ.get("ENDINGS", "").split():
        declare(how)

    def clear(gpu: Gpu, parent: Parent):
        buffer = gpu.alloc(64)
        gpu.memset(buffer, 0)
        parent.send(buffer.read())

    @check("proves", category="site/x", catches=[in_child(drop("memset")), in_child(fail("free"))])
    def proves(gpu: Gpu, child: Child):
        other = child.start(clear)
        assert other.receive(bytes) == bytes(64)
        other.finish()
"""
ENDINGS = {
    "mismatches": "child 1: wrong data",
    "refused": "child 1: cuMemFree_v2(8) failed with CUDA_ERROR_INVALID_VALUE",
    "raises": "child 1: site.py:41: KeyError: 'key'",
    "crashes": "child 1 died of SIGSEGV in someCall",
    "exits": "child 1 exited with code 0 in someCall",
    "starves": "child 1: it still waits for a value",
    "chatters": "child 1 sent a value that the check never took",
    "mute": "child 1 ended without sending",
    "hangs": "timeout after 2 s in ",
    "forgotten": "the check ended without waiting for child 1",
    "orphaned": "the worker died of SIGKILL",
}


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    flags = "--backend", "sim-cuda", "--set", "rerun_failed=false"
    return Hva(tmp_path_factory.mktemp("child")).site(
        SOURCE, *flags, env={"ENDINGS": " ".join([*ENDINGS, "uncovered"])}
    )


def test_a_child_of_a_live_worker_has_a_driver_the_same_patterns_and_what_it_was_sent(run):
    assert run.checks["talks"]["status"] == "pass", run


def test_32_children_live_at_once(run):
    assert run.checks["crowd"]["status"] == "pass", run


@pytest.mark.parametrize("name", ENDINGS)
def test_however_a_child_goes_wrong_its_check_fails_with_the_reason(run, name):
    assert run.checks[name]["status"] == "fail"
    assert ENDINGS[name] in run.checks[name]["reason"]


def test_a_hang_names_the_child(run):
    assert "child 1" in run.checks["hangs"]["reason"]


def test_a_child_that_cannot_observe_is_no_pass(run):
    assert run.checks["uncovered"]["status"] == "na"


def test_no_child_outlives_the_run(run):
    pids = (run.folder / "pids").read_text().split()
    assert len(pids) >= len(ENDINGS)
    assert [pid for pid in pids if Path("/proc", pid).exists()] == []


def test_a_fault_reaches_a_child_and_counts_even_if_the_check_is_what_notices(hva):
    proof = hva("prove", "--checks", hva.write("site.py", SOURCE), "--filter", "proves", "--backend", "sim-hip")
    assert proofs(proof)["PROVEN"] == {"proves"}, proof


def test_a_crash_in_a_driver_call_is_the_machines_fault_and_an_exit_is_not(run):
    crash, gone = (run.checks[name]["results"][0] for name in ("crashes", "exits"))
    assert (crash.get("origin", "machine"), crash.get("call"), gone["origin"]) == ("machine", "someCall", "hva")
