"""Finds the futures, tasks and coroutines whose outcome the running check never asks for.

Python has no hook for these, so this wraps the methods that make and read them, and looks through the heap.
"""

import gc
import inspect
import linecache
import logging
import sys
import time
import weakref
from collections.abc import Callable
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, wraps
from types import CoroutineType
from typing import Any

from hva.kit.origin import is_hvas, is_site_code


@dataclass
class _Check:
    file: str = ""
    note: Callable[[BaseException | None], None] = lambda error: None
    # The futures of pools, and the results of multiprocessing's, that nobody has read.
    unread: dict[Any, None] = field(default_factory=dict)


_RUNNING = _Check()
# The tasks that have been judged, so that none fails a later check too.
_SETTLED: "weakref.WeakSet[Any]" = weakref.WeakSet()


def watch(file: str, note: Callable[[BaseException | None], None]) -> None:
    """Starts on a check in this file. `note` is given each failure."""
    _RUNNING.file, _RUNNING.note, _RUNNING.unread = file, note, {}
    _watch_futures()
    if _uses("multiprocessing.pool", "multiprocessing"):
        _watch_multiprocessing()
    if _uses("asyncio", "asyncio"):
        _watch_asyncio()


def finish_futures(deadline: float) -> bool:
    """Waits for each that is unread, and returns whether there were any. Raises TimeoutError."""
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


def find_coroutines() -> None:
    """Python warns of one only when it is freed, and the check may have kept it."""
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
    """These imports, and a look through the heap, take many times as long as an empty check. hva's own need none."""
    return not is_hvas(_RUNNING.file) and (module in sys.modules or _mentions(_RUNNING.file, words))


@cache
def _mentions(file: str, words: str) -> bool:
    return any(words in line for line in linecache.getlines(file))


def _after(owner: Any, name: str, action: Callable[[Any], object]) -> None:
    """Has `action` called with the first argument after each call of the function, however that ends."""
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
        """One that the site's code makes for itself is a signal, and need never be set."""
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
    """asyncio logs the exception of a callback, and of a task that is freed unread."""

    def emit(self, record: logging.LogRecord) -> None:
        _RUNNING.note(record.exc_info[1] if record.exc_info else None)


@cache
def _watch_asyncio() -> None:
    import asyncio

    logging.getLogger("asyncio").addHandler(_TaskErrors(logging.ERROR))
    runners: Any = asyncio.runners
    cancel_all = runners._cancel_all_tasks

    def judge_and_cancel(loop: asyncio.AbstractEventLoop) -> None:
        """`asyncio.run` silently cancels the tasks that are left. One turn lets those that were cancelled end."""
        loop.run_until_complete(asyncio.sleep(0))
        for task in asyncio.all_tasks(loop):
            _judge_task(task)
        cancel_all(loop)

    runners._cancel_all_tasks = judge_and_cancel
