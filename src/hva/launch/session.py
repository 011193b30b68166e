"""The launcher's side of all supervisors: sends them jobs, relays between the ranks of a pair, and collects results."""

import itertools
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hva.agent.loop import Loop
from hva.launch.links import Links
from hva.launch.starting import start_hosts
from hva.model.facts import HostFacts
from hva.model.messages import HostFactsUpdate, Job, JobResult, PeerExited, PeerMessage, RunCheck, RunExperiment
from hva.model.result import Result
from hva.model.settings import Settings


class Session:
    """A context manager. Once it has closed, no process that it started is left."""

    def __init__(
        self, loop: Loop, settings: Settings, default_limit_s: float | None = None, *, outlive_hosts: bool = False
    ) -> None:
        """With `outlive_hosts`, a host that is lost or can't be reached fails only its own jobs."""
        self.settings = settings
        limit_s = settings.launcher.timeout_s or default_limit_s
        self._links = Links(loop, settings, self._on_message, self._fail_jobs_of, limit_s, outlive_hosts)
        self._numbers = itertools.count(1)
        self._running: dict[int, Job] = {}
        self._partners: dict[int, Job] = {}
        self._done: dict[int, JobResult] = {}
        # Of the host that has most.
        self.gpus = 0

    def __enter__(self) -> "Session":
        try:
            start_hosts(self._links)
            # A report calls each host what the operator did. A run on this machine alone uses its own name.
            if self.settings.hosts != ("localhost",):
                for host in self.hosts:
                    self.brief(host, HostFacts(name=host))
        except BaseException:
            self._links.close()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        self._links.close()

    @property
    def lost(self) -> Mapping[str, str]:
        """The cause, by host."""
        return self._links.lost

    @property
    def hosts(self) -> list[str]:
        """Those that have ranks and are not lost. Raises LaunchError if none is left."""
        hosts = [host for host in self.settings.hosts_with_ranks if host not in self.lost]
        if not hosts:
            raise self._links.loss_error()
        return hosts

    def lose(self, host: str, cause: str) -> None:
        """Gives a host up. Raises LaunchError unless the session outlives hosts."""
        self._links.lose(host, cause)
        self._links.raise_if_stopped()

    def brief(self, host: str, facts: HostFacts) -> None:
        self.gpus = max(self.gpus, len(facts.runtime.devices))
        self._links.send(host, HostFactsUpdate(facts))

    def run(self, jobs: Sequence[Job]) -> list[JobResult]:
        """Runs the jobs side by side, at most one a slot. A job of role 1 is the partner of the one before it.

        Raises InterruptError; or LaunchError if the run's limit passes, or a host is lost that it can't outlive.
        """
        jobs = [replace(job, number=next(self._numbers)) for job in jobs]
        for first, second in itertools.pairwise(jobs):
            if isinstance(second.task, RunCheck | RunExperiment) and second.task.role == 1:
                self._partners.update({first.number: second, second.number: first})
        self._links.raise_if_stopped()
        for job in jobs:
            self._running[job.number] = job
            self._links.send(job.slot.host, job)
        for job in jobs:
            if job.slot.host in self.lost:
                self._fail(job)
        self._links.wait(lambda: not self._running)
        self._partners.clear()
        return [self._done.pop(job.number) for job in jobs]

    def _on_message(self, message: JobResult | PeerMessage) -> None:
        match message:
            case PeerMessage(number, payload) if partner := self._partners.get(number):
                self._links.send(partner.slot.host, PeerMessage(partner.number, payload))
            case JobResult(number, result) if job := self._running.pop(number, None):
                result = replace(result, rank=job.slot.rank)
                self._done[number] = replace(message, result=result)
                if partner := self._partners.get(number):
                    self._links.send(partner.slot.host, PeerExited(partner.number, replace(result, output="")))

    def _fail_jobs_of(self, host: str) -> None:
        for job in [job for job in self._running.values() if job.slot.host == host]:
            self._fail(job)

    def _fail(self, job: Job) -> None:
        reason = f"{job.slot.host} was lost: {self.lost[job.slot.host]}"
        self._on_message(JobResult(job.number, Result("fail", reason, synth="missing")))
