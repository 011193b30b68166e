"""Which port of one host stands for which of another, and which devices a host lacks."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

from hva.diagnose.table import finding
from hva.model.facts import HostFacts
from hva.model.result import Finding
from hva.model.settings import Config
from hva.model.topology import Topology
from hva.placement.fabric import NicPort, all_rails, auxiliary_ports, fabric_rails, selection
from hva.placement.scope import devices_of


def match_rails(facts: Mapping[str, HostFacts], config: Config) -> dict[str, dict[str, str]]:
    """For each host, the rail of each port. A rail is called what its port is called on most hosts."""
    ports = {host: _lasting_ports(each.topology, config) for host, each in facts.items()}
    layouts = Counter(tuple((str(port), _place(port)) for port in own) for own in ports.values() if own)
    usual = max(layouts, key=lambda layout: (layouts[layout], len(layout)), default=())
    return {host: dict(zip(map(str, own), _rails_of(own, dict(usual)), strict=True)) for host, own in ports.items()}


def _lasting_ports(topology: Topology, config: Config) -> list[NicPort]:
    """Virtual functions and their like come and go with a host's pods."""
    auxiliary = auxiliary_ports(topology, selection(topology, config))
    return [rail for rail in all_rails(topology) if str(rail) not in auxiliary]


def _rails_of(ports: Sequence[NicPort], usual: Mapping[str, object]) -> list[str]:
    """The PCI address comes first, because the kernel renumbers the NICs behind one that has left the bus."""
    by_place, names = {place: name for name, place in usual.items()}, list(map(str, ports))
    if len(by_place) == len(usual) and all(port.nic.bdf and _place(port) in by_place for port in ports):
        return [by_place[_place(port)] for port in ports]
    return list(usual) if len(names) == len(usual) and set(names) != set(usual) else names


def _place(port: NicPort) -> object:
    return port.nic.bdf, port.port.number


def lacking_ports(
    facts: Mapping[str, HostFacts], config: Config, used: Collection[tuple[str, str]]
) -> Iterator[Finding]:
    """Alone, a host can't know that a port which is absent or down is needed. That most others have it up shows it.

    `used` holds the host and the name of each port that has a rank. Only their rails count.
    """
    rails = match_rails(facts, config)
    swept = {rails[host].get(port, port) for host, port in used}
    up = {
        host: {rails[host][str(port)] for port in fabric_rails(each.topology, config) if port.port.active}
        for host, each in facts.items()
    }
    for rail, count in Counter(rail for own in up.values() for rail in sorted(own & swept)).items():
        most = f"{count} of {len(facts)} hosts have it ACTIVE"
        for host in (host for host in facts if rail not in up[host]) if 2 * count > len(facts) else ():
            port = next((each for each in all_rails(facts[host].topology) if rails[host].get(str(each)) == rail), None)
            if port is None:
                remedy = f"look for it in lspci and dmesg; if it is absent on purpose, pass --ignore-nics {rail}"
                summary = f"the host has no port on the rail of {rail}, and {most}"
                yield finding("nic-missing", facts[host].name, summary, remedy=remedy)
            elif not port.port.active:
                yield finding("port-down", f"{facts[host].name}/{port}", f"it is {port.port.state}, and {most}")


def lacking_gpus(facts: Mapping[str, HostFacts], needed: float) -> Iterator[Finding]:
    """A GPU that has left the bus leaves no trace on its own host. One that has `needed` GPUs has enough."""
    counts = {host: len({device.gpu.bdf for device in devices_of(each) if device.gpu}) for host, each in facts.items()}
    [(usual, alike)] = Counter(counts.values()).most_common(1)
    for host, count in counts.items():
        if count < min(usual, needed) and 2 * alike > len(facts):
            summary = f"the host has {count} GPU(s), and {alike} of {len(facts)} hosts have {usual}"
            remedy = "look for the rest in lspci and dmesg; sweep hosts of different shapes apart"
            yield finding("fewer-than-expected", facts[host].name, summary, remedy=remedy)
