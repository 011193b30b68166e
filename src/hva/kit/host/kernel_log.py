"""Selects the kernel's lines about devices. The rest of its log is none of our business, and stays out of snapshots."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from hva.drivers.linux import Record, read_kmsg

# Of each class on each device, so that a flood of one error can't push another out.
_MOST_ALIKE = 20


class KernelLog(Struct, frozen=True):
    readable: bool
    lines: tuple[str, ...] = ()
    # If not, it is from an older snapshot, with only Xids, amdgpu's fatal errors and x86's IOMMU faults.
    every_driver: bool = False


def read_kernel_log() -> KernelLog:
    records = read_kmsg()
    return KernelLog(readable=False) if records is None else device_lines(records)


def device_lines(records: Sequence[Record]) -> KernelLog:
    from hva.diagnose.log_events import events_in

    alike: Counter[object] = Counter()
    kept = []
    for event in reversed(events_in(record.text for record in records)):
        alike[key := (event.source, event.address, event.kind)] += 1
        if alike[key] <= _MOST_ALIKE:
            kept.append(event.line)
    return KernelLog(readable=True, lines=tuple(reversed(kept)), every_driver=True)
