"""`hva`: runs the checks and gives the verdict."""

import argparse
from collections.abc import Sequence
from typing import Any, get_args

from hva.cli import COMMANDS, streams
from hva.cli.flags import add_policy_flag, add_shared_flags, settings_from
from hva.cli.outputs import Outputs, add_output_flags
from hva.cli.parser import Once, Parser, duration, whole_number
from hva.model.errors import UsageError
from hva.model.settings import CheckClass, Kind, Settings
from hva.model.spec import Level
from hva.runner.run import Options, run
from hva.version import banner

_DESCRIPTION = """\
Are the GPU and RDMA primitives that NCCL and RCCL depend on healthy here?

  hva                                  check this node
  hva -n 2 --hca mlx5_0,mlx5_1         and the path between two of its NICs
  hva --policy site.csv --quiet        gate on a policy
  hva --allow-cpu                      try it on a machine with no GPU"""


def main(argv: Sequence[str]) -> int:
    arguments = _parser().parse(argv, commands=list(COMMANDS))
    if arguments.version:
        streams.emit(banner())
        return 0
    if arguments.list or arguments.lint:
        from hva.cli.listing import lint_policy, list_checks

        settings = run_settings(arguments, ["hva", *argv], "burn")
        return list_checks(settings) if arguments.list else lint_policy(settings)

    outputs = Outputs(arguments)
    with outputs.destination.withdrawn():
        settings = run_settings(arguments, ["hva", *argv], "standard")
        result = run(settings, _options(settings), outputs.console, outputs.save)
    return outputs.finish(result)


def _options(settings: Settings) -> Options:
    if len(settings.hosts_with_ranks) == 1:
        return Options()
    from hva.fleet.crossing import crossing_options

    return crossing_options(settings)


def _parser() -> Parser:
    commands = "\n".join(f"  hva {name:<12}{purpose}" for name, purpose in COMMANDS.items())
    epilog = f"other commands:\n{commands}\n\nexit codes: 0 gate passed, 1 gate failed, 2 usage, 3 I/O, 4 launch"
    parser = Parser("hva", _DESCRIPTION, usage="hva [COMMAND] [flags]", epilog=epilog)
    add_run_flags(parser)

    add = parser.add_argument_group("instead of a run").add_mutually_exclusive_group().add_argument
    add("--list", action="store_true", help="list the checks")
    add("--lint", action="store_true", help="list the checks that the policy doesn't name")
    add("--worker", action="store_true", help="serve a launcher elsewhere; see hva --worker --help")
    add("--version", action="store_true", help="print the version")
    return parser


def add_run_flags(parser: Parser) -> None:
    add_shared_flags(parser)

    add = parser.add_argument_group("how much").add_argument
    add("--level", metavar="LEVEL", choices=get_args(Level), help="%(choices)s; default: standard")
    add("--duration", metavar="TIME", type=duration, help="of a burn, such as 10m; default: 60s")
    add("--repeat", metavar="N", type=whole_number(1, 10**6), default=1, help="run each check N times")

    add = parser.add_argument_group("measuring").add_argument
    add(
        "--kind",
        metavar="KIND",
        choices=get_args(Kind),
        default="func",
        help="func; or perf or all, to measure too",
    )
    add("--perf-csv", metavar="FILE", help="also write the metrics as CSV")
    add("--gate-perf", action="store_true", help="a figure that falls short fails the gate")

    add = parser.add_argument_group("the gate").add_argument
    add_policy_flag(add)
    add("--vendor", metavar="NAME", help="use the policy NAME.csv")
    add("--no-policy", action="store_true", help="a discovery run, even if this platform has a policy")
    classes = get_args(CheckClass)
    add(
        "--filter-class",
        metavar="CLASS",
        action=Once,
        type=str.lower,
        choices=classes,
        help="only checks of: %(choices)s",
    )
    add("--allow-known-failures", action="store_true", help="a known failure that reproduces doesn't fail the gate")
    add("--strict", action="store_true", help="a check that is not covered fails the gate")
    modes = ("auto", "all", "none")
    add(
        "--isolate",
        metavar="MODE",
        choices=modes,
        default="auto",
        help="a process per check: %(choices)s",
    )

    add_output_flags(parser)


def run_settings(arguments: argparse.Namespace, command: Sequence[str], level: Level, **more: Any) -> Settings:
    """Builds the settings from the flags of `add_run_flags`. `level` is the default. Raises UsageError."""
    if arguments.duration and arguments.level != "burn":
        raise UsageError("--duration is the length of a burn; give --level burn too")
    if arguments.no_policy and (arguments.policy, arguments.vendor) != (None, None):
        raise UsageError("--no-policy asks for a discovery run, so --policy and --vendor can't go with it")
    for flag, given in (("--perf-csv", arguments.perf_csv is not None), ("--gate-perf", arguments.gate_perf)):
        if given and arguments.kind == "func":
            raise UsageError(f"{flag} needs measurements; give --kind perf or --kind all too")
    return settings_from(
        arguments,
        command,
        filter_class=arguments.filter_class,
        policy=arguments.policy,
        vendor=arguments.vendor,
        no_policy=arguments.no_policy,
        allow_known_failures=arguments.allow_known_failures,
        strict=arguments.strict,
        isolate=arguments.isolate,
        level=arguments.level or level,
        duration_s=arguments.duration or Settings().duration_s,
        repeat=arguments.repeat,
        kind=arguments.kind,
        gate_perf=arguments.gate_perf,
        **more,
    )
