"""`--allow-cpu` where no OpenCL runtime for the CPU works. The opencl lane has those that do."""

import subprocess

import pytest

QUICK = ("--allow-cpu", "--level", "quick")
# The lane hides every runtime. This shows the bundled one, for a test that breaks it in its own way.
BUNDLED = {"HVA_OPENCL_LIBRARY": ""}
NONE = BUNDLED | {"POCL_DEVICES": "none"}


def assert_the_simulator_stood_in(run):
    assert (run.code, run.report["backend"], run.report["simulated"]) == (0, "sim-cuda", True), run
    assert [each for each in run.report["findings"] if each["severity"] == "error"] == []
    assert "so the simulator stands in; for a real one, install PoCL" in run.stdout


@pytest.mark.parametrize(
    "env",
    [
        BUNDLED | {"POCL_EXTRA_BUILD_FLAGS": "-unheard-of"},
        {"HVA_OPENCL_LIBRARY": "/absent.so"},
        NONE | {"CUDA_VISIBLE_DEVICES": ""},
    ],
    ids=["it can't build", "it can't be loaded", "it has no device, and a mask hides every GPU"],
)
def test_the_simulator_stands_in_and_says_how_to_get_a_real_runtime(hva, env):
    assert_the_simulator_stood_in(hva(*QUICK, env=env))


def test_a_runtime_that_crashes_is_not_the_machines_fault_for_a_run_or_a_hook(hva):
    source = hva.write("crash.c", "void abort(void); int clGetPlatformIDs(void) { abort(); }")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", "crash.so"], cwd=hva.folder, check=True)
    env = {"HVA_OPENCL_LIBRARY": hva.folder / "crash.so"}
    assert_the_simulator_stood_in(hva(*QUICK, env=env))
    run = hva("hook", "npd", "--timeout", "10m", "--allow-cpu", env=env)
    assert (run.code, "on simulated GPUs" in run.stdout) == (0, True), run


def test_a_checks_second_process_gets_the_same_stand_in(hva):
    run = hva("--allow-cpu", "--filter", "Ipc_Legacy_*", env=NONE | {"CUDA_VISIBLE_DEVICES": "-1"})
    assert run.with_status("pass") == {"Ipc_Legacy_GetOpen_RoundTrip"}, run


def test_the_simulators_gpus_meet_no_expectation(hva):
    run = hva(*QUICK, "--expect", "gpus=1", env=NONE)
    assert (run.code, run.with_status("fail")) == (1, {"host_has_what_is_expected"}), run


def test_a_run_that_names_opencl_gets_no_simulator_and_blames_no_part(hva):
    run = hva(*QUICK, "--backend", "opencl", env=NONE)
    assert (run.code, run.report["findings"], run.checks) == (4, [], {}), run
    assert "nothing can stand in for a GPU" in run.stderr


def test_a_check_that_fails_on_a_stand_in_blames_no_part(hva):
    source = """
        from hva import Gpu, check

        @check(category="site/x", level="quick")
        def odd(gpu: Gpu):
            assert 1 == 2
    """
    run = hva.site(source, "--allow-cpu")
    assert [each["cause"] for each in run.report["findings"]] == ["stand-in-failed"]
    assert run.lines[-1] == "ACCEPTANCE: FAIL — 1 test(s) failed the gate"
    assert hva("hook", "npd", "--timeout=10m", "--allow-cpu", "--checks=site.py", "--filter=odd").code == 4
