"""Whether a sweep's rounds stay few as the fleet grows: the real planner and blame, over simulated outcomes."""

import random
import time
from collections.abc import Iterator

from benchmarks.timing import figure
from hva.fleet.findings import path_attributions
from hva.fleet.matrix import Port
from hva.fleet.planner import PairSchedule, Side

NICS, LEAF, BAD_SHARE, SEEDS = 8, 32, 0.02, 3
WORKS, LOST = Side("works", ()), Side("lost")


def figures() -> Iterator[str]:
    for hosts, grouped in ((64, False), (512, False), (4096, False), (4096, True)):
        rounds, seconds, wrong = zip(*(_sweep(hosts, grouped, seed) for seed in range(SEEDS)), strict=True)
        what = f"{hosts} hosts of {NICS} NICs, {BAD_SHARE:.0%} bad{', --groups' * grouped}"
        yield figure(f"{what}: rounds, most of {SEEDS} seeds", max(rounds), "", at_most=6)
        yield figure(f"{what}: CPU time to plan and blame", max(seconds), "s", at_most=10)
        yield figure(f"{what}: ports missed or wrongly blamed", sum(wrong), "", at_most=0)


def _sweep(hosts: int, grouped: bool, seed: int) -> tuple[int, float, int]:
    """Half of the bad ports are those of whole hosts. The others fail in one direction, or in both."""
    rng = random.Random(seed)
    ports = [
        Port(f"node{host}", f"mlx5_{nic}", f"mlx5_{nic}", f"leaf{host // LEAF}" * grouped, str(nic))
        for host in range(hosts)
        for nic in range(NICS)
    ]
    dead_hosts = {f"node{host}" for host in rng.sample(range(hosts), round(hosts * BAD_SHARE / 2))}
    dead = {port for port in ports if port.host in dead_hosts}
    others = rng.sample([port for port in ports if port not in dead], round(len(ports) * BAD_SHARE) - len(dead))
    mute, deaf = dead.union(others[::3], others[1::3]), dead.union(others[::3], others[2::3])

    started = time.process_time()
    sweep = PairSchedule(ports, seed=seed)
    for pairs in sweep.rounds():
        for one, other in pairs:
            forth, back = one in mute or other in deaf, other in mute or one in deaf
            sweep.record((one, other), (LOST if forth else WORKS, LOST if back else WORKS))
    blamed = {port for each in path_attributions(sweep.matrix, {}) for port in each.ports}
    return sweep.round_count, time.process_time() - started, len(blamed ^ (mute | deaf))
