"""The one path of a run: discover, place, choose the policy, reserve, plan, execute, diagnose, report.

A plain run, a fleet, a hook and a proof differ only in the Options that they pass.
"""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Any

from hva.diagnose.table import finding
from hva.gate.plan import Step, make_plan, may_run
from hva.gate.policy import Policy
from hva.gate.requests import gaps_of_flags, gaps_of_plan, unused_nics
from hva.gate.selection import demanded, select, without_unwanted_synthetic
from hva.gate.waivers import refuse_bad_causes
from hva.launch.interrupts import interruptible, raise_if_interrupted
from hva.launch.session import Deadline, Session
from hva.launch.starting import default_limit
from hva.model.environment import Environment
from hva.model.errors import CommandError, InterruptError, LaunchError, OutputError
from hva.model.facts import HostFacts
from hva.model.parts import Part
from hva.model.report import Entry, Report
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from hva.placement.ports import PORT_CAUSES
from hva.runner.burn import BurnMonitor
from hva.runner.catalogue import read_catalogue
from hva.runner.cliques import without_idle_nvlink
from hva.runner.counters import CounterMonitor
from hva.runner.diagnosis import Diagnosis
from hva.runner.discover import Discovery, discover
from hva.runner.execute import Executor, Schedule, StaticSchedule, lost_hosts
from hva.runner.inventory import read_cards
from hva.runner.libraries import find_libraries
from hva.runner.ofi_ports import remarks_on_the_ports, with_demands_of_the_ports
from hva.runner.passes import later_passes
from hva.runner.place import place_ranks
from hva.runner.policy import choose_policy, chosen_policy
from hva.runner.report import Amend, findings_so_far, heading, make_report
from hva.runner.report_file import UNFINISHED
from hva.runner.reserve import Reservation, wait_for_devices
from hva.runner.state import Layout, Remarks, RunState
from hva.runner.waivers import as_it_stands, awaits_serials
from hva.views.console import Console

Specs = Sequence[CheckSpec]
# Saves the report of a run that has not ended.
Checkpoint = Callable[[RunState], None]


@dataclass(frozen=True, kw_only=True)
class Options:
    """The choices in which commands differ. The defaults are a plain run's."""

    # Picks the checks from the catalogue, in the order they run. Raises UsageError.
    select: Callable[[Specs, Settings], list[CheckSpec]] = select
    place: Callable[[Mapping[str, HostFacts], Settings], tuple[Layout, Remarks]] = place_ranks
    # Returns the environment that chooses the policy.
    platform: Callable[[Layout], Environment] = lambda layout: layout.environments[layout.slots[0]]
    # Leaves out the selected checks that these hosts have no use for, so that the report doesn't list them.
    prune: Callable[[Specs, Layout, Policy | None], Specs] = lambda specs, layout, policy: specs
    # Returns the ids of the selected checks that must pass where they apply, if no row of the policy decides.
    required: Callable[[Specs, Policy], Sequence[str]] = lambda specs, policy: ()
    reserve: Callable[[Session, Layout, Specs], Reservation] = wait_for_devices
    # Whether the two ranks of -n 2 are a pair.
    pairing: bool = True
    # Takes slots out of a planned step.
    narrow: Callable[[Step], Step] = lambda step: step
    schedule: Callable[[Executor], Schedule] = StaticSchedule
    # Returns each check as often as the schedule may run it, for the default time limit of the whole run.
    workload: Callable[[Specs], Specs] = lambda specs: specs
    # How many failures are narrowed down. The experiments run one at a time.
    most_diagnoses: float = math.inf
    outlive_hosts: bool = False
    deadline: Deadline | None = None
    # Adds the command's own keys to a report, or to its heading.
    amend: Amend = lambda report, state: report
    # Gets the report as soon as its verdict stands: before the serial numbers are read, unless a waiver needs them.
    on_verdict: Callable[[Report, RunState, Session], None] | None = None


