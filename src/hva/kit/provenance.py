"""Where a figure comes from: the devices, their versions, and the CPUs nearest them."""

import os
from typing import Any

from hva.kit.trial import Trial
from hva.machine.files import Root
from hva.model.topology import PciGpu, RdmaNic


def pci_gpu(trial: Trial, ordinal: int) -> PciGpu | None:
    """What sysfs says of the GPU that the runtime lists there."""
    bdf = trial.facts.runtime.devices[ordinal].bdf
    gpus = trial.facts.topology.gpus
    return next((gpu for gpu in gpus if bdf in (gpu.bdf, *(part.bdf for part in gpu.partitions))), None)


def describe_devices(trial: Trial) -> dict[str, Any]:
    """The fields of a receipt that say what the check ran on."""
    runtime, names, models, stand_ins = trial.facts.runtime, [], [], []
    versions: dict[str, str | None] = {"kernel": trial.facts.topology.kernel}
    if "gpu" in trial.parts:
        ordinal = trial.slot.placement.gpu
        device, in_sysfs = runtime.devices[ordinal], pci_gpu(trial, ordinal)
        names.append(f"GPU {device.bdf or ordinal}")
        models.append(device.name)
        driver = in_sysfs.driver_version if in_sysfs else None
        versions |= {"rocm": runtime.rocm_version, "cuda": runtime.cuda_version, "driver": driver}
        stand_ins += ["the simulator"] if runtime.simulated else ["a CPU device"] if runtime.cpu else []
    if nic := _nic(trial):
        names.append(nic.name)
        models.append(nic.board_id or f"{nic.driver or 'software'} NIC")
        versions["fw"] = nic.fw_ver
        stand_ins += [] if nic.bdf else ["a software NIC"]
    return {
        "device": " + ".join(names),
        "model": " + ".join(models),
        "versions": {name: version for name, version in versions.items() if version},
        "stand_in": " and ".join(stand_ins),
    }


def move_near_devices(trial: Trial, root: Root) -> str:
    """Keeps this thread on the device's NUMA node until the check ends, and says on which CPUs.

    Memory that it touches from now on comes from that node too. It stays where it is if it may use no CPU there.
    """
    device = _nic(trial) or (pci_gpu(trial, trial.slot.placement.gpu) if "gpu" in trial.parts else None)
    if device is None or device.numa_node < 0:
        return ""
    allowed = os.sched_getaffinity(0)
    near = allowed & _cpus(root.text(f"/sys/devices/system/node/node{device.numa_node}/cpulist") or "")
    if not near:
        return f"none of NUMA node {device.numa_node}, which this process may not use"
    os.sched_setaffinity(0, near)
    trial.defer(lambda: os.sched_setaffinity(0, allowed))
    return f"{len(near)} of NUMA node {device.numa_node}"


def _nic(trial: Trial) -> RdmaNic | None:
    return trial.facts.topology.nic(trial.slot.placement.hca) if "nic" in trial.parts else None


def _cpus(listing: str) -> set[int]:
    """Reads `0-3,8`."""
    spans = [span.split("-") for span in listing.split(",") if span.replace("-", "", 1).isdecimal()]
    return {cpu for span in spans if all(span) for cpu in range(int(span[0]), int(span[-1]) + 1)}
