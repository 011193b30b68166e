"""Asks each host's workers what is there, and slots the ranks. The launcher itself may have no device at all."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from msgspec.structs import replace

from hva.diagnose.limits import limit_finding, slow_start
from hva.diagnose.table import finding
from hva.drivers.symbols import DEFAULT_SYMBOLS
from hva.gate.plan import slots_for
from hva.gate.selection import api_of
from hva.kit.host.fixture import NEEDS_LIVE_MACHINE
from hva.launch.session import Session
from hva.machine.gpus import likely_api
from hva.model.diagnosis import LogReading
from hva.model.environment import Environment
from hva.model.facts import GpuRuntime, HostFacts, RankSlot
from hva.model.messages import DetectGpus, JudgeNeed, LookUpSymbols, ReadKernelLog, ReadMachine, Task
from hva.model.result import STARTING, Finding, Result
from hva.model.settings import Config, Settings
from hva.model.spec import CheckSpec, Unmet
from hva.placement.environment import affinity_of, environment_of
from hva.placement.ranks import other_gpus, place, placement_findings
from hva.runner.asking import ask_hosts, ask_slots
from hva.runner.cliques import find_clique_peers
from hva.runner.stand_in import find_stand_ins


@dataclass
class Survey:
    facts: dict[str, HostFacts] = field(default_factory=dict)
    slots: list[RankSlot] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    config: Config = field(default_factory=Config)
    # Those that NVML gave, by part.
    serials: dict[str, str] = field(default_factory=dict)
    # By host: where the kernel's log ended before the first call to a GPU, or the failure to read it.
    logs: dict[str, LogReading | Result] = field(default_factory=dict)

    @property
    def runtime(self) -> GpuRuntime:
        """That of the first host which has a back end."""
        return next((facts.runtime for facts in self.facts.values() if facts.runtime.backend), GpuRuntime())

    @property
    def api(self) -> str:
        """What `gpu/` in a category stands for."""
        backend = self.runtime.backend
        return api_of(backend) if backend else likely_api(next(iter(self.facts.values())).topology)

    def environments(self) -> dict[RankSlot, Environment]:
        affinity = {host: affinity_of(facts, self.config) for host, facts in self.facts.items()}
        return {slot: environment_of(self.facts[slot.host], slot.placement, affinity[slot.host]) for slot in self.slots}


def look_at_hosts(session: Session) -> Survey:
    """With no slots yet. Leaves out the hosts that are lost."""
    settings, survey = session.settings, Survey(config=session.settings.config)
    for host, answer in _probe(session, ReadMachine(), HostFacts).items():
        survey.facts[host] = HostFacts(name=host) if isinstance(answer, Result) else answer
        if isinstance(answer, Result):
            survey.findings.append(_probe_failed(survey.facts[host], "reading sysfs", answer))
        session.brief(host, survey.facts[host])
    if settings.config.diagnose and settings.sysroot is None:
        survey.logs = ask_hosts(session, ReadKernelLog(), LogReading)
    runtimes = {
        host: _failed_runtime(survey.facts[host], settings, answer) if isinstance(answer, Result) else answer
        for host, answer in _probe(session, DetectGpus(), GpuRuntime).items()
    }
    if settings.allow_cpu and settings.sysroot is None:
        stand_ins, survey.notes = find_stand_ins(session, [host for host in runtimes if runtimes[host].no_gpu])
        runtimes |= stand_ins
    for host, runtime in runtimes.items():
        survey.facts[host] = replace(survey.facts[host], runtime=runtime)
        session.brief(host, survey.facts[host])
    for host, peers in find_clique_peers(session, runtimes).items():
        survey.facts[host] = replace(survey.facts[host], runtime=replace(runtimes[host], clique_peers=peers))
        session.brief(host, survey.facts[host])
    look_up_symbols(session, survey, DEFAULT_SYMBOLS)

    survey.facts = {host: survey.facts[host] for host in session.hosts}
    return survey


def _failed_runtime(facts: HostFacts, settings: Settings, failure: Result) -> GpuRuntime:
    """OpenCL is asked last. With no GPU on the bus, what dies there is a runtime for the CPU."""
    in_opencl = failure.call.startswith("cl") or "OpenCL" in failure.call
    no_gpu = in_opencl and not facts.topology.gpus and settings.backend is None
    problem = Unmet("broken", f"looking for GPUs failed: {failure.reason}", for_us_alone=no_gpu)
    return GpuRuntime(backend=settings.backend, problem=problem, no_gpu=no_gpu)


def _probe(session: Session, task: Task, kind: Any, **options: Any) -> dict[str, Any]:
    """As `ask_hosts`, but gives up a host where the time ran out in hva's own code, before any driver or file."""
    answers = ask_hosts(session, task, kind, **options)
    for host, answer in answers.items():
        if (
            isinstance(answer, Result)
            and answer.synth == "timeout"
            and answer.call in ("", STARTING)
            and not answer.unkillable
        ):
            session.lose(host, slow_start(session.settings.config))
    return {host: answer for host, answer in answers.items() if host not in session.lost}


