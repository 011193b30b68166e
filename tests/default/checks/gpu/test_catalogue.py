"""The GPU checks pass on a healthy device, on each simulator. The opencl lane runs them on the CPU."""

import pytest

from hva.gaps.names import base_name, exercised_as, hip_twin
from support.compatibility import COLLECTIVES_CALL
from support.gpu import EVERY_LEVEL, GPU_CHECKS, SIMULATORS, on_each_backend


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    return on_each_backend(tmp_path_factory, *EVERY_LEVEL, "--strict", backends=SIMULATORS)


@pytest.mark.parametrize("backend", SIMULATORS)
def test_a_healthy_device_passes_even_strictly(runs, backend):
    run = runs[backend]
    assert run.code == 0, run
    assert len(run.with_status("pass")) >= 30
    assert run.with_status("pass") | run.with_status("na") == set(run.checks)
    assert all(run.checks[name]["not_covered"] for name in run.with_status("na"))


def test_every_check_runs_on_a_simulator(runs):
    passed = [runs[backend].with_status("pass") for backend in SIMULATORS]
    # test_execution.py runs this one, on the older GPU that it is for.
    assert set.union(*passed) | {"Hdp_Flush_Ordering"} == set(runs[SIMULATORS[0]].checks)


def test_every_gpu_call_of_nccl_and_rccl_is_made(runs):
    entries = [entry for backend in SIMULATORS for entry in runs[backend].checks.values()]
    made, called = {base_name(call) for entry in entries for call in entry.get("calls", ())}, COLLECTIVES_CALL.split()
    wanted = {exercised_as(name) for name in called} | {hip_twin(name) for name in called if name.startswith("cuda")}
    # The rdma lane's checks make this one.
    assert wanted - made == {"hsa_amd_portable_export_dmabuf"}


@pytest.mark.parametrize("backend", SIMULATORS)
def test_the_size_sweep_reaches_a_peer(runs, backend):
    assert runs[backend].checks["Memcpy_Size_Sweep"]["reason"] == "up to 64 KiB, also to GPU 1"


def test_the_checks_pass_on_the_last_gpu_at_the_smallest_size(hva):
    run = hva("--backend", "sim-cuda", "--device", 3, "--max-bytes", "4KiB", *GPU_CHECKS)
    assert run.code == 0, run
    assert run.checks["Memcpy_Size_Sweep"]["reason"] == "up to 4 KiB, also to GPU 0"
