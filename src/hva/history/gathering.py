"""Finds the cards whose error counters keep rising."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate

from msgspec.structs import replace

from hva.history.counters import FEWEST_READINGS, onset_of, rises_of, tolerated_between_runs
from hva.history.folding import folded
from hva.history.ledger import Column, Ledger
from hva.history.tracks import Timeline, Track
from hva.model.history import Gathering


def readings_of(track: Track) -> list[tuple[int, str]]:
    """Returns the runs that read a card's counters, each with the card's host."""
    seen = zip(track.runs, track.sightings, strict=True)
    return [(run, each.place.host) for run, each in seen if each.card and each.card.counters is not None]


def gathering_parts(ledger: Ledger, timeline: Timeline) -> list[Gathering]:
    """Returns a line for each card, with its gravest counter: of those that tolerate least, the one that rose most."""
    places = [place[0] for place in ledger.places]
    by_track: dict[Track, list[Gathering]] = defaultdict(list)
    for counter, column in ledger.counters.items():
        counts: dict[Track, dict[int, int]] = defaultdict(dict)
        for run, place, count in _rows(column, timeline):
            counts[timeline.track_at(places[place], run)][run] = count
        for track, by_run in counts.items():
            by_track[track] += _judged(timeline, track, counter, by_run)
    lines: dict[object, Gathering] = {}
    for found in filter(None, by_track.values()):
        first, *others = sorted(found, key=lambda each: (tolerated_between_runs(each.counter), -each.rise))
        line = replace(first, others=tuple(each.counter for each in others))
        # The cards below one PCIe bridge all list its counter.
        key = (line.parts[0].host, line.counter, line.points) if " at " in line.counter else len(lines)
        earlier = lines.get(key)
        lines[key] = replace(earlier, scope="together", parts=earlier.parts + line.parts) if earlier else line
    worst_first = sorted(lines.values(), key=lambda each: (bool(each.parts[0].gone_after), -each.rise))
    # A part with many times the errors of the rest keeps its own line.
    return folded(worst_first, lambda each: (each.counter, each.since.date(), len(str(each.rise))))


def _rows(column: Column, timeline: Timeline) -> Iterator[tuple[int, int, int]]:
    runs = map(timeline.positions.__getitem__, column.runs.tolist())
    return zip(runs, column.places, map(int, column.values), strict=True)


def _judged(timeline: Timeline, track: Track, counter: str, by_run: dict[int, int]) -> list[Gathering]:
    if len(set(by_run.values())) == 1 and len(by_run) in (1, len(track.runs)):
        return []
    readings = readings_of(track)
    if len(readings) < FEWEST_READINGS:
        return []
    runs = [run for run, _ in readings]
    boots = [timeline.runs[run].boots[host] for run, host in readings]
    rises = rises_of(counter, [by_run.get(run, 0) for run in runs], boots)
    if (onset := onset_of(counter, rises)) is None:
        return []
    totals = accumulate(rises, initial=0)
    line = Gathering(
        scope="part",
        parts=(timeline.subject(track),),
        since=timeline.time(runs[onset + 1]),
        changes=tuple(timeline.changes(track, runs[onset], runs[onset + 1])),
        counter=counter,
        rise=sum(rises[onset:]),
        points=tuple((timeline.time(run), total) for run, total in zip(runs, totals, strict=True)),
    )
    return [line]
