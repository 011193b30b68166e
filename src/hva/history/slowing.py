"""Finds the parts that have become slower than they were and than their peers' course, and what all have lost."""

import math
from collections import Counter, defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from hva.history import trends
from hva.history.digest import Quantity
from hva.history.folding import Group, folded, likeliest, shared_changes
from hva.history.ledger import Column, Ledger
from hva.history.tracks import Timeline
from hva.history.trends import Fall, Floats, Numbers
from hva.model.history import Point, Scope, Slowing
from hva.model.units import format_size

_DAY_S = 86400
# The fit's cost grows with the square of this. Older points are left out.
_MOST_POINTS = 400


class _Found(NamedTuple):
    quantity: Quantity
    group: Group
    fall: Fall
    runs: Numbers
    values: Floats
    # The peers' course, if there are enough of them.
    course: Floats | None = None


class Drift:
    """Judges all the figures in a ledger."""

    def __init__(self, ledger: Ledger, timeline: Timeline) -> None:
        self._timeline = timeline
        self._positions = np.array(timeline.positions)
        self._seconds = np.array([run.source.time.timestamp() for run in timeline.runs])
        self._places = list(ledger.places)
        self._groups: dict[Group, int] = {}
        # The group of each place whose parts never changed, or -1.
        self._settled = np.array(
            [
                -1 if any(timeline.tenants_of(part)[1:] for part in place) else self._group_at(number, 0)
                for number, place in enumerate(self._places)
            ],
            dtype=np.int64,
        )
        self._quantities = len(ledger.figures)
        self._among = sum(len(set(column.places)) for column in ledger.figures.values())
        self.series = self.short_series = 0
        self._of_parts: list[_Found] = []
        self._of_fleets: list[_Found] = []
        for quantity, column in ledger.figures.items():
            values = np.array(column.values, dtype=float)
            long = self._judge(quantity, *self._points(quantity, column, values))
            self.series += int(long.sum())
            self.short_series += int((~long).sum())
            # Nothing tells which of two copies was edited, so a loss in either counts.
            if column.restated:
                values[list(column.restated)] = list(column.restated.values())
                self._judge(quantity, *self._points(quantity, column, values))

    def slowing_parts(self) -> list[Slowing]:
        """Returns a line for each part or fleet, with the figure that shows its loss best."""
        counts = Counter(track for found in self._of_parts for track in found.group)
        by_owner: dict[tuple[Scope, Group, str], list[_Found]] = defaultdict(list)
        for found in self._of_fleets:
            by_owner["fleet", self._widest(found), found.quantity.stand_in].append(found)
        for found in self._of_parts:
            owner = likeliest(found.group, counts)
            by_owner["together" if owner[1:] else "part", owner, found.quantity.stand_in].append(found)
        lines = []
        for (scope, owner, _), all_found in by_owner.items():
            first, *others = sorted(all_found, key=lambda each: (not each.quantity.higher_is_better, -_depth(each)))
            line = self._line(scope, first.group if scope == "fleet" else owner, first)
            labels = dict.fromkeys(_label(each.quantity) for each in others)
            lines.append(replace(line, others=tuple(label for label in labels if label != line.metric)))
        lines.sort(key=lambda each: (each.scope != "fleet", all(part.gone_after for part in each.parts), -each.loss))
        return folded(folded(lines, _after_the_same_change), _on_the_same_host)

    def _widest(self, found: _Found) -> Group:
        """Returns a key that is the same for the fleet's falls that are of one kind of part, and began together."""

        def kind(each: _Found) -> Hashable:
            return each.group[0].place.kind, each.runs[each.fall.onset]

        return next(each.group for each in self._of_fleets if kind(each) == kind(found))

    def _group_at(self, place: int, run: int) -> int:
        group = tuple(self._timeline.track_at(part, run) for part in self._places[place])
        return self._groups.setdefault(group, len(self._groups))

    def _points(self, quantity: Quantity, column: Column, values: Floats) -> tuple[Numbers, Numbers, Floats]:
        """Returns groups, runs and logarithms, in that order. Of a card's ports or partitions, the slowest counts."""
        valid = (values > 1e-30) & (values < 1e30)
        runs, places = self._positions[column.runs[valid]], np.array(column.places)[valid]
        logs = np.log(values[valid]) * (1 if quantity.higher_is_better else -1)
        groups = self._settled[places]
        for index in np.flatnonzero(groups < 0):
            groups[index] = self._group_at(places[index], runs[index])
        order = np.lexsort((logs, runs, groups))
        order = order[(np.diff(groups[order], prepend=-1) != 0) | (np.diff(runs[order], prepend=-1) != 0)]
        return groups[order], runs[order], logs[order]

    def _judge(self, quantity: Quantity, groups: Numbers, runs: Numbers, values: Floats) -> NDArray[np.bool_]:
        """Keeps the falls of a quantity. Returns which of its series were long enough."""
        numbers, starts, series, counts = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
        long = counts >= trends.FEWEST_POINTS
        if not long.any():
            return long
        owners = list(self._groups)
        periods = self._periods(series, runs)
        course, crowded = trends.common_course(series, periods, values)
        own = values - course[periods]
        lengths = np.minimum(counts, _MOST_POINTS)
        tables = [
            (rows, (starts + counts)[rows, None] + np.arange(-length, 0))
            for length in np.unique(lengths[long])
            for rows in [np.flatnonzero(lengths == length)]
        ]
        noise = float(np.median(np.concatenate([trends.noise_of(own[table]) for _, table in tables])))
        for rows, table in tables:
            for fall in trends.falls(own[table], self._among, noise, int(lengths[long].sum())):
                points = table[fall.row]
                # A part that only missed its peers' gain is as fast as it was.
                if trends.is_large(fall.depth(values[points])):
                    peers = course[periods[points]] if crowded.any() else None
                    owner = owners[numbers[rows[fall.row]]]
                    self._of_parts.append(_Found(quantity, owner, fall, runs[points], values[points], peers))
        shown = np.flatnonzero(crowded)[-_MOST_POINTS:]
        if len(shown) < trends.FEWEST_POINTS:
            return long
        row = course[None, shown]
        for fall in trends.falls(row, self._quantities, trends.noise_of(row)[0], len(shown)):
            last_runs = np.zeros(len(course), dtype=np.int64)
            np.maximum.at(last_runs, periods, runs)
            fallen = np.unique(groups[periods >= shown[fall.onset]])
            fleet = tuple(dict.fromkeys(track for number in fallen for track in owners[number]))
            self._of_fleets.append(_Found(quantity, fleet, fall, last_runs[shown], course[shown] + np.median(own)))
        return long

    def _periods(self, series: Numbers, runs: Numbers) -> Numbers:
        """Numbers the points that are compared with each other: those of a day, and of its first, second, ... run.

        Each host may have its own report, so a run is too narrow.
        """
        days, index = (self._seconds[runs] // _DAY_S).astype(np.int64), np.arange(len(runs))
        is_first = (np.diff(days, prepend=days[0] - 1) != 0) | (np.diff(series, prepend=-1) != 0)
        turns = index - np.maximum.accumulate(index * is_first)
        return np.unique(days * len(runs) + turns, return_inverse=True)[1]

    def _line(self, scope: Scope, owner: Group, found: _Found) -> Slowing:
        quantity, _, fall, runs, values, course = found
        timeline, sign = self._timeline, 1 if quantity.higher_is_better else -1
        before, now = fall.ends(values)
        # What its peers have lost too has a line of its own.
        own = values if course is None else min(values, values - course, key=fall.depth)
        own_before, own_now = fall.ends(own)
        weekly_loss = None
        if fall.gradual:
            weeks = self._seconds[runs[fall.onset - 1 :]] / (7 * _DAY_S)
            slope = _median_slope(weeks, own[fall.onset - 1 :]) if weeks[-1] - weeks[0] >= 1 else 0
            weekly_loss = round(-math.expm1(slope), 4) if slope < 0 else None
        # Noise blurs where a decline begins.
        first, last = max(fall.onset - 1 - fall.gradual, 0), fall.onset + fall.gradual
        changes = [timeline.changes(track, int(runs[first]), int(runs[last])) for track in owner]

        def points(logs: Floats) -> tuple[Point, ...]:
            return tuple((timeline.time(run), _plain(sign * log)) for run, log in zip(runs, logs, strict=True))

        parts = tuple(map(timeline.subject, owner))
        return Slowing(
            scope=scope,
            parts=(scope == "fleet" and tuple(part for part in parts if not part.gone_after)) or parts,
            since=timeline.time(runs[fall.onset]),
            changes=shared_changes(changes),
            check=quantity.check,
            metric=_label(quantity),
            unit=quantity.unit,
            stand_in=quantity.stand_in,
            shape="gradual" if fall.gradual else "step",
            before=_plain(sign * before),
            now=_plain(sign * now),
            loss=round(-math.expm1(own_now - own_before), 4),
            weekly_loss=weekly_loss,
            points=points(values),
            expected=() if course is None else points(course + np.median((values - course)[: fall.onset])),
        )


def _median_slope(times: Floats, values: Floats) -> float:
    """Returns Theil and Sen's slope."""
    spans, rises = times[:, None] - times, values[:, None] - values
    return float(np.median(rises[spans > 0] / spans[spans > 0]))


def _depth(found: _Found) -> float:
    return found.fall.depth(found.values)


def _plain(log: float) -> float:
    return float(f"{math.exp(log):.6g}")


def _label(quantity: Quantity) -> str:
    return quantity.name + ("" if quantity.size is None else f".{format_size(quantity.size, '')}")


def _after_the_same_change(line: Slowing) -> Hashable:
    changes = frozenset((change.what, change.after) for change in line.changes)
    return (changes, line.parts[0].kind, line.stand_in) if changes and line.shape == "step" else None


def _on_the_same_host(line: Slowing) -> Hashable:
    return line.parts[0].host, line.parts[0].kind, line.stand_in
