"""Collectives among all hosts, on the whole path of `hva fleet`. Only the workers are made up."""

from datetime import date

import pytest
from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.fleet.host_search import most_rounds
from hva.fleet.schedule import SweepFlags, workload
from hva.launch.starting import default_limit
from hva.model.errors import LaunchError
from hva.model.messages import JobResult, RunCheck
from hva.model.metric import Metric, Receipt
from hva.model.parts import THE_FABRIC, Part, path_between
from hva.model.result import Result
from hva.model.settings import Settings, Waiver
from hva.model.spec import CheckSpec, Unmet
from hva.runner.collective_diagnosis import CollectiveDiagnosis
from hva.runner.diagnosis import Diagnosis
from hva.views.fleet import fleet_lines
from support.scripted_fleet import PAIR, WHOLE, Scripted, errors, no_nic
from support.sysfs import node

FIRST = CheckSpec(
    id="cluster_first",
    category="collective/cluster",
    group="all",
    scope="gpu",
    parts=("gpu",),
    uses=("gpu", "collective"),
    timeout_s=180,
    disruptive=True,
)
SECOND = replace(FIRST, id="cluster_second", measures=True)
WRONG = Result("fail", "a wrong result", failed_by="comparison")


def run(sweep, count, result=lambda session, check, hosts: None, facts=WHOLE, specs=(FIRST, SECOND, PAIR), **more):
    """`result` gives the result of a group's first rank, or None for a pass. Returns the report and the groups."""
    groups = []

    class Collectives(Scripted):
        def run_groups(self, jobs):
            return [self._one(group) for group in jobs]

        def _one(self, jobs):
            if isinstance(task := jobs[0].task, RunCheck):
                groups.append(jobs)
            if not (isinstance(task, RunCheck) and task.id.startswith("cluster_")):
                return super().run_groups([jobs])[0]
            first = result(self, task.id, {job.slot.host for job in jobs}) or Result("pass", duration_ms=10_000)
            others = Result("fail", first.reason, failed_by="partner") if first.outcome == "fail" else Result("pass")
            return [JobResult(0, replace(others if n else first, rank=job.slot.rank)) for n, job in enumerate(jobs)]

    more.setdefault("unmet", lambda spec, slot: no_nic(spec, slot) if spec is PAIR else None)
    return sweep(*[facts] * count, specs=specs, session=Collectives, diagnose=False, rounds=9999, **more), groups


def hosts_of(groups, check):
    return [{job.slot.host for job in jobs} for jobs in groups if jobs[0].task.id == check]


def failing(*bad, only=None):
    return lambda session, check, hosts: WRONG if hosts & {*bad} and only in (None, check) else None


def across(near):
    return lambda session, check, hosts: WRONG if hosts & near and hosts - near else None


def statuses(report):
    return [entry.status for entry in report.tests if entry.id.startswith("cluster_")]


def test_a_healthy_fleet_runs_each_collective_once_after_the_sweep_and_ends_with_its_hosts(sweep):
    report, groups = run(sweep, 4)
    assert [(jobs[0].task.id, len(jobs)) for jobs in groups[-3:]] == [(PAIR.id, 2), (FIRST.id, 8), (SECOND.id, 8)]
    assert (report.verdict, report.cluster.rounds) == ("PASS", 1)
    assert [*fleet_lines(report)][-1] == ("for Slurm", "--nodelist=n[0-3]")


def test_all_gpus_take_part_on_hosts_that_have_no_nic(sweep):
    facts = node(gpus=2).facts()
    _, groups = run(sweep, 2, facts=replace(facts, topology=replace(facts.topology, nics=())), specs=(FIRST,))
    assert [(job.slot.host, job.slot.placement.gpu) for job in groups[0]] == [
        ("n0", 0),
        ("n0", 1),
        ("n1", 0),
        ("n1", 1),
    ]


