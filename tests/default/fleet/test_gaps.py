"""A sweep doesn't pass over what a host lacks, or what it could not get to."""

import dataclasses
from io import StringIO

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from hva.fleet.schedule import SweepFlags, fleet_options
from hva.model.errors import LaunchError
from hva.model.fleet import HOST_MEMORY_CHECK
from hva.model.messages import JobResult, LookUpSymbols
from hva.model.result import Result
from hva.model.settings import Config, Settings
from hva.model.spec import CheckSpec, Unmet
from hva.runner import run as path
from hva.runner.discover import Discovery
from hva.runner.policy import platform_keys
from hva.runner.reserve import Reservation
from hva.runner.state import Remarks
from hva.views.console import Console
from hva.views.terminal import Terminal
from support.sysfs import node

PAIR = CheckSpec(id=HOST_MEMORY_CHECK, category="fleet/pair", parts=("nic",), group="pair")
WHOLE = node(gpus=2).facts()


def without(*, gpus=0, nics=0):
    topology = replace(WHOLE.topology, gpus=WHOLE.topology.gpus[gpus:], nics=WHOLE.topology.nics[nics:])
    return replace(WHOLE, topology=topology, runtime=replace(WHOLE.runtime, devices=WHOLE.runtime.devices[gpus:]))


class Scripted:
    """A session whose `mute` host sends nothing, and whose time is up after so many rounds."""

    def __init__(self, settings, mute, rounds):
        self.settings, self.hosts, self.gpus = settings, settings.hosts_with_ranks, 2
        self.lost, self.lost_during, self.symbols_asked_of = {}, {}, set()
        self._mute, self._rounds = mute, rounds

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def run(self, jobs):
        self.symbols_asked_of |= {job.slot.host for job in jobs if isinstance(job.task, LookUpSymbols)}
        return [JobResult(0, Result("pass"), msgpack.encode({})) for _ in jobs]

    def run_groups(self, groups):
        self._rounds -= bool(groups)
        if self._rounds < 0:
            raise LaunchError("time is up")
        lost = Result("fail", "RETRY_EXC_ERR", error="LOST")
        return [
            [JobResult(0, lost if job.slot.host == self._mute else Result("pass")) for job in jobs] for jobs in groups
        ]

    def brief(self, host, facts):
        pass


def no_nic(spec, slot):
    return None if slot.placement.hca else Unmet("hardware", "no NIC")


@pytest.fixture
def sweep(monkeypatch):
    """Runs a fleet of hosts with these facts. Only discovery, the catalogue and the workers are made up."""

    def sweep(*hosts, per_host=None, mute=None, rounds=99, specs=(PAIR,), unmet=no_nic, **more):
        facts = {f"n{number}": replace(each, name=f"n{number}") for number, each in enumerate(hosts)}
        ranks = {"ranks": len(facts) * (per_host or 1), "ranks_per_host": per_host or 1, "rank_per_nic": not per_host}
        settings = Settings(hosts=tuple(facts), config=Config(diagnose=False), **{"no_policy": True} | ranks | more)
        sweep.session = Scripted(settings, mute, rounds)
        discovery = Discovery({host: facts[host] for host in settings.hosts_with_ranks}, {}, Remarks())
        monkeypatch.setattr(path, "describe_checks", lambda *_: specs)
        monkeypatch.setattr(path, "discover", lambda _: discovery)
        monkeypatch.setattr(path, "Session", lambda *_, **__: sweep.session)

        def reserve(session, layout, specs):
            lacks = {(spec.id, slot): why for spec in specs for slot in layout.slots if (why := unmet(spec, slot))}
            return Reservation(layout, Remarks(), lacks)

        options = dataclasses.replace(fleet_options(settings, SweepFlags({})), reserve=reserve)
        return path.run(settings, options, Console(Terminal(StringIO()), quiet=True), lambda *_: None).report

    return sweep


def errors(report):
    return {(each.part, each.cause) for each in report.findings if each.severity == "error"}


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


@pytest.mark.parametrize(("rounds", "exclude"), [(1, ""), (2, "n0")])
def test_a_sweep_that_is_cut_short_keeps_the_parts_that_it_has_singled_out(sweep, rounds, exclude):
    report = sweep(*8 * [WHOLE], mute="n0", rounds=rounds)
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
