"""Sets the GPUs that the kernel shows against those that the runtime lists: in scope, withheld or missing."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from hva.machine.gpus import APIS, likely_api, main_vendor
from hva.machine.masks import masks_for, select
from hva.model.facts import GpuRuntime, HostFacts, RuntimeGpu
from hva.model.topology import Partition, PciGpu, PciPath, Topology

_COMPUTE_DRIVERS = ("amdgpu", "nvidia", "i915", "xe")


class Device(Struct, frozen=True, kw_only=True):
    """A whole GPU, a partition or a MIG instance."""

    # None for a simulated one, and for one that only HIP or OpenCL knows.
    gpu: PciGpu | None = None
    bdf: str | None = None
    # How the runtime lists it, and where; None and -1 if it doesn't.
    listed: RuntimeGpu | None = None
    ordinal: int = -1
    withheld_by: str | None = None

    @property
    def scope(self) -> Literal["in scope", "withheld", "missing"]:
        return "in scope" if self.listed else "withheld" if self.withheld_by else "missing"

    @property
    def path(self) -> PciPath | None:
        return self.gpu.path if self.gpu else None


def devices_of(facts: HostFacts) -> list[Device]:
    """Returns the host's GPUs of the vendor under test, in the order that they have when nothing is withheld."""
    runtime = facts.runtime
    if runtime.cpu or runtime.no_gpu:  # A stand-in is no GPU of the host's.
        return []
    if runtime.simulated:
        return [Device(bdf=gpu.bdf, listed=gpu, ordinal=ordinal) for ordinal, gpu in enumerate(runtime.devices)]
    vendor = _vendor_under_test(facts)
    devices, expected = _expect(facts.topology, vendor, runtime.backend or APIS[vendor])
    for ordinal, listed in enumerate(runtime.devices):
        position = _match(listed, devices, expected)
        if position is None:
            devices.append(Device(gpu=_off_the_bus(listed, facts), bdf=listed.bdf, listed=listed, ordinal=ordinal))
        else:
            devices[position] = replace(devices[position], listed=listed, ordinal=ordinal, withheld_by=None)
    return _excuse_unlisted(devices, facts, vendor, shortfall=len(expected) - len(runtime.devices))


def gpus_of(facts: HostFacts) -> list[PciGpu]:
    """Lists the GPUs that the kernel shows, and then those that only CUDA does."""
    hidden = (_off_the_bus(listed, facts) for listed in facts.runtime.devices)
    return [*facts.topology.gpus, *{gpu.bdf: gpu for gpu in hidden if gpu}.values()]


def count_alike(facts: HostFacts, model: PciGpu) -> int:
    """Counts the host's GPUs of that one's model, withheld or not."""
    return sum((gpu.vendor, gpu.device_id) == (model.vendor, model.device_id) for gpu in gpus_of(facts))


def _off_the_bus(listed: RuntimeGpu, facts: HostFacts) -> PciGpu | None:
    """Describes a GPU that sysfs doesn't show, as in gVisor. NVML needs no more than its address."""
    address = (listed.bdf or "").lower()
    if facts.runtime.backend != "cuda" or not address or any(gpu.bdf == address for gpu in facts.topology.gpus):
        return None
    return PciGpu(bdf=address, vendor="nvidia", driver="nvidia", name=listed.name)


def expected_runtime(topology: Topology) -> GpuRuntime:
    """Returns what a healthy runtime would list, for when none can be asked."""
    api = likely_api(topology)
    devices, expected = _expect(topology, main_vendor(topology), api)
    listed = (
        RuntimeGpu(name=device.gpu.name or "", bdf=device.bdf)
        for device in (devices[position] for position in expected)
        if device.gpu and _driven(device.gpu, topology)
    )
    return GpuRuntime(backend=api, devices=tuple(listed))


def _driven(gpu: PciGpu, topology: Topology) -> bool:
    """Tells whether a compute driver has the GPU. Where AMD's lists its nodes, one without a node failed to start."""
    nodeless = gpu.vendor == "amd" and not gpu.partitions and any(other.partitions for other in topology.gpus)
    return gpu.driver in _COMPUTE_DRIVERS and not nodeless


