"""Places a fleet's ranks, and makes ports of their NICs."""

import math
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.fleet.evidence import Port
from hva.fleet.rails import lacking_gpus, lacking_ports, match_rails
from hva.gate.plan import Step
from hva.model.environment import Environment
from hva.model.errors import UsageError
from hva.model.facts import HostFacts, Placement, RankSlot
from hva.model.hosts import fold_hosts
from hva.model.result import Finding
from hva.model.settings import Settings
from hva.placement.fabric import NicPort
from hva.placement.ports import port_findings
from hva.placement.rails import fabric_of
from hva.placement.ranks import place, place_on_each_port, placement_findings
from hva.runner.policy import platform_keys
from hva.runner.state import Layout, Remarks


def place_fleet(hosts: Mapping[str, HostFacts], settings: Settings) -> tuple[Layout, Remarks]:
    """Places the ranks. A host that lacks what the flags name is a finding. Raises UsageError if all hosts do."""
    slots, findings = list[RankSlot](), list[Finding]()
    refusals, rank = {}, 0
    for index, host in enumerate(settings.hosts):
        if (facts := hosts.get(host)) is None:
            continue
        count = min(settings.ranks_per_host, settings.ranks - index * settings.ranks_per_host)
        try:
            if settings.rank_per_nic:
                own = place_on_each_port(facts, settings)
                findings += port_findings(facts, settings.config, fabric_of(facts, settings.config))
            else:
                own = [place(facts, settings, local_rank) for local_rank in range(count)]
                findings += placement_findings(facts, settings, own)
            others = enumerate(_other_gpus(facts, settings, own), len(own))
        except UsageError as refusal:
            refusals[host] = refusal
            continue
        slots += [
            RankSlot(rank=rank + worker_index, host=host, worker_index=worker_index, placement=each)
            for worker_index, each in enumerate(own)
        ]
        slots += [
            RankSlot(rank=rank, host=host, worker_index=worker_index, placement=each, extra_gpu=True)
            for worker_index, each in others
        ]
        rank += len(own)
    if not slots:
        raise next(iter(refusals.values()))
    findings += [finding("host-unlike-the-flags", hosts[host].name, str(error)) for host, error in refusals.items()]
    needed = math.inf if settings.rank_per_nic else settings.ranks_per_host
    if settings.rank_per_nic:
        per_host = 1 + max(slot.worker_index for slot in slots if not slot.extra_gpu)
        settings = replace(settings, ranks=rank, ranks_per_host=per_host)
    layout = Layout(settings, {host: facts for host, facts in hosts.items() if host not in refusals}, slots)
    lacking = [*lacking_ports(layout.facts, settings.config, _used_ports(layout)), *lacking_gpus(layout.facts, needed)]
    said = {(each.part, each.cause) for each in lacking}
    findings = [each for each in findings if each.severity == "error" or (each.part, each.cause) not in said]
    untested = {"it lacks a device that the flags name": fold_hosts(refusals)} if refusals else {}
    return layout, Remarks(findings + lacking, untested=untested)


def _used_ports(layout: Layout) -> set[tuple[str, str]]:
    own = (slot for slot in layout.slots if not slot.extra_gpu)
    return {(slot.host, str(rail)) for slot in own if (rail := rail_at(layout.facts[slot.host], slot))}


def usual_platform(layout: Layout) -> Environment:
    """Returns the environment of most hosts: the first may be the one that has lost its devices."""
    alike: dict[tuple[str, ...], list[Environment]] = {}
    for slot, environment in layout.environments.items():
        if slot.worker_index == 0:
            alike.setdefault(tuple(platform_keys(environment)), []).append(environment)
    return max(alike.values(), key=len)[0]


def _other_gpus(facts: HostFacts, settings: Settings, own: Sequence[Placement]) -> list[Placement]:
    left = set(range(0 if settings.devices else len(facts.runtime.devices))) - {each.gpu for each in own}
    alike = replace(settings, hcas=settings.hcas[:1], gids=settings.gids[:1])
    return [place(facts, replace(alike, devices=(ordinal,)), 0) for ordinal in sorted(left)]


def once_a_device(step: Step) -> Step:
    """Ranks may share a GPU. Two copies of a check on it would disturb each other, and prove no more than one."""
    if not step.spec.parts or step.spec.group not in ("rank", "scheduled"):
        return step
    first: dict[object, RankSlot] = {}
    for slot in step.decisions:
        devices = {"gpu": slot.placement.gpu, "nic": (slot.placement.hca, slot.placement.port)}
        first.setdefault((slot.host, *map(devices.get, step.spec.parts)), slot)
    return Step(step.spec, {slot: step.decisions[slot] for slot in first.values()})


def rail_at(facts: HostFacts, slot: RankSlot) -> NicPort | None:
    nic = facts.topology.nic(slot.placement.hca)
    port = nic.port(slot.placement.port) if nic else None
    return NicPort(nic, port) if nic and port else None


def gpu_at(facts: HostFacts, slot: RankSlot) -> str:
    return facts.runtime.label(slot.placement.gpu)


def ports_of(
    layout: Layout, slots: Sequence[RankSlot], with_gpus: Collection[RankSlot], groups: Mapping[str, str]
) -> dict[Port, RankSlot]:
    """Where there is no other host, all ports of a link layer are one rail."""
    rails, alone = match_rails(layout.facts, layout.config), len({slot.host for slot in slots}) == 1
    ports: dict[tuple[str, str], tuple[Port, RankSlot]] = {}
    for slot in slots:
        facts = layout.facts[slot.host]
        if own := rail_at(facts, slot):
            rail = own.port.link_layer or "unknown" if alone else rails[slot.host].get(str(own), str(own))
            gpu = gpu_at(facts, slot) if slot in with_gpus else ""
            ports.setdefault(
                (slot.host, str(own)), (Port(facts.name, str(own), rail, groups.get(slot.host, ""), gpu), slot)
            )
    return dict(ports.values())
