"""A fleet's run: each host's own checks, and then the sweep."""

from collections.abc import Mapping, Sequence
from dataclasses import replace as with_fields
from functools import partial
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace

from hva.agent.loop import Loop
from hva.diagnose.table import finding
from hva.fleet.conclusion import Conclusion
from hva.fleet.draft import FleetDraft
from hva.fleet.meetings import Meetings
from hva.fleet.seating import once_a_device, place_fleet, ports_of, rail_at
from hva.fleet.sweep import MOST_ROUNDS, Sweep
from hva.gate.plan import Step
from hva.gate.selection import select
from hva.launch.session import Session
from hva.launch.starting import default_limit
from hva.model.errors import CommandError, LaunchError, UsageError
from hva.model.facts import RankSlot
from hva.model.fleet import GPU_MEMORY_CHECK, HOST_MEMORY_CHECK, PAIR_CHECKS, Fleet
from hva.model.hosts import fold_hosts
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from hva.runner.diagnosis import Diagnosis
from hva.runner.serials import read_serials
from hva.runner.suite import Ending, plan_run, run_to_report, take_turn
from hva.runner.survey import look_at_hosts
from hva.runner.watch import Watch
from hva.views.console import Console

# Experiments run one at a time. Beyond this many failures, a finding names the part and no cause.
_DIAGNOSES = 64


class Options(NamedTuple):
    # Each host's leaf switch, or nothing.
    groups: Mapping[str, str]
    all_pairs: bool = False
    cross_rail: bool = False


def run_fleet(settings: Settings, options: Options, report_path: str, console: Console) -> Ending:
    """As `run_suite`."""
    draft = FleetDraft(settings, fleet=Fleet(hosts=len(settings.hosts_with_ranks)))
    return run_to_report(draft, report_path, console, _select, partial(_run, options))


def _select(catalogue: Sequence[CheckSpec], settings: Settings) -> list[CheckSpec]:
    """The pair checks are planned for each rank alone, since the sweep chooses the partners. They come last."""
    solo = {spec.id: replace(spec, ranks=1, level="quick") for spec in catalogue if spec.id in PAIR_CHECKS}
    selected = select([solo.get(spec.id, spec) for spec in catalogue], settings)
    pairs = {spec.id for spec in selected if spec.id in solo}
    own = [spec for spec in selected if spec.id not in solo]
    if not pairs and all(spec.ranks == 2 for spec in own):
        raise UsageError("the filters match only two-rank checks, and a sweep runs none but its own; use hva -n 2")
    return own + [solo[name] for name in PAIR_CHECKS if pairs and name in (*pairs, HOST_MEMORY_CHECK)]


