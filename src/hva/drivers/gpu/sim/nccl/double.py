"""A test double of NCCL and RCCL over the simulated GPU, with the C interface of nccl.h.

It tests hva's oracles and its blame, never a library or hardware. See docs/dev/simulator.md.
"""

import ctypes
import itertools
import os
import secrets
import socket
import threading
import traceback
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, Literal

import msgspec
import numpy as np

from hva.drivers.gpu.sim import simulator
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Export, Function, Int, Out, Out32, Out64, Size
from hva.drivers.gpu.sim.nccl.double_communicator import SUMMABLE, WIDTHS, Call, Communicator, Span
from hva.drivers.gpu.sim.nccl.double_faults import VARIABLE, Words
from hva.drivers.gpu.sim.nccl.double_log import Code, DoubleError, Log, expect
from hva.drivers.gpu.sim.nccl.double_mesh import Mesh, Message
from hva.drivers.gpu.sim.nccl.double_routes import Member, Routes, describe
from hva.drivers.gpu.sim.resources import Resource, Stream, Work
from hva.drivers.gpu.sim.status import Api, RefusalError, Status, crash

ncclSum = 0
_VERSIONS: dict[Api, tuple[int, ...]] = {"cuda": (2, 28, 9), "hip": (2, 27, 7)}
_ID_PREFIX = b"hva-double-"
_MEMBER_BYTES = 1024
_FLOOD = 5000
_ERROR_TEXTS = {
    code: ctypes.create_string_buffer(text)
    for code, text in enumerate(
        (
            b"no error",
            b"unhandled cuda error",
            b"unhandled system error",
            b"internal error",
            b"invalid argument",
            b"invalid usage",
            b"remote process exited or there was a network error",
            b"NCCL operation in progress",
        )
    )
}
_UNKNOWN_TEXT = ctypes.create_string_buffer(b"unknown result code")

_EXPORTS: dict[str, Export] = {}
_host = socket.gethostname()


class UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_char * 128),)


@dataclass(frozen=True)
class Request:
    """An operation that has been checked, and not yet queued."""

    communicator: Communicator
    stream: Stream
    operation: Callable[[Communicator, Call], None] | Literal["send", "receive"]
    call: Call
    regions: tuple[Resource, ...]


class Group(threading.local):
    def __init__(self) -> None:
        self.depth = 0
        self.requests: list[Request] = []
        # The first error inside the group, which its end returns too.
        self.error: DoubleError | None = None


class Double:
    """One loaded library."""

    def __init__(self, driver: Driver, host: str, environment: Mapping[str, str]) -> None:
        """Raises LibraryError for a word that the variable doesn't take."""
        self.driver, self.host, self._environment = driver, host, environment
        self.words = Words.parse(environment.get(VARIABLE, ""), _EXPORTS)
        self.version = self.words.version() or _VERSIONS[driver.api]
        self.communicators: dict[int, Communicator] = {}
        self.handles = itertools.count(0x51A1_0000_0000, 16)
        self.group = Group()
        self.last_error = ctypes.create_string_buffer(1024)
        self._callbacks: dict[str, Any] = {}

    @cached_property
    def settings(self) -> Mapping[str, str]:
        """Reads the settings at their first use, and never again, as the real library does."""
        return dict(self._environment)

    @cached_property
    def log(self) -> Log:
        log, version = Log(self.host, self.settings), ".".join(map(str, self.version))
        log.version(f"NCCL version {version}+cuda13.0" if self.driver.api == "cuda" else f"RCCL version : {version}")
        return log

    def address_of(self, symbol: str) -> int | None:
        cuda = self.driver.api == "cuda"
        lacks = {"ncclAlltoAll": not cuda or self.version < (2, 28), "ncclAllToAll": cuda}
        if symbol not in _EXPORTS or lacks.get(symbol):
            return None
        if symbol not in self._callbacks:
            self._callbacks.setdefault(symbol, self._callback(symbol))
        return ctypes.cast(self._callbacks[symbol], ctypes.c_void_p).value

    def communicator(self, handle: int) -> Communicator:
        expect(handle in self.communicators, f"{handle:#x} is no live communicator")
        return self.communicators[handle]

    def _callback(self, symbol: str) -> Any:
        export = _EXPORTS[symbol]
        parameters, result = export.prototype()
        outs = [kind if issubclass(kind, Out) else None for kind in parameters]

        def callback(*args: Any) -> Any:
            if f"crash={symbol}" in self.words:
                crash()
            # ctypes would print an exception that got past here, and return whatever was in the register.
            try:
                value = export.function(self, *(out(arg) if out else arg for out, arg in zip(outs, args, strict=True)))
            except BaseException as error:
                return self._report(symbol, error)
            return value if result else Code.SUCCESS

        c_types = [ctypes.c_uint64 if out else kind for out, kind in zip(outs, parameters, strict=True)]
        return ctypes.CFUNCTYPE(result or ctypes.c_int, *c_types)(callback)

    def _report(self, symbol: str, error: BaseException) -> Code:
        if isinstance(error, RefusalError):
            invalid = error.status[self.driver.api] == Status.INVALID_VALUE
            error = DoubleError(Code.INVALID_ARGUMENT if invalid else Code.UNHANDLED_CUDA_ERROR, str(error))
        elif isinstance(error, OSError):
            error = DoubleError(
                Code.REMOTE_ERROR if isinstance(error, ConnectionError) else Code.SYSTEM_ERROR, f"{error}"
            )
        elif not isinstance(error, DoubleError):
            error = DoubleError(Code.INTERNAL_ERROR, "".join(traceback.format_exception(error)))
        if self.group.depth:
            self.group.error = self.group.error or error
        self.log.warn(f"{symbol} : {error}")
        return error.code


