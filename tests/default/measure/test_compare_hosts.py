"""A comparison of several hosts and parts, as `hva compare` shows it."""

from datetime import date

import pytest

from hva.measure.compare import compare
from hva.model.fleet import Fleet
from hva.model.parts import Part
from hva.model.report import VERDICT_CATEGORY, VERDICT_ID
from hva.model.result import WaiverMark
from hva.views.blocks import render
from hva.views.comparison import against_baseline
from support import own_reports
from support.hosts_and_parts import check, found, gpu, host_of, nic_card, report, result
from support.reports import perf

PASS_FAIL = check(result("pass", 0), result("fail", 1))
FAIL_PASS = check(result("fail", 0), result("pass", 1))
BOTH_PASS = check(result("pass", 0), result("pass", 1))
WAIVER = WaiverMark(reason="on order", until=date(2030, 1, 1))


def compared(before, after):
    return compare(*(side if isinstance(side, list) else [side] for side in (before, after)), 0.1)


def regressed(before, after):
    comparison = compared(before, after)
    changes = [each for each in (*comparison.statuses, *comparison.parts, *comparison.findings) if each.regression]
    rows = [row for row in comparison.rows if row.verdict in ("worse", "gone")]
    assert bool(comparison.regressions) == bool(changes or rows)
    return [*(str(each.part) for each in changes), *(f"{row.key.part} {row.verdict}" for row in rows)]


def lines(before, after, form="text"):
    text = render(against_baseline(compared(before, after), 0.1, False), form)
    return [" ".join(line.split()) for line in text.splitlines()]


def alone(host, *results):
    return report(check(*results), hosts=(host,))


def rates(*each, hosts=("a", "b"), **more):
    return report(check(*(result("pass", rank, "GPU 0", rate) for rank, rate in enumerate(each)), **more), hosts=hosts)


def test_one_hosts_recovery_does_not_hide_anothers_failure():
    assert regressed(report(FAIL_PASS), report(PASS_FAIL)) == ["b"]
    assert lines(report(FAIL_PASS), report(PASS_FAIL))[2:4] == ["c pass fail regression b broken", "c fail pass a"]
    assert regressed(report(FAIL_PASS), report(PASS_FAIL, hosts=("b", "a"))) == []


def test_nor_does_one_gpus_or_ports_on_the_same_host():
    def gpus(*outcomes):
        return alone("a", *(result(each, 0, f"GPU {n}") for n, each in enumerate(outcomes)))

    assert regressed(gpus("fail", "pass"), gpus("pass", "fail")) == [str(gpu("a", 1))]
    assert regressed(gpus("pass", "pass"), gpus("pass")) == [str(gpu("a", 1))]
    ports = (alone("a", result("fail", failed_ports=(name,))) for name in ("mlx5_0", "mlx5_1"))
    assert regressed(*ports) == ["a/mlx5_1"]


def test_only_the_rank_at_fault_has_regressed_if_one_is():
    def pair(*failed_by):
        return report(check(*(result("fail", rank, failed_by=each) for rank, each in enumerate(failed_by))))

    assert regressed(pair("call", "partner"), pair("partner", "call")) == ["b"]
    assert regressed(report(BOTH_PASS), pair("partner", "call")) == ["b"]
    assert regressed(report(BOTH_PASS), pair("partner", "partner")) == ["a", "b"]


def test_a_pass_that_a_fleet_omits_is_still_a_pass():
    def fleet(*results):
        return report(check(*results, omitted_results=3))

    assert compared(fleet(result("pass", 0, "GPU 0")), fleet(result("pass", 1, "GPU 1"))).statuses == []
    assert regressed(fleet(result("fail", 0, "GPU 0")), fleet(result("fail", 1, "GPU 1"))) == [str(gpu("b", 1))]


