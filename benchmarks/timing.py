"""What the benchmarks share."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TypeVar

from hva.measure.samples import paired_ratio

T = TypeVar("T")
HVA = str(Path(sys.executable).with_name("hva"))


def command(*words: object) -> Callable[[], object]:
    return lambda: subprocess.run(list(map(str, words)), stdout=subprocess.DEVNULL, check=True)


def run_of(*flags: object) -> Callable[[], object]:
    return command(HVA, "--report", "/dev/null", *flags)


def in_turns(*arms: Callable[[], T], rounds: int) -> list[list[T]]:
    """What each arm measures in each round. They take turns, after a warm-up, so that they share the machine's noise.

    Every other round goes backwards, so that no arm gains from its place.
    """
    turns: list[tuple[Callable[[], T], list[T]]] = [(arm, []) for arm in arms]
    for number in range(rounds + 1):
        for arm, samples in reversed(turns) if number % 2 else turns:
            samples.append(arm())
    return [samples[1:] for _, samples in turns]


def seconds_of(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def interleaved(*arms: Callable[[], object], rounds: int) -> list[float]:
    """The median seconds of each arm."""
    return [statistics.median(each) for each in in_turns(*(partial(seconds_of, arm) for arm in arms), rounds=rounds)]


def ratio_figure(
    what: str,
    numerators: Sequence[float],
    denominators: Sequence[float],
    *,
    at_least: float = 0,
    at_most: float = float("inf"),
) -> str:
    """The paired ratio of two arms of `in_turns`. Its target is met or missed only if its whole interval says so."""
    ratio = paired_ratio(numerators, denominators)
    if ratio is None:
        raise ValueError(f"{what}: nothing was measured")
    met = at_least <= ratio.low and ratio.high <= at_most
    missed = ratio.high < at_least or at_most < ratio.low
    bounds = [f">= {at_least:g}"] * (at_least > 0) + [f"<= {at_most:g}"] * (at_most < float("inf"))
    target = f"; target {' and '.join(bounds)}: {'met' if met else 'MISSED' if missed else 'inconclusive'}"
    interval = f"95% interval {ratio.low:.2f} to {ratio.high:.2f} from {ratio.pairs} pairs"
    return f"{figure(what, ratio.median, 'x')}  {interval}{target if bounds else ''}"


def figure(what: str, value: float, unit: str, *, at_most: float | None = None, at_least: float | None = None) -> str:
    line = f"{what:<72}{value:>9.2f} {unit:<8}"
    if at_most is not None:
        return f"{line}target <= {at_most:g}: {'met' if value <= at_most else 'MISSED'}"
    if at_least is not None:
        return f"{line}target >= {at_least:g}: {'met' if value >= at_least else 'MISSED'}"
    return line.rstrip()
