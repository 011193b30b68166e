"""Runs the quick level in a child, so that the hook answers in time whatever becomes of the run."""

import math
import os
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from io import StringIO

from msgspec.structs import replace

from hva.agent import processes
from hva.agent.channel import Channel
from hva.agent.loop import Loop
from hva.gate.selection import select
from hva.hooks.budget import Budget
from hva.hooks.health import health_of
from hva.hooks.status import HealthStatus
from hva.launch.agents import fork_agent
from hva.launch.session import Deadline, Session
from hva.model.errors import CommandError
from hva.model.facts import HostFacts
from hva.model.report import Report
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from hva.placement.providers import device_ports
from hva.runner.reserve import Reservation, take_free_devices
from hva.runner.run import Options, run
from hva.runner.state import Layout, RunState
from hva.views.console import Console
from hva.views.terminal import Terminal

_KILL_GRACE_S = 0.2
# The share of --timeout that each such port is allowed. Its two endpoints each pin large pools of buffers.
_PORT_S = 0.75


@dataclass(frozen=True)
class Request:
    # It reads files, so only the child calls it. Raises UsageError.
    settings: Callable[[], Settings]
    # Writes the outputs of a report that is final or not, and returns what kept it from writing any.
    save: Callable[[Report, bool], list[str]]
    # What to set in the run's environment.
    variables: Mapping[str, str] = field(default_factory=dict)
    # Why every GPU, or every NIC, is to be left alone, if it is.
    gpus_off_limits: str = ""
    nics_off_limits: str = ""
    # A job may only just have left the GPUs.
    between_jobs: bool = False


class Examination:
    """Starts when it is made. The child has none of our descriptors, so no caller waits for a worker that hangs."""

    def __init__(self, loop: Loop, request: Request, budget: Budget) -> None:
        self._loop, self._budget = loop, budget
        self._heard: list[HealthStatus | str] = []
        self._child = fork_agent(loop, partial(_serve, request, budget))
        self._channel = Channel(
            loop, self._child.descriptors, HealthStatus | str, self._heard.append, lambda garbage: None
        )

    def answer(self) -> HealthStatus:
        self._wait(self._budget.answer_due, self._first_answer)
        if answer := self._first_answer():
            return answer
        if self._loop.caught:
            return HealthStatus("unknown", f"interrupted by {self._loop.caught.name}")
        if self._channel.closed:
            return HealthStatus("unknown", f"hva itself failed: {self._child.last_words() or 'its process died'}")
        return HealthStatus("unknown", f"the run gave no answer within --timeout {self._budget.timeout_s:g}")

    def finish(self) -> list[str]:
        """Waits, as long as it may, until the devices are free for the next job. Returns what could not be written."""
        self._wait(self._budget.exit_due, lambda: False)
        self._channel.close()
        self._child.stop()
        self._child.output.close()
        return [each for each in self._heard if isinstance(each, str)]

    def _first_answer(self) -> HealthStatus | None:
        return next((each for each in self._heard if isinstance(each, HealthStatus)), None)

    def _wait(self, deadline: float, over: Callable[[], object]) -> None:
        while not (over() or self._channel.closed or self._loop.caught) and time.monotonic() < deadline:
            self._loop.turn(deadline - time.monotonic())


def _serve(request: Request, budget: Budget, descriptors: tuple[int, int]) -> None:
    processes.end_with_parent()
    os.environ.update(request.variables)
    # Jobs run as other users, so the ~/.nccl.conf of ours says nothing about them.
    os.environ["NCCL_CONF_FILE"] = os.environ.get("NCCL_CONF_FILE") or os.devnull
    hook = Channel(Loop(), descriptors, None, lambda message: None, lambda garbage: None)

    def tell(message: HealthStatus | str) -> None:
        hook.send(message)
        hook.flush()

    fault = ""

    def answer(report: Report, state: RunState, session: Session) -> None:
        nonlocal fault
        facts = next(iter(state.layout.facts.values()), HostFacts(name=""))
        tell(health := health_of(report, facts, session.failures, state.spared))
        fault = health.message if health.state == "faulty" else ""

    def amend(report: Report, state: RunState) -> Report:
        """Fails the report with the answer. A driver's crash outside the checks may only warn in a plain run."""
        return replace(report, verdict="FAIL", verdict_reason=fault) if fault and not report.failure else report

    def save(report: Report, final: bool) -> None:
        troubles = request.save(report, final)
        for trouble in troubles if final else ():
            tell(_encodable(trouble))

    too_short = f"--timeout {budget.timeout_s:g} is too short for all checks"
    options = Options(
        select=_select,
        # A policy that was written for ROCm's suite names no host check.
        required=lambda specs, policy: [spec.id for spec in specs if spec.category.startswith("host/")],
        reserve=partial(_reserve, request, budget),
        deadline=Deadline(budget.work_ends, budget.run_ends, too_short),
        amend=amend,
        on_verdict=answer,
    )
    try:
        error = run(_for_a_hook(request.settings(), request), options, Console(Terminal(StringIO())), save).error
    except CommandError as refusal:
        error = refusal
    if error:  # Only the first answer counts, so this is for a run that never reached its host.
        tell(HealthStatus("unknown", _encodable(str(error)), error_code=max(error.exit_code, 2)))


def _reserve(
    request: Request, budget: Budget, session: Session, layout: Layout, specs: Sequence[CheckSpec]
) -> Reservation:
    """Leaves EFA and Cassini ports alone if they are too many for the time: the hook would have no answer at all."""
    ports = sum(len(device_ports(facts, layout.config)) for facts in layout.facts.values())
    needed_s = math.ceil(ports * _PORT_S)
    too_many = f"{ports} ports need --timeout {needed_s}s" if budget.timeout_s < needed_s else ""
    nics = request.nics_off_limits or too_many
    return take_free_devices(session, layout, specs, gpus_off_limits=request.gpus_off_limits, nics_off_limits=nics)


def _select(catalogue: Sequence[CheckSpec], settings: Settings) -> list[CheckSpec]:
    """Puts first what only reads: it is done at once, and may name the cause of a hang that uses up the time."""
    harmless = (spec for spec in select(catalogue, settings) if not spec.disruptive)
    return sorted(harmless, key=lambda spec: not spec.replayable)


def _for_a_hook(settings: Settings, request: Request) -> Settings:
    """Takes the waits out: a second run changes no answer, and a GPU that is busy at one look is left alone."""
    config = replace(settings.config, lock_wait_s=0, kill_grace_s=_KILL_GRACE_S, rerun_failed=False)
    config = config if request.between_jobs else replace(config, busy_settle_s=0)
    return replace(settings, config=config, level="quick", allow_known_failures=True)


def _encodable(text: str) -> str:
    return text.encode(errors="replace").decode()
