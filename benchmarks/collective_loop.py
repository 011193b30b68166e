"""What the timed loop adds to a collective, over a library that does nothing. An event's record is included."""

import ctypes
import subprocess
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.timing import figure, in_turns
from hva.drivers.collective.table import ENTRIES
from hva.drivers.library import Library
from hva.drivers.stopwatch import Stopwatch
from hva.drivers.table import Entry, Table
from hva.kit.collective.timing import WARMUP, queue_loop

SAMPLES = 15
TARGET_NS = 1000


def figures() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        source = Path(__file__).with_name("null_collective.c")
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", f"{folder}/null.so"], check=True)
        library = Library([f"{folder}/null.so"], "")
        made = ctypes.c_long.in_dll(library.handle, "calls")
    record = Entry("event_record", "null_event_record", (ctypes.c_void_p, ctypes.c_void_p))
    table = Table([*ENTRIES, record], library.address_of, error_name=str, injected_error=1)

    def nanoseconds(calls: int) -> float:
        events, made.value = [ctypes.c_double() for _ in range(SAMPLES + 1)], 0
        with Stopwatch().running() as stopwatch:
            table.call("all_reduce", 0, 0, 2, 7, 0, 0, 0)
            for event in events:
                table.call("event_record", ctypes.addressof(event), 0)
        queue_loop(stopwatch, 1, calls)
        assert made.value == WARMUP + SAMPLES * calls
        return (events[-1].value - events[0].value) / SAMPLES / calls * 1e9

    counts = (20, 1)
    measured = in_turns(*(partial(nanoseconds, calls) for calls in counts), rounds=101)
    for calls, samples in zip(counts, measured, strict=True):
        yield figure(f"timed loop, a collective, with {calls} in a sample", median(samples), "ns", at_most=TARGET_NS)
