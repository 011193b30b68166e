"""`hva ab`: measures two environments against each other."""

import argparse
import re
import shlex
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from hva.cli import streams
from hva.cli.compare import add_verdict_flags
from hva.cli.parser import Parser, whole_number
from hva.launch.interrupts import interruptible
from hva.measure.ab import compare_arms
from hva.measure.samples import LEAST_PAIRS
from hva.measure.saved_runs import figures_of
from hva.model.errors import OutputError, UsageError
from hva.runner.commands import Arm, run_pairs
from hva.views.blocks import render
from hva.views.comparison import between_arms, caveats
from hva.views.terminal import Terminal

_DESCRIPTION = """\
Runs the same checks in two environments, in interleaved pairs of fresh processes, and gives each metric's ratio
with its confidence interval. Flags that are not listed here go to each run: filters, -n, --device, --set, ...

  hva ab --a LD_LIBRARY_PATH=/opt/rocm-7.0/lib --b LD_LIBRARY_PATH=/opt/rocm-7.1/lib --filter 'Memcpy_*'
  hva ab --a '' --b 'HSA_ENABLE_SDMA=0' --pairs 20

Exit 1: no metric could be compared, or a regression under --fail-on-regression."""

# The flags of a run that would change what it leaves behind, or make it no run.
_NOT_PASSED_ON = (
    *("--report", "--html", "--junit", "--prometheus", "--perf-csv", "--json"),
    *("--kind", "--list", "--lint", "--version", "--worker", "-h"),
)


def main(argv: Sequence[str]) -> int:
    arguments, flags = _parser().parse_known_args(["--help"] if list(argv) == ["-h"] else argv)
    if refused := [flag for flag in flags if flag.partition("=")[0] in _NOT_PASSED_ON]:
        raise UsageError(f"hva ab takes no {refused[0]}; it makes perf runs, and --keep DIR saves their reports")
    a, b = arms = Arm("A", arguments.a), Arm("B", arguments.b)
    with interruptible() as loop, _report_folder(arguments.keep) as folder:
        for number in run_pairs(loop, arms, flags, folder, arguments.pairs):
            if number == 1 and not any(figures_of(arm.reports) for arm in arms):
                break
            Terminal(sys.stderr).line(f"pair {number} of {arguments.pairs}")
    outcome = compare_arms(a.reports, b.reports, arguments.threshold)
    heading = [f"{arm.name}: {_spelled(arm.variables) or 'this environment'}" for arm in arms]
    notes = caveats((f"arm {arm.name}", report) for arm in arms for report in arm.reports)
    streams.emit(
        render([heading + notes + _failures(arms), *between_arms(outcome, arguments.threshold)], arguments.format)
    )
    if not any(row.ratio for row in outcome.rows):
        streams.complain("no metric was measured in both arms")
        return 1
    return int(arguments.fail_on_regression and outcome.regressions > 0)


def _parser() -> Parser:
    # With `-h`, argparse would read `-hosts` as that and four more letters.
    parser = Parser(
        "hva ab", _DESCRIPTION, usage="hva ab --a 'KEY=VALUE ...' --b 'KEY=VALUE ...' [flags]", add_help=False
    )
    add = parser.add_argument
    add("--help", action="help", help="show this help message and exit")
    add(
        "--a",
        metavar="'KEY=VALUE ...'",
        type=_variables,
        required=True,
        help="what the baseline adds to the environment",
    )
    add("--b", metavar="'KEY=VALUE ...'", type=_variables, required=True, help="what the candidate adds")
    add("--pairs", metavar="N", type=whole_number(LEAST_PAIRS, 1000), default=12, help="default: %(default)s")
    add("--keep", metavar="DIR", help="save each run's report there")
    add_verdict_flags(parser, threshold=2, regressions="a metric is worse or gone, or a check stopped passing")
    return parser


def _variables(text: str) -> dict[str, str]:
    try:
        words = shlex.split(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(f"{text!r}: {str(error).lower()}") from None
    if bad := [word for word in words if not re.match(r"[A-Za-z_][A-Za-z0-9_]*=", word)]:
        raise argparse.ArgumentTypeError(f"{bad[0]!r} is not KEY=VALUE")
    return dict(word.split("=", 1) for word in words)


def _spelled(variables: dict[str, str]) -> str:
    return " ".join(f"{name}={shlex.quote(value)}" for name, value in variables.items())


def _failures(arms: Sequence[Arm]) -> list[str]:
    failed = {arm.name: [each.verdict_reason for each in arm.reports if each.verdict != "PASS"] for arm in arms}
    return [f"warning: {len(why)} run(s) of arm {name} failed: {why[0]}" for name, why in failed.items() if why]


@contextmanager
def _report_folder(keep: str | None) -> Iterator[Path]:
    try:
        if keep is None:
            with tempfile.TemporaryDirectory(prefix="hva-ab-") as folder:
                yield Path(folder)
        else:
            Path(keep).mkdir(parents=True, exist_ok=True)
            yield Path(keep)
    except OSError as error:
        raise OutputError(f"{error.filename}: cannot keep the runs' reports: {error.strerror}") from None