def test_a_bad_host_is_named_alone_and_the_next_check_runs_once_without_it(sweep):
    report, groups = run(sweep, 6, failing("n4"))
    assert (report.verdict, statuses(report)) == ("FAIL", ["fail", "pass"])
    assert errors(report) == {("n4", "host-fails-collectives")}
    assert hosts_of(groups, SECOND.id) == [{"n0", "n1", "n2", "n3", "n5"}]
    assert (report.cluster.bad, report.cluster.nodelist, report.fleet.exclude) == ("n4", "n[0-3,5]", "n4")


@pytest.mark.parametrize(
    ("result", "verdict"),
    [
        (failing("n4"), "PASS"),
        (failing("n1", "n4"), "FAIL"),
        (lambda *group: failing("n4")(*group) or across({"n0", "n1"})(*group), "FAIL"),
        (lambda *group: failing("n4")(*group) and Result("fail", "SIGSEGV", synth="crash"), "FAIL"),
    ],
)
def test_a_waived_host_passes_only_if_the_others_pass_together_and_is_still_kept_from_jobs(sweep, result, verdict):
    waiver = Waiver(cause="host-fails-collectives", part="n4", reason="RMA 4711", until=date.max)
    report, _ = run(sweep, 6, result, waivers=(waiver,))
    assert report.verdict == verdict
    assert verdict == "FAIL" or (report.fleet.bad_parts, report.cluster.nodelist) == ((), "n[0-3,5]")


def test_a_host_that_fails_only_a_later_check_is_found_too(sweep):
    first, second = failing("n1"), failing("n4", only=SECOND.id)
    report, _ = run(sweep, 6, lambda *group: first(*group) or second(*group))
    assert (report.cluster.bad, report.cluster.passed) == ("n[1,4]", "n[0,2-3,5]")


def port(host):
    return Part("nic", host, "mlx5_0")


@pytest.mark.parametrize(
    ("cause", "part", "named"),
    [
        ("path-mtu", path_between(port("n4"), port("n5")), ("n4/mlx5_0", "path-mtu")),
        ("collective-fails-with-plugin", THE_FABRIC, ("n4", "collective-fails-with-plugin")),
        ("collective-fails-with-shm", Part("fabric", device="memory"), ("n4/memory", "collective-fails-with-shm")),
        ("collective-rank-at-fault", Part("gpu", "n4", "1"), ("n4/GPU 1", "collective-rank-at-fault")),
        ("collective-rank-at-fault", Part("gpu", "n5", "1"), ("n4", "host-fails-collectives")),
    ],
)
def test_the_cause_in_a_pair_names_only_the_bad_host(sweep, monkeypatch, cause, part, named):
    monkeypatch.setattr(Diagnosis, "explain", lambda self, failures: [finding(cause, part, "seen")] * len(failures))
    report, _ = run(sweep, 6, failing("n4"))
    assert (errors(report), report.fleet.exclude) == ({named}, "n4")


def test_a_suspect_across_a_broken_spine_is_not_named(sweep, monkeypatch):
    suspect = finding("collective-rank-at-fault", Part("gpu", "n2", "0"), "it never arrived")
    monkeypatch.setattr(Diagnosis, "explain", lambda self, failures: [suspect] * len(failures))
    report, _ = run(sweep, 6, across({"n0", "n1"}))
    assert errors(report) == {("the fabric", "collective-fails-between-hosts")}


def test_a_layer_that_fails_in_every_pair_is_named_and_no_host_is(sweep, monkeypatch):
    layer = finding("collective-fails-with-plugin", Part("component", "n0", "the plugin"), "it passes without")
    monkeypatch.setattr(Diagnosis, "explain", lambda self, failures: [layer] * len(failures))
    report, _ = run(sweep, 4, lambda *_: WRONG, specs=(FIRST,))
    assert (errors(report), report.fleet.exclude) == ({("the plugin", "collective-fails-with-plugin")}, "")


