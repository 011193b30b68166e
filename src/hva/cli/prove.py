"""`hva prove`: shows that each check fails when its driver does."""

import sys
from collections.abc import Sequence

from msgspec.structs import replace

from hva.cli.flags import add_shared_flags, settings_from
from hva.cli.parser import Parser, whole_number
from hva.model.units import KiB
from hva.prove.declared import Declared
from hva.prove.proof import prove
from hva.prove.sweep import Sweep
from hva.prove.walk import Walk
from hva.views.console import CPU_NOTICE, SIMULATOR_NOTICE
from hva.views.terminal import Terminal

_BURN_S = 0.5
# The walk and the sweep run a check once for each call, so they keep it small. A burn still does one lap.
_SMALL, _SHORT_BURN_S = 16 * KiB, 0.001
_DESCRIPTION = """\
Runs each check clean, and then under each fault that it declares, injected at the driver's table.

  hva prove                            on this machine's devices; on its CPU if it has no GPU
  hva prove --backend sim-cuda         on the simulator
  hva prove -n 2 --hca rxe0,rxe1       the two-rank checks too
  hva prove --walk                     instead fail each call in turn: the check must name it, and leak nothing
  hva prove --sweep                    instead spoil each call that moves data, and remove each wait

Exit 1: a fault survived or never fired, a check declares none, the walk found a flaw, the sweep caught under 95% of
its data faults, or nothing could be proven."""


def main(argv: Sequence[str]) -> int:
    parser = Parser("hva prove", _DESCRIPTION, usage="hva prove [flags]")
    add_shared_flags(parser)
    methods = parser.add_mutually_exclusive_group()
    methods.add_argument("--walk", action="store_true", help="fail each call, lose the device, and stall a call")
    methods.add_argument("--sweep", action="store_true", help="drop, corrupt and shift all data; remove each wait")
    parser.add_argument("--sample", metavar="N", type=whole_number(1, 10**6), help="only N checks, which --seed picks")
    parser.add_argument("--verbose", action="store_true", help="show how each fault was caught")
    arguments = parser.parse(argv)
    # A proof is about the checks, not the hardware, so any device may carry it.
    settings = settings_from(arguments, ["hva", "prove", *argv], allow_cpu=True, level="burn", duration_s=_BURN_S)
    if arguments.walk or arguments.sweep:
        settings = replace(settings, max_bytes=settings.max_bytes or _SMALL, duration_s=_SHORT_BURN_S)
    terminal = Terminal(sys.stdout)
    method = Walk() if arguments.walk else Sweep() if arguments.sweep else Declared()
    report = prove(settings, method, terminal, arguments.sample, arguments.verbose)
    if report.cpu_stand_in or report.simulated:
        terminal.line("note: ", CPU_NOTICE if report.cpu_stand_in else SIMULATOR_NOTICE)
    terminal.line(method.totals())
    if failure := method.failure():
        terminal.line((f"PROOF: FAIL — {failure} (--seed {settings.seed})", "bold red"))
        return 1
    terminal.line(("PROOF: PASS", "bold green"))
    return 0
