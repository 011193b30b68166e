"""Describes a host and its cards for the report's `inventory`."""

from collections.abc import Iterator, Mapping

from msgspec.structs import replace

from hva.machine.labels import filled_in
from hva.machine.nics import chip_name, rated_gbps
from hva.model.facts import HostFacts
from hva.model.inventory import Card, CardReading, HostInventory, card_id
from hva.model.topology import NetworkCard, RdmaNic, Topology
from hva.placement.environment import gpu_key
from hva.placement.scope import Device, devices_of

_MAKERS = {"amd": ("AMD", 0x1002), "nvidia": ("NVIDIA", 0x10DE), "intel": ("Intel", 0x8086)}


def inventory_of(facts: HostFacts, readings: Mapping[str, CardReading]) -> HostInventory:
    """Describes the host. `readings` are those of the end of the run, by each card's `device`."""
    topology, gpus = facts.topology, whole_gpus(facts)
    cards = (*(_gpu_card(name, device) for name, device in gpus.items()), *_nic_cards(topology))
    return HostInventory(
        product=topology.chassis.product,
        chassis_serial=topology.chassis.serial,
        boot_id=topology.chassis.boot_id,
        versions=versions_of(facts),
        cards=tuple(_completed(card, topology, readings.get(card.device, CardReading())) for card in cards),
    )


def versions_of(facts: HostFacts) -> dict[str, str]:
    """Returns the known versions of what a host has only one of."""
    topology, runtime = facts.topology, facts.runtime
    drivers = (device.gpu.driver_version for device in devices_of(facts) if device.gpu)
    versions = {
        "bios": topology.chassis.bios,
        "kernel": topology.kernel,
        "os": topology.os,
        "driver": next(filter(None, drivers), None),
        "cuda": runtime.cuda_version,
        "rocm": runtime.rocm_version,
        "nccl": facts.collectives.version if facts.collectives else None,
        "libfabric": facts.ofi.version if facts.ofi else None,
    }
    return {name: version for name, version in versions.items() if version}


def whole_gpus(facts: HostFacts) -> dict[str, Device]:
    """Returns the first partition of each GPU, by the GPU's name in a Part."""
    gpus: dict[str, Device] = {}
    for device in devices_of(facts):
        gpus.setdefault(device.gpu.bdf if device.gpu else device.bdf or str(device.ordinal), device)
    return gpus


def nics_of(topology: Topology) -> dict[str, RdmaNic | NetworkCard]:
    """Returns the RDMA devices by name, and by address the cards that could have one."""
    idle = (card for card in topology.other_cards if card.infiniband or rated_gbps((card.vendor_id, card.device_id)))
    return {**{nic.name: nic for nic in topology.nics if not nic.deviceless}, **{card.bdf: card for card in idle}}


def _gpu_card(name: str, device: Device) -> Card:
    gpu, listed = device.gpu, device.listed
    # The runtime gives a MIG instance's own UUID and name.
    whole = None if gpu and gpu.mig else listed
    card = Card(
        kind="gpu",
        device=name,
        bdf=gpu.bdf if gpu else device.bdf or "",
        model=filled_in(gpu.name if gpu else None)
        or (listed.name.partition(" MIG ")[0] if listed else "")
        or _by_ids(device),
        id=card_id(whole.uuid if whole else None) or card_id(gpu.uuid if gpu else None),
    )
    if gpu is None:
        return card
    driver = _driver(gpu.driver, gpu.driver_version)
    return replace(card, serial=filled_in(gpu.serial), firmware=gpu.vbios or "", driver=driver)


def _by_ids(device: Device) -> str:
    """Names a GPU that no driver does: `NVIDIA H100 [10de:2330]`."""
    if device.gpu is None:
        return ""
    maker, vendor_id = _MAKERS[device.gpu.vendor]
    return f"{maker} {(gpu_key(device) or 'GPU').upper()} [{vendor_id:04x}:{device.gpu.device_id or 0:04x}]"


def _nic_cards(topology: Topology) -> Iterator[Card]:
    for name, nic in nics_of(topology).items():
        chip = chip_name((nic.vendor_id, nic.device_id))
        card = Card(kind="nic", device=name, bdf=nic.bdf or "", model=chip, driver=nic.driver or "")
        if isinstance(nic, RdmaNic):
            card = replace(
                card,
                model=f"{chip} ({nic.board_id})" if chip and nic.board_id else chip or nic.board_id or "",
                id=card_id(nic.node_guid),
                firmware=filled_in(nic.fw_ver),
                driver=_driver(nic.driver, nic.driver_version),
            )
        yield card


def _driver(name: str | None, version: str | None) -> str:
    return " ".join(filter(None, (name, version)))


def _completed(card: Card, topology: Topology, reading: CardReading) -> Card:
    return replace(
        card,
        slot=topology.slots.get(card.bdf, ""),
        serial=reading.label.serial or card.serial,
        part_number=reading.label.part_number,
        firmware=card.firmware or reading.label.firmware,
        counters=reading.counters,
    )
