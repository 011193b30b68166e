"""The test double as one loaded library: its state, and how a C call reaches one of its functions."""

import ctypes
import itertools
import threading
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal

from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Export, Function
from hva.drivers.gpu.sim.nccl.double_communicator import Call, Communicator
from hva.drivers.gpu.sim.nccl.double_faults import VARIABLE, Words
from hva.drivers.gpu.sim.nccl.double_log import Code, DoubleError, Log, expect
from hva.drivers.gpu.sim.resources import Resource, Stream
from hva.drivers.gpu.sim.status import Api, RefusalError, Status, crash

_VERSIONS: dict[Api, tuple[int, ...]] = {"cuda": (2, 28, 9), "hip": (2, 27, 7)}

_EXPORTS: dict[str, Export] = {}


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
            call, report = partial(self._call, symbol), partial(self._report, symbol)
            self._callbacks.setdefault(symbol, _EXPORTS[symbol].as_c_function(call, report, Code.INTERNAL_ERROR))
        return ctypes.cast(self._callbacks[symbol], ctypes.c_void_p).value

    def communicator(self, handle: int) -> Communicator:
        expect(handle in self.communicators, f"{handle:#x} is no live communicator")
        return self.communicators[handle]

    def _call(self, symbol: str, args: Iterator[Any]) -> Any:
        if f"crash={symbol}" in self.words:
            crash()
        return _EXPORTS[symbol].function(self, *args)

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


def export(*symbols: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        _EXPORTS.update(dict.fromkeys(symbols, Export(function, before_init=True)))
        return function

    return register
