"""What the operator asked for. Every worker gets a copy."""

from datetime import date
from typing import Annotated, Literal

from msgspec import Meta, Struct

from hva.model.expectations import Expectation, Wanted, wanted_in
from hva.model.spec import Level

Backend = Literal["hip", "cuda", "opencl", "sim-hip", "sim-cuda"]
CheckClass = Literal["must_pass", "known_failure", "skip", "na"]
Kind = Literal["func", "perf", "all"]
LauncherKind = Literal["ssh", "srun", "external"]
Share = Annotated[float, Meta(ge=0, le=1)]
Positive = Annotated[float, Meta(gt=0, le=1e12)]
Seconds = Annotated[float, Meta(gt=0, le=7 * 86400)]


FORWARDED_BY_DEFAULT = (
    *("PATH", "LD_LIBRARY_PATH", "ROCM_PATH", "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    *("HSA_*", "NCCL_*", "RCCL_*", "FI_*", "OFI_NCCL_*", "GLOO_SOCKET_IFNAME", "ACCEPT_*", "HVA_*"),
)


class Waiver(Struct, frozen=True, kw_only=True):
    """A finding that the site accepts, up to and including the day `until`."""

    cause: str
    # As a finding names it, or the serial number or GUID of a card.
    part: str
    reason: str
    until: date


class Config(Struct, frozen=True, kw_only=True):
    """The tunables of `--config` and `--set`. docs/reference/settings.md describes each."""

    timeout_scale: Annotated[float, Meta(gt=0, le=1000)] = 1.0
    timeouts: dict[str, Seconds] = {}
    probe_timeout_s: Seconds = 60.0
    kill_grace_s: Seconds = 2.0
    rerun_failed: bool = True
    diagnose: bool = True
    experiment_timeout_s: Seconds = 30.0

    lock_dir: Annotated[str, Meta(pattern=r"^[^\x00]*$")] = ""
    lock_wait_s: Annotated[float, Meta(ge=0, le=7 * 86400)] = 600.0
    # A GPU is busy if it stays above either of these for that long.
    busy_percent: Annotated[int, Meta(ge=0, le=100)] = 10
    busy_memory_mib: Annotated[int, Meta(ge=0, le=1 << 30)] = 1024
    busy_settle_s: Annotated[float, Meta(ge=0, le=30)] = 2.0

    connect_timeout_s: Seconds = 120.0
    link_timeout_s: Seconds = 60.0
    ssh_connections: Annotated[int, Meta(ge=1)] = 32
    listen_address: str = ""

    # A metric's sampling ends at this count, or after this time once it has three.
    perf_samples: Annotated[int, Meta(ge=3, le=10_000)] = 15
    perf_time_s: Seconds = 0.3
    # The most passes in which a check measures. The first three share the samples and their time.
    perf_passes: Annotated[int, Meta(ge=1, le=100)] = 9
    # The least share of its link's rate, and of its siblings' median, that a figure must reach.
    link_share: Share = 0.5
    sibling_share: Share = 0.8
    # The least GB/s or TFLOP/s and the most us/op, by a glob of metrics.
    floors: dict[str, Positive] = {}
    ceilings: dict[str, Positive] = {}
    memtest_share: Annotated[float, Meta(gt=0, le=0.95)] = 0.5

    # Without a value, each of these three is what NCCL would use on that host.
    traffic_class: Annotated[int, Meta(ge=0, le=255)] | None = None
    service_level: Annotated[int, Meta(ge=0, le=15)] | None = None
    partition_key: Annotated[int, Meta(ge=1, le=0xFFFF)] | None = None
    # A packet is sent again after 4.096 us * 2 ** qp_timeout. Soft-RoCE takes 7 retries as endless.
    qp_timeout: Annotated[int, Meta(ge=1, le=31)] = 16
    qp_retries: Annotated[int, Meta(ge=0, le=7)] = 6
    completion_timeout_s: Seconds = 10.0
    # Which NICs are the fabric: NAME or NAME:PORT, where NAME may be a glob.
    nics: tuple[str, ...] = ()
    ignore_nics: tuple[str, ...] = ()
    # The least that each host must have. `rate` is in Gb/s. A version is text: `12.4`, or `>=12.4`.
    expect: dict[Expectation, Annotated[int, Meta(ge=1)] | str] = {}
    waivers: tuple[Waiver, ...] = ()

    @property
    def expected_counts(self) -> dict[str, int]:
        return {key: value for key, value in self.expect.items() if isinstance(value, int)}

    @property
    def expected_versions(self) -> dict[str, list[Wanted]]:
        return {key: wanted_in(value) for key, value in self.expect.items() if isinstance(value, str)}


class SiteFile(Struct, frozen=True):
    """A `--checks` file. Its text travels with the settings, so only the launcher needs the file."""

    path: str
    source: bytes


class Launcher(Struct, frozen=True, kw_only=True):
    """The way in which other hosts are reached. Empty text stands for the default."""

    kind: LauncherKind = "ssh"
    ssh_user: str = ""
    remote_binary: str = ""
    forward_env: tuple[str, ...] = FORWARDED_BY_DEFAULT
    timeout_s: float | None = None
    port: int = 0
    secret_file: str = ""


class Settings(Struct, frozen=True, kw_only=True):
    """The flags of a run."""

    command: tuple[str, ...] = ()
    config: Config = Config()
    site_files: tuple[SiteFile, ...] = ()

    filter_id: str | None = None
    filter_category: str | None = None
    filter_class: CheckClass | None = None
    level: Level = "standard"
    # How long a check of level `burn` keeps its load up.
    duration_s: float = 60.0
    repeat: int = 1
    kind: Kind = "func"
    gate_perf: bool = False
    # The floors and ceilings that came from the command line, such as `floors.pinned.h2d`.
    typed_bounds: tuple[str, ...] = ()

    policy: str | None = None
    vendor: str | None = None
    # A discovery run, even where the platform has a policy.
    no_policy: bool = False
    allow_known_failures: bool = False
    strict: bool = False

    # A saved machine to judge instead of the live one.
    sysroot: str | None = None
    backend: Backend | None = None
    allow_cpu: bool = False
    allow_busy: bool = False
    isolate: Literal["auto", "all", "none"] = "auto"
    max_bytes: int | None = None
    seed: int = 0

    ranks: int = 1
    ranks_per_host: int = 1
    # Each host gets a rank for each of its NICs, and the two numbers above count its supervisor.
    rank_per_nic: bool = False
    hosts: tuple[str, ...] = ("localhost",)
    launcher: Launcher = Launcher()
    # Each of these three is empty, or one value for all local ranks, or one value for each.
    devices: tuple[int, ...] = ()
    hcas: tuple[str, ...] = ()
    gids: tuple[int, ...] = ()

    @property
    def measuring(self) -> bool:
        return self.kind != "func"

    @property
    def hosts_with_ranks(self) -> tuple[str, ...]:
        return self.hosts[: -(-self.ranks // self.ranks_per_host)]

    @property
    def spans_hosts(self) -> bool:
        """Tells whether the run has several hosts. A worker's copy of `hosts` has only its own."""
        return self.ranks > self.ranks_per_host

    @property
    def filtered(self) -> bool:
        return (self.filter_id, self.filter_category, self.filter_class) != (None, None, None)
