"""Finds the hosts that fail or slow a collective, by running disjoint groups side by side. It is pure.

Pairs show most faults, in a few rounds whatever the fleet's size. If the hosts that passed in pairs still fail as a
whole, groups are joined two by two into the largest that pass, and those that are left over are halved.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence
from itertools import combinations, pairwise

from hva.fleet.host_trials import CONFIRMATIONS, Hosts, Outcome, Trial, Trials, Verdict

RunRound = Callable[[Sequence[Hosts]], Sequence[Outcome]]

# A host that has both failed and passed is trusted again after so many passes in a row.
_PASSES_TO_CLEAR = 4
# Across a broken spine each retest puts another host in doubt, so those retests end after so many rounds.
_ROUNDS_OF_DOUBT = 8
# Joining ends after so many rounds in a row in which no two groups passed together.
_BARREN_ROUNDS = 3
# So few hosts try all their pairs: two or three can't show the usual rate, nor that no pair passes.
_FEW_HOSTS = 5
# The largest islands that a suspect is tried with. If there are more, it isn't named.
_MOST_ISLANDS = 3
# The rounds that are kept for running the last set together.
_CLOSING_ROUNDS = 3


def most_rounds(hosts: int) -> int:
    """Returns the rounds after which a search ends, whatever it has found."""
    return 16 + 5 * (hosts - 1).bit_length()


class HostSearch:
    """One search. `run_round` runs disjoint groups at once, and returns the outcome of each."""

    def __init__(self, hosts: Sequence[str], run_round: RunRound, sibling_share: float) -> None:
        self._run_round, self._trials = run_round, Trials(hosts, sibling_share)
        self._most = most_rounds(len(hosts))
        self._hinted: frozenset[str] = frozenset()
        self._passed: Hosts = ()

    @property
    def verdict(self) -> Verdict:
        """Returns what is sure so far, also of a search that was cut short."""
        return self._trials.verdict(self._passed)

    def run(self, first: Outcome) -> Verdict:
        """Searches as far as is needed. `first` is the outcome of all hosts together, which is the first round."""
        trials = self._trials
        trials.add_round([trials.alive], [first])
        whole = trials.all[0] if trials.all else self._together(trials.alive)
        if whole and not whole.failed:
            self._passed = whole.hosts
        if whole is None or len(whole.hosts) <= 2 or not (whole.failed or whole.outcome.rate):
            return self.verdict
        if 2 * len(whole.outcome.hints) < len(whole.hosts):
            self._hinted = whole.outcome.hints
        hosts = trials.alive
        few = whole.outcome.rate and len(hosts) <= _FEW_HOSTS
        self._meet(combinations(hosts, 2) if few else zip(hosts[::2], hosts[1::2], strict=False))
        self._confirm()
        if (cleared := self._cleared()) != self._passed:
            self._passed = ()
            if self._close_with(cleared):
                self._widen([])
            elif cleared:
                largest, *others = sorted(self._join([(host,) for host in cleared]), key=len, reverse=True)
                if len(largest) > 1:
                    self._passed = largest
                    self._widen(others)
        return self.verdict

    def _has_time(self) -> bool:
        return self._trials.rounds < self._most - _CLOSING_ROUNDS

    def _run(self, groups: Iterable[Iterable[str]]) -> dict[Hosts, Trial]:
        """Runs a round. Returns the trial of each group that has one."""
        trials = self._trials
        whole = [group for group in map(trials.in_order, groups) if len(group) > 1]
        before = len(trials.all)
        if whole and trials.rounds < self._most:
            trials.add_round(whole, self._run_round(whole))
        return {trial.hosts: trial for trial in trials.all[before:]}

    def _together(self, hosts: Iterable[str]) -> Trial | None:
        """Runs one group, and again without each host that is lost meanwhile."""
        group = self._trials.in_order(hosts)
        while not (trial := self._run([group]).get(group)) and (left := self._trials.in_order(group)) != group:
            group = left
        return trial

    def _close_with(self, hosts: Iterable[str]) -> bool:
        """Runs a set together, and makes it the answer if it passes."""
        if (trial := self._together(hosts)) and not trial.failed:
            self._passed = trial.hosts
            return True
        return False

    def _meet(self, pairs: Iterable[tuple[str, str]]) -> None:
        """Runs those of the pairs that haven't met, in as many rounds as that takes."""
        waiting = [pair for pair in pairs if pair[1] not in self._met(pair[0])]
        while waiting and self._has_time():
            now, later, busy = [], [], set[str]()
            for pair in waiting:
                if busy.isdisjoint(pair):
                    now.append(pair)
                    busy.update(pair)
                else:
                    later.append(pair)
            self._run(now)
            waiting = later

    def _met(self, host: str) -> set[str]:
        return {other for trial in self._trials.in_pairs(host) for other in trial.partners_of(host)}

    def _works(self, host: str) -> bool:
        return any(trial.good for trial in self._trials.in_pairs(host))

    def _is_accused(self, host: str, working: set[str]) -> bool:
        """Tells whether enough partners that work with others have failed with it. One fast pair clears a slow host."""
        trials = self._trials
        if host not in working:
            return len(trials.failed_with(host) & working) >= CONFIRMATIONS
        # Across a broken spine every host fails with some that work, so these must have failed with no other.
        against = {other for each in trials.in_pairs(host) if each.failed for other in each.partners_of(host)}
        return sum(trials.failed_with(other) & working == {host} for other in against & working) >= CONFIRMATIONS

    def _cleared(self) -> Hosts:
        working = set(filter(self._works, self._trials.alive))
        return self._trials.in_order(host for host in working if not self._is_accused(host, working))

    def _is_in_doubt(self, host: str, cleared: set[str]) -> bool:
        """Tells whether it has a failure that its partner doesn't account for, and too few passes since."""
        pairs = self._trials.in_pairs(host)
        if host in self._hinted and len(pairs) < _PASSES_TO_CLEAR:
            return True
        return any(each.failed and cleared.issuperset(each.hosts) for each in pairs[-_PASSES_TO_CLEAR:])

    def _confirm(self) -> None:
        """Pairs each suspect with healthy partners until it is cleared or accused, and then the accused in turn.

        Hosts that fail with all others and pass with each other are cut off, and not bad.
        """
        trials, barren = self._trials, 0
        for number in range(self._most // 3):
            working, cleared = set(filter(self._works, trials.alive)), set(self._cleared())
            doubted = {host for host in cleared if number < _ROUNDS_OF_DOUBT and self._is_in_doubt(host, cleared)}
            unproven = [host for host in trials.alive if host not in working and not self._is_accused(host, working)]
            suspects = sorted([*unproven, *trials.in_order(doubted)], key=lambda host: len(self._met(host) & cleared))
            pairs = self._with_partners(suspects, trials.in_order(cleared - doubted))
            paired = {host for pair in pairs for host in pair}
            pairs += self._with_each_other([host for host in trials.in_order(suspects) if host not in paired])
            barren = 0 if working or len(trials.position) <= _FEW_HOSTS else barren + 1
            if not pairs or barren > _BARREN_ROUNDS or not self._has_time():
                break
            self._run(pairs)
        if cleared := set(self._cleared()):
            self._meet(pairwise(host for host in trials.alive if host not in cleared and not self._works(host)))

    def _with_partners(self, suspects: Iterable[str], partners: Hosts) -> list[tuple[str, str]]:
        """Gives each suspect the nearest free partner that it hasn't met, from its two sides in turn."""
        position, free, pairs = self._trials.position, list(partners), []
        for host in suspects:
            met, at = self._met(host), bisect_left(free, position[host], key=position.__getitem__)
            sides = range(at - 1, -1, -1), range(at, len(free))
            places = (place for side in (sides if len(met) % 2 else sides[::-1]) for place in side)
            if (place := next((place for place in places if free[place] not in met), None)) is not None:
                pairs.append((host, free.pop(place)))
        return pairs

    def _with_each_other(self, hosts: list[str]) -> list[tuple[str, str]]:
        """Pairs suspects for which no healthy partner is free: two that pass become healthy partners."""
        pairs = []
        while hosts:
            met = self._met(host := hosts.pop(0))
            if other := next((other for other in hosts if other not in met), None):
                hosts.remove(other)
                pairs.append((host, other))
        return pairs

    def _widen(self, blocks: Sequence[Hosts]) -> None:
        """Adds to the set that passed what can be saved of these blocks, and of the hosts that are still undecided."""
        trials, largest, since = self._trials, self._passed, self._trials.rounds
        inside, in_blocks = set(largest), {host for block in blocks for host in block}
        singles = [
            (host,)
            for host in self.verdict.undecided
            if host not in in_blocks and len(trials.failed_with(host) & inside) < CONFIRMATIONS
        ]
        returned = self._narrow([*blocks, *singles], largest)
        islands = trials.islands({*largest, *returned})
        unproven = [host for host in trials.alive if not self._works(host) and host not in returned]
        for island in islands if len(islands) <= _MOST_ISLANDS else ():
            if self._has_time():
                self._run(
                    self._with_partners((host for host in unproven if self._met(host).isdisjoint(island)), island)
                )
        # The set runs last, to show that its hosts still worked when others failed with them.
        if (trials.rounds > since or blocks) and not (returned and self._close_with([*largest, *returned])):
            self._close_with(largest)

    def _join(self, blocks: list[Hosts]) -> list[Hosts]:
        """Joins blocks of hosts two by two while they pass together. Returns the blocks that are left."""
        trials, barren, tried = self._trials, 0, set[Hosts]()
        # Halving what is left over takes rounds too.
        last_round = self._most - _CLOSING_ROUNDS - len(blocks).bit_length()
        while barren < _BARREN_ROUNDS and trials.rounds < last_round:
            if not (joins := self._joins(blocks, tried)):
                break
            done = self._run(joins)
            tried.update(joins)
            joined = [hosts for hosts, trial in done.items() if not trial.failed]
            taken = {host for block in joined for host in block}
            blocks = [*joined, *(trials.in_order(block) for block in blocks if block[0] not in taken)]
            blocks = sorted(filter(None, blocks), key=lambda block: trials.position[block[0]])
            barren = 0 if joined else barren + 1
        return blocks or [()]

    def _joins(self, blocks: Sequence[Hosts], tried: set[Hosts]) -> list[Hosts]:
        """Pairs each block with the next free one. Those whose hosts have failed together are the last choice."""
        block_of = {host: number for number, block in enumerate(blocks) for host in block}
        failures = (trial.hosts for trial in self._trials.all if trial.failed)
        at_odds = {frozenset(block_of.get(host) for host in hosts) for hosts in failures}
        joins, free = [], list(range(len(blocks)))
        for avoided in (at_odds, set()):
            waiting, free = free, []
            while waiting:
                one = waiting.pop(0)
                for other in (other for other in waiting if frozenset((one, other)) not in avoided):
                    if (both := self._trials.in_order(blocks[one] + blocks[other])) not in tried:
                        joins.append(both)
                        waiting.remove(other)
                        break
                else:
                    free.append(one)
        return joins

    def _narrow(self, blocks: Sequence[Hosts], healthy: Hosts) -> list[str]:
        """Halves the blocks, and fills each half up with healthy hosts to the size at which its block failed.

        Returns the hosts of the halves that passed. Where both halves fail, no one host is the cause.
        """
        sized = ((block, self._failing_size(block, len(healthy))) for block in blocks)
        waiting = [(block, size) for block, size in sized if size <= len(healthy)]
        returned, failures, spare = list[str](), dict[Hosts, int](), list(healthy)
        while waiting and self._has_time():
            spare = [host for host in spare if host not in self._trials.lost]
            groups, later, used = dict[Hosts, Hosts](), [], 0
            for block, size in waiting:
                halves = _halves(block)
                if used + size * len(halves) - len(block) > len(spare):
                    later += [(block, size)] if groups else []
                    continue
                for half in halves:
                    groups[half] = self._trials.in_order([*half, *spare[used : used + size - len(half)]])
                    used += size - len(half)
            done, spare = self._run(groups.values()), spare[used:] + spare[:used]
            for block, size in waiting:
                ran = {half: done[groups[half]] for half in _halves(block) if groups.get(half) in done}
                returned += [host for half, trial in ran.items() if trial.good for host in half]
                if len(failed := [half for half, trial in ran.items() if not trial.good]) == 1:
                    failures[failed[0]] = failures.get(failed[0], 0) + 1
                    later += [(failed[0], size)] if failures[failed[0]] < CONFIRMATIONS else []
            waiting = later
        return returned

    def _failing_size(self, block: Hosts, healthy: int) -> int:
        """Returns the size of the smallest group, larger than the block, in which a host of it has failed.

        A small block that has met only large ones gets a size at which the healthy hosts make separate groups.
        """
        trials = (trial for host in block for trial in self._trials.of[host] if not trial.good)
        sizes = (size for trial in trials if (size := len(trial.hosts)) > len(block))
        size, share = min(sizes, default=len(self._trials.position)), healthy // (CONFIRMATIONS + 2)
        return min(size, share) if len(block) < share else size


def _halves(block: Hosts) -> list[Hosts]:
    return [half for half in (block[: len(block) // 2], block[len(block) // 2 :]) if half]
