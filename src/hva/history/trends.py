"""Finds the series that have fallen and stayed down, among very many that have only noise.

A series is a row of logarithms in which lower is worse. Its running median of three is fitted with one step, or with
one bend into a steady decline. The fall counts if it is large, and beyond what noise gives in any of all the series.
"""

import math
from collections.abc import Iterator
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Numbers = NDArray[np.int64]

# So many points make a level: one or two bad runs are no trend.
LEVEL = 3
FEWEST_POINTS = LEVEL + 1
LEAST_LOSS = 0.05
# The chance that noise names any series at all, were it normal.
_FALSE_ALARMS = 0.01
# The margin for parts that are noisier than most. benchmarks/history.py measures what it costs and what it prevents.
_UNEVEN_NOISE = 1.4
# The further margin for a series too short for two levels, whose own noise can't be told from a fall.
_FEW_POINTS = 2
# So many series have a median that one or two bad parts don't move.
FEWEST_PEERS = 5
# The deviation of normal noise, over the median of its absolute values.
_MAD = 1.4826


class Fall(NamedTuple):
    row: int
    # The first point that is lower.
    onset: int
    gradual: bool

    def levels(self, values: Floats) -> tuple[Floats, Floats]:
        """Returns the points before the fall, and those that show where it has led."""
        level = _level(values)
        return values[: max(self.onset, level)], values[-level if self.gradual else self.onset :]

    def depth(self, values: Floats) -> float:
        before, after = self.levels(values)
        return float(np.median(before) - max(np.median(after), np.median(values[-_level(values) :])))

    def ends(self, values: Floats) -> tuple[float, float]:
        """Returns the figure before the fall, and now. A decline's levels would understate it."""
        before = float(np.median(self.levels(values)[0]))
        now = before - self.depth(values)
        if not self.gradual:
            return before, now
        smooth = _running_median(values[None])[0]
        return max(before, float(np.median(smooth[: self.onset]))), min(now, float(smooth[-1]))


def _level(values: Floats) -> int:
    return min(LEVEL, len(values) // 2)


def is_large(depth: float) -> bool:
    return 1 - math.exp(-depth) >= LEAST_LOSS if depth > 0 else False


def noise_of(rows: Floats) -> Floats:
    """Estimates each row's deviation from its successive differences, which a step or a slope hardly touches."""
    steps = np.diff(rows)
    spread: Floats = np.median(np.abs(steps - np.median(steps, axis=1, keepdims=True)), axis=1)
    return spread * _MAD / math.sqrt(2)


def falls(rows: Floats, among: int, usual_noise: float, noise_points: int) -> Iterator[Fall]:
    """Yields the falls in rows of one length.

    `among` counts all the series that are looked at, and `noise_points` the points that gave the usual noise.
    """
    length = rows.shape[1]
    shapes, onsets, gradual = _shapes(length)
    fits = _running_median(rows) @ shapes.T
    normal = -NormalDist().inv_cdf(_FALSE_ALARMS / among)
    # From few points the noise may come out too low. This is close to Student's quantile.
    freedom = max(length - 3, noise_points / 3)
    quantile = max(_UNEVEN_NOISE * normal, math.sqrt(freedom * math.expm1(normal**2 / freedom)))
    quantile *= _FEW_POINTS if length < 2 * LEVEL else 1
    for row in np.flatnonzero(-fits.min(axis=1) > max(quantile * usual_noise, LEAST_LOSS / 2)):
        values, best = rows[row], fits[row].argmin()
        fall, fit = Fall(int(row), int(onsets[best]), bool(gradual[best])), fits[row, best]
        depth = fall.depth(values)
        halfway = np.median(fall.levels(values)[0]) - depth / 2
        stays_down = length - fall.onset >= LEVEL and values[-_level(values) :].max() < halfway
        # A series' own scatter is too uncertain to go by alone.
        noise = math.hypot(usual_noise, max(usual_noise, _scatter(values - fit * shapes[best]))) / math.sqrt(2)
        if is_large(depth) and stays_down and -max(fit, values @ shapes[best]) > quantile * noise:
            yield fall


def _scatter(residuals: Floats) -> float:
    """Returns their deviation, without the worst tenth. Of normal noise that leaves four fifths of it."""
    squares = np.sort((residuals - np.median(residuals)) ** 2)[: len(residuals) * 9 // 10]
    return math.sqrt(squares.sum() / (len(squares) - 1)) / 0.8


def _running_median(rows: Floats) -> Floats:
    """Removes single outliers, and keeps steps and slopes. The ends follow Tukey's rule."""
    inner = np.median([rows[:, :-2], rows[:, 1:-1], rows[:, 2:]], axis=0)
    first = np.median([rows[:, 0], inner[:, 0], 3 * inner[:, 0] - 2 * inner[:, 1]], axis=0)
    last = np.median([rows[:, -1], inner[:, -1], 3 * inner[:, -1] - 2 * inner[:, -2]], axis=0)
    return np.column_stack([first, inner, last])


def _shapes(length: int) -> tuple[Floats, Numbers, NDArray[np.bool_]]:
    """Returns each step and each bend as a row of mean 0 and norm 1, where it begins, and whether it is a bend."""
    steps, bends = np.arange(LEVEL - 1, length - 1), np.arange(1, max(length - LEVEL, 2))
    points = np.arange(length)
    shapes = np.vstack([points >= steps[:, None], np.maximum(points - bends[:, None] + 1, 0)]).astype(float)
    shapes -= shapes.mean(axis=1, keepdims=True)
    onsets = np.concatenate([steps, bends])
    return shapes / np.linalg.norm(shapes, axis=1, keepdims=True), onsets, np.arange(len(onsets)) >= len(steps)


def medians_by(groups: Numbers, values: Floats) -> Floats:
    """Returns the median of each group. Every number up to the highest must have a value."""
    ordered = values[np.lexsort((values, groups))]
    counts = np.bincount(groups)
    starts = np.cumsum(counts) - counts
    medians: Floats = (ordered[starts + (counts - 1) // 2] + ordered[starts + counts // 2]) / 2
    return medians


def common_course(series: Numbers, periods: Numbers, values: Floats) -> tuple[Floats, NDArray[np.bool_]]:
    """Returns what all series share in each period, by median polish, and the periods that have enough of them."""
    crowded = np.bincount(periods) >= FEWEST_PEERS
    course = np.zeros(len(crowded))
    for _ in range(2 if crowded.any() else 0):
        own = medians_by(series, values - course[periods])
        course = medians_by(periods, values - own[series])
        course = np.interp(np.arange(len(course)), np.flatnonzero(crowded), course[crowded])
    return course, crowded
