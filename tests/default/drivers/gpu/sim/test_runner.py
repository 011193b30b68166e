import os
import shlex
import subprocess
from concurrent.futures import ThreadPoolExecutor
from ctypes import addressof, c_uint32, c_uint64

import pytest

from hva.drivers.gpu.kernels import FOLDER
from hva.drivers.gpu.sim import runner
from hva.drivers.gpu.sim.status import RefusalError
from hva.drivers.library import Library
from support.cli import ROOT


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    library = tmp_path_factory.mktemp("runner") / "cases.so"
    sources = [FOLDER.parent / "sim/runner.c", ROOT / "tests/support/prelude_cases.c"]
    compiler = shlex.split(os.environ.get("CC", "cc"))
    subprocess.run(
        [*compiler, "-O2", "-fPIC", "-shared", "-Wl,-Bsymbolic", f"-I{FOLDER}", *sources, "-o", library], check=True
    )
    return runner.Runner(Library([str(library)], "HVA_CASES_LIBRARY"))


def test_static_shared_arrays_and_atomics_add_up(cases):
    total = c_uint32()
    cases.run("sum_by_block", [addressof(total)], 5, 64, 0, waits=False)
    assert total.value == sum(range(5 * 64))


@pytest.mark.parametrize("with_barrier", [True, False])
def test_an_exchange_is_right_only_with_its_barrier(cases, with_barrier):
    out = (c_uint32 * 8)()
    cases.run("rotate", [addressof(out), with_barrier], 2, 4, 16, waits=False)
    assert (out[:] == [1, 2, 3, 0, 5, 6, 7, 4]) == with_barrier


@pytest.mark.parametrize("thread", [0, 3])
def test_a_barrier_that_one_thread_skips_is_a_fault(cases, thread):
    with pytest.raises(RefusalError, match="only some threads"):
        cases.run("skip_barrier", [thread], 2, 4, 0, waits=False)


def test_the_blocks_of_a_waiting_kernel_run_side_by_side(cases):
    arrived, out = c_uint32(), (c_uint32 * 12)()
    cases.run("meet", [addressof(arrived), addressof(out)], 3, 4, 16, waits=True)
    assert out[:] == [0] * 4 + [1] * 4 + [2] * 4


def test_a_waiting_kernel_sees_a_store_from_outside_while_others_run(cases):
    words, total = (c_uint32 * 2)(), c_uint32()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(cases.run, "answer", [addressof(words)], 1, 2, 0, waits=True)
        try:
            cases.run("sum_by_block", [addressof(total)], 1, 4, 0, waits=False)
        finally:
            words[0] = 41
        waiting.result()
    assert (words[1], total.value) == (42, 6)


def test_an_ordinary_kernel_that_spins_is_a_fault_and_no_hang(cases):
    words = (c_uint32 * 2)()
    with pytest.raises(RefusalError, match="WAITING_KERNEL"):
        cases.run("answer", [addressof(words)], 1, 2, 0, waits=False)


def test_a_waiting_grid_that_cannot_be_resident_is_a_fault(cases):
    with pytest.raises(RefusalError, match="more threads"):
        cases.run("meet", [0, 0], 1024, 1024, 4096, waits=True)


def test_twelve_arguments_of_every_width_arrive(cases):
    out, values = c_uint64(), [1, 1 << 40, -4, -8, 16, 32, 1 << 50, -128, 256, 512, 1 << 60]
    cases.run("take_twelve", [addressof(out), *values], 1, 1, 0, waits=False)
    assert out.value == sum(values)
