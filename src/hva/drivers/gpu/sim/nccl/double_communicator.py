"""What the test double's operations do, once a stream reaches them."""

import ctypes
import threading
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from hva.drivers.gpu.sim.nccl.double_faults import Words
from hva.drivers.gpu.sim.nccl.double_log import Code, DoubleError, Log
from hva.drivers.gpu.sim.nccl.double_mesh import Bytes, Mesh, Message
from hva.drivers.gpu.sim.nccl.double_routes import Routes
from hva.drivers.gpu.sim.resources import Context, Operation, Resource
from hva.drivers.gpu.sim.status import Status, require

ncclInt32, ncclFloat32, ncclBfloat16 = 2, 7, 9
# The bytes of an element, by ncclDataType_t.
WIDTHS = (1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1)
SUMMABLE = (ncclInt32, ncclFloat32, ncclBfloat16)

# What a slow host or layer adds to each operation, and to each byte.
_SLOW_S, _SLOW_S_PER_BYTE = 0.02, 1e-7
_NOTHING: Bytes = np.empty(0, np.uint8)


@dataclass(frozen=True)
class Span:
    address: int
    size: int

    def view(self) -> Bytes:
        if not self.size:
            return _NOTHING
        return np.frombuffer(memoryview((ctypes.c_char * self.size).from_address(self.address)), np.uint8)


@dataclass(frozen=True)
class Call:
    """One operation's arguments."""

    # What the ranks must agree on.
    label: str
    datatype: int
    source: Span
    target: Span
    # The root of a broadcast, or the other end of a send or a receive.
    peer: int = 0


