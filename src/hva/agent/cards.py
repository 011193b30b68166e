"""Reads the labels and error counters of all a host's cards from its files, at the end of a run."""

from hva.agent.counters import card_counters, nic_port_counters
from hva.diagnose.counters import of_the_hardware
from hva.drivers.nvml import KNOWN_LABELS
from hva.machine import cassini, pci
from hva.machine.files import Root
from hva.machine.gpus import read_vbios
from hva.machine.labels import filled_in, parse_vpd
from hva.model.facts import HostFacts
from hva.model.inventory import CardReading, Label
from hva.model.topology import NetworkCard, RdmaNic
from hva.placement.fabric import NicPort
from hva.placement.inventory import nics_of


def read_cards(root: Root, facts: HostFacts) -> dict[str, CardReading]:
    """Returns a reading by each card's `device`. NVIDIA's driver may know a VBIOS only now that the GPU was used."""
    readings = {}
    for gpu in facts.topology.gpus:
        known = KNOWN_LABELS.get(gpu.bdf, Label())
        label = Label(serial=filled_in(known.serial), firmware=read_vbios(root, gpu) or filled_in(known.firmware))
        readings[gpu.bdf] = CardReading(label, _errors(card_counters(root, gpu.bdf)))
    for name, nic in nics_of(facts.topology).items():
        counters = card_counters(root, nic.bdf)
        errors = _errors(counters)
        for rail in [NicPort(nic, port) for port in nic.ports] if isinstance(nic, RdmaNic) else ():
            prefix = f"port {rail.port.number} " if rail.nic.ports[1:] else ""
            if (of_port := _errors(nic_port_counters(root, rail))) is not None:
                errors = (errors or {}) | {prefix + counter: count for counter, count in of_port.items()}
        readings[name] = CardReading(counters=errors)
    return readings


def read_nic_labels(root: Root, facts: HostFacts) -> dict[str, Label]:
    """Reads each NIC's label. VPD is for root alone and comes four bytes at a time, so a card is asked only once."""
    cards: dict[str, Label] = {}
    labels = {}
    for name, nic in nics_of(facts.topology).items():
        # A VM that has the card may be using the same registers.
        if nic.bdf and not pci.is_passed_through(nic.driver):
            card = pci.card_of(nic.bdf)
            labels[name] = cards[card] = cards.get(card) or _label(root, nic)
    return labels


def _label(root: Root, nic: RdmaNic | NetworkCard) -> Label:
    if isinstance(nic, RdmaNic) and nic.provider == "cxi":
        serial = filled_in(root.text(f"{cassini.DEVICES}/{nic.name}/device/fru/serial_number"))
        return Label(serial=serial, part_number=nic.board_id or "")
    return parse_vpd(root.raw(f"{pci.DEVICES}/{nic.bdf}/vpd") or b"")


def _errors(counters: dict[str, int]) -> dict[str, int] | None:
    return of_the_hardware(counters) if counters else None
