"""Work requests as values, each with the completion that the specification promises for it."""

import ctypes
import socket
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from hva.drivers.verbs.constants import Opcode, SendFlag, Status, WcOpcode
from hva.drivers.verbs.structs import SendWr, Sge
from hva.kit.verbs.memory import Region, Remote
from hva.model.units import format_size

# One region, or a list of them to gather from or scatter to.
Local = Region | Sequence[Region]

_COMPLETES_AS = {
    Opcode.RDMA_WRITE: (WcOpcode.RDMA_WRITE, "write"),
    Opcode.RDMA_WRITE_WITH_IMM: (WcOpcode.RDMA_WRITE, "write with immediate"),
    Opcode.SEND: (WcOpcode.SEND, "send"),
    Opcode.SEND_WITH_IMM: (WcOpcode.SEND, "send with immediate"),
    Opcode.RDMA_READ: (WcOpcode.RDMA_READ, "read"),
    Opcode.ATOMIC_CMP_AND_SWP: (WcOpcode.COMP_SWAP, "compare-and-swap"),
    Opcode.ATOMIC_FETCH_AND_ADD: (WcOpcode.FETCH_ADD, "fetch-and-add"),
}
_ATOMICS = (Opcode.ATOMIC_CMP_AND_SWP, Opcode.ATOMIC_FETCH_AND_ADD)
# The Q_Key of every datagram queue pair. Keys with the top bit set take privilege.
QKEY = 0x11111111


@dataclass(frozen=True)
class Destination:
    """The address handle and queue pair that a datagram goes to."""

    address_handle: int
    qp_number: int


@dataclass(frozen=True)
class ExpectedCompletion:
    """The fields that a completion must have. A failed one defines only the status, the id and the queue pair."""

    # The work request's opcode, for `Mismatch.call`.
    call: str
    what: str
    opcode: WcOpcode
    statuses: tuple[Status, ...] = (Status.SUCCESS,)
    signalled: bool = True
    # None where the specification leaves it undefined.
    length: int | None = None
    immediate: int | None = None


@dataclass(frozen=True)
class Work:
    """A request for the send queue."""

    opcode: Opcode
    local: tuple[Region, ...]
    target: Remote | Destination | None = None
    immediate: int | None = None
    compare_add: int = 0
    swap: int = 0
    flags: int = SendFlag.SIGNALED
    statuses: tuple[Status, ...] = (Status.SUCCESS,)

    def unsignalled(self) -> "Work":
        return replace(self, flags=self.flags & ~SendFlag.SIGNALED)

    def inline(self) -> "Work":
        """Returns the request as inline: the CPU copies the data in, so it needs no key and may be reused at once."""
        return replace(self, flags=self.flags | SendFlag.INLINE)

    def refused(self, *statuses: Status) -> "Work":
        """Returns the request, now expected to end with one of these errors."""
        return replace(self, statuses=statuses)

    @property
    def expected(self) -> ExpectedCompletion:
        (opcode, words), size = _COMPLETES_AS[self.opcode], sum(region.size for region in self.local)
        length = size if self.opcode == Opcode.RDMA_READ or self.opcode in _ATOMICS else None
        signalled = bool(self.flags & SendFlag.SIGNALED)
        return ExpectedCompletion(
            self.opcode.name, f"{format_size(size)} {words}", opcode, self.statuses, signalled, length
        )

    def encode(self, request: SendWr) -> None:
        request.opcode, request.send_flags = self.opcode, self.flags
        request.imm_data = socket.htonl(self.immediate or 0)
        request.sg_list, request.num_sge = scatter_list(self.local)
        if isinstance(self.target, Destination):
            ud = request.wr.ud
            ud.ah, ud.remote_qpn, ud.remote_qkey = self.target.address_handle, self.target.qp_number, QKEY
        elif self.target and self.opcode in _ATOMICS:
            atomic = request.wr.atomic
            atomic.remote_addr, atomic.rkey = self.target.address, self.target.rkey
            atomic.compare_add, atomic.swap = self.compare_add, self.swap
        elif self.target:
            request.wr.rdma.remote_addr, request.wr.rdma.rkey = self.target.address, self.target.rkey


def write(source: Local, target: Remote, immediate: int | None = None) -> Work:
    opcode = Opcode.RDMA_WRITE if immediate is None else Opcode.RDMA_WRITE_WITH_IMM
    return Work(opcode, regions_of(source), target, immediate)


def read(target: Local, source: Remote) -> Work:
    return Work(Opcode.RDMA_READ, regions_of(target), source)


def send(source: Local, immediate: int | None = None, to: Destination | None = None) -> Work:
    return Work(Opcode.SEND if immediate is None else Opcode.SEND_WITH_IMM, regions_of(source), to, immediate)


def fetch_add(previous: Region, word: Remote, addend: int) -> Work:
    return Work(Opcode.ATOMIC_FETCH_AND_ADD, (previous,), word, compare_add=addend)


def compare_swap(previous: Region, word: Remote, expected: int, new: int) -> Work:
    return Work(Opcode.ATOMIC_CMP_AND_SWP, (previous,), word, compare_add=expected, swap=new)


def last_signalled(works: Sequence[Work]) -> list[Work]:
    """Returns the chain as a collective's proxy posts it: with one completion, at its end."""
    return [*(work.unsignalled() for work in works[:-1]), works[-1]]


def regions_of(local: Local) -> tuple[Region, ...]:
    return (local,) if isinstance(local, Region) else tuple(local)


def scatter_list(regions: Sequence[Region]) -> tuple[Any, int]:
    """Returns the SGEs and their count. Empty regions are left out: to some NICs a length of 0 means 2 GiB."""
    entries = [Sge(region.address, region.size, region.lkey) for region in regions if region.size]
    return (Sge * len(entries))(*entries), len(entries)


def chain_of(works: Sequence[Work], ids: Sequence[int]) -> "ctypes.Array[SendWr]":
    """Returns the requests in C's form, linked in order."""
    chain = (SendWr * len(works))()
    for position, (work, wr_id) in enumerate(zip(works, ids, strict=True)):
        work.encode(request := chain[position])
        request.wr_id = wr_id
        if position:
            chain[position - 1].next = ctypes.addressof(request)
    return chain
