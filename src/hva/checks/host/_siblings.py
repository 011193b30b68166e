"""Compares devices of one model, for what no specification says about a particular machine."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TypeVar

from hva.kit.host import Machine
from hva.model.topology import PciGpu
from hva.placement.rails import grouped

T = TypeVar("T")


def sibling_groups(items: Iterable[T], kind: Callable[[T], Hashable]) -> list[list[T]]:
    """Returns the groups of two or more that are of one kind."""
    return [group for group in grouped(items, kind) if len(group) > 1]


def linked_groups(links: Mapping[PciGpu, int]) -> list[list[PciGpu]]:
    """Returns the groups of sibling GPUs of which any has a link."""
    return [group for group in sibling_groups(links, lambda gpu: gpu.device_id) if any(map(links.get, group))]


def compare_links(machine: Machine, links: Mapping[PciGpu, int], what: str, *, on_a_baseboard: bool) -> None:
    """Cards may lack a bridge by design, but bridges join them in even numbers. A baseboard joins all its GPUs."""
    for group in machine.require(linked_groups(links), f"no GPUs of one model have {what}"):
        most = max(links[gpu] for gpu in group)
        linked = sum(bool(links[gpu]) for gpu in group)
        installed = sum(gpu.device_id == group[0].device_id for gpu in machine.facts.topology.gpus)
        # A card's partner may be one that is withheld.
        unpaired = bool(linked % 2) and installed == len(group)
        machine.note(f"{linked} GPU(s) with up to {most} {what}")
        for gpu in group:
            if links[gpu] < most:
                summary = f"it has {links[gpu]} {what}, and its siblings have {most}"
                machine.report("gpu-links-down", gpu, summary, sure=bool(links[gpu]) or unpaired or on_a_baseboard)
