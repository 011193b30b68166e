"""The last stage: makes the report from the values of the others. It is pure."""

import shlex
import time
from collections.abc import Callable, Mapping, Sequence

import msgspec
from msgspec.structs import replace

from hva.gate.judge import judge
from hva.gate.plan import Step
from hva.gate.requests import unburnt
from hva.gate.verdict import (
    are_homogeneous,
    merge_findings,
    routes_by_memory,
    summarize,
    why_gate_fails,
    with_verdict_row,
)
from hva.measure.perf_keys import with_perf
from hva.measure.shortfalls import speed_findings
from hva.model.facts import RankSlot
from hva.model.fleet import PAIR_CHECKS
from hva.model.hosts import fold_hosts
from hva.model.report import Entry, Harness, Launch, Node, PolicyInForce, Report
from hva.model.result import Finding, Result
from hva.model.settings import Settings
from hva.placement.environment import scope_note
from hva.runner.inventory import make_inventory, with_serials
from hva.runner.state import Layout, RunState
from hva.runner.waivers import with_waivers
from hva.version import VERSION, git_sha

Amend = Callable[[Report, RunState], Report]

# The cause of a failure that nothing explains, where a fleet must still name a part.
UNEXPLAINED = "check-failed"
# A sweep judges these itself, because it knows whose partner was slow.
_JUDGED_BY_A_SWEEP = ("slower-than-siblings", "slow-for-its-link")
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


def make_report(state: RunState, stopped: str | None, amend: Amend = lambda report, state: report) -> Report:
    """Returns the whole report, with a command's own keys. If it says FAIL, some row of it has `gate_fail`.

    If the run was `stopped`, each check that was still to come counts as failed.
    """
    return with_verdict_row(amend(_judged(state, stopped), state))


def _judged(state: RunState, stopped: str | None) -> Report:
    layout, plan, execution = state.layout, state.plan, state.execution
    entries = [execution.entries.get(step.spec.id) or entry_of(layout, step, {}) for step in plan.steps]
    at_the_end = [] if stopped else [*_speed_findings(state, entries), *unburnt(plan, entries, layout.host_of_rank)]
    undecided = {each.id for each in entries if _may_be_waived(each, state.settings)}
    if stopped:
        entries = [replace(each, note=f"{each.note}; {stopped}") if each.flagged else each for each in entries]
    entries, findings, idle_waivers = with_waivers(state, entries, [*state.remarks.findings, *at_the_end])
    entries = [
        with_perf(each, each_alone=step.spec.group == "rank") if each.id in undecided else each
        for step, each in zip(plan.steps, entries, strict=True)
    ]
    findings = _without_echoes(findings)
    failure = stopped or why_gate_fails(entries, findings, _idle_cause(state))
    inventory = make_inventory(state)
    return replace(
        heading(state),
        verdict="FAIL" if failure else "PASS",
        verdict_reason=failure,
        stopped=stopped,
        summary=summarize(entries),
        duration_s=round(time.time() - state.started, 3),
        findings=tuple(_with_repeat(each, state.settings) for each in with_serials(findings, layout, inventory)),
        left_out=tuple(state.remarks.gaps),
        idle_waivers=() if stopped else idle_waivers,
        exercised=execution.exercised,
        libraries=tuple(sorted(execution.libraries)),
        gpudirect=routes_by_memory(entries),
        telemetry=state.telemetry,
        inventory=inventory,
        tests=tuple(entries),
    )


def heading(state: RunState) -> Report:
    """Returns the report without its checks."""
    settings, layout, policy = state.settings, state.layout, state.policy
    environments = layout.environments
    return Report(
        harness=Harness(VERSION, git_sha()),
        mode="gate" if policy else "discovery",
        filtered=settings.filtered,
        launch=Launch(settings.ranks, settings.ranks_per_host, settings.hosts),
        summary=summarize([]),
        homogeneous=are_homogeneous(environments.values()),
        started=time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(state.started)),
        command=settings.command,
        seed=settings.seed,
        level=settings.level,
        kind=settings.kind,
        policy=PolicyInForce(policy.path, policy.sha256) if policy else None,
        config=msgspec.to_builtins(settings.config),
        backend=layout.runtime.backend,
        simulated=layout.runtime.simulated,
        sysroot=settings.sysroot,
        cpu_stand_in=any(facts.runtime.cpu for facts in layout.facts.values()),
        notes=(*_scope_notes(state), *state.remarks.notes, *state.plan.notes),
        warnings=tuple(state.remarks.warnings),
        unlisted=state.plan.unlisted,
        nodes=tuple(
            Node(layout.facts[slot.host].name, slot.rank, environment, slot.placement)
            for slot, environment in environments.items()
            if not slot.extra_gpu
        ),
    )


