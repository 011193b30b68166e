"""The argument parser that every command uses."""

import argparse
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from hva.model.errors import UsageError, near_misses
from hva.model.units import parse_duration

SCREEN_LINES, SCREEN_COLUMNS = 44, 120


class HelpWanted(Exception):
    """The exception that --help raises. It carries the parser, which completion gets in the same way."""

    def __init__(self, parser: "Parser", text: str) -> None:
        super().__init__(text)
        self.parser = parser


class Parser(argparse.ArgumentParser):
    """A parser with one-line errors. It takes no abbreviations, since a later flag would change what one means."""

    def __init__(self, prog: str, description: str, **more: Any) -> None:
        super().__init__(
            prog,
            description=description,
            allow_abbrev=False,
            formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(
                prog, max_help_position=32, width=SCREEN_COLUMNS
            ),
            **more,
        )

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message} (see {self.prog} --help)")

    def print_help(self, file: object = None) -> NoReturn:
        whole = self.format_help().rstrip()
        raise HelpWanted(self, whole if whole.count("\n") < SCREEN_LINES else self._brief_help())

    def _brief_help(self) -> str:
        """Returns the examples, and each group's flags without their explanations."""
        groups = []
        for group in self._action_groups:
            flags = [_spelling(action) for action in group._group_actions if action.help != argparse.SUPPRESS]
            line = f"{group.title}: " + " ".join(flag for flag in flags if flag != "--help")
            groups += textwrap.wrap(line, SCREEN_COLUMNS, subsequent_indent="  ", break_on_hyphens=False)
        flags_text = "\n".join(line for line in groups if not line.endswith(":")).replace("\N{NBSP}", " ")
        parts = (self.description, f"{flags_text}\n{self.prog} --help-all explains each flag.", self.epilog)
        return self.format_usage() + "\n" + "\n\n".join(filter(None, parts))

    def parse(self, argv: Sequence[str], commands: Sequence[str] = ()) -> argparse.Namespace:
        """Parses `argv`. `commands` are the words that may come first instead."""
        if "--help-all" in argv:
            raise HelpWanted(self, self.format_help().rstrip())
        arguments, unknown = self.parse_known_args(argv)
        if unknown and unknown[0] in commands:
            raise UsageError(f"a command comes first: {self.prog} {unknown[0]} [flags]")
        if unknown:
            flags = [flag for action in self._actions for flag in action.option_strings]
            hint = near_misses(unknown[0].partition("=")[0], [*flags, *commands])
            raise UsageError(f"unknown argument {unknown[0]!r}{hint or f' (see {self.prog} --help)'}")
        return arguments


class Once(argparse.Action):
    """An action that refuses a second value. If the last won, a run would pass without what the first asked for."""

    def __call__(self, parser: object, namespace: argparse.Namespace, value: object, flag: str | None = None) -> None:
        if getattr(namespace, self.dest) not in (self.default, value):
            raise argparse.ArgumentError(self, "is given twice, but takes one value")
        setattr(namespace, self.dest, value)


def _spelling(action: argparse.Action) -> str:
    flag = action.option_strings[-1] if action.option_strings else ""
    value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
    return "\N{NBSP}".join(filter(None, (flag, value)))


def duration(text: str) -> float:
    try:
        seconds = parse_duration(text)
    except ValueError:
        seconds = 0
    if not 0 < seconds < 1e9:
        raise argparse.ArgumentTypeError(f"{text!r} is not a time above 0, such as 90, 90s, 10m or 2h")
    return seconds


def whole_number(least: int, most: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not (text.isascii() and text.isdigit() and len(text) < 20 and least <= int(text) <= most):
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return parse
