"""The state of an event that several processes record and wait for. It lives in a memfd."""

import os
from dataclasses import dataclass

from hva.drivers.gpu.sim.memory import Pages

# The offset of each 8-byte word.
_RECORDED, _REACHED, _DESTROYED = 0, 8, 16


@dataclass(frozen=True)
class SharedRecords:
    """Numbers an event's records from 1, and keeps the number of the last one that a stream has reached."""

    pages: Pages
    imported: bool = False

    def last(self) -> int:
        return self._read(_RECORDED)

    def add(self) -> int:
        self._write(_RECORDED, number := self.last() + 1)
        return number

    def reach(self, number: int) -> None:
        self._write(_REACHED, max(number, self._read(_REACHED)))

    def has_reached(self, number: int) -> bool:
        return self._read(_REACHED) >= number

    def is_destroyed(self) -> bool:
        return bool(self._read(_DESTROYED))

    def close(self) -> None:
        if not self.imported:
            self._write(_DESTROYED, 1)

    def _read(self, offset: int) -> int:
        return int.from_bytes(os.pread(self.pages.descriptor, 8, offset), "little")

    def _write(self, offset: int, value: int) -> None:
        os.pwrite(self.pages.descriptor, value.to_bytes(8, "little"), offset)
