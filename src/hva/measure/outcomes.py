"""Tells how a check ended on each host and part of one report, and whose fault a failure is."""

from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple, get_args

from hva.gate.judge import is_known_failure
from hva.measure.by_part import RANK, Parts, whole_card
from hva.model.parts import Part
from hva.model.report import Entry
from hva.model.result import Finding, Origin, Result

# From best to worst. `blocked`: it failed, or was not run, through the fault of a partner or of another part.
# `known`: it failed as the policy expects.
State = Literal["pass", "na", "skip", "blocked", "known", "fail"]
_BADNESS = {state: number for number, state in enumerate(get_args(State))}


class PartOutcome(NamedTuple):
    state: State
    reason: str = ""
    origin: Origin = "machine"
    # The site accepts this failure for now. The part is as bad as without that.
    waived: bool = False

    @property
    def badness(self) -> tuple[int, bool]:
        return _BADNESS[self.state], not self.waived


class CheckOutcomes(NamedTuple):
    # The worst on each part. A check of a whole host, and each of ROCm's suite, has only the host.
    listed: dict[Part, PartOutcome]
    # That of the results which a fleet's report leaves out, if it does. It doesn't say which parts they are of.
    omitted: PartOutcome | None = None


def outcomes_of(parts: Parts, entry: Entry) -> CheckOutcomes:
    """Returns how a check of the report in `parts` ended. A part on which it did not run is not listed."""
    listed: dict[Part, PartOutcome] = {}
    allowed = entry.status == "fail" and entry.check_class == "known_failure" and not (entry.gate_fail or entry.waived)
    for part, outcome in _of_results(parts, entry) if results_tell_all(entry) else _of_ranks(parts, entry):
        if part not in listed or outcome.badness > listed[part].badness:
            listed[part] = outcome
    if allowed or is_known_failure(entry):
        listed = {part: each._replace(state="known") if each.state == "fail" else each for part, each in listed.items()}
    if not entry.omitted_results:
        return CheckOutcomes(listed)
    # Passes and partners' failures are left out alike, so the first are certain only if the second are unlikely.
    doubtful = any(result.failed_by == "partner" for result in entry.results)
    return CheckOutcomes(listed, PartOutcome("blocked" if doubtful else "pass"))


def results_tell_all(entry: Entry) -> bool:
    """Tells whether a check has results, and those have each failure that its `status` and `reduced_from` have."""
    if entry.status != "fail" or entry.synth == "missing":
        return bool(entry.results)
    failed = {str(result.rank) for result in entry.results if result.outcome == "fail"}
    return bool(failed) and all(rank in failed for rank, said in entry.reduced_from.items() if said == "fail")


def failed_ranks(entry: Entry, ranks: Iterable[int]) -> list[int]:
    """Goes by `reduced_from`. If that blames none for a failure, all that ran are suspects."""
    said = {rank: entry.reduced_from.get(str(rank)) for rank in ranks}
    if entry.status != "fail":
        return []
    if entry.synth == "missing" or not {None, "pass", "none", "skip", "na"}.issuperset(said.values()):
        return [rank for rank in said if said[rank] == "fail"]
    return [rank for rank in said if said[rank] == "pass"] or list(said)


def _of_ranks(parts: Parts, entry: Entry) -> Iterator[tuple[Part, PartOutcome]]:
    """Reads a report of ROCm's suite, which has a word for each rank."""
    by_rank = {int(rank): said for rank, said in entry.reduced_from.items() if RANK.fullmatch(rank)}
    if entry.status in ("pass", "fail") and not {"pass", "fail", "skip"} & set(by_rank.values()):
        by_rank = {node.rank: entry.status for node in parts.report.nodes}
    by_rank |= dict.fromkeys(failed_ranks(entry, by_rank), "fail")
    for rank, said in by_rank.items():
        for state in get_args(State):
            if state == said:
                yield parts.named(rank, ""), PartOutcome(state, "" if said == "pass" else entry.reason or "")


def _of_results(parts: Parts, entry: Entry) -> Iterator[tuple[Part, PartOutcome]]:
    blame = None
    for result in entry.results:
        part = parts.named(result.rank, result.device)
        if result.outcome == "fail":
            blame = blame or _Blame(parts, _findings_of(parts, entry))
            own = not result.failed_ports and _is_at_fault(parts, part, result, blame)
            failure = PartOutcome("fail", result.reason, result.origin, result.waived or entry.waived)
            yield part, failure if own else failure._replace(state="blocked")
            yield from ((Part("nic", part.host, port), failure) for port in result.failed_ports)
        elif result.outcome != "none":
            yield part, PartOutcome(result.outcome, result.reason, waived=result.waived)


def _findings_of(parts: Parts, entry: Entry) -> Iterator[Finding]:
    yield from (each for each in parts.report.findings if entry.id in each.checks)
    yield from (each for result in entry.results for each in result.findings)


class _Blame:
    """The hosts and cards that the errors among some findings name, waived or not."""

    def __init__(self, parts: Parts, findings: Iterable[Finding]) -> None:
        self._alone: set[Part] = set()
        self._by_host: dict[str, set[Part]] = {}
        for finding in (each for each in findings if each.is_error):
            named = [whole_card(parts.plain(part)) for part in finding.parts]
            self._alone.update(() if named[1:] else named)
            for part in filter(lambda part: part.host, named):
                self._by_host.setdefault(part.host, set()).add(part)

    def singles_out(self, part: Part) -> bool:
        return not self._alone.isdisjoint(map(whole_card, part.leaves))

    def clears(self, part: Part) -> bool:
        """Tells whether the findings name other hosts or other cards, and nothing else."""
        named = self._by_host.get(part.host, set())
        if not named or part.kind == "host":
            return bool(self._by_host) and not named
        return all(each.kind in ("gpu", "nic") for each in named) and named.isdisjoint(map(whole_card, part.leaves))


def _is_at_fault(parts: Parts, part: Part, failure: Result, of_the_check: _Blame) -> bool:
    """Goes by the diagnosis where there is one: the rank that sees a fault need not be the one that has it."""
    if of_the_check.singles_out(part):
        return True
    if failure.failed_by == "partner" or failure.symptom == "blocked":
        return False
    return not (_Blame(parts, failure.findings) if failure.group is None else of_the_check).clears(part)
