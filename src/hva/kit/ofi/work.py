"""The requests that an endpoint takes, each with the completion that it must give."""

from collections.abc import Callable, Sequence
from ctypes import c_void_p, pointer
from dataclasses import dataclass, replace
from typing import Any

from hva.drivers.ofi.constants import FI_ADDR_UNSPEC, Flag
from hva.drivers.ofi.structs import Iovec, Msg, MsgRma, RmaIov
from hva.kit.ofi.memory import Region, Remote
from hva.model.units import format_size

_NO_FLAGS = Flag(0)


@dataclass(frozen=True)
class Work:
    op: str
    region: Region
    # Gives the call's arguments after the endpoint, from the partner's number and the request's context.
    arguments: Callable[[int, int], Sequence[Any]]
    # What its completion must have: these flags at least, and each value that isn't None.
    flags: Flag
    length: int | None = None
    tag: int | None = None
    data: int | None = None
    # The errors with which it must end. None are expected unless `failing` gives some.
    errors: tuple[int, ...] = ()

    def failing(self, *errors: int) -> "Work":
        return replace(self, errors=errors)

    def __str__(self) -> str:
        return f"{format_size(self.region.size)} fi_{self.op}"


def send(source: Region) -> Work:
    return Work("send", source, lambda to, context: (*_buffer(source), to, context), Flag.MSG | Flag.SEND)


def sendmsg(source: Region, flags: Flag = _NO_FLAGS, data: int | None = None, header: Region | None = None) -> Work:
    """Returns a send. The provider gathers it from two buffers if there is a header."""
    parts = (header, source) if header else (source,)

    def arguments(to: int, context: int) -> Sequence[Any]:
        return Msg(*_vector(*parts), to, context, data or 0), _with_data(flags, data)

    return Work("sendmsg", source, arguments, Flag.MSG | Flag.SEND)


def recv(target: Region, length: int | None = None, data: int | None = None) -> Work:
    """Returns a receive for a message of `length` bytes, by default the target's, with this completion data."""

    def arguments(_: int, context: int) -> Sequence[Any]:
        return *_buffer(target), FI_ADDR_UNSPEC, context

    return Work("recv", target, arguments, Flag.MSG | Flag.RECV, target.size if length is None else length, data=data)


def recvmsg(target: Region, length: int | None = None, data: int | None = None, flags: Flag = _NO_FLAGS) -> Work:
    def arguments(_: int, context: int) -> Sequence[Any]:
        return Msg(*_vector(target), FI_ADDR_UNSPEC, context, 0), flags

    return replace(recv(target, length, data), op="recvmsg", arguments=arguments)


def tsend(source: Region, tag: int) -> Work:
    return Work("tsend", source, lambda to, context: (*_buffer(source), to, tag, context), Flag.TAGGED | Flag.SEND)


def trecv(target: Region, tag: int, length: int | None = None, ignore: int = 0) -> Work:
    """Returns a receive for a message with this tag. It matches any that differs only in the bits of `ignore`."""

    def arguments(_: int, context: int) -> Sequence[Any]:
        return *_buffer(target), FI_ADDR_UNSPEC, tag & ~ignore, ignore, context

    return replace(recv(target, length), op="trecv", arguments=arguments, flags=Flag.TAGGED | Flag.RECV, tag=tag)


def read(target: Region, source: Remote) -> Work:
    def arguments(to: int, context: int) -> Sequence[Any]:
        return *_buffer(target), to, source.address, source.key, context

    return Work("read", target, arguments, Flag.RMA | Flag.READ)


def write(source: Region, target: Remote) -> Work:
    """Returns a write. Its completion doesn't say that the data has arrived; that of a later read or message may."""
    return replace(read(source, target), op="write", flags=Flag.RMA | Flag.WRITE)


def writedata(source: Region, target: Remote, data: int) -> Work:
    """Returns a write that also gives the other end a completion, with this data, once all of it has arrived."""

    def arguments(to: int, context: int) -> Sequence[Any]:
        return *_buffer(source), data, to, target.address, target.key, context

    return Work("writedata", source, arguments, Flag.RMA | Flag.WRITE)


def writemsg(source: Region, target: Remote, flags: Flag = _NO_FLAGS, data: int | None = None) -> Work:
    def arguments(to: int, context: int) -> Sequence[Any]:
        there = pointer(RmaIov(target.address, source.size, target.key))
        return MsgRma(*_vector(source), to, there, 1, context, data or 0), _with_data(flags, data)

    return Work("writemsg", source, arguments, Flag.RMA | Flag.WRITE)


def readmsg(target: Region, source: Remote, flags: Flag = _NO_FLAGS) -> Work:
    return replace(writemsg(target, source, flags), op="readmsg", flags=Flag.RMA | Flag.READ)


def batched(regions: Sequence[Region]) -> list[tuple[Region, Flag]]:
    """Pairs each region with its request's flags in a batch: FI_MORE for all but the last."""
    return [(region, _NO_FLAGS if region is regions[-1] else Flag.MORE) for region in regions]


def _buffer(region: Region) -> tuple[int, int, int]:
    return region.address, region.size, region.descriptor


def _vector(*regions: Region) -> tuple[Any, Any, int]:
    count = len(regions)
    extents = (Iovec * count)(*[Iovec(region.address, region.size) for region in regions])
    return extents, (c_void_p * count)(*[region.descriptor for region in regions]), count


def _with_data(flags: Flag, data: int | None) -> Flag:
    return flags if data is None else flags | Flag.REMOTE_CQ_DATA
