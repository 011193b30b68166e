"""The output of `hva compare` and `hva ab`."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import get_args

from hva.measure import ab, compare, perf_keys
from hva.measure.saved_runs import Key, MetricSummary, anomalies
from hva.model.hosts import fold_hosts
from hva.model.report import Report
from hva.model.units import format_size
from hva.views.blocks import Block, Table
from hva.views.changes import counters_table, findings_table, parts_table, places, statuses_table, versions_table
from hva.views.console import notices
from hva.views.text import first_few, four_digits

_KEY = ("check", "metric", "size", "part")
_ONE_BASELINE = (
    "note: one baseline run with one pass doesn't show how far runs differ by chance; give three, or use hva ab"
)
_DRIVER_LIBRARY = re.compile(r"/lib(amd|hip|hsa|roc|drm|cuda|nv|OpenCL|pocl|hvasim|ibverbs|rdmacm|mlx5|.*-rdmav)[^/]*$")


def listing(figures: dict[Key, MetricSummary]) -> list[Block]:
    """Reports with no baseline."""
    odd, named = anomalies(figures), _has_several_parts(figures)
    rows = [
        (*_key(key, named), _number(figure.median), _band(figure), figure.unit, str(figure.iters), "; ".join(odd[key]))
        for key, figure in figures.items()
    ]
    total = f"{len(rows)} metric(s), {sum(map(bool, odd.values()))} with anomalies"
    return [Table("metrics", (*_KEY, "median", "band", "unit", "n", "anomalies"), rows), [total]]


def against_baseline(comparison: compare.Comparison, threshold: float, show_all: bool) -> list[Block]:
    header = (*_KEY, "baseline", "band", "now", "band", "unit", "delta", "noise", "verdict", "note")
    shown = [row for row in comparison.rows if show_all or _has_moved(row, threshold)]
    with_hosts = not comparison.has_one_host
    named = with_hosts or _has_several_parts(row.key for row in comparison.rows)
    rows = [_compared(row, named) for row in shown] if show_all else _with_the_gone_folded(shown, named)
    total = _total((row.verdict for row in comparison.rows), get_args(compare.Verdict), threshold)
    changed = (row.before for row in comparison.rows if row.verdict in ("better", "worse"))
    hasty = comparison.baseline_runs == 1 and any(before and not before.passes for before in changed)
    notes = [*[_ONE_BASELINE] * hasty, *_too_noisy(comparison.rows), *_lost_to_a_waiver(comparison.rows)]
    return [
        _without_a_baseline(comparison),
        versions_table(comparison.versions, ("baseline", "now"), with_hosts),
        parts_table(comparison.parts),
        statuses_table(comparison.statuses, ("baseline", "now"), with_hosts),
        findings_table(comparison.findings),
        counters_table(comparison.counters, show_all),
        Table("metrics", header, rows),
        [*notes, f"{total} | {comparison.regressions} regression(s)"],
    ]


def _without_a_baseline(comparison: compare.Comparison) -> list[str]:
    if not comparison.new_hosts:
        return []
    new, others = fold_hosts(comparison.new_hosts), fold_hosts(comparison.baseline_hosts)
    return [f"note: no baseline is of {new}, so the comparison is with {others}"]


def _has_several_parts(keys: Iterable[Key]) -> bool:
    return len({key.part for key in keys}) > 1


def _with_the_gone_folded(rows: Sequence[compare.Row], named: bool) -> list[tuple[str, ...]]:
    """Gives one line to a figure that many parts have lost: a check that fails on one keeps no figure of any."""
    lines: list[tuple[str, ...]] = []
    for _, group in groupby(rows, lambda row: row.key[:3]):
        alike = list(group)
        gone = [row.key.part for row in alike if row.verdict == "gone" and row.key.part]
        if not gone[1:]:
            lines += (_compared(row, named) for row in alike)
            continue
        lines += (_compared(row, named) for row in alike if row.verdict != "gone")
        name = _key(alike[0].key, named)[:3]
        lines += ((*name, where, *"-" * 7, "gone", "") for where in places(gone))
    return lines


def _has_moved(row: compare.Row, threshold: float) -> bool:
    return row.verdict in ("better", "worse", "gone") or (row.verdict == "noisy" and abs(row.delta or 0) > threshold)


def _lost_to_a_waiver(rows: Sequence[compare.Row]) -> list[str]:
    checks = list(dict.fromkeys(row.key.check for row in rows if row.verdict == "?" and not row.after))
    return [f"warning: a waived failure leaves figures that can't be compared in {first_few(checks)}"] if checks else []


def _too_noisy(rows: Sequence[compare.Row]) -> list[str]:
    if not (noise := sorted(row.noise or 0 for row in rows if row.verdict == "noisy")):
        return []
    return [
        f"note: {len(noise)} metric(s) are too noisy to tell, and half of them could hide a loss of "
        f"{noise[len(noise) // 2]:.0%}; use a quieter machine, or hva ab"
    ]


def _compared(row: compare.Row, named: bool) -> tuple[str, ...]:
    sides = [cell for side in (row.before, row.after) for cell in (_number(side.median if side else None), _band(side))]
    unit = next(side.unit for side in (row.after, row.before) if side)
    delta, noise = "-" if row.delta is None else f"{row.delta:+.1%}", "-" if row.noise is None else f"{row.noise:.0%}"
    return (*_key(row.key, named), *sides, unit, delta, noise, row.verdict, row.note)


def between_arms(outcome: ab.Outcome, threshold: float) -> list[Block]:
    header = (*_KEY, "A", "B", "unit", "B/A", "95% interval", "pairs", "verdict")
    total = _total((row.verdict for row in outcome.rows), get_args(ab.Verdict), threshold)
    return [
        *_libraries(*outcome.libraries),
        versions_table(outcome.versions, ("A", "B"), not outcome.has_one_host),
        statuses_table(outcome.statuses, ("A", "B"), not outcome.has_one_host),
        Table("B against A", header, list(map(_paired, outcome.rows))),
        [f"{total} | {outcome.regressions} regression(s)"],
    ]


def _paired(row: ab.Row) -> tuple[str, ...]:
    cells = ("-", "-", "0")
    if ratio := row.ratio:
        interval = f"{ratio.low:.3f}..{ratio.high:.3f}" if math.isfinite(ratio.high) else "-"
        cells = (f"{ratio.median:.3f}", interval, str(ratio.pairs))
    return (*_key(row.key, named=False), _number(row.a), _number(row.b), row.unit, *cells, row.verdict)


def _libraries(a: set[str], b: set[str]) -> list[Block]:
    """Lists every library that only one arm loaded, and of the rest those that belong to a driver."""
    rows = [
        (arm, path)
        for arm, paths in (("A", a - b), ("B", b - a), ("both", set(filter(_DRIVER_LIBRARY.search, a & b))))
        for path in sorted(paths)
    ]
    same = ["note: both arms loaded the same libraries"] if a and a == b else []
    return [Table("libraries loaded", ("arm", "path"), rows), same]


def caveats(reports: Iterable[tuple[str, Report]]) -> list[str]:
    """Returns what a reader must know of these reports, each given with its name, before trusting their figures."""
    lines = []
    for name, report in reports:
        lines += [f"note: {notice}" for notice in notices(report)]
        lines += [f"warning: {name} is incomplete: {report.stopped}"] if report.stopped else []
        withheld = (why for entry in report.tests for result in entry.results for why in result.withheld)
        lines += [f"warning: {name} withheld figures: {why}" for why in [next(withheld, None)] if why]
        if checks := [entry.id for entry in report.tests if perf_keys.contradict_results(entry)]:
            lines += [
                f"warning: {name} has other figures in `results` than in `perf`, which count: {first_few(checks)}"
            ]
    return list(dict.fromkeys(lines))


def _total(verdicts: Iterable[str], order: Sequence[str], threshold: float) -> str:
    counts = Counter(verdicts)
    parts = ", ".join(f"{counts[verdict]} {verdict}" for verdict in order if counts[verdict])
    return f"{counts.total()} metric(s) at a threshold of {threshold * 100:g}%" + (parts and f": {parts}")


def _key(key: Key, named: bool) -> tuple[str, str, str, str]:
    """Returns the cells of a key. `named`: with its part."""
    metric = f"{key.metric} ({key.turn + 1})" if key.turn else key.metric
    return key.check, metric, "-" if key.size is None else format_size(key.size, ""), str(key.part or "") * named


def _band(figure: MetricSummary | None) -> str:
    return f"{_number(figure.low)}..{_number(figure.high)}" if figure and figure.iters > 1 else "-"


def _number(value: float | None) -> str:
    return "-" if value is None else four_digits(value)
