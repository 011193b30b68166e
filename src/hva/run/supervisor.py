"""The agent on one host. It takes jobs from the launcher and gives them to workers, and never loads a driver."""

import math
import signal
import time

from msgspec.structs import replace

from hva.model.errors import UsageError
from hva.model.messages import Brief, Claim, Done, Hello, Job, Note, Release, Setup, ToSupervisor
from hva.model.settings import Settings
from hva.run import catalogue, processes, worker
from hva.run.channel import BEATS_PER_TIMEOUT, Channel
from hva.run.locks import DeviceLocks
from hva.run.loop import Loop
from hva.run.template import Template
from hva.run.warden import Warden
from hva.version import VERSION

# What a rank's workers cost us in open files, with room to spare, and what we need besides.
_DESCRIPTORS_PER_RANK = 8
_OWN_DESCRIPTORS = 128
_TEMPLATE_GRACE_S = 2.0


def supervise(descriptors: tuple[int, int], deadline: float = math.inf) -> str | None:
    """Serves the launcher until it hangs up or dies, and then ends every process that was started.

    Returns why, if it stopped for any other reason. `deadline` is on the monotonic clock.
    """
    processes.adopt_orphans()
    loop = Loop()
    locks = DeviceLocks()
    supervisor = _Supervisor(loop, descriptors, locks)
    try:
        with loop.catching(signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            return supervisor.serve(deadline)
    finally:
        # If we killed the template first, and were then killed ourselves, nothing would end its workers.
        supervisor.dismiss_template()
        processes.end_descendants(_TEMPLATE_GRACE_S)
        locks.close()


class _Supervisor:
    def __init__(self, loop: Loop, descriptors: tuple[int, int], locks: DeviceLocks) -> None:
        self._loop, self._locks = loop, locks
        self._launcher = Channel(loop, descriptors, ToSupervisor, self._on_message, self._on_hang_up)
        self._settings = Settings()
        self._problem: str | None = "the launcher turned this host away: check its -hosts, and its version"
        self._remote = False
        self._next_beat = math.inf
        self._brief: Brief | None = None
        self._template: Template | None = None
        self._warm: dict[int, Warden] = {}
        self._busy: dict[int, Warden] = {}
        # Workers that must give up their GPUs, and the messages that wait until they have.
        self._leaving: list[Warden] = []
        self._held: list[ToSupervisor] = []

    def serve(self, deadline: float) -> str | None:
        self._launcher.send(Hello(VERSION))
        while not self._launcher.closed:
            now = time.monotonic()
            if self._loop.caught:
                return f"ended by {self._loop.caught.name}"
            if now >= deadline:
                return "its --deadline-sec has passed"
            self._loop.turn(min(deadline, self._next_beat, *(warden.deadline for warden in self._watched())) - now)
            for warden in [warden for warden in self._watched() if warden.deadline <= time.monotonic()]:
                warden.expire()
            self._leaving = [warden for warden in self._leaving if not warden.gone]
            while self._held and not self._leaving:
                self._obey(self._held.pop(0))
            # Judged as of before the turn: if it is we who were held up, the turn has read what came meanwhile.
            if now >= self._next_beat:
                patience_s = self._settings.config.link_timeout_s
                if self._remote and now - self._launcher.heard > patience_s:
                    return f"nothing came from the launcher for {patience_s:g} s"
                self._launcher.beat()
                self._next_beat = now + patience_s / BEATS_PER_TIMEOUT
        return self._problem

    def dismiss_template(self) -> None:
        if self._template:
            self._template.close()

    def _on_hang_up(self, garbage: str | None) -> None:
        if garbage:
            self._problem = f"the launcher sent garbage: {garbage}"

    def _watched(self) -> list[Warden]:
        return [*self._busy.values(), *self._leaving]

    def _on_message(self, message: ToSupervisor) -> None:
        """Where a GPU admits one process, a job that would share it gets a new worker, once the idle ones are gone."""
        devices = self._brief.facts.runtime.devices if self._brief else ()
        if isinstance(message, Job) and message.shares_gpus and any(device.exclusive for device in devices):
            message = replace(message, worker="fresh")
            for warden in [warden for warden in self._warm.values() if warden.usable and not warden.job]:
                warden.dismiss()
                self._leaving.append(warden)
        if self._leaving or self._held:
            self._held.append(message)
        else:
            self._obey(message)

    def _obey(self, message: ToSupervisor) -> None:
        match message:
            case Setup(settings, remote):
                self._settings, self._remote, self._problem = settings, remote, None
                self._next_beat = time.monotonic()
                processes.allow_descriptors(_OWN_DESCRIPTORS + _DESCRIPTORS_PER_RANK * settings.ranks_per_host)
            case Brief():
                self._brief = message
                for warden in self._warm.values():
                    warden.tell(message)
            case Job(task=Claim() as claim):
                self._launcher.send(self._locks.answer(message.number, claim))
            case Job():
                self._busy[message.number] = warden = self._warden_for(message)
                warden.start(message)
            case Note(job) | Release(job) if job in self._busy:
                self._busy[job].tell(message)

    def _report(self, message: Done | Note) -> None:
        if isinstance(message, Done):
            del self._busy[message.job]
        self._launcher.send(message)

    def _warden_for(self, job: Job) -> Warden:
        if job.worker == "fresh":
            return self._new_warden()
        slot = job.seat.slot
        if slot not in self._warm or not self._warm[slot].usable:
            self._warm[slot] = self._new_warden()
        return self._warm[slot]

    def _new_warden(self) -> Warden:
        if self._template is None or not self._template.alive:
            processes.kill_children()  # The workers of a template that died are now ours.
            self._template = _start_template(self._loop, self._settings)
        warden = Warden(self._loop, self._template, self._settings.config.kill_grace_s, self._report)
        if self._brief:
            warden.tell(self._brief)
        return warden


def _start_template(loop: Loop, settings: Settings) -> Template:
    load_error = ""

    def prepare() -> None:
        nonlocal load_error
        catalogue.load_builtin()
        try:
            catalogue.load_site(settings.site_files)
        except UsageError as error:
            load_error = str(error)

    return Template(loop, prepare, lambda channel, slate: worker.serve(settings, load_error, channel, slate))
