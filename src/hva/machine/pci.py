"""PCI devices, their links, ACS and the IOMMU, and the distance between two devices as NCCL ranks it."""

import re
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from hva.machine.files import Root
from hva.model.topology import PciPath, Switch

DEVICES = "/sys/bus/pci/devices"
# Hyper-V and Intel VMD use domains of more than four digits.
_BDF = re.compile(r"[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")
# NCCL's GB/s per lane, by GT/s. It takes a link that it can't read for 8 GT/s and 16 lanes.
_LANE_BANDWIDTH = {2.5: 0.1875, 5.0: 0.375, 8.0: 0.75, 16.0: 1.5, 32.0: 3.0, 64.0: 6.0}
_BROADCOM = 0x1000

_HEADER_BYTES = 64
_EXTENDED = 0x100
_ACS = 0x0D
# P2P Request Redirect and P2P Completion Redirect.
ACS_REDIRECT = 0x0C

# GB/s between sockets. NCCL's figure depends on the CPU model; this one is below any fabric NIC's own link.
_SOCKET_BANDWIDTH = 10.0


@dataclass(frozen=True)
class Function:
    """One PCI function, at its real path under /sys/devices."""

    root: Root
    folder: str

    @property
    def bdf(self) -> str:
        return self.folder.rpartition("/")[2]

    @property
    def driver(self) -> str | None:
        return self.root.link_name(f"{self.folder}/driver")

    @property
    def numa_node(self) -> int:
        node = self.root.number(f"{self.folder}/numa_node")
        return -1 if node is None else node

    @property
    def parent(self) -> "Function | None":
        """Returns the bridge above it; None on a root bus."""
        above = Function(self.root, self.folder.rpartition("/")[0])
        return above if _is_function(above.folder) else None

    @property
    def bridges(self) -> "list[Function]":
        """Returns the bridges above the function, from the nearest up to the root port."""
        above: list[Function] = []
        while parent := (above[-1] if above else self).parent:
            above.append(parent)
        return above

    def id(self, name: str) -> int | None:
        """Reads `class`, `vendor`, `device`, `subsystem_vendor` or `subsystem_device`."""
        return self.root.number(f"{self.folder}/{name}", 16)

    def speed(self, which: str) -> float | None:
        """Reads the link's `max` or `current` speed, in GT/s."""
        return leading_number(self.root.text(f"{self.folder}/{which}_link_speed"))

    def width(self, which: str) -> int | None:
        lanes = self.root.number(f"{self.folder}/{which}_link_width")
        return lanes if lanes and 0 < lanes <= 32 else None


def leading_number(text: str | None) -> float | None:
    """Returns the number that starts `2.5 GT/s PCIe` or `400 Gb/sec (4X NDR)`."""
    match = re.match(r"[0-9]{1,9}(\.[0-9]+)?", text or "")
    return float(match[0]) if match else None


def card_of(bdf: str) -> str:
    """Returns the address that all functions of one card share."""
    return bdf.partition(".")[0]


def is_passed_through(driver: str | None) -> bool:
    """Tells whether this driver only holds a device for a VM or a user-space driver."""
    return driver is not None and ("vfio" in driver or driver in ("pci-stub", "pciback"))


def functions(root: Root) -> list[Function]:
    """Returns every function on the bus, by address."""
    folders = (root.resolve(f"{DEVICES}/{name}") for name in sorted(root.names(DEVICES)) if _BDF.fullmatch(name))
    return [Function(root, folder) for folder in filter(None, folders) if _is_function(folder)]


def function_above(root: Root, path: str) -> Function | None:
    """Returns the function that the device at `path` belongs to, however many auxiliary devices lie between them."""
    folder = root.resolve(path) or ""
    while folder and not _is_function(folder):
        folder = folder.rpartition("/")[0]
    return Function(root, folder) if folder else None


def path_of(device: Function) -> PciPath:
    above = device.bridges
    # A switch is two bridges, a downstream port and then the upstream port that names it.
    switches = _fuse_broadcom(above[1::2][::-1])
    return PciPath(
        bridges=tuple(bridge.bdf for bridge in reversed(above)),
        switches=tuple(Switch(switch.bdf, _bandwidth(switch)) for switch in switches),
        bandwidth=_bandwidth(device),
        link_known=bool(device.speed("max") and device.width("max")),
        numa_node=(switches[0] if switches else device).numa_node,
    )


def _is_function(folder: str) -> bool:
    return bool(_BDF.fullmatch(folder.rpartition("/")[2]))


def _bandwidth(device: Function) -> float:
    ends = [end for end in (device, device.parent) if end]
    speed = min(filter(None, (end.speed("max") for end in ends)), default=8.0)
    width = min(filter(None, (end.width("max") for end in ends)), default=16)
    return width * _LANE_BANDWIDTH.get(speed, _LANE_BANDWIDTH[8.0])


