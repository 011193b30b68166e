"""Runs the quick level in a child, so that the hook answers in time whatever becomes of the run."""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from io import StringIO

from msgspec.structs import replace

from hva.agent import processes
from hva.agent.channel import Channel
from hva.agent.loop import Loop
from hva.gate.policy import Policy
from hva.gate.selection import select
from hva.hooks.answer import Answer
from hva.hooks.blame import answer_from
from hva.hooks.budget import Budget
from hva.hooks.room import Room
from hva.hooks.session import HurriedSession
from hva.launch.agents import fork_agent
from hva.launch.interrupts import interruptible
from hva.model.errors import CommandError
from hva.model.facts import HostFacts
from hva.model.report import Report
from hva.model.settings import Settings
from hva.runner.catalogue import describe_checks
from hva.runner.draft import Draft
from hva.runner.policies import chosen_policy
from hva.runner.report_file import UNFINISHED
from hva.runner.serials import read_serials, with_serials
from hva.runner.suite import check_machine
from hva.views.console import Console
from hva.views.terminal import Terminal

_KILL_GRACE_S = 0.2


@dataclass(frozen=True)
class Request:
    # It reads files, so only the child calls it. Raises UsageError.
    settings: Callable[[], Settings]
    # Writes the outputs of a report that is final or not, and returns what kept it from writing any.
    save: Callable[[Report, bool], list[str]]
    # What to set in the run's environment.
    variables: Mapping[str, str] = field(default_factory=dict)
    # As in Room.
    gpus_off_limits: str = ""
    nics_off_limits: str = ""
    # A job may only just have left the GPUs.
    between_jobs: bool = False


@dataclass
class _HookDraft(Draft):
    # They run unless a row says SKIP or NA, because a policy that was written for ROCm's suite has none of them.
    host_checks: Sequence[str] = ()

    def in_force(self, policy: Policy) -> Policy:
        return super().in_force(policy).demanding(self.host_checks, "applies")


class Examination:
    """Starts when it is made. The child has none of our descriptors, so no caller waits for a worker that hangs."""

    def __init__(self, loop: Loop, request: Request, budget: Budget) -> None:
        self._loop, self._budget = loop, budget
        self._heard: list[Answer | str] = []
        self._child = fork_agent(loop, partial(_serve, request, budget))
        self._channel = Channel(loop, self._child.descriptors, Answer | str, self._heard.append, lambda garbage: None)

    def answer(self) -> Answer:
        self._wait(self._budget.answer_due, lambda: self._heard)
        if self._heard and isinstance(self._heard[0], Answer):
            return self._heard[0]
        if self._loop.caught:
            return Answer("unknown", f"interrupted by {self._loop.caught.name}")
        if self._channel.closed:
            return Answer("unknown", f"hva itself failed: {self._child.last_words() or 'its process died'}")
        return Answer("unknown", f"the run gave no answer within --timeout {self._budget.timeout_s:g}")

    def finish(self) -> list[str]:
        """Waits, as long as it may, until the devices are free for the next job. Returns what could not be written."""
        self._wait(self._budget.exit_due, lambda: False)
        self._channel.close()
        self._child.stop()
        self._child.output.close()
        return [each for each in self._heard if isinstance(each, str)]

    def _wait(self, deadline: float, over: Callable[[], object]) -> None:
        while not (over() or self._channel.closed or self._loop.caught) and time.monotonic() < deadline:
            self._loop.turn(deadline - time.monotonic())


def _serve(request: Request, budget: Budget, descriptors: tuple[int, int]) -> None:
    processes.end_with_parent()
    os.environ.update(request.variables)
    # Jobs run as other users, so the ~/.nccl.conf of ours says nothing about them.
    os.environ["NCCL_CONF_FILE"] = os.environ.get("NCCL_CONF_FILE") or os.devnull
    hook = Channel(Loop(), descriptors, None, lambda message: None, lambda garbage: None)

    def tell(message: Answer | str) -> None:
        hook.send(message)
        hook.flush()

    try:
        with interruptible() as loop:
            _examine(loop, request, budget, tell)
    except CommandError as error:
        tell(Answer("unknown", _encodable(str(error)), error_code=max(error.exit_code, 2)))


def _examine(loop: Loop, request: Request, budget: Budget, tell: Callable[[Answer | str], None]) -> None:
    settings = _for_a_hook(request.settings(), request)
    catalogue = describe_checks(loop, settings)
    selected = [spec for spec in select(catalogue, settings) if not spec.disruptive]
    # What only reads comes first: it is done at once, and may name the cause of a hang that uses up the time.
    selected.sort(key=lambda spec: not spec.replayable)
    host_checks = [spec.id for spec in selected if spec.category.startswith("host/")]
    draft = _HookDraft(settings, chosen_policy(settings, selected), catalogue=catalogue, host_checks=host_checks)
    request.save(draft.report(UNFINISHED), False)
    room = Room(loop, request.gpus_off_limits, request.nics_off_limits)
    session = HurriedSession(loop, settings, budget)
    with session:
        stopped = None
        try:
            check_machine(session, draft, selected, Console(Terminal(StringIO()), quiet=True), room.make)
        except CommandError as error:
            stopped = str(error)
        report = draft.report(stopped)
        facts = next(iter(draft.survey.facts.values()), HostFacts(name=""))
        # Before the session closes, which takes seconds if a worker can't be killed.
        tell(answer_from(report, draft.plan, facts, session.failures, room.spared))
        with suppress(CommandError):
            read_serials(session, draft.survey, report.findings)
        for trouble in request.save(replace(report, findings=tuple(with_serials(report.findings, draft.survey))), True):
            tell(_encodable(trouble))


def _for_a_hook(settings: Settings, request: Request) -> Settings:
    """A second run of a failed check changes no answer, and a GPU that is busy at one look is left alone."""
    config = replace(settings.config, lock_wait_s=0, kill_grace_s=_KILL_GRACE_S, rerun_failed=False)
    config = config if request.between_jobs else replace(config, busy_settle_s=0)
    return replace(settings, config=config, level="quick", allow_known_failures=True)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
