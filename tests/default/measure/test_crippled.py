"""Which rates fail, whom they blame, and the second try."""

from itertools import permutations

import pytest
from msgspec.structs import replace

from hva.measure.crippled import better_try, judged
from hva.model.facts import RankSlot
from hva.model.metric import Link
from hva.model.parts import Part
from hva.model.rate import Rate
from hva.model.result import Result
from hva.model.spec import CheckSpec
from hva.runner import jobs

PCIE = Link("PCIe 5 x16", 63)
SPEC = CheckSpec(id="load", category="gpu/load")


def slot(number, host="a", **more):
    return RankSlot(rank=number, host=host, worker_index=number, **more)


def loaded(where, best, **more):
    part = Part("gpu", where.host, str(where.worker_index))
    rate = Rate(**{"path": "host link", "name": "its link", "parts": (part,), "best": best, "kind": "H100"} | more)
    return Result("pass", rates=(rate,))


def run_of(*rates, host="a", **more):
    return {slot(number, host): loaded(slot(number, host), best, **more) for number, best in enumerate(rates)}


def blamed(results):
    return [(each.part, each.cause) for result in results.values() for each in result.findings]


@pytest.mark.parametrize(
    ("rates", "bad"),
    [((54, 18), []), ((54, 17.9), [1]), ((5, 54, 5, 5, 54, 5, 5, 5), [0, 2, 3, 5, 6, 7]), ((54,) * 7 + (900,), [])],
    ids=["a third", "under a third", "most are slow", "one is far too fast"],
)
def test_a_part_fails_under_a_third_of_its_siblings(rates, bad):
    results = judged(run_of(*rates))
    assert [each.rank for each, result in results.items() if result.outcome == "fail"] == bad
    assert blamed(results) == [(f"a/GPU {number}", "host-link-slow") for number in bad]
    assert not any(result.rates for result in results.values())


def test_parts_that_are_all_slow_fail_against_their_links():
    results = judged(run_of(20, 20, link=PCIE))
    assert {result.reason for result in results.values()} == {
        "its link carries 20 GB/s, under a third of the 63 GB/s of PCIe 5 x16, also in a second try alone"
    }


def test_a_part_with_nothing_to_be_held_against_says_so():
    results = judged(run_of(1) | {slot(1): loaded(slot(1), 54, kind="another model")})
    assert all(result.outcome == "pass" and "not judged" in result.reason for result in results.values())


def test_two_ranks_on_one_gpu_are_not_siblings():
    results = judged({slot(0): loaded(slot(0), 54), slot(1): loaded(slot(0), 54)})
    assert "not judged" in results[slot(1)].reason


@pytest.mark.parametrize(("across", "bad"), [(True, [("b/GPU 0", "host-link-slow")]), (False, [])])
def test_only_some_parts_have_siblings_on_other_hosts(across, bad):
    assert blamed(judged(run_of(54, across_hosts=across) | run_of(5, host="b", across_hosts=across))) == bad


@pytest.mark.parametrize(
    ("more", "outcome"), [({}, "na"), ({"independent": True}, "fail"), ({"stuck_at": Link("PCIe 1 x16", 4)}, "fail")]
)
def test_a_busy_gpu_of_the_host_excuses_only_what_it_can_slow(more, outcome):
    beside = slot(0, busy_gpus=((1, "GPU 1 is busy"),))
    assert judged({beside: loaded(beside, 3, link=PCIE, **more)})[beside].outcome == outcome


@pytest.mark.parametrize(
    ("gpus", "slow", "parts"),
    [
        (4, lambda pair: 2 in pair, ["a/GPU 2"]),
        (4, lambda pair: pair[0] == 2, ["a/GPU 2"]),
        (4, lambda pair: pair == (3, 1), ["a/GPU 1 + GPU 3"]),
        (8, lambda pair: 0 in pair or pair == (5, 6), ["a/GPU 0", "a/GPU 5 + GPU 6"]),
        (4, lambda pair: True, ["a"]),
        (2, lambda pair: True, ["a/GPU 0 + GPU 1"]),
    ],
)
def test_slow_peer_links_blame_the_gpu_that_they_share(gpus, slow, parts):
    rates = [
        Rate(
            path="peer link",
            name=str(pair),
            parts=tuple(Part("gpu", "a", str(each)) for each in pair),
            best=5 if slow(pair) else 50,
            kind="xGMI",
            link=Link("xGMI", 64),
        )
        for pair in permutations(range(gpus), 2)
    ]
    assert blamed(judged({slot(0): Result("pass", rates=tuple(rates))})) == [(part, "peer-link-slow") for part in parts]


def tried_again(monkeypatch, first, second):
    """The verdicts, and the slots of each turn. `second(slot)` is the result of a second try."""
    turns = []

    def run_groups(session, spec, groups):
        turns.append(sorted((each.host, each.worker_index) for (each,) in groups))
        assert all(each.second_try for (each,) in groups)
        return {each: second(each) for (each,) in groups}

    monkeypatch.setattr(jobs, "run_groups", run_groups)
    return jobs.with_rates_judged(None, SPEC, first), turns


def test_a_second_try_has_its_host_to_itself_and_clears_a_part_that_was_only_crowded(monkeypatch):
    first = run_of(54, 9, 5, 54) | run_of(9, 54, host="b")
    results, turns = tried_again(monkeypatch, first, lambda each: loaded(each, 5 if each.worker_index == 2 else 54))
    assert turns == [[("a", 1), ("b", 0)], [("a", 2)]]
    assert blamed(results) == [("a/GPU 2", "host-link-slow")]


def test_healthy_parts_get_no_second_try(monkeypatch):
    assert tried_again(monkeypatch, run_of(54, 27), None)[1] == []


def test_a_part_that_a_faster_second_try_exposes_gets_its_own(monkeypatch):
    results, turns = tried_again(monkeypatch, run_of(3, 12), lambda each: loaded(each, (54, 12)[each.worker_index]))
    assert (turns, blamed(results)) == ([[("a", 0)], [("a", 1)]], [("a/GPU 1", "host-link-slow")])


def test_a_link_that_wakes_in_the_second_try_passes(monkeypatch):
    first = run_of(3, link=PCIE, stuck_at=Link("PCIe 1 x16", 4))
    results, _ = tried_again(monkeypatch, first, lambda each: loaded(each, 54, link=PCIE))
    assert results[slot(0)].outcome == "pass"


@pytest.mark.parametrize(("second", "outcome"), [(Result("pass", "it is busy"), "na"), (Result("fail", "bad"), "fail")])
def test_a_second_try_without_a_rate_is_no_pass(monkeypatch, second, outcome):
    results, _ = tried_again(monkeypatch, run_of(3, link=PCIE), lambda each: second)
    assert results[slot(0)] == replace(second, outcome=outcome)


@pytest.mark.parametrize(("second", "slow"), [(5, [("a/GPU 1", "host-link-slow")]), (54, [])])
def test_a_check_that_failed_on_one_part_stays_failed_and_still_judges_the_others(second, slow):
    results = run_of(54, 5)
    first = replace(results[slot(1)], outcome="fail", reason="mlx5_3 is dead")
    results = judged(results | {slot(1): better_try(first, loaded(slot(1), second))})
    assert (results[slot(1)].outcome, results[slot(1)].reason, blamed(results)) == ("fail", "mlx5_3 is dead", slow)
