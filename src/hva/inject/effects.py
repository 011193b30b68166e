"""The effect of each kind of fault on a driver call. Those that need a call's arguments are in the driver's table."""

import threading
from typing import Any

from hva.drivers.call_hooks import in_flight
from hva.drivers.table import Call, Effect

# Follows the name of a call that a fault holds up. A worker that is killed for it can't say that the fault fired.
STALLED = " (stalled on purpose)"


def effect_of(kind: str) -> Effect:
    """Returns the effect of a kind of fault. One that neither this module nor the call's table defines never fires."""

    def effect(call: Call) -> Any:
        effects, entry = call.table.effects, call.entry
        drivers_own = effects.get((kind, entry.op)) or effects.get((kind, entry.family))
        return (drivers_own or _DEFAULTS.get(kind, Call.decline))(call)

    return effect


def _stall(call: Call) -> None:
    with in_flight(call.entry.symbol + STALLED):
        threading.Event().wait()


_DEFAULTS: dict[str, Effect] = {
    "fail": lambda call: call.feign(call.table.injected_error),
    "stall": _stall,
    "drop": lambda call: call.feign(0),
    "corrupt": effect_of("flip_bit"),
}
