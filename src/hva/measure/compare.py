"""Compares saved runs with their baselines, host by host and part by part."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from hva.measure.figure_pairs import Pair, figure_pairs
from hva.measure.finding_changes import finding_changes
from hva.measure.machine_changes import Rise, card_changes, counter_rises, version_changes
from hva.measure.noise import DEEPEST_STATE, gain, tolerances
from hva.measure.saved_runs import Key, MetricSummary, count_regressions, folded, position, sweep_readings
from hva.measure.sides import Change, Sides, hosts_of
from hva.measure.status_changes import absent_hosts, status_changes
from hva.model.report import Report

# `~`: no change, and one would have shown. `noisy`: chance could make or hide a change. `?`: the two sides can't be
# compared. `gone` and `new`: only one side has a figure.
Verdict = Literal["better", "worse", "~", "noisy", "?", "gone", "new"]
# A change of exactly the threshold is no change, however the division rounds.
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Row:
    key: Key
    before: MetricSummary | None
    after: MetricSummary | None
    verdict: Verdict
    # The median's change, as a share of the baseline's.
    delta: float | None = None
    note: str = ""
    # The share of its speed that the figure could lose by chance, or without it showing.
    noise: float | None = None


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    statuses: list[Change]
    versions: list[Change]
    # The hosts and cards that have come, gone, moved or been swapped.
    parts: list[Change]
    findings: list[Change]
    counters: list[Rise]
    # The hosts without a baseline of their own, and those that they were compared with.
    new_hosts: list[str]
    baseline_hosts: list[str]
    has_one_host: bool
    # Those that one report pools under `--repeat` count too.
    baseline_runs: int

    @property
    def regressions(self) -> int:
        return count_regressions((row.verdict for row in self.rows), self.statuses, self.parts, self.findings)


def compare(baselines: Sequence[Report], reports: Sequence[Report], threshold: float) -> Comparison:
    """Compares runs with their baselines. `threshold` is a share: 0.1 for 10%."""
    sides = Sides(baselines, reports)
    statuses = status_changes(sides)
    rows = [*_rows(figure_pairs(sides), threshold), *_sweep_rows(sides, threshold)]
    return Comparison(
        rows=sorted(rows, key=lambda row: position(row.key)),
        statuses=statuses,
        versions=version_changes(sides),
        parts=[*absent_hosts(sides), *card_changes(sides)],
        findings=finding_changes(sides, statuses),
        counters=counter_rises(sides),
        new_hosts=sides.new,
        baseline_hosts=list(sides.before.latest),
        has_one_host=sides.has_one_host,
        baseline_runs=_baseline_runs(sides),
    )


def _baseline_runs(sides: Sides) -> int:
    """Returns how many runs the baseline of a host has at most."""
    runs: Counter[str] = Counter()
    for run in sides.before.runs:
        hosts = sides.common.intersection(hosts_of(run)) if sides.common else [""]
        runs.update(dict.fromkeys(hosts, max((entry.runs or 1 for entry in run.report.tests), default=1)))
    return max(runs.values(), default=0)


def _rows(pairs: Sequence[Pair], threshold: float) -> Iterator[Row]:
    both = {key: (before, after) for key, before, after, _, _ in pairs if before and after}
    chance = tolerances({key: sides for key, sides in both.items() if not _obstacle(*sides)}, threshold)
    for key, before, after, note, excused in pairs:
        row = _row(key, before, after, threshold, chance.get(key, 0.0))
        yield replace(row, verdict="?" if excused else row.verdict, note="; ".join(filter(None, (row.note, note))))


def _sweep_rows(sides: Sides, threshold: float) -> Iterator[Row]:
    """Compares the ports that both sides' sweeps have measured. With one sample each, only a large change counts."""
    before, after = (
        folded(each for run in side.runs for each in sweep_readings(run)) for side in (sides.before, sides.after)
    )
    for key in before.keys() & after.keys():
        row = _row(key, before[key], after[key], threshold, DEEPEST_STATE)
        yield row if abs(row.delta or 0) > threshold + _ROUNDING else replace(row, verdict="~")


def _obstacle(before: MetricSummary, after: MetricSummary) -> str:
    """Returns why the two sides can't be compared, or nothing."""
    if before.unit != after.unit:
        return f"it was in {before.unit or 'no unit'}"
    if len(before.one_cpu | after.one_cpu) > 1:
        return "it was timed in another way"
    return before.flaw or after.flaw or ("unknown unit" if after.higher_is_better is None else "")


def _row(key: Key, before: MetricSummary | None, after: MetricSummary | None, threshold: float, chance: float) -> Row:
    if before is None or after is None:
        return Row(key, before, after, "gone" if before else "new")
    delta = after.median / before.median - 1
    if obstacle := _obstacle(before, after):
        return Row(key, before, after, "?", delta if before.unit == after.unit else None, obstacle)
    improved, moved = (delta > 0) == after.higher_is_better, abs(delta) > threshold + _ROUNDING
    shows, note = gain(before, after) * (1 if improved else -1) > chance, ""
    if not (before.passes and after.passes):
        # Without passes, only the samples say how far a figure strays.
        chance = max(chance, _width(before, after))
        overlap = after.low <= before.high and before.low <= after.high
        single = min(before.iters, after.iters) == 1
        shows, note = shows and not overlap, "the bands overlap" if overlap else "a single pass" * single
    noise = -math.expm1(-chance)
    if moved and shows:
        return Row(key, before, after, "better" if improved else "worse", delta, note, noise)
    return Row(key, before, after, "noisy" if moved or noise > threshold else "~", delta, note * moved, noise)


def _width(before: MetricSummary, after: MetricSummary) -> float:
    """Returns how far the median must worsen for the bands to part, as the logarithm of a ratio."""
    upper, lower = (before, after) if after.higher_is_better else (after, before)
    return math.log(upper.median / upper.low) + math.log(lower.high / lower.median)
