"""A report in Prometheus's text format, for node-exporter's textfile collector."""

from collections.abc import Iterable, Iterator
from datetime import date, datetime

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from hva.measure.by_part import Parts
from hva.measure.outcomes import outcomes_of
from hva.model.hosts import fold_hosts
from hva.model.metric import Metric
from hva.model.report import Report
from hva.model.result import Finding
from hva.views.burn import Figure, highest, lowest_under_load, mean_under_load
from hva.views.text import one_line

# Each unit's series, its help, and the factor to Prometheus's base unit.
_UNITS = {
    "GB/s": ("bandwidth_bytes_per_second", "The median of a measured bandwidth.", 1e9),
    "us/op": ("latency_seconds", "The median time of a measured operation.", 1e-6),
    "TFLOP/s": ("compute_flops", "The median of a measured rate of arithmetic, in operations a second.", 1e12),
}
# A text file holds no series over time, so each device's burn is summed up: a gauge's name, help, figure and factor.
_BURN: tuple[tuple[str, str, Figure, float], ...] = (
    ("duration_seconds", "How long the device was watched.", lambda each: each.sampled_s, 1),
    ("peak_temperature_celsius", "A GPU's highest temperature.", lambda each: each.peak_temperature_c, 1),
    (
        "mean_temperature_celsius",
        "A GPU's mean temperature under full load.",
        lambda each: each.sustained_temperature_c,
        1,
    ),
    (
        "shutdown_temperature_celsius",
        "The temperature at which a GPU shuts down.",
        lambda each: each.device.shutdown_c,
        1,
    ),
    (
        "peak_memory_temperature_celsius",
        "The highest temperature of a GPU's memory.",
        lambda each: highest(each.memory_temperature_c),
        1,
    ),
    ("mean_power_watts", "A GPU's mean power under full load.", lambda each: each.sustained_power_w, 1),
    ("power_limit_watts", "A GPU's power limit.", lambda each: each.device.power_limit_w, 1),
    ("mean_clock_hertz", "A GPU's mean clock under full load.", lambda each: each.sustained_clock_mhz, 1e6),
    (
        "min_clock_hertz",
        "A GPU's lowest clock under full load.",
        lambda each: lowest_under_load(each, each.clock_mhz),
        1e6,
    ),
    ("mean_flops", "A GPU's operations a second under full load.", lambda each: each.sustained_tflops, 1e12),
    (
        "sent_bytes_per_second",
        "A port's mean traffic out under full load.",
        lambda each: mean_under_load(each, each.sent_gbs),
        1e9,
    ),
    (
        "received_bytes_per_second",
        "A port's mean traffic in under full load.",
        lambda each: mean_under_load(each, each.received_gbs),
        1e9,
    ),
    ("pcie_transfers_per_second", "The speed of a PCIe link under full load.", lambda each: each.pcie_gts, 1e9),
    ("pcie_lanes", "The width of a PCIe link under full load.", lambda each: each.pcie_lanes, 1),
    (
        "min_links_up",
        "The fewest of a GPU's NVLink or xGMI links that were up. Of a port, 1 if it stayed active.",
        lambda each: each.links_up if each.links_fell_to is None else each.links_fell_to,
        1,
    ),
)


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
        self._report, self._parts = report, Parts(report)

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
        statuses = [entry.status for entry in report.checks]
        counts = [({"status": status}, statuses.count(status)) for status in ("pass", "fail", "skip", "na")]
        yield _gauge("checks", "The checks of the last run, by status.", counts)
        ran = [entry for entry in report.checks if entry.status in ("pass", "fail")]
        failed = [({"check": entry.id, "category": entry.category}, entry.gate_fail) for entry in ran]
        yield _gauge("check_failed", "1 if the check failed the gate. One that didn't run has no series.", failed)
        yield _gauge("part_failed", "1 for each host or device that made a check fail the gate.", self._at_fault())
        yield _gauge("finding", "1 for each finding.", ((_finding_labels(each), 1) for each in report.findings))
        if ends := list(_ends_of_waivers(report)):
            yield _gauge("waiver_end_timestamp_seconds", "When the last day of a finding's waiver ends, in UTC.", ends)
        figures = list(self._figures())
        for unit, (name, meaning, factor) in _UNITS.items():
            yield _gauge(name, meaning, ((where, each.median * factor) for where, each in figures if each.unit == unit))
        others = (({**where, "unit": each.unit}, each.median) for where, each in figures if each.unit not in _UNITS)
        yield _gauge("figure", "The median of a figure in any other unit.", others)
        swept = (
            ({"host": each.part.host, "device": each.part.device, "part": str(each.part)}, each.metric.median * 1e9)
            for each in self._parts.sweep_figures()
        )
        yield _gauge("sweep_bandwidth_bytes_per_second", "A port's bandwidth in its slower direction.", swept)
        yield from (family for family in _burn_gauges(report) if family.samples)

    def _figures(self) -> Iterator[tuple[dict[str, str], Metric]]:
        for entry in self._report.tests:
            for result in entry.results:
                slot = {"check": entry.id, "rank": str(result.rank), "device": result.device}
                for metric in result.metrics:
                    part = self._parts.measured_on(result, metric)
                    place = {"host": self._parts.hosts_behind(part), "part": str(part)}
                    yield {**slot, **place, "metric": metric.name, "size": metric.size_label}, metric

    def _at_fault(self) -> Iterator[tuple[dict[str, str], float]]:
        for entry in (entry for entry in self._report.checks if entry.gate_fail):
            for part, outcome in outcomes_of(self._parts, entry).listed.items():
                if outcome.state in ("fail", "known", "skip") and not outcome.waived:
                    yield {"check": entry.id, "host": part.host, "part": str(part)}, 1


def _ends_of_waivers(report: Report) -> Iterator[tuple[dict[str, str], float]]:
    for finding in report.findings:
        if mark := finding.waiver:
            days = (mark.until - date(1970, 1, 1)).days + 1
            yield {"part": finding.part, "cause": finding.cause, "reason": mark.reason}, days * 86400


def _finding_labels(finding: Finding) -> dict[str, str]:
    hosts = fold_hosts(part.host for part in finding.parts if part.host)
    what = {"part": finding.part, "cause": finding.cause, "severity": finding.severity, "evidence": finding.evidence}
    return {**what, "host": hosts}


def _burn_gauges(report: Report) -> Iterator[GaugeMetricFamily]:
    """Yields the gauges of a burn. What wasn't read has no sample."""
    devices = [
        ({"host": host, "device": name}, series)
        for host, of_host in report.telemetry.items()
        for name, series in of_host.items()
    ]
    about = (
        ({**where, "address": series.device.address or "", "model": series.device.model}, 1)
        for where, series in devices
    )
    yield _gauge("burn_device_info", "1 for each GPU and port of a burn.", about)
    for name, meaning, read, factor in _BURN:
        values = ((where, read(series)) for where, series in devices)
        yield _gauge(f"burn_{name}", meaning, ((where, value * factor) for where, value in values if value is not None))
    throttles = (
        ({**where, "reason": reason}, seconds)
        for where, series in devices
        for reason, seconds in series.throttled_s.items()
    )
    yield _gauge("burn_throttled_seconds", "How long a reason held a GPU's clock down. Power is normal.", throttles)
    errors = (({**where, "counter": name}, rise) for where, series in devices for name, rise in series.errors.items())
    yield _gauge("burn_errors", "How far an error counter rose in a burn, if it did.", errors)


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