def test_one_file_for_each_node_is_not_folded_into_one():
    mixed = [alone("a", result("pass", rate=100)), alone("b", result("pass", rate=50)), alone("c", result("fail"))]
    assert regressed(mixed, mixed[::-1]) == []
    assert regressed(mixed, [alone("a", result("pass", rate=50)), *mixed[1:]]) == ["a worse"]


def test_an_absent_host_is_one_regression_unless_it_had_failed():
    assert regressed(rates(100, 50), rates(50, hosts=("b",))) == ["a"]
    assert regressed(report(FAIL_PASS), alone("b", result("pass"))) == []


def test_figures_join_by_host_whatever_the_ranks():
    assert regressed(rates(100, 50), rates(50, 100, hosts=("b", "a"))) == []
    assert regressed(rates(100, 50), rates(100, 50, hosts=("b", "a"))) == [f"{gpu('a', 0)} worse"]


def test_a_figure_that_another_part_now_measures_is_compared_and_says_so():
    [row] = compared(rates(100, None), rates(50, None, hosts=("b", "a"), topology="two_node")).rows
    assert (row.verdict, row.note) == ("worse", f"the baseline is of {gpu('a', 0)}")
    assert regressed(*(alone("a", result("pass", 0, f"GPU {n}", 100)) for n in (0, 1))) == []


def test_a_figure_that_one_part_gains_does_not_make_up_for_one_that_another_lost():
    def busy(number):
        return alone(
            "a", result("pass", 0, f"GPU {number}", withheld=("busy",)), result("pass", 0, f"GPU {1 - number}", 9)
        )

    assert regressed(rates(9, None), rates(None, 9)) == [f"{gpu('a', 0)} gone"]
    assert regressed(busy(1), busy(0)) == [f"{gpu('a', 0)} gone"]


@pytest.mark.parametrize("host", ["golden", "a"])
@pytest.mark.parametrize("of_rocm", [False, True])
def test_one_node_is_the_baseline_of_all_that_have_none(host, of_rocm):
    flat = own_reports.entry("c", reduced_from={"0": "pass"}, perf=perf("copy", [99, 100, 101]))
    golden = report(flat, hosts=(host,)) if of_rocm else rates(100, hosts=(host,))
    assert regressed(golden, rates(100, 100)) == []
    assert regressed(golden, rates(100, 50)) == [f"{gpu('b', 0)} worse"]
    assert regressed(golden, [rates(100, hosts=("a",)), alone("b", result("fail"))]) == ["b", "b gone"]
    assert regressed(golden, [rates(100, hosts=("a",)), report(hosts=("b",))]) == ["b", "b gone"]


def test_a_failure_that_the_golden_node_has_too_is_no_regression():
    golden, other = (report(check(result("fail", 0, "GPU 0")), hosts=(h,), findings=(found(gpu(h, 0)),)) for h in "ab")
    assert regressed(golden, other) == []


def test_a_known_failure_may_come_and_go():
    def known(*outcomes):
        results = (result(each, rank) for rank, each in enumerate(outcomes))
        return report(check(*results, check_class="known_failure", gate_fail=False))

    assert regressed(known("fail", "pass"), known("pass", "fail")) == []


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (None, {}, True),
        ({"severity": "warning"}, {}, True),
        ({"severity": "warning", "waiver": WAIVER}, {}, True),
        ({}, {}, False),
        (None, {"severity": "warning"}, False),
        (None, {"severity": "warning", "waiver": WAIVER}, False),
        ({}, None, False),
    ],
)
def test_a_new_error_is_a_regression_and_every_other_change_is_listed(before, after, expected):
    def run(fields):
        return report(BOTH_PASS, verdict="PASS", findings=() if fields is None else (found(gpu("a", 0), **fields),))

    assert [each.regression for each in compared(run(before), run(after)).findings] == [expected] * (before != after)


def test_a_finding_is_new_on_a_part_that_did_not_have_it():
    def run(*hosts):
        return report(verdict="FAIL", findings=(found(*(Part("host", each) for each in hosts)),))

    assert (regressed(run("a"), run("a", "b")), regressed(run("a", "b"), run("b"))) == (["b"], [])


