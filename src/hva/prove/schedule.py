"""Puts a proof on the path of a run: its choice of checks, its reservation and its schedule."""

import random
from collections.abc import Iterator, Sequence
from functools import partial

from msgspec.structs import replace

from hva.gate.plan import Step
from hva.gate.requests import gaps_of_flags
from hva.gate.selection import select
from hva.launch.session import Session
from hva.model.errors import DeviceInUseError
from hva.model.report import Entry, Report
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from hva.prove.rounds import Round
from hva.runner.execute import Conclusion, Executor
from hva.runner.reserve import Needs, Reservation, find_busy_gpus, lock_devices
from hva.runner.run import Options, run
from hva.runner.state import Layout
from hva.views.console import Console
from hva.views.terminal import Terminal
from hva.views.text import first_few


def prove(settings: Settings, way: Round, terminal: Terminal, sample: int | None, runs: int | None) -> Report:
    """Hands each check to `way`, and returns a report that describes the machine. Raises CommandError.

    `sample` is how many checks to try, and `runs` how often one is run, if not once for each of its faults.
    """
    options = Options(
        select=partial(_select, shuffle=bool(sample)),
        reserve=_reserve,
        schedule=partial(_ProofSchedule, way, terminal, sample),
        workload=lambda specs: [spec for spec in specs for _ in range(runs or 1 + len(spec.faults))],
    )
    # What fails here is meant to, so no policy judges it and nothing narrows it down.
    settings = replace(settings, no_policy=True, config=replace(settings.config, diagnose=False))
    result = run(settings, options, _Progress(terminal), lambda report, final: None)
    if result.error:
        raise result.error
    return result.report


def _select(catalogue: Sequence[CheckSpec], settings: Settings, *, shuffle: bool) -> list[CheckSpec]:
    """Plans every check for each rank, so that one which lacks its group is still listed as unproven."""
    specs = [replace(spec, group="scheduled") for spec in select(catalogue, settings) if not spec.synthetic]
    if shuffle:
        random.Random(settings.seed).shuffle(specs)
    return specs


def _reserve(session: Session, layout: Layout, specs: Sequence[CheckSpec]) -> Reservation:
    """Judges no need yet: a sample gets to few of the checks."""
    locked = lock_devices(session, layout, specs)
    layout, busy = find_busy_gpus(session, layout, specs)
    if busy.findings:
        raise DeviceInUseError(f"{busy.findings[0].summary}; a proof injects faults, so it needs --allow-busy")
    return Reservation(layout, locked)


class _ProofSchedule:
    def __init__(self, way: Round, terminal: Terminal, sample: int | None, executor: Executor) -> None:
        self._way, self._sample, self._session = way, sample, executor.session
        state = executor.state
        self._specs = {spec.id: spec for spec in state.catalogue}
        self._slots = [slot for slot in state.layout.slots if not slot.extra_gpu]
        self._needs = Needs(executor.session)
        gaps = (f"{first_few(gap.names)}: {gap.reason}" for gap in gaps_of_flags(state.settings))
        for note in (*state.remarks.notes, *gaps):
            terminal.line("note: ", note)
        for warning in state.remarks.warnings:
            terminal.line("warning: ", warning)

    def entries_of(self, step: Step) -> Iterator[Entry]:
        """Proves the check. That makes no entry: the proof prints its own lines."""
        if self._way.tried != self._sample:
            self._way.take(self._session, self._needs, self._specs[step.spec.id], self._slots)
        return iter(())

    def conclude(self) -> Conclusion:
        return Conclusion()


class _Progress(Console):
    """A console that shows only which check is under way."""

    def begin(self, report: Report, categories: Sequence[str]) -> None:
        pass
