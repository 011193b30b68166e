"""A real Slurm."""

import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from support.cli import COMMAND, PATIENCE_S
from support.fleet import MADE_UP, environment_for, errors_of
from support.hosts import stand_in_program
from support.processes import ends_within

SRUN = ("--remote-launcher", "srun")
SURVIVORS = """
import json, os, signal, sys
from hva.launch.interrupts import interruptible
from hva.launch.session import Session
from hva.runner.place import find_layout
from hva.model.settings import Launcher, Settings

settings = Settings(ranks=4, hosts=("n1", "n2", "n3", "n4"), launcher=Launcher(kind="srun", remote_binary=sys.argv[1]))
with interruptible() as loop, Session(loop, settings, outlive_hosts=True) as session:
    before = [slot.host for slot in find_layout(session).slots]
    os.kill(int(open("n1.pid").read()), signal.SIGKILL)
    after = [slot.host for slot in find_layout(session).slots]
print(json.dumps([before, after, session.lost]))
"""


def test_one_step_takes_the_whole_allocation_and_its_secret_shows_nowhere(hva, allocation):
    spy = f'echo "$*" >>steps; [ "$1" = --version ] || {{ tee secret | {shutil.which("srun")} "$@"; exit; }}'
    source = """
        import os, subprocess
        from hva import check
        @check(category="site/x")
        def show():
            print(os.environ["SLURMD_NODENAME"], os.environ["UNLISTED"], open("/proc/self/environ").read())
            print(open("/proc/self/cmdline").read())
    """
    environment = allocation | stand_in_program(hva.folder, "srun", spy) | {"UNLISTED": "exported"}
    run = hva.site(source, "-n", 8, *SRUN, env=environment)
    seen = [result["output"].split()[:2] for result in run.checks["show"]["results"]]
    assert seen == [[f"n{1 + rank // 2}", "exported"] for rank in range(8)]
    _, step = (hva.folder / "steps").read_text().splitlines()
    assert step.startswith("--overlap --export=ALL ")
    assert " --join 127.0.0.1:" in step
    assert (hva.folder / "secret").read_text().strip() not in f"{step}{run}{run.report}"


def test_a_run_starts_from_a_step_that_fills_the_allocation(hva, allocation):
    command = ["srun", "-N1", "-n1", "-wn3", *COMMAND, *SRUN, "-n", "2", "-hosts", "n3,n1", "--filter", "syn2_barrier"]
    run = subprocess.run(command, cwd=hva.folder, env=os.environ | allocation, timeout=PATIENCE_S, check=False)
    assert run.returncode == 0


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        (("--remote-binary", "/no/such"), {}, "/no/such: No such file or directory"),
        ((), {"SLURM_JOB_ID": "999"}, "srun ended: srun: "),
    ],
)
def test_a_step_that_does_not_start_is_exit_4_with_the_cause(hva, allocation, flags, environment, message):
    run = hva(*SRUN, "-hosts", "n2", "--filter", "syn_pass", *flags, env=allocation | environment)
    assert run.code == 4
    assert run.stderr.startswith("hva: n2: ")
    assert message in run.stderr


def test_a_slurm_without_overlap_is_exit_4(hva, allocation):
    old = stand_in_program(hva.folder, "srun", "echo slurm 20.02.7")
    run = hva(*SRUN, "-hosts", "n2", "--filter", "syn_pass", env=allocation | old)
    assert (run.code, run.stderr) == (
        4,
        "hva: --remote-launcher srun needs Slurm 20.11 or later, and this is slurm 20.02.7\n",
    )


@pytest.fixture(scope="module")
def _dead_n4(allocation):
    """n4 stays dead, so the tests that need it come before."""
    slurmd = int(Path(os.environ["LOOPBACK_CLUSTER"], "n4.pid").read_text())
    os.kill(slurmd, signal.SIGKILL)
    assert ends_within(slurmd, PATIENCE_S)


@pytest.mark.usefixtures("_dead_n4")
def test_a_session_outlives_a_dead_node_a_missing_program_and_a_supervisor_that_dies(hva, allocation):
    """It comes first, so srun is usually the one to find n4 dead. Slurm's own ping may get there before it."""
    script = (
        f'[ $SLURMD_NODENAME != n2 ] || exec /no/hva; echo $$ >$SLURMD_NODENAME.pid; exec {sys.executable} -m hva "$@"'
    )
    stand_in_program(hva.folder, "hva", script)
    command = [sys.executable, "-c", SURVIVORS, hva.folder / "bin/hva"]
    printed = subprocess.check_output(command, cwd=hva.folder, env=os.environ | allocation, timeout=PATIENCE_S)
    before, after, lost = json.loads(printed)
    assert (before, after, list(lost)) == (["n1", "n3"], ["n3"], ["n4", "n2", "n1"])
    assert lost["n4"].startswith(("srun could not start hva there: ", "Slurm has the node as allocated*"))
    assert lost["n2"].endswith("/no/hva: not found")


@pytest.mark.usefixtures("_dead_n4")
def test_a_sweep_goes_on_without_a_dead_node_and_one_that_dies_in_it(hva, allocation):
    run = hva(*MADE_UP, *SRUN, env=allocation | environment_for({"n2": "dies in the sweep"}))
    assert (run.code, errors_of(run)) == (1, {("n2", "host-lost"), ("n4", "host-lost")}), run
    assert (run.report["fleet"]["ports"], run.with_status("pass")) == (4, set(run.checks))
    assert "for Slurm: --exclude=n[2,4]" in run.lines


@pytest.mark.parametrize("request_", ["--gpus=4 --ntasks-per-gpu=1", "--ntasks=4 --gpus-per-task=1", "--gres=gpu:4"])
def test_the_step_has_all_the_jobs_gpus_however_it_asked_for_them(hva, request_):
    source = """
        import os
        from hva import check
        @check(category="site/x")
        def show():
            print(os.environ["CUDA_VISIBLE_DEVICES"], file=open("mask", "w"), flush=True)
    """
    flags = "--checks", hva.write("site.py", source), "--backend", "sim-cuda", "--filter", "show"
    command = ["salloc", "--partition=gpu", *request_.split(), *COMMAND, *SRUN, *flags]
    run = subprocess.run(command, cwd=hva.folder, capture_output=True, text=True, timeout=PATIENCE_S, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    assert (hva.folder / "mask").read_text() == "0,1,2,3\n"
