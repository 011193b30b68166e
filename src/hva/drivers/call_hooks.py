"""The state that sits between every check and every driver table: the call in flight, and the armed fault.

A worker runs one check at a time, so there is one of each per process.
"""

import mmap
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

_NAME_SIZE = 128
_LENGTH_SIZE = 2
RECORD_SIZE = 16384


class CrashRecord:
    """Holds the name of the call in flight, in memory that a supervisor can read after a hang or a crash.

    It also holds a first_failure: a failure that the check has met, in case it doesn't live to report it.
    """

    def __init__(self, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, RECORD_SIZE)
        self._by_thread: dict[int, bytes] = {}

    def write(self, name: bytes) -> None:
        """An empty name ends this thread's call, and brings back that of another which is still in one."""
        if name:
            self._by_thread[threading.get_ident()] = name
        else:
            self._by_thread.pop(threading.get_ident(), None)
            name = next(iter(self._by_thread.copy().values()), b"")
        text = name[: _NAME_SIZE - 1] + b"\0"
        self._memory[: len(text)] = text

    def read(self) -> str:
        return self._memory[:_NAME_SIZE].partition(b"\0")[0].decode(errors="replace")

    @property
    def first_failure(self) -> bytes:
        start = _NAME_SIZE + _LENGTH_SIZE
        return self._memory[start : start + int.from_bytes(self._memory[_NAME_SIZE:start], "little")]

    @first_failure.setter
    def first_failure(self, first_failure: bytes) -> None:
        first_failure = first_failure[: RECORD_SIZE - _NAME_SIZE - _LENGTH_SIZE]
        record = len(first_failure).to_bytes(_LENGTH_SIZE, "little") + first_failure
        self._memory[_NAME_SIZE : _NAME_SIZE + len(record)] = record

    def close(self) -> None:
        self._memory.close()

    @property
    def closed(self) -> bool:
        return self._memory.closed


@dataclass
class Armed:
    """A fault that waits for calls of one operation."""

    op: str
    # Stands in for the call: it gets a `table.Call` and returns what the driver would have.
    effect: Callable[[Any], Any]
    # Which of those calls to hit, counted from 1; None hits them all.
    nth: int | None = None
    seen: int = 0
    fired: int = 0


class _Sparing(threading.local):
    depth = 0
    # Why the check can do without the calls that it is making.
    fallback = ""


class _Timing(threading.local):
    # Makes the thread's calls while they are being timed: it gets the table, the entry, the function and its arguments.
    stopwatch: Callable[..., Any] | None = None


@dataclass
class _CallHooks:
    crash_record: CrashRecord = field(default_factory=CrashRecord)
    armed: Armed | None = None
    # The `kit.watch.Watcher` of a walk or a sweep. It stands in for every call, as a fault's effect does.
    watcher: Any = None
    # The symbols called since the check began.
    calls: set[str] = field(default_factory=set)
    sparing: _Sparing = field(default_factory=_Sparing)
    timing: _Timing = field(default_factory=_Timing)


CALL_HOOKS = _CallHooks()


@contextmanager
def spared() -> Iterator[None]:
    """No fault touches the calls made inside: set-up, the oracle's own reads, and a fault's own work."""
    CALL_HOOKS.sparing.depth += 1
    try:
        yield
    finally:
        CALL_HOOKS.sparing.depth -= 1


@contextmanager
def falls_back(why: str) -> Iterator[None]:
    """Declares that the check can go on if a call inside fails, so that `hva prove --walk` allows it to."""
    outer, CALL_HOOKS.sparing.fallback = CALL_HOOKS.sparing.fallback, why
    try:
        yield
    finally:
        CALL_HOOKS.sparing.fallback = outer


@contextmanager
def in_flight(name: str) -> Iterator[None]:
    """Names a wait that is no table call, so that a timeout can say where it happened."""
    CALL_HOOKS.crash_record.write(name.encode())
    try:
        yield
    finally:
        CALL_HOOKS.crash_record.write(b"")
