"""Collects the failures of work that a check starts and doesn't wait for: threads, futures, tasks and coroutines.

Python only prints such a failure, or loses it. It has no hook for futures and coroutines, so this module wraps the
methods that make and read them, and searches the heap.
"""

import gc
import inspect
import linecache
import logging
import re
import sys
import threading
import time
import warnings
import weakref
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, partial, wraps
from pathlib import Path
from types import CoroutineType
from typing import Any

_HVA, _STANDARD = Path(__file__).parent.parent, Path(inspect.__file__).parent
# How long a library's daemon thread gets to end. One that outlasts this, such as a server, may stay.
_DAEMON_WAIT_S = 2.0
_NEVER_AWAITED = re.compile("coroutine .* was never awaited", re.IGNORECASE)


def file_of(function: object) -> str:
    """Returns the function's source file, or "" if it isn't written in Python."""
    while isinstance(function, partial):
        function = function.func
    if callable(function) and hasattr(function, "__wrapped__"):
        function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    return code.co_filename if code else ""


@cache
def is_hvas(file: str) -> bool:
    return Path(file).is_relative_to(_HVA)


@cache
def is_site_code(file: str, check_file: str) -> bool:
    """Returns whether the file is the check's, in the same installed package, or not installed at all."""
    if not file or is_hvas(file):
        return False
    if package := _package_of(file):
        return package == _package_of(check_file)
    return not (file.startswith("<frozen") or Path(file).is_relative_to(_STANDARD))


def _package_of(file: str) -> str:
    return file.partition("-packages/")[2].partition("/")[0]


class Strays:
    """The stray failures of one run of a check, collected from the moment that this object is made."""

    def __init__(self, function: Callable[..., object], deadline: float) -> None:
        """Takes the check's function, and the time at which to stop waiting for its work."""
        self._file, self._deadline = file_of(function), deadline
        self._settled = set(threading.enumerate())
        self.errors: list[BaseException] = []
        threading.excepthook = lambda report: self._note(report.exc_value)
        sys.unraisablehook = lambda report: self._note(report.exc_value)
        if not warnings.filters or warnings.filters[0][:3] != ("error", _NEVER_AWAITED, RuntimeWarning):
            warnings.filterwarnings("error", _NEVER_AWAITED.pattern, RuntimeWarning)
        _watch_unawaited(self._file, self._note)

    def wait(self) -> None:
        """Lets the check's threads and futures end. Raises TimeoutError for one that doesn't."""
        while self._join_threads() | _finish_futures(self._deadline):
            pass
        _find_coroutines()

    def _join_threads(self) -> bool:
        """Joins the new threads. Returns whether there were any, since they may have started more."""
        threads = [each for each in threading.enumerate() if each not in self._settled]
        if not threads:
            return False
        self._settled.update(threads)
        patience = min(self._deadline, time.monotonic() + _DAEMON_WAIT_S)
        for thread, file in ((each, _file_of_work(each)) for each in threads):
            # A pool's threads wait for work, and the threads that drivers' callbacks run on are no Python's to join.
            if file.startswith(tuple(futures.__path__)) or (is_hvas(file) and thread.daemon) or _is_foreign(thread):
                continue
            must_end = not thread.daemon or is_site_code(file, self._file)
            thread.join((self._deadline if must_end else patience) - time.monotonic())
            if must_end and thread.is_alive():
                raise TimeoutError(f"the check returned, and its thread {thread.name} still runs; stop and join it")
        return True

    def _note(self, error: BaseException | None) -> None:
        if error is not None and not (isinstance(error, SystemExit) and not error.code):
            self.errors.append(error)


def _is_foreign(thread: threading.Thread) -> bool:
    return isinstance(thread, threading._DummyThread)


def _file_of_work(thread: threading.Thread) -> str:
    """Returns the file of the code that the thread runs. A Timer names its target `function`."""
    return file_of(getattr(thread, "_target", None) or getattr(thread, "function", None) or thread.run)


@dataclass
class _Check:
    file: str = ""
    note: Callable[[BaseException | None], None] = lambda error: None
    # The futures of pools, and the results of multiprocessing's, that nobody has read.
    unread: dict[Any, None] = field(default_factory=dict)


_RUNNING = _Check()
# The tasks that have been judged, so that none fails a later check too.
_SETTLED: "weakref.WeakSet[Any]" = weakref.WeakSet()


