"""Whole runs on a real OpenCL runtime for the CPU."""

from support.gpu import EVERY_LEVEL, GPU_CHECKS
from support.terminal import assert_a_short_first_run


def test_a_healthy_cpu_passes(hva):
    run = hva(*EVERY_LEVEL, *GPU_CHECKS, "--max-bytes", "64KiB")
    assert (run.code, run.report["backend"], run.report["cpu_stand_in"]) == (0, "opencl", True), run
    assert len(run.with_status("pass")) >= 30
    assert run.with_status("pass") | run.with_status("na") == set(run.checks)
    assert run.lines[-3] == "exercised: no GPU (1 CPU device instead), no RDMA port, no host pair"


def test_a_healthy_first_run_fits_on_two_screens_and_says_how_to_cover_the_rest(hva):
    assert_a_short_first_run(hva, (24, 80))


def test_the_systems_runtime_stands_in_where_the_bundled_one_fails_or_crashes(hva):
    source = """
        import os
        from hva import Gpu, check
        from hva.drivers.errors import DriverError
        from hva.kit.gpu import exercise

        use = exercise.expect_kernels_to_use

        def only_on_the_systems(gpu, buffer):
            platform = gpu.runtime.cpu_platform
            if platform.bundled:
                raise os.abort() if platform.index else DriverError("clBuildProgram", -11, "unknown target CPU")
            use(gpu, buffer)

        exercise.expect_kernels_to_use = only_on_the_systems

        @check(category="site/x", fresh_process=True)
        def on_the_systems(gpu: Gpu):
            assert not gpu.runtime.cpu_platform.bundled
            use(gpu, gpu.alloc(4096))
    """
    run = hva.site(source, "--allow-cpu")
    assert (run.code, run.report["backend"], run.report["findings"]) == (0, "opencl", []), run


def test_a_cache_that_pocl_cannot_make_is_named(hva):
    cache = hva.folder / hva.write("file", "") / "cache"
    run = hva("--allow-cpu", "--filter", "Memset_Sync", env={"POCL_CACHE_DIR": cache})
    assert (run.code, run.report["simulated"]) == (0, True), run
    assert f"PoCL can't write its cache, {cache}; set POCL_CACHE_DIR" in run.stdout


def test_a_missing_linker_is_named(hva):
    run = hva("--allow-cpu", "--filter", "HipMalloc_*", env={"PATH": hva.folder})
    assert (run.code, run.report["simulated"], "`ld`" in run.stdout) == (0, True, True), run


def test_no_process_above_a_worker_has_loaded_a_driver(hva):
    source = """
        import os
        from hva import check
        from hva.kit.gpu import Gpu

        def maps(pid):
            return open(f"/proc/{pid}/maps").read()

        @check(category="site/x")
        def only_the_worker_has_it(gpu: Gpu):
            assert "libpocl" in maps(os.getpid())
            pid = os.getpid()
            for _ in ("template", "supervisor", "launcher"):
                pid = open(f"/proc/{pid}/stat").read().rpartition(")")[2].split()[1]
                assert "libpocl" not in maps(pid) and "libOpenCL" not in maps(pid)
    """
    assert hva.site(source, "--allow-cpu").with_status("pass") == {"only_the_worker_has_it"}


def test_two_opencl_devices_are_compared(hva):
    name = "gpus_of_a_model_give_the_same_bits"
    run = hva("--allow-cpu", "--backend", "opencl", "--filter", name, env={"POCL_DEVICES": "pthread pthread"})
    assert run.checks[name]["reason"].endswith("; 2 GPUs"), run


def test_opencl_on_a_cpu_is_not_excused_from_what_hip_and_cuda_have(hva):
    run = hva("--backend", "opencl", "--allow-cpu", "--strict", "--filter", "Vmm_Granularity")
    entry = run.checks["Vmm_Granularity"]
    assert (entry["gate_fail"], entry["reason"]) == (True, "OpenCL has no such primitive; it is for HIP and CUDA")
