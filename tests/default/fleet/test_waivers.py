"""A waived port costs a fleet neither its verdict nor a host."""

from datetime import date

import pytest
from msgspec.structs import replace

from hva.model.messages import JobResult, RunCheck
from hva.model.settings import Waiver
from hva.model.spec import CheckSpec
from support.scripted_fleet import LOST, PAIR, WHOLE, errors, fabric
from support.sysfs import node

BROKEN = {"loopback": "fails"}


def waiving(cause, *parts):
    return tuple(Waiver(cause=cause, part=part, reason="RMA 4711", until=date.max) for part in parts)


@pytest.mark.parametrize("plain", [False, True])
def test_a_sweep_passes_with_its_bad_port_waived(sweep, plain):
    waivers = waiving("nic-broken", "n1/mlx5_1")
    report = sweep(*4 * [WHOLE], session=fabric(seen=BROKEN), waivers=waivers, plain=plain, per_host=2)
    assert (report.verdict, [entry.waived for entry in report.tests]) == ("PASS", [True])
    assert [each.part for each in report.findings if each.waived] == ["n1/mlx5_1"]
    assert plain or (report.fleet.bad_parts, report.fleet.exclude) == ((), "")


@pytest.mark.parametrize(
    ("bad", "seen", "found", "exclude"),
    [
        (("n1/mlx5_1", "n2/mlx5_0"), BROKEN, ("n2/mlx5_0", "nic-broken"), "n2"),
        (("n1/mlx5_1",), {"transfer": "corrupts"}, ("n1/mlx5_1", "path-corrupts-data"), "n1"),
        (("n1/mlx5_1", "n1/mlx5_0"), BROKEN, ("n1", "nic-broken"), "n1"),
    ],
)
def test_another_port_or_cause_still_fails_the_sweep(sweep, bad, seen, found, exclude):
    report = sweep(*5 * [WHOLE], session=fabric(bad, seen=seen), waivers=waiving("nic-broken", "n1/mlx5_1"))
    assert (errors(report), report.fleet.exclude, report.tests[0].gate_fail) == ({found}, exclude, True)


def test_hosts_between_which_no_data_crossed_do_not_pass(sweep):
    waivers = waiving("nic-broken", "n1/mlx5_0")
    report = sweep(*2 * [node(gpus=1).facts()], session=fabric(["n1/mlx5_0"], seen=BROKEN), waivers=waivers)
    assert (report.verdict, errors(report)) == ("FAIL", set())
    assert report.tests[0].note.startswith("not waived, because no data crossed")


def test_a_rail_that_is_down_is_waived(sweep):
    tree = node(gpus=2)
    tree.port("mlx5_1", state="1: DOWN")
    hosts = WHOLE, tree.facts(), WHOLE, WHOLE
    report = sweep(*hosts)
    assert (report.fleet.exclude, [each.id for each in report.tests if each.gate_fail]) == ("n1", ["hva_verdict"])
    report = sweep(*hosts, waivers=waiving("port-down", "n1/mlx5_1"))
    assert (report.verdict, report.fleet.exclude, report.tests) == ("PASS", "", report.checks)


@pytest.mark.parametrize(("absent", "verdict"), [(["mlx5_1"], "PASS"), (["mlx5_1", "mlx5_2"], "FAIL")])
def test_the_waiver_of_a_missing_nic_is_for_one(sweep, absent, verdict):
    tree = node(gpus=4)
    for name in absent:
        tree.remove(f"/sys/class/infiniband/{name}")
    report = sweep(*3 * [node(gpus=4).facts()], tree.facts(), waivers=waiving("nic-missing", "n3"))
    assert report.verdict == verdict


@pytest.mark.parametrize(("waived", "found"), [((0, 2), set()), ((0,), {2}), ((2,), {0})])
def test_each_port_that_fails_a_check_of_all_ports_needs_its_own_waiver(sweep, waived, found):
    class Loopbacks(fabric(["n1/mlx5_0", "n1/mlx5_2"], fails=False, seen=BROKEN)):
        def _answer(self, jobs):
            if (jobs[0].task, jobs[0].slot.host) == (RunCheck("loops"), "n1"):
                return JobResult(0, replace(LOST, failed_ports=("mlx5_0", "mlx5_2")))
            return super()._answer(jobs)

    loops = CheckSpec(id="loops", category="verbs/x", scope="host", parts=("nic",), uses=("nic",))
    waivers = waiving("nic-broken", *(f"n1/mlx5_{number}" for number in waived))
    report = sweep(*2 * [node(gpus=4).facts()], session=Loopbacks, specs=(loops, PAIR), waivers=waivers)
    assert errors(report) == {(f"n1/mlx5_{number}", "nic-broken") for number in found}
    assert (report.verdict, report.fleet.exclude) == (("FAIL", "n1") if found else ("PASS", ""))


def test_a_waived_nic_may_fail_more_checks_than_a_fleet_diagnoses(sweep):
    specs = [CheckSpec(id=f"c{number}", category="verbs/x", parts=("nic",), uses=("nic",)) for number in range(70)]
    waivers = waiving("nic-broken", "n1/mlx5_1")
    report = sweep(*3 * [WHOLE], session=fabric(seen=BROKEN), specs=(*specs, PAIR), waivers=waivers)
    assert (report.verdict, {entry.waived for entry in report.tests}) == ("PASS", {True})
