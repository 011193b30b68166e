"""A sweep doesn't pass over what a host lacks, or what it could not get to."""

import pytest
from msgspec.structs import replace

from hva.model.spec import CheckSpec, Unmet
from hva.runner.policy import platform_keys
from support.scripted_fleet import PAIR, WHOLE, errors
from support.sysfs import node


def without(*, gpus=0, nics=0):
    topology = replace(WHOLE.topology, gpus=WHOLE.topology.gpus[gpus:], nics=WHOLE.topology.nics[nics:])
    return replace(WHOLE, topology=topology, runtime=replace(WHOLE.runtime, devices=WHOLE.runtime.devices[gpus:]))


@pytest.mark.parametrize("per_host", [None, 2])
@pytest.mark.parametrize(("lack", "cause"), [("gpus", "fewer-than-expected"), ("nics", "nic-missing")])
def test_a_device_that_has_left_the_bus_fails_its_host(sweep, per_host, lack, cause):
    report = sweep(WHOLE, without(**{lack: 1}), WHOLE, per_host=per_host)
    assert (report.verdict, errors(report), report.fleet.exclude) == ("FAIL", {("n1", cause)}, "n1")


def test_a_device_that_the_ranks_do_not_need_may_be_absent(sweep):
    report = sweep(WHOLE, without(gpus=1, nics=1), WHOLE, per_host=1, hcas=("mlx5_1",))
    assert (report.verdict, errors(report)) == ("PASS", set())


def test_hosts_that_met_nobody_fail_the_sweep_even_if_they_are_not_the_few(sweep):
    report = sweep(WHOLE, WHOLE, without(nics=2), without(nics=2))
    assert (report.verdict, errors(report)) == ("FAIL", {("the fabric", "nothing-paired")})
    assert report.fleet.untested["none of its ports met another"] == "n[2-3]"


def test_withheld_gpus_and_hosts_without_a_rank_are_listed_and_not_blamed(sweep):
    masked = node(gpus=2, ROCR_VISIBLE_DEVICES="0").facts()
    report = sweep(WHOLE, masked, WHOLE, WHOLE, per_host=2, ranks=6)
    assert errors(report) == set()
    assert report.fleet.untested["1 GPU(s), withheld by ROCR_VISIBLE_DEVICES"] == "n1"
    assert report.fleet.untested["-n leaves no rank there"] == "n3"


@pytest.mark.parametrize(("rounds", "exclude"), [(3, ""), (4, "n0")])
def test_a_sweep_that_is_cut_short_keeps_the_parts_that_it_has_singled_out(sweep, rounds, exclude):
    report = sweep(*8 * [WHOLE], mute="n0", rounds=rounds, all_pairs=True)
    assert (report.stopped, report.fleet.exclude, report.tests[0].status) == ("time is up", exclude, "fail")


def test_a_policys_symbols_are_not_asked_of_a_host_that_got_no_rank(sweep, tmp_path):
    (policy := tmp_path / "site.csv").write_text(f"{PAIR.id},MUST_PASS,sym:hipSomethingNew\n")
    sweep(WHOLE, without(nics=1), per_host=1, hcas=("mlx5_0",), policy=str(policy))
    assert sweep.session.symbols_asked_of == {"n0"}


def test_the_policy_is_that_of_most_hosts_even_if_the_first_has_lost_its_nics(sweep, tmp_path, monkeypatch):
    usual = platform_keys(sweep(WHOLE, WHOLE).nodes[0].environment)[0]
    (policy := tmp_path / f"{usual}.csv").write_text("test,class,when,expected,ticket,reason\nx,MUST_PASS\n")
    monkeypatch.setenv("HVA_POLICY_DIR", str(tmp_path))
    assert sweep(without(nics=2), WHOLE, WHOLE, no_policy=False).policy.path == str(policy)


def test_a_host_is_listed_with_the_checks_that_only_others_could_run(sweep):
    specs = [CheckSpec(id=name, category="gpu/x", parts=("gpu",)) for name in ("a", "b", "nowhere")]

    def unmet(spec, slot):
        return Unmet("software", "no dma-buf") if slot.host == "n1" or spec.id == "nowhere" else None

    assert sweep(WHOLE, WHOLE, WHOLE, specs=specs, unmet=unmet).fleet.untested == {
        f"the filters leave {PAIR.id} out": "the fabric",
        "2 check(s) that other hosts run: no dma-buf": "n1",
    }


@pytest.mark.parametrize("per_host", [None, 1])
@pytest.mark.parametrize("hosts", [1, 2, 3])
def test_a_rail_that_is_down_on_every_host_fails(sweep, hosts, per_host):
    tree = node(gpus=4)
    tree.port("mlx5_1", state="1: DOWN")
    report = sweep(*hosts * [tree.facts()], per_host=per_host)
    assert report.verdict == "FAIL"
    assert {each for each in errors(report) if each[1] == "port-down"} == {
        (f"n{n}/mlx5_1", "port-down") for n in range(hosts)
    }


def test_a_port_that_no_host_has_cabled_fails_nothing(sweep):
    tree = node(gpus=2)
    tree.port("mlx5_0", 2, state="1: DOWN")
    tree.port("mlx5_1", 2, state="1: DOWN")
    report = sweep(*3 * [tree.facts()])
    assert (report.verdict, report.fleet.untested["the port is not ACTIVE"]) == ("PASS", "n[0-2]/mlx5_0:2,mlx5_1:2")


def test_a_rail_that_is_up_on_every_host_and_carries_nothing_fails(sweep):
    report = sweep(*3 * [WHOLE], mute="mlx5_1")
    assert errors(report) == {("n0/mlx5_1 and n1/mlx5_1 and n2/mlx5_1", "ports-inseparable")}
