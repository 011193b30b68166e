"""The groups of hosts that have run a collective together, and which hosts their outcomes convict. It is pure."""

from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from statistics import median
from typing import Literal, NamedTuple

from hva.measure.shortfalls import slow_below

Hosts = tuple[str, ...]
# A host is named once it has failed with so many separate sets of healthy partners.
CONFIRMATIONS = 3


class Outcome(NamedTuple):
    """What became of one group. `void` says nothing of its hosts, as when one of them was lost."""

    state: Literal["passed", "failed", "void"]
    # The bus bandwidth, if it was measured. Only rates of one `kind` are compared.
    rate: float | None = None
    kind: Hashable = None
    # The hosts that the failure seemed to come from. They are tested more, and never named for it.
    hints: frozenset[str] = frozenset()
    lost: frozenset[str] = frozenset()


@dataclass(eq=False)
class Trial:
    round: int
    hosts: Hosts
    outcome: Outcome
    # The usual rate of its siblings, if it is slower than they allow. Later rounds may change that.
    slower_than: float | None = None

    @property
    def failed(self) -> bool:
        return self.outcome.state == "failed"

    @property
    def good(self) -> bool:
        return not self.failed and self.slower_than is None

    def partners_of(self, host: str) -> set[str]:
        return set(self.hosts) - {host}


class Verdict(NamedTuple):
    rounds: int
    # The largest set that has passed together; empty if no two hosts have.
    passed: Hosts
    # Each named host, with the trials that convict it.
    bad: dict[str, list[Trial]]
    slow: dict[str, list[Trial]]
    # The hosts that are neither named, lost, nor in `passed`.
    undecided: Hosts
    # The smallest failure that no named host accounts for.
    unexplained: Trial | None


class Trials:
    """Every trial of one search."""

    def __init__(self, hosts: Sequence[str], sibling_share: float) -> None:
        self._share = sibling_share
        self.position = {host: number for number, host in enumerate(hosts)}
        self.rounds = 0
        self.all: list[Trial] = []
        self.lost: set[str] = set()
        self.of: dict[str, list[Trial]] = {host: [] for host in hosts}

    @property
    def alive(self) -> Hosts:
        return self.in_order(self.position)

    def in_order(self, hosts: Iterable[str]) -> Hosts:
        """Returns those that aren't lost, in the order of the fleet, where neighbours tend to share a switch."""
        return tuple(sorted(set(hosts) - self.lost, key=self.position.__getitem__))

    def add_round(self, groups: Sequence[Hosts], outcomes: Sequence[Outcome]) -> None:
        self.rounds += 1
        for hosts, outcome in zip(groups, outcomes, strict=True):
            self.lost |= outcome.lost
            if outcome.state != "void":
                self.all.append(trial := Trial(self.rounds, hosts, outcome))
                for host in hosts:
                    self.of[host].append(trial)
        self._judge_rates()

    def in_pairs(self, host: str) -> list[Trial]:
        return [trial for trial in self.of[host] if len(trial.hosts) == 2]

    def failed_with(self, host: str) -> set[str]:
        """Returns the partners with which it failed or was slow in a pair."""
        return {other for trial in self.in_pairs(host) if not trial.good for other in trial.partners_of(host)}

    def _judge_rates(self) -> None:
        """Marks the slow pairs. Bus bandwidth varies with a group's size, and only pairs have enough siblings.

        A host counts with its best pair, so that retests don't weigh. One slow host slows two, so the usual rate is
        the median of the faster half.
        """
        rated = [(each, rate) for each in self.all if len(each.hosts) == 2 and (rate := each.outcome.rate)]
        best: dict[Hashable, dict[str, float]] = {}
        for trial, rate in sorted(rated, key=lambda each: each[1]):
            best.setdefault(trial.outcome.kind, {}).update(dict.fromkeys(trial.hosts, rate))
        limits = {}
        for kind, rates in best.items():
            faster = sorted(rates.values())[len(rates) // 2 :]
            usual = median(faster)
            limits[kind] = usual, slow_below(usual, self._share, median(abs(rate - usual) for rate in faster))
        for trial, rate in rated:
            usual, limit = limits[trial.outcome.kind]
            trial.slower_than = usual if rate < limit else None

    def islands(self, passed: Collection[str]) -> list[Hosts]:
        """Returns the sets of hosts that pass with each other and are outside `passed`, as beyond a broken spine."""
        island_of: dict[str, frozenset[str]] = {}
        left_out = set(self.alive).difference(passed)
        for trial in (each for each in self.all if each.good and left_out.issuperset(each.hosts)):
            joined = frozenset(trial.hosts).union(*{island_of[host] for host in trial.hosts if host in island_of})
            island_of |= dict.fromkeys(joined, joined)
        return sorted(map(self.in_order, set(island_of.values())), key=lambda island: (-len(island), island))

    def verdict(self, passed: Hosts) -> Verdict:
        """Names the hosts outside `passed` that are surely at fault."""
        islands = self.islands(passed)
        inside = set(passed)
        last_pass = {host: max((each.round for each in self.of[host] if each.good), default=0) for host in inside}
        bad, slow = dict[str, list[Trial]](), dict[str, list[Trial]]()
        outside = [host for host in self.alive if host not in inside]
        for host in outside if passed else ():
            if self._may_be_cut_off(host, inside, islands):
                continue
            # A failure counts only if its partners worked afterwards: they or the fabric may have broken meanwhile.
            against = [
                trial
                for trial in self.of[host]
                if not trial.good
                and len(trial.hosts) <= len(passed)
                and all(last_pass.get(other, 0) > trial.round for other in trial.partners_of(host))
            ]
            ever_passed = any(trial.good for trial in self.in_pairs(host))
            needed = CONFIRMATIONS if ever_passed else min(CONFIRMATIONS, len(passed))
            if len(proof := _with_separate_partners(host, [each for each in against if each.failed])) >= needed:
                bad[host] = proof
            elif len(proof := _with_separate_partners(host, against)) >= needed and not ever_passed:
                slow[host] = [trial for trial in proof if not trial.failed]
        unexplained = (trial for trial in self.all if trial.failed and bad.keys().isdisjoint(trial.hosts))
        return Verdict(
            self.rounds,
            self.in_order(passed),
            bad,
            slow,
            tuple(host for host in outside if host not in bad and host not in slow),
            min(unexplained, key=lambda trial: (len(trial.hosts), -trial.round), default=None),
        )

    def _may_be_cut_off(self, host: str, passed: set[str], islands: Collection[Hosts]) -> bool:
        """Tells whether it may be healthy, and on the far side of a fault between the hosts."""
        works = [trial for trial in self.of[host] if trial.good and trial.round > 1]
        if works:
            return any(not trial.partners_of(host) <= passed for trial in works)
        failed_with = self.failed_with(host)
        return any(failed_with.isdisjoint(island) for island in islands)


def _with_separate_partners(host: str, trials: Sequence[Trial]) -> list[Trial]:
    """Returns trials that have no other host in common, so that no one partner can be behind two of them."""
    chosen, used = [], set[str]()
    for trial in sorted(trials, key=lambda each: (len(each.hosts), -each.round)):
        if used.isdisjoint(partners := trial.partners_of(host)):
            chosen.append(trial)
            used |= partners
    return chosen
