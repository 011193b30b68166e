"""A collective's figures as nccl-tests defines them, and the links that its bus bandwidth is held against."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from hva.model.collective import Route
from hva.model.metric import Link, Span
from hva.model.units import MiB

Timed = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all"]

# Bus bandwidth supposes a ring. Trees, and switches that reduce, send as little as half as much.
HEADROOM = 2.0
# Each rank's block is a multiple of this many bytes.
_BLOCK = 16
# From these sizes on, of the whole array and of each rank's share, a healthy collective is well above half its links.
_FILLING, _FILLING_SHARE = 512 * MiB, 8 * MiB


def array_size(operation: Timed, size: int, ranks: int) -> int:
    """Returns the bytes of the whole array when `size` is asked for. It is 0 if the ranks can't share so few."""
    return size // 4 * 4 if operation == "all_reduce" else size // ranks // _BLOCK * _BLOCK * ranks


def bus_factor(operation: Timed, ranks: int) -> float:
    """Returns bus bandwidth over the algorithm's bandwidth."""
    return (2 if operation == "all_reduce" else 1) * (ranks - 1) / ranks


class Attachment(Struct, frozen=True, kw_only=True):
    """The links of one rank's GPU."""

    host: str
    route: Route
    # Its NVLinks or xGMI links to the group's other GPUs on its host, if they lead to each of those.
    direct: Link | None = None
    pcie: Link | None = None
    # The ports that its channels use. None for one whose rate is unknown.
    nics: dict[str, Link | None] = {}


@dataclass(frozen=True)
class Bottleneck:
    """The links that set a collective's pace."""

    link: Link | None = None
    # A healthy machine fills them. Over PCIe, or through the host's memory, the rate depends on its design.
    fills: bool = False
    # No faster way can have been overlooked, such as NVLinks where NVML is missing, or a bond's second port.
    certain: bool = False

    def link_for(self, best: float) -> Link | None:
        """Returns the link, unless this bus bandwidth shows that the data took another way."""
        return self.link if self.link and (self.certain or best <= HEADROOM * self.link.rate) else None

    def is_filled_by(self, size: int, ranks: int) -> bool:
        return self.fills and size >= max(_FILLING, ranks * _FILLING_SHARE)


def bottleneck(operation: Timed, span: Span, ranks: Sequence[Attachment]) -> Bottleneck:
    if span == "host":
        return _within_hosts(ranks)
    # All-to-all loads each rank's NIC and the spine, which may be oversubscribed by design.
    if span == "cluster" and operation == "all_to_all":
        return Bottleneck()
    nodes: dict[object, list[Attachment]] = {}
    for index, rank in enumerate(ranks):
        nodes.setdefault(index if span == "nics" else rank.host, []).append(rank)
    users = Counter((node[0].host, nic) for node in nodes.values() for nic in {n for rank in node for n in rank.nics})
    between = _slowest([_out_of(node) for node in nodes.values()])
    if between is None or max(users.values()) > 1:
        return Bottleneck()
    gpudirect = all(rank.route.gpudirect is not False and not rank.route.staged_nics for rank in ranks)
    sharing = [rank for node in nodes.values() if node[1:] for rank in node]
    within = _within_hosts(sharing) if sharing else Bottleneck(between, fills=True)
    if within.link is None or not within.fills:
        return Bottleneck(between)
    return Bottleneck(_slowest([between, within.link]), fills=gpudirect)


def _within_hosts(ranks: Sequence[Attachment]) -> Bottleneck:
    direct = _slowest([rank.direct for rank in ranks])
    if direct and not any("SHM" in rank.route.transports for rank in ranks):
        return Bottleneck(direct, fills=any("P2P" in rank.route.transports for rank in ranks), certain=True)
    return Bottleneck(_slowest([rank.pcie for rank in ranks]))


def _out_of(node: Sequence[Attachment]) -> Link | None:
    """Returns a node's ports together, or its GPUs' own links if those carry less."""
    ports = list({name: link for rank in node for name, link in rank.nics.items()}.values())
    together = _together(ports)
    gpus = _together([rank.pcie for rank in node])
    return _slowest([together, gpus]) if gpus else together


def _together(links: Sequence[Link | None]) -> Link | None:
    """Returns links that share the data evenly, and so go at the pace of the slowest."""
    slowest = _slowest(links)
    return Link(f"{len(links)} times {slowest.name}", len(links) * slowest.rate) if slowest and links[1:] else slowest


def _slowest(links: Sequence[Link | None]) -> Link | None:
    known = [link for link in links if link]
    return min(known, key=lambda link: link.rate) if known and len(known) == len(links) else None
