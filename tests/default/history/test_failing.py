"""Which parts fail repeatedly, and how they are followed."""

from datetime import date

import pytest
from msgspec.structs import replace

from hva.model.inventory import Card
from hva.model.parts import Part, path_between
from hva.model.result import Result, WaiverMark
from hva.views.history import as_text
from hva.views.html.history import as_html
from support.histories import bad, changes, fleet_of, history, host, monday, named, nic, port, week
from support.own_reports import entry


def test_one_failure_is_no_repetition_and_two_are():
    weeks = [week(n, fleet_of(2), findings=(bad(port(name)),)) for n, name in enumerate(["n0", "n1", "n1"])]
    (found,) = history(weeks).failing
    assert (named([found]), found.since, found.passes) == ([("part", "n1/mlx5_0")], monday(1), (monday(0),))


def test_a_card_takes_its_record_along_and_leaves_none_behind():
    before, after = {"a": host(nic("bad")), "b": host(nic("good"))}, {"a": host(nic("good")), "b": host(nic("BAD"))}
    found = history([week(1, after, findings=(bad(port("b")),)), week(0, before, findings=(bad(port("a")),))])
    assert named(found.failing) == [("part", "b/mlx5_0")]
    assert [(each.part.id, each.after) for each in found.moves] == [("good", "a/mlx5_0"), ("BAD", "b/mlx5_0")]
    assert "a/mlx5_0, b/mlx5_0: the fault went with the part" in as_text(found)


def test_a_replacement_starts_without_a_record():
    weeks = [week(n, {"a": host(nic("old"))}, findings=(bad(port("a")),)) for n in range(2)]
    (found,) = history([*weeks, week(2, {"a": host(nic("new"))})]).failing
    assert ([(part.id, part.gone_after) for part in found.parts], found.passes) == ([("old", monday(1))], ())


def test_a_place_in_which_card_after_card_fails_is_the_suspect():
    found = history(week(n, {"a": host(nic(f"card{n}"))}, findings=(bad(port("a")),)) for n in range(3))
    assert [(each.scope, [part.id for part in each.parts]) for each in found.failing] == [
        ("place", ["card0", "card1", "card2"])
    ]
    assert "3 cards failed here in turn: check the slot" in as_text(found)


def test_a_card_that_vanishes_is_still_the_one_that_fails():
    weeks = [week(0, {"a": host(nic("x"))}), *(week(n, {"a": host()}, findings=(bad(port("a")),)) for n in (1, 2))]
    found = history(weeks)
    assert [part.id for each in found.failing for part in each.parts] == ["x"]


@pytest.mark.parametrize("guid", ["the same", "0000:0000:0000:0000", ""])
@pytest.mark.parametrize("one_report", [True, False])
def test_cards_without_a_unique_id_are_followed_by_place(guid, one_report):
    groups = [("a", "b")] if one_report else [("a",), ("b",)]
    found = history(
        week(n, {name: host(nic(guid)) for name in names}, findings=(bad(port(ill)),) * (ill in names))
        for n, ill in enumerate("aba")
        for names in groups
    )
    assert (named(found.failing), found.moves, found.cards_by_place) == ([("part", "a/mlx5_0")], (), 2)
    assert len(found.failing[0].failures) == 2


@pytest.mark.parametrize(("simulated", "moves"), [(False, 1), (True, 0)])
def test_a_card_is_followed_out_of_a_host_that_never_reports_again_unless_it_is_simulated(simulated, moves):
    weeks = (week(n, {name: host(nic("x"))}, simulated=simulated) for n, name in enumerate("ab"))
    assert len(history(weeks).moves) == moves


def test_a_card_can_move_and_come_back():
    homes = [{"a": host(nic("x")), "b": host()}, {"a": host(), "b": host(nic("x"))}]
    found = history(week(n, {name: each}) for n in range(3) for name, each in homes[n % 2].items())
    assert [move.after for move in found.moves] == ["b/mlx5_0", "a/mlx5_0"]


def test_a_serial_serves_where_the_id_is_shared():
    weeks = (
        week(n, {name: host(nic("same", serial=serial)) for name, serial in zip("ab", "xy"[::step], strict=True)})
        for n, step in enumerate((1, -1))
    )
    assert {(move.part.serial, move.after) for move in history(weeks).moves} == {("x", "b/mlx5_0"), ("y", "a/mlx5_0")}


def test_another_name_or_spelling_is_neither_a_move_nor_another_card():
    def gpu(uuid):
        return Card(kind="gpu", device="0000:04:00.0", bdf="0000:04:00.0", id=uuid)

    weeks = [
        week(0, {"a": host(nic("x"), gpu(""))}),
        week(1, {"a": host(replace(nic("x"), device="ibp1s0"), gpu("GPU-a000000000000001"))}),
        week(2, {"a": host(nic("x"), gpu("GPU-61303030-3030-3030-3030-303030303031"))}),
    ]
    assert (history(weeks).cards, history(weeks).moves) == (2, ())


