"""Whole runs on several hosts, all of them this machine, over the test double."""

import pytest

from support.fleet import errors_of

FLAGS = "--backend", "sim-cuda", "--max-bytes", "16K"


def on_hosts(hva, count, *flags, trouble=""):
    env = {"HVA_NCCL_LIBRARY": "double", "HVA_SIM_COLLECTIVE": trouble}
    return hva(*flags, "-hosts", f"127.0.0.[1-{count}]", *FLAGS, env=env)


def test_a_fleet_runs_a_collective_on_all_its_gpus_and_ends_with_its_hosts(hva):
    run = on_hosts(hva, 2, "fleet", "--filter", "cluster_all_gather")
    assert (run.code, len(run.checks["cluster_all_gather"]["results"])) == (0, 8), run
    assert "for Slurm: --nodelist=127.0.0.[1-2]" in run.lines
    assert "--nodelist=127.0.0.[1-2]" in hva("summarize", "report.json").stdout


def test_a_host_that_spoils_data_is_named_and_the_rest_go_on(hva):
    run = on_hosts(hva, 4, "-n", 4, "--filter", "cluster_all_[gr]*", trouble="spoil-host=127.0.0.3")
    assert (run.code, {part.partition("/")[0] for part, _ in errors_of(run)}) == (1, {"127.0.0.3"}), run
    assert (run.with_status("fail"), run.with_status("pass")) == ({"cluster_all_reduce"}, {"cluster_all_gather"})
    assert (run.report["cluster"]["exclude"], run.report["cluster"]["nodelist"]) == ("127.0.0.3", "127.0.0.[1-2,4]")
    assert any(line.startswith("not covered: 127.0.0.3: collectives among all hosts") for line in run.lines), run


def test_a_host_that_hangs_is_named(hva):
    flags = "-n", 3, "--filter", "cluster_all_gather", "--set", "timeouts.cluster_*=10", "--set", "diagnose=false"
    run = on_hosts(hva, 3, *flags, trouble="hang-host=127.0.0.1")
    assert (run.code, errors_of(run)) == (1, {("127.0.0.1", "host-fails-collectives")}), run
    assert run.report["cluster"]["nodelist"] == "127.0.0.[2-3]"


def test_with_no_library_the_collectives_are_not_covered_and_no_host_is_offered(hva):
    run = hva("-n", 3, "-hosts", "127.0.0.[1-3]", *FLAGS, "--filter", "cluster_all_gather")
    assert "HVA_NCCL_LIBRARY" in run.checks["cluster_all_gather"]["not_covered"], run
    assert run.report["cluster"] is None


@pytest.mark.parametrize(("network", "code", "severity"), [("plugin", 0, "warning"), ("", 1, "error")])
def test_a_fabric_without_verbs_passes_only_if_the_librarys_data_crossed_it(hva, network, code, severity):
    policy = hva.write("site.csv", "cluster_all_gather,MUST_PASS")
    run = on_hosts(hva, 2, "fleet", "--policy", policy, trouble=network)
    found = [(each["cause"], each["severity"]) for each in run.report["findings"]]
    assert (run.code, found) == (code, [("nothing-paired", severity)]), run
    assert any(line.startswith("exercised: ") and line.endswith("collectives among 2 hosts") for line in run.lines)
