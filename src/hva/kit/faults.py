"""The faults that a check can declare it catches. `hva prove` injects each at the driver's table.

`op` names an operation of the table, such as `memcpy_async`. `nth` hits only that call of it, counted from 1.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from hva.drivers.call_hooks import in_flight
from hva.drivers.table import Call, Effect
from hva.kit.needs import Need, names_in_order
from hva.model.spec import CaughtBy, FaultSpec

# Follows the name of a call that a fault holds up. A worker that is killed for it can't say that the fault fired.
STALLED = " (stalled on purpose)"


@dataclass(frozen=True)
class Fault:
    kind: str
    op: str
    effect: Effect
    nth: int | None = None
    caught_by: CaughtBy = "comparison"
    needs: tuple[Need, ...] = ()

    def where(self, *needs: Need) -> "Fault":
        """The same fault, for a part of the check that runs only where these needs are met."""
        return replace(self, needs=(*self.needs, *needs))

    @property
    def spec(self) -> FaultSpec:
        label = f"{self.kind}({self.op}" + (f" #{self.nth})" if self.nth else ")")
        return FaultSpec(label, self.caught_by, names_in_order(self.needs), self.op)


def fail(op: str, nth: int | None = None) -> Fault:
    """The call reports an error and does nothing."""
    return Fault("fail", op, lambda call: call.feign(call.table.injected_error), nth, "call")


def stall(op: str, nth: int | None = None) -> Fault:
    """The call never returns."""

    def effect(call: Call) -> None:
        with in_flight(call.entry.symbol + STALLED):
            threading.Event().wait()

    return Fault("stall", op, effect, nth, "timeout")


def drop(op: str, nth: int | None = None) -> Fault:
    """The call reports success and moves no data. Of a wait, that is a missing wait; of a free, a leak."""
    return Fault("drop", op, _by_driver("drop", otherwise=lambda call: call.feign(0)), nth)


def flip_bit(op: str, nth: int | None = None) -> Fault:
    """One bit of the data arrives wrong."""
    return driver_fault("flip_bit", op, nth)


def corrupt(op: str, nth: int | None = None) -> Fault:
    """As `flip_bit`, or in a way that needs no wait, where the driver has one."""
    return Fault("corrupt", op, _by_driver("corrupt", otherwise=flip_bit(op).effect), nth)


def shift(op: str, nth: int | None = None) -> Fault:
    """The data lands at the wrong offset."""
    return driver_fault("shift", op, nth)


def shorten(op: str, nth: int | None = None) -> Fault:
    """The end of the data never arrives."""
    return driver_fault("shorten", op, nth)


def overrun(op: str, nth: int | None = None) -> Fault:
    """More is written than was asked for."""
    return driver_fault("overrun", op, nth)


def reorder(op: str, nth: int | None = None) -> Fault:
    """The work takes effect after work that was queued behind it."""
    return driver_fault("reorder", op, nth)


def lie(op: str, nth: int | None = None) -> Fault:
    """A query succeeds with a wrong answer."""
    return driver_fault("lie", op, nth)


def driver_fault(kind: str, op: str, nth: int | None = None) -> Fault:
    """A fault whose effect the driver's table defines. It never fires on a table that doesn't."""
    return Fault(kind, op, _by_driver(kind, otherwise=Call.decline), nth)


def _by_driver(kind: str, otherwise: Callable[[Call], Any]) -> Effect:
    def effect(call: Call) -> Any:
        effects, op = call.table.effects, call.entry.op
        return (effects.get((kind, op)) or effects.get((kind, op.partition(".")[0])) or otherwise)(call)

    return effect
