"""Describes a rank's host for the report and the policy."""

from collections import Counter
from collections.abc import Collection, Mapping

from hva.model.environment import Affinity, Environment, GpuDevice, RdmaDevice
from hva.model.facts import HostFacts, Placement
from hva.model.settings import Config
from hva.model.topology import RdmaNic
from hva.placement.fabric import NicPort, pair, usable
from hva.placement.gids import job_gid
from hva.placement.keys import arch_of, gpu_key, nic_family
from hva.placement.rails import fabric_of
from hva.placement.scope import Device, devices_of

_VENDORS = {"hip": "amd", "sim-hip": "amd", "cuda": "nvidia", "sim-cuda": "nvidia"}


def affinity_of(facts: HostFacts, config: Config) -> tuple[Affinity, ...]:
    """`config` says which NICs are the fabric, and so which can be a GPU's nearest."""
    pairings = pair([device.path for device in devices_of(facts)], fabric_of(facts, config).for_ranks)
    return tuple(
        Affinity(gpu=position, nearest_nic=rail.nic.name if rail else None, ambiguous=len(tied) > 1)
        for position, (rail, tied) in enumerate(pairings)
    )


def environment_of(facts: HostFacts, placement: Placement, affinity: tuple[Affinity, ...] | None = None) -> Environment:
    """`affinity` is the same for all ranks of a host, and slow to work out."""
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
    gpu, listed = device.gpu, device.listed
    return GpuDevice(
        ordinal=position,
        hip_ordinal=device.ordinal,
        bdf=device.bdf,
        numa_node=gpu.numa_node if gpu else -1,
        arch=arch_of(device),
        uuid=(listed.uuid if listed else None) or (gpu.uuid if gpu else None),
        withheld_by=device.withheld_by,
    )


def _rdma_device(nic: RdmaNic, placement: Placement, environ: Mapping[str, str]) -> RdmaDevice:
    """Describes the port and GID that the rank uses, or for another NIC those that it would use."""
    if nic.name == placement.hca:
        port = nic.port(placement.port)
        gid = port.gid(placement.gid_index) if port else None
    else:
        port = next((rail.port for rail in usable([NicPort(nic, port) for port in nic.ports])), None)
        gid = job_gid(port, environ) if port else None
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
    )


def _hex(pci_id: int | None) -> str | None:
    return None if pci_id is None else f"0x{pci_id:04x}"
