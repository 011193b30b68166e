"""The tables of a comparison other than its figures. A change that many hosts share takes one line."""

from collections.abc import Iterable, Iterator, Sequence

from hva.measure.machine_changes import Rise
from hva.measure.sides import Change
from hva.model.hosts import fold_hosts
from hva.model.parts import Part
from hva.views.blocks import Table

# More of a host's devices than this are folded or counted.
_DEVICES_NAMED = 3
# So many cards get a line of their own for each counter.
_RISES_LISTED = 5
_SIDES = ("baseline", "now")


def versions_table(changes: Iterable[Change], sides: tuple[str, str], with_hosts: bool) -> Table:
    rows = [(each.subject, each.before, each.after, where) for each, where in _folded(changes, with_hosts)]
    return Table("versions", ("what", *sides, "where"), rows)


def statuses_table(changes: Iterable[Change], sides: tuple[str, str], with_hosts: bool) -> Table:
    return Table("statuses", ("check", *sides, "verdict", "where", "reason"), _judged(changes, with_hosts))


def parts_table(changes: Iterable[Change]) -> Table:
    return Table("hosts and cards", ("what", *_SIDES, "verdict", "where", "note"), _judged(changes, with_hosts=True))


def findings_table(changes: Iterable[Change]) -> Table:
    return Table("findings", ("cause", *_SIDES, "verdict", "where", "summary"), _judged(changes, with_hosts=True))


def counters_table(rises: Iterable[Rise], show_all: bool) -> Table:
    """Lists the largest rises of each counter, and sums the others up. `rises` come with the largest first."""
    by_name: dict[str, list[Rise]] = {}
    for each in rises:
        by_name.setdefault(each.counter.name, []).append(each)
    rows = []
    for name, alike in by_name.items():
        listed = len(alike) if show_all or len(alike) <= _RISES_LISTED + 1 else _RISES_LISTED
        for part, counter in alike[:listed]:
            rise = "at least " * counter.restarted + str(counter.rise)
            rows.append((name, str(counter.before), str(counter.after), rise, str(part)))
        if rest := alike[listed:]:
            where = f"{len(rest)} more cards, of {fold_hosts(each.part.host for each in rest)}"
            rows.append((name, "-", "-", f"up to {rest[0].counter.rise}", where))
    return Table("counters that grew", ("counter", *_SIDES, "rise", "where"), rows)


def places(parts: Iterable[Part], with_hosts: bool = True) -> dict[str, str]:
    """Names the parts, with the hosts that have the same ones together. Returns each name with its first host."""
    by_host: dict[str, dict[Part, None]] = {}
    for part in parts:
        by_host.setdefault(part.host, {})[part] = None
    hosts: dict[tuple[bool, str], list[str]] = {}
    for host, own in by_host.items():
        hosts.setdefault((bool(host), _devices(list(own))), []).append(host)
    return {
        "/".join(filter(None, (fold_hosts(names) if with_hosts and has_host else "", devices))): names[0]
        for (has_host, devices), names in hosts.items()
    }


def _devices(parts: Sequence[Part]) -> str:
    labels = [part.label for part in parts if part.label]
    kinds = {part.kind for part in parts}
    if len(labels) > _DEVICES_NAMED and kinds == {"gpu"}:
        return f"{len(labels)} GPUs"
    if len(labels) > _DEVICES_NAMED and kinds == {"nic"}:
        return fold_hosts(labels)
    return ", ".join(labels)


def _judged(changes: Iterable[Change], with_hosts: bool) -> list[tuple[str, ...]]:
    return [
        (each.subject, each.before, each.after, "regression" * each.regression, where, each.reason)
        for each, where in _folded(changes, with_hosts)
    ]


def _folded(changes: Iterable[Change], with_hosts: bool) -> Iterator[tuple[Change, str]]:
    """Yields the first of the changes that are alike, and where they all are."""
    groups: dict[tuple[str, str, str, bool], list[Change]] = {}
    for each in changes:
        groups.setdefault((each.subject, each.before, each.after, each.regression), []).append(each)
    for alike in groups.values():
        first = {each.part.host: each for each in reversed(alike) if each.part}
        yield from ((each, "") for each in alike if not each.part)
        for where, host in places((each.part for each in alike if each.part), with_hosts).items():
            yield first[host], where
