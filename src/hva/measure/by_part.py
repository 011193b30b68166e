"""Reads a report by host and part, under names that stay the same from run to run."""

import re
from collections.abc import Iterator
from functools import cached_property, lru_cache
from typing import NamedTuple

from msgspec.structs import replace

from hva.measure import perf_keys
from hva.model.environment import Environment, GpuDevice, RdmaDevice
from hva.model.fleet import HOST_MEMORY_CHECK, OFI_CHECKS
from hva.model.hosts import fold_hosts
from hva.model.inventory import Card, HostInventory, Inventory, card_id
from hva.model.metric import Metric, is_measurement
from hva.model.parts import Part, combination, device_part
from hva.model.report import Entry, Report
from hva.model.result import Result

# The name of a sweep's figure for a port: its GB/s in the slower direction.
SWEEP_BANDWIDTH = "sweep.bw"
RANK = re.compile("[0-9]{1,9}")


class Figure(NamedTuple):
    """A metric, under its name without a rank's or a GPU's prefix, and what it was measured on."""

    part: Part
    check: str
    metric: Metric
    # The metric's name in the check's flat keys, with that prefix.
    flat_name: str


class Parts:
    """The hosts and cards of one report."""

    def __init__(self, report: Report) -> None:
        self.report = report
        self._nodes = {node.rank: node for node in report.nodes}
        environments: dict[str, Environment] = {}
        for node in report.nodes:
            environments.setdefault(node.host, node.environment)
        self.hosts: Inventory = report.inventory | {
            host: _described(each, report.inventory.get(host)) for host, each in environments.items()
        }
        self._addresses = {
            (host, str(gpu.hip_ordinal)): gpu.bdf
            for host, each in environments.items()
            for gpu in each.gpu_devices
            if gpu.bdf
        }
        self._named: dict[tuple[int, str], Part] = {}

    def host_of(self, rank: int) -> str:
        return self._nodes[rank].host if rank in self._nodes else f"rank {rank}"

    def named(self, rank: int, device: str) -> Part:
        """Returns the part for a result's or a receipt's `device`."""
        if (part := self._named.get((rank, device))) is None:
            part = self._named[rank, device] = self.plain(device_part(self.host_of(rank), device))
        return part

    def plain(self, part: Part) -> Part:
        """Returns the part without its serial, and with each GPU named by its address where that is known."""
        if part.kind == "combination" and part.members:
            members = tuple(map(self.plain, part.members))
            joint = " to " if re.search(r" (to|->) ", part.device) else ""
            return replace(combination(members), device=joint.join(each.label for each in members) if joint else "")
        address = self._addresses.get((part.host, part.device)) if part.kind == "gpu" else None
        return replace(part, device=address or part.device, serial="", members=tuple(map(self.plain, part.members)))

    def card(self, part: Part) -> Card | None:
        """Returns the card that a GPU, a partition, a NIC or a port is on."""
        cards = self.hosts[part.host].cards if part.host in self.hosts else ()
        # A NIC that has no RDMA device is listed under its address.
        place = whole_card(self.plain(replace(part, kind="nic") if part.kind == "card" else part))
        return next((each for each in cards if whole_card(Part(each.kind, part.host, each.device)) == place), None)

    def figures(self, entry: Entry) -> Iterator[Figure]:
        """Yields a check's figures, in the order of its flat keys. Those of ROCm's suite name only a host."""
        if not any(result.metrics for result in entry.results):
            yield from self._flat_figures(entry)
            return
        measured = ((result, metric) for result in entry.results for metric in perf_keys.in_order(result.metrics))
        for (result, metric), flat in zip(measured, perf_keys.named_metrics(entry.results), strict=True):
            yield Figure(self.measured_on(result, metric), entry.id, metric, flat.name)

    def measured_on(self, result: Result, metric: Metric) -> Part:
        """Returns the part that a figure is of. That of a collective is its group, such as `8 GPUs`."""
        receipt = metric.receipt
        if receipt and receipt.span == "cluster":
            return Part("fabric", device=receipt.device)
        if receipt and receipt.span:
            return Part("combination", self.host_of(result.rank), receipt.device)
        return self.named(result.rank, (receipt and receipt.device) or result.device)

    def hosts_behind(self, part: Part) -> str:
        """Returns the host of a figure's part. For a collective among all hosts, that is their folded list."""
        return part.host or self._all_hosts

    @cached_property
    def _all_hosts(self) -> str:
        return fold_hosts(self.hosts)

    def sweep_figures(self) -> Iterator[Figure]:
        """Yields the bandwidth that a sweep found for each port. It has one sample."""
        sweep = self.report.fleet or self.report.sweep
        ran = {entry.id for entry in self.report.tests if entry.status in ("pass", "fail")}
        check = (
            OFI_CHECKS.host_memory
            if OFI_CHECKS.host_memory in ran and HOST_MEMORY_CHECK not in ran
            else HOST_MEMORY_CHECK
        )
        for host, rates in sweep.bandwidth.items() if sweep else ():
            for nic, rate in rates.items():
                if is_measurement(rate):
                    metric = Metric.of(SWEEP_BANDWIDTH, "GB/s", [rate])
                    yield Figure(Part("nic", host, nic), check, metric, SWEEP_BANDWIDTH)

    def _flat_figures(self, entry: Entry) -> Iterator[Figure]:
        ran = (int(rank) for rank, said in entry.reduced_from.items() if said == "pass" and RANK.fullmatch(rank))
        first = min(ran, default=min(self._nodes, default=0)) if entry.perf else 0
        for metric in perf_keys.parse(entry.perf):
            prefix = re.match(rf"rank({RANK.pattern})\.", metric.name)
            part = self.named(int(prefix[1]) if prefix else first, "")
            yield Figure(
                part, entry.id, replace(metric, name=metric.name[prefix.end() if prefix else 0 :]), metric.name
            )


