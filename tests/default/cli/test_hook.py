"""The command, on simulated GPUs. tests/cluster has it under a real Slurm."""

import json
import os
import subprocess

import pytest

from hva.cli import hook
from support.cli import COMMAND, PATIENCE_S, ROOT
from support.hooks import BAD_GPU, installed, machine_flags, opened
from support.hosts import stand_in_program

# These tests are not about time.
UNHURRIED = ("--timeout", "10m")
PROLOG = {"SLURM_SCRIPT_CONTEXT": "prolog_slurmd"}


def test_npds_example_runs_the_quick_level_with_no_environment_and_writes_only_what_is_asked(hva):
    monitor = json.loads((ROOT / "examples/npd/hva-monitor.json").read_text())
    [rule] = monitor["rules"]
    assert rule["timeout"] == monitor["pluginConfig"]["timeout"] == rule["args"][rule["args"].index("--timeout") + 1]
    flags = *UNHURRIED, "--backend=sim-cuda", "--report=report.json", "--prometheus=absent/hva.prom"
    done = subprocess.run([*COMMAND, *rule["args"], *flags], cwd=hva.folder, env={}, capture_output=True, check=False)
    assert (done.returncode, done.stdout) == (1, b"GPUs fewer-than-expected: 8 GPUs are expected, and the host has 4\n")
    assert done.stderr.startswith(b"hva: absent/hva.prom: cannot write")
    assert [file.name for file in hva.folder.iterdir()] == ["report.json"]
    report = json.loads((hva.folder / "report.json").read_text())
    checks = {entry["id"]: entry for entry in report["tests"]}
    assert [result["outcome"] for result in checks["HipMalloc_Free_Integrity"]["results"]] == ["pass"] * 4
    assert report["findings"][0]["repeat"].startswith("hva --level quick --backend sim-cuda --set expect.gpus=8 ")


def test_a_busy_gpu_is_never_opened_and_an_output_that_fails_is_exit_3(hva):
    for name in ("busy", "broken"):
        (hva.folder / name).touch()
    run = hva("hook", "npd", *UNHURRIED, *machine_flags(hva), "--report", "absent/report.json")
    assert (run.code, len(run.lines), len(run.lines[0])) == (3, 1, 80), run
    assert run.stdout.startswith("1 check(s) passed on simulated GPUs; left alone: GPU 2 is busy: 97%")
    gpus = opened(hva)
    assert (len(gpus), BAD_GPU in gpus) == (3, False)


def test_a_prolog_opens_only_its_jobs_gpu_although_slurm_stacks_its_masks_and_a_failed_scontrol_costs_no_answer(hva):
    (hva.folder / "broken").write_text("wrong")
    masks = dict.fromkeys(("SLURM_JOB_GPUS", "CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"), "2")
    environment = PROLOG | masks | stand_in_program(hva.folder, "scontrol", "echo no controller >&2; exit 1")
    run = hva("hook", "slurm", "--drain", *UNHURRIED, *machine_flags(hva), env=environment)
    assert (run.code, run.stdout, opened(hva)) == (1, f"GPU {BAD_GPU}: wrong\n", {BAD_GPU}), run
    assert run.stderr == "hva: cannot drain the node: scontrol failed: no controller\n"


def test_a_health_check_opens_no_gpu_if_slurm_does_not_say_that_no_job_has_one(hva):
    environment = stand_in_program(hva.folder, "scontrol", "echo no controller >&2; exit 1")
    run = hva("hook", "slurm", *UNHURRIED, *machine_flags(hva), env=environment | {"SLURMD_NODENAME": "gpu1"})
    assert (run.code, opened(hva)) == (4, set()), run
    assert "scontrol failed: no controller" in run.stdout


@pytest.mark.parametrize(("name", "code"), [("gpu7", 1), ("cpu7", 0)])
def test_slurms_example_expects_gpus_only_of_the_nodes_that_have_them(hva, name, code):
    example = installed(hva, "slurm/hva-hook")
    hva.write("hva", "#!/bin/sh\necho too few GPUs; exit 1\n")
    assert subprocess.run([example], env={"SLURMD_NODENAME": name}, check=False).returncode == code


def test_a_device_that_another_run_holds_is_left_alone_without_waiting(hva):
    command = "env", "-u", "HVA_LOCK_HELD", *COMMAND, "hook", "npd", *UNHURRIED, "--allow-cpu", "--filter=Memcpy_H2D_*"
    run = hva("lock", "run", "--purpose=test", "--allow-cpu", "--", *command)
    assert (run.code, run.stdout) == (4, "not checked: no check ran: another run holds the CPU device\n"), run


