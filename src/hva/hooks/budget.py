"""Divides the caller's time limit."""

import os
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hva.agent.processes import DEATH_WAIT_S


@dataclass(frozen=True)
class Budget:
    """The hook's deadlines on the monotonic clock. Each leaves time for the next if it is missed."""

    started: float
    timeout_s: float

    @property
    def work_ends(self) -> float:
        """Returns when workers are killed. One that a hung driver keeps alive is given up before the run ends."""
        return self.run_ends - min(DEATH_WAIT_S + 1, self.timeout_s / 5)

    @property
    def run_ends(self) -> float:
        return self.started + 0.8 * self.timeout_s

    @property
    def answer_due(self) -> float:
        """Returns when the hook answers, even if the run has not."""
        return self.started + 0.85 * self.timeout_s

    @property
    def exit_due(self) -> float:
        return self.started + 0.95 * self.timeout_s


def budget_of(timeout_s: float) -> Budget:
    """Starts the budget when our process started, as the caller's clock did, unless that was long before."""
    age_s = 0.0
    with suppress(OSError, ValueError, IndexError):
        ticks = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
        age_s = time.clock_gettime(time.CLOCK_BOOTTIME) - ticks / os.sysconf("SC_CLK_TCK")
    return Budget(time.monotonic() - (age_s if 0 < age_s < timeout_s else 0), timeout_s)
