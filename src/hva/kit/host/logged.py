"""Lays the events of the kernel's log to the parts of a host, and judges those of a run."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hva.diagnose.kernel_log import OFF_THE_BUS, ErrorClass, Event, events_in
from hva.diagnose.table import finding
from hva.drivers.linux import read_kmsg
from hva.kit.host.fixture import Machine
from hva.machine import pci
from hva.model.diagnosis import LogReading
from hva.model.parts import Part
from hva.model.result import Finding
from hva.model.topology import PciGpu, RdmaNic

_QUOTED = 200
_LAST_LINES = 8


class LoggedPart(NamedTuple):
    """A part of the host, with the events that the log has about it."""

    part: Part
    # In the log's order.
    events: Sequence[Event]
    device: PciGpu | RdmaNic | None = None
    # Nothing says whether jobs depend on it.
    optional: bool = False


def logged_parts(machine: Machine, events: Sequence[Event]) -> list[LoggedPart]:
    """Returns the parts in scope that have an error among these events."""
    if not any(event.kind.cause for event in events):
        return []
    nics = [nic for nic in machine.facts.topology.nics if nic.bdf and not nic.withheld_by]
    devices: list[PciGpu | RdmaNic] = [*machine.gpus(), *nics]
    parts = [LoggedPart(machine.part_of(each), _events_of(machine, each.bdf or "", events), each) for each in devices]
    parts += [LoggedPart(part, _events_of(machine, at, events)) for part, at in _other_parts(machine, events).items()]
    for at in _lost(machine, events):
        parts.append(LoggedPart(Part("card", machine.facts.name, at), _events_of(machine, at, events), optional=True))
    # An SMMU of a kernel before 6.14 names no device; a later one does so in a further line.
    unplaced = not any(event.source == "iommu" and event.address for event in events)
    own = [event for event in events if event.source == "host" or (event.source == "iommu" and unplaced)]
    parts.append(LoggedPart(machine.part_of(None), own))
    return [part for part in parts if any(event.kind.cause for event in part.events)]


def _other_parts(machine: Machine, events: Sequence[Event]) -> dict[Part, str]:
    """Returns the addresses of NVSwitches, of GPUs that only the runtime knows, and of those that left the bus."""
    host = machine.facts.name
    parts = {Part("gpu", host, each.bdf): each.bdf for each in machine.devices if each.bdf and not each.gpu}
    if machine.gpus("nvidia"):
        switches = {event.address for event in events if event.source == "nvswitch"}
        switches |= set(machine.nvswitches)
        parts |= {Part("component", host, f"NVSwitch {at}"): at for at in sorted(switches) if at}
    if machine.facts.topology.gpus and not any(each.withheld_by for each in machine.devices):
        fallen = (event for event in events if event.kind.cause == OFF_THE_BUS.cause and event.address)
        for address in (f"{_slot(event.address)}.0" for event in fallen):
            if not machine.root.exists(f"{pci.DEVICES}/{address}"):
                parts[Part("gpu", host, address)] = address
    return parts


def _lost(machine: Machine, events: Sequence[Event]) -> list[str]:
    """Returns the cards like the fabric's that have no RDMA device: a driver removes it when the firmware stops."""
    nics = machine.facts.topology.nics
    failed = {each.address for each in events if each.source == "nic" and each.kind.fatal} - {nic.bdf for nic in nics}
    cards = filter(None, (pci.function_above(machine.root, f"{pci.DEVICES}/{at}") for at in sorted(failed) if at))
    models = {(nic.vendor_id, nic.device_id) for nic in nics}
    return [card.bdf for card in cards if (card.id("vendor"), card.id("device")) in models]


def _events_of(machine: Machine, address: str, events: Sequence[Event]) -> list[Event]:
    """Selects those of one function, of the PCIe links above it, and of NVIDIA's driver as a whole."""
    function = pci.function_above(machine.root, f"{pci.DEVICES}/{address}")
    bridges = {bridge.bdf for bridge in function.bridges} if function else set()
    nvidia = function is None or function.id("vendor") == 0x10DE

    def is_ours(event: Event) -> bool:
        if not event.address:
            return nvidia and event.source == "nvidia" and not event.kind.cause
        if event.source == "pcie" and event.address in bridges:
            return True
        return event.address in (address, _slot(address))

    return list(filter(is_ours, events))


def _slot(address: str) -> str:
    return address.partition(".")[0]


def last_errors(events: Sequence[Event]) -> Iterator[tuple[int, Event]]:
    """Yields the last event of each class of error, and its position."""
    positions: dict[ErrorClass, list[int]] = {}
    for position, event in enumerate(events):
        positions.setdefault(event.kind, []).append(position)
    for kind, found in positions.items():
        if kind.cause and len(found) >= kind.fewest:
            yield found[-1], events[found[-1]]


def is_needed(machine: Machine, part: LoggedPart) -> bool:
    """Tells whether jobs surely depend on the part."""
    if not isinstance(part.device, RdmaNic):
        return not part.optional
    return any(machine.needs_rail(rail) for rail in machine.fabric.ports if rail.nic == part.device)


def event_finding(
    machine: Machine, part: LoggedPart, event: Event, when: str, *, sure: bool, remedy: str | None = None
) -> Finding:
    """Makes the finding of a logged error. `when` is the summary up to the quoted line, with `{}` for the error."""
    what = event.kind.what + (f" ({event.code})" if event.code else "")
    summary = f"{when.format(what)}: {event.line[:_QUOTED]}"
    found = finding(event.kind.cause, part.part, summary, severity="error" if sure else "warning", remedy=remedy)
    return replace(found, log=_lines_around(event, part.events))


def _lines_around(event: Event, events: Sequence[Event]) -> tuple[str, ...]:
    """Returns the first of the part's lines, which may be the root of the rest, the event's, and the last ones."""
    lines = list(dict.fromkeys(each.line for each in events))
    kept = {lines[0], event.line, *lines[-_LAST_LINES:]}
    return tuple(line for line in lines if line in kept)


def read_news(machine: Machine, after: int | None) -> LogReading:
    """Judges what was logged after the record of that number. With None, it only finds where the log ends."""
    records = read_kmsg()
    if records is None:
        return LogReading(None)
    events = events_in(record.text for record in records if after is not None and record.number > after)
    findings: dict[tuple[Part, str], Finding] = {}
    for part in logged_parts(machine, events):
        for _, event in sorted(last_errors(part.events), key=lambda each: each[1].kind.fatal):
            sure = event.kind.fatal and is_needed(machine, part)
            found = event_finding(machine, part, event, "during this run the kernel logged {}", sure=sure)
            findings[part.part, event.kind.cause] = replace(found, evidence="observed")
    return LogReading(records[-1].number if records else -1, tuple(findings.values()))
