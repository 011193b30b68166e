"""How long a killed worker may take to give up its GPUs. The clock and the process are stand-ins."""

from types import SimpleNamespace

import pytest

from hva.agent import monitor
from hva.agent.loop import Loop
from hva.model.facts import GpuRuntime, HostFacts, RankSlot, RuntimeGpu
from hva.model.messages import HostFactsUpdate, Job, RunCheck


@pytest.fixture
def worker(monkeypatch):
    """Is on a host with eight GPUs, at time 0, and never dies."""
    monkeypatch.setattr(monitor, "time", SimpleNamespace(monotonic=lambda: 0))
    template = SimpleNamespace(fork=lambda *_: SimpleNamespace(signal=lambda number: None))
    watched = monitor.WorkerMonitor(Loop(), template, 2, lambda message: None)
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
