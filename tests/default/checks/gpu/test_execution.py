"""The checks of graphs, launches and peers on machines other than the usual simulated one, and what they leave."""

import ctypes
import re
from importlib import import_module

import pytest

from hva.drivers.gpu.backend import SUBMITTING
from hva.drivers.gpu.hipcuda.driver import load
from hva.drivers.gpu.sim import simulator
from hva.drivers.gpu.sim.calls.devices import HDP_REGISTER
from hva.drivers.gpu.sim.calls.modules import Symbols
from hva.drivers.gpu.sim.status import RefusalError, Status
from hva.drivers.table import Table
from hva.kit.check import REGISTRY
from hva.kit.faults import Fault, drop, fail, lie
from hva.kit.gpu import Gpu
from hva.model.settings import Settings
from support.gpu import SIMULATORS, on_gpu, proofs

for family in ("contexts", "devices", "graphs", "launch", "peers", "signals", "surface"):
    import_module(f"hva.checks.gpu.{family}")

SMALL = ("--max-bytes", "4KiB")
# By check, the calls that CUDA 12 makes and those that replace them in CUDA 13.
REVISED = {
    "Capture_Dependency_Update_Chain": {
        "cuStreamGetCaptureInfo_v2": "cuStreamGetCaptureInfo_v3",
        "cuStreamUpdateCaptureDependencies": "cuStreamUpdateCaptureDependencies_v2",
        "cuGraphAddDependencies": "cuGraphAddDependencies_v2",
        "cuGraphGetEdges": "cuGraphGetEdges_v2",
    },
    "Ce_BatchCopy_Ordered": {"cuMemcpyBatchAsync": "cuMemcpyBatchAsync_v2"},
    "Mem_Advise_Info": {"cuMemAdvise": "cuMemAdvise_v2"},
    "own_context_works_beside_the_primary_one": {"cuCtxCreate_v2": "cuCtxCreate_v4"},
}


def run(name, backend, fault=None, **settings):
    return on_gpu(backend, lambda gpu: REGISTRY[name].body(gpu.trial), fault, settings=Settings(**settings))


@pytest.fixture
def called(monkeypatch):
    """The entry of each driver call, in order."""
    entries, invoke = [], Table._invoke
    monkeypatch.setattr(
        Table, "_invoke", lambda table, entry, *rest: entries.append(entry) or invoke(table, entry, *rest)
    )
    return entries


@pytest.mark.parametrize("name", REVISED)
@pytest.mark.parametrize("release", [(12, 9), (13, 0)], ids=str)
def test_each_cuda_release_gets_its_own_form_of_a_call(name, release, monkeypatch, called):
    monkeypatch.setitem(vars(load("sim-cuda")), "release", release)
    result = run(name, "sim-cuda")
    assert result.outcome == "pass", result.reason
    old, new = set(REVISED[name]), set(REVISED[name].values())
    assert {entry.symbol for entry in called} & (old | new) == (new if release >= (13, 0) else old)


@pytest.mark.parametrize("name", ["Hdp_Flush_Ordering", "Texture_Object_Lifecycle"])
def test_an_older_amd_gpu_runs_and_proves_what_is_for_it(hva, name):
    proof = hva("prove", "--backend", "sim-hip", "--filter", name, *SMALL, env={"HVA_SIM_MACHINE": "gfx908"})
    assert proofs(proof)["PROVEN"] == {name}, proof


def test_the_hdp_check_writes_the_register():
    HDP_REGISTER.value = 0
    assert run("Hdp_Flush_Ordering", "sim-hip").outcome == "pass"
    assert HDP_REGISTER.value == 1


@pytest.mark.parametrize(
    ("backend", "mask"), [("sim-hip", "HIP_VISIBLE_DEVICES"), ("sim-cuda", "CUDA_VISIBLE_DEVICES")]
)
def test_two_of_four_gpus_pass_as_two_pairs(hva, backend, mask):
    masked = hva("--backend", backend, "--filter-category", "gpu/[dghl]*", *SMALL, env={mask: "3,1"})
    assert masked.code == 0, masked
    assert masked.checks["Device_P2P_AllPairs_Copy"]["reason"] == "2 of 2 ordered pairs"


@pytest.mark.parametrize(
    ("backend", "link"), [("sim-hip", "xGMI of Simulated AMD"), ("sim-cuda", "NVLink of Simulated NVIDIA")]
)
def test_a_pair_without_the_access_that_its_siblings_have_fails_by_name(backend, link):
    def closed(call):
        return call.feign(0) if call.args[1:] == [1, 2] else call.proceed()

    result = run("Device_CanAccessPeer_Matrix", backend, Fault("lie", "peer_query", closed))
    assert result.reason == f"no peer access 1->2, unlike other pairs on {link} GPU"


