"""Describes a rank's host for the report and the policy, with the keys that name its platform's policy file.

The keys go by what a device is, and not by its name.
"""

import re
from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from hva.model.environment import Affinity, Environment, GpuDevice, RdmaDevice
from hva.model.facts import HostFacts, Placement
from hva.model.settings import Config
from hva.model.topology import PciGpu, RdmaNic
from hva.placement.fabric import NicPort, pair, usable
from hva.placement.gids import job_gid
from hva.placement.rails import fabric_of
from hva.placement.scope import Device, devices_of


class NicFamily(NamedTuple):
    key: str
    # How its RDMA devices are named unless udev renames them.
    prefix: str
    drivers: tuple[str, ...]
    vendor_id: int


_NIC_FAMILIES = (
    NicFamily("connectx", "mlx5", ("mlx5_core", "mlx5_ib"), 0x15B3),
    NicFamily("thor", "bnxt_re", ("bnxt_en", "bnxt_re"), 0x14E4),
    NicFamily("ionic", "ionic", ("ionic", "ionic_rdma"), 0x1DD8),
    NicFamily("efa", "efa", ("efa",), 0x1D0F),
    NicFamily("cassini", "cxi", ("cxi_ss1", "cxi_core"), 0x17DB),
)
NIC_KEYS = tuple(family.key for family in _NIC_FAMILIES)
_AMD_ARCHS = {"gfx908": "mi100", "gfx90a": "mi250", "gfx942": "mi300", "gfx950": "mi350", "gfx1250": "mi450"}
# For a GPU that has no driver to name it.
_PCI_IDS = {
    "amd": {
        "mi100": (0x738C, 0x738E),
        "mi250": (0x7408, 0x740C, 0x740F, 0x7410),
        "mi300": (0x74A0, 0x74A1, 0x74A2, 0x74A5, 0x74A9, 0x74B5, 0x74B6, 0x74B9, 0x74BD),
        "mi350": (0x75A0, 0x75A3, 0x75B0, 0x75B3),
    },
    "nvidia": {
        "v100": (0x1DB1, 0x1DB4, 0x1DB5, 0x1DB6, 0x1DB8),
        "a100": (0x20B0, 0x20B2, 0x20B5, 0x20F1),
        "h100": (0x2321, 0x2330, 0x2331, 0x2339),
        "h200": (0x2335, 0x233B),
        "gh200": (0x2342, 0x2348),
        "b200": (0x2901,),
        "gb200": (0x2941,),
    },
}
# The model in `NVIDIA H100 80GB HBM3`, `NVIDIA A100-SXM4-40GB`, `Tesla T4` or `NVIDIA L40S`.
_NVIDIA_MODEL = re.compile(r"(?:NVIDIA|Tesla) ([A-Z]{1,2}[0-9]+[A-Z]?)\b")


def nic_family(nic: RdmaNic) -> NicFamily | None:
    """Returns a NIC's family.

    The driver decides where it is known: Mellanox also made cards that mlx5 doesn't drive.
    """
    for family in _NIC_FAMILIES:
        if nic.driver in family.drivers if nic.driver else nic.vendor_id == family.vendor_id:
            return family
    return None


def arch_of(device: Device) -> str | None:
    """Returns a GPU's architecture, without HIP's feature flags such as `:sramecc+:xnack-`."""
    arch = (device.listed.arch if device.listed else None) or (device.gpu.arch if device.gpu else None)
    return arch.partition(":")[0] if arch else None


def is_superchip(gpu: PciGpu) -> bool:
    """Tells whether NVLink-C2C joins the GPU to a Grace CPU."""
    return (gpu_key(Device(gpu=gpu)) or "").startswith(("gh", "gb")) and gpu.vendor == "nvidia"


def gpu_key(device: Device) -> str | None:
    """Returns a GPU's key. A model with no name of its own goes by its architecture."""
    arch, gpu = arch_of(device), device.gpu
    if arch in _AMD_ARCHS:
        return _AMD_ARCHS[arch]
    for key, ids in _PCI_IDS.get(gpu.vendor if gpu else "", {}).items():
        if gpu and gpu.device_id in ids:
            return key
    name = (gpu.name if gpu else None) or (device.listed.name if device.listed else "")
    model = _NVIDIA_MODEL.match(name)
    return model[1].lower() if model else arch


_VENDORS = {"hip": "amd", "sim-hip": "amd", "cuda": "nvidia", "sim-cuda": "nvidia"}


def affinity_of(facts: HostFacts, config: Config) -> tuple[Affinity, ...]:
    """Returns each GPU's nearest NIC. `config` says which NICs are the fabric, and so which can be a GPU's nearest."""
    pairings = pair([device.path for device in devices_of(facts)], fabric_of(facts, config).for_ranks)
    return tuple(
        Affinity(gpu=position, nearest_nic=rail.nic.name if rail else None, ambiguous=len(tied) > 1)
        for position, (rail, tied) in enumerate(pairings)
    )


