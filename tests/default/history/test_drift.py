"""Which parts have become slower, or gather errors."""

import random

import numpy as np
import pytest
from msgspec.structs import replace

from hva.history import trends
from hva.model.fleet import SweepFigures
from hva.views.history import as_text
from support.histories import changes, fleet_of, history, host, measured, monday, named, nic, week


def fleet_weeks(speed, hosts=12, weeks=10, driver=lambda host, week: "1", noise=0.01, apart=False, **how):
    """`speed(host, week)` is a figure without its noise. If `apart`, each host has its own report."""
    chance = random.Random(1)
    for n in range(weeks):
        for group in [[each] for each in range(hosts)] if apart else [range(hosts)]:
            inventory = {f"n{each}": host(nic(f"guid-{each}"), driver=driver(each, n)) for each in group}
            yield week(n, inventory, measured([48 * speed(each, n) * chance.gauss(1, noise) for each in group], **how))


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize("hosts", [1, 12])
def test_two_percent_a_week_is_found(hosts, apart):
    (found,) = history(fleet_weeks(lambda host, n: 1 if host else 0.98**n, hosts, apart=apart)).slowing
    assert (named([found]), found.shape) == ([("part", "n0/mlx5_0")], "gradual")
    assert found.weekly_loss == pytest.approx(0.02, abs=0.004)


def test_the_figures_beside_a_waived_failure_count():
    def waived(report):
        return replace(report, tests=tuple(replace(each, status="fail", waived=True) for each in report.tests))

    found = history(map(waived, fleet_weeks(lambda host, n: 1 if host else 0.98**n)))
    assert named(found.slowing) == [("part", "n0/mlx5_0")]


@pytest.mark.parametrize(
    "speed",
    [
        pytest.param(lambda n: 1, id="steady"),
        pytest.param(lambda n: 0.5 if n == 9 else 1, id="one bad run"),
        pytest.param(lambda n: 0.5 if n >= 8 else 1, id="two bad runs"),
        pytest.param(lambda n: 0.5 if 3 <= n < 7 else 1, id="mended"),
        pytest.param(lambda n: 1.02**n, id="faster"),
        pytest.param(lambda n: 1.5 if n == 0 else 1, id="one lucky run"),
        pytest.param(lambda n: 0.7, id="always slow"),
        pytest.param(lambda n: 0.97 if n >= 5 else 1, id="slight"),
    ],
)
def test_what_is_no_lasting_loss_is_not_named(speed):
    found = history(fleet_weeks(lambda host, n: 1 if host else speed(n)))
    assert (found.slowing, found.series) == ((), 12)


def test_a_step_has_its_date_and_the_change_that_came_with_it():
    def driver(host, n):
        return "0" if n < 2 else "2" if host == 3 and n >= 6 else "1"

    (found,) = history(fleet_weeks(lambda host, n: 0.8 if driver(host, n) == "2" else 1, driver=driver)).slowing
    assert (named([found]), found.shape, found.since) == ([("part", "n3/mlx5_0")], "step", monday(6))
    assert (found.loss, changes(found)) == (pytest.approx(0.2, abs=0.02), [("driver", "1", "2", monday(6))])


@pytest.mark.parametrize(("factor", "lines"), [(1.3, 1), (0.7, 0)])
def test_a_time_is_worse_when_it_rises(factor, lines):
    weeks = fleet_weeks(lambda host, n: factor if host == 0 and n >= 5 else 1, unit="us/op")
    assert len(history(weeks).slowing) == lines


@pytest.mark.parametrize("apart", [False, True])
def test_a_loss_of_the_whole_fleet_is_one_line_and_hides_no_part(apart):
    def speed(host, n):
        return (0.9 if n >= 5 else 1) * (1 if host else 0.98**n)

    found = history(fleet_weeks(speed, driver=lambda host, n: "2" if n >= 5 else "1", apart=apart))
    fleet, part = found.slowing
    assert (fleet.scope, len(fleet.parts), changes(fleet)) == ("fleet", 12, [("driver", "1", "2", monday(5))])
    assert (named([part]), part.weekly_loss) == ([("part", "n0/mlx5_0")], pytest.approx(0.02, abs=0.004))
    assert "12 NICs of n[0-11]: 10% slower, in one step, since 2026-02-09" in as_text(found)


def test_the_hosts_that_got_a_slow_driver_are_one_line():
    def driver(host, n):
        return "2" if host < 4 and n >= 5 else "1"

    (found,) = history(fleet_weeks(lambda *when: 0.8 if driver(*when) == "2" else 1, driver=driver)).slowing
    assert (found.scope, sorted(part.host for part in found.parts)) == ("each", ["n0", "n1", "n2", "n3"])


def test_a_part_that_only_missed_the_gain_of_the_others_is_not_slower():
    assert history(fleet_weeks(lambda host, n: 1.3 if host and n >= 5 else 1)).slowing == ()


