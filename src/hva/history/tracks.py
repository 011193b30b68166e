"""Follows each part through the runs: by its id or serial where that is unique, and else by its place."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import pairwise
from typing import NamedTuple

from msgspec.structs import replace

from hva.history.ledger import Run
from hva.measure.by_part import whole_card
from hva.measure.host_changes import (
    CardSwapped,
    ChassisSwapped,
    DriverChanged,
    FirmwareChanged,
    VersionChanged,
    host_changes,
)
from hva.model.history import Change, Move, Subject
from hva.model.inventory import Card, HostInventory, card_id
from hva.model.parts import Part

# The kind of part, `id` or `serial`, and the text.
_Name = tuple[str, str, str]


class Sighting(NamedTuple):
    """A card, or a host itself, as one inventory has it."""

    place: Part
    host: HostInventory
    card: Card | None
    # Its id comes first.
    names: tuple[_Name, ...]

    @property
    def spelled(self) -> Part:
        return replace(self.place, device=self.card.device) if self.card else self.place

    def is_elsewhere_than(self, other: "Sighting") -> bool:
        """Goes by the PCI address, since a NIC's name and a GPU's ordinal can change while it stays in its slot."""
        addresses = {each.card.bdf.lower() for each in (self, other) if each.card and each.card.bdf}
        return self.place.host != other.place.host or len(addresses) > 1


@dataclass(eq=False)
class Track:
    """One part. A part that no inventory lists, such as a switch, has no sightings."""

    number: int
    # The last that it had.
    place: Part
    # The runs that list it.
    runs: list[int] = field(default_factory=list)
    sightings: list[Sighting] = field(default_factory=list)
    # Of `id` and `serial`, those that are known and unique.
    known_by: set[str] = field(default_factory=set)

    def place_in(self, run: int) -> Part:
        return self.sightings[max(bisect_right(self.runs, run) - 1, 0)].place if self.runs else self.place


class Timeline:
    """The runs in order of time, and the parts in them. Here a run's number is its position in that order."""

    def __init__(self, runs: Sequence[Run]) -> None:
        order = sorted(range(len(runs)), key=lambda number: runs[number].source.time)
        self.runs = [runs[number] for number in order]
        # By a run's number in the ledger.
        self.positions = sorted(range(len(runs)), key=order.__getitem__)
        self.tracks: list[Track] = []
        self.last_runs = {host: number for number, run in enumerate(self.runs) for host in run.hosts}
        # The runs in which a place got a new part, and those parts.
        self._tenants: dict[Part, tuple[list[int], list[Track]]] = {}
        self._sightings: dict[tuple[str, int], list[Sighting]] = {}
        self._spellings: dict[Part, Part] = {}
        self._named: dict[_Name, Track] = {}
        self._shared = self._shared_names()
        for number, sighting in self._all_sightings():
            self._follow(number, sighting)

    def time(self, run: int) -> datetime:
        return self.runs[run].source.time

    def track_at(self, place: Part, run: int) -> Track:
        """Returns the part that was in a place. One that has vanished, and is seen nowhere else, still counts."""
        if place not in self._tenants:
            self._tenants[place] = [0], [self._new(place)]
        starts, tracks = self._tenants[place]
        return tracks[max(bisect_right(starts, run) - 1, 0)]

    def tenants_of(self, place: Part) -> list[Track]:
        self.track_at(place, 0)
        return self._tenants[place][1]

    def spelled(self, place: Part) -> Part:
        """Returns a place under the name that reports give it, with a GPU's PCI function."""
        return self._spellings.get(place, place)

    def subject(self, track: Track) -> Subject:
        place = self.spelled(track.place)
        subject = Subject(kind=place.kind, host=place.host, device=place.device)
        if not track.runs:
            return subject
        cards = [each.card for each in reversed(track.sightings) if each.card]
        serials = [card.serial for card in cards] or [each.host.chassis_serial for each in reversed(track.sightings)]
        return replace(
            subject,
            model=cards[0].model if cards else track.sightings[-1].host.product,
            id=next(card.id for card in cards if card.id) if "id" in track.known_by else "",
            serial=next(filter(None, serials), "") if track.known_by else "",
            gone_after=self.time(track.runs[-1]) if track.runs[-1] < self.last_runs[place.host] else None,
        )

    def moves(self) -> list[Move]:
        """Lists the moves. The cards of a host that got another name have not moved."""
        moves = [
            Move(self.subject(track), self.time(run), str(was.spelled), str(now.spelled))
            for track in self.tracks
            for run, (was, now) in zip(track.runs[1:], pairwise(track.sightings), strict=True)
            if was is not now and now.is_elsewhere_than(was) and not self._went_with_its_host(was, now, run)
        ]
        return sorted(moves, key=lambda move: (move.time, move.after))

    def _went_with_its_host(self, was: Sighting, now: Sighting, run: int) -> bool:
        if not now.card or was.place.host == now.place.host:
            return False
        host = self.track_at(Part("host", now.place.host), run)
        return host.place_in(run - 1).host == was.place.host

    def changes(self, track: Track, after: int, until: int) -> list[Change]:
        """Lists what changed for a part after one run, up to and with another."""
        steps = range(max(bisect_right(track.runs, after), 1), bisect_right(track.runs, until))
        return [
            Change(self.time(track.runs[step]), *each)
            for step in steps
            if track.sightings[step - 1] is not track.sightings[step]
            for each in dict.fromkeys(_differences(track.sightings[step - 1], track.sightings[step]))
        ]

    @staticmethod
    def run_before(track: Track, run: int) -> int:
        index = bisect_left(track.runs, run)
        return track.runs[index - 1] if index else run

    def _all_sightings(self) -> Iterator[tuple[int, Sighting]]:
        for number, run in enumerate(self.runs):
            for host, inventory in run.hosts.items():
                if (key := (host, id(inventory))) not in self._sightings:
                    self._sightings[key] = _sightings_in(host, inventory)
                for sighting in self._sightings[key]:
                    yield number, sighting

    def _shared_names(self) -> set[_Name]:
        """Finds the ids and serials that several parts have, as in cloned VMs and on the simulator.

        Such a name is in two places in one run, or turns up elsewhere while its host goes on reporting it. A move from
        a host that never reports again can't be verified: one is believed. The simulator gives all hosts the same ids,
        so there the host must have reported more than once.
        """
        shared, unverified = set(), Counter[_Name]()
        latest: dict[_Name, tuple[int, Part]] = {}
        # The last run that had a name in a place which it has left, and each host's runs.
        left: dict[tuple[_Name, Part], int] = {}
        runs_of: dict[str, list[int]] = {}
        for number, (place, _, card, names) in self._all_sightings():
            if not card:
                runs_of.setdefault(place.host, []).append(number)
            for name in names:
                then, there = latest.get(name, (number, place))
                latest[name] = number, place
                if there is place or there == place or name in shared:
                    continue
                left[name, there] = then
                unverified[name] += self.last_runs[there.host] == then
                never_left = runs_of[place.host][-2:-1] == [left.get((name, place))]
                believed = 0 if self.runs[number].simulated and not runs_of[there.host][1:] else 1
                if then == number or never_left or unverified[name] > believed:
                    shared.add(name)
        return shared

    def _follow(self, run: int, sighting: Sighting) -> None:
        place = sighting.place
        starts, tenants = self._tenants.setdefault(place, ([], []))
        track = tenants[-1] if tenants else None
        if track is None or track.sightings[-1] is not sighting:
            names = [name for name in sighting.names if name not in self._shared]
            kinds = {kind for _, kind, _ in names}
            # Without a name in common, nothing says that the part in this place is another than before.
            stayed = track if track and track.place == place and kinds.isdisjoint(track.known_by) else None
            named = [self._named[name] for name in names if name in self._named]
            if "id" in kinds and names[0] not in self._named:  # The cards on one board may share its serial.
                named = [each for each in named if "id" not in each.known_by]
            track = next((each for each in named if each.runs[-1] != run), stayed) or self._new(place)
            self._named |= dict.fromkeys(names, track)
            track.place, track.known_by = place, track.known_by | kinds
            if tenants[-1:] != [track]:
                starts.append(run)
                tenants.append(track)
                self._spellings[place] = sighting.spelled
        track.runs.append(run)
        track.sightings.append(sighting)

    def _new(self, place: Part) -> Track:
        self.tracks.append(Track(len(self.tracks), place))
        return self.tracks[-1]


