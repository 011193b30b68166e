"""The worker: the only kind of process that loads a driver. It does one job at a time."""

import ctypes
import faulthandler
import fcntl
import os
import signal
import socket
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress

from msgspec import json, msgpack
from msgspec.structs import replace

from hva.agent import processes
from hva.agent.cards import read_cards, read_nic_labels
from hva.agent.channel import MESSAGE_LIMIT, Channel
from hva.agent.counters import read_counters
from hva.agent.fork_server import ForkServer
from hva.agent.loan_line import LoanLine, death_of
from hva.agent.loop import Loop
from hva.agent.occupancy import read_occupancy
from hva.agent.processes import DEATH_WAIT_S
from hva.drivers.call_hooks import CALL_HOOKS, CrashRecord, in_flight
from hva.drivers.gpu.libraries import unmask_stand_in
from hva.drivers.library import mapped_libraries
from hva.inject.injector import Injector
from hva.kit import child
from hva.kit.check import REGISTRY
from hva.kit.execute import execute
from hva.kit.experiments import EXPERIMENT_BODIES
from hva.kit.host.fixture import Machine, saved_runtime
from hva.kit.host.questions import QUESTIONS
from hva.kit.mistakes import site_failure
from hva.kit.needs import NEEDS
from hva.kit.outcomes import PartnerLost
from hva.kit.trial import Death, Trial
from hva.kit.waits import nap_after
from hva.machine.snapshot import open_once
from hva.machine.system import in_container
from hva.machine.topology import host_name, read_topology
from hva.measure.passes import for_one_pass
from hva.model.facts import HostFacts
from hva.model.messages import (
    RESULT_DESCRIPTOR,
    AskMachine,
    DetectGpus,
    FindCollectiveLibrary,
    FindLibfabric,
    FromWorker,
    HostFactsUpdate,
    Job,
    JobReadings,
    JobResult,
    JudgeNeed,
    LookUpSymbols,
    PeerExited,
    PeerMessage,
    Ping,
    ReadCards,
    ReadCounters,
    ReadKernelLog,
    ReadMachine,
    ReadMembership,
    ReadNicLabels,
    ReadOccupancy,
    RunCheck,
    RunExperiment,
    Task,
    ToWorker,
    TryCpu,
)
from hva.model.result import AWAITING, Result
from hva.model.settings import Settings
from hva.model.units import MiB

_AWAITING_THE_OTHER, _AWAITING_ONE_OF_MANY = AWAITING
# What one rank may send at once. The rest of a message is for its receivers' numbers.
_PAYLOAD_LIMIT = MESSAGE_LIMIT - MiB


def serve(settings: Settings, load_error: str, channel: int, crash_record: int, library_log: int, line: int) -> None:
    """Runs a worker until its supervisor hangs up. `load_error` says why this host lacks site checks, if it does."""
    processes.adopt_orphans()
    faulthandler.enable(2)
    faulthandler.register(signal.SIGTERM, 2, chain=True)  # A timeout then shows where each thread was.
    CALL_HOOKS.crash_record = CrashRecord(crash_record)
    CALL_HOOKS.crash_record.write(b"")
    os.close(crash_record)
    CALL_HOOKS.library_log = library_log
    descriptor = fcntl.fcntl(channel, fcntl.F_DUPFD_CLOEXEC, min(RESULT_DESCRIPTOR, os.sysconf("SC_OPEN_MAX") - 1))
    os.close(channel)
    _Worker(settings, load_error, descriptor, line).serve()


def partner_ended(partner: Result) -> str:
    """Returns the reason of a rank that could not go on without another."""
    how = "failed" if partner.outcome == "fail" else "left the check early"
    return f"rank {partner.rank} {how}" + (f": {partner.reason}" if partner.reason else "")


