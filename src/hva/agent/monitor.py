"""Watches one worker: its deadline and its output. Each job gets a result, however the worker behaves."""

import math
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from hva.agent.channel import Channel
from hva.agent.fork_server import ForkServer
from hva.agent.loop import WorkerLoop
from hva.agent.processes import DEATH_WAIT_S, Capture, describe_exit
from hva.agent.worker import partner_ended
from hva.drivers.call_hooks import RECORD_SIZE, CrashRecord
from hva.drivers.collective.log import excerpt, read_ends, read_route
from hva.drivers.linux import memory_file
from hva.kit.outcomes import after_first_failure
from hva.model.collective import Route
from hva.model.messages import (
    FromJob,
    FromWorker,
    HostFactsUpdate,
    Job,
    JobReadings,
    JobResult,
    PeerExited,
    PeerMessage,
    Ping,
)
from hva.model.result import AWAITING, STARTING, Result
from hva.model.units import KiB

# Of what one job adds to a library's log, so much of each end is read.
_LOG_END = 256 * KiB


class _LibraryLog:
    """The file to which a collective library writes its log. It outlives a worker that crashes."""

    def __init__(self) -> None:
        self.descriptor = memory_file("hva-library-log")
        self._taken = 0

    @property
    def has_grown(self) -> bool:
        return os.fstat(self.descriptor).st_size > self._taken

    def take(self, result: Result) -> str:
        """Returns what this result keeps of the lines that have been added since the last call."""
        start, self._taken = self._taken, os.fstat(self.descriptor).st_size
        if start >= self._taken:
            return ""
        failed = result.outcome == "fail" and result.failed_by != "partner"
        kept = excerpt(read_ends(self.descriptor, start, self._taken, _LOG_END), failed=failed)
        return kept and kept.rstrip("\n") + "\n"

    def route(self) -> Route:
        return read_route(os.pread(self.descriptor, 4 * _LOG_END, 0).decode(errors="replace"))


