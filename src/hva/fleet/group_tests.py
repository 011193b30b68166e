"""Runs a collective check on groups of hosts, for a search."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from hva.fleet.host_trials import Hosts, Outcome
from hva.gate.plan import Step
from hva.gate.selection import time_limit
from hva.measure.shortfalls import receipt_of
from hva.model.facts import RankSlot
from hva.model.result import Result
from hva.model.spec import CheckSpec
from hva.runner.execute import Executor
from hva.runner.jobs import run_groups

Results = Mapping[RankSlot, Result]

# A group gets so many times as long as the slowest that passed, and time to start new workers.
_MARGIN, _SHORTEST_LIMIT_S = 4, 30.0
# The figures that a group's rate is read from, the first that it has.
_RATES = ("busbw", "all_gather.busbw")


def outcome_of(results: Results, lost: Collection[str]) -> Outcome:
    """Returns what a group's results, in the order of its ranks, say of its hosts."""
    slots = list(results)
    if gone := frozenset(slot.host for slot in slots if slot.host in lost):
        return Outcome("void", lost=gone)
    if failures := [result for result in results.values() if result.outcome == "fail"]:
        suspects = {member for result in failures for member in result.suspects if member < len(slots)}
        return Outcome("failed", hints=frozenset(slots[member].host for member in suspects))
    if any(result.outcome != "pass" for result in results.values()):
        return Outcome("void")
    for name in _RATES:
        # A slow group's curve ends at a smaller size, so the peak counts. A stand-in has no physical rate.
        curve = [each for result in results.values() for each in result.metrics if each.name == name]
        if curve and not (receipt := receipt_of(curve[0])).stand_in:
            shape = tuple(sorted(Counter(slot.host for slot in slots).values()))
            return Outcome("passed", max(each.median for each in curve), (name, receipt.model, shape))
    return Outcome("passed")


class GroupTests:
    """The runs of one check in one search."""

    def __init__(self, executor: Executor, step: Step) -> None:
        self._executor, self._spec, self._rounds = executor, step.spec, 1
        self._slots: dict[str, list[RankSlot]] = {}
        for slot in step.decisions:
            self._slots.setdefault(slot.host, []).append(slot)
        # The longest time that a group took to pass, by its size.
        self._took_s: dict[int, float] = {}
        # The latest failure of each group.
        self.failures: dict[Hosts, Results] = {}

    def run_round(self, groups: Sequence[Hosts]) -> list[Outcome]:
        """Runs the groups side by side. Under `--repeat`, a group's first failure stands."""
        session = self._executor.session
        self._rounds += 1
        self._executor.announce(f"round {self._rounds} of the search with {self._spec.id}")
        spec = self.hurried(max(map(len, groups)))
        outcomes, due = dict[Hosts, Outcome](), list(groups)
        for _ in range(session.settings.repeat):
            members = [tuple(slot for host in group for slot in self._slots[host]) for group in due]
            results = run_groups(session, spec, members)
            for group, slots in zip(due, members, strict=True):
                outcomes[group] = self.note(group, {slot: results[slot] for slot in slots})
            due = [group for group in due if outcomes[group].state == "passed"]
        return [outcomes[group] for group in groups]

    def note(self, group: Hosts, results: Results) -> Outcome:
        outcome = outcome_of(results, self._executor.session.lost)
        if outcome.state == "failed":
            self.failures[group] = results
        elif outcome.state == "passed":
            took_s = max(result.duration_ms for result in results.values()) / 1000
            self._took_s[len(group)] = max(took_s, self._took_s.get(len(group), 0))
        return outcome

    def hurried(self, size: int, times: float = 1) -> CheckSpec:
        """Returns the check with the time limit for groups of this size, since a hang waits it out in every round.

        It is shortened only once a group of at least that size has passed.
        """
        settings = self._executor.session.settings
        whole_s = time_limit(self._spec, settings)
        limit_s = time_limit(self._spec, replace(settings, hosts=settings.hosts[:size]))
        if larger := [each for each in self._took_s if each >= size]:
            shortest_s = _SHORTEST_LIMIT_S * settings.config.timeout_scale
            limit_s = min(limit_s, times * max(_MARGIN * self._took_s[min(larger)], shortest_s))
        return replace(self._spec, timeout_s=self._spec.timeout_s * limit_s / whole_s)
