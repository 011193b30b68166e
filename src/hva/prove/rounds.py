"""The three ways to prove checks. Each takes one check after another, prints what it finds, and sums up."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence

from hva.gate.plan import slots_for
from hva.launch.session import Session
from hva.model.facts import RankSlot
from hva.model.spec import CheckSpec
from hva.prove.aimed import Ending, Range
from hva.prove.declared import prove_check, unless_passed, unless_runnable
from hva.prove.lines import TAGS, show_proof, show_total
from hva.prove.proof import Proof, why_proof_fails
from hva.prove.sweep import LEAST_SHARE, Shot, sweep
from hva.prove.walk import Step, walk
from hva.runner.reserve import Needs
from hva.views.terminal import Terminal


class Round(ABC):
    def __init__(self, terminal: Terminal, verbose: bool) -> None:
        self.terminal, self.verbose = terminal, verbose
        self.proofs: list[Proof] = []

    @property
    def tried(self) -> int:
        return sum(proof.status != "unproven" for proof in self.proofs)

    @abstractmethod
    def take(self, session: Session, needs: Needs, spec: CheckSpec, slots: Sequence[RankSlot]) -> None: ...

    @abstractmethod
    def conclude(self) -> str | None:
        """Prints the totals, and returns why the round fails, if it does."""


class Declared(Round):
    def take(self, session: Session, needs: Needs, spec: CheckSpec, slots: Sequence[RankSlot]) -> None:
        self.proofs.append(prove_check(session, needs, spec, slots))
        show_proof(self.terminal, self.proofs[-1], self.verbose)

    def conclude(self) -> str | None:
        show_total(self.terminal, self.proofs)
        return why_proof_fails(self.proofs)


class _Aimed(Round):
    """A round that learns a check's calls from a clean run."""

    def take(self, session: Session, needs: Needs, spec: CheckSpec, slots: Sequence[RankSlot]) -> None:
        proof = unless_runnable(needs, spec, slots)
        if proof is None:
            check = Range(session, spec, slots_for(spec, slots))
            clean = check.clean()
            proof = unless_passed(spec, [each.result for each in clean])
            if proof is None:
                self.aim(check, clean)
                return
        self.record(proof)

    @abstractmethod
    def aim(self, check: Range, clean: Sequence[Ending]) -> None: ...

    def record(self, proof: Proof) -> None:
        self.proofs.append(proof)
        self.terminal.line(TAGS[proof.status], f" {proof.spec.id}  ({proof.reason})")

    def show(self, each: Step | Shot, bad: bool) -> None:
        if bad or self.verbose:
            detail = f": {each.detail}" if each.detail else ""
            self.terminal.line((f"    {each.fate:<12}", "red" if bad else "dim"), each.what, detail)


class Walk(_Aimed):
    def __init__(self, terminal: Terminal, verbose: bool) -> None:
        super().__init__(terminal, verbose)
        self._fates = Counter[str]()

    def aim(self, check: Range, clean: Sequence[Ending]) -> None:
        steps = walk(check, clean)
        fates = Counter(step.fate for step in steps)
        self._fates.update(fates)
        summary = ", ".join(f"{count} {fate}" for fate, count in fates.items()) or "it calls no driver"
        tried = fates["named"] or fates["fell back"]
        self.record(Proof(check.spec, "failed" if fates["flawed"] else "proven" if tried else "unproven", summary))
        for step in steps:
            self.show(step, step.fate == "flawed")

    def conclude(self) -> str | None:
        checks, fates = Counter(proof.status for proof in self.proofs), self._fates
        self.terminal.line(
            f"walk: proven={checks['proven']} failed={checks['failed']} unproven={checks['unproven']} | faults "
            f"named={fates['named']} fell_back={fates['fell back']} unreached={fates['unreached']} "
            f"flawed={fates['flawed']}"
        )
        if checks["failed"]:
            return f"{checks['failed']} check(s) did not end cleanly"
        return None if checks["proven"] else "no check could be walked here"


class Sweep(_Aimed):
    def __init__(self, terminal: Terminal, verbose: bool) -> None:
        super().__init__(terminal, verbose)
        self._shots: list[Shot] = []

    def aim(self, check: Range, clean: Sequence[Ending]) -> None:
        shots = sweep(check, clean)
        self._shots += shots
        caught, count = _tally(shots)
        if not count:
            self.record(Proof(check.spec, "unproven", "it moves no data of its own, and doesn't wait"))
        else:
            self.record(Proof(check.spec, "proven" if caught == count else "partly", f"caught {caught} of {count}"))
        for shot in shots:
            self.show(shot, shot.fate == "survived")

    def conclude(self) -> str | None:
        data, waits = ([shot for shot in self._shots if shot.kind == kind] for kind in ("data", "wait"))
        void = sum(shot.fate == "void" for shot in self._shots)
        self.terminal.line(
            f"sweep: data faults caught {_share(data)} | missing waits caught {_share(waits)} | void={void}"
        )
        caught, count = _tally(data)
        if failed := sum(proof.status == "failed" for proof in self.proofs):
            return f"{failed} check(s) could not be swept"
        if not count:
            return "no check moved data here"
        return None if caught >= LEAST_SHARE * count else f"less than {LEAST_SHARE:.0%} of the data faults were caught"


def _tally(shots: Sequence[Shot]) -> tuple[int, int]:
    return sum(shot.fate == "caught" for shot in shots), sum(shot.fate != "void" for shot in shots)


def _share(shots: Sequence[Shot]) -> str:
    caught, count = _tally(shots)
    return f"{caught} of {count}" + (f" ({1000 * caught // count / 10}%)" if count else "")