def _vendor_under_test(facts: HostFacts) -> str:
    listed = {gpu.bdf for gpu in facts.runtime.devices}
    vendors = [gpu.vendor for gpu in facts.topology.gpus if gpu.bdf in listed]
    named = {"hip": "amd", "cuda": "nvidia"}.get(facts.runtime.backend or "")
    return named or (vendors[0] if vendors else main_vendor(facts.topology))


def _expect(topology: Topology, vendor: str, api: str) -> tuple[list[Device], list[int]]:
    """Returns the vendor's devices, and the positions of those that its runtime should list, in the runtime's order."""
    parts = [
        (gpu, partition)
        for gpu in topology.gpus
        if gpu.vendor == vendor
        for partition in gpu.partitions or (Partition(bdf=gpu.bdf, withheld_by=gpu.withheld_by),)
    ]
    # HIP counts in the order of the driver's nodes. Devices without one keep their places.
    known = iter(sorted((part for part in parts if part[1].kfd_node >= 0), key=lambda part: part[1].kfd_node))
    parts = [next(known) if part[1].kfd_node >= 0 else part for part in parts]
    devices = [Device(gpu=gpu, bdf=partition.bdf, withheld_by=partition.withheld_by) for gpu, partition in parts]
    expected = [position for position, device in enumerate(devices) if not device.withheld_by]
    # A GPU that failed to start takes no number, so a mask reaches it only by asking for more than there are.
    expected.sort(key=lambda position: not _driven(parts[position][0], topology))
    for mask in masks_for(vendor, api, topology.environ):
        picked = select(topology.environ[mask], [parts[position][0].uuid for position in expected])
        for position in set(expected) - {expected[index] for index in picked}:
            devices[position] = replace(devices[position], withheld_by=mask)
        expected = [expected[index] for index in picked]
    return devices, expected


def _match(listed: RuntimeGpu, devices: list[Device], expected: list[int]) -> int | None:
    """Finds a listed GPU among the expected ones.

    Partitions share a UUID, and in some releases an address; then the one that was expected is meant.
    """
    free = [position for position in (*expected, *range(len(devices))) if not devices[position].listed]
    gpus = {position: gpu for position in free if (gpu := devices[position].gpu)}
    address = (listed.bdf or "").lower()
    matches = [position for position, gpu in gpus.items() if address in (devices[position].bdf, gpu.bdf)]
    matches += [position for position, gpu in gpus.items() if gpu.uuid and _same_uuid(gpu.uuid, listed.uuid)]
    if not matches and not address:
        # Some OpenCL drivers don't say where a device is. It must still be counted only once.
        matches = [position for position in gpus if position in expected]
    return matches[0] if matches else None


def _same_uuid(kernel: str, runtime: str | None) -> bool:
    """Compares two UUIDs. HIP's sixteen bytes are the ASCII of the kernel's sixteen hex digits."""
    ours, theirs = (uuid.lower().removeprefix("gpu-").replace("-", "") for uuid in (kernel, runtime or ""))
    return theirs in (ours, ours.encode().hex())


def _excuse_unlisted(devices: list[Device], facts: HostFacts, vendor: str, shortfall: int) -> list[Device]:
    """Finds a harmless reason, if there is one, why a device that was expected isn't listed."""
    masks = masks_for(vendor, facts.runtime.backend or APIS[vendor], facts.topology.environ)
    if facts.runtime.devices and any(gpu.mig for gpu in facts.topology.gpus):
        # Once any GPU is in MIG mode, CUDA gives a process only some of the devices.
        reason = "MIG"
    elif masks and shortfall <= 0:
        # The runtime lists as many as the mask asks for, and merely counts in another order.
        reason = masks[-1]
    else:
        return devices
    return [replace(device, withheld_by=reason) if device.scope == "missing" else device for device in devices]
