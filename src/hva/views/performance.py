"""A report's metrics: as the console's block, and as CSV."""

import csv
import io
from collections.abc import Iterator

from hva.measure.by_part import Parts
from hva.measure.perf_keys import metrics_of
from hva.measure.shortfalls import receipt_of, share_of_link
from hva.model.metric import Metric
from hva.model.report import Entry, Report
from hva.views.text import columns, four_digits, one_line, spreadsheet_text

_HEADINGS = ("metric", "size", "median", "min", "max", "unit", "n", "")
_CSV_HEADINGS = ("category", "test", "metric", "size", "size_bytes", "median", "min", "max", "avg", "unit", "iters")
_CSV_PLACE = ("host", "device")


def performance_lines(report: Report) -> Iterator[str]:
    """Yields the figures by category, check and metric, and then what a reader must know of them."""
    measured = _measured(report)
    rows = iter(columns([_HEADINGS, *(_row(metric) for _, metrics in measured for metric in metrics)]))
    headings, category = next(rows), None
    if measured:
        yield f"    {headings}"
    elif report.level != "burn":
        yield "no metrics"
    for entry, metrics in measured:
        if entry.category != category:
            yield (category := entry.category)
        yield f"  {entry.id}"
        yield from (f"    {next(rows)}" for _ in metrics)
    stand_ins = (receipt_of(metric).stand_in for _, metrics in measured for metric in metrics)
    for stand_in in dict.fromkeys(filter(None, stand_ins)):
        yield f"not judged: {stand_in} gave figures, which have no physical rate; only floors and ceilings apply"
    withheld: dict[str, dict[str, None]] = {}
    for entry in report.tests:
        for reason in (reason for result in entry.results for reason in result.withheld):
            withheld.setdefault(reason, {})[entry.id] = None
    yield from (f"withheld: {', '.join(ids)}: {reason}" for reason, ids in withheld.items())


def perf_csv(report: Report) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow((*_CSV_HEADINGS, *_CSV_PLACE))
    parts, categories = Parts(report), {entry.id: entry.category for entry in report.tests}
    of_checks = (figure for entry, _ in _measured(report) for figure in parts.figures(entry))
    for part, check, metric, flat_name in (*of_checks, *parts.sweep_figures()):
        names = map(spreadsheet_text, (categories.get(check, ""), check, flat_name, metric.size_label))
        figures = metric.size, metric.median, metric.min, metric.max, metric.avg
        place = map(spreadsheet_text, (parts.hosts_behind(part), part.label))
        writer.writerow([*names, *figures, spreadsheet_text(metric.unit), metric.iters, *place])
    return text.getvalue().encode(errors="replace")


def _measured(report: Report) -> list[tuple[Entry, list[Metric]]]:
    entries = sorted((entry for entry in report.tests if entry.perf), key=lambda entry: (entry.category, entry.id))
    return [(entry, metrics) for entry in entries if (metrics := metrics_of(entry))]


def _row(metric: Metric) -> list[str]:
    figures = map(four_digits, (metric.median, metric.min, metric.max))
    receipt = receipt_of(metric)
    unknown = "no link rate known" if receipt.saturates and not receipt.stand_in else ""
    return [
        one_line(metric.name),
        metric.size_label or "-",
        *figures,
        metric.unit,
        str(metric.iters),
        share_of_link(metric) or unknown,
    ]
