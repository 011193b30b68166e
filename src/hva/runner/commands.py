"""Runs another command in the foreground."""

import os
import signal
import subprocess
from collections.abc import Mapping, Sequence

from hva.agent.loop import Loop


def run_command(loop: Loop, command: Sequence[str], variables: Mapping[str, str], *, quiet: bool = False) -> int:
    """Returns its exit code as a shell gives it. Raises OSError if it can't be started.

    A signal that the loop catches is passed on, and the wait goes on: the command never outlives its caller's locks.
    """
    stdout = subprocess.DEVNULL if quiet else None
    child = subprocess.Popen(command, env={**os.environ, **variables}, stdout=stdout, close_fds=False)
    passed_on = None
    with loop.waking_on(signal.SIGCHLD):
        while child.poll() is None:
            if loop.caught:
                passed_on, loop.caught = loop.caught, None
                if not (passed_on == signal.SIGINT and _owns_terminal()):
                    child.send_signal(passed_on)
            loop.turn(None)
    loop.caught = loop.caught or passed_on
    return child.returncode if child.returncode >= 0 else 128 - child.returncode


def _owns_terminal() -> bool:
    """Then the command has had the Ctrl-C too, and many take a second one as an order to skip their clean-up."""
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False
