"""A known failure fails a fleet's gate unless it is allowed, and takes no host out either way."""

import pytest

from hva.diagnose.table import finding
from hva.fleet.draft import FleetDraft
from hva.gate.plan import make_plan
from hva.gate.policy_csv import parse_policy
from hva.model.facts import GpuRuntime, HostFacts, RankSlot
from hva.model.result import Result
from hva.model.settings import Settings
from hva.model.spec import CheckSpec, KnownBug
from hva.runner.steps import Runs
from hva.runner.survey import Survey


def judged(spec, row, reason, allowed=True):
    slot, settings = RankSlot(rank=0, host="n1", worker_index=0), Settings(hosts=("n1",), allow_known_failures=allowed)
    survey, policy = (
        Survey({"n1": HostFacts(name="n1", runtime=GpuRuntime(backend="hip"))}, slots=[slot]),
        parse_policy(f"c,{row}".encode(), "p"),
    )
    plan = make_plan([spec], policy, survey.environments(), {}, settings)
    draft, [step] = FleetDraft(settings, survey=survey, plan=plan), plan.steps
    result = Result(
        "fail", reason, error=reason.partition(" with ")[2], findings=(finding("hip-vmm-bug", "n1/runtime", "no"),)
    )
    draft.record(step, draft.with_parts(step, Runs({slot: result}, 1, 1)))
    report = draft.report(None)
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
