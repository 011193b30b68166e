"""`hva hook`: answers Slurm, NHC or node-problem-detector."""

import argparse
import os
import traceback
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from hva.cli import streams
from hva.cli.expect import add_expect_flag
from hva.cli.flags import (
    add_backend_flags,
    add_config_flags,
    add_fabric_flags,
    add_policy_flag,
    add_selection_flags,
    local_settings,
)
from hva.cli.parser import HelpWanted, Parser, duration
from hva.files.storage import is_stream, write_atomically
from hva.hooks.budget import budget_of
from hva.hooks.examination import Request
from hva.hooks.respond import Hook, Slurm
from hva.hooks.slurm_node import Node
from hva.hooks.status import CALLERS, Caller, HealthStatus, caller_of
from hva.model.errors import OutputError, UsageError
from hva.model.report import Report
from hva.model.settings import Settings
from hva.runner import report_file
from hva.views.formats import render

_DESCRIPTION = """\
Runs the quick level within a scheduler's time limit, disturbs no job, and prints one line: the faulty part first.

  hva hook slurm --drain --resume --expect gpus=8     as HealthCheckProgram, Prolog or Epilog
  hva hook nhc                                        from a check of Node Health Check
  hva hook npd --timeout 60s                          as a custom plugin of node-problem-detector"""
_EPILOG = """\
exit codes: 0 healthy, 1 a fault of the machine, 2 usage, 3 I/O, 4 hva could not tell.
For NHC, a prolog and an epilog, which drain the node at any of those, 2 to 4 become 0."""
# The flags that a run takes too.
_OF_A_RUN = ("filter", "filter-category", "checks", "policy", "backend", "nics", "ignore-nics", "config", "set")


def main(argv: Sequence[str]) -> int:
    """Runs the hook, and catches every exception: Python's own exit code for one would blame the machine."""
    caller = caller_of(next((word for word in argv if word in CALLERS), ""), os.environ)
    try:
        return _respond(_parser().parse(argv), caller)
    except HelpWanted:
        raise
    except UsageError as error:
        streams.complain(str(error))
        answer = HealthStatus("unknown", str(error), error_code=error.exit_code)
    except (Exception, KeyboardInterrupt) as error:
        with suppress(OSError):
            traceback.print_exc()
        answer = HealthStatus("unknown", f"hva itself failed: {error!r}")
    _say(caller.line(answer))
    return caller.exit_code(answer)


def _parser() -> Parser:
    parser = Parser("hva hook", _DESCRIPTION, usage="hva hook slurm|nhc|npd [flags]", epilog=_EPILOG)
    parser.add_argument("caller", metavar="|".join(CALLERS), choices=CALLERS, help=argparse.SUPPRESS)
    add = parser.add_argument
    defaults = ", ".join(f"{name} {caller.timeout_s:g}s" for name, caller in CALLERS.items())
    add("--timeout", metavar="TIME", type=duration, help=f"when the caller would kill the hook; default: {defaults}")
    add("--passive", action="store_true", help="only read the host's state, and move no data")
    add("--drain", action="store_true", help="slurm: drain the node at a fault, with a reason that starts `hva:`")
    add("--resume", action="store_true", help="slurm: take back hva's own drain, once its checks pass")
    add("--scontrol", metavar="PATH", help="slurm: where it is, if not on PATH or in a usual place")
    add("--report", metavar="FILE", help="write the report; default: none")
    add("--prometheus", metavar="FILE", help="write a text file for node-exporter")

    add = parser.add_argument_group("as for a run").add_argument
    add_expect_flag(add)
    add_policy_flag(add)
    add_selection_flags(add)
    add_backend_flags(add)
    add_fabric_flags(add)
    add_config_flags(add)
    return parser


def _respond(arguments: argparse.Namespace, caller: Caller) -> int:
    slurm = Slurm(Node(arguments.scontrol), arguments.drain, arguments.resume) if arguments.caller == "slurm" else None
    for flag in ("drain", "resume", "scontrol"):
        if getattr(arguments, flag) and not slurm:
            raise UsageError(f"--{flag} is for hva hook slurm: {arguments.caller} acts on the exit code itself")
    passive = "--passive is given" if arguments.passive else ""
    request = Request(
        partial(_settings, arguments), partial(_save, arguments), gpus_off_limits=passive, nics_off_limits=passive
    )
    budget = budget_of(arguments.timeout or caller.timeout_s)
    return Hook(caller, budget, _say, streams.complain, slurm).respond(request)


def _settings(arguments: argparse.Namespace) -> Settings:
    taken = [arguments.policy, arguments.config, *arguments.checks]
    for flag in ("report", "prometheus"):
        if (path := getattr(arguments, flag)) is not None:
            if is_stream(path):
                raise UsageError(f"--{flag} {path}: a hook writes only to a file")
            streams.refuse_to_overwrite(f"--{flag}", path, taken)
            taken.append(path)
    report_file.Destination(arguments.report, arguments.prometheus).withdraw_verdict()
    return local_settings(arguments, _as_a_run(arguments), policy=arguments.policy)


def _as_a_run(arguments: argparse.Namespace) -> list[str]:
    """Returns the equivalent `hva` command line, from which the report builds its commands to repeat a failure."""
    words = ["hva", "--level", "quick", *["--allow-cpu"] * arguments.allow_cpu]
    for flag in _OF_A_RUN:
        given = getattr(arguments, flag.replace("-", "_"))
        for value in given if isinstance(given, list) else [given] * (given is not None):
            words += [f"--{flag}", value]
    return words + [word for assignment in arguments.expect for word in ("--set", assignment)]


def _save(arguments: argparse.Namespace, report: Report, final: bool) -> list[str]:
    troubles = []
    try:
        if arguments.report is not None:
            report_file.save(arguments.report, report, final)
    except OutputError as error:
        troubles.append(str(error))
    try:
        if arguments.prometheus is not None and final:
            write_atomically(arguments.prometheus, render(report, "prometheus") + b"\n", "prometheus output")
    except OutputError as error:
        troubles.append(str(error))
    return troubles


def _say(line: str) -> None:
    """Prints the line. A failure to print is ignored, because the exit code is the answer."""
    with suppress(OutputError):
        streams.emit(line)
