"""Reads the error counters of a host's devices."""

from collections.abc import Sequence

from hva.drivers.call_hooks import in_flight
from hva.drivers.nvml import read_nvml_counters
from hva.machine import pci
from hva.machine.counters import aer_on_path, cassini_counters, efa_counters, port_counters, ras_counters
from hva.machine.files import Root
from hva.machine.network import INTERFACES
from hva.model.diagnosis import Counters
from hva.model.facts import HostFacts
from hva.model.parts import Part
from hva.placement.fabric import NicPort, all_rails
from hva.placement.scope import gpus_of


def read_counters(root: Root, facts: HostFacts, ordinals: Sequence[int], ports: Sequence[str]) -> Counters:
    """Reads the counters of these GPUs and ports, and of the PCIe links above each."""
    # A partition's address is its GPU's, with another function.
    slots = {(facts.runtime.devices[ordinal].bdf or "").partition(".")[0] for ordinal in ordinals}
    gpus = [gpu for gpu in gpus_of(facts) if gpu.bdf.partition(".")[0] in slots]
    addresses = [gpu.bdf for gpu in gpus if gpu.vendor == "nvidia"]
    nvidia = read_nvml_counters(addresses) if addresses else {}
    counters: Counters = {}
    with in_flight("a read of sysfs"):
        for gpu in gpus:
            counters[Part("gpu", facts.name, gpu.bdf)] = card_counters(root, gpu.bdf) | nvidia.get(gpu.bdf, {})
        for rail in all_rails(facts.topology):
            if str(rail) in ports:
                counters[Part("nic", facts.name, str(rail))] = nic_port_counters(root, rail) | card_counters(
                    root, rail.nic.bdf
                )
    return counters


def nic_port_counters(root: Root, rail: NicPort) -> dict[str, int]:
    place, netdev = (rail.nic.name, rail.port.number), rail.port.netdev
    counters = port_counters(root, *place, "counters") | port_counters(root, *place, "hw_counters")
    if rail.nic.provider == "efa":
        counters |= efa_counters(root, rail.nic.name)
    elif rail.nic.provider == "cxi":
        counters |= cassini_counters(root, rail.nic.name)
    has_carrier = netdev and (rail.port.link_layer == "Ethernet" or rail.nic.provider == "cxi")
    if has_carrier and (downs := root.number(f"{INTERFACES}/{netdev}/carrier_down_count")) is not None:
        counters["carrier_down_count"] = downs
    return counters


def card_counters(root: Root, address: str | None) -> dict[str, int]:
    card = pci.function_above(root, f"{pci.DEVICES}/{address}") if address else None
    return ras_counters(card) | aer_on_path(card) if card else {}
