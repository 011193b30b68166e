"""The GPUs on the PCI bus, what their kernel drivers say of them, and which vendor's the host is for."""

import re
from typing import Literal

from msgspec.structs import replace

from hva.machine import kfd, pci, system
from hva.machine.files import Root, parse_number
from hva.machine.labels import filled_in
from hva.model.topology import Partition, PciGpu, Topology

NVIDIA = "/proc/driver/nvidia"
_VENDORS = {0x1002: "amd", 0x10DE: "nvidia", 0x8086: "intel"}
_DISPLAY_CLASS = 0x03
_ACCELERATOR_CLASS = 0x12
# The Rage XL, Radeon 7000 and ES1000 drive the console of older servers.
_AMD_CONSOLES = {0x4752, 0x5159, 0x515E}

Api = Literal["hip", "cuda", "opencl"]
APIS: dict[str, Api] = {"amd": "hip", "nvidia": "cuda", "intel": "opencl"}


def read_gpus(root: Root) -> tuple[PciGpu, ...]:
    gpus = {
        function.bdf: _on_the_bus(root, function, vendor)
        for function in pci.functions(root)
        if (vendor := _gpu_vendor(function))
    }
    _add_kfd_nodes(root, gpus)
    _mark_denied(gpus, kfd.denied_nodes(root))
    described = (_with_nvidia_facts(root, gpu) if gpu.driver == "nvidia" else gpu for _, gpu in sorted(gpus.items()))
    return tuple(replace(gpu, vbios=read_vbios(root, gpu)) for gpu in described)


def read_vbios(root: Root, gpu: PciGpu) -> str | None:
    if gpu.driver == "nvidia":
        # The kernel prints its hex digits in lower case, and NVML and NVIDIA's release notes in upper.
        return filled_in(_information(root, gpu).get("Video BIOS")).upper() or None
    return filled_in(root.text(f"{pci.DEVICES}/{gpu.bdf}/vbios_version")) or None


def _information(root: Root, gpu: PciGpu) -> dict[str, str]:
    lines = (root.text(f"{NVIDIA}/gpus/{gpu.bdf}/information") or "").splitlines()
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}


def _gpu_vendor(function: pci.Function) -> str | None:
    kind = (function.id("class") or 0) >> 16
    if kind not in (_DISPLAY_CLASS, _ACCELERATOR_CLASS):
        return None
    vendor = _VENDORS.get(function.id("vendor") or 0)
    if vendor == "amd":
        return None if function.id("device") in _AMD_CONSOLES else vendor
    # Intel's accelerators are NPUs and FPGAs.
    return vendor if kind == _DISPLAY_CLASS else None


def _on_the_bus(root: Root, function: pci.Function, vendor: str) -> PciGpu:
    driver = function.driver
    render = next((name for name in root.names(f"{function.folder}/drm") if name.startswith("renderD")), None)
    withheld_by = None
    if pci.is_passed_through(driver):
        withheld_by = "vfio"
    elif render and vendor != "nvidia":
        withheld_by = system.withheld_by(root, f"/dev/dri/{render}")
    return PciGpu(
        bdf=function.bdf,
        vendor=vendor,
        driver=driver,
        driver_version=_driver_version(root, driver),
        withheld_by=withheld_by,
        device_id=function.id("device"),
        name=root.text(f"{function.folder}/product_name"),
        serial=root.text(f"{function.folder}/serial_number"),
        numa_node=function.numa_node,
        path=pci.path_of(function),
    )


def _driver_version(root: Root, driver: str | None) -> str | None:
    """Returns the driver's version. One that came with the kernel has none of its own."""
    version = root.text(f"/sys/module/{driver}/version") if driver else None
    if version is None and driver == "nvidia":
        match = re.search(r"^NVRM version:.*?\s([0-9]+(?:\.[0-9]+)+)(?:\s|$)", root.text(f"{NVIDIA}/version") or "")
        return match[1] if match else None
    return version