def _fuse_broadcom(switches: list[Function]) -> list[Function]:
    """Merges the two levels of switches that one Broadcom chip shows, as NCCL does."""
    kept: list[Function] = []
    for switch in switches:
        generation = _broadcom_generation(kept[-1], level=0) if kept else None
        if generation is None or generation != _broadcom_generation(switch, level=1):
            kept.append(switch)
    return kept


def _broadcom_generation(switch: Function, level: int) -> int | None:
    if switch.id("vendor") != _BROADCOM or switch.id("subsystem_vendor") != _BROADCOM:
        return None
    subsystem = switch.id("subsystem_device")
    if subsystem is None:
        return None
    return {(0xC010, 0xA): 4, (0xC030, level): 5}.get((switch.id("device") or 0, subsystem >> 12))


@dataclass(frozen=True)
class PcieLink:
    """A link by its two ends. Its state is read once, at the lower one."""

    lower: Function
    upper: Function | None

    @cached_property
    def width(self) -> int | None:
        return self.lower.width("current")

    @cached_property
    def speed(self) -> float | None:
        return self.lower.speed("current")

    @cached_property
    def best_width(self) -> int | None:
        """Returns what both ends support; unknown if either is, as where a VM hides the real slot."""
        widths = self.lower.width("max"), self.upper.width("max") if self.upper else None
        return min(widths[0], widths[1]) if widths[0] and widths[1] else None

    @cached_property
    def best_speed(self) -> float | None:
        speeds = self.lower.speed("max"), self.upper.speed("max") if self.upper else None
        return min(speeds[0], speeds[1]) if speeds[0] and speeds[1] else None


def links_above(device: Function) -> list[PcieLink]:
    """Lists the links from the device up to its root port. The two ports of a switch have none between them."""
    return [PcieLink(lower, lower.parent) for lower in [device, *device.bridges][::2]]


def is_off_the_bus(device: Function) -> bool:
    """Tells whether the whole header reads as ones. A virtual function has ones in its first word only."""
    return (device.root.raw(f"{device.folder}/config") or b"")[:_HEADER_BYTES] == b"\xff" * _HEADER_BYTES


def acs_control(bridge: Function) -> int | None:
    """Reads the ACS control word; 0 for a bridge without ACS. None without root, as the kernel cuts the file short."""
    config = bridge.root.raw(f"{bridge.folder}/config") or b""
    if len(config) <= _EXTENDED:
        return None
    offset, visited = _EXTENDED, set()
    while offset >= _EXTENDED and offset not in visited:
        visited.add(offset)
        header = int.from_bytes(config[offset : offset + 4], "little")
        if header & 0xFFFF == _ACS:
            return int.from_bytes(config[offset + 6 : offset + 8], "little")
        offset = header >> 20 & 0xFFC
    return 0


def iommu_mode(device: Function) -> str | None:
    """Returns `off`, `identity` (passthrough), `DMA` or `DMA-FQ` (translated), ... Kernels before 5.11 don't say."""
    group = f"{device.folder}/iommu_group"
    if device.root.link_name(group) or device.root.exists(group):
        return device.root.text(f"{group}/type")
    return "off"


def is_translated(device: Function) -> bool:
    return iommu_mode(device) in ("DMA", "DMA-FQ")


class Distance(IntEnum):
    """NCCL's names and numbers. What nvidia-smi calls NODE is PHB here."""

    PIX = 4
    PXB = 5
    PHB = 8
    SYS = 9


class Route(NamedTuple):
    distance: Distance
    # GB/s of its slowest link.
    bandwidth: float


def route(one: PciPath | None, other: PciPath | None) -> Route | None:
    """Returns the distance and bandwidth between two devices; None if either is in no PCI tree."""
    if one is None or other is None:
        return None
    shared = set(one.switches) & set(other.switches)
    climbed = [switch for switch in (*one.switches, *other.switches) if switch not in shared]
    bandwidth = min(one.bandwidth, other.bandwidth, *(switch.bandwidth for switch in climbed))
    if shared:
        return Route(Distance.PXB if climbed else Distance.PIX, bandwidth)
    if one.numa_node == other.numa_node:
        return Route(Distance.PHB, bandwidth)
    return Route(Distance.SYS, min(bandwidth, _SOCKET_BANDWIDTH))


def share_a_switch(one: PciPath | None, other: PciPath | None) -> bool:
    """Tells whether no CPU lies between two devices. A healthy CPU passes only a fraction of a port's rate."""
    way = route(one, other)
    return way is not None and way.distance <= Distance.PXB


def are_on_different_nodes(one: PciPath | None, other: PciPath | None) -> bool:
    """Tells whether two devices are on different NUMA nodes; False if either node is unknown."""
    return bool(one and other and min(one.numa_node, other.numa_node) >= 0 and one.numa_node != other.numa_node)