def test_a_finding_that_explains_an_old_failure_of_rocms_suite_is_no_regression():
    explained = report(FAIL_PASS, verdict="FAIL", findings=(found(gpu("a", 0), checks=("c",)),))
    assert regressed(report(FAIL_PASS), explained) == []


def test_a_waived_failure_and_the_verdicts_row_are_no_regression():
    waived = check(result("pass", 0, "GPU 0"), result("fail", 1, "GPU 0"), gate_fail=False, waived=True)
    comparison = compared(rates(1, 1), report(waived, own_reports.entry(VERDICT_ID, "fail", category=VERDICT_CATEGORY)))
    assert ([each.reason for each in comparison.statuses], comparison.regressions) == (["waived: broken"], 0)
    assert "warning: a waived failure leaves figures that can't be compared in c" in lines(rates(1, 1), report(waived))


def test_a_waiver_covers_only_its_own_part():
    assert regressed(report(BOTH_PASS), report(check(result("fail", 0, waived=True), result("fail", 1)))) == ["b"]


@pytest.mark.parametrize(("rate", "verdict"), [(47, "~"), (40, "noisy"), (24, "worse")])
def test_a_sweeps_single_figure_must_fall_far(rate, verdict):
    before, after = (report(fleet=Fleet(bandwidth={"a": {"mlx5_0": each}})) for each in (48, rate))
    assert [row.verdict for row in compared(before, after).rows] == [verdict]


def test_what_a_whole_fleet_shares_takes_one_line():
    hosts = tuple(f"n{number:02}" for number in range(20))

    def fleet(driver, firmware, errors, last):
        cards = [nic_card(n, firmware=firmware, counters={"symbol_error": errors} if n else None) for n in range(4)]
        inventory = {host: host_of(*cards, versions={"driver": driver}) for host in hosts}
        results = (result(last if rank == 19 else "pass", rank, "GPU 0", 9) for rank in range(20))
        return report(check(*results), hosts=hosts, inventory=inventory)

    shown = lines(fleet("570", "28.40", 1, "pass"), fleet("580", "28.41", 8, "fail"))
    assert {
        "GPU driver 570 580 n[00-19]",
        "NIC firmware 28.40 28.41 n[00-19]/mlx5_[0-3]",
        "symbol_error 1 8 7 n00/mlx5_1",
        "symbol_error - - up to 7 55 more cards, of n[01-19]",
        "c copy 1MiB n[00-19]/GPU 0000:18:00.0 - - - - - - - gone",
    } <= set(shown)
    assert len(shown) < 25


def test_a_swapped_card_says_where_it_was_and_a_missing_one_is_a_regression():
    before = report(inventory={"a": host_of(nic_card(1)), "b": host_of(nic_card(2), nic_card(3))})
    after = report(inventory={"a": host_of(nic_card(1, id="a088:3")), "b": host_of(nic_card(2))})
    assert lines(before, after)[2:4] == [
        "gone a088:3 absent regression b/mlx5_3",
        "swapped a088:1 a088:3 a/mlx5_1 it was b/mlx5_3",
    ]


@pytest.mark.parametrize("form", ["text", "md"])
def test_a_reports_text_starts_no_line(form):
    text = own_reports.HOSTILE

    def run(number):
        card = nic_card(1, device=text, id=f"{text}{number}", firmware=f"{text}{number}", counters={text: number})
        findings = (found(Part("nic", text, text), cause=f"{text}{number}", summary=text),)
        return report(hosts=(text,), inventory={text: host_of(card)}, findings=findings)

    shown = lines(run(1), run(2), form)
    assert sum("ACCEPTANCE" in line for line in shown) == 4
    assert not any(line.startswith("ACCEPTANCE") or "\x1b" in line for line in shown)
