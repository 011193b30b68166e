"""What stops hva's own processes is named as such, and no device is blamed."""

import resource

import pytest

from hva.diagnose.limits import limit_reached
from hva.model.units import GiB, MiB

QUICK = ("--backend", "sim-cuda", "--level", "quick")


def under(kind, limit):
    return lambda: resource.setrlimit(kind, (limit, limit))


def errors(run):
    return {(each["cause"], each["part"][:7]) for each in run.report["findings"] if each["severity"] == "error"}


@pytest.mark.parametrize(
    ("kind", "limit", "flag"), [(resource.RLIMIT_AS, 5 * GiB, "ulimit -v"), (resource.RLIMIT_FSIZE, MiB, "ulimit -f")]
)
def test_a_limit_is_named_and_no_gpu_is(hva, kind, limit, flag):
    run = hva("--backend", "sim-cuda", "--filter", "Memcpy_Size_*", preexec_fn=under(kind, limit))
    assert (run.code, errors(run)) == (1, {("process-limit", "hva on ")}), run
    assert (flag in run.stdout, "reset" in run.stdout, "bad part" in run.stdout) == (True, False, False)


def test_neither_a_hook_nor_a_fleet_takes_the_host_out_for_it(hva):
    limited = under(resource.RLIMIT_AS, 5 * GiB)
    run = hva("hook", "npd", "--timeout", "10m", "--backend", "sim-cuda", preexec_fn=limited)
    assert (run.code, run.stdout.startswith("not checked: "), "process-limit" in run.stdout) == (4, True, True), run
    run = hva("fleet", *QUICK, "--filter", "Memcpy_*", preexec_fn=limited)
    assert (run.code, run.report["fleet"]["exclude"], run.report["fleet"]["bad_parts"]) == (1, "", []), run


def test_too_few_open_files_for_its_ranks_is_exit_4_in_one_line(hva):
    run = hva("-n", 200, "--filter", "syn_pass", "--quiet", preexec_fn=under(resource.RLIMIT_NOFILE, 128))
    assert (run.code, run.stderr.count("\n"), "ulimit -" in run.stderr) == (4, 1, True), run


@pytest.mark.parametrize(
    ("limits", "text"),
    [
        ({}, "cuInit(0) failed with CUDA_ERROR_OUT_OF_MEMORY"),
        ({"-v": 1 << 50}, "cuMemAlloc_v2 failed with CUDA_ERROR_OUT_OF_MEMORY"),
        ({"-v": GiB}, "ibv_reg_mr failed with ENOMEM"),
        ({"-u": 4096}, "BlockingIOError: [Errno 11] Resource temporarily unavailable: '/dev/infiniband/uverbs0'"),
        ({"-v": GiB, "-n": 64}, "3 bytes differ"),
    ],
)
def test_a_limit_excuses_only_what_it_can_cause(limits, text):
    assert limit_reached(limits, text) is None


def test_a_few_dozen_open_files_are_enough_for_one_rank(hva):
    assert hva("--filter", "syn_pass", preexec_fn=under(resource.RLIMIT_NOFILE, 40)).code == 0


def assert_slow_start(run):
    assert (run.code, run.report["verdict"], run.report["findings"]) == (4, "FAIL", []), run
    assert "hva's own start took longer than probe_timeout_s" in run.stderr


def test_a_slow_start_of_the_launcher_is_named(hva):
    assert_slow_start(hva(*QUICK, "--set", "probe_timeout_s=0.0001"))


def test_a_slow_start_on_the_host_is_named(hva):
    source = """
        import os, signal
        from hva import check

        os.path.exists("loaded") and signal.pause()
        os.mkdir("loaded")
        check("never_runs", category="site/x")(lambda: None)
    """
    assert_slow_start(hva.site(source, "--set", "probe_timeout_s=3", "--set", "kill_grace_s=0.1"))
