"""The effects of the data faults on a collective. Each acts only on the rank that has the fault."""

import ctypes
import threading
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from hva.drivers.call_hooks import CALL_HOOKS, Interceptor, stall
from hva.drivers.gpu.backend import NULL_STREAM, Backend, Copy
from hva.drivers.table import Call, Effect

OPERATIONS = ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "send_receive")


@dataclass(frozen=True)
class Issued:
    """The collective that a thread is issuing, kept so that a fault need not decode each operation's arguments."""

    backend: Backend
    stream: int
    # Device addresses. `source` is empty where the rank contributes nothing.
    source: range
    target: range


class _Issuing(threading.local):
    current: Issued | None = None


ISSUING = _Issuing()
# What the first collective under each injector contributed, or else received.
_first: "WeakKeyDictionary[Interceptor, bytes]" = WeakKeyDictionary()


def data_effects() -> dict[tuple[str, str], Effect]:
    """Returns the effects. A group's work begins at its end, so all but `drop` act there."""
    at_the_start = {"flip_bit": _flip_bit, "stale": _stale, "stall": _stall_later}
    effects: dict[tuple[str, str], Effect] = {}
    for op in OPERATIONS:
        effects["drop", f"{op}.end"] = Call.decline
        for kind, effect in at_the_start.items():
            effects |= {(kind, op): effect, (kind, f"{op}.send"): Call.decline, (kind, f"{op}.receive"): Call.decline}
    return effects


def _flip_bit(call: Call) -> Any:
    """Spoils the middle byte of what the rank has received."""
    if (issued := ISSUING.current) is None:
        return call.decline()
    result = call.proceed()
    issued.backend.stream_wait(issued.stream)
    middle = issued.target[len(issued.target) // 2 :][:1]
    _write(issued.backend, middle, bytes([_read(issued.backend, middle)[0] ^ 0x10]))
    return result


def _stale(call: Call) -> Any:
    """Makes the rank contribute its first collective's data again. One that contributes nothing receives it again."""
    issued, injector = ISSUING.current, CALL_HOOKS.injector
    if issued is None or injector is None:
        return call.decline()
    backend, place, is_first = issued.backend, issued.source or issued.target, injector not in _first
    if not is_first and len(_first[injector]) != len(place):
        return call.decline()

    def keep_or_restore() -> None:
        if is_first:
            _first[injector] = _read(backend, place)
        else:
            _write(backend, place, _first[injector])

    if issued.source:
        keep_or_restore()
    result = call.decline() if is_first else call.proceed()
    if not issued.source:
        backend.stream_wait(issued.stream)
        keep_or_restore()
    return result


def _stall_later(call: Call) -> Any:
    """Lets the first collective through. That one makes the connections, so every rank would wait inside its call."""
    if CALL_HOOKS.injector and CALL_HOOKS.injector not in _first:
        _first[CALL_HOOKS.injector] = b""
        return call.decline()
    return stall(call)


def _read(backend: Backend, place: range) -> bytes:
    data = ctypes.create_string_buffer(len(place))
    backend.submit(Copy(ctypes.addressof(data), place.start, len(place), "d2h"))
    return data.raw


def _write(backend: Backend, place: range, content: bytes) -> None:
    data = ctypes.create_string_buffer(content)
    backend.submit(Copy(place.start, ctypes.addressof(data), len(place), "h2d"))
    backend.stream_wait(NULL_STREAM)
