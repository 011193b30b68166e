"""The state that sits between every check and every driver table: the call in flight, and the fault injector.

A worker runs one check at a time, so there is one of each per process.
"""

import mmap
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from hva.drivers.table import Call, Entry

_NAME_SIZE = 128
_LENGTH_SIZE = 2
RECORD_SIZE = 16384
# Follows the name of a call that a fault holds up. A worker that is killed for it can't say that the fault fired.
STALLED = " (stalled on purpose)"


class CrashRecord:
    """Holds the name of the call in flight, in memory that a supervisor can read after a hang or a crash.

    It also holds the check's first failure, in case the check doesn't live to report it.
    """

    def __init__(self, descriptor: int = -1) -> None:
        self._memory = mmap.mmap(descriptor, RECORD_SIZE)
        self._by_thread: dict[int, bytes] = {}

    def write(self, name: bytes) -> None:
        """Names this thread's call. An empty name ends it, and brings back another thread's that is still running."""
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


class Interceptor(Protocol):
    """The fault injector, as the tables and their effects see it."""

    # How often its fault has taken effect.
    fired: int

    def intercepts(self, entry: "Entry") -> bool: ...

    def intercept(self, call: "Call") -> Any:
        """Stands in for the call, and returns what the driver would have."""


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
    injector: Interceptor | None = None
    # The symbols called since the check began.
    calls: set[str] = field(default_factory=set)
    sparing: _Sparing = field(default_factory=_Sparing)
    timing: _Timing = field(default_factory=_Timing)
    # The descriptor of a file for a collective library's log, which the supervisor can read after a crash too.
    library_log: int | None = None


CALL_HOOKS = _CallHooks()


@contextmanager
def spared() -> Iterator[None]:
    """Keeps declared faults off the calls inside: set-up, the oracle's own reads, and a fault's own work."""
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


def stall(call: "Call") -> None:
    """Stands in for a call, and never returns."""
    with in_flight(call.entry.symbol + STALLED):
        threading.Event().wait()
