"""A small event loop over descriptors. asyncio can't be used in a process that forks, and is slow to import."""

import math
import os
import select
import signal
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from signal import Signals


class Loop:
    def __init__(self) -> None:
        self._poll: select.poll | select.epoll = select.poll()
        self._callbacks: dict[int, dict[int, Callable[[], None]]] = {}
        # The last of the signals being caught that arrived.
        self.caught: Signals | None = None

    def watch(self, descriptor: int, event: int, callback: Callable[[], None] | None) -> None:
        """Calls back whenever the descriptor is ready for POLLIN or POLLOUT. None stops that."""
        callbacks = self._callbacks.setdefault(descriptor, {})
        before = sum(callbacks)
        if callback:
            callbacks[event] = callback
        else:
            callbacks.pop(event, None)
        if callbacks and sum(callbacks) != before:
            (self._poll.modify if before else self._poll.register)(descriptor, sum(callbacks))
        elif not callbacks:
            if before:
                self._poll.unregister(descriptor)
            del self._callbacks[descriptor]

    def turn(self, timeout_s: float | None) -> None:
        """Waits for something to happen, at most so long, and makes the calls that are due."""
        for descriptor, events in self._poll.poll(None if timeout_s is None else min(max(timeout_s, 0), 3600) * 1000):
            for event in (select.POLLIN, select.POLLOUT):
                callback = self._callbacks.get(descriptor, {}).get(event)
                if callback and events & (event | select.POLLHUP | select.POLLERR | select.POLLNVAL):
                    callback()

    def catching(self, *signals: Signals) -> AbstractContextManager[None]:
        """Returns a context in which each of these signals only sets `caught` and ends the current turn."""
        return self._handling(signals, lambda number, frame: setattr(self, "caught", Signals(number)))

    def waking_on(self, *signals: Signals) -> AbstractContextManager[None]:
        """Returns a context in which each of these signals only ends the current turn."""
        return self._handling(signals, lambda number, frame: None)

    @contextmanager
    def _handling(self, signals: Iterable[Signals], handler: Callable[[int, object], None]) -> Iterator[None]:
        awake, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)

        def drain() -> None:
            with suppress(BlockingIOError):
                os.read(awake, 4096)

        self.watch(awake, select.POLLIN, drain)
        earlier_wake = signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        earlier = {number: signal.signal(number, handler) for number in signals}
        try:
            yield
        finally:
            for number, earlier_handler in earlier.items():
                signal.signal(number, earlier_handler)
            signal.set_wakeup_fd(earlier_wake)
            self.watch(awake, select.POLLIN, None)
            os.close(awake)
            os.close(wake)


class WorkerLoop(Loop):
    """The pipes and sockets of a host's workers, served from another loop. A turn costs the same however many wait.

    It uses epoll, which `Loop` can't: that refuses files, and a standard stream may be one.
    """

    def __init__(self, outer: Loop) -> None:
        super().__init__()
        self._poll = epoll = select.epoll()
        outer.watch(epoll.fileno(), select.POLLIN, lambda: self.turn(0))
        # No worker's deadline is earlier than this.
        self.due = math.inf