def _watch_unawaited(file: str, note: Callable[[BaseException | None], None]) -> None:
    """Starts to track the futures and tasks of a check in this file. `note` is given each failure."""
    _RUNNING.file, _RUNNING.note, _RUNNING.unread = file, note, {}
    _watch_futures()
    if _uses("multiprocessing.pool", "multiprocessing"):
        _watch_multiprocessing()
    if _uses("asyncio", "asyncio"):
        _watch_asyncio()


def _finish_futures(deadline: float) -> bool:
    """Waits for each unread future, and returns whether there were any. Raises TimeoutError."""
    unread, _RUNNING.unread = _RUNNING.unread, {}
    for each in unread:
        if isinstance(each, futures.Future):
            with suppress(futures.CancelledError, futures.TimeoutError):
                _RUNNING.note(each.exception(deadline - time.monotonic()))
            done = each.done()
        else:
            each.wait(deadline - time.monotonic())
            if done := each.ready():
                each.get()
        if not done:
            raise TimeoutError("the check returned, and work that it gave to a pool is not done; wait for it")
    return bool(unread)


def _find_coroutines() -> None:
    """Finds the coroutines and tasks that were never awaited. Python warns only when one is freed."""
    if not _uses("asyncio", "async def"):
        return
    gc.collect()
    task_type = getattr(sys.modules.get("asyncio"), "Task", ())
    for each in gc.get_objects():
        if type(each) is CoroutineType and inspect.getcoroutinestate(each) == inspect.CORO_CREATED:
            _never_awaited(each)
            each.close()
        elif issubclass(type(each), task_type):
            _judge_task(each)


def _judge_task(task: Any) -> None:
    if task in _SETTLED:
        return
    _SETTLED.add(task)
    if not task.done():
        _never_awaited(task.get_coro())
    elif task._log_traceback:  # asyncio's mark for an exception that nobody has asked for.
        _RUNNING.note(task.exception())


def _never_awaited(coroutine: Any) -> None:
    if (code := getattr(coroutine, "cr_code", None)) and is_site_code(code.co_filename, _RUNNING.file):
        _RUNNING.note(RuntimeWarning(f"coroutine {coroutine.__qualname__!r} was never awaited"))


def _uses(module: str, words: str) -> bool:
    """Returns whether a site's check may use the module.

    Importing it and searching the heap take many times as long as an empty check. hva's own checks need neither.
    """
    return not is_hvas(_RUNNING.file) and (module in sys.modules or _mentions(_RUNNING.file, words))


@cache
def _mentions(file: str, words: str) -> bool:
    return any(words in line for line in linecache.getlines(file))


def _after(owner: Any, name: str, action: Callable[[Any], object]) -> None:
    """Wraps a method so that `action` gets its first argument after each call, however that ends."""
    plain = getattr(owner, name)

    @wraps(plain)
    def wrapped(first: Any, *args: Any, **options: Any) -> Any:
        try:
            return plain(first, *args, **options)
        finally:
            action(first)

    setattr(owner, name, wrapped)


@cache
def _watch_futures() -> None:
    def made(future: Any) -> None:
        """Tracks a pool's future. One that the site's code makes itself is a signal, and need never be set."""
        if not is_site_code(sys._getframe(2).f_code.co_filename, _RUNNING.file):
            _RUNNING.unread[future] = None

    _after(futures.Future, "__init__", made)
    for name in ("result", "exception"):
        _after(futures.Future, name, lambda future: future.done() and _RUNNING.unread.pop(future, None))


@cache
def _watch_multiprocessing() -> None:
    from multiprocessing.pool import ApplyResult

    _after(ApplyResult, "__init__", lambda result: result._error_callback or _RUNNING.unread.setdefault(result))
    for name in ("get", "successful"):
        _after(ApplyResult, name, lambda result: result.ready() and _RUNNING.unread.pop(result, None))


class _TaskErrors(logging.Handler):
    """A handler for the exceptions that asyncio only logs: a callback's, and that of a task freed unread."""

    def emit(self, record: logging.LogRecord) -> None:
        _RUNNING.note(record.exc_info[1] if record.exc_info else None)


@cache
def _watch_asyncio() -> None:
    import asyncio

    logging.getLogger("asyncio").addHandler(_TaskErrors(logging.ERROR))
    runners: Any = asyncio.runners
    cancel_all = runners._cancel_all_tasks

    def judge_and_cancel(loop: asyncio.AbstractEventLoop) -> None:
        """Judges the tasks that `asyncio.run` would silently cancel. One turn lets those already cancelled end."""
        loop.run_until_complete(asyncio.sleep(0))
        for task in asyncio.all_tasks(loop):
            _judge_task(task)
        cancel_all(loop)

    runners._cancel_all_tasks = judge_and_cancel
