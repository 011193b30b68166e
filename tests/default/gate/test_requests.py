"""What was asked for was done, or the run doesn't pass."""

import resource
from functools import partial

import pytest

from hva.gate.plan import make_plan
from hva.gate.policy import parse_policy
from hva.gate.requests import unused_nics
from hva.model.environment import Environment, RdmaDevice
from hva.model.facts import HostFacts, Placement, RankSlot
from hva.model.settings import Settings
from hva.model.spec import CheckSpec, Unmet

SIM = ("--backend", "sim-cuda", "--max-bytes", "4KiB")
ONE = "Memset_Sync,MUST_PASS\n"
MEASURES = "pinned_copies_cross_both_ways_at_once,MUST_PASS"
BURN = ("--level", "burn", "--duration", "0.1")
BUSY = """
    from hva import check
    from hva.model.occupancy import GpuLoad
    from hva.agent import occupancy

    occupancy.read_loads = lambda facts, ordinals: {{n: GpuLoad(percent=97 * (n in {gpus})) for n in ordinals}}
    check("unused", category="site/x")(lambda: None)
"""


def under(hva, policy, *flags, command=()):
    return hva(*command, *SIM, "--policy", hva.write("p.csv", policy), *flags)


def busy(hva, *gpus):
    return "--checks", hva.write("busy.py", BUSY.format(gpus=gpus)), "--set", "busy_settle_s=0"


def errors(run):
    return [
        (each["cause"], each["part"].rpartition("/")[2])
        for each in run.report["findings"]
        if each["severity"] == "error"
    ]


@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--level quick",
        "--filter Mem*",
        "--filter-category *",
        "--filter-category gpu/*",
        "--filter-class must_pass",
        "--allow-known-failures",
    ],
)
def test_a_must_pass_row_for_an_id_that_no_check_has_fails(hva, flags):
    run = under(hva, "Memcpy_H2D_Async,MUST_PASS\nMemset_Snyc,MUST_PASS,applies\n", *flags.split())
    assert (run.code, errors(run)) == (1, [("check-missing", "p.csv:2")]), run
    assert "p.csv:2: Memset_Snyc must pass, and no check has that id; did you mean Memset_Sync" in run.lines[-1]


@pytest.mark.parametrize(
    ("row", "flags", "warned"),
    [
        ("ours,MUST_PASS", "--filter Memset_*", False),
        ("ours,MUST_PASS", "--filter-category gpu/*", True),
        ("ours,MUST_PASS,gpu>99", "", True),
        ("ours_*,MUST_PASS", "", True),
        ("ours,SKIP", "", False),
    ],
)
def test_a_row_that_demands_nothing_of_this_run_is_at_most_not_covered(hva, row, flags, warned):
    run = under(hva, ONE + row, *flags.split())
    assert (run.code, "the policy's row matches no check" in run.stdout) == (0, warned), run


def test_a_wrong_policy_takes_no_host_out(hva):
    policy = "Memcpy_H2D_Async,MUST_PASS\nours,MUST_PASS"
    run = hva("hook", "npd", "--timeout", "10m", "--backend", "sim-cuda", "--policy", hva.write("p.csv", policy))
    assert (run.code, run.stdout.startswith("not checked: p.csv:2 check-missing")) == (4, True), run
    run = under(hva, policy, "-hosts", "127.0.0.[1-2]", "--filter", "[Mo]*", command=["fleet"])
    assert (run.code, run.report["fleet"]["exclude"], errors(run)) == (1, "", [("check-missing", "p.csv:2")]), run


