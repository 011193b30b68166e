"""Searches among made-up hosts."""

import random

from hva.fleet.host_search import HostSearch, most_rounds
from hva.fleet.host_trials import Outcome
from hva.model.settings import Config


def names(count):
    return [f"n{number}" for number in range(count)]


def searched(hosts, outcome):
    """`outcome(group, round)` is an Outcome, or whether the group passes. Checks what every search must keep to."""
    rounds, passes, lost = [], [], set()

    def run_round(groups):
        rounds.append(groups)
        members = [host for group in groups for host in group]
        assert len(members) == len(set(members))
        assert lost.isdisjoint(members)
        outcomes = [outcome(set(group), len(rounds)) for group in groups]
        outcomes = [each if isinstance(each, Outcome) else Outcome("passed" if each else "failed") for each in outcomes]
        passes.extend(set(group) for group, each in zip(groups, outcomes, strict=True) if each.state == "passed")
        lost.update(*(each.lost for each in outcomes))
        return outcomes

    verdict = HostSearch(hosts, run_round, Config().sibling_share).run(*run_round([tuple(hosts)]))
    assert verdict.rounds == len(rounds) <= most_rounds(len(hosts))
    assert not verdict.passed or any(set(verdict.passed) == group - lost for group in passes)
    assert sorted([*verdict.passed, *verdict.bad, *verdict.slow, *verdict.undecided, *lost]) == sorted(hosts)
    return verdict


def at_rates(shares, bad=(), noise=0.0, seed=0):
    """A group runs at its slowest host's share of a rate that falls with the group's size."""
    rng = random.Random(seed)

    def outcome(group, _):
        if not group.isdisjoint(bad):
            return Outcome("failed")
        usual = 300 + 360 / len(group)
        return Outcome("passed", usual * min(shares.get(host, 1) for host in group) * rng.gauss(1, noise))

    return outcome