def entry_of(layout: Layout, step: Step, results: Mapping[RankSlot, Result]) -> Entry:
    """Judges a check. One that a waiver may yet let pass keeps its figures until their speed has been judged."""
    entry = judge(step, results, layout.settings, layout.api)
    entry = entry if _may_be_waived(entry, layout.settings) else with_perf(entry)
    return replace(entry, repeat=_repeat_command(entry.id, layout.settings)) if entry.status == "fail" else entry


def _may_be_waived(entry: Entry, settings: Settings) -> bool:
    return bool(settings.config.waivers) and entry.gate_fail and entry.check_class == "must_pass"


def findings_so_far(state: RunState) -> list[Finding]:
    entries = list(state.execution.entries.values())
    return [*merge_findings(state.remarks.findings, entries), *_speed_findings(state, entries)]


def _speed_findings(state: RunState, entries: Sequence[Entry]) -> list[Finding]:
    swept = {step.spec.id for step in state.plan.steps if step.spec.group == "scheduled"}.intersection(PAIR_CHECKS)
    return [
        each
        for each in speed_findings(entries, state.layout.host_of_rank, state.settings)
        if not (swept and each.cause in _JUDGED_BY_A_SWEEP and swept.issuperset(each.checks))
    ]


def _without_echoes(findings: Sequence[Finding]) -> list[Finding]:
    """Drops the unexplained failures on a device that is known to be bad: they say nothing against another."""
    alone = [each for each in findings if each.severity == "error" and len(each.parts) == 1]
    bad = {each.parts[0] for each in alone}
    explained = {each.parts[0] for each in alone if each.cause != UNEXPLAINED}

    def is_echo(each: Finding) -> bool:
        known = bad if len(each.parts) > 1 else explained
        return each.cause == UNEXPLAINED and any(part.device and part in known for part in each.parts)

    return [each for each in findings if not is_echo(each)]


def _scope_notes(state: RunState) -> list[str]:
    """Says which GPUs the run leaves out, if it selects any GPU check."""
    facts = state.layout.facts
    steps = [step for step in state.plan.steps if "gpu" in step.spec.parts]
    used: dict[str, set[int]] = {host: set() for host in facts if steps}
    for step in steps:
        for slot in step.slots:
            listed = range(len(facts[slot.host].runtime.devices))
            used[slot.host].update(listed if step.spec.scope == "host" else [slot.placement.gpu])
    hosts: dict[str, list[str]] = {}
    for host, ordinals in used.items():
        if note := scope_note(facts[host], ordinals):
            hosts.setdefault(note, []).append(facts[host].name)
    return [note if len(used) == 1 else f"{fold_hosts(names)}: {note}" for note, names in hosts.items()]


def _with_repeat(finding: Finding, settings: Settings) -> Finding:
    """Adds the command that shows it again. For a finding that no check met, that is the whole run."""
    command = _repeat_command(finding.checks[0], settings) if finding.checks else shlex.join(settings.command)
    return replace(finding, repeat=command or None)


def _repeat_command(check_id: str, settings: Settings) -> str:
    words, kept = iter(settings.command), []
    for word in words:
        flag, equals, _ = word.partition("=")
        if flag not in _NOT_REPEATED:
            kept.append(word)
        elif _NOT_REPEATED[flag] and not equals:
            next(words, None)
    return shlex.join([*kept, "--filter", check_id, "--seed", str(settings.seed)])


def _idle_cause(state: RunState) -> str:
    if state.plan.steps:
        return "every selected check is SKIP or NA"
    if state.settings.filter_class:
        return f"no selected check is of class {state.settings.filter_class}"
    return state.plan.notes[-1] if state.plan.notes else "synthetic checks run only when asked for by name"
