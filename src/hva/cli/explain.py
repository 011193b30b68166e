"""`hva explain`: what a check proves, or what a cause means and how to fix it."""

from hva.cli import streams
from hva.cli.flags import add_checks_flag, site_files
from hva.cli.parser import Parser
from hva.diagnose.table import causes_by_code
from hva.launch.interrupts import interruptible
from hva.model.errors import UsageError, near_misses
from hva.model.settings import Settings
from hva.runner.catalogue import describe_checks
from hva.views.explanation import explain_cause, explain_check
from hva.views.text import columns

_DESCRIPTION = """\
Says what a check proves, or what a cause means and how to fix it.

  hva explain vat_rdma_write      why it matters, what it needs, and the faults that it catches
  hva explain path-mtu            the symptoms, the remedy, and how hva finds it
  hva explain                     every cause"""


def main(argv: list[str]) -> int:
    arguments = _parser().parse(argv)
    name, causes = arguments.name, causes_by_code()
    if name is None:
        streams.emit("\n".join(columns([(cause.code, cause.title) for cause in causes.values()])))
        return 0
    with interruptible() as loop:
        catalogue = describe_checks(loop, Settings(site_files=site_files(arguments.checks)))
    checks = {spec.id: spec for spec in catalogue}
    if name not in checks and name not in causes:
        hint = near_misses(name, [*checks, *causes]) or "; `hva --list` has the checks, and `hva explain` the causes"
        raise UsageError(f"{name!r} is neither a check nor a cause{hint}")
    streams.emit("\n".join(explain_check(checks[name]) if name in checks else explain_cause(causes[name], catalogue)))
    return 0


def _parser() -> Parser:
    parser = Parser("hva explain", _DESCRIPTION, usage="hva explain [ID|CAUSE] [flags]")
    parser.add_argument("name", metavar="ID|CAUSE", nargs="?", help="without one, lists the causes")
    add_checks_flag(parser.add_argument)
    return parser
