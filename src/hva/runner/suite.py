"""A run, from settings to report."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from hva.agent.loop import Loop
from hva.diagnose.table import finding
from hva.gate.plan import make_plan, may_run
from hva.gate.requests import gaps_of_plan, missing_checks, unused_nics
from hva.gate.selection import select, without_unwanted_synthetic
from hva.launch.interrupts import interruptible, raise_if_interrupted
from hva.launch.session import Session
from hva.launch.starting import default_limit
from hva.model.errors import CommandError, InterruptError, LaunchError, OutputError
from hva.model.facts import RankSlot
from hva.model.report import Report
from hva.model.result import Finding
from hva.model.settings import Settings
from hva.model.spec import CheckSpec, Unmet
from hva.placement.ports import PORT_CAUSES
from hva.runner import report_file
from hva.runner.catalogue import describe_checks
from hva.runner.diagnosis import Diagnosis
from hva.runner.draft import Draft
from hva.runner.policies import chosen_policy, platform_keys, platform_policy
from hva.runner.serials import read_serials
from hva.runner.sharing import find_busy_gpus, lock_devices
from hva.runner.survey import Needs, Survey, look_up_symbols, survey_hosts
from hva.runner.watch import Watch
from hva.views.console import Console

D = TypeVar("D", bound=Draft)
# Gets the devices that these checks touch, and then gives each one's first unmet need, by its id and slot.
MakeRoom = Callable[[Session, Draft, Sequence[CheckSpec]], Mapping[tuple[str, RankSlot], Unmet]]


@dataclass(frozen=True)
class Ending:
    report: Report
    # What cut the run short, or kept its report from being saved.
    error: CommandError | None

    @property
    def exit_code(self) -> int:
        return self.error.exit_code if self.error else int(self.report.verdict != "PASS")


def run_suite(settings: Settings, report_path: str, console: Console) -> Ending:
    """Bad input raises UsageError before anything is written. A path that can't be written, OutputError."""
    return run_to_report(Draft(settings), report_path, console, select, _run)


def run_to_report(
    draft: D,
    report_path: str,
    console: Console,
    choose: Callable[[Sequence[CheckSpec], Settings], list[CheckSpec]],
    run: Callable[[Loop, D, Sequence[CheckSpec], Console], None],
) -> Ending:
    """`run` fills the draft with the checks that `choose` picks. However it ends, a report is saved."""
    settings = draft.settings
    error: CommandError | None = None
    with interruptible() as loop:
        try:
            draft.catalogue = describe_checks(loop, settings)
            selected = choose(draft.catalogue, settings)
            draft.policy = chosen_policy(settings, selected)
        except (InterruptError, LaunchError) as stop:
            error = stop
        report_file.reserve(report_path, draft.report(report_file.UNFINISHED))
        try:
            if not error:
                run(loop, draft, selected, console)
                raise_if_interrupted(loop)
        except CommandError as stop:
            error = stop
        finally:
            console.idle()
        report = draft.report(str(error) if error else None)
        try:
            report_file.save(report_path, report)
        except OutputError as failure:
            return Ending(draft.report(str(failure)), failure)
    return Ending(report, error)


def _run(loop: Loop, draft: Draft, selected: Sequence[CheckSpec], console: Console) -> None:
    with Session(loop, draft.settings, default_limit(draft.settings, selected)) as session:
        check_machine(session, draft, selected, console, partial(take_turn, loop))
        read_serials(session, draft.survey, draft.findings_so_far())


def check_machine(
    session: Session, draft: Draft, selected: Sequence[CheckSpec], console: Console, make_room: MakeRoom
) -> None:
    """Surveys, plans and runs. If it raises CommandError, the draft has all that came before."""
    console.busy("looking at the machine")
    draft.survey = survey_hosts(session)
    plan_run(session, draft, selected, make_room)
    console.begin(draft.heading(), draft.plan.categories)
    diagnosis = Diagnosis(session, draft.survey)
    watch = Watch(session, draft.survey, diagnosis, draft.plan.steps)
    for number, step in enumerate(draft.plan.steps, 1):
        console.busy(f"[{number}/{len(draft.plan.steps)}] {step.spec.id}")
        for runs in diagnosis.runs_of(step):
            entry = draft.record(step, runs)
        console.entry(entry)
    draft.survey.findings += watch.findings(list(draft.entries.values()))


def plan_run(session: Session, draft: Draft, selected: Sequence[CheckSpec], make_room: MakeRoom) -> None:
    """For the draft's survey."""
    settings, survey = draft.settings, draft.survey
    platform = draft.platform()
    draft.policy = policy = draft.policy or platform_policy(platform, settings)
    if policy:
        look_up_symbols(session, survey, policy.symbols)
        missing, gaps = missing_checks(policy, draft.catalogue, list(survey.environments().values()), settings)
        survey.findings += missing
        draft.gaps += gaps
    elif not settings.no_policy:
        files = " or ".join(f"{key}.csv" for key in platform_keys(platform)) or "this platform"
        draft.warnings.append(f"no policy for {files}: in discovery mode every check that applies must pass")
    if not settings.filtered:
        survey.findings += _hosts_without_devices(survey)
    specs = without_unwanted_synthetic(selected, settings, policy)
    policy = policy and draft.in_force(policy)
    if not any("nic" in spec.parts for spec in specs):
        # A port that is down says nothing about what this run asks.
        survey.findings = [each for each in survey.findings if each.cause not in PORT_CAUSES]
    hopeful = [spec for spec in specs if may_run(spec, policy) and (draft.pairing or spec.ranks == 1)]
    unmet = make_room(session, draft, hopeful)
    draft.plan = make_plan(specs, policy, survey.environments(), unmet, settings, pairing=draft.pairing)
    survey.findings += unused_nics(draft.plan, survey.facts, settings)
    draft.gaps += gaps_of_plan(draft.plan, draft.catalogue, draft.policy, settings)


def take_turn(
    loop: Loop, session: Session, draft: Draft, specs: Sequence[CheckSpec]
) -> Mapping[tuple[str, RankSlot], Unmet]:
    """Makes room by waiting for the devices' locks."""
    settings, survey = draft.settings, draft.survey
    draft.warnings += lock_devices(loop, session, survey, specs)
    wanting_idle = [spec for spec in specs if spec.disruptive or (spec.measures and settings.measuring)]
    survey.findings += find_busy_gpus(session, survey, wanting_idle)
    return Needs(session).of_checks(specs, survey.slots)


def _hosts_without_devices(survey: Survey) -> list[Finding]:
    with_nics = {slot.host for slot in survey.slots if slot.placement.hca}
    return [
        finding("no-devices", facts.name, f"neither a GPU nor an RDMA device to check: {problem.reason}", "observed")
        for host, facts in survey.facts.items()
        if (problem := facts.runtime.problem) and host not in with_nics
    ]
