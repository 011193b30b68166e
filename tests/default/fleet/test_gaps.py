"""A sweep doesn't pass over what a host lacks, or what it could not get to."""

from io import StringIO

import pytest
from msgspec import msgpack
from msgspec.structs import replace

from hva.fleet.draft import FleetDraft
from hva.fleet.run import Options, _Run
from hva.fleet.seating import place_fleet
from hva.gate.plan import make_plan
from hva.model.errors import LaunchError
from hva.model.fleet import HOST_MEMORY_CHECK, Fleet
from hva.model.messages import JobResult
from hva.model.result import Result
from hva.model.settings import Settings
from hva.model.spec import CheckSpec, Unmet
from hva.runner.policies import platform_keys
from hva.runner.suite import plan_run
from hva.runner.survey import Survey, look_up_symbols
from hva.views.console import Console
from hva.views.terminal import Terminal
from support.sysfs import node

PAIR = CheckSpec(id=HOST_MEMORY_CHECK, category="fleet/pair", parts=("nic",))
WHOLE = node(gpus=2).facts()


def without(*, gpus=0, nics=0):
    topology = replace(WHOLE.topology, gpus=WHOLE.topology.gpus[gpus:], nics=WHOLE.topology.nics[nics:])
    return replace(WHOLE, topology=topology, runtime=replace(WHOLE.runtime, devices=WHOLE.runtime.devices[gpus:]))


class Scripted:
    """A session whose `mute` host sends nothing, and whose time is up after so many rounds."""

    def __init__(self, settings, mute=None, rounds=99):
        self.settings, self.hosts, self.lost = settings, settings.hosts_with_ranks, {}
        self._mute, self._rounds = mute, rounds

    def run(self, jobs):
        self._rounds -= bool(jobs)
        if self._rounds < 0:
            raise LaunchError("time is up")
        lost = Result("fail", "RETRY_EXC_ERR", error="LOST")
        return [
            JobResult(0, lost if job.slot.host == self._mute else Result("pass"), msgpack.encode({})) for job in jobs
        ]

    def brief(self, host, facts):
        pass


def planned(*hosts, per_host=None, **more):
    facts = {f"n{number}": replace(each, name=f"n{number}") for number, each in enumerate(hosts)}
    layout = {"ranks": len(facts) * (per_host or 1), "ranks_per_host": per_host or 1, "rank_per_nic": not per_host}
    settings = Settings(hosts=tuple(facts), **layout | more)
    survey = Survey({host: facts[host] for host in settings.hosts_with_ranks})
    place_fleet(survey, settings)
    unmet = {(PAIR.id, slot): Unmet("hardware", "no NIC") for slot in survey.slots if not slot.placement.hca}
    plan = make_plan([PAIR], None, survey.environments(), unmet, settings)
    fleet = Fleet(hosts=len(settings.hosts_with_ranks))
    ranks = sum(not slot.extra_gpu for slot in survey.slots)
    return FleetDraft(replace(settings, ranks=ranks), survey=survey, plan=plan, fleet=fleet)


def sweep(draft, **script):
    _Run(Scripted(draft.settings, **script), draft, Console(Terminal(StringIO()), quiet=True)).sweep(Options({}))
    return draft.report(None)


def errors(report):
    return {(each.part, each.cause) for each in report.findings if each.severity == "error"}


@pytest.mark.parametrize("per_host", [None, 2])
@pytest.mark.parametrize(("lack", "cause"), [("gpus", "fewer-than-expected"), ("nics", "nic-missing")])
def test_a_device_that_has_left_the_bus_fails_its_host(per_host, lack, cause):
    report = sweep(planned(WHOLE, without(**{lack: 1}), WHOLE, per_host=per_host))
    assert (report.verdict, errors(report), report.fleet.exclude) == ("FAIL", {("n1", cause)}, "n1")


def test_a_device_that_the_ranks_do_not_need_may_be_absent():
    report = sweep(planned(WHOLE, without(gpus=1, nics=1), WHOLE, per_host=1, hcas=("mlx5_1",)))
    assert (report.verdict, errors(report)) == ("PASS", set())


def test_hosts_that_met_nobody_fail_the_sweep_even_if_they_are_not_the_few():
    report = sweep(planned(WHOLE, WHOLE, without(nics=2), without(nics=2)))
    assert (report.verdict, errors(report)) == ("FAIL", {("the fabric", "nothing-paired")})
    assert report.fleet.untested["none of its ports met another"] == "n[2-3]"


def test_withheld_gpus_and_hosts_without_a_rank_are_listed_and_not_blamed():
    masked = node(gpus=2, ROCR_VISIBLE_DEVICES="0").facts()
    report = sweep(planned(WHOLE, masked, WHOLE, WHOLE, per_host=2, ranks=6))
    assert errors(report) == set()
    assert report.fleet.untested["1 GPU(s), withheld by ROCR_VISIBLE_DEVICES"] == "n1"
    assert report.fleet.untested["-n leaves no rank there"] == "n3"


@pytest.mark.parametrize(("rounds", "exclude"), [(1, ""), (2, "n0")])
def test_a_sweep_that_is_cut_short_keeps_the_parts_that_it_has_singled_out(rounds, exclude):
    draft = planned(*8 * [WHOLE])
    with pytest.raises(LaunchError):
        sweep(draft, mute="n0", rounds=rounds)
    report = draft.report("time is up")
    assert (report.fleet.exclude, report.tests[0].status) == (exclude, "fail")


def test_a_policys_symbols_are_not_asked_of_a_host_that_has_left_the_survey():
    draft = planned(WHOLE, without(nics=1), per_host=1, hcas=("mlx5_0",))
    look_up_symbols(Scripted(draft.settings), draft.survey, ["hipSomethingNew"])
    assert list(draft.survey.facts) == ["n0"]


def test_the_policy_is_that_of_most_hosts_even_if_the_first_has_lost_its_nics(tmp_path, monkeypatch):
    draft = planned(without(nics=2), WHOLE, WHOLE)
    usual = platform_keys(draft.survey.environments()[draft.survey.slots[-1]])[0]
    (path := tmp_path / f"{usual}.csv").write_text("test,class,when,expected,ticket,reason\nx,MUST_PASS\n")
    monkeypatch.setenv("HVA_POLICY_DIR", str(tmp_path))
    plan_run(Scripted(draft.settings), draft, [PAIR], lambda *_: {})
    assert draft.report(None).policy.path == str(path)


def test_a_host_is_listed_with_the_checks_that_only_others_could_run():
    draft = planned(WHOLE, WHOLE, WHOLE)
    specs = [CheckSpec(id=name, category="gpu/x", parts=("gpu",)) for name in ("a", "b", "nowhere")]
    unmet = {
        (spec.id, slot): Unmet("software", "no dma-buf")
        for spec in specs
        for slot in draft.survey.slots
        if slot.host == "n1" or spec.id == "nowhere"
    }
    draft.plan = make_plan(specs, None, draft.survey.environments(), unmet, draft.settings)
    assert draft.report(None).fleet.untested == {"2 check(s) that other hosts run: no dma-buf": "n1"}
