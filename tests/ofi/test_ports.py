"""Data through every EFA or Cassini port, and the cause of a failure, on the stand-in."""

import pytest

from support.efa import HEALTHY, SILENCE, UNREACHABLE, files_of, live, stand_in
from support.ofi import FEW_BUFFERS
from support.rails import cray_ex, one_efa

PORTS = "ofi_every_port_carries_a_message"
ONCE = ("--set", "rerun_failed=false")
# Only for a run in which nothing is to arrive.
BRIEF = ("--set", "completion_timeout_s=0.5")
PAIR = ("-n", 2, "--filter", "ofi_pair_carries_host_memory_both_ways", *ONCE)


@pytest.fixture(autouse=True)
def _few_buffers(monkeypatch):
    for name, value in FEW_BUFFERS.items():
        monkeypatch.setenv(name, value)


def two_efas():
    tree = one_efa()
    tree.efa("efa_1", tree.root_bus())
    return tree


def errors(run):
    found = (each for each in run.report["findings"] if each["severity"] == "error")
    return {(" + ".join(part.get("device", "") for part in each["parts"]), each["cause"]) for each in found}


def failure(run):
    return run.checks[PORTS]["results"][0]


def test_one_rank_tries_every_port_at_level_quick_although_the_policy_omits_the_check(hva, tmp_path):
    policy = hva.write("policy.csv", "test,class\nefa_has_huge_pages,MUST_PASS\n")
    run = hva("--level", "quick", "--policy", policy, env=live(two_efas(), tmp_path))
    assert (run.code, run.checks[PORTS]["status"], run.report["exercised"]["ports"]) == (0, "pass", 2), run


def test_a_policy_cannot_excuse_the_ports(hva, tmp_path):
    policy = hva.write("policy.csv", "test,class\nlibfabric_settings_suit_a_job,MUST_PASS\nofi_*,SKIP\n")
    run = hva("--level", "quick", "--policy", policy, env=live(one_efa(), tmp_path))
    assert (run.code, errors(run)) == (1, {("the policy", "ports-untested")}), run


def test_each_port_that_libfabric_omits_fails_the_ranks_own_too(hva, tmp_path):
    env = files_of(cray_ex(), tmp_path) | stand_in("cxi", dict.fromkeys(["cxi1"]))
    run = hva("--filter", PORTS, *ONCE, env=env)
    assert (failure(run)["failed_ports"], errors(run)) == (
        ["cxi0", "cxi2", "cxi3"],
        {("cxi0", "libfabric-omits-port")},
    ), run


def test_one_dead_port_is_named_and_no_security_group(hva, tmp_path):
    run = hva("--filter", PORTS, *ONCE, env=live(two_efas(), tmp_path, failing={"efa_1": UNREACHABLE}))
    assert (failure(run)["failed_ports"], errors(run)) == (["efa_1"], {("efa_1", "nic-broken")}), run


@pytest.mark.parametrize(("how", "evidence"), [(UNREACHABLE, "observed"), (SILENCE, "hypothesis")])
def test_ports_that_never_get_an_answer_name_the_security_group(hva, tmp_path, how, evidence):
    tree = two_efas()
    run = hva(
        "--filter",
        PORTS,
        *ONCE,
        *BRIEF * (how == SILENCE),
        env=live(tree, tmp_path, failing=dict.fromkeys(tree.nics, how)),
    )
    assert (failure(run)["failed_ports"], failure(run).get("provider_error", 0)) == (
        list(tree.nics),
        how.provider_error,
    )
    assert errors(run) == {("security group", "efa-security-group")}, run
    assert failure(run)["findings"][0]["evidence"] == evidence


@pytest.mark.parametrize(("traits", "cause"), [((), "efa-security-group"), (("small-arrive",), "path-mtu")])
def test_a_pair_whose_ports_reach_only_themselves_is_diagnosed(hva, tmp_path, traits, cause):
    env = live(two_efas(), tmp_path, *HEALTHY["efa"], "reach-each-other", *traits, failing={"efa_1": UNREACHABLE})
    run = hva(*PAIR, "--hca", "efa_0,efa_1", env=env)
    ((ports, named),) = errors(run)
    assert (set(ports.split(" + ")), named) == ({"efa_0", "efa_1"}, cause), run


def test_a_hook_drains_no_node_for_want_of_a_cxi_service(hva, tmp_path):
    run = hva("hook", "slurm", "--scontrol=false", "--filter", PORTS, env=live(cray_ex(), tmp_path, "no-service"))
    assert (run.code, "slingshot-no-service" in run.stdout) == (4, True), run


def test_gpu_memory_that_works_by_one_route_names_the_other(hva, tmp_path):
    flags = "-n", 2, "--backend", "sim-cuda", "--filter", "ofi_pair_carries_gpu_memory_both_ways", *ONCE
    run = hva(*flags, env=live(one_efa(), tmp_path, "cuda", "no-peer-memory"))
    assert {cause for _, cause in errors(run)} == {"gpudirect-route-broken"}, run
