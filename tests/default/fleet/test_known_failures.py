"""A known failure fails a fleet's gate unless it is allowed, and takes no host out either way."""

import pytest

from hva.diagnose.table import finding
from hva.fleet.report import with_fleet, with_parts
from hva.gate.policy import parse_policy
from hva.model.facts import GpuRuntime, HostFacts, RankSlot
from hva.model.parts import Part
from hva.model.result import Result
from hva.model.settings import Settings
from hva.model.spec import CheckSpec, KnownBug
from hva.runner.jobs import Runs
from hva.runner.report import make_report
from hva.runner.state import Layout
from support.states import planned, with_runs


def judged(spec, row, reason, allowed=True):
    slot, settings = RankSlot(rank=0, host="n1", worker_index=0), Settings(hosts=("n1",), allow_known_failures=allowed)
    layout = Layout(settings, {"n1": HostFacts(name="n1", runtime=GpuRuntime(backend="hip"))}, [slot])
    state = planned(layout, [spec], parse_policy(f"c,{row}".encode(), "p"))
    result = Result(
        "fail",
        reason,
        error=reason.partition(" with ")[2],
        findings=(finding("hip-vmm-bug", Part("component", "n1", "runtime"), "no"),),
    )
    state = with_runs(state, with_parts(layout, state.plan.steps[0], Runs({slot: result}, 1, 1)))
    report = with_fleet(1, make_report(state, None), state)
    return report.verdict, report.fleet.exclude


@pytest.mark.parametrize(
    ("row", "allowed", "verdict", "exclude"),
    [("KNOWN_FAILURE", False, "FAIL", ""), ("KNOWN_FAILURE", True, "PASS", ""), ("MUST_PASS", True, "FAIL", "n1")],
)
def test_only_a_new_failure_excludes_its_host(row, allowed, verdict, exclude):
    assert judged(CheckSpec(id="c", category="gpu/x"), row, "no", allowed) == (verdict, exclude)


@pytest.mark.parametrize(
    ("ticket", "reason", "verdict", "exclude"),
    [
        ("ROCM-1", "hipMemSetAccess failed with hipErrorInvalidValue", "PASS", ""),
        ("ROCM-1", "17 bytes differ", "FAIL", "n1"),
        ("ROCM-1", "hipMemSetAccess failed with hipErrorECCNotCorrectable", "FAIL", "n1"),
        ("SITE-7", "17 bytes differ", "PASS", ""),
    ],
)
def test_a_row_for_a_bug_that_the_check_knows_excuses_only_its_symptoms(ticket, reason, verdict, exclude):
    spec = CheckSpec(id="c", category="gpu/x", known_bugs=(KnownBug("ROCM-1", "hipMemSetAccess"),))
    assert judged(spec, f"KNOWN_FAILURE,,any,{ticket}", reason) == (verdict, exclude)
