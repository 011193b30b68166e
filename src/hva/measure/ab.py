"""Compares two environments from runs that were made in pairs."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal

from hva.measure.machine_changes import version_changes
from hva.measure.samples import PairedRatio, paired_ratio
from hva.measure.saved_runs import Key, MetricSummary, count_regressions, figures_of, in_order
from hva.measure.sides import Change, Sides
from hva.measure.status_changes import status_changes
from hva.model.report import Report

# Of B against A. `?`: the unit is unknown. `gone` and `new`: only A, or only B, ever had a figure.
Verdict = Literal["better", "worse", "same", "inconclusive", "?", "gone", "new"]


@dataclass(frozen=True)
class Row:
    key: Key
    unit: str
    # Each arm's median over its runs.
    a: float | None
    b: float | None
    # B over A.
    ratio: PairedRatio | None
    verdict: Verdict


@dataclass(frozen=True)
class Outcome:
    rows: list[Row]
    statuses: list[Change]
    versions: list[Change]
    # The shared libraries that each arm's measuring processes had mapped.
    libraries: tuple[set[str], set[str]]
    has_one_host: bool

    @property
    def regressions(self) -> int:
        return count_regressions((row.verdict for row in self.rows), self.statuses)


def compare_arms(a: Sequence[Report], b: Sequence[Report], threshold: float) -> Outcome:
    """Compares two arms. The n-th reports of the two arms are a pair. `threshold` is a share: 0.02 for 2%."""
    runs_a, runs_b = ([figures_of([report]) for report in arm] for arm in (a, b))
    rows = [
        _row(key, [run.get(key) for run in runs_a], [run.get(key) for run in runs_b], threshold)
        for key in in_order({key for run in (*runs_a, *runs_b) for key in run})
    ]
    sides, libraries = Sides(a, b), (_libraries(a), _libraries(b))
    return Outcome(rows, status_changes(sides), version_changes(sides), libraries, sides.has_one_host)


def judge(ratio: PairedRatio | None, higher_is_better: bool, threshold: float) -> Verdict:
    """Judges a ratio. Only an interval that lies wholly beyond the threshold, or wholly within it, gives a verdict."""
    if ratio and (ratio.low > 1 + threshold or ratio.high < 1 - threshold):
        return "better" if (ratio.median > 1) == higher_is_better else "worse"
    return "same" if ratio and ratio.low >= 1 - threshold and ratio.high <= 1 + threshold else "inconclusive"


def _row(key: Key, a: Sequence[MetricSummary | None], b: Sequence[MetricSummary | None], threshold: float) -> Row:
    first = next(figure for figure in (*a, *b) if figure)
    # A zero is no measurement, and so leaves its pair out.
    values_a, values_b = (
        [each.median if each and each.unit == first.unit and not each.flaw else 0.0 for each in arm] for arm in (a, b)
    )
    ratio = paired_ratio(values_b, values_a)
    verdict: Verdict
    if not (any(a) and any(b)):
        verdict = "gone" if any(a) else "new"
    else:
        verdict = "?" if first.higher_is_better is None else judge(ratio, first.higher_is_better, threshold)
    return Row(key, first.unit, _typical(values_a), _typical(values_b), ratio, verdict)


def _typical(values: Sequence[float]) -> float | None:
    return median(filter(None, values)) if any(values) else None


def _libraries(reports: Sequence[Report]) -> set[str]:
    return {path for report in reports for path in report.libraries}
