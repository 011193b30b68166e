"""The whole path of `hva fleet` in this process. Only discovery, the catalogue and the workers are made up."""

from collections import Counter

from msgspec import msgpack
from msgspec.structs import replace

from hva.model.diagnosis import Observation
from hva.model.errors import LaunchError
from hva.model.fleet import HOST_MEMORY_CHECK, OFI_CHECKS
from hva.model.messages import JobResult, LookUpSymbols, ReadCounters, RunExperiment
from hva.model.parts import Part
from hva.model.result import Result
from hva.model.spec import CheckSpec, Unmet
from support.sysfs import node

PAIR = CheckSpec(
    id=HOST_MEMORY_CHECK,
    category="fleet/pair",
    parts=("nic",),
    uses=("nic", "path", "traffic"),
    group="pair",
)
OFI_PAIR = replace(PAIR, id=OFI_CHECKS.host_memory)
WHOLE = node(gpus=2).facts()
BAD = "n1/mlx5_1"
LOST = Result("fail", "a write ended with RETRY_EXC_ERR", failed_by="comparison", error="LOST", symptom="undelivered")


class Scripted:
    """A session whose `mute` host or NIC sends nothing, and whose time is up after so many rounds."""

    def __init__(self, settings, mute, rounds):
        self.settings, self.hosts, self.gpus = settings, settings.hosts_with_ranks, 2
        self.lost, self.lost_during, self.symbols_asked_of = {}, {}, set()
        self.facts = {}
        self._mute, self._rounds = mute, rounds

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        pass

    def run(self, jobs):
        self.symbols_asked_of |= {job.slot.host for job in jobs if isinstance(job.task, LookUpSymbols)}
        return [JobResult(0, Result("pass"), msgpack.encode({})) for _ in jobs]

    def run_groups(self, groups):
        self._rounds -= bool(groups)
        if self._rounds < 0:
            raise LaunchError("time is up")
        lost = Result("fail", "RETRY_EXC_ERR", error="LOST")
        return [
            [
                JobResult(0, lost if self._mute in (job.slot.host, job.slot.placement.hca) else Result("pass"))
                for job in jobs
            ]
            for jobs in groups
        ]

    def brief(self, host, facts):
        pass


def no_nic(spec, slot):
    return None if slot.placement.hca else Unmet("hardware", "no NIC")


def errors(report):
    return {(each.part, each.cause) for each in report.findings if each.severity == "error"}


def fabric(bad=(BAD,), *, fails=True, rises=None, seen=()):
    """A test with a `bad` port `fails`, and raises the counters `rises(port)`. Experiments there see `seen`."""

    class Fabric(Scripted):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.counters, self.batches = Counter(), 0

        def run(self, jobs):
            return [
                self._read(job) if isinstance(job.task, ReadCounters) else super(Fabric, self).run([job])[0]
                for job in jobs
            ]

        def _read(self, job):
            ports = [Part("nic", job.slot.host, nic) for nic in job.task.ports]
            counters = {
                port: {name: self.counters[str(port), name] for name in ("link_downed", "packet_seq_err")}
                for port in ports
            }
            return JobResult(0, Result("pass"), msgpack.encode(counters))

        def run_groups(self, groups):
            workers = [job.slot for jobs in groups for job in jobs]
            assert len(set(workers)) == len(workers)
            self.batches += bool(groups)
            return [[self._answer(jobs)] * len(jobs) for jobs in groups]

        def _answer(self, jobs):
            ports, task = [f"{job.slot.host}/{job.slot.placement.hca}" for job in jobs], jobs[0].task
            touched = any(port in bad for port in ports)
            if isinstance(task, RunExperiment):
                observation = Observation(dict(seen).get(task.name, "works") if touched else "works", "details")
                return JobResult(0, Result("pass"), msgpack.encode(observation))
            self.counters.update((port, name) for port in ports if touched and rises for name in rises(port))
            return JobResult(0, LOST if touched and fails else Result("pass"))

    return Fabric
