"""Compares saved runs with their baselines."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hva.measure.saved_runs import (
    Change,
    Key,
    MetricSummary,
    count_regressions,
    figures_of,
    in_order,
    status_changes,
    version_changes,
)
from hva.model.report import Report

# `~`: no change shows. `?`: nothing may be concluded. `gone` and `new`: only one side has a figure.
Verdict = Literal["better", "worse", "~", "?", "gone", "new"]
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


@dataclass(frozen=True)
class Comparison:
    rows: list[Row]
    statuses: list[Change]
    versions: list[Change]
    # Those that one report pools under `--repeat` count too.
    baseline_runs: int

    @property
    def regressions(self) -> int:
        return count_regressions((row.verdict for row in self.rows), self.statuses)


def compare(baselines: Sequence[Report], reports: Sequence[Report], threshold: float) -> Comparison:
    """Compares runs with their baselines. `threshold` is a share: 0.1 for 10%."""
    before, after = figures_of(baselines), figures_of(reports)
    rows = [_row(key, before.get(key), after.get(key), threshold) for key in in_order(before.keys() | after.keys())]
    runs = sum(max((entry.runs or 1 for entry in each.tests), default=1) for each in baselines)
    return Comparison(rows, status_changes(baselines, reports), version_changes(baselines, reports), runs)


def _row(key: Key, before: MetricSummary | None, after: MetricSummary | None, threshold: float) -> Row:
    if before is None or after is None:
        return Row(key, before, after, "gone" if before else "new")
    if before.unit != after.unit:
        return Row(key, before, after, "?", note=f"it was in {before.unit or 'no unit'}")
    delta = after.median / before.median - 1
    if shortfall := before.flaw or after.flaw or ("unknown unit" if after.higher_is_better is None else ""):
        return Row(key, before, after, "?", delta, shortfall)
    if abs(delta) <= threshold + _ROUNDING:
        return Row(key, before, after, "~", delta)
    if after.low <= before.high and before.low <= after.high:
        return Row(key, before, after, "~", delta, "the bands overlap")
    note = "a single pass" if min(before.iters, after.iters) == 1 else ""
    return Row(key, before, after, "better" if (delta > 0) == after.higher_is_better else "worse", delta, note)
