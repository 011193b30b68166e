"""Builds the files of a machine, in the kernel's formats.

tree = node(gpus=8)                                # healthy: a switch, a GPU and a NIC, eight times
tree.port("mlx5_3", state="1: DOWN")               # change what a test is about
tree.files["/dev/nvidia2"] = Failure(errno.EPERM)
tree.facts(), tree.root(), tree.save(tmp_path)     # for pure code, for a reader, for --sysroot
"""

import errno
import json
import posixpath
from ipaddress import IPv6Address
from typing import NamedTuple

from hva.machine.files import Failure, Folder, Link, Root
from hva.machine.snapshot import FORMAT, MANIFEST
from hva.machine.topology import host_name, read_topology
from hva.model.facts import HostFacts
from hva.placement.scope import expected_runtime

V1, V2 = "IB/RoCE v1", "RoCE v2"
KFD = "/sys/class/kfd/kfd/topology/nodes"
BRIDGE = 0x060400
EFA_COUNTERS = (
    *("tx_bytes", "rx_bytes", "rx_drops", "rdma_read_wr_err", "rdma_write_wr_err", "retrans_pkts"),
    *("retrans_timeout_events", "unresponsive_remote_events", "impaired_remote_conn_events"),
)


class Slot(NamedTuple):
    """Where a PCI function can go: the folder of a root bus or of a bridge."""

    folder: str
    numa: int


class Device(NamedTuple):
    folder: str
    bdf: str
    numa: int


def roce_gids(address):
    """The table of a RoCE port with one IP address."""
    mapped = address if ":" in address else f"::ffff:{address}"
    return {0: ("fe80::1", V1), 1: ("fe80::1", V2), 2: (mapped, V1), 3: (mapped, V2)}


