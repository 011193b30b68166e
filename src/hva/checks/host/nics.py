"""Checks that the host has all its fabric's NICs, and that the job's settings take them."""

import re

from msgspec.structs import replace

from hva.checks.host.ports import needed_rails
from hva.kit.host import Damage, Machine, causes, host_check
from hva.machine import cassini, nics, pci
from hva.machine.files import ABSENT, Entry, Folder
from hva.machine.pci import route, share_a_switch
from hva.model.parts import Part
from hva.model.settings import Config
from hva.model.topology import NetworkCard, PciGpu, PciPath
from hva.placement.fabric import NicPort, all_rails, selection
from hva.placement.ports import absent_nics
from hva.placement.rails import Fabric, card_at, fabric_of, grouped, most_reach

_HCA = "NCCL_IB_HCA"
_PACKAGES: dict[str | None, str] = {"efa": "AWS's EFA driver", "cxi": "the Slingshot host software"}


def _pci_rails(machine: Machine) -> list[NicPort]:
    return [rail for rail in machine.fabric.ports if all(rail.model) and not rail.nic.withheld_by]


def _without_rdma(machine: Machine, rails: list[NicPort]) -> dict[str, Entry]:
    cards = {card_at(rail.nic) for rail in rails}
    gone = [nic for nic in machine.facts.topology.nics if card_at(nic) in cards]
    paths = (
        f"{folder}/{name}"
        for nic in gone
        for folder, name in (
            (cassini.DEVICES if nic.provider == "cxi" else nics.DEVICES, nic.name),
            (pci.DEVICES, f"{nic.bdf}/infiniband"),
        )
    )
    return dict.fromkeys(paths, ABSENT)


@causes("nic-missing", gates=False)
def nic_without_driver(machine: Machine) -> Damage:
    """Adds a card of the same model, which no driver has taken."""
    nic, address = next(rail.nic for rail in _pci_rails(machine)), "ffff:ff:00.0"
    ids = {"class": "0x020000", "vendor": f"{nic.vendor_id:#x}", "device": f"{nic.device_id:#x}"}
    return Damage({f"{pci.DEVICES}/{address}/{name}": value for name, value in ids.items()})


@causes("nic-missing")
def nic_off_the_bus(machine: Machine) -> Damage | None:
    rails, gpus = needed_rails(machine), machine.fabric.gpus
    cards = _cards_of_the_fabric(machine)
    if (
        machine.config.nics
        or not len(cards) == len(rails) == len(gpus) == len(machine.gpus())
        or len(gpus) not in (4, 8)
    ):
        return None
    functions = (each for each in pci.functions(machine.root) if pci.card_of(each.bdf) == card_at(rails[0].nic))
    return Damage({**_without_rdma(machine, rails[:1]), **{f"{pci.DEVICES}/{each.bdf}": ABSENT for each in functions}})


@causes("rdma-module-missing")
def unloaded_module(machine: Machine) -> Damage | None:
    rails = needed_rails(machine)
    driver = rails[0].nic.driver
    module = nics.rdma_module_of(driver)
    if not module or machine.config.nics or len({card_at(rail.nic) for rail in rails}) < 4:
        return None
    alike = [rail for rail in all_rails(machine.facts.topology) if rail.nic.driver == driver]
    return Damage({**_without_rdma(machine, alike), f"/sys/module/{driver}": Folder(), f"/sys/module/{module}": ABSENT})


@host_check("inventory", nic_without_driver, nic_off_the_bus, unloaded_module)
def no_nic_is_missing(machine: Machine) -> None:
    """NCCL does without a NIC that has gone, and the GPU beside it then slows every collective."""
    rails, fabric = _pci_rails(machine), machine.fabric
    models = {rail.model for rail in rails}
    for card in machine.facts.topology.other_cards:
        if card in fabric.idle_cards:
            _report_idle(machine, card, sure=not _may_have_roce_off(machine, card))
        elif not card.withheld and not machine.config.nics and (card.vendor_id, card.device_id) in models:
            _report_idle(machine, card, sure=False)
    cards = list(_cards_of_the_fabric(machine).values()) if fabric.needed and not machine.config.nics else []
    if cards and not _look_beside_each_gpu(machine, cards):
        _count_against_the_gpus(machine, cards)
    machine.require(rails, "no RDMA device on the PCI bus is in scope")
    machine.note(f"{len({rail.nic.name for rail in rails})} NIC(s)")


def _may_have_roce_off(machine: Machine, card: NetworkCard) -> bool:
    """Tells whether RoCE may be off on purpose.

    Of a few like cards that are beside no GPU, one may be meant for TCP alone.
    """
    gpus, rails = machine.fabric.gpus, machine.fabric.rails
    beside = any(share_a_switch(gpu.path, card.path) for gpu in gpus)
    few = 0 < len(rails) < min(len(gpus), 4) - len(machine.fabric.idle_cards)
    return bool(card.driver) and few and not (card.infiniband or beside)


