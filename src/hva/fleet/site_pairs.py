"""Runs a site's check of two ranks across a fleet, and finds the ranks that it fails for.

The ranks of a rail form a ring, so each runs the check once in each role, with two different partners.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence

from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.fleet.place import ports_of, rail_at
from hva.gate.judge import reduce_outcomes
from hva.gate.plan import Step
from hva.model.facts import RankSlot
from hva.model.parts import Part, one_of
from hva.model.result import Result
from hva.runner.execute import Executor
from hva.runner.jobs import Runs, run_groups
from hva.runner.report import UNEXPLAINED
from hva.runner.state import Layout

Pair = tuple[RankSlot, RankSlot]
Outcomes = Mapping[Pair, Sequence[Result]]

# How many rounds may follow the ring. Failures that are still unexplained then name both their ranks.
_RETEST_ROUNDS = 4


def run_site_pairs(executor: Executor, step: Step, unfit: Collection[RankSlot]) -> Runs:
    """Returns each slot's result. A rank whose partner is at fault passes. `unfit` are those whose port is bad."""
    layout, spec = executor.state.layout, replace(step.spec, group="pair")
    outcomes: dict[Pair, Sequence[Result]] = {}

    def run(pairs: Sequence[Pair]) -> None:
        for _ in range(layout.settings.repeat):
            pairs = [pair for pair in pairs if not _failed(outcomes.get(pair, ()))]
            results = run_groups(executor.session, spec, pairs)
            for pair in pairs:
                outcomes[pair] = [results[slot] for slot in pair]
                executor.tally.add({slot: results[slot] for slot in pair}, paired=True)

    rails = _rails(layout, step, unfit if "nic" in spec.parts else ())
    for pairs in _ring_rounds(rails):
        run(pairs)
    for _ in range(_RETEST_ROUNDS):
        run([pair for rail in rails for pair in _retests(rail, outcomes)])
    lost = executor.session.lost
    alive = {pair: results for pair, results in outcomes.items() if not any(slot.host in lost for slot in pair)}
    results = _judge(layout, step, alive)
    unpaired = {slot: Result("na", "no healthy partner was found for it", slot.rank) for slot in step.slots}
    return Runs(unpaired | results, 0, 0)


def _rails(layout: Layout, step: Step, unfit: Collection[RankSlot]) -> list[list[RankSlot]]:
    """Divides the slots into those that may be partners: by rail, or without a NIC by their place on their host."""
    slots = [slot for slot in step.slots if slot not in unfit]
    rails: dict[object, list[RankSlot]] = {}
    if "nic" in step.spec.parts:
        for port, slot in ports_of(layout, slots, (), {}).items():
            rails.setdefault(port.rail, []).append(slot)
    else:
        for slot in slots:
            rails.setdefault(len(layout.facts) > 1 and slot.worker_index, []).append(slot)
    return [rail for rail in rails.values() if len(rail) > 1]


def _ring_rounds(rails: Iterable[Sequence[RankSlot]]) -> list[list[Pair]]:
    rounds: list[list[Pair]] = [[], [], []]
    for rail in rails:
        for index, slot in enumerate(rail):
            closes_an_odd_ring = len(rail) % 2 and index == len(rail) - 1
            rounds[2 if closes_an_odd_ring else index % 2].append((slot, rail[(index + 1) % len(rail)]))
    return rounds


def _retests(rail: Sequence[RankSlot], outcomes: Outcomes) -> list[Pair]:
    """Gives each rank of an unexplained failure the same role again, with a partner that has passed."""
    members, culprits = set(rail), _culprits(outcomes)
    own = {pair: _failed(results) for pair, results in outcomes.items() if pair[0] in members}
    cleared = {(slot, role) for pair, failed in own.items() if not failed for role, slot in enumerate(pair)}
    suspects = {
        slot: role
        for pair, failed in own.items()
        if failed and culprits.keys().isdisjoint(pair)
        for role, slot in enumerate(pair)
        if (slot, role) not in cleared
    }
    in_a_failure = {slot for pair, failed in own.items() if failed for slot in pair}
    free = [slot for slot in rail if slot not in culprits and ((slot, 0) in cleared or (slot, 1) in cleared)]
    free.sort(key=lambda slot: slot not in in_a_failure)
    pairs, busy = [], set[RankSlot]()
    for slot, role in suspects.items():
        candidates = ((other, slot) if role else (slot, other) for other in reversed(free) if other != slot)
        if pair := next((each for each in candidates if each not in outcomes and busy.isdisjoint(each)), None):
            pairs.append(pair)
            busy.update(pair)
            while free and free[-1] in busy:
                free.pop()
    return pairs


def _culprits(outcomes: Outcomes) -> dict[RankSlot, list[Pair]]:
    """Returns the ranks that never passed in a role, and failed in it with two partners that pass in theirs."""
    cleared = {(slot, role) for pair, each in outcomes.items() if not _failed(each) for role, slot in enumerate(pair)}
    failures: dict[RankSlot, list[Pair]] = {}
    for pair in (pair for pair, results in outcomes.items() if _failed(results)):
        for role, slot in enumerate(pair):
            if (slot, role) not in cleared and (pair[1 - role], 1 - role) in cleared:
                failures.setdefault(slot, []).append(pair)
    return {slot: pairs for slot, pairs in failures.items() if len({each for pair in pairs for each in pair}) > 2}


def _judge(layout: Layout, step: Step, outcomes: Outcomes) -> dict[RankSlot, Result]:
    results: dict[RankSlot, Result] = {}
    for pair, both in outcomes.items():
        for slot, result in zip(pair, both, strict=True) if not _failed(both) else ():
            earlier = results.get(slot, result)
            results[slot] = earlier if reduce_outcomes([earlier.outcome, result.outcome]) == earlier.outcome else result
    culprits = _culprits(outcomes)
    unexplained = (pair for pair, both in outcomes.items() if _failed(both) and culprits.keys().isdisjoint(pair))
    blamed = {frozenset(pair): pair for pair in unexplained}
    blamed |= {frozenset([slot]): pairs[0] for slot, pairs in culprits.items()}
    for slots, pair in blamed.items():
        failures = (result for result in outcomes[pair] if result.outcome == "fail")
        failure = min(failures, key=lambda result: result.failed_by == "partner")
        parts = {slot: _part_of(layout, step, slot) for slot in pair}
        summary = f"{step.spec.id} fails between {' and '.join(map(str, parts.values()))}: {failure.reason}"
        found = finding(
            UNEXPLAINED, one_of(dict.fromkeys(parts[slot] for slot in pair if slot in slots)), summary, "observed"
        )
        for slot, own in zip(pair, outcomes[pair], strict=True):
            if slot in slots:
                findings = (*failure.findings, found)
                results[slot] = replace(failure, rank=slot.rank, device=own.device, findings=findings)
    return results


def _part_of(layout: Layout, step: Step, slot: RankSlot) -> Part:
    facts = layout.facts[slot.host]
    port = rail_at(facts, slot) if "nic" in step.spec.parts else None
    return Part("nic", facts.name, str(port)) if port else Part("host", facts.name)


def _failed(results: Iterable[Result]) -> bool:
    return any(result.outcome == "fail" for result in results)
