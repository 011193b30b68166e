"""The flag `--expect`."""

import argparse
import re
from collections.abc import Callable
from typing import Any

from hva.model.errors import near_misses
from hva.model.expectations import COUNTS, OF_CARDS, VERSIONED, checked

_KEYS = (*COUNTS, *VERSIONED)


def add_expect_flag(add: Callable[..., object]) -> None:
    meaning = "fail a host with less, or with another version: 'gpus=8,nics=8,rate=400,fw=28.43.1014,driver>=570.86'"
    add("--expect", metavar="LIST", action=_Expect, default=[], help=meaning)


class _Expect(argparse.Action):
    """Collects assignments to the setting `expect`, one for each key."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        given = dict(each.removeprefix("expect.").split("=", 1) for each in namespace.expect)
        try:
            for key, value in map(_parse, values.split(",")):
                earlier = given.get(key, value)
                if earlier != value and key in VERSIONED and key not in OF_CARDS:
                    raise ValueError(f"{key} is given twice, as {earlier} and {value}")
                given[key] = f"{earlier}|{value}" if earlier != value and key in OF_CARDS else value
        except ValueError as error:
            raise argparse.ArgumentError(self, str(error)) from None
        namespace.expect = [f"expect.{key}={value}" for key, value in given.items()]


def _parse(item: str) -> tuple[str, str]:
    """Returns the key and its value, which starts with `>=` for a least version. Raises ValueError."""
    key, *rest = (word.strip() for word in re.split(r"([<>=!~]+)", item, maxsplit=1))
    if key not in _KEYS:
        hint = near_misses(key, _KEYS) or f"; the versions are {', '.join(VERSIONED)}"
        raise ValueError(f"{item!r} is not gpus=N, nics=N, rate=GBPS or a version{hint}")
    if not rest:
        raise ValueError(f"{key} has no value; a shell takes > for a redirection, so quote the list: '{key}>=...'")
    operator, value = rest
    if operator not in ("=", "==", ">="):
        raise ValueError(f"{item!r}: {key} takes = or >=")
    return key, str(checked(key, ">=" * (operator == ">=") + value))