def test_a_pair_without_access_whose_link_is_unknown_is_only_named():
    def closed(call):
        return call.feign(0) if set(call.args[1:]) == {1, 2} else call.proceed()

    result = run("Device_CanAccessPeer_Matrix", "sim-cuda", Fault("lie", "peer_query", closed))
    assert (result.outcome, result.reason) == ("pass", "10 of 12 ordered pairs; no peer access 1->2, 2->1")


@pytest.mark.parametrize("backend", SIMULATORS)
def test_a_gpu_that_faults_fails_its_own_pairs_and_no_others(backend):
    def body(gpu):
        driver = simulator(gpu.api).driver
        Gpu(gpu.trial, 2)
        context = driver.primary(driver.devices[2])
        gpu.trial.defer(lambda: setattr(context, "fault", None))
        context.fault = RefusalError(Status.ILLEGAL_ADDRESS, "it fell off the bus")
        REGISTRY["Device_CanAccessPeer_Matrix"].body(gpu.trial)

    result = on_gpu(backend, body)
    assert result.reason.endswith("6 of 12 pairs failed (0->2, 1->2, 2->0, 2->1, 2->3, 3->2), all with GPU 2")


@pytest.mark.parametrize("backend", SIMULATORS)
@pytest.mark.parametrize(
    "fault", [None, fail("launch"), lie("capture_info"), fail("graph_launch"), drop("capture_update")]
)
def test_a_capture_leaves_nothing_behind_however_it_ends(backend, fault):
    name, outstanding = "Capture_Dependency_Update_Chain", simulator(backend.removeprefix("sim-")).outstanding
    assert run(name, backend).outcome == "pass"
    before = outstanding()
    assert run(name, backend, fault).outcome == ("fail" if fault else "pass")
    assert outstanding() == before


def test_a_full_gpu_gets_a_smaller_stack_and_says_so(monkeypatch):
    monkeypatch.setattr(Gpu, "free_memory", lambda gpu: 128 << 20)
    result = run("DeviceSetLimit_StackSize", "sim-cuda")
    assert (result.outcome, result.reason) == ("pass", "4 KiB a thread, as the GPU is too full for more")


def test_a_gpu_that_the_driver_no_longer_answers_for_fails_only_its_own_pairs():
    def gone(call):
        return call.feign(Status.INVALID_DEVICE) if 3 in call.args[1:] else call.proceed()

    result = run("Device_CanAccessPeer_Matrix", "sim-cuda", Fault("fail", "peer_query", gone))
    assert result.reason.startswith("GPU 0 to GPU 3: cuDeviceCanAccessPeer(")
    assert result.reason.endswith("all with GPU 3")


@pytest.mark.parametrize("backend", SIMULATORS)
def test_neither_gpu_draws_a_ticket_before_the_other_is_running(backend):
    """A GPU draws its tickets in less time than the host takes to launch on the other, and they would never contend."""
    launches, drawn_alone = [], []

    def late(call):
        launches.append(SUBMITTING.current)
        if len(launches) == 2:
            owner, launch, stream = launches[0]
            for _ in range(2):  # The simulator starts work that is asked about twice.
                owner.stream_done(stream)
            drawn_alone.append(ctypes.c_uint32.from_address(launch.args[2].value).value)
            SUBMITTING.current.backend.enter()
        return call.proceed()

    result = run("peer_atomics_lose_no_update", backend, Fault("delay", "launch", late), max_bytes=4096)
    assert (result.outcome, drawn_alone) == ("pass", [0]), result.reason


@pytest.mark.parametrize("backend", SIMULATORS)
@pytest.mark.parametrize("name", ["StreamWriteValue_PeerVisibility", "StreamBatchMemOp_WriteValue_PeerVisibility"])
def test_the_reader_is_ready_before_its_data_is_sent(name, backend, called):
    """A read that the host queues after the flag comes too late to find data that the flag has overtaken."""
    assert run(name, backend, max_bytes=3 * 4096).outcome == "pass"
    steps = [each.op.partition("_")[0] for each in called if each.op.startswith(("memcpy_async", "memset_words_async"))]
    assert steps == ["memset", "memcpy", *["memcpy", "memset"] * 2] * 12


def test_clusters_are_launched_from_ptx_for_a_gpu_that_has_them():
    assert run("LaunchKernelEx_ClusterAttrs", "sim-cuda").outcome == "pass"
    linked = {binary.image for binary, _ in simulator("cuda").driver.state(Symbols).values()}
    assert {re.search(rb"\.target (\w+)", ptx)[1] for ptx in linked} == {b"sm_90"}


def test_a_range_query_that_asks_for_nothing_may_be_refused():
    """cuda.h lets one of the two results be NULL, and says nothing of both."""

    def refused(call):
        return call.proceed() if any(call.args[:2]) else call.feign(Status.INVALID_VALUE)

    result = run("PointerGetAttributes_DeviceVsHost", "sim-cuda", Fault("fail", "address_range", refused))
    assert result.outcome == "pass", result.reason
