"""From a policy, needs and results to an entry and a verdict."""

from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from hva.gate.judge import judge
from hva.gate.plan import make_plan
from hva.gate.policy import parse_policy
from hva.gate.verdict import are_homogeneous, merge_findings, routes_by_memory, why_gate_fails
from hva.model.environment import Environment
from hva.model.facts import RankSlot
from hva.model.report import Entry
from hva.model.result import Finding, Result
from hva.model.settings import Settings
from hva.model.spec import CheckSpec, KnownBug, Unmet
from hva.views.console import routes_line

SPEC = CheckSpec(id="c", category="gpu/x", known_bugs=(KnownBug("ROCM-1", "SIGSEGV"),))


def entry_for(rows, *results, unmet=None, environments=None, **flags):
    """`rows` is a policy, or None for discovery. Each result is an outcome, a Result, or None for no result."""
    slots = [RankSlot(rank=rank, host="h", worker_index=rank) for rank in range(len(results))]
    settings = Settings(ranks=len(slots), **flags)
    lacks = {("c", slot): Unmet(unmet, "it is not there") for slot in slots if unmet}
    policy = parse_policy(rows.encode(), "p") if rows else None
    environments = dict(zip(slots, environments or [Environment()] * len(slots), strict=True))
    (step,) = make_plan([SPEC], policy, environments, lacks, settings).steps
    given = {
        slot: Result(each, rank=slot.rank) if isinstance(each, str) else each
        for slot, each in zip(slots, results, strict=True)
    }
    return judge(step, {slot: given[slot] for slot in step.slots if given[slot]}, settings, "hip")


@pytest.mark.parametrize(
    ("row", "outcome", "status", "gate_fail", "note"),
    [
        ("c,MUST_PASS", "pass", "pass", False, None),
        ("c,MUST_PASS", "fail", "fail", True, None),
        ("c,MUST_PASS", "skip", "fail", True, "unexpected skip of a MUST_PASS test"),
        ("c,MUST_PASS", "none", "na", False, None),
        ("c,MUST_PASS", "na", "na", False, None),
        ("c,MUST_PASS", None, "fail", True, "no result from rank 0"),
        ("c,KNOWN_FAILURE", "fail", "fail", True, "known failure"),
        ("c,KNOWN_FAILURE,,skip", "skip", "fail", True, "known failure"),
        ("c,KNOWN_FAILURE", "pass", "fail", True, "known failure possibly fixed"),
        ("c,KNOWN_FAILURE", "none", "na", False, None),
        ("c,KNOWN_FAILURE,,any", "fail", "fail", True, "known failure"),
        ("c,KNOWN_FAILURE,,Any", "pass", "pass", False, None),
        ("c,KNOWN_FAILURE,,any", "skip", "fail", True, "unexpected skip of a MUST_PASS test"),
        ("c,KNOWN_FAILURE,,any", None, "fail", True, "no result from rank 0"),
        ("c,SKIP", "fail", "skip", False, None),
        ("c,NA", "fail", "na", False, None),
        ("c,MUST_PASS,rocm>=7\nc,MUST_PASS,gpu>1", "fail", "skip", False, None),
        ("c,MUST_PASS,gpu>1;rocm>=7", "fail", "na", False, None),
        ("c,SKIP,gpu>1\nc,MUST_PASS", "fail", "fail", True, None),
    ],
)
def test_the_verdict_table(row, outcome, status, gate_fail, note):
    entry = entry_for(row, outcome)
    assert (entry.status, entry.gate_fail, entry.note) == (status, gate_fail, note)
    assert (entry.flagged, entry.synth) == ((True, "missing") if outcome is None else (False, ""))


@pytest.mark.parametrize(
    ("rows", "strict", "statuses"),
    [
        (None, False, "na skip na fail"),
        (None, True, "fail fail na fail"),
        ("c,MUST_PASS", False, "fail fail na fail"),
        ("*,MUST_PASS,applies", False, "na skip na fail"),
        ("*,MUST_PASS,applies", True, "fail fail na fail"),
        ("c,SKIP", True, "skip skip skip skip"),
    ],
)
def test_an_unmet_need_by_its_kind(rows, strict, statuses):
    kinds = ("hardware", "software", "withheld", "broken")
    entries = [entry_for(rows, "pass", unmet=kind, strict=strict) for kind in kinds]
    assert [entry.status for entry in entries] == statuses.split()
    assert all(entry.gate_fail == (entry.status == "fail") for entry in entries)
    assert all(entry.not_covered == "it is not there" for entry in entries if entry.status == "na")


def test_allowing_known_failures_allows_only_one_that_really_reproduces():
    def gate_fails(result, **more):
        return entry_for("c,KNOWN_FAILURE", result, allow_known_failures=True, **more).gate_fail

    assert not gate_fails("fail")
    assert gate_fails("pass")
    assert gate_fails(None)
    assert gate_fails("fail", unmet="broken")


def test_strict_fails_a_check_that_could_not_observe():
    assert entry_for(None, "na", strict=True).gate_fail


