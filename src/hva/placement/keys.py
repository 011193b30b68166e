"""The keys that name a platform's policy file. They go by what a device is, never by what udev calls it."""

import re
from typing import NamedTuple

from hva.model.topology import PciGpu, RdmaNic
from hva.placement.scope import Device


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
    """The driver decides where it is known: Mellanox also made cards that mlx5 doesn't drive."""
    for family in _NIC_FAMILIES:
        if nic.driver in family.drivers if nic.driver else nic.vendor_id == family.vendor_id:
            return family
    return None


def arch_of(device: Device) -> str | None:
    """Without HIP's feature flags, as in `gfx942:sramecc+:xnack-`."""
    arch = (device.listed.arch if device.listed else None) or (device.gpu.arch if device.gpu else None)
    return arch.partition(":")[0] if arch else None


def is_superchip(gpu: PciGpu) -> bool:
    """Whether NVLink-C2C joins it to a Grace CPU."""
    return (gpu_key(Device(gpu=gpu)) or "").startswith(("gh", "gb")) and gpu.vendor == "nvidia"


def gpu_key(device: Device) -> str | None:
    """A model with no name of its own goes by its architecture."""
    arch, gpu = arch_of(device), device.gpu
    if arch in _AMD_ARCHS:
        return _AMD_ARCHS[arch]
    for key, ids in _PCI_IDS.get(gpu.vendor if gpu else "", {}).items():
        if gpu and gpu.device_id in ids:
            return key
    name = (gpu.name if gpu else None) or (device.listed.name if device.listed else "")
    model = _NVIDIA_MODEL.match(name)
    return model[1].lower() if model else arch
