"""The effect of each kind of fault on a driver call. Those that need a call's arguments are in the driver's table."""

from typing import Any

from hva.drivers.call_hooks import stall
from hva.drivers.table import Call, Effect


def effect_of(kind: str) -> Effect:
    """Returns the effect of a kind of fault. One that neither this module nor the call's table defines never fires."""

    def effect(call: Call) -> Any:
        effects, entry = call.table.effects, call.entry
        drivers_own = effects.get((kind, entry.op)) or effects.get((kind, entry.family))
        return (drivers_own or _DEFAULTS.get(kind, Call.decline))(call)

    return effect


_DEFAULTS: dict[str, Effect] = {
    "fail": lambda call: call.feign(call.table.injected_error),
    "stall": stall,
    "drop": lambda call: call.feign(0),
    "corrupt": effect_of("flip_bit"),
}