@pytest.mark.parametrize("flags", ["-n 1", "-n 4", "fleet -n 2 --filter [Mv]*"])
@pytest.mark.parametrize(
    ("row", "strict", "code"),
    [("vat_rdma_write", "", 0), ("vat_rdma_write", "--strict", 1), ("vat_rdma_writ[e]", "--strict", 0)],
)
def test_a_two_rank_check_without_its_pair_is_not_covered_and_fails_strictly_if_named(hva, flags, row, strict, code):
    run = hva(*flags.split(), *strict.split(), *SIM, "--policy", hva.write("p.csv", f"{ONE}{row},MUST_PASS"))
    assert (run.code, run.with_status("fail")) == (code, {"vat_rdma_write"} if code else set()), run
    assert ("not covered: vat_rdma_write: they need exactly two ranks" in run.stdout) == (not code)
    assert errors(run) == []


def plan(policy, environment, settings=None, unmet=None, **placement):
    slot, spec = (
        RankSlot(rank=0, host="a", worker_index=0, placement=Placement(**placement)),
        CheckSpec(id="x", category="y", parts=("nic",)),
    )
    needs = {("x", slot): unmet} if unmet else {}
    return make_plan([spec], parse_policy(policy.encode(), "p"), {slot: environment}, needs, settings or Settings())


@pytest.mark.parametrize(
    ("term", "there"),
    [
        ("fw>=28.40", Environment(rdma_devices=(RdmaDevice(device="a"),))),
        ("fw<28.40", Environment(rdma_devices=(RdmaDevice(device="a", fw_ver="N/A"),))),
        ("driver>=6", Environment(gpu_count=1)),
        ("rocm>=7", Environment(gpu_count=1, gpu_vendor="amd")),
        ("cuda>=12", Environment(gpu_count=1, gpu_vendor="nvidia")),
    ],
)
def test_a_version_that_cannot_be_read_waives_no_check(term, there):
    def classes(policy, environment):
        return [each.check_class for each in plan(policy, environment).steps[0].decisions.values()]

    assert classes(f"x,MUST_PASS,{term}", there) == ["must_pass"]
    assert classes(f"x,SKIP,{term}\nx,KNOWN_FAILURE,{term}\nx,MUST_PASS", there) == ["must_pass"]
    assert classes(f"x,MUST_PASS,{term};sym:absent", there) == ["skip"]
    assert classes(f"x,MUST_PASS,{term}", Environment()) == ["skip"]


def test_another_vendors_runtime_is_not_there():
    assert plan("x,MUST_PASS,rocm>=7", Environment(gpu_count=1, gpu_vendor="nvidia")).steps[0].slots == []


@pytest.mark.parametrize(
    ("source", "kind", "filter_id", "fails"),
    [
        ("user", "withheld", "*", True),
        ("user", "hardware", None, True),
        ("user", "hardware", "*", False),
        ("affinity", "withheld", None, False),
    ],
)
def test_a_named_nic_that_no_check_can_use_fails(source, kind, filter_id, fails):
    settings = Settings(filter_id=filter_id)
    planned = plan("*,MUST_PASS,applies", Environment(), settings, Unmet(kind, "so"), hca="mlx5_0", hca_source=source)
    found = unused_nics(planned, {"a": HostFacts(name="a")}, settings)
    assert [(each.cause, each.part) for each in found] == [("request-unmet", "a/mlx5_0")] * fails


@pytest.mark.parametrize("gpus", [(0, 1, 2, 3), (2,)])
def test_a_burn_fails_for_each_gpu_that_it_leaves_alone(hva, gpus):
    """It loads each GPU's peer too, so one that is busy keeps it from all."""
    run = under(hva, ONE, *BURN, *busy(hva, *gpus))
    assert (run.code, errors(run)) == (1, [("not-burnt", f"GPU {gpu}") for gpu in range(4)]), run
    assert "bad part" not in run.lines[-1]


def test_a_burn_runs_although_the_policy_has_no_row_for_it_and_fails_if_a_row_leaves_it_out(hva):
    run = under(hva, ONE, *BURN)
    [burn] = run.with_status("pass") - {"Memset_Sync"}
    assert (run.code, run.checks[burn]["category"]) == (0, "cuda/burn")
    assert errors(under(hva, f"{ONE}{burn},SKIP", *BURN)) == [("not-burnt", "--level burn")]
    run = under(hva, f"{ONE}{burn},MUST_PASS")
    assert (run.code, f"not covered: {burn}: the policy names them, and --level standard" in run.stdout) == (0, True)