class Tree:
    def __init__(self, **environ):
        self.environ = environ
        self.files = {"/dev/null": "", "/dev/kmsg": "", "/etc/os-release": 'NAME=Debian\nPRETTY_NAME="Debian 12"\n'}
        self.put("/proc/sys/kernel", osrelease="6.12.0", hostname="node1")
        self.put(f"{KFD}/0", properties="cpu_cores_count 64\nsimd_count 0")
        self.gpus, self.nics = [], {}
        self._buses = self._kfd_nodes = 0

    def put(self, folder, **values):
        """Writes a file for each value that isn't None."""
        for name, value in values.items():
            if value is not None:
                self.files[f"{folder}/{name}"] = value if isinstance(value, Failure | bytes) else f"{value}\n"

    def link(self, path, target):
        self.files[path] = Link(posixpath.relpath(target, posixpath.dirname(path)))

    def remove(self, path):
        """Takes away a file, or a folder with all that it holds."""
        self.files = {name: entry for name, entry in self.files.items() if not f"{name}/".startswith(f"{path}/")}

    def root_bus(self, numa=0):
        return Slot(f"/sys/devices/pci0000:{numa % 16:x}0", numa)

    def function(self, slot, kind, vendor, device, *, bdf=None, driver=None, speed="32.0 GT/s PCIe", width=16, **more):
        """Any PCI function. `more` are further files of its folder."""
        self._buses += 1
        bdf = bdf or f"{self._buses >> 8:04x}:{self._buses & 0xFF:02x}:00.0"
        folder = f"{slot.folder}/{bdf}"
        self.put(folder, **{"class": f"0x{kind:06x}"}, vendor=f"0x{vendor:04x}", device=f"0x{device:04x}")
        self.put(folder, numa_node=slot.numa, max_link_speed=speed, max_link_width=width)
        self.put(folder, **{"current_link_speed": speed, "current_link_width": width} | more)
        self.link(f"/sys/bus/pci/devices/{bdf}", folder)
        if driver:
            self.link(f"{folder}/driver", f"/sys/bus/pci/drivers/{driver}")
        return Device(folder, bdf, slot.numa)

    def slot(self, above=None, numa=0, **options):
        """A port of the switch `above`, or else a root port of the NUMA node."""
        port = self.function(above or self.root_bus(numa), BRIDGE, 0x8086, 0x352A, driver="pcieport", **options)
        return Slot(port.folder, port.numa)

    def switch(self, slot=None, vendor=0x11F8, device=0x4000, **options):
        return self.function(slot or self.slot(), BRIDGE, vendor, device, driver="pcieport", **options)

    def amd_gpu(self, slot=None, *, device=0x74A1, gfx=90402, partitions=1, **options):
        """With no partitions, the compute driver has no node for it."""
        gpu = self.function(slot or self.slot(), 0x120000, 0x1002, device, **{"driver": "amdgpu"} | options)
        self.put("/sys/module/amdgpu", version="6.10.5")
        self.files["/dev/kfd"] = ""
        domain, bus, number, function = (int(part, 16) for part in gpu.bdf.replace(".", ":").split(":"))
        for partition in range(partitions):
            self._kfd_nodes += 1
            minor = 127 + self._kfd_nodes
            properties = {
                "simd_count": 1216 // partitions,
                "gfx_target_version": gfx,
                "vendor_id": 0x1002,
                "device_id": device,
                "location_id": bus << 8 | number << 3 | function | partition,
                "domain": domain,
                "drm_render_minor": minor,
                "hive_id": 7,
                "unique_id": 0xA000_0000_0000_0000 + len(self.gpus),
            }
            self.put(f"{KFD}/{self._kfd_nodes}", properties="\n".join(f"{k} {v}" for k, v in properties.items()))
            self.files[f"/dev/dri/renderD{minor}"] = ""
            if partition == 0:
                self.files[f"{gpu.folder}/drm/renderD{minor}"] = Folder()
        self.gpus.append(gpu)
        return gpu

    def nvidia_gpu(self, slot=None, *, device=0x2330, model="NVIDIA H100 80GB HBM3", mig=0, **options):
        gpu = self.function(slot or self.slot(), 0x030200, 0x10DE, device, **{"driver": "nvidia"} | options)
        minor = len(self.gpus)
        facts = {"Model": model, "GPU UUID": nvidia_uuid(minor), "Bus Location": gpu.bdf, "Device Minor": minor}
        lines = [f"{key}: \t {value}" for key, value in {**facts, "GPU Excluded": "No"}.items()]
        self.put(f"/proc/driver/nvidia/gpus/{gpu.bdf}", information="\n".join(lines))
        self.put("/proc/driver/nvidia", version="NVRM version: NVIDIA UNIX x86_64 Kernel Module  550.54.15  Tue Mar  5")
        for instance in range(mig):
            self.put(f"/proc/driver/nvidia/capabilities/gpu{minor}/mig/gi{instance}/ci0", access="DeviceFileMode: 292")
        self.files |= {"/dev/nvidiactl": "", f"/dev/nvidia{minor}": ""}
        self.gpus.append(gpu)
        return gpu

    def nic(self, name, slot=None, *, vendor=0x15B3, device=0x1021, driver="mlx5_core", **options):
        """An RDMA device with one ACTIVE RoCE port."""
        nic = self.function(slot or self.slot(), 0x020000, vendor, device, driver=driver, **options)
        folder = self._rdma_device(name, nic)
        self.link(f"{folder}/device", nic.folder)
        self.put(folder, fw_ver="28.43.2566", board_id="MT_0000000834")
        return nic

    def efa(self, name, slot=None, *, device=0xEFA1, gbps=100, **options):
        """An EFA device. Its driver shows the port as ACTIVE whatever happens, and makes no interface."""
        nic = self.function(slot or self.slot(), 0x020000, 0x1D0F, device, driver="efa", **options)
        folder, number = self._rdma_device(name, nic), len(self.nics) - 1
        self.link(f"{folder}/device", nic.folder)
        self.remove(f"{nic.folder}/net"), self.remove(f"/sys/class/net/eth{number}")
        self.put(folder, node_type="7: unspecified", fw_ver="0.0.0.0")
        self.put(f"{folder}/hw_counters", no_completion_cmds=0, cmds_err=0)
        self.put("/sys/module/efa", version="2.15.0g")
        gids = {0: (f"fe80::4c1:ff:fe00:{number:x}", V1)}
        port = self.port(name, link_layer="Unknown", rate=f"{gbps} Gb/sec (4X EDR)", gids=gids, slots=1)
        self.put(f"{port}/hw_counters", lifespan=12, **dict.fromkeys(EFA_COUNTERS, 0))
        return nic

    def cassini(self, name, slot=None, *, up=True, driver="cxi_ss1", **options):
        """A Cassini 1 with its interface: cxi2 has hsn2. Two of them share a board."""
        nic = self.function(slot or self.slot(), 0x020000, 0x17DB, 0x0501, driver=driver, **options)
        self.nics[name], number = nic, int(name.removeprefix("cxi"))
        self.link(f"/sys/class/cxi/{name}", f"{nic.folder}/cxi/{name}")
        self.link(f"{nic.folder}/cxi/{name}/device", nic.folder)
        self.put(f"{nic.folder}/properties", link=int(up), speed=200000, uc_nic=number % 2, nid=hex(0x100 + number))
        self.put(f"{nic.folder}/fru", serial_number=f"HA2135000{number // 2}", part_number="P43012-001")
        self.put(f"{nic.folder}/uc", qspi_blob_version="1.5.53")
        interface = f"{nic.folder}/net/hsn{number}"
        self.put(interface, address=f"02:00:00:00:01:{number:02x}", addr_assign_type=3, mtu=9000, flags="0x1003")
        self.put(interface, operstate="up" if up else "down", speed=200000 if up else -1, carrier_down_count=1)
        self.link(f"/sys/class/net/hsn{number}", interface)
        self.files |= {f"/dev/{name}": "", f"/sys/module/{driver}": Folder()}
        return nic

    def soft_nic(self, name):
        """A Soft-RoCE device, which is in no PCI tree."""
        self.put(self._rdma_device(name, Device("/sys/devices/virtual", None, -1)), parent=f"eth{len(self.nics) - 1}")

    def _rdma_device(self, name, parent):
        number = len(self.nics)
        self.nics[name] = parent
        folder, uverbs = f"{parent.folder}/infiniband/{name}", f"{parent.folder}/infiniband_verbs/uverbs{number}"
        self.put(folder, node_guid=f"a088:c203:0000:{number:04x}")
        self.put(uverbs, ibdev=name, abi_version=1)
        self.link(f"/sys/class/infiniband/{name}", folder)
        self.link(f"/sys/class/infiniband_verbs/uverbs{number}", uverbs)
        self.put(f"{parent.folder}/net/eth{number}", dev_port=0, mtu=4200)
        self.link(f"/sys/class/net/eth{number}", f"{parent.folder}/net/eth{number}")
        self.files[f"/dev/infiniband/uverbs{number}"] = ""
        self.port(name)
        return folder

    def port(self, name, number=1, *, state="4: ACTIVE", gids=None, slots=4, **more):
        """Adds or replaces a port, and returns its folder. `gids` is {slot: (address, type)}; `more` are its files."""
        index = list(self.nics).index(name)
        folder = f"{self.nics[name].folder}/infiniband/{name}/ports/{number}"
        self.remove(folder)
        link = "2: Polling" if state == "1: DOWN" else "5: LinkUp"
        files = {"phys_state": link, "link_layer": "Ethernet", "rate": "400 Gb/sec (4X NDR)", "lid": "0x0"} | more
        self.put(folder, state=state, **files)
        gids = roce_gids(f"10.0.{index}.1") if gids is None else gids
        for slot in {*range(slots), *gids}:
            address, kind = gids.get(slot, ("::", Failure(errno.EINVAL)))
            netdev = f"eth{index}" if slot in gids and files["link_layer"] == "Ethernet" else Failure(errno.EINVAL)
            digits = IPv6Address(address).packed.hex(":", 2)
            self.put(folder, **{f"gids/{slot}": digits})
            # Nothing reads an empty slot's attributes, and a tree without failures needs no manifest.
            if slot in gids:
                self.put(f"{folder}/gid_attrs", **{f"types/{slot}": kind, f"ndevs/{slot}": netdev})
        return folder

    def chassis(self, serial="7XK2Q34", bios="1.10.2", boot_id="0b7d3c1e-5a42-4f69-9c11-2e8f6d4a7b30", **more):
        """The firmware's tables. `more` are further files of theirs."""
        files = {"sys_vendor": "Dell Inc.", "product_name": "PowerEdge XE9680", "chassis_serial": serial}
        self.put("/sys/class/dmi/id", **files | {"bios_version": bios} | more)
        self.put("/proc/sys/kernel/random", boot_id=boot_id)

    def name_slot(self, name, device):
        """Names the slot that holds a card, or a card's own switch."""
        self.put(f"/sys/bus/pci/slots/{name}", address=device.bdf.partition(".")[0])

    def firmware(self, name, version, **more):
        """Sets an RDMA device's firmware. `more` are further files beside it, such as `board_id`."""
        self.put(f"{self.nics[name].folder}/infiniband/{name}", fw_ver=version, **more)

    def vbios(self, gpu, version):
        information = f"/proc/driver/nvidia/gpus/{gpu.bdf}/information"
        if information in self.files:
            self.files[information] += f"Video BIOS: \t {version}\n"
        else:
            self.put(gpu.folder, vbios_version=version)

    def contain(self, *nodes):
        """Leaves in /dev what a container would have that is given just these nodes."""
        self.remove("/dev")
        self.files |= dict.fromkeys(("/dev/null", *nodes), "")

    def root(self):
        return Root(None, self.files)

    def topology(self):
        return read_topology(self.root(), self.environ)

    def facts(self, runtime=None):
        """With no `runtime`, a healthy one."""
        topology = self.topology()
        return HostFacts(name=host_name(self.root()), topology=topology, runtime=runtime or expected_runtime(topology))

    def save(self, folder):
        """Writes the tree for `--sysroot`. Failures and the environment go where a snapshot keeps them."""
        errors = {}
        for name, entry in self.files.items():
            path = folder / name.lstrip("/")
            path.parent.mkdir(parents=True, exist_ok=True)
            if isinstance(entry, Failure):
                errors[name] = errno.errorcode[entry.errno]
            elif isinstance(entry, Link):
                path.symlink_to(entry.target)
            elif isinstance(entry, Folder):
                path.mkdir(exist_ok=True)
            else:
                path.write_bytes(entry.encode() if isinstance(entry, str) else entry)
        if errors or self.environ:
            (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "environ": self.environ, "errors": errors}))
        return folder


def vpd(**fields):
    """A card's Vital Product Data, for `tree.put(nic.folder, vpd=vpd(PN="MCX75310AAS-NEAT", SN="MT2312X01234"))`."""

    def resource(tag, content):
        return bytes([tag]) + len(content).to_bytes(2, "little") + content

    packed = b"".join(key.encode() + bytes([len(value)]) + value.encode() for key, value in fields.items())
    return resource(0x82, b"ConnectX-7 adapter card") + resource(0x90, packed + b"RV\x01\x00") + b"\x78"


def nvidia_uuid(minor):
    return f"GPU-{minor:08x}-1111-2222-3333-444444444444"


def node(gpus=4, vendor="amd", **environ):
    """A healthy node on two sockets, where GPU i shares a switch with mlx5_i."""
    tree = Tree(**environ)
    for index in range(gpus):
        switch = tree.switch(tree.slot(numa=2 * index // gpus))
        (tree.amd_gpu if vendor == "amd" else tree.nvidia_gpu)(tree.slot(switch))
        tree.nic(f"mlx5_{index}", tree.slot(switch))
    return tree
