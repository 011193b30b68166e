"""Reads a report by host and part, under names that stay the same from run to run."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from msgspec.structs import replace

from hva.measure import perf_keys
from hva.model.environment import Environment
from hva.model.inventory import Card, HostInventory, Inventory
from hva.model.metric import Metric
from hva.model.parts import Part, combination, device_part
from hva.model.report import Entry, Report


class Figure(NamedTuple):
    """A metric, under its name without a rank's or a GPU's prefix, and what it was measured on."""

    part: Part
    check: str
    metric: Metric


class Parts:
    """The hosts and cards of one report."""

    def __init__(self, report: Report) -> None:
        self._nodes = {node.rank: node for node in report.nodes}
        environments = {node.host: node.environment for node in reversed(report.nodes)}
        # Older reports, and those of ROCm's suite, have only the environments.
        self.hosts: Inventory = {
            host: _from_environment(each) for host, each in environments.items() if host not in report.inventory
        } | report.inventory
        self._addresses = {
            (host, str(gpu.hip_ordinal)): gpu.bdf
            for host, each in environments.items()
            for gpu in each.gpu_devices
            if gpu.bdf
        }

    def host_of(self, rank: int) -> str:
        return self._nodes[rank].host if rank in self._nodes else f"rank {rank}"

    def named(self, rank: int, device: str) -> Part:
        """Returns the part for a result's or a receipt's `device`."""
        return self.plain(device_part(self.host_of(rank), device))

    def plain(self, part: Part) -> Part:
        """Returns the part without its serial, and with each GPU named by its address where that is known."""
        if part.kind == "combination":
            members = tuple(map(self.plain, part.members))
            joint = " to " if re.search(r" (to|->) ", part.device) else ""
            return replace(combination(members), device=joint.join(each.label for each in members) if joint else "")
        address = self._addresses.get((part.host, part.device)) if part.kind == "gpu" else None
        return replace(part, device=address or part.device, serial="", members=tuple(map(self.plain, part.members)))

    def card(self, part: Part) -> Card | None:
        """Returns the card that a GPU, a partition, a NIC or a port is on."""
        cards = self.hosts[part.host].cards if part.host in self.hosts else ()
        name = _card_name(part.kind, self.plain(part).device)
        return next(
            (each for each in cards if each.kind == part.kind and _card_name(each.kind, each.device) == name), None
        )

    def figures(self, entry: Entry) -> Iterator[Figure]:
        if not any(result.metrics for result in entry.results):
            for metric in perf_keys.parse(entry.perf):
                prefix = re.match(r"rank([0-9]{1,9})\.", metric.name)
                host = self.host_of(int(prefix[1]) if prefix else min(self._nodes, default=0))
                yield Figure(
                    Part("host", host), entry.id, replace(metric, name=metric.name[prefix.end() if prefix else 0 :])
                )
        for result in entry.results:
            for metric in perf_keys.in_order(result.metrics):
                device = (metric.receipt and metric.receipt.device) or result.device
                yield Figure(self.named(result.rank, device), entry.id, metric)


def _card_name(kind: str, device: str) -> str:
    """Drops a partition's PCI function, or a port's number."""
    return device.partition("." if kind == "gpu" else ":")[0]


def _from_environment(seen: Environment) -> HostInventory:
    versions = {
        "kernel": seen.kernel,
        "os": seen.os,
        "driver": seen.driver_version,
        "cuda": seen.cuda_version,
        "rocm": seen.rocm_version,
        "nccl": seen.nccl_version,
        "libfabric": seen.libfabric_version,
    }
    gpus = {
        _card_name("gpu", gpu.bdf or str(gpu.ordinal)): Card(
            kind="gpu",
            device=gpu.bdf or str(gpu.ordinal),
            bdf=gpu.bdf or "",
            model=seen.gpu_model or gpu.arch or "",
            id=gpu.uuid or "",
        )
        for gpu in reversed(seen.gpu_devices)
    }
    nics = (
        Card(
            kind="nic",
            device=nic.device,
            bdf=nic.bdf or "",
            model=nic.board_id or "",
            id=nic.node_guid or "",
            firmware=nic.fw_ver or "",
        )
        for nic in sorted(seen.rdma_devices, key=lambda nic: nic.device)
    )
    known = {name: version for name, version in versions.items() if version}
    return HostInventory(versions=known, cards=(*reversed(gpus.values()), *nics))
