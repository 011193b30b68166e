"""The figures of saved reports, folded over runs."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import median
from typing import NamedTuple

from msgspec.structs import replace

from hva.measure import perf_keys
from hva.measure.by_part import Parts
from hva.measure.sides import Change
from hva.model.metric import Metric
from hva.model.parts import Part
from hva.model.report import Entry, Report

_SPIKE = 1.5
_ODD = 3
_FEWEST_LIKE_CHECKS = 3


class Key(NamedTuple):
    """The key that joins rows."""

    check: str
    metric: str
    size: int | None
    # None where the metric's name has its rank's and its GPU's prefix instead.
    part: Part | None = None
    # Counts the ranks that measured the same on one part.
    turn: int = 0

    @property
    def host(self) -> str:
        return self.part.host if self.part else ""


class Reading(NamedTuple):
    """One run's figure."""

    key: Key
    metric: Metric
    damaged: bool = False


@dataclass(frozen=True)
class MetricSummary:
    """The median of the runs' medians, and a band from their lowest sample to their highest."""

    unit: str
    higher_is_better: bool | None
    median: float
    low: float
    high: float
    iters: int
    # Why nothing may be concluded from it.
    flaw: str = ""
    # The median of each pass of each run. Empty unless a run has recorded several.
    passes: tuple[float, ...] = ()
    saturates: bool = False
    # Whether a CPU device's threads were kept on one CPU, in each run that has a receipt.
    one_cpu: frozenset[bool] = frozenset()


def figures_of(reports: Sequence[Report]) -> dict[Key, MetricSummary]:
    """Folds the figures of runs that had the same ranks, under the names of their flat keys."""
    return folded(reading for report in reports for entry in report.tests for reading in _flat_readings(entry))


def figures_by_part(runs: Iterable[Parts]) -> dict[Key, MetricSummary]:
    """Folds the figures of each part, those of a sweep among them."""
    return folded(reading for run in runs for reading in (*readings(run), *sweep_readings(run)))


def readings(run: Parts) -> Iterator[Reading]:
    """Yields the figures of a run's checks, each host's in the order of its ranks and GPUs."""
    for entry in (entry for entry in run.report.tests if entry.perf):
        flat = {(each.key.metric, each.key.size): each for each in _flat_readings(entry)}
        turns: Counter[Key] = Counter()
        for part, _, metric, flat_name in run.figures(entry):
            if reading := flat.get((flat_name, metric.size)):
                key = Key(entry.id, metric.name, metric.size, part)
                yield reading._replace(key=key._replace(turn=turns[key]))
                turns[key] += 1


def sweep_readings(run: Parts) -> Iterator[Reading]:
    return (Reading(Key(each.check, each.metric.name, None, each.part), each.metric) for each in run.sweep_figures())


def _flat_readings(entry: Entry) -> Iterator[Reading]:
    if not entry.perf:
        return
    damaged = perf_keys.damaged(entry.perf)
    whole = {(metric.name, metric.size): metric for metric in perf_keys.named_metrics(entry.results)}
    for flat in perf_keys.parse(entry.perf):
        name = flat.name, flat.size
        yield Reading(Key(entry.id, *name), _with_passes(flat, whole.get(name)), name in damaged)


def folded(found: Iterable[Reading]) -> dict[Key, MetricSummary]:
    """Folds the readings of each key. A run with damaged samples is shown only where there is no sound one."""
    sound: dict[Key, list[Metric]] = {}
    mended: dict[Key, list[Metric]] = {}
    for key, metric, damaged in found:
        (mended if damaged else sound).setdefault(key, []).append(metric)
    return {key: _fold(sound.get(key) or mended[key], key not in sound) for key in in_order({*sound, *mended})}


def _with_passes(flat: Metric, whole: Metric | None) -> Metric:
    """Adds what only hva's own results hold, but no passes that don't fit the samples."""
    if whole is None:
        return flat
    fit = whole.passes[1:] and min(whole.passes) > 0 and sum(whole.passes) == len(flat.samples)
    return replace(flat, passes=whole.passes if fit else (), receipt=whole.receipt)


def _fold(runs: Sequence[Metric], damaged: bool) -> MetricSummary:
    mixed, has_passes = len({run.unit for run in runs}) > 1, any(run.passes for run in runs)
    # A single pass has no band, whatever its report says.
    ends = [end for run in runs for end in ((run.min, run.median, run.max) if run.iters > 1 else (run.median,))]
    return MetricSummary(
        unit=runs[0].unit,
        higher_is_better=runs[0].higher_is_better,
        median=median(run.median for run in runs),
        low=min(ends),
        high=max(ends),
        iters=sum(run.iters for run in runs),
        flaw="the units differ" if mixed else "samples are NaN, zero or missing" if damaged else "",
        passes=tuple(each for run in runs for each in _medians_of_passes(run)) if has_passes else (),
        saturates=any(run.receipt and run.receipt.saturates for run in runs),
        one_cpu=frozenset(run.receipt.one_cpu for run in runs if run.receipt),
    )


def _medians_of_passes(run: Metric) -> list[float]:
    samples = iter(run.samples)
    return [median(islice(samples, count)) for count in run.passes] or [run.median]


def in_order(unordered: Iterable[Key]) -> list[Key]:
    return sorted(unordered, key=position)


def position(key: Key) -> tuple[str, str, int, str, int]:
    return key.check, key.metric, -1 if key.size is None else key.size, str(key.part or ""), key.turn


def anomalies(figures: dict[Key, MetricSummary]) -> dict[Key, list[str]]:
    """Returns what looks odd in each figure: by itself, and beside other checks' figures of the same on its part."""
    alike: dict[object, list[float]] = {}
    for key, figure in figures.items():
        alike.setdefault((key._replace(check=""), figure.unit), []).append(figure.median)
    found = {}
    for key, figure in figures.items():
        found[key] = notes = [figure.flaw] if figure.flaw else []
        if (spike := figure.high / figure.median) >= _SPIKE:
            notes.append(f"max is {spike:.1f}x the median")
        medians = alike[key._replace(check=""), figure.unit]
        share = figure.median / median(medians)
        if len(medians) >= _FEWEST_LIKE_CHECKS and not 1 / _ODD < share < _ODD:
            notes.append(f"{share:.2g}x the median of {len(medians)} checks")
    return found


def count_regressions(verdicts: Iterable[str], *changes: Iterable[Change]) -> int:
    """Counts the figures that are worse or have vanished, and once each check or cause that is a regression."""
    subjects = sum(len({change.subject for change in some if change.regression}) for some in changes)
    return sum(verdict in ("worse", "gone") for verdict in verdicts) + subjects
