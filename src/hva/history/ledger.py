"""Holds what many reports say, in little memory: what they repeat is kept once, and numbers are kept in arrays."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import Literal, NamedTuple, TypeVar, cast

import numpy as np
from msgspec.structs import replace

from hva.files.storage import valid_utf8
from hva.history.blame import Blame
from hva.history.counters import tolerated_between_runs
from hva.history.digest import Digest, Place, Quantity
from hva.history.folders import files_under, time_of
from hva.history.readers import digests_of
from hva.history.trends import Numbers
from hva.measure.by_part import whole_card
from hva.model.errors import UsageError
from hva.model.history import PassedOver, Source
from hva.model.inventory import HostInventory
from hva.model.parts import Part

T = TypeVar("T", bound=Hashable)


class Run(NamedTuple):
    source: Source
    simulated: bool
    checks: frozenset[str]
    # Without their boot ids and their counts. Equal ones are the same object.
    hosts: dict[str, HostInventory]
    boots: dict[str, str]
    blame: list[Blame]


class Column:
    """The values of one quantity or counter. Runs and places are given by their numbers in the ledger."""

    def __init__(self, precision: Literal["f", "d"]) -> None:
        self.places, self.values = array("i"), array(precision)
        # As in `Readings`.
        self.restated: dict[int, float] = {}
        # How many values each run has.
        self._counts = Counter[int]()

    def add(self, run: int, readings: Iterable[float], places: Iterable[int]) -> None:
        before = len(self.values)
        self.places.extend(places)
        self.values.extend(readings)
        self._counts[run] += len(self.values) - before

    @property
    def runs(self) -> Numbers:
        return np.repeat(np.array(list(self._counts), dtype=np.int64), list(self._counts.values()))


class Ledger:
    def __init__(self) -> None:
        # In the order in which they were read.
        self.runs: list[Run] = []
        self.places: dict[Place, int] = {}
        self.figures: dict[Quantity, Column] = defaultdict(lambda: Column("f"))
        self.counters: dict[str, Column] = defaultdict(lambda: Column("d"))
        self.copies: list[str] = []
        self.passed_over: list[PassedOver] = []
        self._fingerprints: set[int] = set()
        self._kept: dict[Hashable, object] = {}
        self._inventories: dict[Hashable, HostInventory] = {}
        self._card_places: dict[tuple[str, str, str], int] = {}

    def read(self, paths: Sequence[str]) -> None:
        files = list(files_under(paths))
        for path, digest in zip(files, digests_of(files), strict=True):
            try:
                if isinstance(digest, UsageError):
                    raise digest
                self.add(path, digest)
            except UsageError as error:
                self.passed_over.append(PassedOver(valid_utf8(path), valid_utf8(str(error))))

    def add(self, path: str, digest: Digest) -> None:
        if not digest.hosts:
            raise UsageError(f"{path}: it lists no host" + (f": {digest.stopped}" if digest.stopped else ""))
        time, dated_by = time_of(path, digest.started)
        hosts = {self._once(host): self._without_counts(each) for host, each in digest.hosts.items()}
        figures = (hash((*each.values, *each.restated.values())) for each in digest.figures.values())
        contents = (*hosts, *map(id, hosts.values()), *digest.blame, *figures)
        if (fingerprint := hash((digest.started, digest.durations, contents))) in self._fingerprints:
            self.copies.append(valid_utf8(path))
            return
        self._fingerprints.add(fingerprint)
        number, places = len(self.runs), self.places
        for quantity, readings in digest.figures.items():
            column = self.figures[quantity]
            column.restated |= {len(column.values) + index: value for index, value in readings.restated.items()}
            column.add(number, readings.values, [places.setdefault(place, len(places)) for place in readings.places])
        for host, inventory in digest.hosts.items():
            for card in inventory.cards:
                for name, count in card.counters.items() if card.counters else ():
                    if tolerated_between_runs(name) is not None and 0 < count < 2**63:
                        if (at := self._card_places.get(key := (card.kind, host, card.device))) is None:
                            at = self._card_places[key] = places.setdefault((whole_card(Part(*key)),), len(places))
                        self.counters[name].add(number, [count], [at])
        source = Source(path=valid_utf8(path), time=time, dated_by=dated_by, stopped=digest.stopped)
        boots = {host: self._once(digest.hosts[host].boot_id) for host in hosts}
        self.runs.append(Run(source, digest.simulated, self._once(digest.checks), hosts, boots, digest.blame))

    def _once(self, value: T) -> T:
        return cast("T", self._kept.setdefault(value, value))

    def _without_counts(self, whole: HostInventory) -> HostInventory:
        """Leaves each card only whether its counters were read."""
        bare = tuple(replace(card, counters=None) for card in whole.cards)
        read = tuple(card.counters is not None for card in whole.cards)
        key = bare, read, whole.product, whole.chassis_serial, *whole.versions.items()
        if (kept := self._inventories.get(key)) is None:
            cards = (card if card.counters is None else replace(card, counters={}) for card in whole.cards)
            kept = self._inventories[key] = replace(whole, boot_id="", cards=tuple(cards))
        return kept
