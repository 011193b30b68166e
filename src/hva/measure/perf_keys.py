"""A check's flat `perf` keys: `<metric>.<stat>[.<size>]`, and `<metric>.samples[.<size>].<unit>`."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from hva.model.metric import Metric, is_measurement
from hva.model.report import Entry, PerfValue
from hva.model.result import Result
from hva.model.units import format_size, parse_size

_STATS = ("median", "min", "max", "avg", "iters", "unit")
_SIZE = r"(?:\.(?P<size>[0-9]{1,18}(?:B|KiB|MiB|GiB)))?"
_STAT_KEY = re.compile(rf"(?P<name>.+)\.(?P<stat>{'|'.join(_STATS)}){_SIZE}", re.DOTALL)
_SAMPLES_KEY = re.compile(rf"(?P<name>.+)\.(?P<stat>samples){_SIZE}\.(?P<unit>[^.]+)", re.DOTALL)
_size_label = lru_cache(maxsize=256)(format_size)


def with_perf(entry: Entry, *, each_alone: bool = False) -> Entry:
    """Returns the entry with its flat keys. If it didn't pass on every slot, it keeps no number at all.

    But a waived check keeps those of its passes if the slots ran `each_alone`: the run passes, and is compared.
    """
    if not any(result.metrics or result.rerun for result in entry.results):
        return entry
    if entry.waived and each_alone:
        kept = (each if each.outcome == "pass" else _without_metrics(each) for each in entry.results)
        entry = replace(entry, results=tuple(kept))
    elif entry.status != "pass":
        return replace(entry, results=tuple(map(_without_metrics, entry.results)))
    return replace(entry, perf=flatten(named_metrics(entry.results)))


def named_metrics(results: Sequence[Result]) -> Iterator[Metric]:
    """Yields all slots' metrics, under names that tell them apart.

    The lowest rank with data keeps its names and the others get `rank<N>.`; a rank's further GPUs get `gpu<N>.`.
    """
    lowest = min((result.rank for result in results if result.metrics), default=0)
    for result, prefix in zip(results, prefixes(((each.rank, each.device) for each in results), lowest), strict=True):
        yield from (replace(metric, name=prefix + metric.name) for metric in in_order(result.metrics))


def prefixes(slots: Iterable[tuple[int, str]], lowest: int) -> Iterator[str]:
    """Yields the prefix of each rank and device."""
    seen = set()
    for rank, device in slots:
        prefix = "" if rank == lowest else f"rank{rank}."
        yield prefix + re.sub(r"\W", "", device.lower()) + "." if rank in seen else prefix
        seen.add(rank)


def median_key(name: str, size: int | None) -> str:
    return f"{name}.median" if size is None else f"{name}.median.{_size_label(size, '')}"


def contradict_results(entry: Entry) -> bool:
    """Tells whether a flat key has another median than its result, as after an edit of one of them."""
    metrics = named_metrics(entry.results)
    return any(entry.perf.get(median_key(each.name, each.size), each.median) != each.median for each in metrics)


def metrics_of(entry: Entry) -> list[Metric]:
    """Returns the metrics by slot, name and size, with their receipts if the report has those."""
    return list(named_metrics(entry.results)) or parse(entry.perf)


def flatten(metrics: Iterable[Metric]) -> dict[str, PerfValue]:
    perf: dict[str, PerfValue] = {}
    for metric in metrics:
        size = metric.size_label and f".{metric.size_label}"
        perf |= {f"{metric.name}.{stat}{size}": getattr(metric, stat) for stat in _STATS}
        perf[f"{metric.name}.samples{size}.{metric.unit}"] = list(metric.samples)
    return perf


def parse(perf: Mapping[str, PerfValue]) -> list[Metric]:
    """Returns the metrics of any suite's flat keys, by name and size.

    One whose median is missing, zero or no number is left out. A missing band is the median alone.
    """
    groups = _grouped(perf).items()
    return in_order(_metric(name, size, stats) for (name, size), stats in groups if _number(stats, "median"))


def damaged(perf: Mapping[str, PerfValue]) -> set[tuple[str, int | None]]:
    """Returns the name and size of each metric that `parse` has to mend or leave out.

    Its band may be narrower than it was.
    """
    return {key for key, stats in _grouped(perf).items() if not _is_whole(stats)}


def _is_whole(stats: Mapping[str, Any]) -> bool:
    needed = ("median", "iters") if stats.get("iters") == 1 else ("median", "iters", "min", "max")
    samples = stats.get("samples", [1])
    return (
        all(_number(stats, stat) for stat in needed) and bool(samples) and all(is_measurement(s or 0) for s in samples)
    )


def _grouped(perf: Mapping[str, PerfValue]) -> dict[tuple[str, int | None], dict[str, Any]]:
    groups: dict[tuple[str, int | None], dict[str, Any]] = {}
    for key, value in perf.items():
        if match := (_SAMPLES_KEY if isinstance(value, list) else _STAT_KEY).fullmatch(key):
            stats = groups.setdefault((match["name"], parse_size(match["size"]) if match["size"] else None), {})
            stats[match["stat"]] = value
            if match["stat"] == "samples":
                stats.setdefault("unit", match["unit"])
    return groups


def in_order(metrics: Iterable[Metric]) -> list[Metric]:
    return sorted(metrics, key=lambda metric: (metric.name, -1 if metric.size is None else metric.size))


def _metric(name: str, size: int | None, stats: Mapping[str, Any]) -> Metric:
    median, unit = _number(stats, "median"), stats.get("unit")
    samples = tuple(sample for sample in stats.get("samples", ()) if sample and is_measurement(sample))
    return Metric(
        name=name,
        size=size,
        unit=unit if isinstance(unit, str) else "",
        median=median,
        min=_number(stats, "min") or median,
        max=_number(stats, "max") or median,
        avg=_number(stats, "avg") or median,
        iters=int(_number(stats, "iters")) or len(samples) or 1,
        samples=samples,
    )


def _number(stats: Mapping[str, Any], stat: str) -> float:
    """Returns the number, or 0 for anything that is no measurement."""
    value = stats.get(stat)
    return float(value) if isinstance(value, int | float) and abs(value) < 1e300 and is_measurement(value) else 0.0


def _without_metrics(result: Result) -> Result:
    return replace(result, metrics=(), rerun=result.rerun and _without_metrics(result.rerun))
