"""A host's GPUs and NICs as its files describe them. None, and -1 for a number, mean unknown."""

from ipaddress import IPv6Address
from typing import Literal

from msgspec import Struct

from hva.model.providers import LINK_LAYERS


class Switch(Struct, frozen=True):
    """A PCIe switch, named by its upstream port, and the GB/s that the link above it is built for."""

    bdf: str
    bandwidth: float


class PciPath(Struct, frozen=True, kw_only=True):
    """A device's place in the PCI tree."""

    # Every bridge above the device, from the root port down.
    bridges: tuple[str, ...] = ()
    # The switches that NCCL makes of those bridges, from the top down.
    switches: tuple[Switch, ...] = ()
    # GB/s that the device's own link is built for, whatever it has trained to.
    bandwidth: float
    # False if `bandwidth` is NCCL's guess: many VMs hide the link.
    link_known: bool = True
    # The NUMA node of the topmost switch, or of the device if there is none.
    numa_node: int = -1


class Partition(Struct, frozen=True, kw_only=True):
    """One device as a runtime lists it: a whole GPU, an AMD partition or a MIG instance."""

    # AMD puts the partition's number where the PCI function is.
    bdf: str
    kfd_node: int = -1
    withheld_by: str | None = None


class PciGpu(Struct, frozen=True, kw_only=True):
    """A GPU that the kernel shows, whether or not a driver has it or we may use it."""

    bdf: str
    # `amd`, `nvidia` or `intel`.
    vendor: str
    # The kernel driver that is bound to it.
    driver: str | None = None
    # The cause that keeps the GPU from us, if the files show one: vfio, a cgroup, a container.
    withheld_by: str | None = None
    driver_version: str | None = None
    device_id: int | None = None
    name: str | None = None
    arch: str | None = None
    # The UUID as a visibility mask spells it: `GPU-...`.
    uuid: str | None = None
    serial: str | None = None
    vbios: str | None = None
    numa_node: int = -1
    path: PciPath | None = None
    # GPUs that xGMI joins have the same one.
    hive: str | None = None
    # NVIDIA's N in /dev/nvidiaN.
    minor: int | None = None
    mig: bool = False
    # Empty unless the driver describes them.
    partitions: tuple[Partition, ...] = ()


class Gid(Struct, frozen=True, kw_only=True):
    index: int
    # Eight groups of four hex digits.
    value: str
    # `IB/RoCE v1` or `RoCE v2`.
    type: str | None = None
    netdev: str | None = None

    @property
    def ipv4(self) -> bool:
        return IPv6Address(self.value).ipv4_mapped is not None

    @property
    def link_local(self) -> bool:
        address = IPv6Address(self.value)
        return (address.ipv4_mapped or address).is_link_local

    @property
    def address(self) -> str:
        """Returns the GID's IP address, as `ip` prints it."""
        address = IPv6Address(self.value)
        return str(address.ipv4_mapped or address)


class Port(Struct, frozen=True, kw_only=True):
    number: int
    # `ACTIVE`, `DOWN`, `INIT`, ...
    state: str | None = None
    # `LinkUp`, `Polling`, `Disabled`, ...
    phys_state: str | None = None
    # `InfiniBand`, `Ethernet`, `EFA` or `Slingshot`; for a port with no device, its libfabric provider.
    link_layer: str | None = None
    # `400 Gb/sec (4X NDR)`, and its number.
    rate: str | None = None
    gbps: float | None = None
    lid: int | None = None
    netdev: str | None = None
    # The MTU of a RoCE port's network interface.
    mtu: int | None = None
    # The slots that are in use, by index.
    gids: tuple[Gid, ...] = ()
    # InfiniBand's partition keys by index, up to the last one in use. An empty slot is 0.
    pkeys: tuple[int, ...] = ()
    # How often its link has gone down since boot.
    link_downs: int | None = None

    @property
    def active(self) -> bool:
        return self.state == "ACTIVE"

    def gid(self, index: int) -> Gid | None:
        return next((gid for gid in self.gids if gid.index == index), None)


