"""Learns which checks there are. Site code may print, exit or load a driver, so a child runs it."""

import signal
import time
from functools import partial

from msgspec import Struct

from hva.agent import catalogue, processes
from hva.agent.channel import Channel
from hva.agent.loop import Loop
from hva.diagnose.limits import slow_start
from hva.diagnose.table import SITE_CAUSES, Cause, causes_by_code
from hva.kit.check import REGISTRY
from hva.launch.agents import await_end, fork_agent
from hva.launch.interrupts import raise_if_interrupted
from hva.model.errors import LaunchError, LoadError, UsageError
from hva.model.settings import Settings
from hva.model.spec import CheckSpec


class Catalogue(Struct, tag=True):
    checks: list[CheckSpec]
    site_causes: tuple[Cause, ...] = ()

    @property
    def causes(self) -> dict[str, Cause]:
        """Returns hva's causes and then the site's, by code."""
        return causes_by_code() | {cause.code: cause for cause in self.site_causes}


class _Loading(Struct, tag=True):
    """Site code is about to run."""

    source: str


# The last is the checks, or why they can't be had.
_Message = _Loading | Catalogue | str


def describe_checks(loop: Loop, settings: Settings) -> list[CheckSpec]:
    return read_catalogue(loop, settings).checks


def read_catalogue(loop: Loop, settings: Settings) -> Catalogue:
    """Raises UsageError for a site file or an entry point that doesn't load, and LaunchError if hva itself doesn't."""
    catalogue.load_builtin()  # Here, so that every process forked from now on has them.
    heard: list[_Message] = [_Loading("")]
    agent = fork_agent(loop, partial(_guard, settings))
    channel = Channel(loop, agent.descriptors, _Message, heard.append, lambda garbage: None)
    limit = settings.config.probe_timeout_s
    try:
        while isinstance(heard[-1], _Loading) and not channel.closed and time.monotonic() < channel.heard + limit:
            raise_if_interrupted(loop)
            loop.turn(channel.heard + limit - time.monotonic())
        died, last_words = channel.closed, agent.last_words()
    finally:
        channel.close()
        await_end(loop, [agent])
    match heard[-1]:
        case _Loading(""):
            raise LaunchError(f"hva could not start: {last_words}" if died else slow_start(settings.config))
        case _Loading(source) if died:
            raise LoadError(f"{source}: ended the process that loaded it")
        case _Loading(source):
            raise LoadError(f"{source}: did not finish loading in {limit:g} s (probe_timeout_s)")
        case str(problem):
            raise UsageError(problem)
        case described:
            return described


def _guard(settings: Settings, descriptors: tuple[int, int]) -> None:
    """Stays clear of the site code, to end it and all that it started once it is done or the launcher hangs up."""
    processes.adopt_orphans()
    loop = Loop()
    with loop.catching(signal.SIGCHLD):
        processes.fork(partial(_describe, settings, descriptors), output=2, keep=descriptors)
        launcher = Channel(loop, descriptors, None, lambda message: None, lambda garbage: None)
        while not loop.caught and not launcher.closed:
            loop.turn(None)
    processes.end_descendants()


def _describe(settings: Settings, descriptors: tuple[int, int]) -> None:
    launcher = Channel(Loop(), descriptors, None, lambda message: None, lambda garbage: None)

    def tell(message: _Message) -> None:
        launcher.send(message)
        launcher.flush()

    try:
        catalogue.load_site(settings.site_files, lambda source: tell(_Loading(source)))
        tell(Catalogue([check.spec for check in REGISTRY.values()], tuple(SITE_CAUSES.values())))
    except UsageError as error:
        tell(str(error))
