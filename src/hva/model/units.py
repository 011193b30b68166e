"""Sizes, as checks write them and as people read and type them."""

import re

KiB = 1 << 10
MiB = 1 << 20
GiB = 1 << 30

_UNITS = {"GiB": GiB, "MiB": MiB, "KiB": KiB}


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def format_size(size: int, space: str = " ") -> str:
    """Formats a size in the largest unit that divides it."""
    for name, unit in _UNITS.items():
        if size and size % unit == 0:
            return f"{size // unit}{space}{name}"
    return f"{size}{space}B"


def format_duration(seconds: float) -> str:
    """Formats a duration, rounded down, in the largest unit of which it has two."""
    name, unit = next(((name, unit) for name, unit in (("h", 3600), ("min", 60)) if seconds >= 2 * unit), ("s", 1))
    return f"{max(int(seconds // unit), 0)} {name}"


def parse_duration(text: str) -> float:
    """Reads `90`, `90s`, `10m` or `1.5h`, in seconds."""
    match = re.fullmatch(r"\s*(\d{1,9}(?:\.\d+)?)\s*(s|m|min|h)?\s*", text, re.ASCII)
    if not match:
        raise ValueError(f"{text!r} is not a duration such as 90s, 10m or 2h")
    return float(match[1]) * {"m": 60, "min": 60, "h": 3600}.get(match[2], 1)


def parse_size(text: str) -> int:
    """Reads `4096`, `64KiB`, `1.5 M` or `2GB`. Every unit is a power of 1024."""
    match = re.fullmatch(r"\s*(\d{1,18}(?:\.\d+)?)\s*(?:([KMGT])i?)?B?\s*", text, re.IGNORECASE | re.ASCII)
    if not match:
        raise ValueError(f"{text!r} is not a size such as 4096, 64KiB or 1GiB")
    unit = 1 << 10 * " KMGT".index((match[2] or " ").upper())
    return int(float(match[1]) * unit)