def _run(options: Options, loop: Loop, draft: FleetDraft, selected: Sequence[CheckSpec], console: Console) -> None:
    settings = draft.settings
    rounds = 2 * MOST_ROUNDS + settings.ranks * options.all_pairs
    timed = [spec for spec in selected if spec.ranks == 1 for _ in range(rounds // 4 if spec.id in PAIR_CHECKS else 1)]
    session = Session(loop, settings, default_limit(settings, timed), outlive_hosts=True)
    run = _Run(session, draft, console)
    try:
        with session:
            run.plan(loop, selected)
            diagnosis = Diagnosis(session, draft.survey, _DIAGNOSES)
            watch = Watch(session, draft.survey, diagnosis, draft.plan.steps)
            run.check_each_host(diagnosis)
            run.sweep(options)
            draft.survey.findings += watch.findings(list(draft.entries.values()), run.working_pairs)
            read_serials(session, draft.survey, draft.findings_so_far())
    finally:
        run.note_losses()


class _Run:
    def __init__(self, session: Session, draft: FleetDraft, console: Console) -> None:
        self._session, self._draft, self._console = session, draft, console
        self._stage = "the start"
        # What was under way when each host was lost.
        self._lost_in: dict[str, str] = {}
        # The ports of the sweep between which data arrived both ways.
        self.working_pairs: list[tuple[RankSlot, RankSlot]] = []

    def plan(self, loop: Loop, selected: Sequence[CheckSpec]) -> None:
        draft, settings = self._draft, self._session.settings
        self._console.busy("looking at the hosts")
        draft.survey = survey = look_at_hosts(self._session)
        place_fleet(survey, settings)
        if settings.rank_per_nic:
            own = [slot for slot in survey.slots if not slot.extra_gpu]
            draft.settings = replace(
                settings, ranks=len(own), ranks_per_host=1 + max(slot.worker_index for slot in own)
            )
        if unplaced := set(self._session.hosts) - survey.facts.keys():
            draft.untested("it lacks a device that the flags name", fold_hosts(unplaced))
        plan_run(self._session, draft, selected, partial(take_turn, loop))
        draft.plan = with_fields(draft.plan, steps=tuple(map(once_a_device, draft.plan.steps)))
        self._console.begin(draft.heading(), draft.plan.categories)

    def check_each_host(self, diagnosis: Diagnosis) -> None:
        steps = [step for step in self._draft.plan.steps if step.spec.id not in PAIR_CHECKS]
        for number, step in enumerate(steps, 1):
            self._begin(step.spec.id, f"[{number}/{len(steps)}] ")
            for runs in diagnosis.runs_of(self._without_the_lost(step)):
                entry = self._draft.record(self._without_the_lost(step), self._draft.with_parts(step, runs))
            self._console.entry(entry)

    def sweep(self, options: Options) -> None:
        draft, settings = self._draft, self._session.settings
        steps = {step.spec.id: self._without_the_lost(step) for step in draft.plan.steps if step.spec.id in PAIR_CHECKS}
        if HOST_MEMORY_CHECK not in steps:
            draft.untested(f"the filters leave {HOST_MEMORY_CHECK} out", "the fabric")
            return
        with_gpus = set(steps[GPU_MEMORY_CHECK].slots if GPU_MEMORY_CHECK in steps else ())
        slots = ports_of(draft.survey, steps[HOST_MEMORY_CHECK].slots, with_gpus, options.groups)
        share = settings.config.sibling_share
        sweep = Sweep(list(slots), seed=settings.seed, all_pairs=options.all_pairs, sibling_share=share)
        specs = {name: replace(step.spec, ranks=2) for name, step in steps.items()}
        meetings = Meetings(self._session, draft.survey, specs, slots, sweep, draft.tally)
        families: dict[str | None, set[str]] = {}
        for port, slot in slots.items() if options.cross_rail else ():
            rail = rail_at(draft.survey.facts[slot.host], slot)
            families.setdefault(rail and rail.port.link_layer, set()).add(port.rail)
        try:
            for pairs in chain(sweep.rounds(), sweep.cross_rail_rounds(list(families.values()))):
                self._begin(f"round {sweep.round_count} of the sweep")
                meetings.hold(pairs)
        except CommandError:
            Conclusion(draft, sweep, meetings, slots).cut_short()
            raise
        if options.cross_rail and not sweep.crossings:
            why = "--cross-rail needs two hosts with sound ports on two rails"
            draft.untested(why, "routes between rails")
            draft.survey.findings.append(finding("request-unmet", "routes between rails", why))
        self.working_pairs = [
            (slots[port], slots[partner])
            for port, contacts in sweep.evidence.contacts.items()
            for partner, contact in contacts.items()
            if port < partner and not contact.failed
        ]
        conclusion = Conclusion(draft, sweep, meetings, slots)
        for step in steps.values():
            entry = conclusion.record(self._without_the_lost(step))
            self._console.entry(entry)
        conclusion.sum_up(self._session.lost)

    def note_losses(self) -> None:
        self._note_when()
        stages: dict[str, list[str]] = {}
        for host, cause in self._session.lost.items():
            summary = f"it was lost in {self._lost_in[host]}: {cause}"
            self._draft.survey.findings.append(finding("host-lost", host, summary, "observed"))
            stages.setdefault(self._lost_in[host], []).append(host)
        for stage, hosts in stages.items():
            self._draft.untested(f"lost, and left out from {stage} on", fold_hosts(hosts))

    def _begin(self, stage: str, count: str = "") -> None:
        self._note_when()
        self._stage = stage
        self._console.busy(count + stage)

    def _note_when(self) -> None:
        self._lost_in = dict.fromkeys(self._session.lost, self._stage) | self._lost_in

    def _without_the_lost(self, step: Step) -> Step:
        """Raises LaunchError if no slot is left."""
        alive = set(self._session.hosts)
        if decisions := {slot: each for slot, each in step.decisions.items() if slot.host in alive}:
            return Step(step.spec, decisions)
        raise LaunchError(f"every host that has a rank was lost: {fold_hosts(self._session.lost)}")
