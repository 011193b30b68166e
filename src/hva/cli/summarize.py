"""`hva summarize`: shows a saved report in brief, or in another format."""

from collections.abc import Sequence

from hva.cli import streams
from hva.cli.parser import Parser
from hva.files.saved import read_report
from hva.files.storage import write_atomically
from hva.views.formats import FORMATS, render

_DESCRIPTION = """\
Shows a saved report, also one of ROCm's suite. It exits 0 whatever the report's verdict is.

  hva summarize report.json                                    counts, failures and findings
  hva summarize report.json --format md                        all that a ticket needs
  hva summarize report.json --format junit --output hva.xml"""


def main(argv: Sequence[str]) -> int:
    parser = Parser("hva summarize", _DESCRIPTION, usage="hva summarize REPORT [flags]")
    parser.add_argument("report", metavar="REPORT", help="a saved report.json")
    parser.add_argument(
        "--format", metavar="FORMAT", choices=FORMATS, default="text", help="%(choices)s; default: text"
    )
    parser.add_argument("--output", metavar="FILE", help="written atomically; default: stdout")
    arguments = parser.parse(argv)
    rendered = render(read_report(arguments.report), arguments.format)
    if arguments.output:
        streams.refuse_to_overwrite("--output", arguments.output, [arguments.report])
        write_atomically(arguments.output, rendered + b"\n", f"{arguments.format} output")
    else:
        streams.emit(rendered)
    return 0
