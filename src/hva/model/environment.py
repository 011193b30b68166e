"""A rank's `environment` object in the report."""

from msgspec import Struct


class RdmaDevice(Struct, frozen=True, kw_only=True):
    device: str
    netdev: str | None = None
    fw_ver: str | None = None
    board_id: str | None = None
    node_guid: str | None = None
    gid_index: int = -1
    gid_type: str | None = None
    port_state: str | None = None
    vendor_id: str | None = None
    vendor_part_id: str | None = None
    port: int | None = None
    link_layer: str | None = None
    rate: str | None = None
    bdf: str | None = None
    withheld_by: str | None = None


class GpuDevice(Struct, frozen=True, kw_only=True):
    ordinal: int
    # The back end's ordinal; -1 for a GPU that it doesn't list.
    hip_ordinal: int
    bdf: str | None = None
    numa_node: int = -1
    arch: str | None = None
    uuid: str | None = None
    withheld_by: str | None = None


class Affinity(Struct, frozen=True, kw_only=True):
    gpu: int
    nearest_nic: str | None = None
    ambiguous: bool = False


class Environment(Struct, frozen=True, kw_only=True):
    # The policy key of the rank's NIC: `connectx`, `thor`, `ionic`.
    vendor: str | None = None
    rdma_prefix: str | None = None
    rocm_version: str | None = None
    rocm_path: str | None = None
    rocm_version_source: str = "none"
    cuda_version: str | None = None
    # Visibility masks are ignored.
    gpu_count: int = 0
    kernel: str = ""
    os: str = ""
    # `amd`, `nvidia` or `intel`.
    gpu_vendor: str | None = None
    # The policy key of the GPU: `mi300`, `h100`.
    gpu_model: str | None = None
    # The version of the GPU's kernel driver.
    driver_version: str | None = None
    symbols: dict[str, bool] = {}
    # The rank's own NIC comes first.
    rdma_devices: tuple[RdmaDevice, ...] = ()
    gpu_devices: tuple[GpuDevice, ...] = ()
    gpu_nic_affinity: tuple[Affinity, ...] = ()
