"""Places a fleet's ranks and ports, and finds the devices that a host lacks."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.fleet.matrix import Port
from hva.fleet.rails import WITH_DEVICES, fabric_name, sweep_rails, with_partners
from hva.gate.plan import Step
from hva.model.environment import Environment
from hva.model.errors import UsageError
from hva.model.facts import HostFacts, Placement, RankSlot
from hva.model.hosts import fold_hosts
from hva.model.parts import Part
from hva.model.result import Finding
from hva.model.settings import Config, Settings
from hva.placement.fabric import all_rails, fabric_rails, rail_at
from hva.placement.ports import port_findings
from hva.placement.rails import fabric_of
from hva.placement.ranks import place, place_on_each_port, placement_findings
from hva.placement.scope import devices_of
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
    findings += [
        finding("host-unlike-the-flags", Part("host", hosts[host].name), str(error)) for host, error in refusals.items()
    ]
    needed = math.inf if settings.rank_per_nic else settings.ranks_per_host
    if settings.rank_per_nic:
        per_host = 1 + max(slot.worker_index for slot in slots if not slot.extra_gpu)
        settings = replace(settings, ranks=rank, ranks_per_host=per_host)
    layout = Layout(settings, {host: facts for host, facts in hosts.items() if host not in refusals}, slots)
    lacking = [
        *_lacking_ports(layout.facts, settings.config, ports_with_a_rank(layout)),
        *_lacking_gpus(layout.facts, needed),
    ]
    said = {(each.parts, each.cause) for each in lacking}
    findings = [each for each in findings if each.severity == "error" or (each.parts, each.cause) not in said]
    untested = {"it lacks a device that the flags name": fold_hosts(refusals)} if refusals else {}
    return layout, Remarks(findings + lacking, untested=untested)


def ports_with_a_rank(layout: Layout) -> set[tuple[str, str]]:
    """Returns the host and the name of each."""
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
    """Keeps one slot for each device. Two copies of a check on it would disturb each other, and prove no more."""
    if not step.spec.parts or step.spec.group not in ("rank", "scheduled"):
        return step
    first: dict[object, RankSlot] = {}
    for slot in step.decisions:
        devices = {"gpu": slot.placement.gpu, "nic": (slot.placement.hca, slot.placement.port)}
        first.setdefault((slot.host, *map(devices.get, step.spec.parts)), slot)
    return Step(step.spec, {slot: step.decisions[slot] for slot in first.values()})


def gpu_at(facts: HostFacts, slot: RankSlot) -> Part:
    ordinal = slot.placement.gpu
    return Part("gpu", facts.name, facts.runtime.devices[ordinal].bdf or str(ordinal))


def ports_of(
    layout: Layout,
    slots: Sequence[RankSlot],
    with_gpus: Collection[RankSlot],
    groups: Mapping[str, str],
    through_ofi: Collection[RankSlot] = (),
) -> dict[Port, RankSlot]:
    """Returns the ports to sweep, each with its slot. On a lone host, all ports of a link layer are one rail."""
    rails, alone = sweep_rails(layout.facts, layout.config), len({slot.host for slot in slots}) == 1
    ports: dict[tuple[str, str], tuple[Port, RankSlot]] = {}
    for slot in slots:
        facts = layout.facts[slot.host]
        if own := rail_at(facts, slot):
            rail = own.port.link_layer or "unknown" if alone else rails[slot.host].get(str(own), str(own))
            gpu = gpu_at(facts, slot).device if slot in with_gpus else ""
            port = Port(facts.name, str(own), rail, groups.get(slot.host, ""), gpu, slot in through_ofi)
            ports.setdefault((slot.host, str(own)), (port, slot))
    return with_partners(layout.facts, dict(ports.values()))


def _lacking_ports(
    facts: Mapping[str, HostFacts], config: Config, used: Collection[tuple[str, str]]
) -> Iterator[Finding]:
    """Finds the ports that are absent or down although most hosts have them up, which no host can know alone.

    `used` holds the host and the name of each port that has a rank. Only their rails count.
    """
    rails = sweep_rails(facts, config)
    swept = {rails[host].get(port, port) for host, port in used}
    active = {
        host: [port for port in fabric_rails(each.topology, config) if port.port.active] for host, each in facts.items()
    }
    up = {host: {rails[host][str(port)]: fabric_name(port) for port in own} for host, own in active.items()}
    # A host that is built for another fabric lacks nothing of this one. tcp is what a host has left without any.
    built_for = {host: set(own.values()).intersection(WITH_DEVICES) for host, own in up.items()}
    counts = Counter((rail, own[rail]) for own in up.values() for rail in sorted(own.keys() & swept))
    for (rail, fabric), count in counts.items():
        alike = [host for host in facts if fabric in built_for[host] or not built_for[host]]
        most = f"{count} of {len(alike)} hosts have it ACTIVE"
        for host in (host for host in alike if rail not in up[host]) if 2 * count > len(alike) else ():
            port = next((each for each in all_rails(facts[host].topology) if rails[host].get(str(each)) == rail), None)
            if port is None and (stack := facts[host].ofi) and stack.problem and fabric not in WITH_DEVICES:
                continue  # Only libfabric could have listed the port, and its checks name the host.
            if port is None:
                remedy = f"look for it in lspci and dmesg; if it is absent on purpose, pass --ignore-nics {rail}"
                summary = f"the host has no port on the rail of {rail}, and {most}"
                lacking = len({name for name, _ in counts} - set(rails[host].values())) or 1
                yield finding("nic-missing", Part("host", facts[host].name), summary, remedy=remedy, lacking=lacking)
            elif not port.port.active:
                yield finding(
                    "port-down", Part("nic", facts[host].name, str(port)), f"{port} is {port.port.state}, and {most}"
                )


def _lacking_gpus(facts: Mapping[str, HostFacts], needed: float) -> Iterator[Finding]:
    """Finds the hosts with fewer GPUs than most, and than `needed`. A GPU that has left the bus leaves no trace."""
    counts = {host: len({device.gpu.bdf for device in devices_of(each) if device.gpu}) for host, each in facts.items()}
    [(usual, alike)] = Counter(counts.values()).most_common(1)
    for host, count in counts.items():
        if count < min(usual, needed) and 2 * alike > len(facts):
            summary = f"the host has {count} GPU(s), and {alike} of {len(facts)} hosts have {usual}"
            remedy = "look for the rest in lspci and dmesg; sweep hosts of different shapes apart"
            part = Part("host", facts[host].name)
            yield finding("fewer-than-expected", part, summary, remedy=remedy, lacking=usual - count)
