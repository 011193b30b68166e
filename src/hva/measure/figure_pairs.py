"""Finds each figure's baseline: that of the same part, or else the one that stands in its place."""

from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import NamedTuple

from hva.measure.saved_runs import Key, MetricSummary, Reading, folded, readings
from hva.measure.sides import Side, Sides, hosts_of
from hva.model.parts import Part

# At most so many hosts' figures are folded into the baseline of a host that has none, which bounds each one's cost.
_MODEL_HOSTS = 8


class Pair(NamedTuple):
    key: Key
    before: MetricSummary | None
    after: MetricSummary | None
    note: str = ""
    # It is gone because of a failure that the site has waived.
    excused: bool = False


def figure_pairs(sides: Sides) -> list[Pair]:
    earlier, later = ([list(readings(run)) for run in side.runs] for side in (sides.before, sides.after))
    # A figure without a host is of a collective among all.
    own = {*sides.common, ""}
    before, after = ([each for run in runs for each in run if each.key.host in own] for runs in (earlier, later))
    pairs = [*_own_pairs(before, after, sides.after), *(_model_pairs(sides, earlier, later) if sides.new else ())]
    waived = {
        (entry.id, host)
        for run in sides.after.runs
        for entry in run.report.checks
        if entry.waived
        for host in (*hosts_of(run), "")
    }
    return [
        pair._replace(note="waived", excused=True)
        if not pair.after and (pair.key.check, pair.key.host) in waived
        else pair
        for pair in pairs
    ]


def _own_pairs(earlier: list[Reading], later: list[Reading], now: Side) -> Iterator[Pair]:
    before, after = folded(earlier), folded(later)
    yield from (Pair(key, before[key], figure) for key, figure in after.items() if key in before)
    lost = [key for key in dict.fromkeys(each.key for each in earlier) if key not in after]
    new = [key for key in dict.fromkeys(each.key for each in later) if key not in before]
    entries = [(run, entry) for run in now.runs for entry in run.report.checks]
    # A figure that was withheld is gone, whatever another part has gained.
    withheld = {(entry.id, run.host_of(each.rank)) for run, entry in entries for each in entry.results if each.withheld}
    yield from (Pair(key, before[key], None) for key in lost if (key.check, key.host) in withheld)
    lost = [key for key in lost if (key.check, key.host) not in withheld]
    # ROCm's suite names no device, and a run may choose another. Of two ranks, often only the first measures.
    of_two = {entry.id for _, entry in entries if entry.topology == "two_node"}
    likenesses: tuple[Callable[[Key], Hashable], ...] = (
        lambda key: (key[:3], key.host),
        lambda key: key[:3] if key.check in of_two else key,
    )
    for likeness in likenesses:
        waiting: dict[Hashable, deque[Key]] = {}
        for key in lost:
            waiting.setdefault(likeness(key), deque()).append(key)
        taken = {key: waiting[likeness(key)].popleft() for key in new if waiting.get(likeness(key))}
        for key, was in taken.items():
            only_a_host = was.host == key.host and Part("host", key.host) in (was.part, key.part)
            yield Pair(key, before[was], after[key], "" if only_a_host else f"the baseline is of {was.part}")
        lost, new = [key for keys in waiting.values() for key in keys], [key for key in new if key not in taken]
    yield from (Pair(key, before[key], None) for key in lost)
    yield from (Pair(key, None, after[key]) for key in new)


def _model_pairs(sides: Sides, earlier: list[list[Reading]], later: list[list[Reading]]) -> Iterator[Pair]:
    """Pairs the figures of hosts without a baseline with other hosts', by each device's place in its host."""
    model = folded(_of_a_few_hosts(placed for run in earlier for placed in _placed(run)))
    new = set(sides.new)
    found = [(place, each) for run in later for place, each in _placed(run) if each.key.host in new]
    places = {each.key: place for place, each in found}
    yield from (Pair(key, model.get(places[key]), figure) for key, figure in folded(each for _, each in found).items())
    # Often only one host of a run has a figure, so it is the run that can lack one.
    measured: dict[str, set[Key]] = {}
    for place, each in found:
        measured.setdefault(each.key.host, set()).add(place)
    for hosts in dict.fromkeys(tuple(hosts_of(run)) for run in sides.after.runs):
        if new.issuperset(hosts):
            lacking = model.keys() - {place for host in hosts for place in measured.get(host, ())}
            yield from (Pair(place._replace(part=Part("host", hosts[0])), model[place], None) for place in lacking)


def _placed(run: Iterable[Reading]) -> Iterator[tuple[Key, Reading]]:
    """Gives each figure of a host a key that has no part, and counts its like on that host."""
    turns: Counter[tuple[Hashable, str]] = Counter()
    for each in (each for each in run if each.key.host):
        yield each.key._replace(part=None, turn=turns[each.key[:3], each.key.host]), each
        turns[each.key[:3], each.key.host] += 1


def _of_a_few_hosts(placed: Iterable[tuple[Key, Reading]]) -> Iterator[Reading]:
    hosts: dict[Key, set[str]] = {}
    for place, each in placed:
        if each.key.host in (taken := hosts.setdefault(place, set())) or len(taken) < _MODEL_HOSTS:
            taken.add(each.key.host)
            yield each._replace(key=place)