@dataclass(frozen=True)
class RunResult:
    report: Report
    # What cut the run short, or kept its report from being saved.
    error: CommandError | None

    @property
    def exit_code(self) -> int:
        return self.error.exit_code if self.error else int(self.report.verdict != "PASS")


def run(settings: Settings, options: Options, console: Console, save: Callable[[Report, bool], object]) -> RunResult:
    """Runs the stages. Bad input raises UsageError before anything is saved.

    `save` gets a FAIL first and during a burn, which stands if hva is killed, and then, with True, the report,
    however the run ends. If it raises OutputError the first time, nothing is run.
    """
    state, selected = RunState(Layout(settings), remarks=Remarks(gaps=gaps_of_flags(settings))), list[CheckSpec]()
    error: CommandError | None = None

    def report(stopped: object) -> Report:
        return make_report(state, str(stopped) if stopped else None, options.amend)

    def checkpoint(latest: RunState) -> None:
        with suppress(OutputError):  # The last save says so, if it lasts.
            save(make_report(latest, UNFINISHED, options.amend), False)

    with interruptible() as loop, ExitStack() as stack:
        try:
            catalogue = read_catalogue(loop, settings)
            refuse_bad_causes(settings.config.waivers, catalogue.causes)
            selected = options.select(catalogue.checks, settings)
            state = replace(state, catalogue=catalogue.checks, policy=chosen_policy(settings, selected))
        except (InterruptError, LaunchError) as stop:
            error = stop
        save(report(UNFINISHED), False)
        if not error:
            limit_s = default_limit(settings, options.workload(selected))
            session = Session(loop, settings, limit_s, outlive_hosts=options.outlive_hosts, deadline=options.deadline)
            started = False
            try:
                started = bool(stack.enter_context(session))
                for latest in _stages(session, state, selected, options, console, checkpoint):
                    state = latest
                raise_if_interrupted(loop)
            except CommandError as stop:
                error = stop
            finally:
                console.idle()
            state = _after(state, lost_hosts(session) if options.outlive_hosts else Remarks())
            findings, on_verdict = findings_so_far(state), options.on_verdict if started else None
            early = not (on_verdict and awaits_serials(state, findings))
            if on_verdict and early:
                on_verdict(report(error), state, session)
            with suppress(CommandError):
                for cards in read_cards(session, state, findings, brief=options.deadline is not None):
                    state = replace(state, cards=cards)
            if on_verdict and not early:
                on_verdict(report(error), state, session)
        # The session closes after this, which takes seconds if a worker can't be killed.
        try:
            save(final := report(error), True)
        except OutputError as failure:
            return RunResult(report(failure), failure)
    return RunResult(final, error)


def _stages(
    session: Session, state: RunState, selected: Specs, options: Options, console: Console, checkpoint: Checkpoint
) -> Iterator[RunState]:
    """Yields the state after each stage, so that a run which is cut short loses nothing."""
    console.busy("looking at the machine" if len(session.settings.hosts) == 1 else "looking at the hosts")
    discovery = discover(session)
    yield (state := _after(state, discovery.remarks, layout=Layout(state.settings, discovery.facts)))

    facts, remarks = find_libraries(session, discovery.facts, selected)
    state = _after(state, remarks)
    layout, remarks = options.place(facts, state.settings)
    yield (state := _after(state, _relevant(remarks, selected), layout=layout))

    policy, layout, remarks = choose_policy(session, state, options.platform(layout))
    yield (state := _after(state, remarks + _hosts_without_devices(layout), policy=policy, layout=layout))

    specs = options.prune(without_unwanted_synthetic(selected, state.settings, policy), layout, policy)
    specs = without_idle_nvlink(specs, layout, policy)
    in_force = policy and _with_demands(policy, state, options.required(specs, policy))
    hopeful = [spec for spec in specs if may_run(spec, in_force) and (options.pairing or spec.group != "pair")]
    reserved = options.reserve(session, layout, hopeful)
    yield (state := _after(state, reserved.remarks, layout=reserved.layout, spared=reserved.spared))

    settings, layout = state.settings, state.layout
    plan = make_plan(specs, in_force, layout.environments, reserved.unmet, settings, pairing=options.pairing)
    gaps = gaps_of_plan(plan, state.catalogue, policy, settings)
    remarks = Remarks(unused_nics(plan, layout.facts, settings), gaps=gaps) + remarks_on_the_ports(plan, layout)
    yield (state := _after(state, remarks, plan=replace(plan, steps=tuple(map(options.narrow, plan.steps)))))

    console.begin(options.amend(heading(state), state), state.plan.categories)
    yield from _execute(session, state, discovery, options, console, checkpoint)


