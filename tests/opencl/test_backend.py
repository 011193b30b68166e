"""The OpenCL back end, on PoCL's CPU device."""

import subprocess
from pathlib import Path

from support import opencl


def test_the_cpu_devices_are_found_without_importing_pyopencl():
    script = 'print(len(list_devices(working_platform())), "pyopencl" in sys.modules)'
    assert opencl.run(script, env={"POCL_DEVICES": "pthread pthread"}) == "2 False\n"


def test_gpus_of_every_platform_are_listed_once_each(tmp_path):
    source, loader = Path(__file__).with_name("two_platforms.c"), tmp_path / "loader.so"
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", loader], check=True)
    script = "for gpu in list_devices(None): print(gpu.name, gpu.bdf, gpu.uuid, gpu.memory >> 30)"
    assert opencl.run(script, env={"HVA_OPENCL_LIBRARY": loader}).splitlines() == [
        f"Toy 0010:0{bus}:1f.0 0{bus}000000-0000-0000-0000-000000000000 64" for bus in (1, 2, 3)
    ]


def test_a_kernel_takes_an_address_anywhere_in_a_buffer():
    script = """
        buffer = gpu.alloc(24)
        gpu.submit(Memset(buffer, 0, 24))
        launch("write_indices", c_void_p(buffer + 4), c_uint64(4), c_uint32(7))
        print(words(buffer, 6))
    """
    assert opencl.run(opencl.ON_THE_CPU, script) == "[0, 7, 8, 9, 10, 0]\n"


def test_work_behind_a_held_stream_neither_runs_nor_blocks_the_host():
    """It goes round many times, as a wrong reference count or an early free corrupts PoCL's heap only now and then."""
    script = """
        for turn in range(1, 256):
            buffer, pinned, gate = gpu.alloc(4), gpu.alloc_pinned(4), threading.Event()
            first, second, event = gpu.stream_create(), gpu.stream_create(), gpu.event_create(timing=False)
            word = c_uint32.from_address(pinned)
            word.value = 0
            gpu.stream_call(first, gate.wait)
            gpu.submit(Memset(buffer, turn, 4), first)
            gpu.event_record(event, first)
            gpu.stream_wait_event(second, event)
            gpu.submit(Copy(pinned, buffer, 4, "d2h"), second)
            assert (gpu.event_done(event), gpu.stream_done(second), word.value) == (False, False, 0)
            gate.set()
            gpu.stream_wait(second)
            assert (gpu.event_done(event), gpu.stream_done(second), word.value) == (True, True, turn * 0x01010101)
            gpu.event_destroy(event), gpu.free_pinned(pinned), gpu.free(buffer)
            gpu.stream_destroy(first), gpu.stream_destroy(second)
        print(turn)
    """
    assert opencl.run(opencl.ON_THE_CPU, script) == "255\n"


def test_a_refusal_names_the_call_and_the_error():
    script = """
        buffer = gpu.alloc(8)
        for refused in (lambda: words(buffer + 8, 1), lambda: gpu.module_load(b"unheard_of x;")):
            try:
                refused()
            except DriverError as error:
                print(error.call, error.name)
    """
    printed = opencl.run(opencl.ON_THE_CPU, script)
    assert printed.startswith("clEnqueueReadBuffer CL_INVALID_VALUE\nclBuildProgram CL_BUILD_PROGRAM_FAILURE")
    assert "unheard_of" in printed


def test_sizes_shrink_to_what_the_device_allocates_at_once(hva):
    """With 1 GiB of memory, PoCL refuses an allocation above 256 MiB."""
    source = """
        from hva import check
        from hva.kit.gpu import Gpu

        @check("large", category="site/memory")
        def large(gpu: Gpu):
            assert gpu.sizes(1, 1 << 28, 1 << 30) == [1, gpu.size(1 << 28)] == [1, 1 << 27]
    """
    assert hva.site(source, "--allow-cpu", env={"POCL_MEMORY_LIMIT": 1}).with_status("pass") == {"large"}
