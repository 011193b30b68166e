"""Sweeps of the ports that jobs reach through libfabric, on scripted workers."""

from collections import Counter

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from hva.model.fleet import HOST_MEMORY_CHECK, OFI_BANDWIDTH, OFI_CHECKS
from hva.model.messages import JobResult, ReadCounters, RunExperiment
from hva.model.metric import Metric, Receipt
from hva.model.ofi import OfiDomain, OfiStack
from hva.model.parts import Part
from hva.model.result import Result
from hva.model.settings import Config
from hva.model.spec import Unmet
from hva.placement.ofi import with_libfabric
from support.rails import cray_ex, unplug
from support.scripted_fleet import OFI_PAIR, PAIR, WHOLE, Scripted, errors
from support.sysfs import Tree

OFI = OFI_CHECKS.host_memory
BROKEN = OfiStack(wanted_by="a test", problem=Unmet("broken", "libfabric is not usable"))


def offering(facts, provider, names=None):
    names = names or [nic.name for nic in facts.topology.nics]
    domains = tuple(OfiDomain(name=name, nic=name, provider=provider) for name in names)
    return with_libfabric(facts, OfiStack(wanted_by="a test", version="2.6", domains=domains), Config())


def efa(*names, first_bus=0x10):
    tree = Tree()
    for bus, name in enumerate(names or ("efa_0", "efa_1"), first_bus):
        tree.efa(name, bdf=f"0000:{bus:02x}:00.0")
    return offering(tree.facts(), "efa")


EFA, BARE = efa(), Tree().facts()
TCP, SLINGSHOT = offering(BARE, "tcp", ["eth0"]), offering(cray_ex().facts(), "cxi")


class Recording(Scripted):
    """Keeps each pair that ran, with its check."""

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.pairs, self.experiments = [], set()

    def run_groups(self, groups):
        for jobs in groups:
            if isinstance(task := jobs[0].task, RunExperiment):
                self.experiments.add(task.name)
            else:
                self.pairs.append((task.id, {f"{job.slot.host}/{job.slot.placement.hca}" for job in jobs}))
        return [
            [
                JobResult(0, Result("fail")) if isinstance(job.task, RunExperiment) else done
                for job, done in zip(*both, strict=True)
            ]
            for both in zip(groups, super().run_groups(groups), strict=True)
        ]


@pytest.fixture
def run(sweep):
    """Runs a fleet with both kinds of pair check in its catalogue, and their needs as the real ones judge them."""

    def run(*hosts, **more):
        def unmet(spec, slot):
            facts = hosts[int(slot.host[1:])]
            nic = facts.topology.nic(slot.placement.hca)
            if spec.id == OFI:
                return facts.ofi.problem if facts.ofi else Unmet("hardware", "no libfabric", by_design=True)
            return None if nic and not nic.provider else Unmet("hardware", "no verbs", by_design=True)

        defaults = {"specs": (OFI_PAIR, PAIR), "unmet": unmet, "session": Recording, "diagnose": False}
        report = sweep(*hosts, **defaults | more)
        run.session = sweep.session
        return report

    return run


def statuses(report):
    return {entry.id: entry.status for entry in report.checks}


@pytest.mark.parametrize(("host", "ports"), [(EFA, 8), (SLINGSHOT, 16), (TCP, 4)])
def test_a_healthy_fleet_passes_with_no_word_of_verbs(run, host, ports):
    report = run(*4 * [host])
    assert (report.verdict, statuses(report), report.findings) == ("PASS", {OFI: "pass"}, ())
    assert (report.fleet.ports, report.fleet.exclude) == (ports, "")


@pytest.mark.parametrize("filters", [{}, {"filter_id": "pair_*"}, {"filter_category": "fleet/*"}])
def test_a_verbs_fleet_gets_no_word_of_libfabric(run, filters):
    report = run(*3 * [WHOLE], **filters)
    assert (report.verdict, statuses(report)) == ("PASS", {HOST_MEMORY_CHECK: "pass"})
    assert not any("libfabric" in reason for reason in report.fleet.untested)


def test_a_host_that_sends_nothing_is_named_alone_and_excluded(run):
    report = run(*5 * [EFA], mute="n2")
    assert (errors(report), report.fleet.exclude) == ({("n2", "port-fails-with-all")}, "n2")
    assert [each.checks for each in report.findings] == [(OFI,)]


