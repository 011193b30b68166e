"""The kernel that fills and verifies device memory, so that only its counters cross the bus."""

import ctypes
import itertools
import threading
from ctypes import c_uint32, c_uint64
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from hva.drivers.call_hooks import spared
from hva.drivers.gpu.backend import NULL_STREAM, Backend, Copy, Launch
from hva.kit.outcomes import Mismatch
from hva.kit.patterns import Content, Fill, Pattern

if TYPE_CHECKING:
    from hva.kit.gpu.streams import Kernel

WORD = 8

# The kinds of content, numbered as in kernels/sweep.c.
_NOTHING, _CONSTANT, _ADDRESSES, _PATTERN, _INVERTED = range(5)
_WORDS_PER_THREAD = 64
_SAMPLES = 16
_THREADS = 256

_goals = itertools.count(1 << 31)


@dataclass(frozen=True)
class Words:
    """The content of a range of 64-bit words, in a form that the kernel can compute."""

    kind: int
    key: int = 0

    @staticmethod
    def of(content: Content) -> "Words | None":
        """Converts the content. Returns None for content that only the host knows."""
        if isinstance(content, Fill):
            return Words(_CONSTANT, int.from_bytes(bytes([content.byte]) * WORD, "little"))
        if isinstance(content, Pattern) and content.start % WORD == 0:
            return Words(_PATTERN, content.key + content.start // WORD)
        return None

    @staticmethod
    def addresses(first: int) -> "Words":
        return Words(_ADDRESSES, first)

    def __invert__(self) -> "Words":
        return replace(self, kind=self.kind ^ _INVERTED)


# Content that is not compared when it is the old, and not stored when it is the new.
ANYTHING = Words(_NOTHING)


class WrongWord(NamedTuple):
    address: int
    expected: int
    seen: int
    # The compute unit that read it.
    unit: int


class WrongWords(NamedTuple):
    words: int
    # Some of those words, by address.
    samples: list[WrongWord]


class _Counters(ctypes.Structure):
    _fields_ = (
        ("visited", c_uint32),
        ("wrong", c_uint32),
        ("offered", c_uint32),
        ("samples", c_uint64 * 4 * _SAMPLES),
    )


COUNTERS_SIZE = ctypes.sizeof(_Counters)


class PatternKernel:
    """The kernel on one stream, one pass at a time. `counters` is the address of COUNTERS_SIZE bytes on the device."""

    def __init__(
        self, backend: Backend, kernel: "Kernel", max_block: int, counters: int, stream: int = NULL_STREAM
    ) -> None:
        self._backend, self._kernel, self._counters, self._stream = backend, kernel, counters, stream
        self._threads = min(_THREADS, max_block)
        self._busy = threading.Lock()

    def run(self, address: int, size: int, old: Words, new: Words, downwards: bool = False) -> WrongWords | None:
        """Compares each word with `old`, and then stores `new`. Raises Mismatch unless the kernel went over all."""
        count = size // WORD
        samples = self._counters + _Counters.samples.offset
        args = self._kernel.pack(
            [address, count, self._counters, samples, old.kind, old.key, new.kind, new.key, downwards]
        )
        launch = Launch(self._kernel.handle, -(-count // (self._threads * _WORDS_PER_THREAD)), self._threads, args)
        # Each pass must count up to a number of its own, so neither zeros nor earlier counters can pass for it.
        goal = c_uint32(next(_goals)).value
        counters = self._launch_with_counters(launch, _Counters(visited=goal - count))
        if missed := c_uint32(goal - counters.visited).value:
            done = f"{count - missed} of {count} words" if missed <= count else "no valid count"
            raise Mismatch(f"the kernel that fills and verifies memory did not run to its end: it reported {done}")
        if not counters.wrong and not counters.offered:
            return None
        found = (WrongWord(address + WORD * index, *rest) for index, *rest in counters.samples[: counters.offered])
        return WrongWords(counters.wrong, sorted(found))

    def _launch_with_counters(self, launch: Launch, before: _Counters) -> _Counters:
        backend, after = self._backend, _Counters()
        with self._busy:
            with spared():
                backend.submit(Copy(self._counters, ctypes.addressof(before), COUNTERS_SIZE, "h2d"))
                backend.stream_wait(NULL_STREAM)
            backend.submit(launch, self._stream)
            backend.stream_wait(self._stream)
            with spared():
                backend.submit(Copy(ctypes.addressof(after), self._counters, COUNTERS_SIZE, "d2h"))
        return after
