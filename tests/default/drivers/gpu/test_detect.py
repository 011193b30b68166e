"""Which back end a host gets, and what it is told when it gets none. The installed stacks are stand-ins."""

import os
import subprocess

import pytest

from hva.drivers.errors import LibraryError
from hva.drivers.gpu import detect as detection
from hva.drivers.gpu import libraries
from hva.drivers.gpu.detect import find_rocm
from hva.drivers.gpu.hipcuda.driver import Driver, load
from hva.drivers.library import Library
from hva.model.facts import RuntimeGpu
from hva.model.topology import PciGpu, Topology

AMD = PciGpu(bdf="0000:03:00.0", vendor="amd", driver="amdgpu")
NVIDIA = PciGpu(bdf="0000:17:00.0", vendor="nvidia", driver="nvidia")
INTEL = PciGpu(bdf="0000:00:02.0", vendor="intel", driver="i915")
UNBOUND = PciGpu(bdf="0000:18:00.0", vendor="nvidia")
PASSED_THROUGH = PciGpu(bdf="0000:19:00.0", vendor="nvidia", driver="vfio-pci", withheld_by="vfio")


def absent(symbol):
    raise LibraryError("cannot load the library")


@pytest.fixture
def detect(monkeypatch):
    """`working` names the stacks that find a device: `hip`, `cuda`, `opencl`."""

    def run(gpus, working, backend=None, allow_cpu=False, environ=None):
        def devices(cpu):
            return (RuntimeGpu(name="device"),) if "opencl" in working else ()

        monkeypatch.setattr(
            detection, "load", lambda api: load(f"sim-{api}") if api in working else Driver(api, absent)
        )
        monkeypatch.setattr(detection.opencl, "list_devices", devices)
        runtime = detection.detect(backend, allow_cpu, Topology(gpus=tuple(gpus), environ=environ or {}))
        assert bool(runtime.devices) != bool(runtime.problem)
        assert not (gpus and runtime.no_gpu)
        return runtime

    return run


@pytest.mark.parametrize(
    ("gpus", "backend"),
    [
        ([AMD], "hip"),
        ([NVIDIA], "cuda"),
        ([INTEL], "opencl"),
        ([INTEL, AMD], "hip"),
        ([AMD, NVIDIA], "cuda"),
        ([AMD, PASSED_THROUGH], "hip"),
    ],
)
def test_the_vendor_of_the_gpus_decides(detect, gpus, backend):
    runtime = detect(gpus, {"hip", "cuda", "opencl"}, allow_cpu=True)
    assert (runtime.backend, runtime.no_gpu, runtime.problem) == (backend, False, None)


@pytest.mark.parametrize("api", ["hip", "cuda", "opencl"])
def test_a_gpu_is_found_where_a_sandbox_hides_the_pci_bus(detect, api):
    runtime = detect([], {api}, allow_cpu=True)
    assert (runtime.backend, runtime.no_gpu) == (api, False)


@pytest.mark.parametrize("gpus", [[AMD], [NVIDIA], [UNBOUND], [INTEL, NVIDIA], [PASSED_THROUGH, NVIDIA]])
def test_neither_opencl_nor_a_cpu_hides_a_broken_stack(detect, gpus):
    problem = detect(gpus, {"opencl"}, allow_cpu=True).problem
    assert problem.kind == "broken"
    assert gpus[-1].bdf in problem.reason
    assert "cannot load the library" in problem.reason
    assert problem.for_us_alone


def test_a_gpu_without_a_kernel_driver_is_named(detect):
    assert f"no kernel driver is bound to {UNBOUND.bdf}" in detect([NVIDIA, UNBOUND], set()).problem.reason


