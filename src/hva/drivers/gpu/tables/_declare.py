"""The declarations of a family. Each has one name of ours, and its C name for each vendor that has it.

Handles and device addresses are `c_void_p`: CUDA's are 64-bit integers, which are passed the same way.
`since` is the first version of HIP or CUDA that has the thing. `until` is the first whose header no longer
declares it, though the library keeps the symbol.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from hva.drivers.table import STATUS, Convention, Entry

Vendor = Literal["hip", "cuda"]
Version = tuple[int, int]
Versions = Mapping[Vendor, Version] | None

ALWAYS = (0, 0)


@dataclass(frozen=True)
class Function(Entry):
    since: Version = ALWAYS
    until: Version | None = None


@dataclass(frozen=True)
class Constant:
    key: str
    name: str
    value: int
    since: Version = ALWAYS


@dataclass(frozen=True)
class Layout:
    """A struct or union, whose class and fields have their C names. `fields_since` dates those that came later."""

    key: str
    ctype: Any
    since: Version = ALWAYS
    fields_since: Mapping[str, Version] | None = None


Declaration = Function | Constant | Layout
Row = Mapping[Vendor, Declaration]


def function(
    op: str,
    args: Sequence[Any],
    *,
    hip: str | None = None,
    cuda: str | None = None,
    since: Versions = None,
    until: Versions = None,
    returns: Convention = STATUS,
) -> Row:
    """Declares a function. Where the vendors' arguments differ, the operation takes one row for each."""
    return {
        vendor: Function(op, symbol, args, returns, _since(since, vendor), (until or {}).get(vendor))
        for vendor, symbol in _given(hip, cuda)
    }


def constant(
    key: str, *, hip: tuple[str, int] | None = None, cuda: tuple[str, int] | None = None, since: Versions = None
) -> Row:
    return {vendor: Constant(key, name, value, _since(since, vendor)) for vendor, (name, value) in _given(hip, cuda)}


def struct(
    key: str,
    *,
    hip: Any = None,
    cuda: Any = None,
    since: Versions = None,
    fields_since: Mapping[str, Version] | None = None,
) -> Row:
    return {vendor: Layout(key, ctype, _since(since, vendor), fields_since) for vendor, ctype in _given(hip, cuda)}


def _given(hip: Any, cuda: Any) -> list[tuple[Vendor, Any]]:
    both: list[tuple[Vendor, Any]] = [("hip", hip), ("cuda", cuda)]
    return [(vendor, given) for vendor, given in both if given is not None]


def _since(versions: Versions, vendor: Vendor) -> Version:
    return (versions or {}).get(vendor, ALWAYS)
