"""Whole runs on the simulator, whose GPUs are made sick from a site file."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.cli import Hva

HEAD = """
import threading
from hva import check
from hva.drivers.table import Table
from hva.kit.faults import flip_bit
from hva.kit.gpu import Gpu
from hva.kit.gpu.pairs import for_each_pair, peer_pairs
from hva.kit.needs import need
from hva.kit.patterns import Pattern
from hva.agent import worker

execute, invoke = worker.execute, Table._invoke
"""
HUNG_GPU = """
def on_gpu_2(body, trial):
    def hang(table, entry, *rest):
        return threading.Event().wait() if entry.op.startswith("memcpy") else invoke(table, entry, *rest)
    Table._invoke = hang if trial.slot.placement.gpu == 2 else invoke
    return execute(body, trial)
worker.execute = on_gpu_2

def copies(gpu: Gpu):
    gpu.alloc(4096, Pattern(1)).expect(Pattern(1))
check("first", category="site/a", scope="gpu", timeout_s=2)(copies)
for number in range(29):
    check(f"later{number}", category="site/b", scope="gpu")(copies)
check("no_gpu", category="site/c")(lambda: None)
"""
VARIOUS = """
from hva.inject.injector import Injection, Injector
flipping = Injection(declared=0), [flip_bit("memcpy_peer_async")]
worker.execute = lambda body, trial: execute(body, trial, Injector(*flipping))

@check(category="site/a", needs=[peer_pairs], scope="host")
def peers(gpu: Gpu):
    def copy(one, other):
        target, stream = other.alloc(4096), one.stream()
        stream.copy(target, one.alloc(4096, Pattern(1)))
        stream.wait()
        target.expect(Pattern(1))
    for_each_pair(gpu, copy)

@check(category="site/a")
def odd(gpu: Gpu):
    assert 1 == 2

@check(category="site/a")
def plain():
    assert 1 == 2

@need("a licence")
def licence():
    raise OSError("the server is away")
for name in ("one", "two"):
    check(name, category="site/b", needs=[licence])(lambda: None)
"""
KNOWN = """
@check(category="site/a")
def known(gpu: Gpu):
    assert 1 == 2
"""
DRIVER_DIES = """
import os
from pathlib import Path

read = worker.read_counters
worker.read_counters = lambda *what: os._exit(1) if Path("used").exists() else read(*what)

@check(category="site/a")
def last(gpu: Gpu):
    Path("used").touch()
"""
QUICK = ("--set", "rerun_failed=false", "--set", "experiment_timeout_s=2", "--set", "kill_grace_s=0.1")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    def run(source, *flags):
        hva = Hva(tmp_path_factory.mktemp("run"))
        hva.write("known.csv", "known,KNOWN_FAILURE,,fail,T-1\n")
        return hva.site(HEAD + source, "--backend", "sim-hip", *flags)

    known = (KNOWN, "--policy", "known.csv", "--allow-known-failures")
    with ThreadPoolExecutor() as pool:
        started = {"hung": pool.submit(run, HUNG_GPU, *QUICK), "known": pool.submit(run, *known)}
        started |= {"various": pool.submit(run, VARIOUS), "dies": pool.submit(run, DRIVER_DIES)}
    return {name: future.result() for name, future in started.items()}


def finding_of(run, check):
    (found,) = [each for each in run.report["findings"] if check in each["checks"]]
    return found


def test_thirty_checks_that_fail_for_one_reason_give_one_finding_that_can_be_repeated(runs):
    (found,) = runs["hung"].report["findings"]
    assert (found["cause"], found["evidence"], len(found["checks"])) == ("gpu-hung", "observed", 30), runs["hung"]
    assert found["part"].endswith("/GPU 51a0:5b:00.0")
    assert "--filter first --seed" in found["repeat"]


def test_only_what_needs_a_dead_gpu_fails_without_running(runs):
    results = {each["device"]: each for each in runs["hung"].checks["later7"]["results"]}
    assert results.pop("GPU 2")["reason"].startswith("not run, because of gpu-hung at ")
    assert [each["outcome"] for each in results.values()] == ["pass"] * 3
    assert runs["hung"].with_status("pass") == {"no_gpu"}


def test_the_console_gives_the_cause_once_and_the_verdict_names_the_part(runs):
    run, (found,) = runs["hung"], runs["hung"].report["findings"]
    assert [run.stdout.count(text) for text in ("[gpu-hung]", found["summary"], found["remedy"])] == [1, 1, 1]
    assert run.lines[-1] == f"ACCEPTANCE: FAIL — 30 test(s) failed the gate; bad part: {found['part']}"


def test_a_peer_copy_that_succeeds_with_wrong_data_names_the_two_gpus(runs):
    found = finding_of(runs["various"], "peers")
    assert found["cause"] == "p2p-corrupts-data"
    assert found["part"].endswith("/GPU 51a0:1b:00.0 -> GPU 51a0:3b:00.0")


def test_a_failure_that_no_rule_explains_says_what_was_ruled_out_and_comes_last(runs):
    found = finding_of(runs["various"], "odd")
    assert found == runs["various"].report["findings"][-1]
    assert found["summary"].startswith(
        "the cause is unknown; ruled out: copies to and from the GPU that hang or come back wrong; kernels"
    )
    assert runs["various"].checks["odd"]["results"][0]["rerun"]["outcome"] == "fail"


def test_checks_that_cannot_start_for_one_need_give_one_finding(runs):
    found = runs["various"].report["findings"][0]
    assert (found["cause"], found["checks"]) == ("site-code-failed", ["one", "two"])
    assert "the server is away" in found["summary"]


def test_a_check_without_a_device_gains_no_finding_and_no_experiment_is_reported(runs):
    assert not [each for each in runs["various"].report["findings"] if "plain" in each["checks"]]
    assert runs["various"].checks.keys() == {"peers", "odd", "plain", "one", "two"}


def test_an_allowed_known_failure_gains_no_finding(runs):
    run = runs["known"]
    assert (run.code, run.with_status("fail"), run.report["findings"]) == (0, {"known"}, []), run


def test_a_driver_that_no_longer_gives_its_counters_after_the_last_check_fails_the_run(runs):
    run = runs["dies"]
    causes = [each["cause"] for each in run.report["findings"]]
    assert (run.code, run.with_status("pass"), causes) == (1, {"last"}, ["probe-failed"]), run
