"""Validates a figure that a site's check takes from another tool."""

import re
from collections.abc import Iterable
from numbers import Real
from typing import Any

from hva.kit.mistakes import as_sent
from hva.model.metric import Receipt, higher_is_better

USAGE = 'meter.record("fio.read", "MB/s", 812.5)'
# A unit is the last word of a flat key, whose words are divided by dots.
_UNIT = re.compile(r"[\w%°][\w%°/ -]{0,23}")


def validate_labels(name: object, unit: object, size: object) -> None:
    if not isinstance(name, str) or not (name.strip() and name.isprintable()):
        raise ValueError(f"a figure's name is text such as 'fio.read', not {name!r:.80}")
    if not isinstance(unit, str) or not _UNIT.fullmatch(unit):
        raise ValueError(f"{unit!r:.80} is no unit; the order is name, unit and value, as in {USAGE}")
    if size is not None and not (type(size) is int and 0 < size < 1 << 60):
        raise ValueError(f"size is the number of bytes in one operation, not {size!r:.80}")


def samples_of(name: str, value: object, wanted: bool = True) -> list[float]:
    """Returns one number or several as a list. Raises ValueError unless each is a measurement.

    There may be none if they are not `wanted`, because `Meter.samples` then has no turn.
    """
    values: list[Any] = [value]
    if isinstance(value, Iterable) and not isinstance(value, str | bytes | dict):
        values = list(value)
    if wanted and not values:
        raise ValueError(f"{name} has no value")
    for each in values:
        if isinstance(each, bool) or not isinstance(each, Real):
            raise ValueError(f"{name} is {each!r:.80}, which is no number; float() makes one of a tool's text")
        if not 1e-100 < float(each) < 1e100:
            raise ValueError(f"{name} is {each}, and a figure is above 0 and finite; judge a count with assert")
    return list(map(float, values))


def direction_of(unit: str, better: object) -> bool:
    """Tells whether higher is better. Raises ValueError if neither the unit nor `better` says so."""
    known = higher_is_better(unit)
    if better is None and known is not None:
        return known
    if better not in ("higher", "lower"):
        raise ValueError(f'say which way a figure in {unit!r} is better: better="higher" or better="lower"')
    return better == "higher"


def validated(receipt: object) -> Receipt:
    """Returns the receipt, or an empty one for None."""
    if receipt is not None and not isinstance(receipt, Receipt):
        raise TypeError(f'the fourth argument is such as Receipt(timer="fio"), not {receipt!r:.80}')
    return as_sent(receipt or Receipt(), "the Receipt")
