"""A kernel fills and verifies large buffers, and hides nothing that the host would have seen."""

import ctypes

import pytest

from hva.drivers.errors import LibraryError
from hva.drivers.gpu.backend import Copy, Launch
from hva.kit import trial
from hva.kit.gpu import Gpu, buffers
from hva.kit.patterns import POISON, Fill, Pattern, render
from hva.model.units import KiB, MiB
from support.gpu import on_gpu

# More than two blocks' words, and an odd end.
SIZE = 300 * KiB + 5


@pytest.fixture(autouse=True)
def _small_buffers_count_as_large(monkeypatch):
    monkeypatch.setattr(buffers, "BY_KERNEL_FROM", 64 * KiB)


def intercept(gpu, monkeypatch, kind, instead):
    """Has `instead(work, submit)` take each piece of work of that kind."""
    submit = gpu.backend.submit

    def chosen(work, stream=None):
        return instead(work, lambda work: submit(work, stream)) if isinstance(work, kind) else submit(work, stream)

    monkeypatch.setattr(gpu.backend, "submit", chosen)


def flip(address):
    """The simulator's device memory is the host's."""
    ctypes.c_ubyte.from_address(address).value ^= 0x10


@pytest.mark.parametrize("content", [POISON, Fill(0), Pattern(1), Pattern(2, 4096), Pattern(3, 5)], ids=str)
def test_the_kernel_and_the_host_agree_on_the_content(content):
    def body(gpu):
        buffer = gpu.alloc(SIZE, content)
        assert buffer.read() == render(content, SIZE)
        buffer.expect(content)

    result = on_gpu("sim-cuda", body)
    assert result.outcome == "pass", result


def test_only_the_ends_of_a_large_buffer_cross_the_bus(monkeypatch):
    copied = []

    def body(gpu):
        intercept(gpu, monkeypatch, Copy, lambda copy, submit: (copied.append(copy.size), submit(copy)))
        gpu.alloc(1 * MiB, Pattern(1)).expect(Pattern(1))

    assert on_gpu("sim-hip", body).outcome == "pass"
    assert 0 < sum(copied) < 32 * KiB


@pytest.mark.parametrize(
    ("offset", "symptom"),
    [
        *((offset, f"wrong at offset {offset}") for offset in (0, 128 * KiB - 1, 256 * KiB, SIZE - 1)),
        (-1, "1 B before its start"),
        (SIZE, "1 B past its end"),
    ],
)
def test_one_wrong_bit_anywhere_is_found_and_described(offset, symptom):
    def body(gpu):
        buffer = gpu.alloc(SIZE, Pattern(1))
        flip(buffer.address + offset)
        buffer.expect(Pattern(1))

    assert symptom in on_gpu("sim-cuda", body).reason


@pytest.mark.parametrize("step", ["fill", "expect"])
@pytest.mark.parametrize("blocks", [0, 2])
def test_a_kernel_that_did_not_run_to_its_end_is_no_pass_even_after_one_that_did(monkeypatch, step, blocks):
    def fewer_blocks(launch, submit):
        if blocks:
            submit(Launch(launch.function, blocks, launch.threads, launch.args))

    def body(gpu):
        buffer = gpu.alloc(SIZE, Pattern(1))
        buffer.expect(Pattern(1))
        intercept(gpu, monkeypatch, Launch, fewer_blocks)
        getattr(buffer, step)(Pattern(1))

    result = on_gpu("sim-cuda", body)
    assert result.failed_by == "comparison"
    assert f"it reported {blocks * 16384} of {SIZE // 8} words" in result.reason


def test_a_device_that_does_nothing_at_all_is_no_pass(monkeypatch):
    def body(gpu):
        buffer = gpu.alloc(SIZE)
        buffer.expect(POISON)
        intercept(gpu, monkeypatch, Copy | Launch, lambda work, submit: None)
        buffer.expect(POISON)

    assert "no valid count" in on_gpu("sim-hip", body).reason


def test_a_wrong_word_that_the_host_then_does_not_see_still_fails(monkeypatch):
    def body(gpu):
        buffer = gpu.alloc(SIZE, Pattern(1))

        def wrong_for_a_moment(launch, submit):
            flip(buffer.address + 100 * KiB)
            submit(launch)
            gpu.backend.stream_wait(0)
            flip(buffer.address + 100 * KiB)

        intercept(gpu, monkeypatch, Launch, wrong_for_a_moment)
        buffer.expect(Pattern(1))

    assert "and the second was right" in on_gpu("sim-cuda", body).reason


def test_the_kernel_does_not_make_up_for_a_missing_wait():
    def body(gpu):
        target = gpu.alloc(SIZE)
        gpu.stream().copy(target, gpu.pinned(SIZE, Pattern(1)))
        target.expect(Pattern(1))

    assert "never written" in on_gpu("sim-cuda", body).reason


def test_without_a_compiler_the_host_does_the_work(monkeypatch):
    def no_image(gpu, unit):
        raise LibraryError("cannot find hiprtc")

    def body(gpu):
        monkeypatch.setattr(trial, "_warm", {})
        monkeypatch.setattr(Gpu, "image", no_image)
        buffer = gpu.alloc(SIZE, Pattern(1))
        buffer.expect(Pattern(1))
        buffer.expect(Pattern(2))

    assert "stale data, from this check's pattern 1" in on_gpu("sim-hip", body).reason