def _sightings_in(host: str, inventory: HostInventory) -> list[Sighting]:
    """Returns that of the host first."""
    cards = {whole_card(Part(card.kind, host, card.device)): card for card in inventory.cards}
    return [
        Sighting(Part("host", host), inventory, None, _names("host", serial=inventory.chassis_serial)),
        *(
            Sighting(place, inventory, card, _names(card.kind, id=_bare(card.id), serial=card.serial))
            for place, card in cards.items()
        ),
    ]


def _names(kind: str, **texts: str) -> tuple[_Name, ...]:
    return tuple((kind, what, text) for what, text in texts.items() if text.strip("0"))


def _bare(text: str) -> str:
    """Drops what differs between spellings of one id."""
    return re.sub("^gpu-|^0x|[-:]", "", card_id(text).lower())


def _differences(was: Sighting, now: Sighting) -> Iterator[tuple[str, str, str]]:
    if now.is_elsewhere_than(was):
        yield "place", str(was.spelled), str(now.spelled)
    before, after = was.host, now.host
    if was.card and now.card:
        before = HostInventory(
            versions=before.versions, cards=(replace(was.card, device="", bdf="", id="", serial=""),)
        )
        after = HostInventory(versions=after.versions, cards=(replace(now.card, device="", bdf="", id="", serial=""),))
    for change in host_changes(before, after):
        match change:
            case VersionChanged():
                yield change.name, change.before, change.after
            case ChassisSwapped():
                yield "chassis", change.before, change.after
            case FirmwareChanged():
                yield "firmware", change.before.firmware, change.after.firmware
            case DriverChanged():
                yield "NIC driver", change.before.driver, change.after.driver
            case CardSwapped():
                yield "card", change.before.serial or change.before.id, change.after.serial or change.after.id
