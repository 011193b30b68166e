"""Finds the GPUs that other work keeps busy. It loads NVML, so only a worker may call it."""

import time
from collections.abc import Collection

from hva.drivers.nvml import read_nvml_loads
from hva.gate.devices import describe_load, is_busy
from hva.machine.files import Root
from hva.machine.kfd import amd_load
from hva.machine.system import process_name
from hva.model.facts import HostFacts
from hva.model.occupancy import GpuLoad, Occupancy
from hva.model.settings import Config
from hva.placement.scope import devices_of

_LOOK_EVERY_S = 0.25


def read_occupancy(facts: HostFacts, ordinals: Collection[int], config: Config) -> Occupancy:
    """Returns the GPUs that stay busy for `busy_settle_s`.

    Utilisation is an average over up to a second, and memory is freed late, so a GPU that another run has just left
    looks busy.
    """
    deadline = time.monotonic() + config.busy_settle_s
    loads = read_loads(facts, ordinals)
    unknown = tuple(ordinal for ordinal, load in loads.items() if load == GpuLoad())
    while busy := {ordinal: load for ordinal, load in loads.items() if is_busy(load, config)}:
        if time.monotonic() >= deadline:
            break
        time.sleep(_LOOK_EVERY_S)
        loads = read_loads(facts, busy)
    names = {process.pid: process_name(Root(), process.pid) for load in busy.values() for process in load.processes}
    return Occupancy({ordinal: describe_load(load, names) for ordinal, load in busy.items()}, unknown)


def read_loads(facts: HostFacts, ordinals: Collection[int]) -> dict[int, GpuLoad]:
    """Reads each GPU's load. Nothing else can use a simulated GPU, so those are left out."""
    devices = [device for device in devices_of(facts) if device.ordinal in ordinals and not facts.runtime.simulated]
    loads = {device.ordinal: GpuLoad() for device in devices}
    nvidia = {}
    for device in devices:
        if device.gpu and device.gpu.vendor == "amd":
            loads[device.ordinal] = amd_load(Root(), device.gpu)
        elif device.bdf and (device.gpu.vendor == "nvidia" if device.gpu else facts.runtime.backend == "cuda"):
            nvidia[device.ordinal] = device.bdf
    by_address = read_nvml_loads(set(nvidia.values())) if nvidia else {}
    return loads | {ordinal: by_address.get(address, GpuLoad()) for ordinal, address in nvidia.items()}
