"""A session that ends its jobs in time for the caller, and remembers how they failed."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hva.agent.loop import Loop
from hva.hooks.budget import Budget
from hva.launch.session import Session
from hva.model.errors import LaunchError
from hva.model.messages import Job, JobResult
from hva.model.result import Result
from hva.model.settings import Settings

# A healthy driver can take several seconds to start. With less time than this, slow can't be told from hung.
_HUNG_AFTER_S = 10.0
_TENTH_S = 0.1


class Failure(NamedTuple):
    job: Job
    result: Result
    # It ran out of a limit that was too short to mean anything.
    hurried: bool


class HurriedSession(Session):
    def __init__(self, loop: Loop, settings: Settings, budget: Budget) -> None:
        super().__init__(loop, settings, max(budget.run_ends - time.monotonic(), _TENTH_S))
        self._budget = budget
        self.failures: list[Failure] = []

    def run(self, jobs: Sequence[Job]) -> list[JobResult]:
        """Raises LaunchError too once no time is left."""
        left_s = round(self._budget.work_ends - time.monotonic(), 1)
        if jobs and left_s < _TENTH_S:
            raise LaunchError(f"--timeout {self._budget.timeout_s:g} is too short for all checks")
        answers = super().run([replace(job, timeout_s=min(job.timeout_s, left_s)) for job in jobs])
        self.failures += [
            Failure(job, done.result, done.result.synth == "timeout" and left_s < min(job.timeout_s, _HUNG_AFTER_S))
            for job, done in zip(jobs, answers, strict=True)
            if done.result.outcome == "fail"
        ]
        return answers
