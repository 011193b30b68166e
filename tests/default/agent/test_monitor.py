"""Who takes the blame when a job's limit passes, and how long a killed worker may take to give up its GPUs.

The tests play the worker and the clock.
"""

import os
import signal
from types import SimpleNamespace

import pytest

from hva.agent.channel import Channel
from hva.agent.loop import Loop, WorkerLoop
from hva.agent.monitor import WorkerMonitor
from hva.drivers.call_hooks import CrashRecord
from hva.model.facts import GpuRuntime, HostFacts, RankSlot, RuntimeGpu
from hva.model.messages import HostFactsUpdate, Job, Ping, RunCheck, ToWorker


def time_out(call, *, responds=True):
    """Returns the job's result, and how many deadlines passed before its worker got a signal."""
    loop, results, signals, worker = Loop(), [], [], SimpleNamespace()

    def receive(message):
        if responds and isinstance(message, Ping):
            worker.channel.send(message)

    def fork(output, descriptors, on_exit):
        channel, crash_record, _ = descriptors
        worker.channel = Channel(loop, (os.dup(channel),) * 2, ToWorker, receive, lambda garbage: None)
        worker.crash_record, worker.exit = CrashRecord(crash_record), on_exit
        return SimpleNamespace(signal=signals.append)

    monitor = WorkerMonitor(WorkerLoop(loop), SimpleNamespace(fork=fork), 2, results.append)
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


@pytest.fixture
def worker(monkeypatch):
    """Is on a host with eight GPUs, at time 0, and never dies."""
    monkeypatch.setattr("hva.agent.monitor.time", SimpleNamespace(monotonic=lambda: 0))
    fork_server = SimpleNamespace(fork=lambda *_: SimpleNamespace(signal=lambda number: None))
    watched = WorkerMonitor(WorkerLoop(Loop()), fork_server, 2, lambda message: None)
    watched.tell(HostFactsUpdate(HostFacts(name="here", runtime=GpuRuntime(devices=(RuntimeGpu(name="H100"),) * 8))))
    yield watched
    watched.expire()
    assert watched.gone


@pytest.mark.parametrize(("shares_gpus", "seconds"), [(False, 3), (True, 24)])
def test_a_worker_gets_time_for_each_gpu_that_it_may_have_opened(worker, shares_gpus, seconds):
    worker.start(Job(RankSlot(rank=0, host="here", worker_index=0), RunCheck("any"), 30, shares_gpus=shares_gpus))
    worker.expire()  # SIGTERM
    worker.expire()  # SIGKILL
    assert worker.deadline == seconds


def test_idle_workers_that_are_dismissed_together_get_time_for_all_gpus(worker):
    worker.dismiss()
    assert worker.deadline == 24
