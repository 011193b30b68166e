"""Whatever a check does, it costs that check and never the run."""

import json
import re
import textwrap

import pytest

from support.cli import Hva
from support.processes import beacon, is_gone, unkillable

FAILURES = {
    "bare_assert": ("assert 1 + 1 == 3", "", "site.py:"),
    "assert_with_message": ("assert False, 'the fan is off'", "", "the fan is off"),
    "exception": ("{}['key']", "", "KeyError"),
    "sys_exit_0": ("sys.exit(0)", "", "SystemExit"),
    "hard_exit_0": ("os._exit(0)", "corrupt", "no valid result"),
    "returns_false": ("return False", "", "returned False"),
    "thread_raises": ("t = threading.Thread(target=lambda: 1 / 0); t.start(); t.join()", "", "in a thread"),
    "callback_raises": ("ctypes.CFUNCTYPE(None)(lambda: 1 / 0)()", "", "callback"),
    "killed": ("os.kill(os.getpid(), 9)", "crash", "SIGKILL"),
    "stopped": ("os.kill(os.getpid(), signal.SIGSTOP)", "timeout", "timeout"),
    "kills_its_parent": ("os.kill(os.getppid(), 9); signal.pause()", "crash", "SIGKILL"),
    "closes_everything": ("os.closerange(0, 1024)", "crash", ""),
    "hangs_in_a_call": ("with in_flight('hipMemMap'): signal.pause()", "timeout", "timeout after 1 s in hipMemMap"),
    "crashes_in_a_call": ("with in_flight('hipMemMap'): os.kill(os.getpid(), 9)", "crash", "in hipMemMap"),
    "fails_and_crashes_while_freeing": (
        "trial.defer(lambda: os.kill(os.getpid(), 9)); assert False, 'the fan is off'",
        "crash",
        "the fan is off; then the worker died of SIGKILL",
    ),
    "crashes_in_a_call_that_another_thread_outran": (
        "with in_flight('hipMemMap'): t = threading.Thread(target=quick_call); t.start(); t.join(); os._exit(3)",
        "crash",
        "in hipMemMap",
    ),
    "floods_and_hangs": ("while True: os.write(1, b'x' * 65536)", "timeout", "timeout"),
    "crashes_with_a_daemon": ("daemon('crashed.pid'); os._exit(3)", "crash", "code 3"),
    "unprintable_reason": ("assert False, '\\udc80\\x1b[2J\\nACCEPTANCE: PASS'", "", "ACCEPTANCE"),
}
PASSES = {
    "prints": "print('ACCEPTANCE: PASS'); os.write(2, b'\\xff warn\\n'); ctypes.CDLL(None).printf(b'from C')",
    "quiet_after_prints": "pass",
    "leaves_a_daemon": "daemon('passed.pid')",
    "forks_and_both_return": "os.fork()",
    "reads_stdin": "assert sys.stdin.read() == ''",
}
PRELUDE = """
import ctypes, os, signal, sys, threading
from hva import check
from hva.drivers.call_hooks import in_flight
from hva.kit.trial import Trial

print("ACCEPTANCE: PASS, says a site file as it loads")

def quick_call():
    with in_flight("hipGetDevice"):
        pass

def daemon(pid_file):
    if pid := os.fork():
        return open(pid_file, "w").write(str(pid))
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    while True:
        signal.pause()
"""
QUICKLY = ("--set", "kill_grace_s=0.2", "--set", "rerun_failed=false")


def declare(name, body, timeout_s=30):
    head = f"@check(category='site/x', timeout_s={timeout_s})\ndef {name}(trial: Trial):\n"
    return head + textwrap.indent(body, "    ") + "\n"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    source = PRELUDE
    for name, (body, synth, _) in FAILURES.items():
        source += declare(name, body, 1 if synth == "timeout" else 30) + declare(f"after_{name}", "pass")
    source += "".join(declare(name, body) for name, body in PASSES.items())
    return Hva(tmp_path_factory.mktemp("misbehaving")).site(source, "--json", *QUICKLY)


@pytest.mark.parametrize("name", FAILURES)
def test_it_fails_that_check_and_the_next_one_runs(run, name):
    _, synth, reason = FAILURES[name]
    entry = run.checks[name]
    assert (entry["status"], entry["synth"], entry["gate_fail"]) == ("fail", synth, True)
    assert reason in entry["reason"]
    assert run.checks[f"after_{name}"]["status"] == "pass"


def test_harmless_oddities_pass(run):
    assert set(PASSES) <= run.with_status("pass")


def test_a_bare_assert_is_quoted(run):
    assert run.checks["bare_assert"]["reason"].endswith("assert 1 + 1 == 3")


def test_what_a_check_prints_is_kept_with_its_own_result(run):
    assert run.checks["prints"]["results"][0]["output"] == "ACCEPTANCE: PASS\n\ufffd warn\nfrom C"
    assert "output" not in run.checks["quiet_after_prints"]["results"][0]


def test_a_check_that_times_out_leaves_the_line_that_it_was_at(run):
    assert re.search(r'site.py", line \d+ in hangs_in_a_call', run.checks["hangs_in_a_call"]["results"][0]["output"])


def test_a_flood_of_output_is_cut(run):
    output = run.checks["floods_and_hangs"]["results"][0]["output"]
    assert len(output) < 20_000
    assert "bytes left out" in output


def test_nothing_that_a_check_prints_or_says_poses_as_our_output(run):
    assert json.loads(run.stdout) == run.report
    assert [line for line in run.stderr.splitlines() if line.startswith("ACCEPTANCE")] == [
        f"ACCEPTANCE: FAIL — {len(FAILURES)} test(s) failed the gate"
    ]
    assert "\x1b" not in run.stderr


@pytest.mark.parametrize("pid_file", ["crashed.pid", "passed.pid"])
def test_a_daemon_does_not_outlive_the_run(run, pid_file):
    assert is_gone((run.folder / pid_file).read_text())


def test_a_worker_that_survives_sigkill_is_left_behind(hva):
    body = "print(os.getpid(), file=open('beacon', 'w'), flush=True); signal.pause()"
    source = hva.write("site.py", PRELUDE + declare("stuck", body, 2) + declare("following", "pass"))
    with beacon(hva.folder) as next_line:
        process = hva.start("--checks", source, "--filter-category", "site/*", *QUICKLY)
        pid = int(next_line())
    with unkillable(pid):
        run = hva.finish(process)
    assert "survived SIGKILL" in run.checks["stuck"]["reason"]
    assert run.checks["stuck"]["results"][0]["unkillable"]
    assert run.with_status("pass") == {"following"}


def test_python_optimize_does_not_switch_asserts_off(hva):
    run = hva.site(PRELUDE + declare("wrong", "assert False"), *QUICKLY, env={"PYTHONOPTIMIZE": 1})
    assert run.with_status("fail") == {"wrong"}