def test_the_limit_is_shortened_for_groups_of_a_size_that_has_passed(sweep):
    _, groups = run(sweep, 6, failing("n4"), specs=(FIRST,))
    limits = [(len(jobs) // 2, round(jobs[0].timeout_s)) for jobs in groups]
    assert list(dict.fromkeys(limits)) == [(6, 180), (2, 180), (2, 40), (5, 180)]


def test_of_two_hosts_it_is_one_and_none_is_offered(sweep):
    report, _ = run(sweep, 2, failing("n1"))
    assert (errors(report), report.cluster.nodelist) == ({("n0 and n1", "hosts-inseparable")}, "")


def test_of_two_hosts_the_one_that_also_fails_by_itself_is_named_alone(sweep):
    own = replace(FIRST, id="cluster_own", category="collective/host", group="host")
    report, _ = run(sweep, 2, failing("n1"), specs=(own, FIRST))
    assert (errors(report), report.fleet.exclude) == ({("n1", "check-failed")}, "n1")


def test_where_no_two_hosts_pass_the_next_check_does_not_search_again(sweep):
    report, groups = run(sweep, 10, lambda *_: WRONG)
    assert ("the fabric", "hosts-inseparable") in errors(report)
    assert {len(hosts) for hosts in hosts_of(groups, SECOND.id)} == {10}
    assert (report.cluster.passed, report.cluster.bad, report.fleet.exclude) == ("", "", "")


def test_a_broken_spine_names_no_host_and_the_lists_keep_to_one_side(sweep):
    report, _ = run(sweep, 6, across({"n0", "n1"}))
    assert errors(report) == {("the fabric", "collective-fails-between-hosts")}
    assert (report.cluster.nodelist, report.fleet.exclude, statuses(report)) == ("n[2-5]", "n[0-1]", ["fail", "pass"])


def test_a_failure_that_does_not_come_again_still_fails_the_run(sweep):
    once = [WRONG]
    report, _ = run(sweep, 4, lambda *_: once and once.pop())
    assert (report.verdict, errors(report)) == ("FAIL", {("the fabric", "collective-intermittent")})


def lacking(unmet, *hosts):
    return lambda spec, slot: unmet if spec is not PAIR and slot.host in hosts and slot.placement.gpu else None


def test_a_host_with_a_broken_gpu_fails_and_keeps_no_other_from_running(sweep):
    report, groups = run(sweep, 4, unmet=lacking(Unmet("broken", "no context"), "n2"))
    assert hosts_of(groups, FIRST.id) == [{"n0", "n1", "n3"}]
    assert (statuses(report), report.cluster.nodelist, report.fleet.exclude) == (["fail"] * 2, "n[0-1,3]", "n2")


def test_a_host_without_the_library_is_listed_as_not_tested_and_is_not_offered(sweep):
    report, _ = run(sweep, 4, unmet=lacking(Unmet("software", "no library"), "n2"))
    assert (statuses(report), report.cluster.nodelist) == (["skip"] * 2, "n[0-1,3]")
    assert report.fleet.untested["2 check(s) that other hosts run: no library"] == "n2"


def test_a_library_that_must_be_there_and_is_not_blames_the_host_and_no_gpu(sweep):
    report, _ = run(sweep, 3, specs=(FIRST,), strict=True, unmet=lacking(Unmet("software", "no library"), "n2"))
    assert errors(report) == {("n2", "check-failed")}


def test_a_host_with_a_busy_gpu_is_not_covered_and_keeps_no_other_from_running(sweep):
    report, groups = run(sweep, 4, busy={"n2": ((1, "GPU 1 is busy"),)})
    assert hosts_of(groups, FIRST.id) == [{"n0", "n1", "n3"}]
    assert (statuses(report), report.cluster.nodelist) == (["na"] * 2, "n[0-1,3]")


def test_a_host_whose_own_collective_hung_is_left_out_without_a_search(sweep, monkeypatch):
    hang = "host_sum", finding("collective-fails-with-nvls", Part("component", "n2", "NVLink SHARP"), "it hung")
    monkeypatch.setattr(
        CollectiveDiagnosis, "hang_of", lambda self, spec, group: any(slot.host == "n2" for slot in group) and hang
    )
    report, groups = run(sweep, 4)
    assert (hosts_of(groups, FIRST.id), report.cluster.nodelist) == ([{"n0", "n1", "n3"}], "n[0-1,3]")
    assert [hosts for why, hosts in report.fleet.untested.items() if hang[1].cause in why] == ["n2"]


def test_with_the_library_on_fewer_than_two_hosts_nothing_runs_or_is_offered(sweep):
    for without in (("n0", "n1", "n2"), ("n1", "n2")):
        report, groups = run(sweep, 3, unmet=lacking(Unmet("software", "no library"), *without))
        assert (hosts_of(groups, FIRST.id), statuses(report), report.cluster) == ([], ["skip"] * 2, None)


def test_a_host_that_another_check_blames_is_not_offered(sweep):
    report, _ = run(sweep, 5, mute="n3")
    assert (report.cluster.passed, report.cluster.nodelist, report.fleet.exclude) == ("n[0-4]", "n[0-2,4]", "n3")


def test_a_host_that_is_lost_in_a_collective_is_left_out_without_a_search(sweep):
    def result(session, check, hosts):
        if "n1" in hosts:
            session.lost["n1"], session.lost_during["n1"] = "it froze", check
            session.hosts = [host for host in session.hosts if host != "n1"]
            return Result("fail", "n1 was lost", synth="missing")
        return None

    report, _ = run(sweep, 4, result)
    assert (errors(report), statuses(report)) == ({("n1", "host-lost")}, ["pass"] * 2)
    assert (report.cluster.rounds, report.cluster.nodelist) == (1, "n[0,2-3]")


def test_a_run_that_is_stopped_offers_no_hosts(sweep):
    def result(session, check, hosts):
        if check == SECOND.id:
            raise LaunchError("time is up")

    report, _ = run(sweep, 4, result)
    assert (report.stopped, report.cluster.passed, report.cluster.nodelist) == ("time is up", "", "")


def measured(receipt):
    def result(session, check, hosts):
        rate = (100 + 400 / len(hosts)) * (0.5 if "n3" in hosts else 1)
        curve = (
            Metric.of("busbw", "GB/s", [rate / 4] * 3, 1024, receipt),
            Metric.of("busbw", "GB/s", [rate] * 3, 4096),
        )
        return Result("pass", metrics=curve) if check == SECOND.id else None

    return result


def test_a_slow_host_warns_or_fails_under_gate_perf_and_is_not_offered(sweep):
    for gate_perf, verdict, severity in ((False, "PASS", "warning"), (True, "FAIL", "error")):
        report, _ = run(sweep, 8, measured(Receipt()), kind="perf", gate_perf=gate_perf)
        assert [(each.part, each.cause, each.severity) for each in report.findings] == [
            ("n3", "host-slows-collectives", severity)
        ]
        assert (report.verdict, report.cluster.slow, report.cluster.nodelist) == (verdict, "n3", "n[0-2,4-7]")


def test_the_rates_of_a_stand_in_start_no_search(sweep):
    report, _ = run(sweep, 8, measured(Receipt(stand_in="the simulator")), kind="perf")
    assert (report.cluster.rounds, report.cluster.nodelist) == (1, "n[0-7]")


def test_the_default_limit_allows_every_round_of_a_search_to_hang():
    settings = Settings(hosts=tuple(f"n{number}.invalid" for number in range(64)), ranks=64)
    assert default_limit(settings, workload(settings, SweepFlags({}), [FIRST])) > most_rounds(64) * FIRST.timeout_s
