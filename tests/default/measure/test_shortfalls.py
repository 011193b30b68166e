import pytest

from hva.measure.shortfalls import share_of_link, shortfalls_of
from hva.model.metric import Link, Metric, Receipt
from hva.model.result import Result
from hva.model.settings import Config
from hva.model.units import KiB, MiB

PCIE = Link("PCIe 5 x16", 63.02)


def rate(value, name="h2d", size=256 * MiB, **receipt):
    return Metric.of(name, "GB/s", [value] * 3, size, Receipt(**{"saturates": True, "model": "H100"} | receipt))


def time(*samples, **receipt):
    return Metric.of("lat", "us/op", samples, None, Receipt(model="H100", **receipt))


def doubted(*slots, **config):
    """Each slot is a metric, or a tuple of them."""
    results = [Result("pass", metrics=each if isinstance(each, tuple) else (each,)) for each in slots]
    return [(doubt.slot, doubt.cause) for doubt in shortfalls_of(results, Config(**config))]


def test_a_figure_is_shown_as_a_share_of_its_link():
    assert share_of_link(rate(52.1, link=PCIE)) == "83% of PCIe 5 x16"
    assert doubted(rate(52.1, link=PCIE)) == []


def test_half_the_lanes_are_slow_for_the_link_but_a_small_copy_is_not():
    assert doubted(rate(27.5, link=PCIE)) == [(0, "slow-for-its-link")]
    assert doubted(rate(0.5, size=4 * KiB, link=PCIE, saturates=False)) == []


def test_a_figure_above_the_link_is_implausible():
    assert doubted(rate(70, link=PCIE)) == [(0, "measurement-implausible")]


def test_a_time_that_does_not_grow_with_the_size_is_implausible():
    def sweep(small_us, large_us):
        return tuple(rate(size / us / 1e3, size=size) for size, us in ((KiB, small_us), (256 * MiB, large_us)))

    assert doubted(sweep(5, 6)) == [(0, "measurement-implausible")]
    assert doubted(sweep(10, 45)) == []


def test_only_the_slow_sibling_is_doubted():
    assert doubted(rate(55), rate(54), rate(40), rate(56)) == [(2, "slower-than-siblings")]
    assert doubted(time(5, 5, 5), time(11, 11, 11), time(8, 8, 8), time(5, 5, 5)) == [(1, "slower-than-siblings")]


def test_one_sample_is_judged_only_if_it_is_another_tools_summary():
    assert doubted(time(5), time(5), time(50)) == []
    assert doubted(*(time(each, summary=True) for each in (5, 5, 50))) == [(2, "slower-than-siblings")]


def test_another_model_is_no_sibling():
    assert doubted(rate(55), rate(25, model="A100")) == []


def test_the_pairs_of_a_family_are_siblings_and_others_are_not():
    def matrix(family):
        return tuple(rate(value, f"p2p.{number}", family=family) for number, value in enumerate((48, 48, 20)))

    assert doubted(matrix("xGMI")) == [(0, "slower-than-siblings")]
    assert doubted(matrix("")) == []


def test_a_blocking_copy_is_no_sibling_of_a_queued_one():
    def sweep(blocking):
        pair = {"size": KiB, "saturates": False, "family": "NVLink x18"}
        return rate(blocking, "p2p.sync", timer="the host's", **pair), rate(0.5, "p2p.async", timer="events", **pair)

    assert doubted(sweep(0.1)) == []
    assert doubted(sweep(0.1), sweep(0.1), sweep(0.01)) == [(2, "slower-than-siblings")]


def test_a_copy_need_fill_only_one_of_several_xgmi_links():
    fourfold = Link("xGMI at 200 GB/s", 200, reach=50)
    assert doubted(rate(49, link=fourfold)) == doubted(rate(140, link=fourfold)) == []
    assert doubted(rate(20, link=fourfold)) == [(0, "slow-for-its-link")]


def test_a_stand_in_is_held_only_against_the_sites_bounds():
    slots = [rate(value, link=PCIE, stand_in="the simulator") for value in (1, 50, 900)]
    assert doubted(*slots) == []
    assert share_of_link(slots[1]) == ""
    assert doubted(*slots, floors={"h2d": 2}) == [(0, "slower-than-required")]


@pytest.mark.parametrize(("glob", "count"), [("h2d", 0), ("h2*", 0), ("h2d.1KiB", 1), ("h2d.*", 1), ("d2h", 0)])
def test_a_floor_without_a_size_means_the_largest(glob, count):
    assert len(doubted((rate(0.3, size=KiB), rate(55)), floors={glob: 48})) == count


def test_a_time_has_a_ceiling_and_no_floor():
    assert doubted(time(5), ceilings={"lat": 4.2}) == [(0, "slower-than-required")]
    assert doubted(time(4), ceilings={"lat": 4.2}, floors={"lat": 9}) == []


def test_a_checks_own_ceiling_is_exceeded_only_with_confidence():
    assert doubted(time(*[0.7] * 14, 0.1, ceiling=0.65)) == [(0, "slower-than-required")]
    assert doubted(time(*[0.7] * 8, *[0.6] * 7, ceiling=0.65)) == []