def test_a_burn_with_no_gpu_fails_and_one_that_a_filter_leaves_out_is_not_covered(hva):
    run = hva(*BURN, "--filter", "[!v]*", "--no-policy")
    assert (run.code, errors(run)) == (1, [("not-burnt", "--level burn")]), run
    run = under(hva, ONE, *BURN, "--filter", "Memset_Sync")
    assert (run.code, "not covered: the burn: a filter leaves it out" in run.lines) == (0, True), run


def test_a_class_filter_does_not_switch_expect_off(hva):
    flags = "--filter-class", "known_failure", "--allow-known-failures", "--expect", "gpus=8"
    run = under(hva, "Memset_Sync,KNOWN_FAILURE,,pass", *flags)
    assert (run.code, errors(run)) == (1, [("fewer-than-expected", "GPUs")]), run


def test_a_floor_in_the_settings_file_leaves_a_functional_run_alone_and_the_run_says_so(hva):
    flags = "--config", hva.write("site.toml", '[floors]\n"pinned.h2d" = 99999')
    line = "not covered: floors.pinned.h2d: not applied, as nothing is measured; give --kind perf"
    run = under(hva, ONE, *flags)
    assert (run.code, line in run.lines) == (0, True), run
    assert f"hva: {line}\n" in under(hva, ONE, *flags, "--quiet").stderr


@pytest.mark.parametrize(
    ("flags", "code"),
    [
        ("--config site.toml", 1),
        ("--config site.toml --filter pinned*", 0),
        ("--set floors.typo=1 --filter pinned*", 1),
    ],
)
def test_a_floor_that_names_no_metric_fails_a_perf_run_unless_a_filter_may_have_left_a_files_out(hva, flags, code):
    hva.write("site.toml", "floors.typo = 1")
    run = under(hva, MEASURES, "--kind", "perf", "--device", 0, *flags.split())
    assert (run.code, errors(run)) == (code, [("measurement-missing", "floors.typo")] * code), run


@pytest.mark.parametrize(
    ("gpus", "flags", "unmeasured"),
    [((0, 1, 2, 3), "", [0, 1, 2, 3]), ((2,), "--set floors.*=1e-9", [2]), ((2,), "", [])],
)
def test_a_perf_run_fails_if_busy_gpus_leave_it_no_figure_or_a_floor_unjudged(hva, gpus, flags, unmeasured):
    run = under(hva, MEASURES, "--kind", "perf", *busy(hva, *gpus), *flags.split())
    assert errors(run) == [("measurement-missing", f"GPU {gpu}") for gpu in unmeasured], run
    assert run.code == bool(unmeasured)


def test_a_perf_run_whose_policy_leaves_nothing_to_measure_fails(hva):
    run = under(hva, "Device_Query_Basics,MUST_PASS", "--kind", "perf")
    assert (run.code, errors(run)) == (1, [("measurement-missing", "--kind perf")]), run


def test_a_site_check_that_the_quick_level_leaves_out_is_named_by_a_quiet_run_and_by_a_hook(hva):
    flags = "--backend", "sim-cuda", "--checks", hva.write("site.py", BUSY.format(gpus=()))
    assert "not covered: unused: " in hva(*flags, "--level", "quick", "--quiet").stderr
    assert "; not covered: unused: " in hva("hook", "nhc", "--timeout", "10m", *flags).stdout


def test_rows_for_an_absent_check_are_decided_in_linear_time(hva):
    rows = "".join(f"typo,MUST_PASS,cuda>=99.{number}\n" for number in range(20_000))
    limit = partial(resource.setrlimit, resource.RLIMIT_CPU, (20, 20))
    assert hva(*SIM, "--policy", hva.write("p.csv", ONE + rows), preexec_fn=limit).code == 0
