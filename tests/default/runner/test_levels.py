"""How much a run checks: levels, every GPU, and repeats."""

import pytest

SOURCE = """
    import os
    from hva import check
    from hva.kit.gpu import Gpu
    from hva.kit.trial import Trial

    @check(category="site/x", level="quick", scope="gpu")
    def each_gpu(gpu: Gpu):
        if str(gpu.ordinal) == os.environ.get("VANISHING"):
            os._exit(1)

    @check(category="site/x")
    def one_gpu(gpu: Gpu): ...

    @check(category="site/a", level="burn")
    def burning(trial: Trial):
        assert trial.settings.duration_s == 90
"""
SIMULATED = ("--backend", "sim-cuda")


def outcomes(entry):
    return {result["device"]: result["outcome"] for result in entry["results"]}


@pytest.mark.parametrize(
    ("flags", "ran"),
    [
        ("--level quick", "each_gpu"),
        ("", "each_gpu one_gpu"),
        ("--level burn --duration 1.5m", "each_gpu one_gpu burning"),
    ],
)
def test_each_level_adds_to_the_one_before(hva, flags, ran):
    run = hva.site(SOURCE, *SIMULATED, *flags.split())
    assert (list(run.checks), run.code) == (ran.split(), 0)


def test_a_filter_for_a_check_above_the_level_says_which_level_has_it(hva):
    run = hva.site(SOURCE, "--filter", "burning")
    assert (run.code, "give --level burn" in run.stderr) == (2, True)


def test_a_bad_gpu_cannot_hide_behind_gpu_0_and_the_others_are_still_judged(hva):
    run = hva.site(SOURCE, *SIMULATED, env={"VANISHING": 2})
    assert outcomes(run.checks["each_gpu"]) == {"GPU 0": "pass", "GPU 1": "pass", "GPU 2": "fail", "GPU 3": "pass"}
    assert outcomes(run.checks["one_gpu"]) == {"GPU 0": "pass"}
    assert "[  FAIL   ] each_gpu  (GPU 2: the worker exited with code 1)" in run.lines
    assert (run.code, len(run.report["nodes"])) == (1, 1)
    assert "checked " not in run.stdout


def test_device_confines_a_run_to_that_gpu(hva):
    run = hva.site(SOURCE, *SIMULATED, "--device", 3)
    assert outcomes(run.checks["each_gpu"]) == {"GPU 3": "pass"}
    assert "note: checked 1 of 4 GPUs (3 left out by the flags or the policy)" in run.lines


def test_repeat_gives_a_failure_rate_and_one_failure_fails_the_check(hva):
    source = """
        from hva import check

        @check(category="site/x")
        def every_third_run_fails():
            with open("runs", "a") as runs:
                runs.write("x")
                assert runs.tell() % 3

        @check(category="site/x")
        def steady(): ...
    """
    run = hva.site(source, "--repeat", 8)
    seen = {name: (entry["status"], entry["runs"], entry["failure_rate"]) for name, entry in run.checks.items()}
    assert seen == {"every_third_run_fails": ("fail", 8, 0.25), "steady": ("pass", 8, 0)}
    assert "failed 2 of 8 runs" in run.stdout
