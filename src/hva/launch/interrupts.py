"""Turns Ctrl-C and its kin into an error at a point where the launcher can still clean up and write its report."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

from hva.agent.loop import Loop
from hva.model.errors import InterruptError

_postponed: list[int] = []


@contextmanager
def postponed() -> Iterator[None]:
    """Holds an interrupt back until `interruptible` begins. Start-up takes seconds on a shared file system."""
    numbers = (signal.SIGINT, signal.SIGTERM)
    earlier = [signal.signal(number, lambda caught, _: _postponed.append(caught)) for number in numbers]
    try:
        yield
    finally:
        for number, handler in zip(numbers, earlier, strict=True):
            signal.signal(number, handler)


@contextmanager
def interruptible() -> Iterator[Loop]:
    loop = Loop()
    under_nohup = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN
    with loop.catching(signal.SIGINT, signal.SIGTERM, *([] if under_nohup else [signal.SIGHUP])):
        while _postponed:
            signal.raise_signal(_postponed.pop())
        yield loop


def raise_if_interrupted(loop: Loop) -> None:
    if loop.caught:
        raise InterruptError(f"interrupted by {loop.caught.name}")
