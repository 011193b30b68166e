"""Estimates how far a figure differs between identical runs, from how far its passes differ.

Noise only slows a pass, so it is the two sides' best passes that are compared. All distances are logarithms of ratios.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import fmean, median

from hva.measure.samples import upper_quartile
from hva.measure.saved_runs import Key, MetricSummary

# Set so that at most 1 of 30 comparisons of identical runs fails: see benchmarks/regressions.py.
_MARGIN = 0.7
# A machine can stay in a slower state for a whole run, and then even the best pass is slow. So the best may move as
# far as a figure's passes swing, up to this: the most by which other tenants have slowed a virtual machine's copies.
DEEPEST_STATE = -math.log(0.72)
# A figure is taken to be as noisy as those like it, but only up to so many times its own swing, which keeps a steady
# one sharp. The swing is from the best pass to the worst, and the lead from the best to the last of its runners-up.
_UNSEEN_SWING, _UNSEEN_LEAD = 10, 2

Sides = tuple[MetricSummary, MetricSummary]


def tolerances(figures: Mapping[Key, Sides], threshold: float) -> dict[Key, float]:
    """Returns the distance that chance may put between the sides of each figure, as far as any passes show that.

    One figure among many needs more evidence than several that move the same way, as in Benjamini and Hochberg's test.
    """
    gains, least = {key: gain(*sides) for key, sides in figures.items()}, math.log1p(threshold)
    together = max(1, len(figures))
    # Another tenant of a CPU's core slows the figures that fill its cache, in all passes alike, and leaves the rest.
    on_a_cpu = [key for key, (_, after) in figures.items() if True in after.one_cpu]
    most_have_moved = bool(on_a_cpu) and abs(median(gains[key] for key in on_a_cpu)) > least
    while True:
        found = _tolerances(figures, len(figures) / together)
        found |= {key: max(found.get(key, 0), DEEPEST_STATE) for key in on_a_cpu if not most_have_moved}
        moved = [gains[key] > 0 for key, chance in found.items() if abs(gains[key]) > max(chance, least)]
        if (most := max(1, moved.count(True), moved.count(False))) >= together:
            return found
        together = most


def _tolerances(figures: Mapping[Key, Sides], among: float) -> dict[Key, float]:
    """Returns the tolerances, for a change that singles a figure out from `among` figures."""
    found: dict[Key, float] = {}
    for saturates in (False, True):  # A figure that fills its link is steadier than one that waits for the host.
        alike = {key: sides for key, sides in figures.items() if sides[1].saturates == saturates}
        known = {key: some for key, sides in alike.items() if (some := [side for side in sides if side.passes])}
        if not known:
            continue
        usual_lead = median(_lead(side) for sides in known.values() for side in sides)
        wide_swing = upper_quartile(map(_swing, known.values()))
        found |= dict.fromkeys(alike.keys() - known.keys(), min(wide_swing, DEEPEST_STATE))
        for key, sides in known.items():
            own = _swing(sides)
            leads = 2 * fmean(max(_lead(side), min(usual_lead, _UNSEEN_LEAD * own)) for side in sides)
            swing = max(own, min(wide_swing, _UNSEEN_SWING * own))
            found[key] = max(_factor(sides, among) * leads, min(swing, DEEPEST_STATE))
    return found


def gain(before: MetricSummary, after: MetricSummary) -> float:
    """Returns how much better the best pass has become. If a side has only one, the median must have moved as far."""
    of_the_best = _speeds(after)[0] - _speeds(before)[0]
    of_the_median = (math.log(after.median) - math.log(before.median)) * (1 if after.higher_is_better else -1)
    return of_the_best if before.passes and after.passes else min(of_the_best, of_the_median, key=abs)


def _speeds(figure: MetricSummary) -> list[float]:
    """Returns the logarithm of each pass's speed, from the best down."""
    sign = 1 if figure.higher_is_better else -1
    return sorted((sign * math.log(each) for each in figure.passes or [figure.median]), reverse=True)


def _runners_up(figure: MetricSummary) -> list[float]:
    """Returns the passes that show how well the best would repeat: the next two, or the rest of the better half."""
    return _speeds(figure)[1 : 1 + max(2, len(figure.passes) // 2)]


def _lead(figure: MetricSummary) -> float:
    return _speeds(figure)[0] - _runners_up(figure)[-1]


def _swing(sides: Sequence[MetricSummary]) -> float:
    return max(math.log(max(side.passes) / min(side.passes)) for side in sides)


def _factor(sides: Sequence[MetricSummary], among: float) -> float:
    """Allows for the figure, among so many, whose few passes agree by luck.

    The chance of that falls as a power of the factor, like the tail of Student's t.
    """
    freedom = sum(len(_runners_up(side)) for side in sides)
    return max(1.0, _MARGIN * math.pow(among, 1 / max(freedom, 3)))
