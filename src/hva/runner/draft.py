"""All that a run has learnt so far. A whole report can be made from it at any moment."""

import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import msgspec
from msgspec.structs import replace

from hva.gate.gpudirect import routes_by_memory
from hva.gate.judge import judge
from hva.gate.plan import Plan, Step
from hva.gate.policy import Policy
from hva.gate.requests import gaps_of_flags, unburnt
from hva.gate.selection import demanded
from hva.gate.verdict import are_homogeneous, merge_findings, summarize, why_gate_fails
from hva.measure.blame import speed_findings
from hva.measure.keys import with_perf
from hva.model.environment import Environment
from hva.model.facts import RankSlot
from hva.model.hosts import fold_hosts
from hva.model.report import Entry, Gap, Harness, Launch, Node, PolicyInForce, Report
from hva.model.result import Finding, Result
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from hva.placement.environment import scope_note
from hva.runner.exercised import DeviceTally
from hva.runner.serials import with_serials
from hva.runner.steps import Runs
from hva.runner.survey import Survey
from hva.version import VERSION, git_sha

# The flags that a command to repeat one check leaves out, and how many values each takes.
_NOT_REPEATED = {
    "--filter": 1,
    "--filter-class": 1,
    "--seed": 1,
    "--report": 1,
    "--html": 1,
    "--junit": 1,
    "--prometheus": 1,
    "--perf-csv": 1,
    "--json": 0,
    "--quiet": 0,
    "--hide-na": 0,
    "--show-all": 0,
}


