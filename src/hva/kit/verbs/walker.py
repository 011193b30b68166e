"""A random walk over a NIC's regions and queue pairs, beside a model of it in plain bytes."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from hva.kit.patterns import render
from hva.kit.verbs.completions import Cq, PostedRequest
from hva.kit.verbs.domain import Domain
from hva.kit.verbs.memory import HostRegion
from hva.kit.verbs.qp import Qp, Shape
from hva.kit.verbs.work import read, send, write
from hva.kit.walks import Span, Walker
from hva.model.units import KiB

_LARGEST = 64 * KiB
_PAGE = 4 * KiB
_CONNECTIONS = 3
_MOST_REGIONS = 6
_MOST_PENDING = 8


@dataclass
class _Transfer:
    target: Span
    source: Span
    # The data is in memory once all of these have completed.
    posted_requests: list[PostedRequest]


class NicWalker(Walker):
    """A walk whose transfers run at once unless one writes what another touches. Each is verified on completion."""

    def __init__(self, domain: Domain, number: int = 0) -> None:
        super().__init__(domain.trial, number)
        self._domain = domain
        shape = Shape(cq=Cq(domain.port, depth=256))
        self._connections = [domain.loopback(shape) for _ in range(_CONNECTIONS)]
        self._pending: list[deque[_Transfer]] = [deque() for _ in self._connections]
        mtu = self._connections[0][0].mtu
        self._edges = (1, 64, mtu, 2 * mtu, _PAGE, 4 * _PAGE)
        limits = domain.port.limits
        self._ways = {"write": self._write, "send": self._send}
        if limits.max_qp_rd_atom and limits.max_qp_init_rd_atom:
            self._ways["read"] = self._read
        self._regions: dict[int, HostRegion] = {}
        self._models: dict[int, bytearray] = {}
        self._made = 0

    def moves(self) -> Mapping[Callable[[], None], int]:
        if len(self._regions) < 2:
            return {self._register: 1}
        room = len(self._regions) < _MOST_REGIONS
        return {self._register: 3 * room, self._deregister: 1, self._post: 10, self._poll: 2 * any(self._pending)}

    def finish(self) -> None:
        while self._regions:
            self._deregister()

    def _register(self) -> None:
        pattern, size = self.pattern(), self.edge(self._edges[2:], self.trial.size(_LARGEST))
        misalignment = self.dice.choice((0, 1, _PAGE - 1))
        number = self._made = self._made + 1
        self.log(f"register b{number}, {size} B from byte {misalignment} of a page")
        self._regions[number] = self._domain.region(size, pattern, misalignment=misalignment)
        self._models[number] = bytearray(render(pattern, size))

    def _deregister(self) -> None:
        number = self.dice.choice(list(self._regions))
        whole = Span(number, 0, self._regions[number].size)
        self._complete_while(lambda transfer: whole.overlaps(transfer.target) or whole.overlaps(transfer.source))
        self.log(f"verify and deregister b{number}")
        self._regions[number].expect(bytes(self._models.pop(number)), f"b{number}")
        self._domain.free(self._regions.pop(number).handle)

    def _post(self) -> None:
        pair = self.dice.sample(list(self._regions), 2)
        size = self.edge(self._edges, min(self._regions[number].size for number in pair))
        target, source = (self.span(number, self._regions[number].size, size) for number in pair)
        connection, way = self.dice.randrange(_CONNECTIONS), self.dice.choice(list(self._ways))
        self._complete_while(
            lambda other: (
                target.overlaps(other.target) or target.overlaps(other.source) or source.overlaps(other.target)
            )
        )
        if len(self._pending[connection]) == _MOST_PENDING:
            self._complete_oldest(connection)
        # New bytes, or a transfer that repeats an earlier one could be lost unseen.
        self._part(target).fill(self.pattern())
        self.log(f"post a {way} of {source} to {target} on q{connection}")
        posted_requests = self._ways[way](*self._connections[connection], self._part(target), self._part(source))
        self._models[target.buffer][target.slice] = self._models[source.buffer][source.slice]
        self._pending[connection].append(_Transfer(target, source, posted_requests))

    def _write(self, near: Qp, far: Qp, target: HostRegion, source: HostRegion) -> list[PostedRequest]:
        """Writes as NCCL does: the data unsignalled, and then an empty write whose immediate tells the receiver."""
        immediate = self.dice.getrandbits(32)
        arrival = far.receive_write(0, immediate)
        return [near.post(write(source, target.remote).unsignalled(), write((), target.remote, immediate)), arrival]

    def _send(self, near: Qp, far: Qp, target: HostRegion, source: HostRegion) -> list[PostedRequest]:
        arrival = far.receive(target)
        return [near.post(send(source)), arrival]

    def _read(self, near: Qp, far: Qp, target: HostRegion, source: HostRegion) -> list[PostedRequest]:
        return [near.post(read(target, source.remote))]

    def _poll(self) -> None:
        self._complete_oldest(self.dice.choice([number for number, queue in enumerate(self._pending) if queue]))

    def _complete_while(self, in_the_way: Callable[[_Transfer], bool]) -> None:
        for connection, queue in enumerate(self._pending):
            while any(map(in_the_way, queue)):
                self._complete_oldest(connection)

    def _complete_oldest(self, connection: int) -> None:
        transfer = self._pending[connection].popleft()
        target = transfer.target
        self.log(f"poll q{connection}, and verify {target}")
        for posted in transfer.posted_requests:
            posted.wait()
        self._part(target).expect(bytes(self._models[target.buffer][target.slice]), str(target))

    def _part(self, span: Span) -> HostRegion:
        return self._regions[span.buffer].part(span.offset, span.size)