def prepare(host: str) -> None:
    """Takes the name that the run gives this host. Call it before `address_of`."""
    global _host  # noqa: PLW0603
    _host = host


def address_of(api: Api) -> Callable[[str], int | None]:
    """Returns the function that a `Table` takes in place of a real library's `address_of`. Raises LibraryError."""
    return _loaded(api).address_of


@cache
def _loaded(api: Api) -> Double:
    return Double(simulator(api).driver, _host, os.environ)


def _export(*symbols: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _EXPORTS.update(dict.fromkeys(symbols, Export(function, before_init=True)))
        return function

    return register


@_export("ncclGetVersion")
def get_version(double: Double, out: Out32) -> None:
    major, minor, patch = double.version
    out.set(major * (10000 if double.version >= (2, 9) else 1000) + minor * 100 + patch)


@_export("ncclGetErrorString")
def get_error_string(_double: Double, code: Int) -> Address:
    return ctypes.addressof(_ERROR_TEXTS.get(code, _UNKNOWN_TEXT))


@_export("ncclGetLastError")
def get_last_error(double: Double, _handle: Address) -> Address:
    double.last_error.value = double.log.last_warning.encode(errors="replace")[: len(double.last_error) - 1]
    return ctypes.addressof(double.last_error)


@_export("ncclGetUniqueId")
def get_unique_id(_double: Double, address: Address) -> None:
    expect(address, "the id is NULL")
    name = (_ID_PREFIX + secrets.token_hex(16).encode()).ljust(ctypes.sizeof(UniqueId), b"\0")
    ctypes.memmove(address, name, len(name))


@_export("ncclCommInitRank")
def init_rank(double: Double, out: Out64, ranks: Int, unique: UniqueId, rank: Int) -> None:
    driver, log = double.driver, double.log
    expect(0 <= rank < ranks, f"there is no rank {rank} of {ranks}")
    expect(unique.internal.startswith(_ID_PREFIX), "the id is not from ncclGetUniqueId")
    expect(not double.group.depth, "a start inside a group is not simulated", Code.INVALID_USAGE)
    with driver.lock:
        driver.admit()
        context = driver.context()
    log.ordinal = driver.devices.index(context.device)
    me = describe(context.device, double.host, double.settings, double.words, log)
    with ExitStack() as on_error:
        mesh = Mesh(unique.internal.decode(), rank, ranks)
        on_error.callback(mesh.close)
        routes = Routes(driver.api, rank, _introduce(mesh, me, rank, ranks), log)
        on_error.pop_all()
    handle = next(double.handles)
    double.communicators[handle] = Communicator(
        context=context,
        handle=handle,
        rank=rank,
        ranks=ranks,
        host=double.host,
        mesh=mesh,
        routes=routes,
        words=double.words,
        log=log,
    )
    routes.announce(handle)
    for _ in range(_FLOOD if "flood" in double.words else 0):
        log.warn("[Proxy Service] Poll failed, trying again")
    out.set(handle)


def _introduce(mesh: Mesh, me: Member, rank: int, ranks: int) -> list[Member]:
    """Tells every rank of this one, and returns what all have told."""
    text = msgspec.json.encode(me).ljust(_MEMBER_BYTES)
    expect(len(text) == _MEMBER_BYTES, "the host's name is too long")
    rows = np.frombuffer(bytearray(text * ranks), np.uint8).reshape(ranks, -1)
    peers = [peer for peer in range(ranks) if peer != rank]
    mesh.exchange(
        [Message(peer, "ncclCommInitRank", rows[rank]) for peer in peers],
        [Message(peer, "ncclCommInitRank", rows[peer]) for peer in peers],
    )
    return [msgspec.json.decode(row.tobytes(), type=Member) for row in rows]


@_export("ncclCommCount")
def count_ranks(double: Double, handle: Address, out: Out32) -> None:
    out.set(double.communicator(handle).ranks)


@_export("ncclCommUserRank")
def user_rank(double: Double, handle: Address, out: Out32) -> None:
    out.set(double.communicator(handle).rank)


@_export("ncclCommGetAsyncError")
def get_async_error(double: Double, handle: Address, out: Out32) -> None:
    out.set(double.communicator(handle).error)


@_export("ncclCommAbort")
def abort(double: Double, handle: Address) -> None:
    if handle:
        double.communicator(handle).abort()
        del double.communicators[handle]


@_export("ncclCommDestroy")
def destroy(double: Double, handle: Address) -> None:
    """Waits for the communicator's work, unless that has already failed."""
    if handle:
        communicator, scheduler = double.communicator(handle), double.driver.scheduler
        if not communicator.error:
            with double.driver.lock:
                scheduler.finish(scheduler.using(communicator))
            communicator.destroyed = True
        abort(double, handle)


@_export("ncclGroupStart")
def group_start(double: Double) -> None:
    double.group.depth += 1


@_export("ncclGroupEnd")
def group_end(double: Double) -> None:
    group = double.group
    expect(group.depth, "not in a group call", Code.INVALID_USAGE)
    group.depth -= 1
    if not group.depth:
        requests, error, group.requests, group.error = group.requests, group.error, [], None
        if error:
            raise error
        _launch(double, requests)


@_export("ncclAllReduce")
def all_reduce(
    double: Double,
    source: Address,
    target: Address,
    count: Size,
    datatype: Int,
    op: Int,
    comm: Address,
    stream: Address,
) -> None:
    size = _size(count, datatype, op)
    call = Call(_label("AllReduce", count, datatype), datatype, Span(source, size), Span(target, size))
    _submit(double, comm, stream, Communicator.all_reduce, call, in_place=source == target)


@_export("ncclReduceScatter")
def reduce_scatter(
    double: Double,
    source: Address,
    target: Address,
    count: Size,
    datatype: Int,
    op: Int,
    comm: Address,
    stream: Address,
) -> None:
    size, me = _size(count, datatype, op), double.communicator(comm)
    call = Call(_label("ReduceScatter", count, datatype), datatype, Span(source, size * me.ranks), Span(target, size))
    _submit(double, comm, stream, Communicator.reduce_scatter, call, in_place=target == source + size * me.rank)


@_export("ncclAllGather")
def all_gather(
    double: Double, source: Address, target: Address, count: Size, datatype: Int, comm: Address, stream: Address
) -> None:
    size, me = _size(count, datatype), double.communicator(comm)
    call = Call(_label("AllGather", count, datatype), datatype, Span(source, size), Span(target, size * me.ranks))
    _submit(double, comm, stream, Communicator.all_gather, call, in_place=source == target + size * me.rank)


@_export("ncclBroadcast")
def broadcast(
    double: Double,
    source: Address,
    target: Address,
    count: Size,
    datatype: Int,
    root: Int,
    comm: Address,
    stream: Address,
) -> None:
    size, label = _size(count, datatype), f"{_label('Broadcast', count, datatype)} from rank {root}"
    read = Span(source, size if root == double.communicator(comm).rank else 0)
    call = Call(label, datatype, read, Span(target, size), root)
    _submit(double, comm, stream, Communicator.broadcast, call, in_place=source == target)


@_export("ncclAlltoAll", "ncclAllToAll")
def all_to_all(
    double: Double, source: Address, target: Address, count: Size, datatype: Int, comm: Address, stream: Address
) -> None:
    size = _size(count, datatype) * double.communicator(comm).ranks
    call = Call(_label("AlltoAll", count, datatype), datatype, Span(source, size), Span(target, size))
    _submit(double, comm, stream, Communicator.all_to_all, call)


@_export("ncclSend")
def send(
    double: Double, source: Address, count: Size, datatype: Int, peer: Int, comm: Address, stream: Address
) -> None:
    call = Call(_label("SendRecv", count, datatype), datatype, Span(source, _size(count, datatype)), Span(0, 0), peer)
    _submit(double, comm, stream, "send", call)


@_export("ncclRecv")
def recv(
    double: Double, target: Address, count: Size, datatype: Int, peer: Int, comm: Address, stream: Address
) -> None:
    call = Call(_label("SendRecv", count, datatype), datatype, Span(0, 0), Span(target, _size(count, datatype)), peer)
    _submit(double, comm, stream, "receive", call)


def _size(count: int, datatype: int, op: int | None = None) -> int:
    expect(0 <= datatype < len(WIDTHS), f"invalid type {datatype}")
    expect(
        op is None or (op == ncclSum and datatype in SUMMABLE), f"operation {op} on type {datatype} is not simulated"
    )
    return count * WIDTHS[datatype]


def _label(operation: str, count: int, datatype: int) -> str:
    return f"{operation} of {count} elements of type {datatype}"


def _submit(
    double: Double,
    handle: int,
    stream_handle: int,
    operation: Callable[[Communicator, Call], None] | Literal["send", "receive"],
    call: Call,
    *,
    in_place: bool = False,
) -> None:
    """Checks an operation, and queues it unless a group is open."""
    driver, communicator, source, target = double.driver, double.communicator(handle), call.source, call.target
    expect(0 <= call.peer < communicator.ranks, f"there is no rank {call.peer} of {communicator.ranks}")
    apart = source.address + source.size <= target.address or target.address + target.size <= source.address
    expect(apart or in_place or not source.size, "the buffers overlap, and the operation is not in place")
    regions: list[Resource] = []
    with driver.lock:
        driver.admit()
        stream = driver.stream(stream_handle)
        expect(stream.context is communicator.context, "the stream is on another device", Code.UNHANDLED_CUDA_ERROR)
        for span in (span for span in (source, target) if span.size):
            found = driver.memory.span(span.address, span.size)
            expect(found and found[0].reachable_from(stream.context), f"the device can't reach {span.address:#x}")
            expect(span.address % WIDTHS[call.datatype] == 0, f"{span.address:#x} is misaligned")
            regions += found
    request = Request(communicator, stream, operation, call, tuple(regions))
    if double.group.depth:
        double.group.requests.append(request)
    else:
        _launch(double, [request])


def _launch(double: Double, requests: list[Request]) -> None:
    """Queues a group's collectives in turn, and then all its sends and receives as one piece of work."""
    if not requests:
        return
    communicator, stream = requests[0].communicator, requests[0].stream
    alike = all(each.communicator is communicator and each.stream is stream for each in requests)
    expect(alike, "a group of several communicators or streams is not simulated", Code.INVALID_USAGE)
    sends, receives = ([each.call for each in requests if each.operation == kind] for kind in ("send", "receive"))
    sent, received = ([call.label for call in calls if call.peer == communicator.rank] for calls in (sends, receives))
    expect(sent == received, "a send to the rank itself has no matching receive", Code.INVALID_USAGE)
    steps = [
        partial(each.operation, communicator, each.call)
        for each in requests
        if not isinstance(each.operation, str) and each.call.target.size
    ]
    if sends or receives:
        steps.append(partial(communicator.send_and_receive, sends, receives))
    uses = (communicator, *(region for each in requests for region in each.regions))
    with double.driver.lock:
        for step in steps:
            # Other ranks wait for it, so it starts by itself if this one never asks.
            work = Work(run=partial(communicator.run, step), uses=uses, threaded=True, watched=True)
            operation = double.driver.scheduler.enqueue(stream, work, communicator.last)
            if not stream.capture:
                communicator.last = [operation]
