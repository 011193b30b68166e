"""A hook, from its request to its exit code."""

import os
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from hva.hooks.budget import Budget
from hva.hooks.examination import Examination, Request
from hva.hooks.slurm_job import job_masks
from hva.hooks.slurm_node import Node
from hva.hooks.status import SCRIPT_CONTEXT, Caller, HealthStatus
from hva.launch.interrupts import interruptible
from hva.machine.files import Root
from hva.model.errors import LaunchError, OutputError

# The share of the caller's time that Slurm has to say whether jobs hold GPUs.
_ASKING_SHARE = 1 / 12


@dataclass(frozen=True)
class Slurm:
    node: Node
    drain: bool
    resume: bool


@dataclass(frozen=True)
class Hook:
    caller: Caller
    budget: Budget
    # Gives the caller its one line, and the operator a remark.
    say: Callable[[str], None]
    remark: Callable[[str], None]
    slurm: Slurm | None = None

    def respond(self, request: Request) -> int:
        """Checks the node, answers the caller and returns the exit code. Raises UsageError."""
        os.environ["PATH"] = os.environ.get("PATH") or os.defpath
        for_a_job = self.slurm is not None and bool(os.environ.get(SCRIPT_CONTEXT))
        if for_a_job:
            if not (masks := job_masks(os.environ, Root())):
                self.say("nothing to check: Slurm names no GPU of this job here")
                return 0
            request = replace(request, variables=masks, between_jobs=True)
        elif why := self._why_leave_gpus_alone():
            request = replace(request, gpus_off_limits=why)

        with interruptible() as loop:
            examination = Examination(loop, request, self.budget)
            answer = examination.answer()
            self.say(self.caller.line(answer))
            error_code = 0 if loop.caught else self._tell_slurm(answer, for_a_job)
            for trouble in examination.finish():
                self.remark(trouble)
                error_code = OutputError.exit_code
        return self.caller.exit_code(answer, error_code)

    def _why_leave_gpus_alone(self) -> str:
        """Returns why the GPUs must not be touched, if there is a reason.

        A job that has not yet put its GPUs to work doesn't show as busy, and a context of ours could fail it.
        """
        deadline = time.monotonic() + _ASKING_SHARE * self.budget.timeout_s
        try:
            allocated = self.slurm and self.slurm.node.state(deadline).gpus_allocated
        except LaunchError as error:
            return f"a job may have the GPUs: {error}"
        return "Slurm has given GPUs to a job" if allocated else ""

    def _tell_slurm(self, answer: HealthStatus, for_a_job: bool) -> int:
        """Drains or resumes the node, and returns an error's exit code or 0.

        A prolog or epilog sees too little of the node to resume it.
        """
        slurm, done = self.slurm, None
        try:
            if slurm and slurm.drain and answer.state == "faulty":
                done = slurm.node.drain(answer, self.budget.exit_due)
            elif slurm and slurm.resume and answer.state != "faulty" and not for_a_job:
                done = slurm.node.resume(answer, self.budget.exit_due)
        except LaunchError as error:
            self.remark(f"cannot {'drain' if answer.state == 'faulty' else 'resume'} the node: {error}")
            return error.exit_code
        if done:
            self.remark(done)
        return 0
