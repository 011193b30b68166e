"""Collects what another process prints."""

import os
import select

from hva.agent.loop import Loop
from hva.model.units import KiB

_KEPT_AT_EACH_END = 8 * KiB
_PIPE_SIZE = 64 * KiB


class Capture:
    """Drains a pipe, keeping the start and the end of a flood. The other process writes to `sink`."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._source, self.sink = os.pipe()
        self._kept = bytearray()
        self._dropped = 0
        os.set_blocking(self._source, False)
        loop.watch(self._source, select.POLLIN, self._read)

    def take(self) -> str:
        """What was printed since the last time."""
        self._read()
        if self._dropped:
            self._kept[_KEPT_AT_EACH_END:_KEPT_AT_EACH_END] = f"\n[{self._dropped} bytes left out]\n".encode()
        text = self._kept.decode(errors="replace")
        self._kept.clear()
        self._dropped = 0
        return text

    def close(self) -> None:
        if self._source >= 0:
            self._loop.watch(self._source, select.POLLIN, None)
            os.close(self._source)
            self._source = -1

    def _read(self) -> None:
        if self._source < 0:
            return
        try:
            data = os.read(self._source, 16 * _PIPE_SIZE)
        except BlockingIOError:
            return
        if not data:
            self.close()
        self._kept += data
        if (excess := len(self._kept) - 2 * _KEPT_AT_EACH_END) > 0:
            del self._kept[_KEPT_AT_EACH_END : _KEPT_AT_EACH_END + excess]
            self._dropped += excess
