import os

import pytest

from hva.kit.faults import drop, fail
from hva.kit.gpu.timers import time_blocking_copy, time_launches, time_queued_copy
from hva.kit.meter import Meter, move_near_devices
from hva.kit.outcomes import WITNESSES, expect_equal
from hva.kit.patterns import Pattern
from hva.kit.trial import Trial
from hva.model.facts import Placement, RankSlot
from hva.model.metric import Receipt
from hva.model.settings import Config, Settings
from hva.model.units import MiB
from support.gpu import on_gpu
from support.sysfs import node

PERF = Settings(kind="perf", config=Config(perf_samples=3))


def measured(body, fault=None, settings=PERF, backend="sim-cuda"):
    return on_gpu(backend, lambda gpu: body(gpu, gpu.trial.fixture(Meter)), fault, settings=settings)


def copying(timer):
    return lambda gpu, meter: timer(gpu, meter, "copy", gpu.alloc(4096), gpu.pinned(4096, Pattern(1)), Pattern(1))


def launching(gpu, meter):
    time_launches(gpu, meter, "launch", wait_for_each=True)


def test_under_func_nothing_is_run_for_a_figure():
    def body(gpu, meter):
        assert not [*meter.rounds("a"), *meter.samples(), *WITNESSES]
        copying(time_queued_copy)(gpu, meter)
        with meter.once("b"):
            expect_equal(1, 1, "one")

    result = measured(body, fail("memcpy_async"), Settings())
    assert (result.outcome, result.metrics, result.withheld, result.faults_fired) == ("pass", (), (), 0)


def test_a_figure_counts_only_after_an_oracle_that_follows_its_last_sample():
    def body(gpu, meter):
        for name in ("early", "late"):
            meter.record(name, "us/op", [1], Receipt())
        expect_equal(1, 1, "the word")
        meter.record("late", "us/op", [1], Receipt())

    result = measured(body)
    assert [(metric.name, metric.receipt.oracle) for metric in result.metrics] == [("early", "compared the word")]
    assert result.withheld == ("no comparison passed after late was measured",)
    assert WITNESSES == []


def test_a_buffer_that_a_kernel_compares_vouches_for_a_figure_too():
    def body(gpu, meter):
        large = gpu.alloc(16 * MiB, Pattern(1))
        meter.record("copy", "us/op", [1], Receipt())
        large.expect(Pattern(1))

    result = measured(body)
    assert [metric.receipt.oracle for metric in result.metrics] == ["compared 16 MiB of device memory"]


def test_withholding_drops_what_was_measured_before_and_after():
    def body(gpu, meter):
        launching(gpu, meter)
        meter.withhold("the GPU is busy")
        launching(gpu, meter)

    result = measured(body)
    assert (result.outcome, result.metrics, result.withheld) == ("pass", (), ("the GPU is busy",))


def test_a_failed_free_takes_the_figures_with_it():
    result = measured(copying(time_queued_copy), fail("free"))
    assert (result.outcome, result.metrics) == ("fail", ())


def test_rounds_time_only_the_operations_that_they_name():
    def body(gpu, meter):
        for name, op in (("alloc", "alloc"), ("never", "launch")):
            for _ in meter.rounds(name, op):
                gpu.alloc(4, Pattern(1)).expect(Pattern(1))
        meter.verified("nothing")

    result = measured(body)
    assert [(metric.name, metric.iters, metric.receipt.path) for metric in result.metrics] == [
        ("alloc", 3, "cuMemAlloc_v2")
    ]
    assert result.withheld == ("never has a sample that is zero or no number",)


def test_a_block_that_is_timed_whole_names_its_calls_too():
    def body(gpu, meter):
        stream = gpu.stream()
        stream.wait()
        with meter.once("wait"):
            stream.wait()
        meter.verified("nothing")

    result = measured(body)
    assert [metric.receipt.path for metric in result.metrics] == ["cuStreamSynchronize"]
    assert "cuStreamCreate" in result.calls


@pytest.mark.parametrize("backend", ["sim-hip", "sim-cuda"])
@pytest.mark.parametrize(
    ("body", "fault", "failed_by"),
    [
        (copying(time_queued_copy), drop("memcpy_async"), "comparison"),
        (launching, drop("launch", nth=5), "comparison"),
        (launching, fail("launch", nth=5), "call"),
        (copying(time_blocking_copy), fail("memcpy", nth=3), "call"),
    ],
)
def test_a_fault_inside_a_timed_loop_fails_the_check(backend, body, fault, failed_by):
    assert measured(body, backend=backend).metrics
    result = measured(body, fault, backend=backend)
    assert (result.outcome, result.failed_by, result.metrics) == ("fail", failed_by, ()), result
    assert result.faults_fired


def test_the_thread_moves_to_the_devices_node_and_back():
    class OnANic(Trial):
        parts = frozenset({"nic"})

    tree, allowed = node(2), os.sched_getaffinity(0)
    tree.put("/sys/devices/system/node/node1", cpulist=f"{max(allowed)},9000-9003")
    trial = OnANic("", PERF, tree.facts(), RankSlot(rank=0, host="", worker_index=0, placement=Placement(hca="mlx5_1")))
    said, during = move_near_devices(trial, tree.root()), os.sched_getaffinity(0)
    trial.releases.pop()()
    assert (said, during, os.sched_getaffinity(0)) == ("1 of NUMA node 1", {max(allowed)}, allowed)
