"""AMD's compute driver (KFD): a node for each GPU or partition, their links, and the processes that use them."""

import errno
from dataclasses import dataclass

from hva.machine.files import Root, parse_number
from hva.model.occupancy import GpuLoad, GpuProcess
from hva.model.topology import PciGpu

NODES = "/sys/class/kfd/kfd/topology/nodes"
# A link's `type`.
XGMI = 11

KFD_PROCESSES = "/sys/class/kfd/kfd/proc"


@dataclass(frozen=True)
class Node:
    number: int
    properties: dict[str, int]

    def address(self, with_function: bool = True) -> str:
        location = self.properties.get("location_id", 0)
        function = location & 7 if with_function else 0
        return f"{self.properties.get('domain', 0):04x}:{location >> 8 & 0xFF:02x}:{location >> 3 & 31:02x}.{function}"

    @property
    def arch(self) -> str | None:
        version = self.properties.get("gfx_target_version")
        return f"gfx{version // 10000}{version // 100 % 100:x}{version % 100:x}" if version else None

    def hex(self, key: str) -> str | None:
        value = self.properties.get(key)
        return f"{value:016x}" if value else None


def gpu_nodes(root: Root) -> list[Node]:
    """Returns the GPU nodes that we may read, in the order in which HIP numbers them."""
    nodes = (
        Node(number, _properties(root.text(f"{NODES}/{name}/properties") or ""))
        for name in root.names(NODES)
        if (number := parse_number(name)) is not None
    )
    return [node for node in nodes if node.properties.get("simd_count")]


def links_of(root: Root, node: int) -> list[dict[str, int]]:
    """Returns the properties of the node's direct links, to CPUs and to other GPUs."""
    folder = f"{NODES}/{node}/io_links"
    return [_properties(root.text(f"{folder}/{name}/properties") or "") for name in root.names(folder)]


def is_cpu(root: Root, number: int) -> bool:
    return bool(_properties(root.text(f"{NODES}/{number}/properties") or "").get("cpu_cores_count"))


def denied_nodes(root: Root) -> int:
    """Counts the nodes that a device cgroup hides. They don't say which GPU they are."""
    return sum(root.errno(f"{NODES}/{name}/properties") == errno.EPERM for name in root.names(NODES))


def xgmi_links(root: Root, node: int) -> int | None:
    """Counts the node's xGMI links. Every node has some link, so if it shows none the count is unknown."""
    kinds = [link.get("type") for link in links_of(root, node)]
    return kinds.count(XGMI) if kinds and None not in kinds else None


def _properties(text: str) -> dict[str, int]:
    pairs = (line.partition(" ") for line in text.splitlines())
    return {key: number for key, _, value in pairs if (number := parse_number(value)) is not None}


def amd_load(root: Root, gpu: PciGpu) -> GpuLoad:
    """Reads a GPU's load. KFD lists every process for each node that it could use, so only memory shows a user."""
    ids = [root.text(f"{NODES}/{partition.kfd_node}/gpu_id") for partition in gpu.partitions]
    processes = tuple(
        GpuProcess(pid, memory)
        for name in root.names(KFD_PROCESSES)
        if (pid := parse_number(name))
        and (memory := sum(root.number(f"{KFD_PROCESSES}/{name}/vram_{each}") or 0 for each in ids))
    )
    folder = f"/sys/bus/pci/devices/{gpu.bdf}"
    return GpuLoad(
        percent=root.number(f"{folder}/gpu_busy_percent"),
        memory=root.number(f"{folder}/mem_info_vram_used"),
        processes=processes,
    )