def _report_idle(machine: Machine, card: NetworkCard, *, sure: bool) -> None:
    cause, driver, module = "nic-missing", card.driver, nics.rdma_module_of(card.driver)
    loaded = any(nic.driver == driver for nic in machine.facts.topology.nics)
    provider = nics.provider_of((card.vendor_id, card.device_id))
    modules = nics.PROVIDER_MODULES.get(provider or "", ())
    if modules and driver is None and not _has_module(machine, modules):
        cause, older = "rdma-module-missing", "".join(f" (formerly {name})" for name in modules[1:])
        summary = f"it is on the PCI bus, and its kernel module {modules[0]}{older} is not loaded"
        remedy = f"run `modprobe {modules[0]}`; if that fails, install {_PACKAGES[provider]} for this kernel"
    elif driver is None:
        summary = "it is on the PCI bus, but no kernel driver is bound to it"
        remedy = "look in dmesg for why its driver didn't take it; install the driver, or power-cycle the node"
    elif module and not (loaded or machine.root.exists(f"/sys/module/{module}")):
        cause, state = "rdma-module-missing", "is not loaded" if card.absent_module else "has made none for any card"
        summary = f"it has no RDMA device: {driver} drives it, and {module} {state}"
        remedy = f"run `modprobe {module}`, which must match {driver}; if jobs here use TCP, set NCCL_IB_DISABLE=1"
    else:
        summary = f"it is on the PCI bus with {driver}, and has no RDMA device"
        roce = "" if provider else ", and turn RoCE on in its firmware"
        remedy = f"look for its address in dmesg{roce}; or name the fabric with --nics"
    machine.report(cause, Part("card", machine.facts.name, card.bdf), summary, sure=sure, remedy=remedy)


def _has_module(machine: Machine, names: tuple[str, ...]) -> bool:
    in_use = any(nic.driver in names for nic in machine.facts.topology.nics)
    return in_use or any(machine.root.exists(f"/sys/module/{name}") for name in names)


def _cards_of_the_fabric(machine: Machine) -> dict[str, PciPath]:
    """Returns where each card of a rail's kind is, including those that are ignored, withheld or without a driver."""
    topology = machine.facts.topology
    if any(rail.nic.physical_function for rail in machine.fabric.rails):
        return {}  # The host may have any number of them, and show only the job's.
    rails = [rail for rail in machine.fabric.rails if all(rail.model)]
    models, kinds = {rail.model for rail in rails}, {rail.kind for rail in rails}
    places = [
        (rail.nic.bdf, rail.nic.path)
        for rail in all_rails(topology)
        if rail.kind in kinds and not rail.nic.manages_nvswitch and not rail.nic.physical_function
    ]
    places += [(card.bdf, card.path) for card in topology.other_cards if (card.vendor_id, card.device_id) in models]
    return {pci.card_of(bdf): path for bdf, path in places if bdf and path}


def _look_beside_each_gpu(machine: Machine, cards: list[PciPath]) -> bool:
    """Compares the cards on each GPU's switch with those on most others', and says whether any lacks one."""
    gpus = [gpu for gpu in machine.fabric.gpus if gpu.path and gpu.path.switches]
    switches = grouped(gpus, lambda gpu: gpu.path and gpu.path.switches[0])
    counts = [sum(share_a_switch(own[0].path, card) for card in cards) for own in switches]
    lacking = []
    for own, count in zip(switches, counts, strict=True):
        usual = most_reach([each for others, each in zip(switches, counts, strict=True) if len(others) == len(own)])
        # Cards beyond a whole number for each GPU are for storage.
        if count < (due := usual - usual % len(own) if usual > len(own) else usual):
            summary = f"its PCIe switch has {count} of the fabric's NICs, and most GPUs' have {usual}"
            lacking += [(gpu, summary, due - count) for gpu in _worst_served(own, cards)]
    for gpu, summary, how_many in lacking:
        if gpu in machine.gpus():
            machine.report_lack("nic-missing", gpu, summary, how_many)
    return bool(lacking)


def _worst_served(gpus: list[PciGpu], cards: list[PciPath]) -> list[PciGpu]:
    distances = [min(way.distance for card in cards if (way := route(gpu.path, card))) for gpu in gpus]
    return [gpu for gpu, distance in zip(gpus, distances, strict=True) if distance == max(distances)]