@pytest.mark.parametrize("plain", [{}, {"plain": True, "per_host": 1}])
@pytest.mark.parametrize("filters", [{"filter_id": "pair_*"}, {"filter_id": "ofi_*"}, {"filter_category": "ofi/*"}])
@pytest.mark.parametrize("hosts", [2, 3])
def test_the_filters_for_the_fabric_or_for_libfabric_send_data_across(run, hosts, filters, plain):
    report = run(*hosts * [EFA], **filters, **plain)
    assert (report.verdict, statuses(report), report.tests[0].category) == ("PASS", {OFI: "pass"}, "fleet/pair")
    assert {check for check, _ in run.session.pairs} == {OFI}


@pytest.mark.parametrize(("filters", "check"), [({}, HOST_MEMORY_CHECK), ({"filter_category": "ofi/*"}, OFI)])
def test_ports_that_both_reach_are_swept_through_verbs_unless_only_libfabric_is_asked_for(run, filters, check):
    report = run(*3 * [offering(WHOLE, "verbs;ofi_rxm")], **filters)
    assert (statuses(report), {name for name, _ in run.session.pairs}) == ({check: "pass"}, {check})


@pytest.mark.parametrize("plain", [{}, {"plain": True, "per_host": 1}])
def test_a_policy_that_does_not_name_the_check_does_not_leave_it_out(run, tmp_path, plain):
    (tmp_path / "site.csv").write_text("some_*,MUST_PASS,applies\n")
    report = run(*4 * [TCP], mute="n1", no_policy=False, policy=str(tmp_path / "site.csv"), **plain)
    assert (report.verdict, errors(report)) == ("FAIL", {("n1/eth0", "port-fails-with-all")})


def test_a_policy_that_requires_the_verbs_check_is_not_met_through_libfabric(run, tmp_path):
    (tmp_path / "site.csv").write_text(f"{HOST_MEMORY_CHECK},MUST_PASS\n")
    report = run(*3 * [EFA], no_policy=False, policy=str(tmp_path / "site.csv"))
    assert (report.verdict, statuses(report)) == ("FAIL", {HOST_MEMORY_CHECK: "fail", OFI: "pass"})


@pytest.mark.parametrize(("healthy", "broken"), [(EFA, EFA), (TCP, BARE)])
def test_a_host_whose_libfabric_is_broken_is_named_once_and_the_rest_are_swept(run, healthy, broken):
    report = run(healthy, replace(broken, ofi=BROKEN), healthy, healthy)
    assert (report.verdict, errors(report), report.fleet.exclude) == ("FAIL", {("n1", "check-failed")}, "n1")
    assert {port[:2] for _, ports in run.session.pairs for port in ports} == {"n0", "n2", "n3"}


@pytest.mark.parametrize("plain", [{}, {"plain": True, "per_host": 1}])
@pytest.mark.parametrize("hosts", [2, 3])
def test_hosts_whose_libfabric_is_broken_everywhere_do_not_pass(run, hosts, plain):
    report = run(*hosts * [replace(EFA, ofi=BROKEN)], **plain)
    assert (report.verdict, statuses(report)) == ("FAIL", {OFI: "fail"})


def test_ports_whose_names_and_addresses_differ_on_each_host_are_paired(run):
    hosts = [efa(f"rdmap{n}s0", f"rdmap{n}s1", first_bus=0x10 * n) for n in range(1, 5)]
    report = run(*hosts, mute="rdmap3s1")
    assert (errors(report), report.fleet.ports) == ({("n2/rdmap3s1", "port-fails-with-all")}, 8)


def test_such_a_host_that_lacks_one_port_is_named_for_one_and_its_others_are_swept(run):
    report = run(*3 * [efa("a", "b", "c")], efa("x", "y", first_bus=0x40))
    assert ([(each.part, each.cause) for each in report.findings], report.fleet.ports) == ([("n3", "nic-missing")], 11)


def test_a_port_that_no_other_host_has_is_paired_on_another_rail(run):
    report = run(EFA, EFA, EFA, efa("efa_0", "efa_1", "efa_2"), mute="efa_2")
    assert errors(report) == {("n3/efa_2", "port-fails-with-all")}


def test_a_host_that_has_lost_all_its_cards_is_named(run):
    tree = cray_ex()
    for name in list(tree.nics):
        unplug(tree, name)
    report = run(*3 * [SLINGSHOT], tree.facts())
    assert (("n3", "nic-missing") in errors(report), report.fleet.exclude) == (True, "n3")


def test_each_fabric_of_a_mixed_fleet_is_swept_by_its_own_check(run):
    report = run(*4 * [WHOLE], *5 * [EFA], mute="n5")
    assert errors(report) == {("n5", "port-fails-with-all")}
    assert statuses(report) == {HOST_MEMORY_CHECK: "pass", OFI: "fail"}
    assert all((check == OFI) == ("efa" in port) for check, ports in run.session.pairs for port in ports)
    assert "the hosts have different fabrics (n[0-3]: verbs; n[4-8]: efa)" in report.fleet.untested


