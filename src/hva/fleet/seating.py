"""Seats a fleet's ranks, and makes ports of their NICs."""

import math
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.fleet.evidence import Port
from hva.fleet.rails import lacking_gpus, lacking_ports, match_rails
from hva.gate.plan import Step
from hva.model.errors import UsageError
from hva.model.facts import HostFacts, Placement, RankSlot
from hva.model.settings import Settings
from hva.placement.fabric import NicPort
from hva.placement.ports import port_findings
from hva.placement.rails import fabric_of
from hva.placement.ranks import place, place_on_each_port, placement_findings
from hva.runner.survey import Survey


def place_fleet(survey: Survey, settings: Settings) -> None:
    """A host that lacks what the flags name is a finding, and leaves the survey. Raises UsageError if all do."""
    refusals, rank = {}, 0
    for index, host in enumerate(settings.hosts):
        if (facts := survey.facts.get(host)) is None:
            continue
        count = min(settings.ranks_per_host, settings.ranks - index * settings.ranks_per_host)
        try:
            if settings.rank_per_nic:
                own = place_on_each_port(facts, settings)
                survey.findings += port_findings(facts, settings.config, fabric_of(facts, settings.config))
            else:
                own = [place(facts, settings, local_rank) for local_rank in range(count)]
                survey.findings += placement_findings(facts, settings, own)
            others = enumerate(_other_gpus(facts, settings, own), len(own))
        except UsageError as refusal:
            refusals[host] = refusal
            continue
        survey.slots += [
            RankSlot(rank=rank + worker_index, host=host, worker_index=worker_index, placement=each)
            for worker_index, each in enumerate(own)
        ]
        survey.slots += [
            RankSlot(rank=rank, host=host, worker_index=worker_index, placement=each, extra_gpu=True)
            for worker_index, each in others
        ]
        rank += len(own)
    if not survey.slots:
        raise next(iter(refusals.values()))
    for host, error in refusals.items():
        survey.findings.append(finding("host-unlike-the-flags", survey.facts.pop(host).name, str(error)))
    _add_what_hosts_lack(survey, settings)


def _add_what_hosts_lack(survey: Survey, settings: Settings) -> None:
    own = (slot for slot in survey.slots if not slot.extra_gpu)
    used = {(slot.host, str(rail)) for slot in own if (rail := rail_at(survey.facts[slot.host], slot))}
    lacking = [
        *lacking_ports(survey.facts, settings.config, used),
        *lacking_gpus(survey.facts, math.inf if settings.rank_per_nic else settings.ranks_per_host),
    ]
    said = {(each.part, each.cause) for each in lacking}
    others = (each for each in survey.findings if each.severity == "error" or (each.part, each.cause) not in said)
    survey.findings = [*others, *lacking]


def _other_gpus(facts: HostFacts, settings: Settings, own: Sequence[Placement]) -> list[Placement]:
    left = set(range(0 if settings.devices else len(facts.runtime.devices))) - {each.gpu for each in own}
    alike = replace(settings, hcas=settings.hcas[:1], gids=settings.gids[:1])
    return [place(facts, replace(alike, devices=(ordinal,)), 0) for ordinal in sorted(left)]


def once_a_device(step: Step) -> Step:
    """Ranks may share a GPU. Two copies of a check on it would disturb each other, and prove no more than one."""
    if not step.spec.parts:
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
    survey: Survey, slots: Sequence[RankSlot], with_gpus: Collection[RankSlot], groups: Mapping[str, str]
) -> dict[Port, RankSlot]:
    """Where there is no other host, all ports of a link layer are one rail."""
    rails, alone = match_rails(survey.facts, survey.config), len({slot.host for slot in slots}) == 1
    ports: dict[tuple[str, str], tuple[Port, RankSlot]] = {}
    for slot in slots:
        facts = survey.facts[slot.host]
        if own := rail_at(facts, slot):
            rail = own.port.link_layer or "unknown" if alone else rails[slot.host].get(str(own), str(own))
            gpu = gpu_at(facts, slot) if slot in with_gpus else ""
            ports.setdefault(
                (slot.host, str(own)), (Port(facts.name, str(own), rail, groups.get(slot.host, ""), gpu), slot)
            )
    return dict(ports.values())
