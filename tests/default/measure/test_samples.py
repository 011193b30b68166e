import math
import random

import pytest

from hva.measure.samples import LEAST_PAIRS, PairedRatio, paired_ratio


# The ranks are those of the sign test's published table at 5%, two-sided.
@pytest.mark.parametrize(("count", "rank"), [(6, 1), (8, 1), (9, 2), (12, 3), (20, 6), (30, 10), (100, 40)])
def test_the_interval_is_the_sign_tests(count, rank):
    ratio = paired_ratio(range(count, 0, -1), [1] * count)
    assert ratio == PairedRatio((count + 1) / 2, rank, count + 1 - rank, count)


def test_too_few_pairs_bound_nothing():
    ratio = paired_ratio([2] * (LEAST_PAIRS - 1), [1] * (LEAST_PAIRS - 1))
    assert (ratio.median, ratio.low, ratio.high) == (2, 0, math.inf)


def test_a_pair_with_a_side_that_is_no_measurement_is_left_out():
    assert paired_ratio([2, 0, math.nan, 2, 2, -1], [1, 1, 1, 0, math.inf, 1]).pairs == 1
    assert paired_ratio([0], [1]) is None


def test_the_interval_covers_the_truth_under_drift_and_a_long_tail():
    noise = random.Random(1)

    def covered():
        drift = [noise.uniform(1, 3) for _ in range(12)]
        ratio = paired_ratio(*([true * each * noise.paretovariate(3) for each in drift] for true in (1.3, 1)))
        return ratio.low <= 1.3 <= ratio.high

    assert sum(covered() for _ in range(2000)) >= 0.95 * 2000
