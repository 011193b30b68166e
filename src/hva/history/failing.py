"""Finds the parts that failed in several runs, and the places in which one card after another failed."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from hva.history.blame import Blame
from hva.history.folding import Group, folded, likeliest, shared_changes
from hva.history.tracks import Timeline, Track
from hva.model.history import Change, Failing, Failure, Scope
from hva.model.parts import Part

# By the run.
_Record = dict[int, list[Blame]]


def failing_parts(timeline: Timeline) -> list[Failing]:
    records = _records(timeline)
    found = []
    for place, tenants in _bad_places(records).items():
        record = {run: blame for track in tenants for run, blame in records.pop((track,)).items()}
        found.append(_failing(timeline, "place", tenants, record, place))
    for group, record in records.items():
        if len(record) > 1:
            found.append(_failing(timeline, "together" if group[1:] else "part", group, record))
    found.sort(key=lambda each: (all(part.gone_after for part in each.parts), -len(each.failures), str(each.parts[0])))
    return folded(found, _likeness)


def _likeness(failing: Failing) -> Hashable:
    return tuple((each.time.date(), each.causes or each.checks, each.waived) for each in failing.failures)


def _records(timeline: Timeline) -> dict[Group, _Record]:
    events = [
        (number, tuple(timeline.track_at(part, number) for part in blame.suspects), blame)
        for number, run in enumerate(timeline.runs)
        for blame in run.blame
    ]
    singled_out = {(run, suspects[0]) for run, suspects, _ in events if len(suspects) == 1}
    # A failure that a part shares with one that is known to be bad says nothing against it.
    events = [
        (
            run,
            suspects
            if len(suspects) == 1
            else tuple(each for each in suspects if (run, each) in singled_out) or suspects,
            blame,
        )
        for run, suspects, blame in events
    ]
    counts = Counter(track for _, track in {(run, track) for run, suspects, _ in events for track in suspects})
    records: dict[Group, _Record] = defaultdict(dict)
    for run, suspects, blame in events:
        known = (run, suspects[0]) in singled_out
        for group in [(track,) for track in suspects] if known else [likeliest(suspects, counts)]:
            records[group].setdefault(run, []).append(blame)
    return records


def _bad_places(records: Mapping[Group, _Record]) -> dict[Part, Group]:
    """Returns the cards that failed in one place and nowhere else, where a card and its successor both did."""
    tenants: dict[Part, list[Track]] = defaultdict(list)
    for (track, *others), record in records.items():
        places = {track.place_in(run) for run in record}
        if not others and len(places) == 1 and track.place.kind in ("gpu", "nic"):
            tenants[places.pop()].append(track)
    return {place: tuple(tracks) for place, tracks in tenants.items() if tracks[1:]}


def _failing(timeline: Timeline, scope: Scope, group: Group, record: _Record, place: Part | None = None) -> Failing:
    first = min(record)
    checks = {check for blames in record.values() for blame in blames for check in blame.checks}
    if place:
        seen = {run for track in timeline.tenants_of(place) for run in track.runs if track.place_in(run) == place}
    else:
        seen = set.intersection(*(set(_runs_with(timeline, track)) for track in group))
    # A finding that no check met comes of every run.
    tried = (run for run in sorted(seen - record.keys()) if not checks or checks & timeline.runs[run].checks)
    changes: Sequence[Iterable[Change]] = [
        timeline.changes(track, timeline.run_before(track, first), first) for track in (group[:1] if place else group)
    ]
    return Failing(
        scope=scope,
        parts=tuple(map(timeline.subject, group)),
        since=timeline.time(first),
        changes=shared_changes(changes) if changes[2:] else tuple(dict.fromkeys(c for each in changes for c in each)),
        failures=tuple(_failure(timeline, run, place or group[0].place_in(run), record[run]) for run in sorted(record)),
        passes=tuple(map(timeline.time, tried)),
    )


def _runs_with(timeline: Timeline, track: Track) -> Iterable[int]:
    host = track.place.host
    return track.runs or (number for number, run in enumerate(timeline.runs) if not host or host in run.hosts)


def _failure(timeline: Timeline, run: int, place: Part, blames: Sequence[Blame]) -> Failure:
    return Failure(
        time=timeline.time(run),
        report=timeline.runs[run].source.path,
        place=str(timeline.spelled(place)),
        causes=tuple(dict.fromkeys(blame.cause for blame in blames if blame.cause)),
        checks=tuple(dict.fromkeys(check for blame in blames for check in blame.checks)),
        summary=blames[0].summary,
        waived=all(blame.waived for blame in blames),
    )