class WorkerMonitor:
    """Starts a worker and watches it. Each job that it is given ends in exactly one `JobResult`, passed to `report`."""

    def __init__(
        self,
        loop: WorkerLoop,
        fork_server: ForkServer,
        grace_s: float,
        report: Callable[[FromJob], None],
        more_descriptors: Sequence[int] = (),
    ) -> None:
        self._loop, self._grace_s, self._report = loop, grace_s, report
        self.job: Job | None = None
        # Whether the worker can take another job.
        self.usable = True
        self.exit_code: int | None = None
        self.deadline = math.inf
        self._at_deadline: Callable[[], None] = self._at_limit
        self._ping_returned = False
        self._started = 0.0
        # The job's result, while we wait for its worker to die.
        self._done: JobResult | None = None
        # The host's GPUs. A driver frees contexts one after the other, so a worker that opens all takes longer to die.
        self._gpus = 1
        self._waits_for_all_gpus = False

        self._output = Capture(loop)
        ours, theirs = (end.detach() for end in socket.socketpair())
        self._channel = Channel(loop, (ours, ours), FromWorker, self._on_message, self._on_channel_end)
        crash_record = memory_file("hva-call-in-flight")
        os.ftruncate(crash_record, RECORD_SIZE)
        self._crash_record = CrashRecord(crash_record)
        self._crash_record.write(STARTING.encode())
        self._library_log = _LibraryLog()
        descriptors = [theirs, crash_record, self._library_log.descriptor, *more_descriptors]
        self._process = fork_server.fork(self._output.sink, descriptors, self._on_exit)
        for descriptor in (self._output.sink, theirs, crash_record):
            os.close(descriptor)

    def start(self, job: Job) -> None:
        self.job, self._done, self._started = job, None, time.monotonic()
        self._waits_for_all_gpus |= job.shares_gpus
        self._after(job.timeout_s, self._at_limit)
        self._channel.send(job)

    def tell(self, message: HostFactsUpdate | PeerMessage | PeerExited) -> None:
        self._channel.send(message)
        if isinstance(message, HostFactsUpdate):
            self._gpus = max(len(message.facts.runtime.devices), 1)
        ends_with_partner = not (self._done or (self.job and self.job.outlives_partners))
        if isinstance(message, PeerExited) and message.partner.outcome == "fail" and ends_with_partner:
            # A rank that waits on its partner ends by itself now. This is for one that is stuck elsewhere.
            result = Result("fail", partner_ended(message.partner), failed_by="partner")
            if time.monotonic() + self._grace_s < self.deadline:
                self._after(self._grace_s, lambda: self._kill(result))

    def dismiss(self) -> None:
        """Ends a worker that has no job. It has `gone` once it has died, or has been left behind."""
        self._waits_for_all_gpus = True  # Those of the other GPUs die at the same time.
        self._kill()

    @property
    def gone(self) -> bool:
        return self._crash_record.closed

    def expire(self) -> None:
        """Takes the action that is due. Call it once `deadline` has passed."""
        self.deadline = math.inf
        self._at_deadline()

    def _on_message(self, message: FromWorker) -> None:
        if self._done:
            return
        if self.job is None or message.job != self.job.number:
            self._on_channel_end("a message for another job")
        elif isinstance(message, Ping):
            self._ping_returned = True
        elif isinstance(message, PeerMessage):
            self._report(message)
        elif isinstance(message, JobReadings):
            self._after(self.job.timeout_s, self._at_limit)
            self._report(message)
        elif self.job.worker == "reuse_after_failure" or (
            self.job.worker == "reuse" and message.result.outcome != "fail"
        ):
            self._finish(message)
        else:
            self._done = message
            self._kill()

    def _on_channel_end(self, garbage: str | None) -> None:
        self.usable = False
        if garbage:
            self._kill(Result("fail", f"the worker sent garbage instead of a result: {garbage}", synth="corrupt"))

    def _awaits_a_rank(self) -> bool:
        return self._crash_record.read().startswith(AWAITING)

    def _at_limit(self) -> None:
        assert self.job
        if not self._awaits_a_rank():
            self._time_out()
            return
        self._ping_returned = False
        self._channel.send(Ping(self.job.number))
        self._after(self._grace_s, self._after_ping)

    def _after_ping(self) -> None:
        assert self.job
        if self._awaits_a_rank() and not self._ping_returned:
            self._kill(
                Result("fail", f"timeout after {self.job.timeout_s:g} s: its process is frozen", synth="timeout")
            )
            return
        # The partner's limit has ended too. Let it take the blame, and release this rank. If all of a large group
        # wait, member 0 goes first: only it knows which rank never came.
        turns = 2 if self.job.member and self.job.group_size > 2 else 1
        self._after(turns * (2 * self._grace_s + DEATH_WAIT_S) - self._grace_s, self._time_out)

    def _time_out(self) -> None:
        assert self.job
        result = Result("fail", f"timeout after {self.job.timeout_s:g} s", synth="timeout")
        # Two ranks can wait for each other by mistake. More can't, so the host of another has gone silent.
        if self.job.group_size > 2 and self._awaits_a_rank():
            result = replace(result, failed_by="partner")
        self._conclude(self._located(result))
        self._process.signal(signal.SIGTERM)
        self._after(self._grace_s, self._kill)

    def _kill(self, result: Result | None = None) -> None:
        """Ends the worker. The job is reported once it has gone, so that the next one has the device alone."""
        self._conclude(result)
        self._process.signal(signal.SIGKILL)
        self._after(DEATH_WAIT_S * (self._gpus if self._waits_for_all_gpus else 1), self._abandon)

    def _abandon(self) -> None:
        # A fork server that is still importing has forked nothing that could die.
        if self._done and self._done.result.outcome == "fail" and self._crash_record.read() != STARTING:
            reason = f"{self._done.result.reason}; its process survived SIGKILL and was left behind"
            self._done = replace(self._done, result=replace(self._done.result, reason=reason, unkillable=True))
        self._close()

    def _on_exit(self, code: int) -> None:
        if self._crash_record.closed:
            return
        self.exit_code = code
        self._channel.read()
        if code:
            crash = Result("fail", f"the worker {describe_exit(code)}", synth="crash", signal=max(-code, 0))
            self._conclude(self._located(crash))
        else:
            self._conclude(Result("fail", "the worker exited with code 0 and no valid result", synth="corrupt"))
        self._close()

    def _located(self, result: Result) -> Result:
        call = self._crash_record.read()
        located = replace(result, reason=f"{result.reason} in {call}", call=call) if call else result
        return after_first_failure(self._crash_record, located)

    def _conclude(self, result: Result | None) -> None:
        """Retires the worker, and sets its job's result unless that has one already."""
        self.usable = False
        if self.job and result and not self._done:
            elapsed_ms = round((time.monotonic() - self._started) * 1000, 3)
            self._done = JobResult(self.job.number, replace(result, duration_ms=elapsed_ms))

    def _finish(self, done: JobResult) -> None:
        self.job, self._done, self.deadline = None, None, math.inf
        if done.result.synth and self._library_log.has_grown:  # The worker could not tell its route itself.
            done = replace(done, result=replace(done.result, route=self._library_log.route()))
        if output := self._library_log.take(done.result) + self._output.take():
            done = replace(done, result=replace(done.result, output=output))
        self._report(done)

    def _close(self) -> None:
        if self._done:
            self._finish(self._done)
        self.deadline = math.inf
        self._channel.close()
        self._output.close()
        os.close(self._library_log.descriptor)
        self._crash_record.close()

    def _after(self, seconds: float, action: Callable[[], None]) -> None:
        self.deadline, self._at_deadline = time.monotonic() + seconds, action
        self._loop.due = min(self._loop.due, self.deadline)