def environment_of(facts: HostFacts, placement: Placement, affinity: tuple[Affinity, ...] | None = None) -> Environment:
    """Describes a rank's host. `affinity` is the same for all ranks of a host, and slow to work out."""
    topology, runtime = facts.topology, facts.runtime
    devices = devices_of(facts)
    own = next((device for device in devices if device.ordinal == placement.gpu), devices[0] if devices else None)
    nic = topology.nic(placement.hca)
    family = nic_family(nic) if nic else None
    return Environment(
        vendor=family.key if family else None,
        rdma_prefix=family.prefix if family else None,
        rocm_version=runtime.rocm_version,
        rocm_path=runtime.rocm_path,
        rocm_version_source=runtime.rocm_version_source,
        cuda_version=runtime.cuda_version,
        nccl_version=facts.collectives.version if facts.collectives else None,
        nccl_path=facts.collectives.path if facts.collectives else None,
        libfabric_version=facts.ofi.version if facts.ofi else None,
        libfabric_path=facts.ofi.path if facts.ofi else None,
        libfabric_provider=facts.ofi.domains[0].provider if facts.ofi and facts.ofi.domains else None,
        gpu_count=len(devices),
        kernel=topology.kernel,
        os=topology.os,
        gpu_vendor=own.gpu.vendor if own and own.gpu else _VENDORS.get(runtime.backend or "") if own else None,
        # No platform's policy describes the simulator, whatever GPU it imitates.
        gpu_model=gpu_key(own) if own and not runtime.simulated else None,
        driver_version=own.gpu.driver_version if own and own.gpu else None,
        symbols=facts.symbols,
        rdma_devices=tuple(
            _rdma_device(each, placement, topology.environ)
            for each in sorted(topology.nics, key=lambda each: each is not nic)
        ),
        gpu_devices=tuple(_gpu_device(position, device) for position, device in enumerate(devices)),
        gpu_nic_affinity=affinity_of(facts, Config()) if affinity is None else affinity,
    )


def scope_note(facts: HostFacts, used: Collection[int]) -> str | None:
    """Says so if some of the host's GPUs go unchecked, and why. `used` are the ordinals that checks run on."""
    devices = devices_of(facts)
    left = Counter(_why_unchecked(device) for device in devices if device.ordinal not in used)
    if not left:
        return None
    reasons = ", ".join(f"{count} {reason}" for reason, count in left.items())
    return f"checked {len(devices) - left.total()} of {len(devices)} GPUs ({reasons})"


def _why_unchecked(device: Device) -> str:
    if device.withheld_by:
        return f"withheld by {device.withheld_by}"
    return "left out by the flags or the policy" if device.listed else "missing"


def _gpu_device(position: int, device: Device) -> GpuDevice:
    gpu, uuid = device.gpu, device.listed.uuid if device.listed else None
    if uuid and gpu and gpu.mig:  # The runtime gives the instance's own UUID. This is how nvidia-smi spells it.
        uuid = uuid.replace("GPU-", "MIG-")
    return GpuDevice(
        ordinal=position,
        hip_ordinal=device.ordinal,
        bdf=device.bdf,
        numa_node=gpu.numa_node if gpu else -1,
        arch=arch_of(device),
        uuid=uuid or (gpu.uuid if gpu else None),
        withheld_by=device.withheld_by,
    )


def _rdma_device(nic: RdmaNic, placement: Placement, environ: Mapping[str, str]) -> RdmaDevice:
    """Describes the port and GID that the rank uses, or for another NIC those that it would use."""
    if nic.name == placement.hca:
        port = nic.port(placement.port)
        gid = port.gid(placement.gid_index) if port else None
    else:
        port = next((rail.port for rail in usable([NicPort(nic, port) for port in nic.ports])), None)
        gid = job_gid(port, environ) if port and not nic.provider else None
    return RdmaDevice(
        device=nic.name,
        netdev=(gid.netdev if gid else None) or (port.netdev if port else None),
        fw_ver=nic.fw_ver,
        board_id=nic.board_id,
        node_guid=nic.node_guid,
        gid_index=gid.index if gid else -1,
        gid_type=gid.type if gid else None,
        port_state=port.state if port else None,
        vendor_id=_hex(nic.vendor_id),
        vendor_part_id=_hex(nic.device_id),
        port=port.number if port else None,
        link_layer=port.link_layer if port else None,
        rate=port.rate if port else None,
        bdf=nic.bdf,
        withheld_by=nic.withheld_by,
        provider=nic.provider,
    )


def _hex(pci_id: int | None) -> str | None:
    return None if pci_id is None else f"0x{pci_id:04x}"
