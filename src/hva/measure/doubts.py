"""Is a figure good? It is held against its link, its siblings and the settings, and never against a table of models."""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from statistics import median

from hva.measure.ratios import paired_ratio
from hva.model.metric import Metric, Receipt
from hva.model.result import Result
from hva.model.settings import Config
from hva.model.units import MiB, format_size

IMPLAUSIBLE = "measurement-implausible"

# Timers and clock rates may differ by this much.
_ABOVE_LINK = 1.02
# A time that grows by less than this from a size to 1,000 times that, and to at least 64 MiB, is flat.
_FLAT_GROWTH, _FLAT_SPAN, _FLAT_FROM = 1.5, 1000, 64 * MiB
# Figures that depend on the host's CPU differ more between healthy siblings than those that fill a link.
_LOOSE_SIBLING_SHARE = 0.5
_FEWEST_SAMPLES = 3


@dataclass(frozen=True)
class Doubt:
    cause: str
    # Which of the check's results has the metric.
    slot: int
    metric: Metric
    summary: str


def doubts_about(results: Sequence[Result], config: Config) -> list[Doubt]:
    """`results` are one check's, on all its slots."""
    medians: dict[Hashable, list[float]] = {}
    for metric in sorted((metric for result in results for metric in result.metrics), key=lambda each: each.median):
        medians.setdefault(_kind(metric), []).append(metric.median)
    return [
        Doubt(cause, slot, metric, f"{metric.label} is {metric.median:.4g} {metric.unit}, {text}")
        for slot, result in enumerate(results)
        for metric in result.metrics
        for cause, text in (
            *_against_link(metric, config),
            *_against_siblings(metric, medians[_kind(metric)], config),
            *_against_bounds(metric, result.metrics, config),
            *_against_smaller_sizes(metric, result.metrics),
        )
    ]


def share_of_link(metric: Metric) -> str:
    """`83% of PCIe 5 x16`; empty where no physical rate is known."""
    receipt = receipt_of(metric)
    if receipt.link is None or receipt.stand_in or not metric.higher_is_better:
        return ""
    return f"{metric.median / receipt.link.rate:.0%} of {receipt.link.name}"


def receipt_of(metric: Metric) -> Receipt:
    return metric.receipt or Receipt()


def is_named_by(glob: str, metric: Metric, beside: Sequence[Metric]) -> bool:
    """A glob that gives no size means a metric's largest."""
    largest = all((other.size or 0) <= (metric.size or 0) for other in beside if other.name == metric.name)
    return largest if fnmatchcase(metric.name, glob) else fnmatchcase(metric.label, glob)


def bounds_for(metric: Metric, config: Config) -> dict[str, float]:
    return config.floors if metric.higher_is_better else config.ceilings


def _against_link(metric: Metric, config: Config) -> Iterator[tuple[str, str]]:
    receipt = receipt_of(metric)
    if receipt.link and (share := share_of_link(metric)):
        if metric.median > _ABOVE_LINK * receipt.link.rate:
            yield IMPLAUSIBLE, f"{share}, which can carry {receipt.link.rate:g} GB/s"
        elif receipt.saturates and metric.median < config.link_share * (receipt.link.reach or receipt.link.rate):
            yield "slow-for-its-link", share


def _against_siblings(metric: Metric, of_its_kind: list[float], config: Config) -> Iterator[tuple[str, str]]:
    """`of_its_kind` is sorted, and may have a fleet's worth of figures."""
    receipt, others = receipt_of(metric), len(of_its_kind) - 1
    if others and receipt.model and not receipt.stand_in and metric.iters >= _FEWEST_SAMPLES:
        own = bisect_left(of_its_kind, metric.median)
        usual = median(of_its_kind[middle + (middle >= own)] for middle in ((others - 1) // 2, others // 2))
        share = metric.median / usual if metric.higher_is_better else usual / metric.median
        if share < (config.sibling_share if receipt.saturates else min(config.sibling_share, _LOOSE_SIBLING_SHARE)):
            yield "slower-than-siblings", f"against {usual:.4g} on {others} sibling(s)"


def _kind(metric: Metric) -> Hashable:
    receipt = receipt_of(metric)
    return receipt.family or metric.name, receipt.timer, metric.size, metric.unit, receipt.model, receipt.stand_in


def _against_bounds(metric: Metric, beside: Sequence[Metric], config: Config) -> Iterator[tuple[str, str]]:
    """The site's bounds hold on any device, because the site chose them for it."""
    for glob, bound in bounds_for(metric, config).items():
        worse = metric.median < bound if metric.higher_is_better else metric.median > bound
        if worse and is_named_by(glob, metric, beside):
            yield "slower-than-required", f"and the {'floor' if metric.higher_is_better else 'ceiling'} is {bound:g}"
    receipt = receipt_of(metric)
    if receipt.ceiling and not receipt.stand_in:
        interval = paired_ratio(metric.samples, [receipt.ceiling] * len(metric.samples))
        if interval and max(interval.low, metric.min / receipt.ceiling) > 1:
            yield "slower-than-required", f"and the check allows {receipt.ceiling:.4g}"


def _against_smaller_sizes(metric: Metric, beside: Sequence[Metric]) -> Iterator[tuple[str, str]]:
    size = metric.size or 0
    if not metric.higher_is_better or size < _FLAT_FROM:
        return
    times = {other.size: other.size / other.median for other in beside if other.name == metric.name and other.size}
    small = min((each for each in times if each * _FLAT_SPAN <= size), key=times.__getitem__, default=None)
    if small and times[size] < _FLAT_GROWTH * times[small]:
        yield IMPLAUSIBLE, f"so it takes hardly longer than {format_size(small)} does"
