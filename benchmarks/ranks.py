"""Whether the launcher's cost for each rank stays flat, and a barrier's grows no faster than the ranks."""

import json
import statistics
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

from benchmarks.timing import HVA, command, figure, in_turns, ratio_figure, seconds_of

FEW, MANY = 16, 128
# The real command, which then notes the CPU seconds and the peak KiB of its own process, without its children.
MEASURED = """
import resource, sys
from hva.cli import main
log = sys.argv.pop(1)
code = main()
usage = resource.getrusage(resource.RUSAGE_SELF)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss, file=open(log, "a"))
sys.exit(code)
"""
# Prints a barrier's seconds, and the CPU seconds of rank 0 and its ancestors, through which every message passes.
BARRIERS = """
import os, re, time
from hva import World, check

def cpu_of_the_relay():
    pid, total = os.getpid(), 0
    for _ in range(4):
        total += int(open(f"/proc/{pid}/schedstat").read().split()[0]) / 1e9
        pid = re.search(r"PPid:\\s*(\\d+)", open(f"/proc/{pid}/status").read())[1]
    return total

@check(category="site/barrier", timeout_s=600)
def barriers(world: World):
    world.barrier()
    started, cpu = time.perf_counter(), cpu_of_the_relay()
    for _ in range(100):
        world.barrier()
    print((time.perf_counter() - started) / 100, (cpu_of_the_relay() - cpu) / 100)
"""


def figures() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        wall = in_turns(*(partial(seconds_of, _run_of(folder, ranks)) for ranks in (FEW, MANY)), rounds=6)
        cpu, kib = zip(*(_columns(folder / f"{ranks}.log") for ranks in (FEW, MANY)), strict=True)
        outcomes = json.loads((folder / f"{MANY}.json").read_text())["tests"][0]["reduced_from"].values()
    yield figure("local ranks that passed a trivial check", list(outcomes).count("pass"), "", at_least=MANY)
    for what, (few, many), scale, unit in (
        ("wall time", wall, 1e3, "ms"),
        ("launcher's CPU time", cpu, 1e3, "ms"),
        ("launcher's peak memory", kib, 1, "KiB"),
    ):
        per_rank = [each / MANY for each in many], [each / FEW for each in few]
        yield ratio_figure(f"{what} a rank, {MANY} / {FEW} ranks", *per_rank, at_most=1.5)
        # Start-up flatters that ratio. This figure is free of it.
        added = (statistics.median(many) - statistics.median(few)) / (MANY - FEW)
        yield figure(f"{what} for each further rank", added * scale, unit)
    yield from _barriers()


def _barriers() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as name:
        checks, report = Path(name, "barriers.py"), Path(name, "report.json")
        checks.write_text(BARRIERS)

        def seconds(ranks: int) -> list[float]:
            command(HVA, "-n", ranks, "--checks", checks, "--filter", "barriers", "--report", report)()
            return list(map(float, json.loads(report.read_text())["tests"][0]["results"][0]["output"].split()))

        few, many = in_turns(partial(seconds, FEW), partial(seconds, MANY), rounds=8)
    for ranks, samples in ((FEW, few), (MANY, many)):
        yield figure(f"a World barrier of {ranks} ranks", statistics.median(wall for wall, _ in samples) * 1e3, "ms")
    # Each rank but the first sends one message, and receives one.
    for column, what in enumerate(("wall time", "CPU time in the relay")):
        per_rank = [each[column] / (MANY - 1) for each in many], [each[column] / (FEW - 1) for each in few]
        yield ratio_figure(f"a barrier's {what} for each further rank, {MANY} / {FEW}", *per_rank, at_most=1)


def _run_of(folder: Path, ranks: int) -> Callable[[], object]:
    flags = "-n", ranks, "--filter", "syn_pass", "--report", folder / f"{ranks}.json"
    return command(sys.executable, "-c", MEASURED, folder / f"{ranks}.log", *flags)


def _columns(log: Path) -> list[Sequence[float]]:
    """Without the warm-up."""
    return list(zip(*(map(float, line.split()) for line in log.read_text().splitlines()[1:]), strict=True))