def test_a_decline_is_followed_into_another_host_and_a_slower_replacement_is_no_decline():
    def weekly(n):
        cards, rates = (["old", "ill"], [48, 48 * 0.98**n]) if n < 5 else (["ill", "new"], [48 * 0.98**n, 30])
        sweep = SweepFigures(bandwidth={name: {"mlx5_0": rate} for name, rate in zip("ab", rates, strict=True)})
        return week(n, {name: host(nic(card)) for name, card in zip("ab", cards, strict=True)}, sweep=sweep)

    (found,) = history(map(weekly, range(12))).slowing
    assert ([(part.id, part.host) for part in found.parts], len(found.points)) == ([("ill", "a")], 12)


def test_figures_of_a_stand_in_are_not_compared_with_those_of_hardware():
    weeks = (week(n, fleet_of(1), measured([48] if n < 6 else [2], stand_in="" if n < 6 else "x")) for n in range(12))
    found = history(weeks)
    assert (found.slowing, found.series) == ((), 2)


def test_too_few_runs_are_not_called_healthy():
    assert "speed not judged, counters not judged" in as_text(history(fleet_weeks(lambda host, n: 0.5**n, weeks=3)))


def counted(name, counts, boots):
    cards = (nic("x", counters=None if count is None else {name: count} if count else {}) for count in counts)
    return [week(n, {"a": host(card, boot=boot)}) for n, (card, boot) in enumerate(zip(cards, boots, strict=True))]


@pytest.mark.parametrize(
    ("name", "counts", "boots", "since_and_rise"),
    [
        ("symbol_error", [0, 0, 5, 20, 90], "aaaaa", (2, 90)),
        ("symbol_error", [0, 50, 30, 40, 45], "aabcc", (1, 125)),
        ("symbol_error", [7, 10, None, 20, 20, 30], "aaaaaa", (1, 23)),
        ("umc.ce", [100, 101, 102, 103], "abcd", (1, 3)),
        ("umc.ce", [100, 100, 100, 100], "abcd", None),
        ("symbol_error", [0, 0, 0, 900, 900], "aaaaa", None),
        ("symbol_error", [0, 1, 2, *[3] * 9], "a" * 12, None),
        ("link_downed", [1, 2, 1, 2, 1], "abcde", None),
        ("link_downed", [1, 2, 4, 5], "aaaa", (1, 4)),
        ("AER correctable at 0000:01:00.0", [3, 9, 20, 31], "aaaa", None),
        ("packet_seq_err", [0, 10, 200, 3000], "aaaa", None),
    ],
)
def test_a_counter_gathers_errors_if_it_keeps_rising(name, counts, boots, since_and_rise):
    found = [(each.since, each.rise) for each in history(counted(name, counts, boots)).gathering]
    assert found == ([(monday(since_and_rise[0]), since_and_rise[1])] if since_and_rise else [])


def test_a_card_has_one_line_for_all_its_counters_and_a_bridge_one_for_all_its_cards():
    def weekly(n):
        below = nic("x", counters={"AER nonfatal at 0000:00:01.0": n})
        cable = nic("z", 2, counters={"symbol_error": 9 * n, "link_error_recovery": n})
        return week(n, {"a": host(below, replace(nic("y", 1), counters=below.counters), cable)})

    found = history(map(weekly, range(4))).gathering
    assert named(found) == [("part", "a/mlx5_2"), ("together", "a/mlx5_0", "a/mlx5_1")]
    assert (found[0].counter, found[0].others) == ("symbol_error", ("link_error_recovery",))


@pytest.mark.parametrize("weeks", [4, 5])
@pytest.mark.parametrize(
    ("speed", "lines"),
    [
        pytest.param(lambda n: 0.9**n, 1, id="declining"),
        pytest.param(lambda n: 0.5 if n >= 3 else 1, 0, id="bad runs at the end"),
        pytest.param(lambda n: 1.5 if n == 0 else 1, 0, id="one lucky run"),
    ],
)
def test_a_few_runs_show_a_clear_decline(weeks, speed, lines):
    found = history(fleet_weeks(lambda host, n: 1 if host else speed(n), weeks=weeks))
    assert (len(found.slowing), found.series) == (lines, 12)


def test_a_decline_is_counted_from_its_start_to_the_last_run():
    (found,) = history(fleet_weeks(lambda host, n: 0.98**n, hosts=1, noise=0)).slowing
    assert (found.before, found.now, found.loss) == pytest.approx((48, 48 * 0.98**9, 1 - 0.98**9), abs=1e-3)


@pytest.mark.parametrize("length", [4, 5])
def test_a_few_runs_of_parts_with_uneven_noise_show_no_fall(length):
    chance = np.random.default_rng(1)
    rows = chance.normal(0, 0.02, (20000, length)) * 2 ** chance.uniform(-1, 1, (20000, 1))
    assert list(trends.falls(rows, len(rows), np.median(trends.noise_of(rows)), rows.size)) == []


@pytest.mark.parametrize(("unit", "higher", "weekly"), [("MB/s", True, 0.97), ("ms", False, 1.03)])
def test_a_sites_figure_is_followed_in_its_own_unit_and_direction(unit, higher, weekly):
    def slowing(change):
        figures = (measured([900 * change**n, 900], unit, higher_is_better=higher) for n in range(10))
        return named(history(week(n, fleet_of(2), each) for n, each in enumerate(figures)).slowing)

    assert slowing(weekly) == [("part", "n0/mlx5_0")]
    assert slowing(1 / weekly) == []