def _execute(
    session: Session, state: RunState, discovery: Discovery, options: Options, console: Console, checkpoint: Checkpoint
) -> Iterator[RunState]:
    """Runs the steps, each with its diagnosis, between two readings of the error counters and the kernel's log."""
    steps, diagnosis = state.plan.steps, Diagnosis(session, state.layout, options.most_diagnoses)
    counters = CounterMonitor(session, discovery.logs, diagnosis, steps)
    entries, stop = dict[str, Entry](), None

    def so_far() -> RunState:
        remarks = Remarks(burn.unjudged())
        return _after(state, remarks, execution=executor.execution(entries), telemetry=burn.telemetry())

    burn = BurnMonitor(state.layout, console.progress, lambda: checkpoint(so_far()))
    session.on_readings, executor = burn.add, Executor(session, state, diagnosis, console, burn)
    schedule = options.schedule(executor)
    started, before_the_burn = time.monotonic(), sum(step.spec.level != "burn" for step in steps)
    try:
        for number, step in enumerate(steps, 1):
            executor.announce(step.spec.id, f"[{number}/{len(steps)}] ")
            entry = None
            for entry in schedule.entries_of(executor.without_lost_hosts(step)):
                entries[entry.id] = entry
            if entry:
                console.entry(as_it_stands(state, step, entry))
            for entry in later_passes(executor, time.monotonic() - started) if number == before_the_burn else ():
                earlier, entries[entry.id] = entries[entry.id], entry
                if entry.status != earlier.status:
                    console.entry(entry)
    except CommandError as error:
        stop = error
    conclusion = schedule.conclude()
    state = _after(so_far(), conclusion.remarks, sweep=conclusion.sweep, cluster=conclusion.cluster)
    yield state
    if stop:
        raise stop
    remarks = Remarks(counters.findings(list(entries.values())))
    yield _after(state, remarks, counters=counters.latest)


def _after(state: RunState, remarks: Remarks, **values: Any) -> RunState:
    return replace(state, remarks=state.remarks + remarks, **values)


def _with_demands(policy: Policy, state: RunState, required: Sequence[str]) -> Policy:
    """Adds the checks that this run needs, whether or not the file names them."""
    burns = [spec.id for spec in state.catalogue if spec.category == "gpu/burn" and not policy.rows_for(spec.id)]
    policy = with_demands_of_the_ports(policy, state.layout)
    return policy.demanding(demanded(state.settings)).demanding([*burns, *required], "applies")


def _relevant(remarks: Remarks, selected: Specs) -> Remarks:
    """Drops the findings about ports, if no selected check uses one."""
    if any("nic" in spec.parts for spec in selected):
        return remarks
    return replace(remarks, findings=[each for each in remarks.findings if each.cause not in PORT_CAUSES])


def _hosts_without_devices(layout: Layout) -> Remarks:
    with_nics = {slot.host for slot in layout.slots if slot.placement.hca}
    findings = [
        finding(
            "no-devices",
            Part("host", facts.name),
            f"neither a GPU nor an RDMA device to check: {problem.reason}",
            "observed",
        )
        for host, facts in layout.facts.items()
        if (problem := facts.runtime.problem) and host not in with_nics and not layout.settings.filtered
    ]
    return Remarks(findings)