def _add_kfd_nodes(root: Root, gpus: dict[str, PciGpu]) -> None:
    for node in kfd.gpu_nodes(root):
        bdf = node.address() if node.address() in gpus else node.address(with_function=False)
        # A sandbox may show the driver's nodes and no PCI bus.
        gpu = gpus.get(bdf) or PciGpu(
            bdf=bdf,
            vendor="amd",
            driver="amdgpu",
            driver_version=_driver_version(root, "amdgpu"),
            device_id=node.properties.get("device_id"),
        )
        minor = node.properties.get("drm_render_minor")
        withheld_by = system.withheld_by(root, f"/dev/dri/renderD{minor}") if minor else None
        partitions = (*gpu.partitions, Partition(bdf=node.address(), kfd_node=node.number, withheld_by=withheld_by))
        unique_id = node.hex("unique_id")
        gpus[bdf] = replace(
            gpu,
            arch=node.arch,
            uuid=gpu.uuid or (f"GPU-{unique_id}" if unique_id else None),
            hive=node.hex("hive_id"),
            partitions=partitions,
            withheld_by=withheld_by if all(partition.withheld_by for partition in partitions) else None,
        )


def _mark_denied(gpus: dict[str, PciGpu], denied: int) -> None:
    """Marks one GPU without a node as withheld for each node that a cgroup hides, and no more: another may be dead."""
    nodeless = [gpu for gpu in gpus.values() if gpu.driver == "amdgpu" and not gpu.partitions]
    for gpu in sorted(nodeless, key=lambda gpu: gpu.withheld_by is None)[:denied]:
        gpus[gpu.bdf] = replace(gpu, withheld_by=gpu.withheld_by or system.CGROUP)


def _with_nvidia_facts(root: Root, gpu: PciGpu) -> PciGpu:
    facts = _information(root, gpu)
    minor = parse_number(facts.get("Device Minor"))
    if facts.get("GPU Excluded") == "Yes":
        withheld_by: str | None = "the driver's exclusion list"
    elif minor is not None:
        withheld_by = system.withheld_by(root, f"/dev/nvidia{minor}")
    else:
        # NVIDIA's container runtime also hides the folders of the GPUs that it doesn't pass on.
        hidden = system.in_container(root) and not root.exists(f"{NVIDIA}/gpus/{gpu.bdf}")
        withheld_by = system.CONTAINER if hidden else None
    instances = 0 if minor is None else _mig_instances(root, minor)
    # Until something has opened the GPU, the driver prints question marks and `Unknown`.
    uuid, name = facts.get("GPU UUID", "?"), facts.get("Model", "Unknown")
    return replace(
        gpu,
        name=None if name == "Unknown" else name,
        uuid=None if "?" in uuid else uuid,
        withheld_by=withheld_by,
        minor=minor,
        mig=instances > 0,
        partitions=(Partition(bdf=gpu.bdf, withheld_by=withheld_by),) * instances,
    )


def _mig_instances(root: Root, minor: int) -> int:
    folder = f"{NVIDIA}/capabilities/gpu{minor}/mig"
    return sum(name.startswith("ci") for instance in root.names(folder) for name in root.names(f"{folder}/{instance}"))


def main_vendor(topology: Topology) -> str:
    """Returns the vendor with the most usable GPUs. A CPU's integrated graphics must not outvote a card beside it."""

    def claim(vendor: str) -> tuple[bool, int, int, bool]:
        gpus = [gpu for gpu in topology.gpus if gpu.vendor == vendor]
        return vendor != "intel", sum(not gpu.withheld_by for gpu in gpus), len(gpus), vendor == "nvidia"

    return max({gpu.vendor for gpu in topology.gpus}, key=claim, default="amd")


def likely_api(topology: Topology) -> Api:
    """Returns the back end that the host's GPUs call for; `hip` if it has none."""
    return APIS[main_vendor(topology)]
