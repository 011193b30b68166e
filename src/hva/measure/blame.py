"""From doubts to findings: a figure that falls short is measured again first."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.measure.doubts import IMPLAUSIBLE, bounds_for, doubts_about, is_named_by, receipt_of
from hva.model.metric import Metric
from hva.model.parts import Part, device_part
from hva.model.report import Entry
from hva.model.result import Finding, Result, Severity
from hva.model.settings import Config, Settings

_MISSING = "measurement-missing"


def to_measure_again(results: Sequence[Result], config: Config) -> dict[int, set[str]]:
    """The labels of the figures that fall short, by the position of their result."""
    labels: dict[int, set[str]] = {}
    for doubt in doubts_about(results, config):
        if doubt.cause != IMPLAUSIBLE:
            labels.setdefault(doubt.slot, set()).add(doubt.metric.label)
    return labels


def with_second_opinion(first: Result, second: Result, labels: set[str]) -> Result:
    """Noise only ever slows a run, so each of these figures is the better of the two. The others stay the first's."""
    again = {metric.label: metric for metric in second.metrics if metric.label in labels}
    return replace(first, metrics=tuple(_better(metric, again.get(metric.label)) for metric in first.metrics))


def _better(first: Metric, second: Metric | None) -> Metric:
    if second is None:
        return first
    worse, better = sorted((first, second), key=lambda metric: metric.median, reverse=not first.higher_is_better)
    return replace(better, receipt=replace(receipt_of(better), other_median=worse.median))


def speed_findings(entries: Sequence[Entry], hosts: Mapping[int, str], settings: Settings) -> list[Finding]:
    """A figure that falls short warns, or under `--gate-perf` fails. `hosts` names each rank's host."""
    if not settings.measuring:
        return []
    complaints = [(each, False) for each in _doubted(entries, hosts, settings)] + [*_missing(entries, hosts, settings)]
    return [
        replace(finding(cause, part, summary, "observed", severity=_severity(gates or settings.gate_perf)), checks=ids)
        for (cause, part, summary, ids), gates in complaints
    ]


def _severity(gates: bool) -> Severity:
    return "error" if gates else "warning"


_Complaint = tuple[str, Part, str, tuple[str, ...]]


def _doubted(entries: Sequence[Entry], hosts: Mapping[int, str], settings: Settings) -> Iterator[_Complaint]:
    """One for each part and cause, which gives the first figure and counts the others."""
    found: dict[tuple[str, Part], list[tuple[str, str]]] = {}
    for entry in entries:
        for doubt in doubts_about(entry.results, settings.config):
            receipt = receipt_of(doubt.metric)
            part = device_part(hosts[entry.results[doubt.slot].rank], receipt.device)
            twice = f" ({receipt.other_median:.4g} in another run)" if receipt.other_median else ""
            found.setdefault((doubt.cause, part), []).append((entry.id, doubt.summary + twice))
    for (cause, part), seen in found.items():
        more = f"; and {len(seen) - 1} more" if seen[1:] else ""
        yield cause, part, seen[0][1] + more, tuple(dict.fromkeys(check for check, _ in seen))


def _missing(
    entries: Sequence[Entry], hosts: Mapping[int, str], settings: Settings
) -> Iterator[tuple[_Complaint, bool]]:
    """What isn't measured can't fall short, and must not pass for that reason. Each comes with whether it gates.

    A settings file serves many runs, so a bound of its that a filter or the quick level leaves out only warns.
    """
    config, results = settings.config, [(entry, result) for entry in entries for result in entry.results]
    whole, bounded = not settings.filtered and settings.level != "quick", set[str]()
    for name, bounds, unit in (("floors", config.floors, "GB/s"), ("ceilings", config.ceilings, "us/op")):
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
                    (_MISSING, Part("run", device=f"{name}.{glob}"), f"this run has no such metric in {unit}", ()),
                    gates,
                )
    measured = any(result.metrics for _, result in results)
    for entry, result in results:
        for reason in result.withheld if settings.gate_perf or entry.id in bounded or not measured else ():
            yield (_MISSING, device_part(hosts[result.rank], result.device), reason, (entry.id,)), True
    if (whole or settings.gate_perf) and not measured and not any(result.withheld for _, result in results):
        flag = "--gate-perf" if settings.gate_perf else f"--kind {settings.kind}"
        yield (_MISSING, Part("run", device=flag), "no check of this run measured anything", ()), True