@pytest.mark.parametrize("hosts", [(WHOLE, EFA), (WHOLE, WHOLE, EFA, EFA), (SLINGSHOT, SLINGSHOT, EFA, EFA)])
def test_a_plain_run_on_hosts_that_share_no_fabric_fails(run, hosts):
    report = run(*hosts, plain=True, per_host=1)
    assert (report.verdict, errors(report)) == ("FAIL", {("the fabric", "nothing-paired")})


def test_tcp_does_not_stand_in_for_the_cards_that_half_a_fleet_has_lost(run):
    assert errors(run(WHOLE, WHOLE, TCP, TCP)) == {("the fabric", "nothing-paired")}


def test_all_pairs_and_cross_rail_meet_every_port_that_they_should(run):
    assert run(*4 * [EFA], all_pairs=True).fleet.pairs == 2 * 6
    assert run(*4 * [EFA], cross_rail=True).verdict == "PASS"
    assert any(len({port[3:] for port in ports}) == 2 for _, ports in run.session.pairs)


def test_groups_name_the_switch_whose_uplinks_are_dead(run):
    groups = {f"n{number}": f"leaf{number // 4}" for number in range(12)}

    class CutOff(Recording):
        def run_groups(self, pairs):
            leaves = [[groups[job.slot.host] for job in jobs] for jobs in pairs]
            lost = Result("fail", "nothing came", error="LOST")
            return [2 * [JobResult(0, lost if each.count("leaf1") == 1 else Result("pass"))] for each in leaves]

    assert {part for part, _ in errors(run(*12 * [EFA], groups=groups, session=CutOff))} == {"switch leaf1"}


def test_a_sites_pair_check_runs_within_each_fabric(run):
    site = replace(PAIR, id="site_pair", category="site/x", of_the_site=True)
    report = run(WHOLE, EFA, WHOLE, EFA, specs=(OFI_PAIR, PAIR, site), unmet=lambda spec, slot: None)
    pairs = [ports for check, ports in run.session.pairs if check == site.id]
    assert (statuses(report)[site.id], len(set().union(*pairs))) == ("pass", 8)
    assert all(len({"efa" in port for port in ports}) == 1 for ports in pairs)


def rising(counter, port):
    """Returns a session in which a counter of one port is higher at each reading."""

    readings = Counter()

    class Rising(Recording):
        def run(self, jobs):
            return [
                self._read(job) if isinstance(job.task, ReadCounters) else Recording.run(self, [job])[0] for job in jobs
            ]

        def _read(self, job):
            parts = [Part("nic", job.slot.host, nic) for nic in job.task.ports]
            readings.update(part for part in parts if str(part) == port)
            return JobResult(0, Result("pass"), msgpack.encode({part: {counter: readings[part]} for part in parts}))

    return Rising


def test_no_verbs_experiment_follows_a_rise_in_retransmissions(run):
    report = run(*3 * [EFA], session=rising("packet_seq_err", "n1/efa_0"), diagnose=True)
    assert (report.verdict, run.session.experiments) == ("PASS", set())
    assert report.fleet.untested["slight packet loss, which libfabric hides"] == "n[0-2]/efa_0,efa_1"


def test_a_link_that_goes_down_around_a_round_names_its_port_with_only_two_hosts(run):
    report = run(TCP, TCP, mute="n1", session=rising("link_downed", "n1/eth0"), diagnose=True)
    assert {part for part, _ in errors(report)} == {"n1/eth0"}


def test_a_port_that_is_slower_than_the_fleet_is_named_once(run):
    class Timed(Recording):
        def run_groups(self, groups):
            return [[JobResult(0, self._timed(job.slot)) for job in jobs] for jobs in groups]

        def _timed(self, slot):
            rate = 5.0 if (slot.host, slot.placement.hca) == ("n2", "efa_1") else 12.0
            return Result("pass", metrics=(Metric.of(OFI_BANDWIDTH, "GB/s", 3 * [rate], 1 << 20, Receipt()),))

    report = run(*5 * [EFA], session=Timed, kind="perf", gate_perf=True)
    assert [(each.part, each.cause, each.checks) for each in report.findings] == [
        ("n2/efa_1", "slower-than-siblings", (OFI,))
    ]
    assert report.fleet.bandwidth["n2"] == {"efa_0": 12.0, "efa_1": 5.0}
