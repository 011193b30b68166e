"""Waits for a run's turn on its devices."""

import os
import sys
import time
from collections.abc import Callable

from hva.agent.loop import Loop
from hva.launch.interrupts import raise_if_interrupted
from hva.model.errors import DeviceInUseError
from hva.model.messages import Claim
from hva.model.occupancy import Devices, Grant
from hva.model.settings import Config
from hva.views.terminal import Terminal

FOLDER_VARIABLE = "HVA_LOCK_DIR"
# The runs whose locks a process may treat as its own. `hva lock run` sets it.
INHERITED_VARIABLE = "HVA_LOCK_HELD"

# The one folder that every user may write on every distribution: /run/lock is root's on some.
_DEFAULT_FOLDER = "/tmp/hva-locks"
_RETRY_S = 0.1
_PURPOSE_LIMIT = 200


def lock_folder(config: Config) -> str:
    return os.path.abspath(config.lock_dir or os.environ.get(FOLDER_VARIABLE) or _DEFAULT_FOLDER)  # noqa: PTH100


class Turn:
    """One run's claims. However many hosts it asks, it waits `lock_wait_s` in all."""

    def __init__(self, loop: Loop, config: Config, purpose: str) -> None:
        self._loop, self._config = loop, config
        self._purpose = purpose[:_PURPOSE_LIMIT].encode(errors="replace").decode()
        self._run = os.urandom(8).hex()
        self._inherited = tuple(os.environ.get(INHERITED_VARIABLE, "").split())
        self._waited_s = 0.0
        self.warnings: list[str] = []

    @property
    def child_env(self) -> dict[str, str]:
        """The environment in which another hva shares this run's locks."""
        return {FOLDER_VARIABLE: lock_folder(self._config), INHERITED_VARIABLE: " ".join((*self._inherited, self._run))}

    def wait(self, host: str, devices: Devices, take: Callable[[Claim], Grant]) -> None:
        """Has `take` try until the devices are ours. Raises DeviceInUseError, or InterruptError."""
        if not devices:
            return
        claim = Claim(lock_folder(self._config), devices, self._purpose, self._run, self._inherited)
        limit, announced = self._config.lock_wait_s, False
        while (grant := take(claim)).held_by:
            if self._waited_s >= limit:
                raise DeviceInUseError(f"{host}: {grant.held_by}; gave up after {limit:g} s (--set lock_wait_s)")
            if not announced:
                Terminal(sys.stderr).line(f"hva: waiting up to {limit:g} s on {host}: {grant.held_by}")
                announced = True
            started = time.monotonic()
            self._loop.turn(min(_RETRY_S, limit - self._waited_s))
            self._waited_s += time.monotonic() - started
            raise_if_interrupted(self._loop)
        if grant.trouble:
            self.warnings.append(f"{host}: no device lock, so another run may interfere: {grant.trouble}")