def survey_hosts(session: Session) -> Survey:
    """Leaves out the hosts that are lost. Raises UsageError for a device that a host doesn't have."""
    settings, survey = session.settings, look_at_hosts(session)
    for index, host in enumerate(settings.hosts):
        if (facts := survey.facts.get(host)) is None:
            continue
        ranks = range(settings.ranks)[index * settings.ranks_per_host :][: settings.ranks_per_host]
        placements = [place(facts, settings, local_rank) for local_rank in range(len(ranks))]
        survey.slots += [
            RankSlot(rank=ranks[n], host=host, worker_index=n, placement=each) for n, each in enumerate(placements)
        ]
        others = enumerate(other_gpus(facts, settings, placements[0]), len(ranks))
        survey.slots += [
            RankSlot(rank=ranks[0], host=host, worker_index=n, placement=each, extra_gpu=True) for n, each in others
        ]
        survey.findings += placement_findings(facts, settings, placements)
    return survey


def look_up_symbols(session: Session, survey: Survey, names: Sequence[str]) -> None:
    """Adds these to each host's facts. It may load any library, so it keeps out of the workers that run checks."""
    names = [name for name in names if any(name not in facts.symbols for facts in survey.facts.values())]
    if not names:
        return
    task = LookUpSymbols(tuple(names))
    for host, answer in _probe(session, task, dict[str, bool], fresh=True, only=list(survey.facts)).items():
        facts = survey.facts[host]
        if isinstance(answer, Result):
            survey.findings.append(_probe_failed(facts, "looking up symbols", answer))
        else:
            survey.facts[host] = replace(facts, symbols={**facts.symbols, **answer})
            session.brief(host, survey.facts[host])


class Needs:
    """Has each need judged at most once on each slot."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._judged: dict[tuple[str, RankSlot], Unmet | None] = {}

    def first_unmet(self, names: Sequence[str], slots: Sequence[RankSlot]) -> dict[RankSlot, Unmet]:
        """For each slot that lacks any of the needs, the first that it lacks."""
        unmet: dict[RankSlot, Unmet] = {}
        for name in names:
            hopeful = [slot for slot in slots if slot not in unmet]
            new = [slot for slot in hopeful if (name, slot) not in self._judged]
            for slot, answer in zip(new, ask_slots(self._session, new, JudgeNeed(name), Unmet | None), strict=True):
                failed = isinstance(answer, Result)
                self._judged[name, slot] = Unmet("broken", f"asking for {name}: {answer.reason}") if failed else answer
            unmet.update({slot: lack for slot in hopeful if (lack := self._judged[name, slot])})
        return unmet

    def of_check(self, spec: CheckSpec, slots: Sequence[RankSlot]) -> dict[RankSlot, Unmet]:
        if self._session.settings.sysroot is not None and not spec.replayable:
            return dict.fromkeys(slots, NEEDS_LIVE_MACHINE)
        return self.first_unmet(spec.needs, slots)

    def of_checks(self, specs: Sequence[CheckSpec], slots: Sequence[RankSlot]) -> dict[tuple[str, RankSlot], Unmet]:
        return {
            (spec.id, slot): unmet
            for spec in specs
            for slot, unmet in self.of_check(spec, slots_for(spec, slots)).items()
        }


def _probe_failed(facts: HostFacts, doing: str, result: Result) -> Finding:
    summary = f"{doing} failed: {result.reason}"
    return limit_finding(facts, result) or finding("probe-failed", facts.name, summary, "observed")
