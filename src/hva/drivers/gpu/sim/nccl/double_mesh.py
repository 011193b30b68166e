"""Moves the test double's data between ranks, through Unix sockets with abstract names, which leave no file."""

import select
import socket
import struct
import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from hva.drivers.gpu.sim.nccl.double_log import Code, DoubleError, expect

Bytes = NDArray[np.uint8]

_GREETING = struct.Struct("ii")
_LABEL = 96
_BUFFER = 1 << 20
_LONGEST_PAUSE_S = 0.05


class Message(NamedTuple):
    peer: int
    # Says which call it belongs to. Both ends must give the same label.
    label: str
    data: Bytes


@dataclass
class _Piece:
    """The bytes of a label or of data that have yet to move."""

    left: memoryview
    # For a label that is being received: the whole buffer, and what it should hold.
    whole: bytearray | None = None
    expected: str = ""


class Mesh:
    """A connection from one rank to each of the others."""

    def __init__(self, name: str, rank: int, ranks: int) -> None:
        """Blocks until every rank has come. Each connects to those before it."""
        self._rank = rank
        self._sockets: dict[int, socket.socket] = {}
        try:
            with socket.socket(socket.AF_UNIX) as listener:
                try:
                    listener.bind(f"\0{name}-{rank}")
                except OSError:
                    raise DoubleError(Code.INVALID_USAGE, f"rank {rank} has already checked in") from None
                listener.listen(ranks)
                for peer in range(rank):
                    self._sockets[peer] = _connect(f"\0{name}-{peer}")
                    self._sockets[peer].sendall(_GREETING.pack(rank, ranks))
                for _ in range(rank + 1, ranks):
                    self._admit(listener.accept()[0], ranks)
        except BaseException:
            self.close()
            raise
        for connection in self._sockets.values():
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER)
            connection.setblocking(False)

    def _admit(self, connection: socket.socket, ranks: int) -> None:
        with connection:
            greeting = connection.recv(_GREETING.size, socket.MSG_WAITALL)
            expect(len(greeting) == _GREETING.size, "a rank left while it connected", Code.REMOTE_ERROR)
            peer, its_ranks = _GREETING.unpack(greeting)
            why = f"rank {self._rank} counts {ranks} ranks, and rank {peer} counts {its_ranks}"
            expect(its_ranks == ranks, why, Code.INVALID_USAGE)
            self._sockets[peer] = connection.dup()

    def exchange(self, sends: Iterable[Message], receives: Iterable[Message]) -> None:
        """Sends and receives all these at once, in their order for each peer."""
        queues: dict[tuple[int, int], deque[_Piece]] = {}
        for peer, label, data in sends:
            pieces = _Piece(memoryview(label.encode().ljust(_LABEL))), _Piece(data.data)
            queues.setdefault((peer, select.POLLOUT), deque()).extend(pieces)
        for peer, label, data in receives:
            whole = bytearray(_LABEL)
            pieces = _Piece(memoryview(whole), whole, label), _Piece(data.data)
            queues.setdefault((peer, select.POLLIN), deque()).extend(pieces)
        while queues := {key: queue for key, queue in queues.items() if not self._move(*key, queue)}:
            poller = select.poll()
            for peer in {peer for peer, _ in queues}:
                poller.register(self._sockets[peer], sum(event for other, event in queues if other == peer))
            poller.poll()

    def _move(self, peer: int, event: int, queue: deque[_Piece]) -> bool:
        """Moves as much as it can without waiting, and tells whether that was all."""
        connection = self._sockets[peer]
        while queue:
            piece = queue[0]
            while piece.left.nbytes:
                try:
                    if event == select.POLLIN:
                        moved = connection.recv_into(piece.left)
                    else:
                        moved = connection.send(piece.left, socket.MSG_NOSIGNAL)
                except BlockingIOError:
                    return False
                except ConnectionError:
                    moved = 0
                expect(moved, f"Connection closed by remote peer, rank {peer}", Code.REMOTE_ERROR)
                piece.left = piece.left[moved:]
            if piece.whole:
                seen = piece.whole.decode(errors="replace").rstrip()
                why = f"rank {self._rank} is in {piece.expected}, and rank {peer} in {seen}"
                expect(seen == piece.expected, why, Code.INVALID_USAGE)
            queue.popleft()
        return True

    def interrupt(self) -> None:
        """Ends another thread's exchange."""
        for connection in self._sockets.values():
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def close(self) -> None:
        for connection in self._sockets.values():
            connection.close()


def _connect(name: str) -> socket.socket:
    """Connects to a rank, once it listens. Nothing signals that, so this tries until it does."""
    pause = 0.001
    while True:
        connection = socket.socket(socket.AF_UNIX)
        if connection.connect_ex(name) == 0:
            return connection
        connection.close()
        time.sleep(pause)
        pause = min(1.5 * pause, _LONGEST_PAUSE_S)
