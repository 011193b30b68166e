"""The output of `hva lock status`."""

from collections.abc import Sequence

from hva.model.occupancy import Holder
from hva.model.units import format_duration
from hva.views.text import columns, one_line


def describe_holders(holders: Sequence[Holder], folder: str, now: float) -> list[str]:
    rows = [
        (device, state, holder.user, str(holder.pid), format_duration(now - holder.since), holder.purpose)
        for holder in holders
        for state, devices in (("held", holder.devices.values()), ("awaited", filter(None, [holder.awaited])))
        for device in devices
    ]
    if not rows:
        return [f"no device is held (locks are in {one_line(folder)})"]
    rows.sort(key=lambda row: (row[0], row[1] != "held"))
    return columns([("DEVICE", "STATE", "USER", "PID", "FOR", "PURPOSE"), *(list(map(one_line, row)) for row in rows)])
