"""The verdicts of a proof, and the schedule that takes a proof along the path of a run."""

import random
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal

from msgspec.structs import replace

from hva.gate.judge import reduce_outcomes
from hva.gate.plan import Step, groups_of, slots_for
from hva.gate.requests import gaps_of_flags
from hva.gate.selection import select
from hva.launch.session import Session
from hva.model.errors import DeviceInUseError
from hva.model.report import Entry, Report
from hva.model.result import Result
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from hva.prove.fault_runner import FaultRunner
from hva.runner.execute import Conclusion, Executor
from hva.runner.reserve import Needs, Reservation, find_busy_gpus, lock_devices
from hva.runner.run import Options, run
from hva.runner.state import Layout
from hva.views.console import Console
from hva.views.terminal import Span, Terminal
from hva.views.text import first_few

# Of a declared fault: `caught`, `survived`, `never fired`, or `untried` if it is for a part of the check that this
# machine doesn't run. Of the sweep's: `caught`, `survived`, or `void` if it has nothing to act on, such as the address
# of a kernel that takes none. Of the walk's: `named`, `fell back`, `flawed`, or `unreached` if this run didn't make
# the call, which depends on timing or on what ran before.
Outcome = Literal["caught", "survived", "never fired", "untried", "void", "named", "fell back", "flawed", "unreached"]
_BAD_OUTCOMES = ("survived", "never fired", "flawed")
_TAGS: dict[str, Span] = {
    "proven": ("[ PROVEN  ]", "green"),
    "partly": ("[ PARTLY  ]", "yellow"),
    "unproven": ("[UNPROVEN ]", "dim"),
    "failed": ("[  FAIL   ]", "bold red"),
}


@dataclass(frozen=True)
class InjectionResult:
    """The outcome of one fault: a declared one, or one of the walk's or the sweep's."""

    label: str
    outcome: Outcome
    detail: str = ""


@dataclass(frozen=True)
class Proof:
    """The verdict on one check."""

    # `partly`: some of the sweep's faults survived.
    status: Literal["proven", "partly", "unproven", "failed"]
    reason: str
    faults: Sequence[InjectionResult] = ()


class Method(ABC):
    """A way to prove checks: by their declared faults, by the walk or by the sweep."""

    def __init__(self) -> None:
        self.proofs: list[Proof] = []

    @property
    def statuses(self) -> Counter[str]:
        return Counter(proof.status for proof in self.proofs)

    @property
    def outcomes(self) -> Counter[str]:
        return Counter(fault.outcome for proof in self.proofs for fault in proof.faults)

    def most_runs(self, spec: CheckSpec) -> int:
        """Returns about the most runs that it makes of the check."""
        return 200

    def unless_suitable(self, spec: CheckSpec) -> Proof | None:
        """Returns the verdict on a check that this method can prove on no machine."""
        return None

    @abstractmethod
    def prove(self, runner: FaultRunner, needs: Needs) -> Proof:
        """Proves a check whose needs are met."""

    @abstractmethod
    def totals(self) -> str: ...

    @abstractmethod
    def failure(self) -> str | None:
        """Returns why the whole proof fails, if it does."""


def unless_passed(clean: Collection[Result]) -> Proof | None:
    """Returns the verdict on a check that didn't pass its run without a fault."""
    outcome = reduce_outcomes(result.outcome for result in clean)
    if outcome == "pass":
        return None
    reason = first_cause([result for result in clean if result.outcome == outcome]).reason
    if outcome in ("na", "none"):
        return Proof("unproven", reason or "no rank took part")
    return Proof("failed", f"it doesn't pass without a fault: {reason}")


def first_cause(failures: Collection[Result]) -> Result:
    """Returns a rank's own failure, before any that only follows from another rank's."""
    return min(failures, key=lambda result: result.failed_by == "partner")


def prove(settings: Settings, method: Method, terminal: Terminal, sample: int | None, verbose: bool) -> Report:
    """Proves each check and prints its verdict. Returns a report that describes the machine. Raises CommandError.

    `sample` is how many checks to try, if not all.
    """
    options = Options(
        select=partial(_select, shuffle=bool(sample)),
        reserve=_reserve,
        schedule=partial(_ProofSchedule, method, terminal, sample, verbose),
        workload=lambda specs: [spec for spec in specs for _ in range(method.most_runs(spec))],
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
    """Locks the devices, and judges no need yet: a sample gets to few of the checks."""
    locked = lock_devices(session, layout, specs)
    layout, busy = find_busy_gpus(session, layout, specs)
    if busy.findings:
        raise DeviceInUseError(f"{busy.findings[0].summary}; a proof injects faults, so it needs --allow-busy")
    return Reservation(layout, locked)


class _ProofSchedule:
    def __init__(
        self, method: Method, terminal: Terminal, sample: int | None, verbose: bool, executor: Executor
    ) -> None:
        self._method, self._sample, self._session = method, sample, executor.session
        self._terminal, self._verbose = terminal, verbose
        state = executor.state
        self._specs = {spec.id: spec for spec in state.catalogue}
        self._slots = state.layout.slots
        self._needs = Needs(executor.session)
        gaps = (f"{first_few(gap.names)}: {gap.reason}" for gap in gaps_of_flags(state.settings))
        for note in (*state.remarks.notes, *gaps):
            terminal.line("note: ", note)
        for warning in state.remarks.warnings:
            terminal.line("warning: ", warning)

    def entries_of(self, step: Step) -> Iterator[Entry]:
        """Proves the check. That makes no entry: the proof prints its own lines."""
        if sum(proof.status != "unproven" for proof in self._method.proofs) != self._sample:
            spec = self._specs[step.spec.id]
            proof = self._method.unless_suitable(spec) or self._prove(spec)
            self._method.proofs.append(proof)
            self._show(spec, proof)
        return iter(())

    def conclude(self) -> Conclusion:
        return Conclusion()

    def _prove(self, spec: CheckSpec) -> Proof:
        # One GPU shows that a check can fail, but a collective takes all.
        slots = slots_for(spec, [slot for slot in self._slots if "collective" in spec.uses or not slot.extra_gpu])
        if not slots:
            return Proof("unproven", "it needs -n 2")
        if unmet := self._needs.of_check(spec, slots).values():
            worst = max(unmet, key=lambda each: each.kind == "broken")
            return Proof("failed" if worst.kind == "broken" else "unproven", worst.reason)
        return self._method.prove(FaultRunner(self._session, spec, groups_of(spec, slots)), self._needs)

    def _show(self, spec: CheckSpec, proof: Proof) -> None:
        self._terminal.line(_TAGS[proof.status], f" {spec.id}  (", proof.reason, ")")
        for fault in proof.faults:
            bad, detail = fault.outcome in _BAD_OUTCOMES, f": {fault.detail}" if fault.detail else ""
            if bad or self._verbose or fault.outcome == "untried":
                self._terminal.line((f"    {fault.outcome:<12}", "red" if bad else "dim"), fault.label, detail)


class _Progress(Console):
    """A console that shows only which check is under way."""

    def begin(self, report: Report, categories: Sequence[str]) -> None:
        pass
