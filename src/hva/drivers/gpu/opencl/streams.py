"""Streams and events, made of OpenCL's in-order queues and the events of their commands."""

import threading
from collections.abc import Callable, Sequence
from ctypes import CFUNCTYPE, byref, c_int32, c_uint64, c_void_p
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from hva.drivers.call_hooks import spared
from hva.drivers.errors import DriverError
from hva.drivers.gpu.opencl import api
from hva.drivers.gpu.opencl.api import ask, counted, create, on_error
from hva.drivers.table import Table


@dataclass(frozen=True)
class Event:
    """One reference to an OpenCL event."""

    table: Table
    handle: int

    @classmethod
    def by_hand(cls, table: Table, context: int) -> "Event":
        """Creates a user event, which is pending until `complete`."""
        return cls(table, create(table, "event_create", context))

    def complete(self) -> None:
        self.table.call("event_complete", self.handle, api.CL_COMPLETE)

    def open_for_good(self) -> None:
        """Completes and releases it. A stream that waits for it would hang, so completing gets a second try."""
        with on_error(self.release), on_error(self.complete):
            self.complete()
        self.release()

    def retained(self) -> "Event":
        self.table.call("event_retain", self.handle)
        return self

    def release(self) -> None:
        """Drops a reference that we took for our own bookkeeping, which is no fault's target."""
        with spared():
            self.table.call("event_destroy", self.handle)

    def wait(self) -> None:
        self.table.call("event_wait", *counted([self.handle]))

    def done(self, op: str) -> bool:
        status = ask(self.table, op, self.handle, api.CL_EVENT_COMMAND_EXECUTION_STATUS, c_int32()).value
        if status < 0:
            raise DriverError("a queued OpenCL command", status, api.error_name(status))
        return bool(status == api.CL_COMPLETE)

    def end_ns(self) -> int:
        return int(ask(self.table, "event_elapsed", self.handle, api.CL_PROFILING_COMMAND_END, c_uint64()).value)


class Stream:
    """An in-order queue. OpenCL can't tell whether one is idle, so it keeps the event of its last command."""

    def __init__(self, table: Table, context: int, device: int) -> None:
        self._table, self._context = table, context
        self._lock = threading.RLock()
        self._callers: list[threading.Thread] = []
        with spared():
            self._last = _completed(table, context)
        with on_error(self._last.release):
            self.queue = create(table, "stream_create", context, device, api.CL_QUEUE_PROFILING_ENABLE)

    def enqueue(self, op: str, *args: Any, after: Sequence[Event] = ()) -> bool:
        """Queues a command and has it sent to the device. False if the driver said yes and queued nothing."""
        queued = self._queue(op, args, after)
        self._table.call("stream_flush", self.queue)
        return queued

    def _queue(self, op: str, args: Sequence[Any], after: Sequence[Event]) -> bool:
        event = c_void_p()
        with self._lock:
            self._table.call(op, self.queue, *args, *counted([each.handle for each in after]), byref(event))
            if event.value:
                earlier, self._last = self._last, Event(self._table, event.value)
                earlier.release()
        return bool(event.value)

    def last(self) -> Event:
        """Returns the event of the last queued command. The caller releases it."""
        with self._lock:
            return self._last.retained()

    def mark(self) -> Event | None:
        with self._lock:
            return self.last() if self.enqueue("event_record") else None

    def done(self) -> bool:
        with self._lock:
            return self._last.done("stream_query")

    def wait(self) -> None:
        self._table.call("stream_wait", self.queue)
        with spared():
            self.done()  # clFinish succeeds even if a command failed.

    def call(self, function: Callable[[], object]) -> None:
        """Holds the stream behind an event that a thread of ours completes. OpenCL's own callbacks may not block."""
        with spared():
            gate = Event.by_hand(self._table, self._context)
        with self._lock, on_error(gate.open_for_good):
            earlier = self.last()
            with on_error(earlier.release):
                queued = self._queue("host_func", (), [gate])
        caller = threading.Thread(target=_call_between, args=(earlier, function if queued else None, gate), daemon=True)
        caller.start()
        self._callers = [*(each for each in self._callers if each.is_alive()), caller]
        self._table.call("stream_flush", self.queue)  # Only now: a runtime may do the work inside this call.

    def destroy(self) -> None:
        for caller in self._callers:  # Or its last calls could fail after the check has passed.
            caller.join()
        with on_error(self._last.release):
            self._table.call("stream_destroy", self.queue)
        self._last.release()


def _call_between(earlier: Event, function: Callable[[], object] | None, gate: Event) -> None:
    def in_its_turn() -> None:
        with on_error(earlier.release):
            earlier.wait()
        if function:
            CFUNCTYPE(None)(function)()
        earlier.release()

    with spared():
        # As with any driver's callback, an exception is then reported before the stream moves on.
        CFUNCTYPE(None)(in_its_turn)()
        gate.open_for_good()


def _completed(table: Table, context: int) -> Event:
    event = Event.by_hand(table, context)
    with on_error(event.release):
        event.complete()
    return event


@dataclass
class Events:
    """Events that can be recorded again and again. An OpenCL event belongs to one command, so each record swaps it."""

    table: Table
    context: int
    _latest: dict[int, Event] = field(default_factory=dict)
    _handles: "count[int]" = field(default_factory=lambda: count(1))

    def __getitem__(self, handle: int) -> Event:
        return self._latest[handle]

    def create(self) -> int:
        handle = next(self._handles)
        self._latest[handle] = _completed(self.table, self.context)
        return handle

    def record(self, handle: int, stream: Stream) -> None:
        if mark := stream.mark():
            earlier, self._latest[handle] = self._latest[handle], mark
            earlier.release()

    def destroy(self, handle: int) -> None:
        self.table.call("event_destroy", self._latest.pop(handle).handle)
