"""`hva policy draft`: turns discovery runs into a policy."""

import os
from collections.abc import Sequence

from hva.cli import streams
from hva.cli.parser import Parser
from hva.files.saved import read_report
from hva.files.storage import is_stream, write_atomically
from hva.gate.authoring import draft
from hva.model.errors import UsageError
from hva.views.policy import policy_text

_DESCRIPTION = """\
Turns discovery runs into a policy. What passed must pass, and what the platform lacks is NA or SKIP. What failed
stays MUST_PASS, under a comment that asks you to decide.

  hva --no-policy; hva policy draft report.json > site.csv
  hva policy draft node*.json --output site.csv"""


def main(argv: Sequence[str]) -> int:
    parser = Parser("hva policy", _DESCRIPTION, usage="hva policy draft REPORT... [--output FILE]")
    parser.add_argument("action", choices=["draft"], metavar="draft", help="the only action")
    parser.add_argument("reports", metavar="REPORT", nargs="+", help="a saved report.json of a discovery run")
    parser.add_argument("--output", metavar="FILE", help="default: stdout; it is never overwritten")
    arguments = parser.parse(argv)
    if arguments.output and os.path.lexists(arguments.output) and not is_stream(arguments.output):
        raise UsageError(f"{arguments.output} is already there, and may hold your decisions; name another file")
    reports = [read_report(path) for path in arguments.reports]
    for path, report in zip(arguments.reports, reports, strict=True):
        if report.mode != "discovery":
            raise UsageError(f"{path}: a policy chose this run's checks; a draft needs discovery runs: see --no-policy")
        if report.stopped or not report.checks:
            raise UsageError(f"{path}: this run is not complete: {report.stopped or 'it has no check'}")

    drafted = list(draft(reports))
    text = policy_text(drafted, reports)
    if arguments.output:
        write_atomically(arguments.output, f"{text}\n".encode(), "policy")
        if not is_stream(arguments.output):
            streams.complain(f"wrote {arguments.output}, for {len(drafted)} check(s); gate on it with --policy")
    else:
        streams.emit(text)
    if open_questions := sum(each.question is not None for each in drafted):
        streams.complain(f"note: {open_questions} failed check(s) need your decision; search the draft for DECIDE")
    return 0