@dataclass
class Draft:
    settings: Settings
    policy: Policy | None = None
    survey: Survey = field(default_factory=Survey)
    # Every check that there is, whether or not it is selected.
    catalogue: Sequence[CheckSpec] = ()
    plan: Plan = field(default_factory=Plan)
    warnings: list[str] = field(default_factory=list)
    entries: dict[str, Entry] = field(default_factory=dict)
    gaps: list[Gap] = field(default_factory=list)
    tally: DeviceTally = field(default_factory=DeviceTally)
    _libraries: set[str] = field(default_factory=set)
    _harness: Harness = field(default_factory=lambda: Harness(VERSION, git_sha()))
    _started: float = field(default_factory=time.time)

    # Whether the two ranks of -n 2 are a pair.
    pairing: ClassVar[bool] = True

    def __post_init__(self) -> None:
        self.gaps += gaps_of_flags(self.settings)

    def platform(self) -> Environment:
        """The environment that chooses the policy."""
        return self.survey.environments()[self.survey.slots[0]]

    def in_force(self, policy: Policy) -> Policy:
        """With the checks that this run needs, whether or not the file names them."""
        burns = [spec.id for spec in self.catalogue if spec.category == "gpu/burn" and not policy.rows_for(spec.id)]
        return policy.demanding(demanded(self.settings)).demanding(burns, "applies")

    def record(self, step: Step, runs: Runs) -> Entry:
        self._libraries.update(path for result in runs.worst.values() for path in result.libraries)
        self.tally.add(runs.worst, paired=step.spec.ranks == 2)
        entry = self._entry(step, {slot: replace(result, libraries=()) for slot, result in runs.worst.items()})
        if self.settings.repeat > 1 and runs.worst and runs.count:
            entry = replace(entry, runs=runs.count, failure_rate=runs.failed / runs.count)
        self.entries[entry.id] = entry
        return entry

    def report(self, stopped: str | None) -> Report:
        """`stopped` says why the run is not complete; then each check that was still to come counts as failed."""
        entries = [self.entries.get(step.spec.id) or self._entry(step, {}) for step in self.plan.steps]
        at_the_end = [] if stopped else [*self._speed_findings(entries), *unburnt(self.plan, entries, self._hosts())]
        findings = self._worth_telling(merge_findings([*self.survey.findings, *at_the_end], entries))
        failure = stopped or why_gate_fails(entries, findings, self._idle_cause())
        return replace(
            self.heading(),
            verdict="FAIL" if failure else "PASS",
            verdict_reason=failure,
            stopped=stopped,
            summary=summarize(entries),
            duration_s=round(time.time() - self._started, 3),
            findings=tuple(map(self._with_repeat, with_serials(findings, self.survey))),
            left_out=tuple(self.gaps),
            exercised=self.tally.counts(),
            libraries=tuple(sorted(self._libraries)),
            gpudirect=routes_by_memory(entries),
            tests=tuple(entries),
        )

    def findings_so_far(self) -> list[Finding]:
        entries = list(self.entries.values())
        return [*merge_findings(self.survey.findings, entries), *self._speed_findings(entries)]

    def heading(self) -> Report:
        """The report without its checks."""
        settings, survey, policy = self.settings, self.survey, self.policy
        environments = survey.environments()
        return Report(
            harness=self._harness,
            mode="gate" if policy else "discovery",
            filtered=settings.filtered,
            launch=Launch(settings.ranks, settings.ranks_per_host, settings.hosts),
            summary=summarize([]),
            homogeneous=are_homogeneous(environments.values()),
            started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started)),
            command=settings.command,
            seed=settings.seed,
            level=settings.level,
            kind=settings.kind,
            policy=PolicyInForce(policy.path, policy.sha256) if policy else None,
            config=msgspec.to_builtins(settings.config),
            backend=survey.runtime.backend,
            simulated=survey.runtime.simulated,
            sysroot=settings.sysroot,
            cpu_stand_in=any(facts.runtime.cpu for facts in survey.facts.values()),
            notes=(*self._scope_notes(), *survey.notes, *self.plan.notes),
            warnings=tuple(self.warnings),
            unlisted=self.plan.unlisted,
            nodes=tuple(
                Node(survey.facts[slot.host].name, slot.rank, environment, slot.placement)
                for slot, environment in environments.items()
                if not slot.extra_gpu
            ),
        )

    def _speed_findings(self, entries: list[Entry]) -> list[Finding]:
        return speed_findings(entries, self._hosts(), self.settings)

    def _hosts(self) -> dict[int, str]:
        return {slot.rank: self.survey.facts[slot.host].name for slot in self.survey.slots}

    def _worth_telling(self, findings: Sequence[Finding]) -> Sequence[Finding]:
        return findings

    def _scope_notes(self) -> list[str]:
        """None for a run that selects no GPU check."""
        steps = [step for step in self.plan.steps if "gpu" in step.spec.parts]
        used: dict[str, set[int]] = {host: set() for host in self.survey.facts if steps}
        for step in steps:
            for slot in step.slots:
                listed = range(len(self.survey.facts[slot.host].runtime.devices))
                used[slot.host].update(listed if step.spec.scope == "host" else [slot.placement.gpu])
        hosts: dict[str, list[str]] = {}
        for host, ordinals in used.items():
            if note := scope_note(self.survey.facts[host], ordinals):
                hosts.setdefault(note, []).append(self.survey.facts[host].name)
        return [note if len(used) == 1 else f"{fold_hosts(names)}: {note}" for note, names in hosts.items()]

    def _entry(self, step: Step, results: dict[RankSlot, Result]) -> Entry:
        entry = with_perf(judge(step, results, self.settings, self.survey.api))
        return replace(entry, repeat=self._repeat_command(entry.id)) if entry.status == "fail" else entry

    def _with_repeat(self, finding: Finding) -> Finding:
        """One that no check met comes from the run as a whole."""
        command = self._repeat_command(finding.checks[0]) if finding.checks else shlex.join(self.settings.command)
        return replace(finding, repeat=command or None)

    def _repeat_command(self, check_id: str) -> str:
        words, kept = iter(self.settings.command), []
        for word in words:
            flag, equals, _ = word.partition("=")
            if flag not in _NOT_REPEATED:
                kept.append(word)
            elif _NOT_REPEATED[flag] and not equals:
                next(words, None)
        return shlex.join([*kept, "--filter", check_id, "--seed", str(self.settings.seed)])

    def _idle_cause(self) -> str:
        if self.plan.steps:
            return "every selected check is SKIP or NA"
        if self.settings.filter_class:
            return f"no selected check is of class {self.settings.filter_class}"
        return self.plan.notes[-1] if self.plan.notes else "synthetic checks run only when asked for by name"
