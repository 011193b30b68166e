"""Times a driver's calls from C, so that none of Python's own time is in a figure."""

import ctypes
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_int, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any

from hva.drivers.call_hooks import CALL_HOOKS, in_flight
from hva.drivers.native import address_of, clock, native
from hva.drivers.table import Entry, Table


class _Call(ctypes.Structure):
    _fields_ = (("function", c_void_p), ("words", c_uint64 * 16))


class _Shared(ctypes.Structure):
    _fields_ = (("clock", c_void_p), ("call", _Call), ("nanoseconds", c_uint64))


@dataclass(frozen=True)
class _Recorded:
    table: Table
    entry: Entry
    call: _Call
    # Keeps alive what the call's words point to.
    args: Sequence[Any]


class Stopwatch:
    """A timer and recorder of one thread's table calls, except spared ones. A thread may run one at a time."""

    def __init__(self, ops: Collection[str] = ()) -> None:
        """Counts every operation, or with `ops` only those."""
        self._ops = ops
        self._shared = _Shared.in_dll(native(), "hva_stopwatch")
        self._shared.clock = clock()
        self._recorded: list[_Recorded] = []
        self.seconds = 0.0

    @contextmanager
    def running(self) -> Iterator["Stopwatch"]:
        outer, CALL_HOOKS.timing.stopwatch = CALL_HOOKS.timing.stopwatch, self._call
        try:
            yield self
        finally:
            CALL_HOOKS.timing.stopwatch = outer

    @property
    def count(self) -> int:
        """Returns how many calls it has recorded."""
        return len(self._recorded)

    @property
    def symbols(self) -> str:
        """Returns the functions that were really called."""
        return ", ".join(dict.fromkeys(each.entry.symbol for each in self._recorded))

    def pass_null_last(self, prefix: str) -> None:
        """Makes a replay pass NULL as the last argument of the functions whose names start with `prefix`."""
        for each in self._recorded:
            if each.entry.symbol.startswith(prefix):
                each.call.words[len(each.args) - 1] = 0

    def replay(self, rounds: int) -> float:
        """Repeats the recorded calls in C, and gives the seconds of one round. Each must return a status."""
        return self.play(range(len(self._recorded)), rounds)

    def play(self, order: Sequence[int], rounds: int = 1) -> float:
        """Replays the recorded calls that have these indices, in this order."""
        chosen = [self._recorded[index] for index in order]
        calls = (_Call * len(chosen))(*(each.call for each in chosen))
        pointers = [each.table.pointer(each.entry.op, each.call.function) for each in chosen]
        for call, pointer in zip(calls, pointers, strict=True):
            call.function = address_of(pointer)
        failure = (c_int * 2)()
        with in_flight(self.symbols):
            nanoseconds: int = native().hva_replay(clock(), calls, len(calls), rounds, failure)
        if failure[1]:
            failed = chosen[failure[0]]
            raise failed.table.error(failed.entry.op, failure[1], failed.args)
        return nanoseconds / 1e9 / rounds

    def _call(self, table: Table, entry: Entry, function: Callable[..., Any], *args: Any) -> Any:
        if self._ops and entry.op not in self._ops and entry.op.partition(".")[0] not in self._ops:
            return function(*args)
        self._shared.call.function = address_of(function)
        result = entry.prototype(address_of(native().hva_timed_call))(*args)
        self.seconds += self._shared.nanoseconds / 1e9
        self._recorded.append(_Recorded(table, entry, _Call.from_buffer_copy(self._shared.call), args))
        return result
