"""`hva compare`: shows the metrics of saved reports, or what has changed since their baselines."""

import argparse
import math
from collections.abc import Sequence
from typing import get_args

from hva.cli import streams
from hva.cli.parser import Parser
from hva.files.saved import read_report
from hva.measure.by_part import Parts
from hva.measure.compare import compare
from hva.measure.saved_runs import figures_by_part
from hva.model.errors import UsageError
from hva.views.blocks import Format, render
from hva.views.comparison import against_baseline, caveats, listing

_DESCRIPTION = """\
Reads the reports of hva and of ROCm's suite. Each host and part is compared with its own earlier runs, or with the
baselines' hosts if it has none. Several runs of a host on one side are folded into one.

  hva compare report.json                                   every metric, and what looks odd
  hva compare new.json --baseline old.json --fail-on-regression

Exit 1: there is nothing to show, or a regression under --fail-on-regression. Exit 2: bad input."""


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse(argv)
    if arguments.fail_on_regression and not arguments.baseline:
        raise UsageError("--fail-on-regression needs a --baseline: without one, nothing can be a regression")
    named = {path: read_report(path) for path in (*arguments.reports, *arguments.baseline)}
    reports, baselines = ([named[path] for path in paths] for paths in (arguments.reports, arguments.baseline))
    if baselines:
        comparison = compare(baselines, reports, arguments.threshold)
        blocks = against_baseline(comparison, arguments.threshold, arguments.show_all)
        failed = arguments.fail_on_regression and comparison.regressions > 0
        lack = None if any(report.checks for report in named.values()) else "these reports list no checks"
    else:
        figures = figures_by_part(map(Parts, reports))
        blocks, failed = listing(figures), False
        lack = None if figures else "no metrics: run with --kind perf, or give a --baseline to compare statuses"
    streams.emit(render([caveats(named.items()), *blocks], arguments.format))
    if lack:
        streams.complain(lack)
    return int(bool(failed or lack))


def _parser() -> Parser:
    parser = Parser("hva compare", _DESCRIPTION, usage="hva compare REPORT... [--baseline FILE]... [flags]")
    parser.add_argument("reports", metavar="REPORT", nargs="+", help="a saved report.json")
    parser.add_argument("--baseline", metavar="FILE", action="append", default=[], help="a report to compare with")
    parser.add_argument("--show-all", action="store_true", help="list every metric, and each card's counters")
    regressions = "a metric is worse or gone, a check stopped passing on a part, a part is gone, or an error is new"
    add_verdict_flags(parser, threshold=10, regressions=regressions)
    return parser


def add_verdict_flags(parser: Parser, threshold: int, regressions: str) -> None:
    add = parser.add_argument
    add(
        "--threshold",
        metavar="PERCENT",
        type=_share,
        default=str(threshold),
        help="the smallest change that counts; default: %(default)s",
    )
    add(
        "--fail-on-regression",
        action="store_true",
        help=f"exit 1 if {regressions}",
    )
    add("--format", metavar="FORMAT", choices=get_args(Format), default="text", help="%(choices)s; default: text")


def _share(text: str) -> float:
    try:
        percent = float(text.removesuffix("%"))
    except ValueError:
        percent = math.nan
    if not 0 <= percent < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a percentage of 0 or more")
    return percent / 100