class RdmaNic(Struct, frozen=True, kw_only=True):
    """An RDMA device. One made in software, like Soft-RoCE, has no PCI address and no driver."""

    name: str
    # The libfabric provider through which alone a job can use it: `efa`, `cxi`, `tcp`. None for InfiniBand and RoCE.
    provider: str | None = None
    # For a Cassini, which has none, its serial.
    node_guid: str | None = None
    fw_ver: str | None = None
    board_id: str | None = None
    bdf: str | None = None
    # The kernel driver of its PCI function.
    driver: str | None = None
    driver_version: str | None = None
    vendor_id: int | None = None
    device_id: int | None = None
    numa_node: int = -1
    path: PciPath | None = None
    # The device's node in /dev/infiniband.
    uverbs: str | None = None
    withheld_by: str | None = None
    # True if the device leads to an HGX board's NVSwitches, and to no other host.
    manages_nvswitch: bool = False
    # The PCI address of a virtual or scalable function's physical one, where the host shows that.
    physical_function: str | None = None
    ports: tuple[Port, ...] = ()

    @property
    def deviceless(self) -> bool:
        """Tells whether it is only a domain of libfabric, as tcp's and shm's are. The kernel has no such device."""
        return self.provider is not None and self.provider not in LINK_LAYERS

    @property
    def device_node(self) -> str | None:
        """Returns the path that a process opens to use the device."""
        if self.provider == "cxi":
            return f"/dev/{self.name}"
        return f"/dev/infiniband/{self.uverbs}" if self.uverbs else None

    def port(self, number: int | None) -> Port | None:
        return next((port for port in self.ports if port.number == number), None)


class ConfProblem(Struct, frozen=True):
    """A file of NCCL's settings, or a line of it, that doesn't do what it seems to say."""

    # `/etc/nccl.conf`, or `/etc/nccl.conf:3`.
    place: str
    # `misnames`: it is misread, and so names another interface, NIC or file.
    kind: Literal["unreadable", "ignored", "misread", "misnames"]
    text: str


class NetworkCard(Struct, frozen=True, kw_only=True):
    """A network card on the PCI bus that has no RDMA device."""

    bdf: str
    vendor_id: int | None = None
    device_id: int | None = None
    infiniband: bool = False
    driver: str | None = None
    path: PciPath | None = None
    # The first interface's address, since the card has no GUID to be known by.
    mac: str | None = None
    # The kernel module that would give it an RDMA device, if the host surely hasn't loaded that.
    absent_module: str | None = None
    # True if a VM has the card, or if its RDMA device may be in another network namespace.
    withheld: bool = False


class Chassis(Struct, frozen=True, kw_only=True):
    """The machine as its firmware describes it, and which boot this is. Empty text means unknown."""

    product: str = ""
    serial: str = ""
    bios: str = ""
    boot_id: str = ""


class Topology(Struct, frozen=True, kw_only=True):
    kernel: str = ""
    os: str = ""
    # The firmware's name for the machine, which on EC2 is the instance's type. Read only on a host with EFA.
    product: str = ""
    # Sorted by PCI address.
    gpus: tuple[PciGpu, ...] = ()
    # Sorted by name, with numbers in numeric order.
    nics: tuple[RdmaNic, ...] = ()
    other_cards: tuple[NetworkCard, ...] = ()
    chassis: Chassis = Chassis()
    # The name of each card's slot, by its PCI address.
    slots: dict[str, str] = {}
    # The visibility masks and NCCL's settings, where set.
    environ: dict[str, str] = {}
    # The file that each of those came from, unless it is the environment's.
    setting_files: dict[str, str] = {}
    conf_problems: tuple[ConfProblem, ...] = ()

    def setting(self, name: str) -> str:
        """Spells a setting for a message: `NCCL_IB_PKEY=1 (from /etc/nccl.conf)`."""
        file = self.setting_files.get(name)
        return f"{name}={self.environ.get(name, '')}" + (f" (from {file})" if file else "")

    def nic(self, name: str | None) -> RdmaNic | None:
        return next((nic for nic in self.nics if nic.name == name), None)
