"""Reads the kernel's log."""

import errno
import os
from collections.abc import Iterator
from typing import NamedTuple

from hva.drivers.call_hooks import in_flight
from hva.machine.files import parse_number


class Record(NamedTuple):
    # The kernel numbers them from 0 at boot.
    number: int
    text: str


def read_kmsg() -> list[Record] | None:
    """Returns all that the kernel still holds, or None if this process may not read it."""
    try:
        with in_flight("a read of /dev/kmsg"):
            descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            try:
                return list(records_in(descriptor))
            finally:
                os.close(descriptor)
    except OSError:
        return None


def records_in(descriptor: int) -> Iterator[Record]:
    """Reads one record at a time: `LEVEL,NUMBER,TIME,FLAGS;TEXT`, and lines of attributes. Raises OSError."""
    while True:
        try:
            record = os.read(descriptor, 8192)
        except OSError as error:
            if error.errno == errno.EPIPE:  # The kernel has overwritten the next record.
                continue
            if error.errno == errno.EAGAIN:
                return
            raise
        if not record:
            return
        header, _, text = record.partition(b"\n")[0].decode(errors="replace").partition(";")
        yield Record(parse_number(header.partition(",")[2].partition(",")[0]) or 0, text.replace(r"\x0a", " "))
