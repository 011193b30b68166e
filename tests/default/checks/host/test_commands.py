"""The host checks as a user runs them."""

import re

import pytest

from support.cli import ROOT
from support.host import equip, healthy, on_ec2
from support.rails import cray_ex, one_efa

HOST = ("--filter-category", "host/*")
ONCE = ("--set", "rerun_failed=false")
EXPECTED = "host_has_what_is_expected"


def findings(run):
    return [(each["part"], each["cause"], each["severity"], each["summary"]) for each in run.report["findings"]]


def test_every_fault_of_every_host_check_is_caught_on_a_saved_machine(hva, tmp_path):
    caught, untried, proven, unproven = set(), set(), set(), set()
    everything = (*HOST, "--expect", "gpus=4,rate=400")
    machines = [(healthy("amd", 4), everything)]
    machines += [(healthy("nvidia", 4), (*everything, "--expect", "kernel>=5.4,fw=28.43.2566"))]
    machines += [(equip(cray_ex(), "nvidia"), ("--filter-category", "host/[ls][il][bi]*"))]
    machines += [(equip(on_ec2(one_efa(), "g6.8xlarge"), "nvidia"), ("--filter-category", "host/efa"))]
    for number, (machine, flags) in enumerate(machines):
        run = hva("prove", *flags, "--sysroot", machine.save(tmp_path / f"tree{number}"), "--verbose")
        assert run.code == 0, run
        caught |= set(re.findall(r"^    caught +(\S+):", run.stdout, re.MULTILINE))
        untried |= set(re.findall(r"^    untried +(\S+):", run.stdout, re.MULTILINE))
        proven |= set(re.findall(r"^\[ PROVEN  \] (\S+)", run.stdout, re.MULTILINE))
        unproven |= set(re.findall(r"^\[UNPROVEN \] (\S+)", run.stdout, re.MULTILINE))
    assert (unproven - proven, untried - caught) == (set(), set())


def test_faults_are_caught_on_the_live_machine_too(hva):
    run = hva("prove", "--backend", "sim-cuda", "--filter", "shared_memory_has_room")
    assert (run.code, "caught=2" in run.stdout) == (0, True), run


def test_the_manuals_example_is_proven(hva, tmp_path):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extend/checks.md").read_text(), re.DOTALL)
    (source,) = [each for each in examples if "host_check" in each]
    flags = ("--checks", hva.write("site.py", source), "--sysroot", healthy(gpus=1).save(tmp_path / "tree"))
    assert hva("prove", "--filter-category", "host/site", *flags).code == 0


def test_a_warning_that_was_there_before_the_fault_proves_nothing(hva, tmp_path):
    source = """
        from hva.kit.host import Damage, Machine, causes, host_check

        @causes("numa-balancing", gates=False)
        def anything(machine): return Damage()

        @host_check("site", anything)
        def always_warns(machine: Machine): machine.warn("numa-balancing", None, "always")
    """
    run = hva("prove", "--checks", hva.write("site.py", source), "--filter", "always_warns", "--backend", "sim-hip")
    assert (run.code, "proven=0 failed=0 unproven=1" in run.stdout) == (1, True), run


def test_a_fault_survives_a_check_that_only_warns_of_it_or_names_another_cause(hva):
    source = """
        from hva.kit.host import Damage, Machine, causes, host_check

        def marker(machine): return Damage({"/marker": "1"})

        @host_check("site", causes("numa-balancing")(marker))
        def only_warns(machine: Machine):
            if machine.root.exists("/marker"): machine.warn("numa-balancing", None, "seen")

        @host_check("site", causes("memlock-low")(marker))
        def misnames(machine: Machine):
            if machine.root.exists("/marker"): machine.error("shm-small", None, "seen")
    """
    run = hva(
        "prove", "--checks", hva.write("site.py", source), "--filter-category", "host/site", "--backend", "sim-hip"
    )
    assert (run.code, "survived=2" in run.stdout) == (1, True), run


def test_a_snapshot_gives_the_findings_of_its_machine_and_runs_no_other_check(hva, tmp_path):
    tree = healthy("nvidia", 2, NCCL_IB_GID_INDEX="1")
    tree.put(tree.gpus[1].folder, current_link_width=8)
    direct = hva("--sysroot", tree.save(tmp_path / "tree"), *HOST, *ONCE)
    statuses, found = {name: entry["status"] for name, entry in direct.checks.items()}, findings(direct)
    assert [each[1:3] for each in found] == [("pcie-downtrained", "error"), *[("gid-link-local", "warning")] * 2]
    assert hva("snapshot", "saved.tar.gz", "--sysroot", "tree").code == 0
    replay = hva("--sysroot", "saved.tar.gz", *ONCE)
    assert (replay.code, findings(replay), replay.report["sysroot"]) == (1, found, "saved.tar.gz")
    assert {name: replay.checks[name]["status"] for name in statuses} == statuses
    assert {entry["status"] for name, entry in replay.checks.items() if name not in statuses} == {"na"}
    assert ("no data was moved" in replay.stdout, "other work" in replay.stdout) == (True, False)


@pytest.mark.parametrize(("row", "code"), [("", 1), ("host_*,MUST_PASS,gpu>=99", 1), (f"{EXPECTED},SKIP", 0)])
def test_expect_holds_whatever_the_filter_unless_the_policy_skips_it(hva, tmp_path, row, code):
    policy = hva.write("site.csv", f"no_gpu_is_missing,MUST_PASS\n{row}\n")
    tree = healthy(gpus=1).save(tmp_path / "tree")
    run = hva("--sysroot", tree, "--policy", policy, "--filter", "no_gpu*", "--expect", "gpus=8", *ONCE)
    assert (run.code, run.checks[EXPECTED]["status"]) == (code, "fail" if code else "skip"), run


def test_an_allowed_known_failure_does_not_fail_the_gate_by_its_finding(hva, tmp_path):
    tree = healthy(gpus=1, NCCL_SOCKET_IFNAME="bond0").save(tmp_path / "tree")
    policy = hva.write("site.csv", "nccl_settings_match_the_host,KNOWN_FAILURE\n")
    run = hva("--sysroot", tree, "--policy", policy, "--allow-known-failures", *ONCE)
    assert (run.code, [each["severity"] for each in run.report["findings"]]) == (0, ["warning"]), run


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (("--expect", "gpu=8"), "'gpu=8' is not gpus=N"),
        (("--expect", "gpus=0"), "whole number"),
        (("--sysroot", "absent"), "No such file"),
    ],
)
def test_bad_input_is_exit_2(hva, flags, message):
    run = hva(*flags)
    assert (run.code, message in run.stderr) == (2, True), run