class _Worker:
    def __init__(self, settings: Settings, load_error: str, descriptor: int, line: int) -> None:
        self._settings, self._load_error = settings, load_error
        self._facts = HostFacts(name=socket.gethostname())
        self._spawner = ChildSpawner()
        self._loop = Loop()
        self._loans = LoanLine(self._loop, line, child.serve)
        self._inbox: deque[ToWorker] = deque()
        self._channel = Channel(self._loop, (descriptor, descriptor), ToWorker, self._inbox.append, self._orphaned)
        self._flush_c_streams = ctypes.CDLL(None).fflush

    def serve(self) -> None:
        me = os.getpid()
        while True:
            match self.receive():
                case HostFactsUpdate(facts):
                    self._facts = facts
                    unmask_stand_in(facts.runtime.no_gpu)
                case Job() as job:
                    done = self._do(job)
                    self._flush_output()
                    if os.getpid() != me:  # The check forked, and its child came back here too.
                        return
                    self.send(done)

    def send(self, message: FromWorker) -> None:
        self._channel.send(message)
        self._channel.flush()

    def wait(self, within_s: float) -> None:
        """Returns when a message has arrived, or sooner, and after that time at the latest."""
        if not self._inbox:
            self._loop.turn(within_s)

    def receive(self) -> ToWorker:
        while not self._inbox:
            self._loop.turn(None)
        return self._inbox.popleft()

    def waiting(self) -> deque[ToWorker]:
        """Returns the messages that have arrived and not been received."""
        self._channel.read()
        return self._inbox

    def _do(self, job: Job) -> JobResult:
        task, link = job.task, _Link(self, job) if job.group_size > 1 else None
        if isinstance(task, JudgeNeed) and task.name not in NEEDS:
            return JobResult(job.number, self._lacks("need"))
        if not isinstance(task, RunCheck):
            answers = []
            trial = Trial("", self._settings, self._facts, job.slot, link)
            result = execute(lambda trial: answers.append(msgpack.encode(_answer(task, trial))), trial)
            return JobResult(job.number, result, b"".join(answers))
        if task.id not in REGISTRY:
            return JobResult(job.number, self._lacks("check"))
        check = REGISTRY[task.id]
        if variables := dict((*check.spec.env, *task.env)):  # This worker is new, so no driver has read them yet.
            os.environ.update(variables)
            self._spawner = ChildSpawner()
        settings = for_one_pass(check.spec, self._settings)
        trial = Trial(task.id, settings, self._facts, job.slot, link, busy=task.busy, spawner=self._spawner)
        trial.limit_s, trial.members = job.timeout_s, task.members
        trial.lender = self._loans.start if job.borrows else None
        if job.alone or task.injection:
            from hva.kit.gpu.peers import drop_kept_access

            if failure := drop_kept_access(trial):
                return JobResult(job.number, failure)
        trial.burn = task.burn
        trial.send_readings = lambda readings: self._channel.send_from_thread(JobReadings(job.number, readings))
        if task.injection:
            injector = Injector(
                task.injection, check.faults, self._facts.runtime if "gpu" in check.spec.parts else None
            )
            result = execute(check.body, trial, injector)
            return JobResult(job.number, result, msgpack.encode(injector.trace(with_leaks=True)))
        result = execute(check.body, trial)
        return JobResult(job.number, replace(result, libraries=mapped_libraries()) if result.metrics else result)

    def _lacks(self, what: str) -> Result:
        return site_failure(f"this host does not have the {what}: {self._load_error or 'it is not installed'}", [])

    def _flush_output(self) -> None:
        """Flushes the streams. Text left in a buffer would be kept with a later check, or lost."""
        self._flush_c_streams(None)
        for stream in (sys.stdout, sys.stderr):
            with suppress(Exception):
                stream.flush()

    def _orphaned(self, garbage: str | None) -> None:
        os._exit(0)


def _answer(task: Task, trial: Trial) -> object:
    saved = trial.settings.sysroot
    match task:
        case ReadMachine():
            with in_flight("a read of sysfs"):
                root, environ = open_once(saved)
                name = trial.facts.name if saved is None else host_name(root)
                topology, limits = read_topology(root, environ), processes.own_limits()
                return HostFacts(name=name, topology=topology, in_container=in_container(root), limits=limits)
        case DetectGpus() if saved is not None:
            return saved_runtime(trial.fixture(Machine))
        case LookUpSymbols() if saved is not None:
            return {}
        case AskMachine(name):
            return json.encode(trial.fixture(Machine).ask(QUESTIONS[name]))
        case DetectGpus(backend):
            from hva.drivers.gpu.detect import detect

            unmask_stand_in(no_gpu=backend is not None)
            return detect(backend or trial.settings.backend, trial.settings.allow_cpu, trial.facts.topology)
        case TryCpu(platform):
            from hva.kit.gpu.exercise import try_cpu

            return try_cpu(trial, platform)
        case FindCollectiveLibrary():
            from hva.kit.collective.library import describe

            return describe(trial)
        case FindLibfabric(wanted_by):
            from hva.kit.ofi.survey import survey

            return survey(trial, wanted_by)
        case ReadMembership(simulated):
            from hva.kit.gpu.clique import read_membership

            return read_membership(trial, simulated)
        case LookUpSymbols(names):
            from hva.drivers.symbols import lookup

            return lookup(names, trial.facts.runtime)
        case ReadOccupancy(ordinals):
            return read_occupancy(trial.facts, ordinals, trial.settings.config)
        case ReadCounters(ordinals, ports):
            return read_counters(open_once(saved).root, trial.facts, ordinals, ports)
        case ReadCards():
            with in_flight("a read of sysfs"):
                return read_cards(open_once(saved).root, trial.facts)
        case ReadNicLabels():
            with in_flight("a read of a NIC's VPD"):
                return read_nic_labels(open_once(saved).root, trial.facts)
        case ReadKernelLog(after):
            from hva.kit.host.logged import read_news

            return read_news(trial.fixture(Machine), after)
        case RunExperiment(name):
            return EXPERIMENT_BODIES[name](trial)
        case JudgeNeed(name):
            return NEEDS[name].judge(trial)
    raise TypeError(f"{task} has no answer")


