"""Collects the failures of work that a check starts and doesn't wait for. Python would only print them, or not that."""

import re
import sys
import threading
import time
import warnings
from collections.abc import Callable
from concurrent import futures

from hva.kit import unawaited
from hva.kit.origin import file_of, is_hvas, is_site_code

# How long a library's daemon thread gets to end. One that outlasts this, such as a server, may stay.
_DAEMON_WAIT_S = 2.0
_NEVER_AWAITED = re.compile("coroutine .* was never awaited", re.IGNORECASE)


class Strays:
    """One for each run of a check. It watches from the moment that it is made."""

    def __init__(self, function: Callable[..., object], deadline: float) -> None:
        """`function` is the check's own, and `deadline` ends the wait for its work."""
        self._file, self._deadline = file_of(function), deadline
        self._settled = set(threading.enumerate())
        self.errors: list[BaseException] = []
        threading.excepthook = lambda report: self._note(report.exc_value)
        sys.unraisablehook = lambda report: self._note(report.exc_value)
        if not warnings.filters or warnings.filters[0][:3] != ("error", _NEVER_AWAITED, RuntimeWarning):
            warnings.filterwarnings("error", _NEVER_AWAITED.pattern, RuntimeWarning)
        unawaited.watch(self._file, self._note)

    def wait(self) -> None:
        """Lets the check's threads and futures end. Raises TimeoutError for one that doesn't."""
        while self._join_threads() | unawaited.finish_futures(self._deadline):
            pass
        unawaited.find_coroutines()

    def _join_threads(self) -> bool:
        """Returns whether there were any: they may have started more."""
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
    """A Timer calls its target `function`."""
    return file_of(getattr(thread, "_target", None) or getattr(thread, "function", None) or thread.run)
