"""The values that the stages of a run return. None changes once it is made."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hva.gate.plan import Plan
from hva.gate.policy import Policy
from hva.gate.selection import api_of
from hva.machine.gpus import likely_api
from hva.model.diagnosis import Counters
from hva.model.environment import Environment
from hva.model.facts import GpuRuntime, HostFacts, RankSlot
from hva.model.fleet import Cluster, Fleet
from hva.model.inventory import CardReading
from hva.model.report import Entry, Exercised, Gap
from hva.model.result import Finding
from hva.model.settings import Config, Settings
from hva.model.spec import CheckSpec
from hva.model.telemetry import Telemetry
from hva.placement.environment import affinity_of, environment_of


@dataclass(frozen=True)
class Remarks:
    """A stage's part of the report, apart from the checks' entries."""

    findings: Sequence[Finding] = ()
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()
    gaps: Sequence[Gap] = ()
    # The hosts and ports that a sweep could not test, by the reason.
    untested: Mapping[str, str] = field(default_factory=dict)

    def __add__(self, later: "Remarks") -> "Remarks":
        return Remarks(
            (*self.findings, *later.findings),
            (*self.notes, *later.notes),
            (*self.warnings, *later.warnings),
            (*self.gaps, *later.gaps),
            {**self.untested, **later.untested},
        )


@dataclass(frozen=True)
class Layout:
    """The hosts of a run, and its ranks on their devices."""

    # Its counts of ranks are those that were placed.
    settings: Settings
    # By the name that the flags give the host.
    facts: Mapping[str, HostFacts] = field(default_factory=dict)
    slots: Sequence[RankSlot] = ()

    @property
    def config(self) -> Config:
        return self.settings.config

    @property
    def runtime(self) -> GpuRuntime:
        """Returns the runtime of the first host that has a back end."""
        return next((facts.runtime for facts in self.facts.values() if facts.runtime.backend), GpuRuntime())

    @property
    def api(self) -> str:
        """Returns what `gpu/` in a category stands for."""
        backend = self.runtime.backend
        return api_of(backend) if backend else likely_api(next(iter(self.facts.values())).topology)

    @cached_property
    def environments(self) -> dict[RankSlot, Environment]:
        affinity = {host: affinity_of(facts, self.config) for host, facts in self.facts.items()}
        return {slot: environment_of(self.facts[slot.host], slot.placement, affinity[slot.host]) for slot in self.slots}

    @property
    def host_of_rank(self) -> dict[int, str]:
        return {slot.rank: self.facts[slot.host].name for slot in self.slots}


@dataclass(frozen=True)
class Execution:
    """The checks that have run so far."""

    # By id.
    entries: Mapping[str, Entry] = field(default_factory=dict)
    exercised: Exercised = field(default_factory=Exercised)
    # The shared libraries that measuring workers had mapped.
    libraries: frozenset[str] = frozenset()


@dataclass(frozen=True)
class RunState:
    """The values of the stages that have ended. A whole report can be made from it at any moment."""

    layout: Layout
    started: float = field(default_factory=time.time)
    # Every check that there is, whether or not it is selected.
    catalogue: Sequence[CheckSpec] = ()
    policy: Policy | None = None
    # The checks that were kept off a device in use, and why.
    spared: Mapping[str, str] = field(default_factory=dict)
    plan: Plan = field(default_factory=Plan)
    execution: Execution = field(default_factory=Execution)
    # The figures of a sweep, if there was one.
    sweep: Fleet | None = None
    cluster: Cluster | None = None
    telemetry: Telemetry = field(default_factory=dict)
    # The second reading of the counters of the devices that the checks used.
    counters: Counters = field(default_factory=dict)
    # What the cards said at the end, by the name that the flags give the host and then by their `device`.
    cards: Mapping[str, Mapping[str, CardReading]] = field(default_factory=dict)
    remarks: Remarks = field(default_factory=Remarks)

    @property
    def settings(self) -> Settings:
        return self.layout.settings
