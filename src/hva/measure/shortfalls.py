"""Judges each figure against its link, its siblings and the settings, and never against a table of models.

A figure that falls short is measured again before it becomes a finding.
"""

from bisect import bisect_left
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from statistics import median

from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.measure.collectives import HEADROOM
from hva.measure.samples import paired_ratio
from hva.model.metric import Metric, Receipt
from hva.model.parts import THE_FABRIC, Part, device_part
from hva.model.report import Entry
from hva.model.result import Finding, Result, Severity
from hva.model.settings import Config, Settings
from hva.model.units import MiB, format_size

IMPLAUSIBLE = "measurement-implausible"

# Timers and clock rates may differ by this much.
_ABOVE_LINK = 1.02
# A time that grows by less than this from a size to 1,000 times that, and to at least 64 MiB, is flat.
_FLAT_GROWTH, _FLAT_SPAN, _FLAT_FROM = 1.5, 1000, 64 * MiB
# Figures that depend on the host's CPU differ more between healthy siblings than those that fill a link.
_LOOSE_SIBLING_SHARE = 0.5
_FEWEST_SAMPLES = 3
# Four standard deviations, as the median absolute deviation estimates them.
_DEVIATIONS = 4 * 1.4826


@dataclass(frozen=True)
class Shortfall:
    cause: str
    # Which of the check's results has the metric.
    slot: int
    metric: Metric
    summary: str


def shortfalls_of(results: Sequence[Result], config: Config) -> list[Shortfall]:
    """Returns the figures that fall short among one check's results, on all its slots."""
    medians: dict[Hashable, list[float]] = {}
    for metric in sorted((metric for result in results for metric in result.metrics), key=lambda each: each.median):
        medians.setdefault(_kind(metric), []).append(metric.median)
    return [
        Shortfall(cause, slot, metric, f"{metric.label} is {metric.median:.4g} {metric.unit}, {text}")
        for slot, result in enumerate(results)
        for metric in result.metrics
        for cause, text in (
            *_against_link(metric, config),
            *_against_siblings(metric, medians[_kind(metric)], config),
            *_against_bounds(metric, result.metrics, config),
            *_against_smaller_sizes(metric, result.metrics),
        )
    ]


def slow_below(usual: float, share: float, spread: float = 0.0) -> float:
    """Returns the rate below which a device is slower than its siblings, whose median is `usual`.

    `spread` is their median absolute deviation. It lowers the limit, but only so far: where half of the siblings are
    slow, the spread is the gap itself, and must not hide it.
    """
    return min(share * usual, max(usual - _DEVIATIONS * spread, share**2 * usual))


def share_of_link(metric: Metric) -> str:
    """Returns text such as `83% of PCIe 5 x16`, or nothing where no physical rate is known."""
    receipt = receipt_of(metric)
    if receipt.link is None or receipt.stand_in or not metric.higher_is_better:
        return ""
    return f"{metric.median / receipt.link.rate:.0%} of {receipt.link.name}"


def receipt_of(metric: Metric) -> Receipt:
    return metric.receipt or Receipt()


def is_named_by(glob: str, metric: Metric, beside: Sequence[Metric]) -> bool:
    """Tells whether a glob names the metric. A glob that gives no size means a metric's largest.

    A collective's metric also answers to its name behind its span, such as `cluster.busbw`.
    """
    largest = all((other.size or 0) <= (metric.size or 0) for other in beside if other.name == metric.name)
    span = receipt_of(metric).span
    prefixes = ("", f"{span}.") if span else ("",)
    if any(fnmatchcase(prefix + metric.name, glob) for prefix in prefixes):
        return largest
    return any(fnmatchcase(prefix + metric.label, glob) for prefix in prefixes)


def bounds_for(metric: Metric, config: Config) -> dict[str, float]:
    return config.floors if metric.higher_is_better else config.ceilings


def _against_link(metric: Metric, config: Config) -> Iterator[tuple[str, str]]:
    receipt = receipt_of(metric)
    if receipt.link and (share := share_of_link(metric)):
        if metric.median > (HEADROOM if receipt.span else _ABOVE_LINK) * receipt.link.rate:
            yield IMPLAUSIBLE, f"{share}, which can carry {receipt.link.rate:g} GB/s"
        elif receipt.saturates and metric.median < config.link_share * (receipt.link.reach or receipt.link.rate):
            yield "slow-for-its-link", share


