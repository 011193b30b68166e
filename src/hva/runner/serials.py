"""Gives each finding the serial numbers and GUIDs of the devices that it names, for the repair ticket."""

from collections.abc import Iterable, Mapping

from msgspec import json
from msgspec.structs import replace

from hva.diagnose.parts import pieces
from hva.drivers.nvml import Nvml
from hva.kit.host.questions import NVML
from hva.launch.session import Session
from hva.model.facts import HostFacts
from hva.model.messages import AskMachine
from hva.model.result import Finding, Result
from hva.placement.scope import devices_of
from hva.runner.jobs import ask_hosts
from hva.runner.state import Layout

# NVML may hang on the very GPU that is bad. Its UUID then has to do.
_LIMIT_S = 10.0


def read_serials(session: Session, layout: Layout, findings: Iterable[Finding]) -> dict[str, str]:
    """Only NVML knows an NVIDIA GPU's. It is slow to start, so only hosts with a GPU in a finding are asked."""
    named = {host for each in findings for host, device in pieces(each.part) if device.startswith("GPU ")}
    hosts = [
        host
        for host, facts in layout.facts.items()
        if facts.name in named and any(each.gpu and each.gpu.vendor == "nvidia" for each in devices_of(facts))
    ]
    serials: dict[str, str] = {}
    for host, answer in ask_hosts(session, AskMachine(NVML.name), bytes, only=hosts, limit_s=_LIMIT_S).items():
        known = {} if isinstance(answer, Result) else json.decode(answer, type=Nvml).gpus
        serials |= {f"{layout.facts[host].name}/GPU {bdf}": gpu.serial for bdf, gpu in known.items() if gpu.serial}
    return serials


def with_serials(findings: Iterable[Finding], layout: Layout, from_nvml: Mapping[str, str]) -> list[Finding]:
    hosts = {facts.name: facts for facts in layout.facts.values()}

    def serials_of(part: str) -> tuple[str, ...]:
        named = ((host, device) for host, device in pieces(part) if host in hosts and device)
        found = ((f"{host}/{device}", _serial(hosts[host], device, from_nvml)) for host, device in named)
        return tuple(f"{name}: {serial}" for name, serial in found if serial)

    return [replace(finding, serials=serials_of(finding.part)) for finding in findings]


def _serial(facts: HostFacts, name: str, from_nvml: Mapping[str, str]) -> str | None:
    if name.startswith("NIC "):
        mac = next((card.mac for card in facts.topology.other_cards if name == f"NIC {card.bdf}"), None)
        return mac and f"MAC {mac}"
    if not name.startswith("GPU "):
        nic = facts.topology.nic(name.partition(":")[0])
        return f"GUID {nic.node_guid}" if nic and nic.node_guid else None
    for device in devices_of(facts):
        gpu, listed = device.gpu, device.listed
        if name.removeprefix("GPU ").partition(" ")[0] in (device.bdf, str(device.ordinal), gpu and gpu.bdf):
            serial = (from_nvml.get(f"{facts.name}/GPU {gpu.bdf}") or gpu.serial) if gpu else None
            uuid = (gpu.uuid if gpu else None) or (listed.uuid if listed else None)
            return f"serial {serial}" if serial else uuid and f"UUID {uuid}"
    return None