@pytest.mark.parametrize(
    ("gpus", "environ", "cause"),
    [
        ([PASSED_THROUGH], {}, "vfio"),
        ([NVIDIA], {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES"),
        ([NVIDIA], {"CUDA_VISIBLE_DEVICES": "-1,0"}, "CUDA_VISIBLE_DEVICES"),
        ([AMD], {"ROCR_VISIBLE_DEVICES": "-1"}, "ROCR_VISIBLE_DEVICES"),
    ],
)
def test_gpus_that_are_kept_from_us_are_not_blamed_and_get_no_stand_in(detect, gpus, environ, cause):
    problem = detect(gpus, set(), allow_cpu=True, environ=environ).problem
    assert problem.kind == "withheld"
    assert cause in problem.reason


@pytest.mark.parametrize(
    "environ", [{"CUDA_VISIBLE_DEVICES": "0"}, {"CUDA_VISIBLE_DEVICES": "7"}, {"HIP_VISIBLE_DEVICES": ""}]
)
def test_a_mask_that_asks_for_a_gpu_excuses_nothing(detect, environ):
    assert detect([NVIDIA], set(), environ=environ).problem.kind == "broken"


@pytest.mark.parametrize("gpus", [[], [AMD], [PASSED_THROUGH]])
def test_a_named_back_end_that_does_not_work_is_broken(detect, gpus):
    assert detect(gpus, {"cuda"}, backend="hip", allow_cpu=True).problem.kind == "broken"


@pytest.mark.parametrize("backend", [None, "opencl"])
def test_something_may_stand_in_on_a_machine_with_no_gpu(detect, backend):
    runtime = detect([], set(), backend=backend)
    assert (runtime.no_gpu, "--allow-cpu" in runtime.problem.reason) == (True, True)


def test_nothing_stands_in_for_a_gpu_that_only_another_driver_shows(detect):
    runtime = detect([], {"cuda"}, backend="opencl", allow_cpu=True)
    assert (runtime.problem.kind, runtime.no_gpu) == ("broken", False)


@pytest.mark.parametrize(
    "name", ["CUDA_LAUNCH_BLOCKING", "CUDA_DEVICE_MAX_CONNECTIONS", "AMD_SERIALIZE_KERNEL", "CUDA_DISABLE_PTX_JIT"]
)
def test_a_driver_never_sees_a_variable_under_which_a_healthy_gpu_would_fail(monkeypatch, name):
    monkeypatch.setenv(name, "1")
    load.__wrapped__("cuda")
    assert name not in os.environ


RUNTIME = "int hipRuntimeGetVersion(int *version) { *version = 60342134; return 0; }"
VERSIONS = {"loaded": "6.3.3-74\n", "chosen": "7.0.2\n", "default": "6.4.1-83\n"}


@pytest.mark.parametrize(
    ("trees", "loads", "expected"),
    [
        (["loaded", "chosen", "default"], True, ("6.3.3", "loaded", "runtime_info")),
        (["chosen", "default"], True, ("7.0.2", "chosen", "rocm_path")),
        (["default"], True, ("6.3.42134", "loaded", "hip_runtime")),
        (["default"], False, ("6.4.1", "default", "opt_rocm")),
        ([], False, (None, None, "none")),
    ],
)
def test_the_rocm_version_comes_from_the_first_source_that_answers(tmp_path, monkeypatch, trees, loads, expected):
    for tree in trees:
        (tmp_path / tree / ".info").mkdir(parents=True)
        (tmp_path / tree / ".info/version").write_text(VERSIONS[tree])
    file = tmp_path / "loaded/lib/libamdhip64.so.6"
    if loads:
        file.parent.mkdir(parents=True)
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", file], input=RUNTIME, text=True, check=True)
    monkeypatch.setenv("ROCM_PATH", str(tmp_path / "chosen"))
    monkeypatch.setattr(libraries, "DEFAULT_ROCM", tmp_path / "default")

    version, tree, source = expected
    found = find_rocm(Driver("hip", Library([str(file)], "HVA_UNSET").address_of))
    assert found == (version, tree and str(tmp_path / tree), source)