def _against_siblings(metric: Metric, of_its_kind: list[float], config: Config) -> Iterator[tuple[str, str]]:
    """Compares a figure with its siblings'. `of_its_kind` is sorted, and may have a fleet's worth of figures."""
    receipt, others = receipt_of(metric), len(of_its_kind) - 1
    settled = receipt.summary or metric.iters >= _FEWEST_SAMPLES
    if others and receipt.model and not receipt.stand_in and settled:
        own = bisect_left(of_its_kind, metric.median)
        usual = median(of_its_kind[middle + (middle >= own)] for middle in ((others - 1) // 2, others // 2))
        share = metric.median / usual if metric.higher_is_better else usual / metric.median
        allowed = config.sibling_share if receipt.saturates else min(config.sibling_share, _LOOSE_SIBLING_SHARE)
        if share < slow_below(1.0, allowed):
            yield "slower-than-siblings", f"against {usual:.4g} on {others} sibling(s)"


def _kind(metric: Metric) -> Hashable:
    receipt = receipt_of(metric)
    return receipt.family or metric.name, receipt.timer, metric.size, metric.unit, receipt.model, receipt.stand_in


def _against_bounds(metric: Metric, beside: Sequence[Metric], config: Config) -> Iterator[tuple[str, str]]:
    """Compares a figure with its floor or ceiling.

    The site's bounds hold on any device, because the site chose them for it.
    """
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
    # Among many hosts, a ring's steps can take longer than its data at any size.
    if not metric.higher_is_better or size < _FLAT_FROM or receipt_of(metric).span == "cluster":
        return
    times = {other.size: other.size / other.median for other in beside if other.name == metric.name and other.size}
    small = min((each for each in times if each * _FLAT_SPAN <= size), key=times.__getitem__, default=None)
    if small and times[size] < _FLAT_GROWTH * times[small]:
        yield IMPLAUSIBLE, f"so it takes hardly longer than {format_size(small)} does"


_MISSING = "measurement-missing"


def to_measure_again(results: Sequence[Result], config: Config) -> dict[int, set[str]]:
    """Returns the labels of the figures that fall short, by the position of their result."""
    labels: dict[int, set[str]] = {}
    for shortfall in shortfalls_of(results, config):
        if shortfall.cause != IMPLAUSIBLE:
            labels.setdefault(shortfall.slot, set()).add(shortfall.metric.label)
    return labels


def best_of_two(first: Result, second: Result, labels: set[str]) -> Result:
    """Returns the first result, with the better of two runs for each figure in `labels`. Noise only slows a run."""
    timings = set(map(_timing_of, labels))
    again = {metric.label: metric for metric in second.metrics if _timing_of(metric.label) in timings}
    return replace(first, metrics=tuple(_better(metric, again.get(metric.label)) for metric in first.metrics))


def _timing_of(label: str) -> str:
    """Returns one label for a collective's two bandwidths, which come from the same times and stay together."""
    return label.replace("algbw", "busbw")


def _better(first: Metric, second: Metric | None) -> Metric:
    if second is None:
        return first
    worse, better = sorted((first, second), key=lambda metric: metric.median, reverse=not first.higher_is_better)
    return replace(better, receipt=replace(receipt_of(better), other_median=worse.median))


def speed_findings(entries: Sequence[Entry], hosts: Mapping[int, str], settings: Settings) -> list[Finding]:
    """Returns the findings about speed.

    A figure that falls short warns, or under `--gate-perf` fails. `hosts` names each rank's host.
    """
    if not settings.measuring:
        return []
    complaints = [(each, False) for each in _complaints(entries, hosts, settings)] + [
        *_missing(entries, hosts, settings)
    ]
    return [
        replace(finding(cause, part, summary, "observed", severity=_severity(gates or settings.gate_perf)), checks=ids)
        for (cause, part, summary, ids), gates in complaints
    ]


def _severity(gates: bool) -> Severity:
    return "error" if gates else "warning"


_Complaint = tuple[str, Part, str, tuple[str, ...]]


def _complaints(entries: Sequence[Entry], hosts: Mapping[int, str], settings: Settings) -> Iterator[_Complaint]:
    """Yields a complaint for each part and cause, which gives the first figure and counts the others."""
    found: dict[tuple[str, Part], list[tuple[str, str]]] = {}
    for entry in entries:
        for shortfall in shortfalls_of(entry.results, settings.config):
            receipt = receipt_of(shortfall.metric)
            part = _part_of(receipt, hosts[entry.results[shortfall.slot].rank])
            twice = f" ({receipt.other_median:.4g} in another run)" if receipt.other_median else ""
            found.setdefault((shortfall.cause, part), []).append((entry.id, shortfall.summary + twice))
    for (cause, part), seen in found.items():
        more = f"; and {len(seen) - 1} more" if seen[1:] else ""
        yield cause, part, seen[0][1] + more, tuple(dict.fromkeys(check for check, _ in seen))


def _part_of(receipt: Receipt, host: str) -> Part:
    """Returns the part that a figure speaks of. A collective's doesn't tell which of its ranks is slow."""
    if receipt.span == "cluster":
        return THE_FABRIC
    return Part("host", host) if receipt.span else device_part(host, receipt.device)


def _missing(
    entries: Sequence[Entry], hosts: Mapping[int, str], settings: Settings
) -> Iterator[tuple[_Complaint, bool]]:
    """Yields each missing measurement, and whether it fails the gate. A figure must not pass by being absent.

    A settings file serves many runs, so a bound of its that a filter or the quick level leaves out only warns.
    """
    config, results = settings.config, [(entry, result) for entry in entries for result in entry.results]
    whole, bounded = not settings.filtered and settings.level != "quick", set[str]()
    for name, bounds, better in (("floors", config.floors, "higher"), ("ceilings", config.ceilings, "lower")):
        for glob in bounds:
            checks = {
                entry.id
                for entry, result in results
                for metric in result.metrics
                if bounds_for(metric, config) is bounds and is_named_by(glob, metric, result.metrics)
            }
            bounded |= checks
            if not checks:
                gates = whole or f"{name}.{glob}" in settings.typed_bounds
                yield (
                    (
                        _MISSING,
                        Part("run", device=f"{name}.{glob}"),
                        f"this run has no such metric in which {better} is better",
                        (),
                    ),
                    gates,
                )
    measured = any(result.metrics for _, result in results)
    for entry, result in results:
        for reason in result.withheld if settings.gate_perf or entry.id in bounded or not measured else ():
            yield (_MISSING, device_part(hosts[result.rank], result.device), reason, (entry.id,)), True
    if (whole or settings.gate_perf) and not measured and not any(result.withheld for _, result in results):
        flag = "--gate-perf" if settings.gate_perf else f"--kind {settings.kind}"
        yield (_MISSING, Part("run", device=flag), "no check of this run measured anything", ()), True
