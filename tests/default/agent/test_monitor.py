"""Who takes the blame when a job's limit passes while its worker waits. The test plays the worker and the clock."""

import os
import signal
from types import SimpleNamespace

import pytest

from hva.agent.channel import Channel
from hva.agent.loop import Loop
from hva.agent.monitor import WorkerMonitor
from hva.drivers.call_hooks import CrashRecord
from hva.model.facts import RankSlot
from hva.model.messages import Job, Ping, RunCheck, ToWorker


def time_out(call, *, responds=True):
    """Returns the job's result, and how many deadlines passed before its worker got a signal."""
    loop, results, signals, worker = Loop(), [], [], SimpleNamespace()

    def receive(message):
        if responds and isinstance(message, Ping):
            worker.channel.send(message)

    def fork(output, descriptors, on_exit):
        channel, crash_record = descriptors
        worker.channel = Channel(loop, (os.dup(channel),) * 2, ToWorker, receive, lambda garbage: None)
        worker.crash_record, worker.exit = CrashRecord(crash_record), on_exit
        return SimpleNamespace(signal=signals.append)

    monitor = WorkerMonitor(loop, SimpleNamespace(fork=fork), 2, results.append)
    monitor.start(Job(RankSlot(rank=0, host="n1", worker_index=0), RunCheck("x"), 30, "reuse", group_size=3))
    worker.crash_record.write(call.encode())
    deadlines = 0
    while not signals:
        monitor.expire()
        deadlines += 1
        worker.channel.read()
        loop.turn(0)
    worker.exit(-signal.SIGKILL)
    worker.channel.close()
    worker.crash_record.close()
    return results[0].result, deadlines


@pytest.mark.parametrize("call", ["a wait for the GPU", "a wait for the child"])
def test_a_wait_for_anything_but_a_rank_is_the_workers_own_timeout(call):
    result, deadlines = time_out(call)
    assert (result.reason, result.failed_by, deadlines) == (f"timeout after 30 s in {call}", None, 1)


def test_a_rank_that_waits_for_a_silent_host_is_not_at_fault():
    result, _ = time_out("a wait for rank 2 of its group")
    assert (result.reason, result.failed_by) == ("timeout after 30 s in a wait for rank 2 of its group", "partner")


def test_a_rank_that_froze_while_it_waited_is_at_fault():
    result, _ = time_out("a wait for rank 2 of its group", responds=False)
    assert (result.reason, result.failed_by, result.call) == ("timeout after 30 s: its process is frozen", None, "")
