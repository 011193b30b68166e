"""`hva fleet` itself, on local hosts whose machines and pair checks are made up."""

import json

import pytest

from hva.cli import compare, policy
from hva.files.saved import read_report
from hva.model.fleet import GPU_MEMORY_CHECK, HOST_MEMORY_CHECK
from hva.views.formats import render
from hva.views.summary import as_text
from support.cli import Hva
from support.fleet import MADE_UP, environment_for, errors_of

A, B, C, D, E, F, G, H = (f"127.0.0.{number}" for number in range(1, 9))
POLICY = "test,class,when,expected,ticket,reason\nsyn_pass,MUST_PASS\n"
SCENARIOS = {
    "healthy": ({f"{B}/mlx5_1": "old firmware"}, 3, "--cross-rail", "--policy", "site.csv", "--strict"),
    "broken": (
        {
            f"{A}/mlx5_1": "mute",
            f"{B}/GPU 0": "GPU_RECEIVE",
            f"{C}/GPU 1": "crashes",
            C: "NVIDIA",
            f"{H}/mlx5_0": "can't be opened",
            D: "dies in the sweep",
            E: "fails its check",
            F: "dies in its check",
            f"{G}/mlx5_0": "absent",
        },
        9,
        "--set",
        "diagnose=false",
    ),
    "slow": (
        {f"{C}/mlx5_0": "slow to receive", "unrouted": ""},
        4,
        "--no-policy",
        "--kind",
        "perf",
        "--gate-perf",
        "--cross-rail",
    ),
    "one rail": ({}, 2, "--hca", "mlx5_1", "--cross-rail"),
    "named": ({f"{B}/mlx5_1": "absent"}, 2, "--hca", "mlx5_1"),
}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    started = {}
    for name, (trouble, hosts, *flags) in SCENARIOS.items():
        hva = Hva(tmp_path_factory.mktemp(name))
        hva.write("site.csv", POLICY)
        environment = environment_for(trouble) | {"HVA_LOCK_DIR": hva.folder / "locks"}
        command = *MADE_UP, "-hosts", f"127.0.0.[1-{hosts}]", *flags
        started[name] = hva, hva.start(*command, env=environment)
    return {name: hva.finish(process) for name, (hva, process) in started.items()}


def test_a_healthy_fleet_passes_under_a_policy_that_does_not_name_the_pair_checks(runs):
    run = runs["healthy"]
    assert (run.code, run.with_status("pass")) == (0, {HOST_MEMORY_CHECK, GPU_MEMORY_CHECK}), run
    fleet = run.report["fleet"]
    assert (fleet["ports"], fleet["gpu_ports"], fleet["untested"], fleet["exclude"]) == (6, 6, {}, "")
    assert [(node["topology"]["hca"], node["topology"]["gpu"]) for node in run.report["nodes"]] == 3 * [
        ("mlx5_0", 0),
        ("mlx5_1", 1),
    ]
    assert f"odd one out: {B}: NIC firmware is 28.39.1002, and on most 28.43.2566" in run.lines


def test_each_bad_part_is_named_and_no_other(runs):
    run = runs["broken"]
    gpus = [gpu["bdf"] for gpu in run.report["environments"][0]["gpu_devices"]]
    assert (run.code, run.report["stopped"]) == (1, None), run
    assert errors_of(run) == {
        (f"{A}/mlx5_1", "port-fails-with-all"),
        (f"{B}/GPU {gpus[0]}", "gpudirect-broken"),
        (f"{C}/GPU {gpus[1]}", "gpudirect-broken"),
        (D, "host-lost"),
        (E, "check-failed"),
        (F, "host-lost"),
        (G, "nic-missing"),
        (f"{H}/mlx5_0", "check-failed"),
    }, run
    serials = [serial for finding in run.report["findings"] for serial in finding["serials"]]
    assert {f"{A}/mlx5_1: GUID {A}-1", f"{B}/GPU {gpus[0]}: serial S-{B}-0", f"{C}/GPU {gpus[1]}: serial N-1"} <= set(
        serials
    )
    assert "for Slurm: --exclude=127.0.0.[1-8]" in run.lines[-4:]


def test_what_a_lost_host_missed_is_listed_and_fails_no_check(runs):
    run = runs["broken"]
    untested = run.report["fleet"]["untested"]
    assert untested["lost, and left out from pair_own_check on"] == F
    assert untested["lost, and left out from round 1 of the sweep on"] == D
    assert untested["its rank can't use it"] == f"{H}/mlx5_0"
    assert not any(entry["flagged"] for entry in run.checks.values())


def test_a_slow_port_and_unrouted_rails_are_found(runs):
    run = runs["slow"]
    assert errors_of(run) == {
        (f"{C}/mlx5_0", "slower-than-siblings"),
        ("rail mlx5_0 and rail mlx5_1", "rails-not-routed"),
    }, run
    fleet = run.report["fleet"]
    assert (fleet["exclude"], fleet["bandwidth"][C]) == (C, {"mlx5_0": 30, "mlx5_1": 48})
    assert b"Bandwidth: the slowest 4 of 4 hosts" in render(read_report(str(run.folder / "report.json")), "html")


def test_a_host_without_the_named_nic_is_a_finding_and_a_sweep_of_nothing_fails(runs):
    run = runs["named"]
    assert errors_of(run) == {(B, "host-unlike-the-flags"), ("the fabric", "nothing-paired")}, run
    assert run.report["fleet"]["untested"] == {
        "it lacks a device that the flags name": B,
        "no rank is on it": f"{A}/mlx5_0",
        "no partner was found on its rail": f"{A}/mlx5_1",
    }


def test_each_environment_is_stored_once_and_comes_back_whole(runs):
    path = runs["slow"].folder / "report.json"
    assert (len(runs["slow"].report["nodes"]), len(runs["slow"].report["environments"])) == (8, 2)
    report = read_report(str(path))
    own = [node.environment.rdma_devices[0].node_guid for node in report.nodes]
    assert own == [f"{host}-{nic}" for host in (A, B, C, D) for nic in (0, 1)]
    again = json.loads(report.to_json())
    assert all(again[key] == runs["slow"].report[key] for key in ("nodes", "environments", "device_ids", "fleet"))


def test_the_views_show_the_bad_parts(runs):
    report = read_report(str(runs["broken"].folder / "report.json"))
    assert "--exclude=127.0.0.[1-8]" in as_text(report)
    page = render(report, "html").decode()
    assert "Fleet: 8 of 9 hosts at fault" in page
    assert f"GUID {A}-1" in page


def test_compare_and_policy_draft_read_a_fleets_report(runs, capfd):
    paths = [str(runs[name].folder / "report.json") for name in ("slow", "healthy")]
    compare.main([paths[1], "--baseline", paths[0]])
    assert "28.39.1002" in capfd.readouterr().out
    assert policy.main(["draft", paths[0]]) == 0
    assert f"{GPU_MEMORY_CHECK},MUST_PASS" in capfd.readouterr().out


def test_cross_rail_fails_where_no_two_rails_can_meet_and_excludes_no_host(runs):
    run = runs["one rail"]
    assert (run.code, errors_of(run)) == (1, {("routes between rails", "request-unmet")}), run
    assert (run.report["fleet"]["exclude"], run.report["fleet"]["bad_parts"]) == ("", [])
