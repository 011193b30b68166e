"""What `hva history` costs on a year of weekly reports, and how often it is wrong about a loss of speed.

The reports are those of real runs on the simulator, scaled up to hosts of 8 GPUs and 8 NICs.
`python -m benchmarks.history HOSTS` sets how many hosts have reports of their own; 512 take 8 GB of disk.
"""

import json
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from msgspec.structs import replace

from benchmarks.timing import HVA, figure
from hva.files.saved import read_report
from hva.fleet.report import shortened
from hva.history.digest import Digest, Quantity, Readings
from hva.history.ledger import Ledger
from hva.history.study import history_of
from hva.measure.perf_keys import with_perf
from hva.model.environment import GpuDevice, RdmaDevice
from hva.model.fleet import BANDWIDTH, HOST_MEMORY_CHECK, Fleet
from hva.model.inventory import Card, HostInventory
from hva.model.metric import Metric, Receipt
from hva.model.parts import Part
from hva.model.report import Entry, Node, Report
from hva.model.result import Result
from support.histories import bad, monday, port

HOSTS, WEEKS, CARDS = 512, 52, 8
OWN_REPORTS = 32
# What a week's report has in place of these.
A_TIME, A_FIGURE = "the time", 48.484848
# The metrics that a rank has in a whole run of `--kind perf` without its NIC.
ALL_METRICS = 80
# Noise: a part's deviation lies within a factor of two of the usual one, and one run in so many is up to 30% slow.
SERIES_A_CARD, ONE_BAD_RUN_IN, TRIALS, DECLINES = 4, 200, 10, 20

# Writes the CPU time and the peak memory of hva and its readers. Each reader counts as the largest, with shared pages.
MEASURED = """
import os, resource, sys
from hva.cli import main
log, readers = sys.argv.pop(1), []
os.register_at_fork(before=lambda: readers.append(1))
code = main()
own, others = map(resource.getrusage, (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
print(sum(own[:2] + others[:2]), own.ru_maxrss + len(readers) * others.ru_maxrss, file=open(log, "w"))
sys.exit(code)
"""


class Cost(NamedTuple):
    gigabytes: float
    wall_s: float
    cpu_s: float
    megabytes: float


