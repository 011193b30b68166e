"""Chooses the paths to test between a failed collective's ports, and narrows the bad ones to a port."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from msgspec.structs import replace

from hva.model.parts import Part
from hva.model.result import Finding

# Two ports.
Path = tuple[Part, Part]


def paths_to_test(ports: Sequence[Part]) -> list[Path]:
    """Joins the ports in rings, so that each has two partners: one ring on one host, and else one on each rail."""
    hosts = _by_host(ports)
    rings = _rails(hosts) if hosts[1:] else hosts
    return [path for ring in rings for path in _ring(ring)]


def path_across_rails(ports: Sequence[Part]) -> list[Path]:
    """Returns one path from a rail of one host to another rail of another, if there is one."""
    rails = [rail for rail in _rails(_by_host(ports)) if rail[1:]]
    across = ((rails[0][0], port) for rail in rails[1:] for port in rail if port.host != rails[0][0].host)
    return [path] if (path := next(across, None)) else []


def _by_host(ports: Sequence[Part]) -> list[list[Part]]:
    hosts: dict[str, list[Part]] = {}
    for port in ports:
        hosts.setdefault(port.host, []).append(port)
    return list(hosts.values())


def _rails(hosts: Sequence[Sequence[Part]]) -> list[list[Part]]:
    """Groups ports by name. Those whose name no other host has make one more rail, if no host has two of them."""
    named: dict[str, list[Part]] = {}
    for port in (port for ports in hosts for port in ports):
        named.setdefault(port.device, []).append(port)
    lone = [rail[0] for rail in named.values() if not rail[1:]]
    return [rail for rail in named.values() if rail[1:]] + [lone] * (0 < len(lone) == len(_by_host(lone)))


def _ring(ports: Sequence[Part]) -> Iterator[Path]:
    """Yields the paths in an order that fills few rounds: every other one first."""
    count = len(ports) if len(ports) > 2 else len(ports) - 1
    for first in (*range(0, count, 2), *range(1, count, 2)):
        yield ports[first], ports[(first + 1) % len(ports)]


def worst_path(found: Mapping[Path, Finding | None]) -> Finding | None:
    """Returns the finding of the first bad path.

    It names a port instead, if that fails alike with two partners, and each of them works with another.
    """
    bad = {path: each for path, each in found.items() if each}
    sound = {port for path, each in found.items() if not each for port in path}
    alone: dict[tuple[Part, str], list[tuple[Part, Finding]]] = {}
    for (one, other), each in bad.items():
        for port, partner in ((one, other), (other, one)):
            if partner in sound and len(each.parts) == 2:
                alone.setdefault((port, each.cause), []).append((partner, each))
    for (port, _), [(_, first), *others] in alone.items():
        if others:
            summary = f"{first.summary}; {port} fails with {others[0][0]} too, and both partners work with others"
            return replace(first, part=str(port), parts=(port,), summary=summary)
    for first in bad.values():
        alike = Counter(each.cause for each in bad.values())[first.cause]
        more = f"; {alike} of the {len(found)} paths tested fail in this way" if alike > 1 else ""
        return replace(first, summary=first.summary + more)
    return None
