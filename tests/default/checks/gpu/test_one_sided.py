"""The checks of what NVSHMEM and DeepEP call, on drivers that lack a feature or only claim it, and what they leave."""

import pytest

from hva.checks.gpu import copies, launch
from hva.drivers.gpu.hipcuda.driver import OUT, load
from hva.drivers.gpu.sim.calls import copies as simulated_copies
from hva.drivers.gpu.sim.calls.devices import ATTRIBUTES
from hva.kit.faults import drop
from hva.kit.gpu import streams
from hva.kit.gpu.flush import host_flush
from hva.kit.gpu.ipc import ipc_events
from hva.kit.gpu.linked import linked, with_attributes
from support.gpu import on_gpu

MARKING = [copies.copy_between_marked_buffers_is_done_on_return, copies.copy_in_a_marked_context_is_done_on_return]


def unmet(backend, need):
    found = []
    assert on_gpu(backend, lambda gpu: found.append(need.judge(gpu.trial))).outcome == "pass"
    return found[0]


@pytest.mark.parametrize("check", MARKING)
def test_a_driver_that_keeps_the_mark_and_still_returns_early_fails(check, monkeypatch):
    monkeypatch.setattr(simulated_copies, "_is_told_to_wait", lambda *_: False)
    monkeypatch.setattr(streams.Stream.pause, "__defaults__", (3600,))
    assert "a blocking copy returned before" in on_gpu("sim-cuda", check).reason


@pytest.mark.parametrize("fault", [None, drop("memcpy")], ids=["after a pass", "after a failure"])
def test_the_context_gets_its_flags_back(fault):
    yielding, flags = 2, []
    on_gpu("sim-cuda", lambda gpu: gpu.context.call("context_set_flags", yielding))
    result = on_gpu("sim-cuda", copies.copy_in_a_marked_context_is_done_on_return, fault)
    on_gpu("sim-cuda", lambda gpu: flags.append(gpu.context.get("context_flags", OUT)))
    on_gpu("sim-cuda", lambda gpu: gpu.context.call("context_set_flags", 0))
    assert (result.outcome, flags) == ("fail" if fault else "pass", [yielding])


@pytest.mark.parametrize(
    ("need", "last", "first"), [(ipc_events, (7, 1), (7, 2)), (copies._heeds_the_mark, (6, 3), (6, 4))]
)
def test_a_hip_that_takes_the_call_and_never_waits_is_skipped(need, last, first, monkeypatch):
    monkeypatch.setitem(vars(load("sim-hip")), "release", last)
    assert unmet("sim-hip", need).kind == "software"
    monkeypatch.setitem(vars(load("sim-hip")), "release", first)
    assert unmet("sim-hip", need) is None


@pytest.mark.parametrize(
    ("need", "attribute", "value", "reason"),
    [
        (ipc_events, 125, 0, "has no IPC events"),
        (host_flush, 117, 2, "doesn't let the host flush"),
        (launch._launches_early, 75, 8, "needs sm_90"),
    ],
)
def test_what_a_device_does_not_advertise_is_not_tried(need, attribute, value, reason, monkeypatch):
    assert unmet("sim-cuda", need) is None
    monkeypatch.setitem(ATTRIBUTES, ("cuda", attribute), ("", value))
    assert reason in unmet("sim-cuda", need).reason


def test_the_simulator_refuses_an_early_start_to_a_kernel_that_never_waits():
    def body(gpu):
        gpu.stream().launch(with_attributes(gpu, linked(gpu, "empty"), launch_early=[1]))

    assert on_gpu("sim-cuda", body).call == "cuLaunchKernelEx"
