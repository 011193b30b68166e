"""Where a worker's checks get their children from: a fork server that the worker starts before it loads a driver."""

import signal
import time
from collections.abc import Callable, Sequence

from hva.agent.fork_server import ForkServer
from hva.agent.loop import Loop
from hva.agent.processes import DEATH_WAIT_S, describe_exit
from hva.kit import child


class ChildSpawner:
    def __init__(self) -> None:
        self._loop = Loop()
        self._fork_server = ForkServer(self._loop, lambda: None, child.serve)

    def start(self, descriptors: Sequence[int]) -> Callable[[], str]:
        codes: list[int] = []
        process = self._fork_server.fork(2, descriptors, codes.append)

        def kill() -> str:
            process.signal(signal.SIGKILL)
            deadline = time.monotonic() + DEATH_WAIT_S
            while not codes and self._fork_server.alive and time.monotonic() < deadline:
                self._loop.turn(deadline - time.monotonic())
            return describe_exit(codes[0]) if codes else "was lost"

        return kill