def test_a_renamed_host_is_one_move():
    found = history(week(n, {name: host(nic("x"), nic("y", 1), chassis="C1")}) for n, name in enumerate("ab"))
    assert [(move.before, move.after) for move in found.moves] == [("a", "b")]


def test_the_changing_partners_of_a_bad_port_are_cleared():
    paths = (path_between(port("n0"), port(other)) for other in ("n1", "n2", "n1"))
    found = history(week(n, fleet_of(3), findings=(bad(path),)) for n, path in enumerate(paths))
    assert named(found.failing) == [("part", "n0/mlx5_0")]


def test_a_pair_that_only_fails_together_is_one_line():
    found = history(week(n, fleet_of(2), findings=(bad(path_between(port("n0"), port("n1"))),)) for n in range(2))
    assert named(found.failing) == [("together", "n0/mlx5_0", "n1/mlx5_0")]


def failed(*results, **more):
    return entry("x", "fail", results=tuple(replace(each, rank=rank) for rank, each in enumerate(results)), **more)


FAIL, PASS = Result("fail", "broken", device="mlx5_0", failed_by="comparison"), Result("pass", device="mlx5_0")
MISSING = Result("fail", "no result arrived", synth="missing")


@pytest.mark.parametrize(
    ("check", "blamed"),
    [
        (failed(PASS, FAIL), ["n1/mlx5_0"]),
        (failed(replace(FAIL, failed_by="partner"), FAIL, topology="two_node"), ["n1/mlx5_0"]),
        (failed(MISSING, FAIL, synth="missing"), ["n1/mlx5_0"]),
        (failed(MISSING, MISSING, synth="missing"), []),
        (failed(PASS, replace(FAIL, origin="environment")), []),
        (failed(PASS, FAIL, check_class="known_failure", note="known failure", gate_fail=False), []),
        (failed(PASS, FAIL, check_class="known_failure", note="known failure"), []),
        (failed(PASS, FAIL, check_class="known_failure", note="it failed otherwise than T-1 does"), ["n1/mlx5_0"]),
    ],
)
def test_a_failure_without_a_finding_counts_only_against_the_part_at_fault(check, blamed):
    found = history(week(n, fleet_of(2), check) for n in range(2))
    assert named(found.failing) == [("part", each) for each in blamed]


def test_warnings_and_limits_of_hva_are_no_failures():
    findings = bad(port("n0"), severity="warning"), bad(Part("host", "n0"), "process-limit")
    assert history(week(n, fleet_of(1), findings=findings) for n in range(2)).failing == ()


def test_a_waived_finding_counts_and_is_marked():
    error = replace(bad(port("n0")), checks=("x",))
    waived = replace(error, severity="warning", waiver=WaiverMark(reason="RMA 7", until=date(2026, 2, 1)))
    checks = failed(FAIL), failed(FAIL, gate_fail=False, waived=True)
    found = history(week(n, fleet_of(1), checks[n], findings=(each,)) for n, each in enumerate((error, waived)))
    assert [each.waived for each in found.failing[0].failures] == [False, True]
    assert "2026-01-05, 2026-01-12 (waived)" in as_text(found)


def test_a_run_that_left_the_check_out_is_no_pass_and_the_change_before_the_first_failure_is_named():
    checks = entry("x"), failed(FAIL), failed(FAIL), entry("y"), failed(MISSING, synth="missing")
    weeks = (week(n, {"a": host(nic("x", firmware="2" if n else "1"))}, each) for n, each in enumerate(checks))
    (found,) = history(weeks).failing
    assert (found.passes, changes(found)) == ((monday(0),), [("firmware", "1", "2", monday(1))])


def test_a_failure_that_a_fleet_shares_is_one_line():
    found = history(week(n, fleet_of(6), failed(*[FAIL] * 6)) for n in range(2))
    assert [(each.scope, len(each.parts)) for each in found.failing] == [("each", 6)]
    assert "6 NICs of n[0-5]: failed in 2 of 2 runs" in as_text(found)


def test_the_text_and_the_page_are_bounded():
    weeks = (
        week(n, fleet_of(200), findings=tuple(bad(port(f"n{each}")) for each in range(200) if (each + 3) >> n & 1))
        for n in range(8)
    )
    found = history(weeks)
    assert f"and {len(found.failing) - 50} more; --json lists all" in as_text(found)
    assert as_html(found).count("<article") == 50


def test_a_simulated_card_is_followed_out_of_a_host_that_reported_it_for_weeks():
    weeks = (week(n, {name: host(nic("x"))}, simulated=True) for n, name in enumerate("aabb"))
    assert [(move.after, move.time) for move in history(weeks).moves] == [("b/mlx5_0", monday(2))]
