"""The base of the random walks over a GPU and over a NIC: random choices, the log of steps, and threads."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from hva.kit.patterns import Pattern
from hva.kit.trial import Trial

# A failure's message holds so many of the last steps. The check's output holds them all.
_STEPS_IN_MESSAGE = 8
_TAGS_PER_WALKER = 1 << 16
# After a step has taken this long the steps are printed, because a walk that hangs is killed without warning.
_STUCK_S = 2.0


class Span(NamedTuple):
    """Some bytes of a numbered buffer."""

    buffer: int
    offset: int
    size: int

    def __str__(self) -> str:
        return f"b{self.buffer}[{self.offset}:{self.offset + self.size}]"

    @property
    def slice(self) -> slice:
        return slice(self.offset, self.offset + self.size)

    def overlaps(self, other: "Span") -> bool:
        apart = self.offset + self.size <= other.offset or other.offset + other.size <= self.offset
        return self.buffer == other.buffer and not apart


class Walker(ABC):
    """A sequence of random steps that depend on the seed and its number alone, never on timing."""

    def __init__(self, trial: Trial, number: int) -> None:
        self.trial = trial
        self.dice = trial.random(f"walk {number}")
        self._number = number
        self._steps: list[str] = []
        self._printed = 0

    @abstractmethod
    def moves(self) -> Mapping[Callable[[], None], int]:
        """Returns the possible next moves, with the weight of each."""

    @abstractmethod
    def finish(self) -> None:
        """Compares the final state with the model."""

    def log(self, step: str) -> None:
        self._steps.append(f"{len(self._steps) + 1}. {step}")

    def pattern(self) -> Pattern:
        """Returns a pattern that no other step has."""
        return Pattern(self._number * _TAGS_PER_WALKER + len(self._steps))

    def edge(self, edges: Sequence[int], most: int, unit: int = 1) -> int:
        """Picks a size on an edge or a unit to either side of one, up to `most`, which counts as an edge."""
        sizes = {(edge // unit + step) * unit for edge in (*edges, most) for step in (-1, 0, 1)}
        return self.dice.choice(sorted(size for size in sizes if 0 < size <= most))

    def span(self, buffer: int, room: int, size: int, unit: int = 1) -> Span:
        """Picks `size` bytes at the start of a buffer of `room`, at its end, or anywhere."""
        last = (room - size) // unit
        return Span(buffer, unit * self.dice.choice((0, last, self.dice.randint(0, last))), size)

    def walk(self, moves: int) -> None:
        try:
            with self._watched():
                for _ in range(moves):
                    possible = self.moves()
                    self.dice.choices(list(possible), list(possible.values()))[0]()
                self.finish()
        except Exception as error:
            self._print_steps()
            last = "; ".join(self._steps[-_STEPS_IN_MESSAGE:])
            error.args = (f"{error}. --seed {self.trial.settings.seed} repeats the walk, which ended: {last}",)
            raise

    @contextmanager
    def _watched(self) -> Iterator[None]:
        over = threading.Event()

        def watch() -> None:
            taken = 0
            while not over.wait(_STUCK_S):
                if taken == (taken := len(self._steps)):
                    self._print_steps()

        watcher = threading.Thread(target=watch, daemon=True)
        watcher.start()
        try:
            yield
        finally:
            over.set()
            watcher.join()

    def _print_steps(self) -> None:
        """Prints the steps that have not been printed yet."""
        if steps := self._steps[self._printed :]:
            self._printed += len(steps)
            print("\n".join([f"The steps of walker {self._number}:", *steps]), file=sys.stderr, flush=True)


def walk_side_by_side(walkers: Sequence[Walker], moves: int) -> None:
    """Gives each walker a thread, and raises the first failure once all have ended."""
    failures: list[Exception] = []
    start = threading.Barrier(len(walkers))

    def walk(walker: Walker) -> None:
        start.wait()
        try:
            walker.walk(moves)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=walk, args=[walker], daemon=True) for walker in walkers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
