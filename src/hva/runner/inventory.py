"""Makes the report's inventory, and gives each finding the serial numbers of the devices that it names."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TypeVar

from msgspec import json
from msgspec.structs import replace

from hva.diagnose.counters import of_the_hardware
from hva.drivers.nvml import ECC_ERRORS, Nvml
from hva.kit.host.questions import NVML
from hva.launch.session import Session
from hva.machine.labels import filled_in
from hva.model.facts import HostFacts
from hva.model.inventory import CardReading, HostInventory, Inventory, Label, card_id
from hva.model.messages import AskMachine, ReadCards, ReadNicLabels, Task
from hva.model.parts import Part
from hva.model.result import Finding, Result
from hva.placement.inventory import inventory_of, nics_of
from hva.placement.scope import devices_of, gpus_of
from hva.runner.jobs import ask_hosts
from hva.runner.state import Layout, RunState

T = TypeVar("T")
# A read may hang on the very card that is bad. Its UUID or GUID then has to do.
_LIMIT_S = 10.0
_Readings = dict[str, dict[str, CardReading]]


def read_cards(session: Session, state: RunState, findings: Iterable[Finding], *, brief: bool) -> Iterator[_Readings]:
    """Yields what is known after each question, the slow ones last. Only a waiver can make them count.

    NVML starts slowly, so only a host with a GPU in a finding is asked. If `brief`, the same goes for a NIC's VPD.
    """
    facts, saved = state.layout.facts, state.settings.sysroot is not None
    named = {(part.host, part.kind) for each in findings for part in each.parts}
    nics = {host: nics_of(each.topology).values() for host, each in facts.items()}

    def ask(task: Task, kind: type[T], hosts: Iterable[str]) -> dict[str, T]:
        answers = ask_hosts(session, task, kind, only=list(hosts), limit_s=_LIMIT_S)
        return {host: answer for host, answer in answers.items() if not isinstance(answer, Result)}

    with_cards = (host for host, each in facts.items() if nics[host] or each.topology.gpus)
    readings = ask(ReadCards(), dict[str, CardReading], with_cards)
    readings = {host: _with_nvml_counters(state, each, readings.get(host, {})) for host, each in facts.items()}
    yield readings

    with_gpus = (host for host, each in facts.items() if (saved or (each.name, "gpu") in named) and _nvidia(each))
    for host, answer in ask(AskMachine(NVML.name), bytes, with_gpus).items():
        readings[host] |= _from_nvml(json.decode(answer, type=Nvml), readings[host], with_counters=saved)
    yield readings

    wanted = (host for host, each in facts.items() if not brief or named & {(each.name, "nic"), (each.name, "card")})
    with_nics = (host for host in wanted if any(nic.bdf for nic in nics[host]))
    for host, labels in ask(ReadNicLabels(), dict[str, Label], with_nics).items():
        for name, label in labels.items():
            readings[host][name] = replace(readings[host].get(name, CardReading()), label=label)
    yield readings


def _nvidia(facts: HostFacts) -> list[str]:
    return [] if facts.runtime.simulated else [gpu.bdf for gpu in gpus_of(facts) if gpu.vendor == "nvidia"]


def _with_nvml_counters(
    state: RunState, facts: HostFacts, readings: Mapping[str, CardReading]
) -> dict[str, CardReading]:
    """Gives a live NVIDIA GPU the run's own second reading, or none: without NVML's, its counts would seem zero."""
    completed = dict(readings)
    for address in _nvidia(facts) if state.settings.sysroot is None else ():
        counters = state.counters.get(Part("gpu", facts.name, address))
        errors = of_the_hardware(counters) if counters else None
        completed[address] = replace(readings.get(address, CardReading()), counters=errors)
    return completed


def _from_nvml(nvml: Nvml, known: Mapping[str, CardReading], *, with_counters: bool) -> dict[str, CardReading]:
    readings = {}
    for address, gpu in nvml.gpus.items():
        reading = known.get(address, CardReading())
        serial = filled_in(gpu.serial) or reading.label.serial
        label = Label(serial=serial, firmware=reading.label.firmware or filled_in(gpu.vbios))
        readings[address] = replace(reading, label=label)
        if with_counters and not gpu.error:
            errors = of_the_hardware({ECC_ERRORS: gpu.uncorrected_errors or 0, **gpu.link_errors})
            readings[address] = CardReading(label, (reading.counters or {}) | errors)
    return readings


def make_inventory(state: RunState) -> Inventory:
    return {facts.name: inventory_of(facts, state.cards.get(host, {})) for host, facts in state.layout.facts.items()}


def with_serials(findings: Iterable[Finding], layout: Layout, inventory: Inventory) -> list[Finding]:
    hosts = {facts.name: facts for facts in layout.facts.values()}

    def with_serial(part: Part) -> Part:
        serial = _serial(hosts[part.host], inventory[part.host], part) if part.host in hosts else None
        return replace(part, serial=serial or "")

    return [
        replace(finding, parts=parts, serials=tuple(f"{part}: {part.serial}" for part in parts if part.serial))
        for finding in findings
        for parts in [tuple(map(with_serial, finding.parts))]
    ]


def _serial(facts: HostFacts, host: HostInventory, part: Part) -> str | None:
    labels = {card.device: f"serial {card.serial}" for card in host.cards if card.serial}
    if part.kind == "card":
        mac = next((card.mac for card in facts.topology.other_cards if card.bdf == part.device), None)
        return ", ".join(filter(None, (labels.get(part.device), mac and f"MAC {mac}")))
    if nic := facts.topology.nic(part.nic_name):
        guid = card_id(nic.node_guid)
        if nic.provider == "cxi":
            return guid and f"{'MAC' if guid.count(':') == 5 else 'serial'} {guid}"
        return ", ".join(filter(None, (labels.get(nic.name), guid and f"GUID {guid}")))
    for device in devices_of(facts) if part.kind == "gpu" else ():
        gpu, listed = device.gpu, device.listed
        if part.device in (device.bdf, str(device.ordinal), gpu and gpu.bdf):
            uuid = (gpu.uuid if gpu else None) or (listed.uuid if listed else None)
            return (gpu and labels.get(gpu.bdf)) or (uuid and f"UUID {uuid}")
    return None