@given(st.lists(st.sampled_from(["pass", "fail", "skip", "none", "na", None]), min_size=1, max_size=6))
def test_a_check_passes_only_if_a_rank_passed_and_all_others_took_no_part(outcomes):
    entry = entry_for("c,MUST_PASS", *outcomes)
    assert (entry.status == "pass") == (set(outcomes) - {"none"} == {"pass"})
    assert entry.gate_fail == bool({"fail", "skip", None} & set(outcomes))
    assert entry.status == entry_for("c,MUST_PASS", *reversed(outcomes)).status
    assert (why_gate_fails([entry], [], "idle") is None) == ("pass" in outcomes and not entry.gate_fail)


def test_the_reason_is_the_lowest_failing_ranks_and_the_duration_the_longest():
    results = [
        Result("pass", "fine", 0, duration_ms=9),
        Result("fail", "", 1),
        Result("fail", "two", 2),
        Result("fail", "three", 3),
    ]
    entry = entry_for(None, *results)
    assert (entry.reason, entry.duration_ms, entry.category) == ("two", 9, "hip/x")


def test_each_rank_is_judged_in_its_own_environment_and_the_worst_wins():
    old, new = Environment(rocm_version="6.4"), Environment(rocm_version="7.2")
    rows = "c,KNOWN_FAILURE,rocm<7\nc,MUST_PASS"
    mixed = {"environments": [old, new], "allow_known_failures": True}
    assert not entry_for(rows, "fail", "pass", **mixed).gate_fail
    assert entry_for(rows, "fail", "fail", **mixed).gate_fail
    assert (are_homogeneous([old, old]), are_homogeneous([old, new])) == (True, False)


def test_only_a_failure_that_matches_a_known_bug_cites_its_ticket():
    assert entry_for(None, Result("fail", "the worker died of SIGSEGV")).ticket == "ROCM-1"
    assert entry_for(None, Result("fail", "wrong data")).ticket is None


@pytest.mark.parametrize(("severity", "failure"), [("warning", None), ("error", "GPU 0: too hot")])
def test_only_a_finding_that_is_an_error_fails_the_gate(severity, failure):
    finding = Finding(part="GPU 0", cause="heat", severity=severity, evidence="observed", summary="too hot", remedy="")
    entry = entry_for(None, Result("pass", findings=(finding, finding)))
    findings = merge_findings([], [entry])
    assert [each.checks for each in findings] == [("c",)]
    assert why_gate_fails([entry], findings, "idle") == failure


def test_the_verdict_says_so_only_if_nothing_but_known_bugs_failed():
    known, new = entry_for("c,KNOWN_FAILURE,,any,T-1", "fail"), entry_for("c,MUST_PASS", "fail")
    error = Finding(part="h/mlx5_0", cause="port-down", severity="error", evidence="static", summary="s", remedy="r")
    only = "1 test(s) failed the gate; only known bugs failed (T-1), which --allow-known-failures accepts"
    assert why_gate_fails([known], [], "") == only
    assert why_gate_fails([known, new], [], "") == "2 test(s) failed the gate"
    assert why_gate_fails([known], [error], "") == "1 test(s) failed the gate; bad part: h/mlx5_0"


@pytest.mark.parametrize("releases", [("7.2", "7.14"), ("7.14", "7.2")])
def test_a_known_failure_on_one_host_hides_no_new_failure_on_another(releases):
    environments = [Environment(rocm_version=each) for each in releases]
    entry = entry_for("c,KNOWN_FAILURE,rocm<7.13\nc,MUST_PASS", "fail", "fail", environments=environments)
    assert (entry.check_class, why_gate_fails([entry], [], "")) == ("must_pass", "1 test(s) failed the gate")


PASSED, REFUSED = Result("pass"), Result("fail", failed_by="call")


def route_entry(name, *results, category="verbs/hip_mixed"):
    return Entry(id=name, category=category, check_class="must_pass", topology="single", status="na", results=results)


def test_a_route_works_only_if_no_check_of_it_failed_anywhere():
    table = routes_by_memory(
        [
            route_entry("loopback__device__regmr", PASSED, REFUSED),
            route_entry("pair__device__regmr", PASSED),
            route_entry("pair__device__dmabuf_v1"),
            route_entry("loopback__device__dmabuf_v1", PASSED),
            route_entry("pair__managed__regmr", Result("fail", synth="timeout")),
            route_entry("pair__managed__dmabuf_v1"),
            route_entry("vat_vmm_dmabuf_reg_not_regmr", PASSED),
            route_entry("vat_gpu_mr_dereg_inflight", REFUSED),
            route_entry("a__b__c", PASSED, category="site/own"),
        ]
    )
    assert table == {
        "device": {"regmr": "fails", "dmabuf_v1": "works"},
        "managed": {"regmr": "fails", "dmabuf_v1": "untried"},
        "virtual": {"dmabuf_v1": "works"},
    }
    line = routes_line(SimpleNamespace(gpudirect=table))
    assert line == "regmr fails for device, managed memory; dmabuf_v1 works for device, virtual memory"


def test_a_check_that_never_started_says_nothing_of_its_route():
    never = [Result("fail", "no ACTIVE port"), Result("fail", synth="missing"), Result("skip")]
    assert routes_by_memory([route_entry("pair__device__regmr", result) for result in never]) == {}
