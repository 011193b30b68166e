"""Has every compute unit solve the same problem, so that one that is wrong stands out.

This module imports numpy, so import it where it is used.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from hva.kit.gpu.blame import UNKNOWN_UNIT, gpu_name, on_units, vote
from hva.kit.gpu.fixture import Gpu
from hva.kit.numbers import Array, Number, difference
from hva.kit.outcomes import Mismatch
from hva.kit.patterns import POISON, render

_BLOCKS_PER_UNIT = 4
# The fewest among which one can be outvoted.
_FEWEST_BLOCKS = 3
_LAUNCHES_TO_REACH_ALL = 4
_NEVER_RAN = int.from_bytes(render(POISON, 4), "little")

# Takes a result's bits and a name for them. Raises Mismatch, and may return something worth a note.
Judge = Callable[[Array, str], object]


@dataclass(frozen=True)
class Problem:
    """A launch of a kernel of the unit `numerics`, and what must come of it."""

    what: str
    kernel: str
    inputs: Array
    arguments: tuple[int, ...]
    # The result is `count` of these.
    number: Number
    count: int
    judge: Judge


class Replicas:
    """A problem on one GPU. By default there are several blocks to each compute unit, within `--max-bytes`."""

    def __init__(self, gpu: Gpu, problem: Problem, blocks: int = 0) -> None:
        size = problem.count * problem.number.width
        everywhere = _BLOCKS_PER_UNIT * gpu.limits.compute_units
        self.blocks = blocks or max(_FEWEST_BLOCKS, gpu.size(everywhere * size) // size)
        # The compute units that have solved it, where the back end can tell.
        self.units: set[int] = set()
        self._gpu, self._problem, self._what = gpu, problem, f"{problem.what} on {gpu_name(gpu)}"
        self._kernel, self._stream = gpu.kernel(problem.kernel, "numerics"), gpu.stream()
        self._inputs = gpu.alloc(problem.inputs.nbytes, problem.inputs.tobytes())
        self._results, self._places = gpu.alloc(self.blocks * size), gpu.alloc(self.blocks * 4)
        self._first: Array | None = None
        self._launches = 0

    def solve(self) -> Array:
        """The result, once all blocks agree on its bits, with each other and with every earlier launch."""
        results, places = self._launch()
        if idle := places.count(_NEVER_RAN):
            raise Mismatch(f"{self._what}: {idle} of {self.blocks} blocks never ran")
        self.units.update(set(places) - {UNKNOWN_UNIT})
        if self._first is None:
            self._first = results[0 if (results == results[0]).all() else vote([*map(bytes, results)])[0]].copy()
        if len(odd := np.flatnonzero((results != self._first).any(axis=1))):
            where = on_units(self._gpu.api, (places[block] for block in odd))
            others = "the other blocks" if self._launches == 1 else f"launch 1 in launch {self._launches}"
            raise Mismatch(
                f"{self._what}: {len(odd)} of {self.blocks} blocks{where} differ from {others}; "
                f"in block {odd[0]}, {difference(self._problem.number, results[odd[0]], self._first)}"
            )
        return self._first

    def verify(self, launches: int = 1) -> Array:
        """Solves it so many times, and a few more if that left a compute unit out. The oracle judges the result."""
        result = self.solve()
        if remark := self._problem.judge(result, self._what):
            self._gpu.trial.note(str(remark))
        while self._launches < launches or (self._could_reach_more() and self._launches < _LAUNCHES_TO_REACH_ALL):
            self.solve()
        return result

    def _could_reach_more(self) -> bool:
        return 0 < len(self.units) < self._gpu.limits.compute_units <= self.blocks

    def _launch(self) -> tuple[Array, list[int]]:
        results, places = self._results, self._places
        if self._launches:
            results.fill(POISON)
            places.fill(POISON)
        self._launches += 1
        self._stream.launch(self._kernel, results, places, self._inputs, *self._problem.arguments, blocks=self.blocks)
        self._stream.wait()
        results.expect_guards(self._what)
        rows = np.frombuffer(results.read(), self._problem.number.bits).reshape(self.blocks, -1)
        return rows, np.frombuffer(places.read(), np.uint32).tolist()


def verify_everywhere(gpu: Gpu, problems: Iterable[Problem], launches: int = 1) -> None:
    """Verifies each problem, and notes how much of the GPU the least spread of them reached.

    No API places a block, and a mask or a shared GPU may keep units from us. So fewer than all is no failure.
    """
    everything = [Replicas(gpu, problem) for problem in problems]
    for replicas in everything:
        replicas.verify(launches)
    reached, units = min(len(each.units) for each in everything), gpu.limits.compute_units
    blocks = min(each.blocks for each in everything)
    gpu.trial.note(
        f"on {reached} of {units} compute units" if reached else f"{blocks} blocks for {units} compute units"
    )
