"""Whether few rounds find the hosts that fail or slow a collective: the real search, over simulated outcomes."""

import random
import time
from collections.abc import Callable, Collection, Iterator, Sequence

from benchmarks.timing import figure
from hva.fleet.host_search import HostSearch
from hva.fleet.host_trials import Hosts, Outcome, Verdict
from hva.model.settings import Config

HOSTS = [f"node{number}" for number in range(1024)]
SEEDS, NOISE, SLOW_SHARES = 10, 0.03, (0.3, 0.65)
PLACEMENTS: tuple[Callable[[random.Random], Sequence[str]], ...] = (
    lambda rng: rng.sample(HOSTS, 3),
    lambda rng: HOSTS[rng.randrange(len(HOSTS) - 2) :][:3],
    lambda rng: HOSTS[rng.randrange(len(HOSTS) - 4) :: 2][:3],
    lambda rng: rng.sample([*HOSTS[:3], *HOSTS[-3:]], 3),
)


def figures() -> Iterator[str]:
    for bad, slow in ((3, 0), (2, 1), (1, 2), (0, 3)):
        runs = [_run(bad, place, random.Random(seed)) for place in PLACEMENTS for seed in range(SEEDS)]
        rounds, wrong, seconds = zip(*runs, strict=True)
        what = f"{len(HOSTS)} hosts, {bad} bad and {slow} slow"
        yield figure(f"{what}: rounds, most of {len(runs)} runs", max(rounds), "", at_most=12)
        yield figure(f"{what}: hosts missed, wrongly named or left out", sum(wrong), "", at_most=0)
        yield figure(f"{what}: CPU time, most", max(seconds), "s", at_most=1)


def _run(bad_count: int, place: Callable[[random.Random], Sequence[str]], rng: random.Random) -> tuple[int, int, float]:
    """As a run does it: a search with a check that fails, and then one with the check that measures, on the rest."""
    culprits = rng.sample(place(rng), 3)
    bad, shares = set(culprits[:bad_count]), {host: rng.uniform(*SLOW_SHARES) for host in culprits[bad_count:]}

    def checked(group: Hosts) -> Outcome:
        return Outcome("passed" if bad.isdisjoint(group) else "failed")

    def measured(group: Hosts) -> Outcome:
        usual = 300 + 360 / len(group)
        return Outcome("passed", usual * min(shares.get(host, 1) for host in group) * rng.gauss(1, NOISE))

    started = time.process_time()
    first = _search(HOSTS, checked)
    second = _search(first.passed, measured) if shares else None
    seconds = time.process_time() - started
    wrong = bad ^ {*first.bad} | {*shares} ^ {*(second.slow if second else ())}
    wrong |= {*(second or first).passed} ^ ({*HOSTS} - {*culprits})
    return first.rounds + (second.rounds if second else 0), len(wrong), seconds


def _search(hosts: Collection[str], outcome: Callable[[Hosts], Outcome]) -> Verdict:
    search = HostSearch(list(hosts), lambda groups: list(map(outcome, groups)), Config().sibling_share)
    return search.run(outcome(tuple(hosts)))
