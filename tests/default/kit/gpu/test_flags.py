"""Streams and kernels that wait on memory, on the simulators."""

import ctypes

import pytest

from hva.kit.gpu import flags
from hva.kit.gpu.flags import Spinner, expect_woken, set_value, value_of, wait_value, write_value
from hva.kit.patterns import POISON, ZEROS, Pattern
from support.gpu import SIMULATORS, on_gpu

pytestmark = pytest.mark.parametrize("backend", SIMULATORS)


@pytest.mark.parametrize("size", [4, 8])
def test_a_waiting_stream_wakes_on_a_store_that_no_call_made(backend, size):
    def body(gpu):
        flag, echo, stream = gpu.alloc(size, ZEROS), gpu.alloc(size, ZEROS), gpu.stream()
        wait_value(stream, flag, 7)
        write_value(stream, echo, 9)
        set_value(flag, 6)
        assert not any(stream.done() for _ in range(5))
        ctypes.c_uint32.from_address(flag.address).value = 8
        expect_woken(gpu, stream)
        assert value_of(echo) == 9

    assert on_gpu(backend, body).outcome == "pass"


def test_a_spinning_kernel_copies_only_after_its_flag(backend):
    def body(gpu):
        flag, source, target, spinner = gpu.alloc(8, ZEROS), gpu.alloc(2048), gpu.alloc(2048), Spinner(gpu)
        spinner.start(target, source, source.words, flag, 3)
        spinner.expect_running()
        source.fill(Pattern(1))
        target.expect(POISON)
        set_value(flag, 3)
        spinner.expect_finished()
        target.expect(Pattern(1))

    assert on_gpu(backend, body).outcome == "pass"


def test_a_spinning_kernel_gives_up_at_its_bound(backend, monkeypatch):
    def body(gpu):
        flag, spinner = gpu.alloc(8, ZEROS), Spinner(gpu)
        spinner.start(flag, flag, 0, flag, 1)
        spinner.expect_finished()

    monkeypatch.setattr(flags, "_POLLS", 10)
    assert on_gpu(backend, body).reason == "copy_after_flag on GPU 0 timed out waiting for its flag"


def test_what_still_waits_is_released_when_the_check_fails(backend, monkeypatch):
    def body(gpu):
        flag, never, stream, spinner = gpu.alloc(4, ZEROS), gpu.alloc(8, ZEROS), gpu.stream(), Spinner(gpu)
        spinner.start(never, never, 0, never, 1)
        wait_value(stream, flag, 1)
        write_value(stream, flag, 0)
        wait_value(stream, flag, 2)
        expect_woken(gpu, stream)

    monkeypatch.setattr(flags, "_PATIENCE_S", 0.01)
    assert on_gpu(backend, body).reason == "a stream still waits for its flag after 0.01 s"
