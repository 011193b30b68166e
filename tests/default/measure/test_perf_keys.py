import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hva.measure.perf_keys import flatten, named_metrics, parse
from hva.model.metric import Metric
from hva.model.result import Result


def test_the_keys_are_spelled_as_schema_1_3_has_them():
    assert flatten([Metric.of("h2d.sync", "GB/s", [4, 1, 2, 9], 65536), Metric.of("x.lat", "us/op", [3])]) == {
        "h2d.sync.median.64KiB": 3,
        "h2d.sync.min.64KiB": 1,
        "h2d.sync.max.64KiB": 9,
        "h2d.sync.avg.64KiB": 4,
        "h2d.sync.iters.64KiB": 4,
        "h2d.sync.unit.64KiB": "GB/s",
        "h2d.sync.samples.64KiB.GB/s": [4, 1, 2, 9],
        **{f"x.lat.{stat}": 3 for stat in ("median", "min", "max", "avg")},
        "x.lat.iters": 1,
        "x.lat.unit": "us/op",
        "x.lat.samples.us/op": [3],
    }


@settings(max_examples=60, deadline=None)
@given(
    st.lists(st.sampled_from(["a", "median", "samples", "min", "qp16", "p99"]), min_size=1, max_size=3).map(".".join),
    st.none() | st.integers(0, 1 << 40),
    st.lists(st.floats(1e-9, 1e9), min_size=1, max_size=4),
)
def test_what_is_written_is_read_back(name, size, samples):
    metric = Metric.of(name, "us/op", samples, size)
    assert parse(flatten([metric])) == [metric]


def test_sizes_come_in_numeric_order():
    perf = {f"a.median.{size}": 1 for size in ("1MiB", "3B", "64KiB", "1KiB")}
    assert [metric.size_label for metric in parse(perf)] == ["3B", "1KiB", "64KiB", "1MiB"]


@pytest.mark.parametrize("median", [0, -1, math.nan, math.inf, None, "fast", 10**400, [1.0]])
def test_a_median_that_is_no_measurement_gives_no_metric(median):
    assert parse({"a.median": median, "a.min": 1, "a.unit": "GB/s", "b.min": 1, "other": 2}) == []


@pytest.mark.parametrize("samples", [[], [1, 0], [math.nan, 1], [math.inf], [-1]])
def test_no_metric_is_made_of_bad_samples(samples):
    with pytest.raises(ValueError, match="sample"):
        Metric.of("a", "GB/s", samples)


def test_the_lowest_rank_with_data_is_unprefixed_and_further_gpus_are_named():
    slots = [(0, "", False), (1, "GPU 0", True), (1, "GPU 5", True), (2, "GPU 1", True)]
    results = [Result("pass", rank=r, device=d, metrics=(Metric.of("a", "GB/s", [1]),) * has) for r, d, has in slots]
    assert [metric.name for metric in named_metrics(results)] == ["a", "gpu5.a", "rank2.a"]
