"""Lists what the hosts are made of now and were not in the baselines: versions, firmware, cards and counters."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

from hva.measure.host_changes import (
    CardAdded,
    CardGone,
    CardMoved,
    CardSwapped,
    ChassisSwapped,
    CounterGrew,
    DriverChanged,
    FirmwareChanged,
    HostChange,
    host_changes,
)
from hva.measure.sides import Change, Side, Sides
from hva.measure.status_changes import ABSENT
from hva.model.inventory import Card
from hva.model.parts import Part

_NAMES = {"rocm": "ROCm", "cuda": "CUDA", "driver": "GPU driver", "os": "OS", "bios": "BIOS", "nccl": "NCCL or RCCL"}
_FIRMWARE = {"gpu": "VBIOS", "nic": "NIC firmware"}
_NIC_DRIVER = "NIC driver"


class Rise(NamedTuple):
    part: Part
    counter: CounterGrew


def version_changes(sides: Sides) -> list[Change]:
    """Lists changed versions and firmware. A host without a baseline is listed for what no baseline has."""
    earlier, later = _versions(sides.before), _versions(sides.after)
    model: dict[str, set[str]] = {}
    for name, _, value in _with_firmware(sides.before, earlier, sides.before.latest if sides.new else ()):
        model.setdefault(name, set()).add(value)
    listed = {name: _listed(values) for name, values in model.items()}
    changes = [
        Change(name, was, now, part=Part("host", host))
        for host in filter(sides.common.__contains__, later)
        for name, now in later[host].items()
        if (was := earlier[host].get(name, now)) != now
    ]
    for host, change in _of_common_hosts(sides):
        if isinstance(change, FirmwareChanged):
            was, now = change.before.firmware, change.after.firmware
            changes.append(Change(_FIRMWARE[change.after.kind], was, now, part=_part(host, change.after)))
        elif isinstance(change, DriverChanged):
            changes.append(
                Change(_NIC_DRIVER, change.before.driver, change.after.driver, part=_part(host, change.after))
            )
    changes += [
        Change(name, listed[name], now, part=part)
        for name, part, now in _with_firmware(sides.after, later, sides.new)
        if now not in model.get(name, (now,))
    ]
    suites = _of_the_suite(sides.before), _of_the_suite(sides.after)
    return changes + [
        Change(name, was, now) for name, was in suites[0].items() if was and (now := suites[1][name]) not in ("", was)
    ]


def card_changes(sides: Sides) -> list[Change]:
    """Lists the cards that were swapped, moved, added or taken out. One that is gone is a regression."""
    homes = {
        card.id.lower(): _part(host, card)
        for host, run in sides.before.latest.items()
        for card in (run.hosts[host].cards if host in run.hosts else ())
        if card.id
    }

    def came_from(host: str, card: Card) -> str:
        home = homes.get(card.id.lower())
        return f"it was {home}" if home and home.host != host else ""

    changes = []
    for host, change in _of_common_hosts(sides):
        match change:
            case ChassisSwapped(was, now):
                changes.append(Change("swapped", f"chassis {was}", f"chassis {now}", part=Part("host", host)))
            case CardSwapped(before=old, after=card):
                changes.append(
                    Change("swapped", _name(old), _name(card), False, came_from(host, card), _part(host, card))
                )
            case CardMoved(before=old, after=card):
                changes.append(Change("moved", _place(old), _place(card), False, _name(card), _part(host, card)))
            case CardAdded(card):
                changes.append(Change("added", ABSENT, _name(card), False, came_from(host, card), _part(host, card)))
            case CardGone(card):
                changes.append(Change("gone", _name(card), ABSENT, True, part=_part(host, card)))
    return sorted(changes, key=lambda change: not change.regression)


def counter_rises(sides: Sides) -> list[Rise]:
    """Lists the error counters that have grown since each host's last baseline, the largest rise first."""
    rises = (
        Rise(_part(host, each.card), each) for host, each in _of_common_hosts(sides) if isinstance(each, CounterGrew)
    )
    return sorted(rises, key=lambda each: -each.counter.rise)


def _of_common_hosts(sides: Sides) -> Iterator[tuple[str, HostChange]]:
    for host, run in sides.after.latest.items():
        if host in sides.common and host in run.hosts and host in (earlier := sides.before.latest[host].hosts):
            yield from ((host, change) for change in host_changes(earlier[host], run.hosts[host]))


def _versions(side: Side) -> dict[str, dict[str, str]]:
    """Returns each host's versions and kinds of device, each from the last run that knows it."""
    hosts: dict[str, dict[str, str]] = {host: {} for host in side.latest}
    for run in side.runs:
        for host, inventory in run.hosts.items():
            hosts[host] |= {_NAMES.get(name, name): version for name, version in inventory.versions.items()}
        for host, seen in {node.host: node.environment for node in reversed(run.report.nodes)}.items():
            kinds = {"GPU model": seen.gpu_model, "GPU count": str(seen.gpu_count), "NIC vendor": seen.vendor}
            hosts[host] |= {name: value for name, value in kinds.items() if value}
    return hosts


def _with_firmware(
    side: Side, versions: dict[str, dict[str, str]], hosts: Iterable[str]
) -> Iterator[tuple[str, Part, str]]:
    """Yields the name, the part and the value of each version of these hosts and of their cards."""
    for host in hosts:
        yield from ((name, Part("host", host), value) for name, value in versions[host].items())
        inventory = side.latest[host].hosts.get(host)
        for card in inventory.cards if inventory else ():
            known = {_FIRMWARE[card.kind]: card.firmware, _NIC_DRIVER: card.driver * (card.kind == "nic")}
            yield from ((name, _part(host, card), value) for name, value in known.items() if value)


def _of_the_suite(side: Side) -> dict[str, str]:
    reports = [run.report for run in side.runs]
    return {
        "suite": _listed(f"{report.harness.version} ({report.harness.git_sha})" for report in reports),
        # ROCm's suite names none.
        "back end": _listed(report.backend for report in reports if report.backend),
    }


def _listed(values: Iterable[str]) -> str:
    return ", ".join(sorted(set(values)))


def _part(host: str, card: Card) -> Part:
    return Part(card.kind, host, card.device)


def _name(card: Card) -> str:
    return ", ".join(filter(None, (card.id, card.serial and f"serial {card.serial}"))) or card.model or "present"


def _place(card: Card) -> str:
    return " at ".join(dict.fromkeys(filter(None, (card.device, card.bdf))))
