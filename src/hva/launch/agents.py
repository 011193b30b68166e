"""The launcher's children: a host's supervisor, or the ssh or srun that stands for remote ones."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from hva.agent import processes
from hva.agent.loop import Loop
from hva.agent.processes import Capture
from hva.agent.supervisor import supervise
from hva.model.errors import LaunchError
from hva.model.settings import Launcher

# How much longer than the whole run's limit a remote supervisor gives itself.
_DEADLINE_MARGIN_S = 10


@dataclass(frozen=True)
class Agent:
    """A child of the launcher, the descriptors to read from and write to it, and what else it prints."""

    pid: int
    descriptors: tuple[int, int]
    output: Capture
    # Set if it runs another program.
    program: "subprocess.Popen[bytes] | None" = None

    @property
    def ended(self) -> bool:
        if self.program:
            return self.program.poll() is not None
        with suppress(ChildProcessError):
            return os.waitpid(self.pid, os.WNOHANG)[0] != 0
        return True

    def last_words(self) -> str:
        """Returns what it printed as it hung up. ssh closes its output a moment before it says why."""
        if self.program:
            with suppress(subprocess.TimeoutExpired):
                self.program.wait(1)
        if lines := self.output.take().strip().splitlines():
            return lines[-1].strip()
        code = self.program.returncode if self.program else None
        return "" if code is None else f"the command {processes.describe_exit(code)}"

    def stop(self, number: signal.Signals = signal.SIGTERM) -> None:
        if not self.ended:
            processes.signal_group(self.pid, number)
            processes.signal_group(self.pid, signal.SIGCONT)  # One that is stopped can then end its workers.


def start_local(loop: Loop) -> Agent:
    return fork_agent(loop, supervise)


def fork_agent(loop: Loop, main: Callable[[tuple[int, int]], object]) -> Agent:
    output = Capture(loop)
    ours, theirs = (end.detach() for end in socket.socketpair())
    pid = processes.fork(lambda: main((theirs, theirs)), output=output.sink, keep=[theirs])
    os.close(theirs)
    os.close(output.sink)
    return Agent(pid, (ours, ours), output)


def start_program(loop: Loop, command: Sequence[str], environment: Mapping[str, str], *, replies: bool) -> Agent:
    """Runs it away from the terminal, so that it can't prompt, and for no longer than the launcher lives.

    Its input is the agent's descriptor, and so is its output if it `replies`. Raises LaunchError.
    """
    output = Capture(loop)
    ours, theirs = socket.socketpair()
    try:
        program = subprocess.Popen(
            command,
            stdin=theirs.fileno(),
            stdout=theirs.fileno() if replies else output.sink,
            stderr=output.sink,
            env=environment,
            start_new_session=True,
            preexec_fn=processes.end_with_parent,  # noqa: PLW1509 (it takes no lock)
        )
    except OSError as error:
        ours.close()
        raise LaunchError(f"cannot run {command[0]}: {error.strerror}") from None
    finally:
        theirs.close()
        os.close(output.sink)
    descriptor = ours.detach()
    return Agent(program.pid, (descriptor, descriptor), output, program)


def worker_command(launcher: Launcher, limit_s: float | None) -> list[str]:
    """Returns the command that starts a supervisor on another host."""
    deadline = ["--deadline-sec", f"{limit_s + _DEADLINE_MARGIN_S:.10g}"] if limit_s else []
    if launcher.remote_binary:
        program = [launcher.remote_binary]
    elif (script := Path(sys.argv[0])).name == "hva":
        program = [str(script.absolute())]
    else:
        program = [sys.executable, "-m", "hva"]
    return [*program, "--worker", *deadline]


def await_end(loop: Loop, agents: Sequence[Agent]) -> None:
    """Gives agents whose channels are closed the time to end their workers, and kills those that take longer."""
    # SIGTERM first: only then does srun take its step with it.
    alive = list(agents)
    with loop.waking_on(signal.SIGCHLD):
        for patience_s, number in (processes.DEATH_WAIT_S + 2, signal.SIGTERM), (2, signal.SIGKILL):
            deadline = time.monotonic() + patience_s
            while alive and time.monotonic() < deadline:
                if alive[-1].ended:
                    alive.pop()
                else:
                    loop.turn(deadline - time.monotonic())
            for agent in alive:
                agent.stop(number)
    for agent in agents:
        agent.output.close()
