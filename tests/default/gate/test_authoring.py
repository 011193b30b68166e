import pytest

from hva.gate.authoring import draft
from hva.gate.judge import judge
from hva.gate.plan import make_plan
from hva.gate.policy import parse_policy
from hva.model.environment import Environment
from hva.model.facts import RankSlot
from hva.model.result import Result
from hva.model.settings import Settings
from hva.model.spec import CheckSpec, Unmet
from hva.views.policy import policy_text
from support.own_reports import HOSTILE, entry, report


def lacking(check_id, unmet, reason):
    return entry(check_id, "skip" if unmet == "software" else "na", unmet=unmet, not_covered=reason)


def test_a_draft_demands_what_passed_excuses_what_the_platform_lacks_and_waives_no_failure():
    everywhere = [
        entry("passes"),
        lacking("no_feature", "hardware", f"={HOSTILE}"),
        lacking("too_old", "software", "it takes a later release"),
        lacking("masked", "withheld", "a cgroup hides it"),
        entry("busy", "na", not_covered="the GPU is busy"),
    ]
    reports = [
        report(*everywhere, entry("flaky"), entry("mixed")),
        report(*everywhere, entry("flaky", "fail", reason=HOSTILE), lacking("mixed", "hardware", "no")),
    ]
    text = policy_text(list(draft(reports)), reports)
    rows = parse_policy(text.encode(), "draft").rows
    assert [f"{row.pattern} {row.check_class} {row.when}".strip() for row in rows] == [
        "* must_pass applies",
        "passes must_pass",
        "no_feature na !applies",
        "no_feature must_pass applies",
        "too_old skip !applies",
        "too_old must_pass applies",
        "masked must_pass applies",
        "busy must_pass applies",
        "flaky must_pass",
        "mixed must_pass applies",
    ]
    assert "\n# DECIDE: it failed in 1 of 2 run(s): " in text
    assert not rows[2].reason.startswith("=")


def test_a_machine_passes_under_the_policy_drafted_from_its_own_run(hva):
    flags = ("--allow-cpu", "--filter", "Me*", "--max-bytes", "4KiB")
    discovery = hva(*flags).report
    assert hva("policy", "draft", "report.json", "--output", "site.csv").code == 0
    run = hva(*flags, "--policy", "site.csv")
    assert (run.code, run.report["mode"], run.report["summary"]) == (0, "gate", discovery["summary"])
    assert "needs discovery runs" in hva("policy", "draft", "report.json").stderr
    assert "already there" in hva("policy", "draft", "report.json", "--output", "site.csv").stderr


def test_what_passed_on_one_host_of_a_run_is_not_excused_because_another_lacks_it():
    mixed = entry("mixed", "na", unmet="hardware", not_covered="no RDMA device", results=(Result("pass"),))
    [drafted] = draft([report(mixed, hosts=("with", "without"))])
    assert [(row.check_class, row.when) for row in drafted.rows] == [("must_pass", "applies")]


@pytest.mark.parametrize(
    ("kind", "strict", "status"),
    [("hardware", False, "na"), ("hardware", True, "fail"), ("broken", False, "fail"), (None, False, "pass")],
)
def test_a_drafted_row_excuses_a_check_only_while_its_need_is_unmet(kind, strict, status):
    reports = [report(lacking("loops", "hardware", "no RDMA device"))]
    policy = parse_policy(policy_text(list(draft(reports)), reports).encode(), "draft")
    slot, settings = RankSlot(rank=0, host="node1", worker_index=0), Settings(strict=strict)
    unmet = {("loops", slot): Unmet(kind, "as it is now")} if kind else {}
    [step] = make_plan([CheckSpec(id="loops", category="x/y")], policy, {slot: Environment()}, unmet, settings).steps
    judged = judge(step, dict.fromkeys(step.slots, Result("pass")), settings, "hip")
    assert (judged.status, judged.not_covered) == (status, "as it is now" if status == "na" else None)
