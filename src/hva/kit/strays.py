"""Collects the failures of work that a check starts and doesn't wait for. Python would only print them, or not that."""

import gc
import inspect
import linecache
import logging
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from functools import cache, partial
from types import CoroutineType
from typing import Any

_ERRORS: list[BaseException] = []
# The futures that the running check has made, and whose outcome nobody has asked for.
_UNREAD: dict[futures.Future[Any], None] = {}


class Strays:
    """One for each run of a check. It watches from the moment that it is made."""

    def __init__(self, function: Callable[..., object], deadline: float) -> None:
        """`function` is the check's own, and `deadline` ends the wait for its work."""
        self._file, self._deadline = _file_of(function), deadline
        self._earlier = set(threading.enumerate())
        self.errors = _ERRORS
        _ERRORS.clear()
        _UNREAD.clear()
        _watch_futures_and_tasks()
        threading.excepthook = lambda report: _note(report.exc_value)
        sys.unraisablehook = lambda report: _note(report.exc_value)
        warnings.filterwarnings("error", "coroutine .* was never awaited", RuntimeWarning)

    def wait(self) -> None:
        """Lets the check's threads and futures end. Raises TimeoutError for one that doesn't."""
        while (threads := self._threads()) or _UNREAD:
            for thread in threads:
                thread.join(self._deadline - time.monotonic())
                if thread.is_alive():
                    raise TimeoutError(f"the check returned, and its thread {thread.name} still runs; stop and join it")
            for future in list(_UNREAD):
                with suppress(futures.CancelledError):
                    _note(self._error_of(future))
        if _has_coroutines(self._file):
            self._find_unawaited()

    def _threads(self) -> list[threading.Thread]:
        """A library's daemon, such as a server or a progress bar, may stay. So may a pool's threads."""
        new = ((each, _file_of(_work_of(each))) for each in threading.enumerate() if each not in self._earlier)
        return [each for each, file in new if file == self._file or not (each.daemon or _is_a_pools(file))]

    def _error_of(self, future: futures.Future[Any]) -> BaseException | None:
        try:
            return future.exception(self._deadline - time.monotonic())
        except futures.TimeoutError:
            raise TimeoutError("the check returned, and a future of its pool is not done; wait for it") from None

    def _find_unawaited(self) -> None:
        """Python warns only when a coroutine is freed, and the check may have kept one."""
        gc.collect()
        for each in gc.get_objects():
            if type(each) is CoroutineType and inspect.getcoroutinestate(each) == inspect.CORO_CREATED:
                _note(RuntimeWarning(f"coroutine {each.__qualname__!r} was never awaited"))
                each.close()


def _note(error: BaseException | None) -> None:
    if error is not None and not (isinstance(error, SystemExit) and not error.code):
        _ERRORS.append(error)


def _work_of(thread: threading.Thread) -> object:
    """A Timer calls its target `function`."""
    return getattr(thread, "_target", None) or getattr(thread, "function", None) or thread.run


def _file_of(function: object) -> str:
    while isinstance(function, partial):
        function = function.func
    code = getattr(inspect.unwrap(function) if callable(function) else None, "__code__", None)
    return code.co_filename if code else ""


def _is_a_pools(file: str) -> bool:
    return file.startswith(tuple(futures.__path__))


@cache
def _has_coroutines(file: str) -> bool:
    """Looking through the heap takes many times as long as an empty check."""
    return any("async def" in line or "asyncio" in line for line in linecache.getlines(file))


class _TaskErrors(logging.Handler):
    """asyncio logs the exception of a task or callback that nobody asked for."""

    def emit(self, record: logging.LogRecord) -> None:
        _note(record.exc_info[1] if record.exc_info else None)


@cache
def _watch_futures_and_tasks() -> None:
    """A future keeps its exception until someone asks, and has no hook for one that nobody asks for."""
    logging.getLogger("asyncio").addHandler(_TaskErrors(logging.ERROR))

    def marking(name: str, mark: Callable[[futures.Future[Any]], object]) -> None:
        plain = getattr(futures.Future, name)

        def method(future: futures.Future[Any], *args: Any, **options: Any) -> Any:
            try:
                return plain(future, *args, **options)
            finally:
                mark(future)

        setattr(futures.Future, name, method)

    marking("__init__", _UNREAD.setdefault)
    for name in ("result", "exception"):
        marking(name, lambda future: future.done() and _UNREAD.pop(future, None))
