"""Reads host lists as operators and Slurm write them: `node[01-16],login` or `@file`."""

import itertools
import math
import re
from collections.abc import Iterator

from hva.files.storage import decode_text, read_input
from hva.model.errors import UsageError
from hva.model.hosts import HOST_NAME

MOST_HOSTS = 1 << 16

_BRACKETS = re.compile(r"\[([^][]*)\]")
# A comma between brackets belongs to its range.
_RANGE_OR_COMMA = re.compile(r"\[[^][]*\]|(,)")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18})(?:/[0-9]{1,18})?)?")


def parse_hosts(text: str, source: str) -> tuple[str, ...]:
    """Returns the hosts in the order given. `source` is where the text came from, for the UsageError."""
    hosts: dict[str, str] = {}
    for item in _items(text):
        for where, pattern in _file_items(item[1:]) if item.startswith("@") else [(source, item)]:
            for host in _expand(pattern, where):
                if host.lower() in hosts:
                    raise UsageError(f"{where}: {host} is named twice; -ppn puts several ranks on one host")
                hosts[host.lower()] = host
            if len(hosts) > MOST_HOSTS:
                raise UsageError(f"{where}: more than {MOST_HOSTS} hosts")
    return tuple(hosts.values())


def _items(text: str) -> Iterator[str]:
    start = 0
    for comma in (match for match in _RANGE_OR_COMMA.finditer(text) if match[1]):
        yield text[start : comma.start()].strip()
        start = comma.end()
    yield text[start:].strip()


def _file_items(path: str) -> Iterator[tuple[str, str]]:
    lines = decode_text(read_input(path, "host file"), path).split("\n")
    empty = True
    for number, line in enumerate(lines, 1):
        for item in filter(None, _items(line.partition("#")[0])):
            empty = False
            yield f"{path}:{number}", item
    if empty:
        raise UsageError(f"{path}: it names no host")


def _expand(pattern: str, where: str) -> list[str]:
    if not pattern:
        raise UsageError(f"{where}: a host's name is empty")
    if not HOST_NAME.fullmatch(_BRACKETS.sub("0", pattern)):
        hint = "; --ssh-user names the user" if "@" in pattern else ""
        raise UsageError(f"{where}: {pattern[:80]!r} is neither a host nor a range such as node[01-16]{hint}")
    if "[" not in pattern:
        return [pattern]
    from ClusterShell.RangeSet import RangeSet, RangeSetException

    # Text and ranges in turn. NodeSet would take the digits beside a range into it: node1[9-10] as 19 to 110.
    pieces = _BRACKETS.split(pattern)
    try:
        if math.prod(map(_span, pieces[1::2])) > MOST_HOSTS:
            raise UsageError(f"{where}: {pattern[:80]} is more than {MOST_HOSTS} hosts")
        choices = [RangeSet(piece).striter() if index % 2 else [piece] for index, piece in enumerate(pieces)]
    except (RangeSetException, ValueError):
        raise UsageError(f"{where}: {pattern[:80]!r} has a bad range; write it as node[01-16,20]") from None
    return list(map("".join, itertools.product(*choices)))


def _span(ranges: str) -> int:
    """Returns an upper bound on the count of numbers in `1-4,7`. Raises ValueError."""
    count = 0
    for part in ranges.split(","):
        if not (bounds := _RANGE.fullmatch(part.strip())):
            raise ValueError(part)
        count += abs(int(bounds[2] or bounds[1]) - int(bounds[1])) + 1
    return count
