import json
import os
import signal
import subprocess
import sys
from contextlib import closing

import pytest

from hva.agent.locks import DeviceLocks, holders_in
from hva.model.messages import Claim
from support.cli import COMMAND, PATIENCE_S
from support.processes import beacon, ends_within

ON_CPU = ["--allow-cpu", "--checks", "site.py", "--filter-category", "site/*"]
NO_WAIT = ["--set", "lock_wait_s=0"]
SITE = """
    import os, signal
    from hva import Gpu, check

    @check(category="site/a")
    def on_a_device(gpu: Gpu):
        if os.path.exists("beacon"):
            with open("beacon", "w") as fifo:
                print("running", file=fifo)
            signal.pause()

    @check(category="site/a")
    def on_none():
        pass
"""


@pytest.fixture
def folder(hva, monkeypatch):
    hva.write("site.py", SITE)
    monkeypatch.setenv("HVA_LOCK_DIR", str(hva.folder / "locks"))
    return str(hva.folder / "locks")


@pytest.fixture
def held(folder):
    with closing(DeviceLocks()) as locks:
        locks.take(Claim(folder, {"cpu": "the CPU device"}, "training\x1b[2J", "other"))
        yield locks


def test_a_run_that_may_not_wait_is_exit_4_and_names_the_holder(hva, held):
    run = hva(*ON_CPU, *NO_WAIT)
    assert (run.code, run.report["verdict"], run.checks) == (4, "FAIL", {}), run
    assert "the CPU device is held by " in run.stderr
    assert f"(pid {os.getpid()}, " in run.stderr
    assert "training\\x1b[2J" in run.stderr


def test_a_run_waits_for_its_turn_is_listed_meanwhile_and_its_ranks_share_the_lock(hva, held, folder):
    waiting = hva.start(*ON_CPU, "-n", 2)
    assert "waiting up to 600 s" in waiting.stderr.readline()
    status = hva("lock", "status").lines
    held.close()
    run = hva.finish(waiting)
    assert [line.split()[3] for line in status[1:]] == ["held", "awaited"]
    assert status[2].endswith("-n 2")
    assert (run.code, run.with_status("pass")) == (0, {"on_a_device", "on_none"}), run
    assert os.listdir(folder) == ["cpu.lock"]  # noqa: PTH208


def test_a_run_that_touches_no_device_takes_no_lock(hva, held):
    assert hva(*ON_CPU, *NO_WAIT, "--filter", "on_none").code == 0


def test_a_lock_is_held_while_checks_run_and_dies_with_its_holder(hva, folder):
    with beacon(hva.folder) as next_line:
        running = hva.start(*ON_CPU)
        next_line()
        [holder] = json.loads(hva("lock", "status", "--json").stdout)
        os.kill(holder["pid"], signal.SIGKILL)
        assert ends_within(holder["pid"], PATIENCE_S)
        assert hva.finish(running).code == 4
    assert holder["devices"] == {"cpu": "the CPU device"}
    assert holders_in(folder) == []
    with closing(DeviceLocks()) as locks:
        assert locks.take(Claim(folder, holder["devices"], "", "next")).held_by is None


def test_a_folder_that_cannot_be_used_is_a_warning(hva, folder):
    run = hva(*ON_CPU, "--set", "lock_dir=site.py/locks")
    assert run.code == 0, run
    assert any("no device lock" in each and "site.py/locks" in each for each in run.report["warnings"])


def test_lock_run_holds_the_devices_for_its_command_which_inherits_them(hva, folder):
    inner = [*COMMAND, *ON_CPU, *NO_WAIT]
    script = 'echo "$("$0" -m hva lock status)"; "$@" >/dev/null && exit 7'
    run = hva("lock", "run", "--purpose", "tuning", "--allow-cpu", "--", "sh", "-c", script, sys.executable, *inner)
    assert (run.code, run.report["verdict"]) == (7, "PASS"), run
    assert run.lines[1].startswith("the CPU device  held")
    assert run.lines[1].endswith("tuning")
    assert holders_in(folder) == []


def test_lock_run_passes_a_signal_on_and_exits_as_a_shell_would(hva, folder):
    running = hva.start("lock", "run", "--purpose", "x", "--", "sh", "-c", "echo; exec cat", stdin=subprocess.PIPE)
    running.stdout.readline()
    running.terminate()
    assert running.wait(PATIENCE_S) == 128 + signal.SIGTERM
    hva.finish(running)


@pytest.mark.parametrize(
    ("words", "cause"),
    [(["run", "--purpose", "x"], "needs a command"), (["run", "--purpose", "x", "--hca", "nil", "--", "true"], "nil")],
)
def test_bad_arguments_are_exit_2(hva, words, cause):
    run = hva("lock", *words)
    assert (run.code, cause in run.stderr) == (2, True), run