class _Link:
    """One job's way to the other members of its group. Messages for earlier jobs may still arrive, and are dropped."""

    def __init__(self, worker: _Worker, job: Job) -> None:
        self._worker, self._job = worker, job.number
        self.member, self.size = job.member, job.group_size
        self._unread: defaultdict[int, deque[bytes]] = defaultdict(deque)
        self._ended: dict[int, Result] = {}
        self._failure: Result | None = None

    def send(self, member: int, payload: bytes) -> None:
        if len(payload) > _PAYLOAD_LIMIT:
            raise ValueError(f"a message between ranks is over the limit of {_PAYLOAD_LIMIT // MiB} MiB")
        self._worker.send(PeerMessage(self._job, member, payload))

    def receive(self, member: int, meanwhile: Sequence[Callable[[], object]] = ()) -> bytes:
        started = time.monotonic()
        while member not in self._unread:
            if ended := self._failure or self._ended.get(member):
                raise PartnerLost(partner_ended(ended))
            soon = [poll for poll in meanwhile if poll()]
            with in_flight(_AWAITING_THE_OTHER if self.size == 2 else f"{_AWAITING_ONE_OF_MANY}{member} of its group"):
                if meanwhile:
                    self._worker.wait(nap_after(time.monotonic() - started, short=bool(soon)))
                    self._sort_waiting()
                else:
                    self._sort(self._worker.receive())
        return self._take(member)

    def receive_any(self, within_s: float) -> tuple[int, bytes] | None:
        if not self._unread and not self._failure:
            self._worker.wait(within_s)
            self._sort_waiting()
        if self._unread:
            member = next(iter(self._unread))
            return member, self._take(member)
        if self._failure:
            raise PartnerLost(partner_ended(self._failure))
        return None

    def poll(self) -> None:
        self._sort_waiting()
        if self._failure:
            raise PartnerLost(partner_ended(self._failure))

    def _take(self, member: int) -> bytes:
        payload = self._unread[member].popleft()
        if not self._unread[member]:
            del self._unread[member]
        return payload

    def _sort_waiting(self) -> None:
        waiting = self._worker.waiting()
        while waiting:
            self._sort(waiting.popleft())

    def _sort(self, message: ToWorker) -> None:
        match message:
            case PeerMessage(self._job, member, payload):
                self._unread[member].append(payload)
            case Ping(self._job):
                self._worker.send(message)
            case PeerExited(self._job, member, result):
                self._ended[member] = result
                self._failure = self._failure or (result if result.outcome == "fail" else None)


class ChildSpawner:
    """Forks the children of checks, through a fork server that the worker starts before it loads a driver."""

    def __init__(self) -> None:
        self._loop = Loop()
        self._fork_server = ForkServer(self._loop, lambda: None, child.serve)

    def start(self, descriptors: Sequence[int]) -> Callable[[], Death]:
        codes: list[int] = []
        process = self._fork_server.fork(2, descriptors, codes.append)

        def kill() -> Death:
            process.signal(signal.SIGKILL)
            deadline = time.monotonic() + DEATH_WAIT_S
            while not codes and self._fork_server.alive and time.monotonic() < deadline:
                self._loop.turn(deadline - time.monotonic())
            return death_of(codes[0]) if codes else Death()

        return kill