@dataclass(eq=False, kw_only=True)
class Communicator(Resource):
    context: Context
    rank: int
    ranks: int
    host: str
    mesh: Mesh
    routes: Routes
    words: Words
    log: Log
    error: Code = Code.SUCCESS
    destroyed: bool = False
    aborted: threading.Event = field(default_factory=threading.Event)
    # The last operation that was queued. The next one follows it, on whatever stream.
    last: list[Operation] = field(default_factory=list)
    _running: threading.Lock = field(default_factory=threading.Lock)

    def run(self, operation: Callable[[], None]) -> None:
        """Runs an operation. After an error it stays on its stream until the abort, as a real kernel does."""
        with self._running:
            require(not self.destroyed, "the communicator has been destroyed", Status.ILLEGAL_ADDRESS)
            try:
                if not (self.error or self.aborted.is_set()):
                    operation()
            except DoubleError as error:
                if not self.aborted.is_set():
                    self.log.warn(str(error))
                    self.error = error.code
        if self.error:
            self.aborted.wait()

    def abort(self) -> None:
        self.aborted.set()
        self.mesh.interrupt()
        with self._running:
            self.mesh.close()

    def all_reduce(self, call: Call) -> None:
        """Sums a share of the elements on each rank, and then gathers the shares."""
        shares = self._split(call.target.view(), call)
        self._sum_into(shares[self.rank], call)
        self._swap(call, [shares[self.rank]] * self.ranks, shares)

    def reduce_scatter(self, call: Call) -> None:
        self._sum_into(call.target.view(), call)

    def all_gather(self, call: Call) -> None:
        source, shares = call.source.view(), self._split(call.target.view(), call)
        layers = self.routes.ring(self.handle, may_use_nvls=True)
        self._swap(call, self._through(layers, [source] * self.ranks), shares)
        shares[self.rank][:] = source

    def broadcast(self, call: Call) -> None:
        source, target = call.source.view(), call.target.view()
        layers = self.routes.ring(self.handle, may_use_nvls=False)
        incoming = [target if peer == call.peer else _NOTHING for peer in range(self.ranks)]
        self._swap(call, self._through(layers, [source] * self.ranks), incoming)
        if self.rank == call.peer:
            target[:] = source

    def all_to_all(self, call: Call) -> None:
        outgoing, incoming = self._split(call.source.view(), call), self._split(call.target.view(), call)
        layers = set[str]().union(*map(self.routes.send_to, range(self.ranks)))
        for peer in range(self.ranks):
            self.routes.receive_from(peer)
        self._swap(call, self._through(layers, outgoing), incoming)
        incoming[self.rank][:] = outgoing[self.rank]

    def send_and_receive(self, sends: Sequence[Call], receives: Sequence[Call]) -> None:
        """Runs a group's sends and receives side by side."""
        outgoing = [
            Message(call.peer, call.label, *self._through(self.routes.send_to(call.peer), [call.source.view()]))
            for call in sends
            if call.peer != self.rank
        ]
        for call in receives:
            self.routes.receive_from(call.peer)
        incoming = [Message(call.peer, call.label, call.target.view()) for call in receives if call.peer != self.rank]
        self.mesh.exchange(outgoing, incoming)
        own = ([call for call in calls if call.peer == self.rank] for calls in (sends, receives))
        for send, receive in zip(*own, strict=True):
            receive.target.view()[:] = send.source.view()

    def _split(self, data: Bytes, call: Call) -> list[Bytes]:
        """Returns a share of whole elements for each rank."""
        width = WIDTHS[call.datatype]
        edges = [len(data) // width * rank // self.ranks * width for rank in range(self.ranks + 1)]
        return [data[edges[rank] : edges[rank + 1]] for rank in range(self.ranks)]

    def _sum_into(self, target: Bytes, call: Call) -> None:
        """Sums this rank's share of every rank's input, in the order in which a ring would."""
        outgoing = self._split(call.source.view(), call)
        terms = [np.empty_like(target) for _ in range(self.ranks)]
        layers = self.routes.ring(self.handle, may_use_nvls=True)
        self._swap(call, self._through(layers, outgoing, call.datatype), terms)
        terms[self.rank] = outgoing[self.rank]
        total, *others = terms[self.rank + 1 :] + terms[: self.rank + 1]
        for term in others:
            _add(total, term, call.datatype)
        target[:] = total

    def _swap(self, call: Call, outgoing: Sequence[Bytes], incoming: Sequence[Bytes]) -> None:
        peers = [peer for peer in range(self.ranks) if peer != self.rank]
        self.mesh.exchange(
            [Message(peer, call.label, outgoing[peer]) for peer in peers],
            [Message(peer, call.label, incoming[peer]) for peer in peers],
        )

    def _through(self, layers: Collection[str], data: Sequence[Bytes], summed: int | None = None) -> Sequence[Bytes]:
        """Returns the data as it leaves this rank, after the faults of its host and of these layers."""
        if self.words.strikes("hang", self.host, layers):
            self.aborted.wait()
        if self.words.strikes("slow", self.host, layers):
            self.aborted.wait(_SLOW_S + _SLOW_S_PER_BYTE * sum(map(len, data)))
        if self.words.strikes("spoil", self.host, layers):
            return [_spoiled(each, summed) for each in data]
        return data


def _add(total: Bytes, term: Bytes, datatype: int) -> None:
    """Adds to the total, and rounds it to the nearest even value of its type."""
    with np.errstate(all="ignore"):
        if datatype != ncclBfloat16:
            kind = np.int32 if datatype == ncclInt32 else np.float32
            np.add(total.view(kind), term.view(kind), out=total.view(kind))
            return
        bits, other = (np.left_shift(each.view(np.uint16), 16, dtype=np.uint32) for each in (total, term))
        np.add(bits.view(np.float32), other.view(np.float32), out=bits.view(np.float32))
        bits += (bits >> 16 & 1) + 0x7FFF
        total.view(np.uint16)[:] = bits >> 16


def _spoiled(data: Bytes, summed: int | None) -> Bytes:
    """Returns a copy with one wrong element. A term of a sum grows, so that no rounding or other fault undoes it."""
    copy = data.copy()
    if len(copy) and summed is None:
        copy[len(copy) // 2] ^= 0x10
    elif len(copy) and summed is not None:
        width = WIDTHS[summed]
        start = len(copy) // width // 2 * width
        _add(copy[start : start + width], np.array([0x5A] * (width - 1) + [0x4D], np.uint8), summed)
    return copy
