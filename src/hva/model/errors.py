"""The errors that end a command, each with its exit code. Their text is one line, meant for the operator."""

from collections.abc import Iterable


class CommandError(Exception):
    exit_code: int


class InterruptError(CommandError):
    exit_code = 1


class UsageError(CommandError):
    exit_code = 2


class LoadError(UsageError):
    """A hang or crash of site code while it loads. Unlike a typo, that may be the machine's doing."""


class OutputError(CommandError):
    exit_code = 3


class LaunchError(CommandError):
    exit_code = 4


class DeviceInUseError(LaunchError):
    """A device that another run has locked, or that other work keeps busy. Nothing is known to be wrong with it."""


def near_misses(word: str, known: Iterable[str]) -> str:
    """Returns a suffix for a message that suggests what was meant; empty if nothing is close."""
    from difflib import get_close_matches

    spellings = {name.lower(): name for name in known}
    wanted = word[:200].lower().replace("*", "")
    close = get_close_matches(wanted, spellings, n=3) + [name for name in spellings if wanted and wanted in name]
    names = [spellings[name] for name in dict.fromkeys(close)][:3]
    return f"; did you mean {', '.join(names)}?" if names else ""
