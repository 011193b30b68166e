"""`hva explain`: what a check proves, or what a cause means and how to fix it."""

from hva.cli import streams
from hva.cli.flags import add_checks_flag, site_files
from hva.cli.parser import Parser
from hva.launch.interrupts import interruptible
from hva.model.errors import UsageError, near_misses
from hva.model.settings import Settings
from hva.runner.catalogue import Catalogue, read_catalogue
from hva.views.explanation import explain_cause, explain_check
from hva.views.text import columns

_DESCRIPTION = """\
Says what a check proves, or what a cause means and how to fix it.

  hva explain vat_rdma_write      why it matters, what it needs, and the faults that it catches
  hva explain path-mtu            the symptoms, the remedy, and how hva finds it
  hva explain                     every cause"""


def main(argv: list[str]) -> int:
    arguments = _parser().parse(argv)
    name, catalogue = arguments.name, Catalogue([])
    if name is not None or arguments.checks:
        with interruptible() as loop:
            catalogue = read_catalogue(loop, Settings(site_files=site_files(arguments.checks)))
    checks, causes = {spec.id: spec for spec in catalogue.checks}, catalogue.causes
    if name is None:
        streams.emit("\n".join(columns([(cause.code, cause.title) for cause in causes.values()])))
        return 0
    if name not in checks and name not in causes:
        hint = near_misses(name, [*checks, *causes]) or "; `hva --list` has the checks, and `hva explain` the causes"
        where = "" if arguments.checks else " (for a site's own, give --checks FILE)"
        raise UsageError(f"{name!r} is neither a check nor a cause{hint}{where}")
    lines = explain_check(checks[name]) if name in checks else []
    streams.emit("\n".join(lines + (explain_cause(causes[name], catalogue.checks) if name in causes else [])))
    return 0


def _parser() -> Parser:
    parser = Parser("hva explain", _DESCRIPTION, usage="hva explain [ID|CAUSE] [flags]")
    parser.add_argument("name", metavar="ID|CAUSE", nargs="?", help="without one, lists the causes")
    add_checks_flag(parser.add_argument)
    return parser