def test_nhcs_function_passes_a_fault_to_die_as_text_that_survives_its_eval(hva):
    (hva.folder / "broken").write_text("it's $(touch pwned) `touch pwned` '; touch pwned; '")
    script = f"""
        die() {{ shift; eval echo "'$*'"; }}; log() {{ echo "log: $*"; }}; TIMEOUT=600
        SECONDS=1700000000; NHC_START_TS=$SECONDS  # As with NHC's timestamps on.
        . {installed(hva, "nhc/hva.nhc", *machine_flags(hva))}
        check_hva; echo $?; HVA=false; check_hva; echo $?
    """
    lines = subprocess.check_output(["bash", "-c", script], cwd=hva.folder, text=True, timeout=PATIENCE_S).splitlines()
    fault = f"GPU {BAD_GPU}: its $(touch pwned) `touch pwned` ; touch pwned; "
    assert lines == [fault, "1", "log: hva: it did not start (exit 1)", "0"]
    assert not (hva.folder / "pwned").exists()


def test_a_run_that_is_itself_stuck_gives_unknown(hva):
    os.mkfifo(hva.folder / "never.toml")
    run = hva("hook", "npd", "--timeout=1s", "--config=never.toml")
    assert (run.code, run.stdout) == (4, "not checked: the run gave no answer within --timeout 1\n")


@pytest.mark.parametrize(
    ("words", "environment", "code", "line"),
    [
        ("npd --drain", {}, 2, "not checked: --drain is for hva hook slurm"),
        ("slurm --timeout soon", {}, 2, "not checked: argument --timeout"),
        ("npd --timeout 10m --report /dev/null", {}, 2, "not checked: --report /dev/null: a hook writes only"),
        ("nhc --drian", {}, 0, "not checked: unknown argument --drian"),
        ("slrum", PROLOG, 0, "not checked: argument slurm|nhc|npd: invalid choice"),
        ("slurm", PROLOG, 0, "nothing to check: Slurm names no GPU of this job here"),
        ("slurm", PROLOG | {"SLURM_JOB_GPUS": "0;1"}, 0, "not checked: SLURM_JOB_GPUS=0;1 is no list"),
        ("slurm", {"SLURM_SCRIPT_CONTEXT": "prolog_slurmctld"}, 0, "not checked: the hook is for Prolog"),
    ],
)
def test_bad_input_is_never_a_fault_of_the_machine(monkeypatch, capsys, words, environment, code, line):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert hook.main(words.split()) == code
    assert capsys.readouterr().out.startswith(line)


@pytest.mark.parametrize(("caller", "code"), [("npd", 4), ("slurm", 4), ("nhc", 0)])
def test_a_bug_of_our_own_is_never_a_fault_of_the_machine(monkeypatch, capsys, caller, code):
    monkeypatch.setattr(hook, "budget_of", lambda timeout_s: 1 / 0)
    assert hook.main([caller]) == code
    assert capsys.readouterr().out.startswith("not checked: hva itself failed: ZeroDivisionError")


def test_a_hook_runs_the_host_checks_that_its_policy_does_not_name(hva):
    policy = hva.write("p.csv", "Memcpy_H2D_Async,MUST_PASS\nhost_name_is_reachable,SKIP\n")
    run = hva("hook", "npd", *UNHURRIED, "--backend=sim-hip", "--policy", policy, "--report=report.json")
    assert (run.code, run.with_status("skip")) == (0, {"host_name_is_reachable"}), run
    assert run.with_status("pass") == {"Memcpy_H2D_Async", "shared_memory_has_room"}


def test_a_worker_that_is_killed_from_outside_is_no_fault_even_inside_a_driver(hva):
    site = """
        import os
        from hva import check
        from hva.drivers.call_hooks import in_flight

        @check(category="site/x", level="quick")
        def is_killed():
            with in_flight("cuInit"):
                os.kill(os.getpid(), 9)
    """
    run = hva("hook", "npd", *UNHURRIED, "--checks", hva.write("site.py", site), "--filter=is_killed")
    assert (run.code, run.stdout) == (4, "not checked: the worker died of SIGKILL in cuInit\n"), run


CRASHES_BEFORE_THE_CHECKS = """
    import os, signal
    from hva import Gpu, check
    from hva.agent import worker
    from hva.drivers.call_hooks import in_flight

    def crash(*arguments):
        with in_flight("nvmlDeviceGetFieldValues"):
            os.kill(os.getpid(), signal.SIGSEGV)

    worker.read_counters = crash

    @check(category="site/x", level="quick")
    def passes(gpu: Gpu):
        pass
"""


def test_a_hook_that_exits_with_1_saves_a_report_that_fails(hva):
    flags = ("--checks", hva.write("site.py", CRASHES_BEFORE_THE_CHECKS), "--filter", "passes")
    run = hva("hook", "nhc", "--backend", "sim-hip", *flags, "--report", "report.json")
    assert (run.code, run.report["verdict"], run.with_status("fail")) == (1, "FAIL", set()), run
    assert "SIGSEGV" in run.report["tests"][-1]["reason"]
