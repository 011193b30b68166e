"""Sends a verified message through each of a host's devices, from one of its endpoints to another."""

import dataclasses
from collections.abc import Sequence
from contextlib import ExitStack

from hva.drivers.errors import DriverError
from hva.inject.injector import note_abandoned
from hva.kit.ofi.fixture import OfiPort
from hva.kit.ofi.work import recv, send
from hva.kit.outcomes import Mismatch
from hva.kit.patterns import Pattern
from hva.kit.trial import Trial
from hva.kit.waits import completion_timeout, poll_until
from hva.model.ofi import OfiDomain, OfiProtocol

# How long a device has before the next is started beside it.
_HEAD_START_S = 0.1
# Keeps alive what a provider may still point to.
_ABANDONED: list[object] = []


def any_protocol(port: OfiPort) -> OfiProtocol:
    """Returns a protocol for plain messages, which both have."""
    return "sendrecv" if port.offer("sendrecv") else "rdma"


def abandon(trial: Trial) -> None:
    """Leaves all that the trial has opened to the end of the process. EFA would wait for a stalled send to close."""
    _ABANDONED.extend(trial.releases)
    trial.releases.clear()
    trial.pollers.clear()
    note_abandoned()


class Loopback:
    """One device's message. It has a trial of its own, so that its errors reach no other device's waits."""

    def __init__(self, trial: Trial, described: OfiDomain, size: int) -> None:
        self.failure: Mismatch | DriverError | None = None
        # Whether the provider has agreed not to use shared memory.
        self.avoids_shm = False
        self._trial, self._open, self._ended = dataclasses.replace(trial, pollers=[], releases=[]), ExitStack(), False
        self._open.enter_context(self._trial.scope())
        trial.defer(self._open.close)
        try:
            port = OfiPort(self._trial, described)
            sender, receiver = port.loopback(any_protocol(port))
            size, self.avoids_shm = min(size, sender.largest_message), sender.avoids_shm
            self._target = receiver.region(size)
            self._requests = receiver.post(recv(self._target)), sender.post(send(sender.region(size, Pattern(1))))
        except (Mismatch, DriverError) as error:
            self._end(error)

    def has_ended(self) -> bool:
        """Polls once. When the message has arrived, verifies it and closes the device."""
        if self._ended:
            return True
        try:
            for poll in self._trial.pollers:
                poll()
            if all(request.done for request in self._requests):
                self._target.expect(Pattern(1))
                self._end(None)
        except (Mismatch, DriverError) as error:
            self._end(error)
        return self._ended

    def give_up(self) -> None:
        if not self.has_ended():
            late = next(request for request in reversed(self._requests) if not request.done)
            text = f"timed out after {completion_timeout(self._trial):g} s waiting for the {late} to complete"
            self._end(Mismatch(text, call=f"fi_{late.work.op}", error="TIMEOUT"))

    def _end(self, failure: Mismatch | DriverError | None) -> None:
        self.failure, self._ended = failure, True
        if isinstance(failure, Mismatch) and failure.error == "TIMEOUT":
            abandon(self._trial)
        try:
            self._open.close()
        except DriverError as error:
            self.failure = failure or error


def loop_through(trial: Trial, domains: Sequence[OfiDomain], size: int) -> dict[str, Loopback]:
    """Returns each device's ended loopback, by its name.

    An EFA endpoint pins a hundred megabytes, so a device that works is closed before the next is opened. Those that
    don't answer wait out their time together.
    """
    loops: dict[str, Loopback] = {}

    def unfinished() -> list[str]:
        return [name for name, loop in loops.items() if not loop.has_ended()]

    for described in domains:
        loops[described.nic] = Loopback(trial, described, size)
        poll_until(trial, lambda: described.nic not in unfinished(), _HEAD_START_S)  # noqa: B023
    poll_until(trial, lambda: not unfinished(), completion_timeout(trial))
    for loop in loops.values():
        loop.give_up()
    return loops
