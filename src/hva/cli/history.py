"""`hva history`: follows each part over saved reports."""

from collections.abc import Sequence

import msgspec

from hva.cli import streams
from hva.cli.parser import Parser
from hva.files.storage import write_atomically
from hva.history.ledger import Ledger
from hva.history.study import history_of
from hva.model.errors import UsageError
from hva.views.history import as_text, passed_over

_DESCRIPTION = """\
Follows each GPU, NIC and host over saved reports, of hva and of ROCm's suite, by its id or serial number. It names
what fails repeatedly, has become slower or gathers errors, since when, and what changed then. It keeps no state.

  hva history /var/log/hva                       every report in a folder and below it
  hva history week*.json --html history.html     a page with plots too
  hva history reports/ --json

It exits 0 whatever it finds. Exit 2: a path is missing, or there is no report. Exit 3: the page can't be written."""


def main(argv: Sequence[str]) -> int:
    parser = Parser("hva history", _DESCRIPTION, usage="hva history PATH... [flags]")
    parser.add_argument("paths", metavar="PATH", nargs="+", help="a saved report, also gzipped, or a folder of them")
    parser.add_argument("--json", action="store_true", help="all that was found as JSON, instead of the text")
    parser.add_argument("--html", metavar="FILE", help="also write a page with plots, which opens offline")
    arguments = parser.parse(argv)
    ledger = Ledger()
    ledger.read(arguments.paths)
    if arguments.html is not None:
        reports = [*(run.source.path for run in ledger.runs), *ledger.copies]
        # A report that is damaged, or too new for this hva, is worth keeping too.
        reports += [each.path for each in ledger.passed_over if each.path.endswith((".json", ".gz"))]
        streams.refuse_to_overwrite("--html", arguments.html, reports)
    for line in passed_over(ledger.passed_over):
        streams.complain(line)
    if not ledger.runs:
        raise UsageError(
            f"found no report in {arguments.paths[0]}{' and the other paths' * (len(arguments.paths) > 1)}"
        )
    history = history_of(ledger)
    streams.emit(msgspec.json.format(msgspec.json.encode(history), indent=2) if arguments.json else as_text(history))
    if arguments.html is not None:
        from hva.views.html.history import as_html

        write_atomically(arguments.html, as_html(history).encode(errors="replace"), "page")
    return 0