def whole_card(part: Part) -> Part:
    """Returns a GPU without a partition's PCI function, a NIC without a port's number, and any other part as it is."""
    if part.kind not in ("gpu", "nic"):
        return part
    return Part(part.kind, part.host, part.device.partition("." if part.kind == "gpu" else ":")[0])


def _described(seen: Environment, inventory: HostInventory | None) -> HostInventory:
    """Returns a host as its environment has it, with what only the inventory knows.

    Older reports, and those of ROCm's suite, have only the environment. So that is what other tools write and edit.
    """
    versions = {
        "kernel": seen.kernel,
        "os": seen.os,
        "driver": seen.driver_version,
        "cuda": seen.cuda_version,
        "rocm": seen.rocm_version,
        "nccl": seen.nccl_version,
        "libfabric": seen.libfabric_version,
    }
    known = {name: version for name, version in versions.items() if version}
    cards = _cards_among(seen.gpu_devices, seen.rdma_devices, seen.gpu_model)
    if inventory is None:
        return HostInventory(versions=known, cards=cards)
    return replace(inventory, versions=inventory.versions | known, cards=tuple(_merged(cards, inventory.cards)))


def _merged(seen: tuple[Card, ...], listed: tuple[Card, ...]) -> Iterator[Card]:
    left, kinds = {card.device.partition(".")[0]: card for card in seen}, {card.kind for card in seen}
    for card in listed:
        own = left.pop(card.device.partition(".")[0], None)
        if own and (own.id not in ("", card.id) or own.firmware not in ("", card.firmware)):
            serial = "" if own.id and card.id not in ("", own.id) else card.serial
            yield replace(card, id=own.id or card.id, serial=serial, firmware=own.firmware or card.firmware)
        # Only the inventory has a NIC without an RDMA device, and so without a GUID.
        elif own or not card.id or card.kind not in kinds:
            yield card
    # Only the environment has a software NIC.
    yield from (card for card in left.values() if card.bdf and card.id)


@lru_cache(maxsize=1024)
def _cards_among(gpus: tuple[GpuDevice, ...], nics: tuple[RdmaDevice, ...], gpu_model: str | None) -> tuple[Card, ...]:
    whole_gpus = {
        whole_card(Part("gpu", device=gpu.bdf or str(gpu.ordinal))): Card(
            kind="gpu",
            device=gpu.bdf or str(gpu.ordinal),
            bdf=gpu.bdf or "",
            model=gpu_model or gpu.arch or "",
            id="" if (gpu.uuid or "").startswith("MIG-") else card_id(gpu.uuid),
        )
        for gpu in reversed(gpus)
    }
    # A NIC is listed once for each of its ports.
    whole_nics = dict.fromkeys(
        Card(
            kind="nic",
            device=nic.device,
            bdf=nic.bdf or "",
            model=nic.board_id or "",
            id=card_id(nic.node_guid),
            firmware=nic.fw_ver or "",
        )
        for nic in sorted(nics, key=lambda nic: nic.device)
    )
    return (*sorted(whole_gpus.values(), key=lambda gpu: gpu.device), *whole_nics)