def figures(own_reports: int = OWN_REPORTS) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as name:
        run = partial(_simulated, Path(name) / "report.json")
        standard, copies = run(), run("--kind", "perf", "--filter", "pinned_copies_cross_both_ways_at_once")
    sample = next(metric for entry in copies.tests for result in entry.results for metric in result.metrics)

    def fleet(hosts: int, metrics: int, weeks: int = WEEKS) -> Cost:
        return _cost([_fleet(standard, hosts, sample, metrics)], weeks)

    yield from _lines(f"a year of hva fleet, {HOSTS} hosts", fleet(HOSTS, 0), targets=True)
    whole = fleet(HOSTS, 4)
    yield from _lines("the same with 4 figures a GPU and 1 a port", whole, targets=True)
    for what, quarter in (("hosts", fleet(HOSTS // 4, 4)), ("weeks", fleet(HOSTS, 4, WEEKS // 4))):
        yield figure(f"  CPU time over that for a quarter of the {what}", whole.cpu_s / quarter.cpu_s, "x", at_most=5)
    few = fleet(16, ALL_METRICS)
    yield from _lines(f"a year of 16 hosts with {ALL_METRICS} figures a GPU, as without a filter", few)
    own = _cost([_own(standard, number) for number in range(own_reports)], WEEKS)
    yield from _lines(f"a year of {own_reports} hosts, each with its own reports", own, targets=own_reports == HOSTS)
    yield from _errors(0.01, at_most=0.5, at_least=95)
    yield from _errors(0.02)


def _lines(what: str, cost: Cost, targets: bool = False) -> Iterator[str]:
    yield figure(f"{what}: size", cost.gigabytes, "GB")
    yield figure("  from start to page", cost.wall_s, "s", at_most=30 if targets else None)
    yield figure("  CPU time", cost.cpu_s, "s")
    yield figure("  peak memory", cost.megabytes, "MB", at_most=500 if targets else None)


def _simulated(path: Path, *flags: str) -> Report:
    subprocess.run([HVA, "--backend", "sim-cuda", "--report", path, *flags], stdout=subprocess.DEVNULL, check=True)
    return read_report(str(path))


def _host(number: int) -> HostInventory:
    gpu = partial(Card, kind="gpu", model="NVIDIA H100 80GB HBM3", firmware="96.00.74.00.0D", driver="nvidia 570.86.15")
    nic = partial(
        Card, kind="nic", model="NVIDIA ConnectX-7 (MT_0000000834)", firmware="28.43.2566", driver="mlx5_core"
    )
    cards = []
    for n in range(CARDS):
        address, own = f"0000:{n + 1:x}8:00.0", number * CARDS + n
        uuid, guid = f"GPU-858f9850-c311-32d2-e476-{own:012x}", f"a088:c203:0000:{own:04x}"
        cards += [
            gpu(device=address, bdf=address, id=uuid, serial=f"16509{own:08}", counters={}),
            nic(device=f"mlx5_{n}", bdf=f"0000:{n + 1:x}9:00.0", id=guid, counters={"carrier_down_count": 1}),
        ]
    versions = {"bios": "2.4.4", "kernel": "6.8.0-52", "os": "Ubuntu 24.04", "driver": "570.86.15", "cuda": "12.8"}
    return HostInventory(chassis_serial=f"C{number:06}", boot_id=A_TIME, versions=versions, cards=tuple(cards))


def _nodes(real: Report, name: str, host: HostInventory, ranks: range) -> Iterator[Node]:
    gpus = (GpuDevice(ordinal=n, hip_ordinal=n, bdf=card.bdf, uuid=card.id) for n, card in enumerate(host.cards[::2]))
    nics = (RdmaDevice(device=card.device, bdf=card.bdf, node_guid=card.id) for card in host.cards[1::2])
    environment = replace(real.nodes[0].environment, gpu_devices=tuple(gpus), rdma_devices=tuple(nics))
    return (Node(name, rank, environment, replace(real.nodes[0].topology, gpu=rank % CARDS)) for rank in ranks)


def _own(real: Report, number: int) -> bytes:
    name, host = f"node{number:03}", _host(number)
    nodes = tuple(_nodes(real, name, host, range(1)))
    return replace(real, started=A_TIME, simulated=False, inventory={name: host}, nodes=nodes).to_json()


def _fleet(real: Report, hosts: int, sample: Metric, metrics: int) -> bytes:
    inventory, ranks = {f"node{number:03}": _host(number) for number in range(hosts)}, hosts * CARDS
    nodes = tuple(
        node
        for number, (name, host) in enumerate(inventory.items())
        for node in _nodes(real, name, host, range(number * CARDS, (number + 1) * CARDS))
    )

    def on_all_ranks(entry: Entry, result: Callable[[int], Result]) -> Entry:
        everywhere = replace(entry, reduced_from=dict.fromkeys(map(str, range(ranks)), "pass"))
        return shortened(with_perf(replace(everywhere, results=tuple(map(result, range(ranks))))), ranks)

    def plain(entry: Entry, rank: int) -> Result:
        return replace(entry.results[0], rank=rank, findings=())

    def measuring(names: Sequence[str], device: str, rank: int) -> Result:
        own = device.format(rank % CARDS)
        receipt = replace(sample.receipt or Receipt(), device=own, stand_in="")
        measured = (replace(sample, name=name, median=A_FIGURE, receipt=receipt) for name in names)
        return Result("pass", rank=rank, device=own, metrics=tuple(measured))

    tests = [on_all_ranks(each, partial(plain, each)) if each.results else each for each in real.tests]
    if metrics:
        names = [f"copy{number}" for number in range(metrics)]
        tests += [
            on_all_ranks(replace(real.tests[0], id="copies"), partial(measuring, names, "GPU {}")),
            on_all_ranks(replace(real.tests[0], id=HOST_MEMORY_CHECK), partial(measuring, [BANDWIDTH], "mlx5_{}")),
        ]
    rates = {name: {f"mlx5_{n}": A_FIGURE for n in range(CARDS)} for name in inventory if metrics}
    return replace(
        real,
        started=A_TIME,
        simulated=False,
        findings=(bad(port("node001")),),
        fleet=Fleet(hosts=hosts, ports=ranks, bandwidth=rates),
        inventory=inventory,
        nodes=nodes,
        tests=tuple(tests),
    ).to_json()


def _cost(patterns: Sequence[bytes], weeks: int) -> Cost:
    """Writes each report for every week, with its own time and figures, and runs the real command on them."""
    chance, size = random.Random(1), 0
    with tempfile.TemporaryDirectory() as name:
        reports, usage = Path(name) / "reports", Path(name) / "usage"
        reports.mkdir()
        for number, pattern in enumerate(patterns):
            first, *pieces = pattern.split(str(A_FIGURE).encode())
            for week in range(weeks):
                noisy = b"".join([first, *(b"%.4f%b" % (chance.gauss(48, 0.5), piece) for piece in pieces)])
                dated = noisy.replace(A_TIME.encode(), f"{monday(week):%Y-%m-%dT%H:%M:%SZ}".encode())
                size += (reports / f"{week}-{number}.json").write_bytes(dated)
        command = sys.executable, "-c", MEASURED, usage, "history", reports, "--json", "--html", Path(name) / "page"
        started = time.perf_counter()
        # A child's peak memory begins at its parent's, so a small process stands between.
        printed = subprocess.check_output(["sh", "-c", '"$@"; exit $?', "sh", *command])
        wall_s = time.perf_counter() - started
        cpu_s, kibibytes = map(float, usage.read_text().split())
    if len(json.loads(printed)["reports"]) != len(patterns) * weeks:
        raise RuntimeError("not all reports were read")
    return Cost(size / 1e9, wall_s, cpu_s, kibibytes * 1024 / 1e6)


def _errors(noise: float, at_most: float | None = None, at_least: float | None = None) -> Iterator[str]:
    false, found = zip(*(_trial(noise, seed) for seed in range(TRIALS)), strict=True)
    what = f"10 weeks of {HOSTS * 2 * CARDS * SERIES_A_CARD} series, {noise:.0%} noise"
    yield figure(f"{what}: healthy parts named, mean of {TRIALS}", sum(false) / TRIALS, "", at_most=at_most)
    yield figure("  losses of 2% a week found", 100 * sum(found) / (TRIALS * DECLINES), "%", at_least=at_least)


def _trial(noise: float, seed: int) -> tuple[int, int]:
    """Returns how many lines name no declining card, and how many do. Only one of such a card's figures declines."""
    chance, ledger = np.random.default_rng(seed), Ledger()
    hosts = {f"node{number:03}": _host(number) for number in range(HOSTS)}
    cards = [(Part(card.kind, name, card.device.partition(".")[0]),) for name in hosts for card in hosts[name].cards]
    ill, shape = chance.choice(len(cards), DECLINES, replace=False), (SERIES_A_CARD, len(cards))
    levels, deviations = chance.normal(48, 1, shape), noise * 2 ** chance.uniform(-1, 1, shape)
    quantities = [Quantity("copies", f"copy{number}", None, "GB/s", "") for number in range(SERIES_A_CARD)]
    for week in range(10):
        values = levels * chance.normal(1, deviations) * chance.normal(1, noise / 2)
        values *= np.where(chance.integers(ONE_BAD_RUN_IN, size=shape) == 0, chance.uniform(0.7, 1, shape), 1)
        values[0, ill] *= 0.98**week
        rows = zip(quantities, values.tolist(), strict=True)
        measured = {quantity: Readings(cards, row, {}) for quantity, row in rows}
        ledger.add("", Digest(monday(week).isoformat(), None, False, hosts, frozenset(), [], measured, 0))
    declining = {str(cards[number][0]) for number in ill}
    lines = [str(each.parts[0]).partition(".")[0] in declining for each in history_of(ledger).slowing]
    return lines.count(False), lines.count(True)


if __name__ == "__main__":
    for line in figures(int(sys.argv[1])):
        print(line, flush=True)