def _count_against_the_gpus(machine: Machine, cards: list[PciPath]) -> None:
    """Compares the number of NICs with that of GPUs.

    Where nearness says nothing, only the count shows a loss: no node is built with 7 NICs for 8 GPUs.
    """
    gpus = machine.fabric.gpus
    beside = [card for card in cards if any(share_a_switch(gpu.path, card) for gpu in gpus)]
    cards = beside if 2 * len(beside) > len(cards) else cards
    if len(gpus) not in (4, 8, 16) or "nics" in machine.config.expect or 2 * len(cards) < len(gpus):
        return
    by_node = grouped(gpus, lambda gpu: gpu.path and gpu.path.numa_node)
    # On some NUMA node each GPU has its NIC, so the others' should.
    pattern = by_node[1:] and any(
        sum(own[0].path is not None and card.numa_node == own[0].path.numa_node for card in cards) == len(own) > 2
        for own in by_node
    )
    # Three cards may be two rails and one for storage.
    one_short = (len(cards) + 1) % len(gpus) == 0 and (len(cards) > 3 or len(machine.fabric.rails) == 3)
    # Cards for storage differ from the rails in some way: then they are no rails themselves.
    two_short = len(gpus) > 4 and (len(cards) + 2) % len(gpus) == 0 and len(machine.fabric.rails) == len(cards)
    # A VM may show all its NICs on one NUMA node, but not each on a switch with a GPU.
    one_sided = pattern and len(cards) < len(gpus) and cards is beside
    if one_short or two_short or one_sided or max(4, len(gpus) // 2) < len(cards) < len(gpus):
        summary = f"the PCI bus has {len(cards)} of the fabric's NICs for {len(gpus)} GPUs"
        named = len(cards) + len(_unmatched_entries(machine)) == len(gpus)
        sure = one_short or two_short or bool(pattern) or named
        machine.report_lack("nic-missing", None, summary, -len(cards) % len(gpus), sure=sure)


def _unmatched_entries(machine: Machine) -> list[str]:
    """Returns the entries of NCCL_IB_HCA that name no port of the host."""
    topology = machine.facts.topology
    return selection(topology, Config()).unmatched(all_rails(topology))


def _as_built(machine: Machine) -> Fabric:
    """Returns the fabric without the job's choice of NICs."""
    topology = machine.facts.topology
    environ = {name: value for name, value in topology.environ.items() if name != _HCA}
    facts = replace(machine.facts, topology=replace(topology, environ=environ))
    return fabric_of(facts, Config(ignore_nics=machine.config.ignore_nics))


@causes("nic-missing")
def renamed_nics(machine: Machine) -> Damage | None:
    return Damage(environ={_HCA: "absent0"}) if machine.rails() and not machine.config.nics else None


@causes("nccl-rails-left-out")
def no_rail_taken(machine: Machine) -> Damage | None:
    names = ",".join(rail.nic.name for rail in needed_rails(machine))
    return Damage(environ={_HCA: f"^={names}"}) if names and not machine.config.nics else None


@host_check("variables", renamed_nics, no_rail_taken)
def nccl_ib_hca_takes_the_rails(machine: Machine) -> None:
    """A list that was written for another host, or before the NICs were renumbered, takes other ports in silence."""
    topology = machine.facts.topology
    absent = absent_nics(machine.facts, selection(topology, machine.config))
    machine.trial.findings += absent
    ports = [rail for rail in all_rails(topology) if not (rail.nic.withheld_by or rail.nic.provider)]
    machine.require(not machine.fabric.provider, f"{_HCA} doesn't apply to ports that jobs reach through libfabric")
    machine.require(ports, "no RDMA device is in scope")
    if not machine.environ.get(_HCA) or absent:
        return
    chosen = selection(topology, Config())
    if unmatched := _unmatched_entries(machine):
        machine.warn("nccl-setting-unmatched", _HCA, f"no RDMA port matches {', '.join(unmatched)}")
    built = _as_built(machine)
    rails = built.in_use
    taken = [rail for rail in ports if chosen.takes(rail) and rail.port.active]
    # A virtual function carries its card's rail.
    cards = {card_at(rail.nic) for rail in taken if rail.nic.physical_function}
    left = [rail for rail in rails if rail not in taken and card_at(rail.nic) not in cards]
    instead = [rail for rail in taken if rail not in built.rails and not rail.nic.physical_function]
    if left and len(rails) - len(left) < max(len(machine.gpus()), 1):
        summary = f"{topology.setting(_HCA)} leaves out {', '.join(map(str, left))}, which the GPUs would use"
        summary += f", and takes {', '.join(map(str, instead))}" if instead else ""
        # Fewer rails may be meant, and so may another fabric that is as fast.
        mistaken = instead and (len(left) < len(rails) or 2 * _total(instead) < _total(left))
        mistyped = any(re.search(r"[\s\[]", entry) for entry in unmatched)
        sure = bool(mistaken or mistyped or not taken) and not machine.config.nics
        machine.report("nccl-rails-left-out", _HCA, summary, sure=sure)
    machine.note(f"{len(taken)} port(s)")


def _total(rails: list[NicPort]) -> float:
    return sum(rail.port.gbps or 0 for rail in rails)
