"""A report in Prometheus's text format, for node-exporter's textfile collector."""

from collections.abc import Iterable, Iterator
from datetime import datetime

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hva.model.report import Report
from hva.views.text import one_line

# Each unit's series, its help, and the factor to Prometheus's base unit.
_UNITS = {
    "GB/s": ("bandwidth_bytes_per_second", "The median of a measured bandwidth.", 1e9),
    "us/op": ("latency_seconds", "The median time of a measured operation.", 1e-6),
}


def as_prometheus(report: Report) -> str:
    registry = CollectorRegistry()
    registry.register(_ReportCollector(report))
    return generate_latest(registry).decode().rstrip("\n")


def without_a_pass(earlier: bytes) -> bytes:
    """Rewrites an earlier file for the time that a new run lasts.

    Alerts on a failure, or on its age, keep their state.
    """
    return earlier.replace(b"\nhva_gate_passed 1.0\n", b"\n")


class _ReportCollector(Collector):
    def __init__(self, report: Report) -> None:
        self._report = report

    def collect(self) -> Iterator[GaugeMetricFamily]:
        report = self._report
        yield _gauge("gate_passed", "1 if the last run passed the gate.", [({}, report.failure is None)])
        stand_ins = {"simulator": report.simulated, "cpu": report.cpu_stand_in, "files": report.sysroot}
        stand_in = next((name for name, used in stand_ins.items() if used), "")
        about = {"version": report.harness.version, "mode": report.mode, "level": report.level or ""}
        yield _gauge("run_info", "What the last run was.", [({**about, "stand_in": stand_in}, 1)])
        if (started := _timestamp(report.started)) and report.duration_s is not None:
            yield _gauge("run_end_timestamp_seconds", "When the last run ended.", [({}, started + report.duration_s)])
            yield _gauge("run_duration_seconds", "How long it took.", [({}, report.duration_s)])
        statuses = [entry.status for entry in report.tests]
        counts = [({"status": status}, statuses.count(status)) for status in ("pass", "fail", "skip", "na")]
        yield _gauge("checks", "The checks of the last run, by status.", counts)
        ran = [entry for entry in report.tests if entry.status in ("pass", "fail")]
        failed = [({"check": entry.id, "category": entry.category}, entry.gate_fail) for entry in ran]
        yield _gauge("check_failed", "1 if the check failed the gate. One that didn't run has no series.", failed)
        findings = [
            ({"part": each.part, "cause": each.cause, "severity": each.severity, "evidence": each.evidence}, 1)
            for each in report.findings
        ]
        yield _gauge("finding", "1 for each finding.", findings)
        for unit, (name, meaning, factor) in _UNITS.items():
            yield _gauge(name, meaning, [(labels, median * factor) for labels, median in self._medians(unit)])

    def _medians(self, unit: str) -> Iterator[tuple[dict[str, str], float]]:
        for entry in self._report.tests:
            for result in entry.results:
                where = {"check": entry.id, "rank": str(result.rank), "device": result.device}
                for metric in result.metrics:
                    if metric.unit == unit:
                        yield {**where, "metric": metric.name, "size": metric.size_label}, metric.median


def _gauge(name: str, meaning: str, samples: Iterable[tuple[dict[str, str], float]]) -> GaugeMetricFamily:
    family = GaugeMetricFamily(f"hva_{name}", meaning)
    # node-exporter drops a whole file for one series that stands twice.
    distinct = {tuple((key, one_line(text)) for key, text in labels.items()): value for labels, value in samples}
    for labels, value in distinct.items():
        family.add_sample(family.name, dict(labels), float(value))
    return family


def _timestamp(started: str | None) -> float | None:
    try:
        return datetime.strptime(started or "", "%Y-%m-%dT%H:%M:%S%z").timestamp()
    except ValueError:
        return None
