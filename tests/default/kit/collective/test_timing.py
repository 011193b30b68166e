import ctypes

from hva.drivers.native import address_of
from hva.drivers.stopwatch import Stopwatch
from hva.drivers.table import Entry, Table
from hva.kit.collective.timing import queue_loop


def test_the_loop_lines_the_ranks_up_and_then_puts_as_many_calls_between_each_two_events():
    seen = []
    entry = Entry("note", "note", (ctypes.c_int,))
    function = entry.prototype(lambda letter: seen.append(chr(letter)) or 0)
    table = Table([entry], lambda _: address_of(function), error_name=str, injected_error=1)
    with Stopwatch().running() as stopwatch:
        for letter in b"sr012":  # A collective of two calls, and three events.
            table.call("note", letter)
    seen.clear()
    queue_loop(stopwatch, 2, 3)
    assert "".join(seen) == "sr0srsrsr1srsrsr2"
