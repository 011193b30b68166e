"""`report.json` (see docs/reference/report.md). A key that schema 1.3 lacks has a default, so such reports open."""

from typing import Any, Literal

import msgspec
from msgspec import Struct, field
from msgspec.structs import asdict

from hva.model.environment import Environment, pack_nodes
from hva.model.facts import Placement
from hva.model.fleet import Cluster, Fleet, SweepFigures
from hva.model.gpudirect import RouteState
from hva.model.inventory import Inventory
from hva.model.result import Finding, Result, Synth
from hva.model.settings import Backend, CheckClass, Kind
from hva.model.telemetry import Telemetry

SCHEMA_VERSION = "1.3"
# The row in `tests[]` of a run that fails although no check fails the gate. It is no check.
VERDICT_ID, VERDICT_CATEGORY = "hva_verdict", "run"

Status = Literal["pass", "fail", "skip", "na"]
# Other suites write a number that isn't finite as null.
PerfValue = int | float | str | list[float | None] | None


class Harness(Struct, frozen=True):
    version: str
    git_sha: str


class Launch(Struct, frozen=True):
    np: int
    ppn: int
    hosts: tuple[str, ...]


class Summary(Struct, frozen=True):
    passed: int
    failed: int
    skipped: int
    not_applicable: int


class Node(Struct, frozen=True):
    host: str
    rank: int
    environment: Environment
    topology: Placement


class Entry(Struct, frozen=True, kw_only=True):
    """A check in `tests[]`."""

    id: str
    category: str
    check_class: CheckClass = field(name="class")
    kind: str = "functional"
    topology: Literal["single", "two_node"]
    status: Status
    reduced_from: dict[str, str] = {}
    expected_status: str | None = None
    reason: str | None = None
    when_matched: str | None = None
    ticket: str | None = None
    synth: Synth = ""
    duration_ms: float = 0.0
    perf: dict[str, PerfValue] = {}
    gate_fail: bool = False
    flagged: bool = False
    note: str | None = None

    # Each rank's own result on each of its devices.
    results: tuple[Result, ...] = ()
    # How many more there were, which a large fleet's report leaves out since they say nothing more.
    omitted_results: int | None = None
    # The driver functions that it called and what it compared with, where it passed.
    calls: tuple[str, ...] = ()
    oracles: tuple[str, ...] = ()
    # Why it was left out, on some rank, although no policy row said so.
    not_covered: str | None = None
    # The kind of the need that it was left out for: `hardware`, `software` or `withheld`.
    unmet: str | None = None
    # For a failure, the command that runs it again.
    repeat: str | None = None
    # Under `--repeat`: how often it ran, and in what share of those runs it failed. `results` are the worst seen.
    runs: int | None = None
    failure_rate: float | None = None
    # It failed only through waived findings, so its `status` is `fail` and it doesn't fail the gate.
    waived: bool = False

    @property
    def is_check(self) -> bool:
        return (self.id, self.category) != (VERDICT_ID, VERDICT_CATEGORY)


class PolicyInForce(Struct, frozen=True):
    path: str
    sha256: str


class Gap(Struct, frozen=True):
    """Something that a run left out, and that has no entry in `tests[]`."""

    kind: Literal["hosts", "pairs", "level", "site", "rows", "burn", "bounds", "fabric"]
    # Hosts, checks, a policy's rows or settings.
    names: tuple[str, ...]
    # Why, and what would cover them.
    reason: str


class Exercised(Struct, frozen=True):
    """The numbers of devices that the checks put to work. A pair counts if data was sent between its ends."""

    gpus: int = 0
    ports: int = 0
    port_pairs: int = 0
    host_pairs: int = 0
    # The most hosts that passed a collective together, if several did.
    collective_hosts: int = 0
    # The hosts that exchanged data with another over NVLink.
    nvlink_hosts: int = 0


class Report(Struct, frozen=True, kw_only=True):
    schema_version: str = SCHEMA_VERSION
    verdict: Literal["PASS", "FAIL"] | None = None
    # Why the gate failed, as the console's last line gives it.
    verdict_reason: str | None = None
    # Why the run ended early.
    stopped: str | None = None
    harness: Harness
    mode: Literal["gate", "discovery"]
    filtered: bool
    launch: Launch
    summary: Summary
    homogeneous: bool = True

    started: str | None = None
    duration_s: float | None = None
    command: tuple[str, ...] = ()
    seed: int | None = None
    level: str | None = None
    kind: Kind = "func"
    policy: PolicyInForce | None = None
    config: dict[str, Any] = {}
    backend: Backend | None = None
    simulated: bool = False
    cpu_stand_in: bool = False
    # The saved machine that was judged instead of a live one.
    sysroot: str | None = None
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    findings: tuple[Finding, ...] = ()
    # A sentence on each waiver for a part of these hosts that matched no finding.
    idle_waivers: tuple[str, ...] = ()
    unlisted: tuple[str, ...] = ()
    left_out: tuple[Gap, ...] = ()
    exercised: Exercised | None = None
    libraries: tuple[str, ...] = ()
    # By kind of memory, then by route.
    gpudirect: dict[str, dict[str, RouteState]] = {}
    fleet: Fleet | None = None
    # The sweep of a plain run on several hosts.
    sweep: SweepFigures | None = None
    # The hosts of the collectives that span them.
    cluster: Cluster | None = None
    # What a burn measured.
    telemetry: Telemetry = {}

    inventory: Inventory = {}
    nodes: tuple[Node, ...] = ()
    tests: tuple[Entry, ...] = ()

    @property
    def checks(self) -> tuple[Entry, ...]:
        """Returns `tests` without the verdict's own row."""
        return tuple(entry for entry in self.tests if entry.is_check)

    @property
    def failure(self) -> str | None:
        """Returns why the gate failed, or None. A report of ROCm's suite gives no verdict, so it is worked out."""
        if self.verdict:
            return None if self.verdict == "PASS" else self.verdict_reason or "no reason is given"
        if failed := sum(entry.gate_fail for entry in self.tests):
            return f"{failed} test(s) failed the gate"
        return None if any(entry.status in ("pass", "fail") for entry in self.tests) else "no check ran"

    def to_json(self) -> bytes:
        document = asdict(self) | pack_nodes(map(asdict, self.nodes)) if self.fleet else self
        return msgspec.json.format(msgspec.json.encode(document), indent=2)
