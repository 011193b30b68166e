"""Tells what has changed in a host between two of its inventories. What one of them doesn't know is no change."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from hva.model.inventory import Card, HostInventory


@dataclass(frozen=True)
class VersionChanged:
    # A key of `HostInventory.versions`.
    name: str
    before: str
    after: str


@dataclass(frozen=True)
class ChassisSwapped:
    # The serial numbers.
    before: str
    after: str


@dataclass(frozen=True)
class _OfACard:
    before: Card
    after: Card


class FirmwareChanged(_OfACard):
    """The card in this place has other firmware. If it was swapped, that is a change of its own."""


class DriverChanged(_OfACard):
    """A NIC has another kernel driver. That of the GPUs is among the host's versions."""


class CardSwapped(_OfACard):
    """Another card is in this place."""


class CardMoved(_OfACard):
    """The same card has another address or name."""


@dataclass(frozen=True)
class CardAdded:
    card: Card


@dataclass(frozen=True)
class CardGone:
    card: Card


@dataclass(frozen=True)
class CounterGrew:
    card: Card
    name: str
    before: int
    after: int
    # The host has booted, or the counter was cleared, in between.
    restarted: bool

    @property
    def rise(self) -> int:
        """Returns the least that it has risen by. Some counters outlast a boot, and others start from zero."""
        return self.after - self.before if self.after > self.before else self.after


HostChange = (
    VersionChanged
    | ChassisSwapped
    | FirmwareChanged
    | DriverChanged
    | CardSwapped
    | CardMoved
    | CardAdded
    | CardGone
    | CounterGrew
)


def host_changes(before: HostInventory, after: HostInventory) -> list[HostChange]:
    if before == after:
        return []
    changes: list[HostChange] = [
        VersionChanged(name, was, after.versions[name])
        for name, was in before.versions.items()
        if _differ(was, after.versions.get(name, ""))
    ]
    if _differ(before.chassis_serial, after.chassis_serial):
        changes.append(ChassisSwapped(before.chassis_serial, after.chassis_serial))
    for kind in ("gpu", "nic"):
        earlier, later = ([card for card in side.cards if card.kind == kind] for side in (before, after))
        # Only an inventory that was read from a running host shows that it has none. Older reports may just list none.
        if (earlier or before.boot_id) and (later or after.boot_id):
            changes += _card_changes(earlier, later, _differ(before.boot_id, after.boot_id))
    return changes


def is_same_card(one: Card, other: Card) -> bool | None:
    """Goes by the UUID or GUID, or else by the serial number. Returns None if the two have neither in common."""
    for pair in ((one.id, other.id), (one.serial, other.serial)):
        # A virtual function's GUID is all zeros until it is given one.
        if all(text.strip("0:") for text in pair):
            return pair[0].lower() == pair[1].lower()
    return None


def _card_changes(earlier: list[Card], later: list[Card], rebooted: bool) -> Iterator[HostChange]:
    def paired(fits: Callable[[Card, Card], object]) -> list[tuple[Card, Card]]:
        """Takes the pairs that fit out of both lists."""
        pairs = []
        for was in list(earlier):
            if now := next((each for each in later if fits(was, each)), None):
                earlier.remove(was)
                later.remove(now)
                pairs.append((was, now))
        return pairs

    stayed = paired(lambda was, now: _in_one_place(was, now) and is_same_card(was, now))
    for was, now in [*stayed, *paired(is_same_card), *paired(_in_one_place), *_by_order(earlier, later)]:
        if swapped := is_same_card(was, now) is False:
            yield CardSwapped(was, now)
        elif _differ(was.bdf, now.bdf) or (was.kind == "nic" and was.device != now.device):
            yield CardMoved(was, now)
        if _differ(was.firmware, now.firmware):
            yield FirmwareChanged(was, now)
        if was.kind == "nic" and _differ(was.driver, now.driver):
            yield DriverChanged(was, now)
        if not swapped:
            yield from _risen(was, now, rebooted)
    yield from map(CardGone, earlier)
    yield from map(CardAdded, later)


def _in_one_place(one: Card, other: Card) -> bool:
    return one.bdf.lower() == other.bdf.lower() if one.bdf and other.bdf else one.device == other.device


def _by_order(earlier: list[Card], later: list[Card]) -> Sequence[tuple[Card, Card]]:
    """Takes out as many GPUs as both lists have, if one knows only their ordinals."""
    placed = [any(card.bdf or card.kind == "nic" for card in side) for side in (earlier, later)]
    count = min(len(earlier), len(later)) if placed[0] != placed[1] else 0
    return [(earlier.pop(0), later.pop(0)) for _ in range(count)]


def _risen(was: Card, now: Card, rebooted: bool) -> Iterator[CounterGrew]:
    if was.counters is None or now.counters is None:
        return
    for name, count in now.counters.items():
        if count > 0 and count != (earlier := was.counters.get(name, 0)):
            yield CounterGrew(now, name, earlier, count, rebooted or count < earlier)


def _differ(one: str, other: str) -> bool:
    return bool(one and other) and one != other
