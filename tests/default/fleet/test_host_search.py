"""The search for the hosts that fail or slow a collective. `searched` checks what every search must keep to."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hva.fleet.host_search import HostSearch
from hva.fleet.host_trials import Outcome
from support.host_search import at_rates, names, searched

cheaply = settings(max_examples=30)


@st.composite
def fleets(draw, fewest=6, most=24, picks=lambda count: (1, 3)):
    """The hosts, and some of them."""
    hosts = names(draw(st.integers(fewest, most)))
    return hosts, set(draw(st.permutations(hosts))[: draw(st.integers(*picks(len(hosts))))])


def without(bad):
    return lambda group, _: group.isdisjoint(bad)


def test_a_healthy_fleet_costs_one_round_and_two_if_it_is_measured():
    hosts = names(64)
    plain, measured = searched(hosts, without(())), searched(hosts, at_rates({}, noise=0.03))
    assert (plain.rounds, plain.passed, measured.rounds, measured.passed) == (1, tuple(hosts), 2, tuple(hosts))


@cheaply
@given(fleets(picks=lambda count: (1, count // 2)))
def test_up_to_half_of_the_hosts_are_all_named_and_the_rest_pass_together(fleet):
    hosts, bad = fleet
    verdict = searched(hosts, without(bad))
    assert (set(verdict.bad), set(verdict.passed), verdict.unexplained) == (bad, set(hosts) - bad, None)


@cheaply
@given(fleets(fewest=2, picks=lambda count: (count // 2, count)))
def test_where_most_or_all_hosts_are_bad_no_healthy_one_is_named(fleet):
    hosts, bad = fleet
    verdict = searched(hosts, without(bad))
    assert bad >= set(verdict.bad)
    assert bad.isdisjoint(verdict.passed)


def test_of_two_hosts_neither_is_named():
    verdict = searched(names(2), without({"n1"}))
    assert (verdict.rounds, verdict.bad, verdict.passed, verdict.undecided) == (1, {}, (), ("n0", "n1"))


@pytest.mark.parametrize("culprit", names(3))
def test_of_three_hosts_one_is_named_as_bad_or_as_slow(culprit):
    bad, slow = searched(names(3), without({culprit})), searched(names(3), at_rates({culprit: 0.5}))
    assert (list(bad.bad), list(slow.slow), len(bad.passed), len(slow.passed)) == ([culprit], [culprit], 2, 2)


@cheaply
@given(fleets(fewest=12), st.booleans(), st.integers())
def test_slow_hosts_are_named_through_noise_and_beside_a_bad_one(fleet, one_is_bad, seed):
    hosts, slow = fleet
    bad = {slow.pop()} if one_is_bad else set()
    verdict = searched(hosts, at_rates(dict.fromkeys(slow, 0.6), bad, noise=0.03, seed=seed))
    assert (set(verdict.slow), set(verdict.bad), set(verdict.passed)) == (slow, bad, set(hosts) - slow - bad)


def test_a_host_that_is_slow_twice_and_then_fast_is_not_named():
    verdict = searched(names(16), lambda group, round: Outcome("passed", 40 if "n3" in group and round < 4 else 100))
    assert (verdict.slow, len(verdict.passed)) == ({}, 16)


def test_hosts_of_another_kind_are_not_slow():
    small = {"n0", "n1"}
    verdict = searched(names(16), lambda group, _: Outcome("passed", 40 if group & small else 100, len(group & small)))
    assert (verdict.rounds, len(verdict.passed)) == (2, 16)


@cheaply
@given(fleets(fewest=4, picks=lambda count: (2, count - 2)))
def test_a_broken_spine_names_no_host_and_leaves_hosts_of_one_side(fleet):
    hosts, side = fleet
    verdict = searched(hosts, lambda group, _: group <= side or group.isdisjoint(side))
    assert (verdict.bad, bool(verdict.passed), bool(verdict.unexplained)) == ({}, True, True)


@pytest.mark.parametrize("border", [2, 7, 16, 21])
def test_beside_a_broken_spine_a_bad_host_is_named_and_the_larger_side_is_left(border):
    hosts = names(40)
    near = set(hosts[:border])
    verdict = searched(hosts, lambda group, _: (group <= near or group.isdisjoint(near)) and "n4" not in group)
    assert (list(verdict.bad), set(verdict.passed)) == (["n4"], max(near - {"n4"}, set(hosts) - near - {"n4"}, key=len))


def test_two_switches_that_do_not_reach_each_other_name_no_host():
    hosts = names(32)
    one, other = set(hosts[7:15]), set(hosts[15:23])
    verdict = searched(hosts, lambda group, _: group.isdisjoint(one) or group.isdisjoint(other))
    assert (verdict.bad, len(verdict.passed) >= 16) == ({}, True)


@cheaply
@given(st.integers(2, 39))
def test_a_failure_of_all_large_groups_names_no_host(most):
    verdict = searched(names(40), lambda group, _: len(group) <= most)
    assert verdict.bad == {}
    assert most < 2 * len(verdict.passed) <= 2 * most


@settings(max_examples=10)
@given(fleets(64, 80, lambda count: (1, 1)), st.integers(3, 8))
def test_a_host_that_fails_only_in_larger_groups_is_named(fleet, size):
    hosts, bad = fleet
    verdict = searched(hosts, lambda group, _: len(group) < size or group.isdisjoint(bad))
    assert (set(verdict.bad), set(verdict.passed)) == (bad, set(hosts) - bad)


@cheaply
@given(fleets(picks=lambda count: (1, 2)), st.sampled_from([0.2, 0.5, 0.8]), st.integers())
def test_intermittent_hosts_put_no_blame_on_others(fleet, chance, seed):
    (hosts, flaky), rng = fleet, random.Random(seed)
    verdict = searched(hosts, lambda group, round: group.isdisjoint(flaky) or (round > 1 and rng.random() > chance))
    assert flaky >= set(verdict.bad)
    assert verdict.bad or verdict.unexplained


def test_a_hint_finds_an_intermittent_host_that_passed_in_its_pair_and_names_nobody_itself():
    def outcome(group, round):
        return Outcome("failed", hints=frozenset({"n2", "n9"})) if "n9" in group and round != 2 else True

    assert list(searched(names(16), outcome).bad) == ["n9"]


@cheaply
@given(st.integers(3, 6), st.sampled_from(names(12)[1:]))
def test_a_host_that_breaks_in_mid_search_puts_no_blame_on_its_partners(when, dying):
    verdict = searched(names(12), lambda group, round: "n0" not in group and (dying not in group or round < when))
    assert {"n0"} <= set(verdict.bad) <= {"n0", dying}


@pytest.mark.parametrize("when", [2, 3, 4, 5])
def test_a_fabric_that_breaks_in_mid_search_names_nobody(when):
    verdict = searched(names(12), lambda group, round: "n0" not in group and round < when)
    assert (verdict.bad, verdict.passed) == ({}, ())


@cheaply
@given(st.integers(1, 5), st.sampled_from(names(12)[1:]))
def test_a_host_that_is_lost_in_mid_search_is_left_out_and_not_blamed(when, lost):
    def outcome(group, round):
        return Outcome("void", lost=frozenset({lost})) if lost in group and round >= when else "n0" not in group

    verdict = searched(names(12), outcome)
    assert (list(verdict.bad), set(verdict.passed)) == (["n0"], set(names(12)) - {"n0", lost})


def test_a_search_that_is_cut_short_names_nobody_and_offers_no_set():
    def run_round(groups):
        if len(groups) < 4:
            raise KeyboardInterrupt
        return [Outcome("failed" if "n0" in group else "passed") for group in groups]

    search = HostSearch(names(8), run_round, 0.8)
    with pytest.raises(KeyboardInterrupt):
        search.run(Outcome("failed"))
    assert (search.verdict.rounds, search.verdict.bad, search.verdict.passed) == (2, {}, ())
