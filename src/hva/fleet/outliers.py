"""Finds the hosts of a fleet whose versions and settings differ from most."""

from collections.abc import Hashable, Iterator

from hva.fleet.rails import sweep_rails
from hva.model.facts import HostFacts, RankSlot
from hva.model.fleet import Outlier
from hva.model.hosts import fold_hosts
from hva.model.inventory import HostInventory, Inventory
from hva.placement.fabric import rail_at
from hva.runner.state import Layout

# What it is, among which devices it should be the same, and its value.
_Trait = tuple[str, Hashable, object]


def outliers(layout: Layout, inventory: Inventory) -> tuple[Outlier, ...]:
    """Finds the hosts whose versions and settings differ from most. In a tie, the first host's value wins."""
    rails = sweep_rails(layout.facts, layout.config)
    seen: dict[tuple[str, Hashable], dict[str, list[str]]] = {}
    for slot in layout.slots:
        facts = layout.facts[slot.host]
        firmware = _firmware(inventory[facts.name]) if slot.worker_index == 0 and facts.name in inventory else ()
        for what, among, value in (*_traits(facts, slot, rails[slot.host]), *firmware):
            seen.setdefault((what, among), {}).setdefault(str(value or "unknown"), []).append(facts.name)
    odd: dict[tuple[str, str, str], list[str]] = {}
    for (what, _), values in seen.items():
        usual, *others = sorted(values, key=lambda value: -len(values[value]))
        for value in others:
            odd.setdefault((what, value, usual), []).extend(values[value])
    return tuple(Outlier(*difference, fold_hosts(hosts)) for difference, hosts in odd.items())


def _firmware(host: HostInventory) -> Iterator[_Trait]:
    if bios := host.versions.get("bios"):
        yield "the BIOS", host.product, bios
    yield from (("the VBIOS", card.model, card.firmware) for card in host.cards if card.kind == "gpu" and card.firmware)


def _traits(facts: HostFacts, slot: RankSlot, rails: dict[str, str]) -> Iterator[_Trait]:
    topology, runtime = facts.topology, facts.runtime
    if slot.worker_index == 0:
        yield "the kernel", None, topology.kernel
        yield "ROCm", None, runtime.rocm_version
        yield "CUDA", None, runtime.cuda_version
        yield from [("libfabric", None, facts.ofi.version)] if facts.ofi else ()
        yield "the number of GPUs", None, str(len(runtime.devices))
        yield from (("the GPU driver", gpu.vendor, gpu.driver_version) for gpu in topology.gpus)
    if not slot.extra_gpu and (own := rail_at(facts, slot)):
        rail, gid = rails.get(str(own), str(own)), own.port.gid(slot.placement.gid_index)
        yield "NIC firmware", (own.nic.board_id, own.kind), own.nic.fw_ver
        yield "the NIC driver", own.nic.driver, own.nic.driver_version
        yield "the MTU", rail, own.port.mtu
        yield "the link rate", rail, own.port.rate
        yield "the GID type", rail, gid and f"{gid.type}, IPv{4 if gid.ipv4 else 6}"
