"""Reads the kernel's log, and the error counters of the devices that a run uses, before it and after it."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

from msgspec import msgpack

from hva.diagnose.counters import counter_findings
from hva.diagnose.loss import sent_again
from hva.diagnose.table import finding
from hva.gate.plan import Step
from hva.launch.session import Session
from hva.model.diagnosis import Counters, LogReading
from hva.model.facts import RankSlot
from hva.model.messages import Job, ReadCounters, ReadKernelLog, Task
from hva.model.parts import Part, path_between
from hva.model.report import Entry
from hva.model.result import Finding, Result, Severity
from hva.runner.diagnosis import Diagnosis
from hva.runner.loss import loss_findings

T = TypeVar("T")


class CounterMonitor:
    """Takes the first reading of the counters when it is made. `logs` are discovery's readings of the log.

    Without `diagnose` it reads nothing, unless the run has a burn: new errors are part of what a burn judges.
    """

    def __init__(
        self, session: Session, logs: Mapping[str, LogReading | Result], diagnosis: Diagnosis, steps: Sequence[Step]
    ) -> None:
        self._session, self._diagnosis = session, diagnosis
        self._crossing = [step for step in steps if step.slots and step.spec.group == "pair"]
        self.latest: Counters = {}
        self._asked: dict[str, ReadCounters] = {}
        gpus, nics = (
            {slot for step in steps if part in step.spec.parts for slot in step.slots} for part in ("gpu", "nic")
        )
        for host in {slot.host for slot in gpus | nics}:
            ordinals = {slot.placement.gpu for slot in gpus if slot.host == host}
            ports = {diagnosis.end_of(slot).nic or "" for slot in nics if slot.host == host}
            self._asked[host] = ReadCounters(tuple(ordinals), tuple(ports))
        slots = {slot.host: slot for step in steps for slot in step.slots}
        self._names = {host: diagnosis.end_of(slot).host for host, slot in slots.items()}
        diagnoses = session.settings.config.diagnose
        self._watches = diagnoses or any(step.slots and step.spec.level == "burn" for step in steps)
        if self._watches and not diagnoses:
            ends, unread = self._ask({host: ReadKernelLog() for host in slots}, LogReading)
            logs = {**ends, **unread}
        logs = {host: log for host, log in logs.items() if host in slots}
        self._unread_logs = {host: log for host, log in logs.items() if isinstance(log, Result)}
        read = {host: log for host, log in logs.items() if isinstance(log, LogReading)}
        self._log_ends = {host: log.end for host, log in read.items() if log.end is not None}
        self._before, self._unread = self._read() if self._watches else ({}, {})
        self._asked = {host: task for host, task in self._asked.items() if host not in self._unread}

    def findings(self, entries: Sequence[Entry]) -> list[Finding]:
        """Takes the second reading, the log's last."""
        after, unread = self._read() if self._watches else ({}, {})
        if loss := self._retransmissions(after, entries):
            after, unread = self._read()  # A link may have gone down during that experiment.
        self.latest = after
        risen = counter_findings(self._before, after)
        flapped = {part for each in risen if each.cause == "link-flap" for part in each.parts}
        loss = [each for each in loss if flapped.isdisjoint(each.parts)]
        return self._gaps("the error counters", self._unread, unread) + risen + loss + self._logged()

    def _logged(self) -> list[Finding]:
        logs, unread = self._ask({host: ReadKernelLog(end) for host, end in self._log_ends.items()}, LogReading)
        closed = {host: Result("fail", "it can no longer be opened") for host, log in logs.items() if log.end is None}
        gaps = self._gaps("the kernel log", self._unread_logs, unread | closed)
        return gaps + [each for log in logs.values() for each in log.findings]

    def _gaps(self, what: str, before: Mapping[str, Result], after: Mapping[str, Result]) -> list[Finding]:
        """Returns a finding for each reading that failed. A host that was lost has one already."""
        readings: tuple[tuple[str, Severity, Mapping[str, Result]], ...]
        readings = (("before", "warning", before), ("after", "error", after))
        return [
            finding("probe-failed", Part("host", self._names[host]), summary, "observed", severity=severity)
            for when, severity, unread in readings
            for host, result in unread.items()
            if result.synth != "missing"
            for summary in [f"reading {what} {when} the run failed: {result.reason}"]
        ]

    def _read(self) -> tuple[Counters, dict[str, Result]]:
        """Returns the counters, and by host why there are none."""
        answers, unread = self._ask(self._asked, Counters)
        return {part: counters for answer in answers.values() for part, counters in answer.items()}, unread

    def _ask(self, tasks: Mapping[str, Task], kind: type[T]) -> tuple[dict[str, T], dict[str, Result]]:
        """Returns by host the answer, or why there is none."""
        limit_s = self._session.settings.config.probe_timeout_s
        jobs = [Job(RankSlot(rank=0, host=host, worker_index=0), task, limit_s) for host, task in tasks.items()]
        answers, unread = {}, {}
        for host, done in zip(tasks, self._session.run(jobs), strict=True):
            if done.result.outcome == "pass":
                answers[host] = msgpack.decode(done.answer, type=kind)
            else:
                unread[host] = done.result
        return answers, unread

    def _retransmissions(self, after: Counters, entries: Sequence[Entry]) -> list[Finding]:
        """Tests the path of a run's pair for loss. A sweep tests its own, round by round."""
        passed = {entry.id for entry in entries if entry.status == "pass"}
        steps = [step for step in self._crossing if step.spec.id in passed and "traffic" in step.spec.uses]
        if not steps or not self._session.settings.config.diagnose:
            return []
        one, other = steps[0].slots
        ports = {slot: self._diagnosis.end_of(slot).nic_part for slot in (one, other)}
        path = path_between(*ports.values())
        if any(each.parts == path.leaves for entry in entries for result in entry.results for each in result.findings):
            return []
        again = {slot: sent_again(self._before.get(port, {}), after.get(port, {})) for slot, port in ports.items()}
        ways = sorted((way for way in ((one, other), (other, one)) if again[way[0]]), key=lambda way: -again[way[0]])
        return list(loss_findings(self._diagnosis, ways).values())
