"""The Gpu fixture owns what it hands out, and its oracle hides nothing."""

import threading

import pytest

from hva.drivers.gpu.backend import Memset
from hva.drivers.gpu.sim import simulator
from hva.kit.faults import drop, fail, flip_bit, overrun, reorder, shift, shorten
from hva.kit.gpu import Gpu, indices
from hva.kit.gpu.peers import peers_of, reach
from hva.kit.patterns import POISON, Pattern
from support.gpu import SIMULATORS, on_gpu

KINDS = [Gpu.alloc, Gpu.managed, Gpu.pinned, Gpu.registered, Gpu.pageable]

pytestmark = pytest.mark.parametrize("backend", SIMULATORS)


def upload(gpu):
    target, stream = gpu.alloc(64), gpu.stream()
    stream.copy(target, gpu.pinned(64, Pattern(1)))
    stream.wait()
    target.expect(Pattern(1))


@pytest.mark.parametrize("allocate", KINDS)
def test_a_new_buffer_is_poisoned(backend, allocate):
    result = on_gpu(backend, lambda gpu: allocate(gpu, 100).expect(POISON))
    assert result.outcome == "pass", result


@pytest.mark.parametrize(("offset", "where"), [(-1, "before its start"), (64, "past its end")])
def test_a_write_beside_a_buffer_fails_the_comparison(backend, offset, where):
    def body(gpu):
        buffer = gpu.alloc(64)
        gpu.backend.submit(Memset(buffer.address + offset, 0, 1))
        buffer.expect(POISON)

    assert f"1 B {where}" in on_gpu(backend, body).reason


def test_the_oracle_does_not_make_up_for_a_missing_wait(backend):
    def body(gpu):
        target = gpu.alloc(64)
        gpu.stream().copy(target, gpu.pinned(64, Pattern(1)))
        target.expect(Pattern(1))

    assert "never written" in on_gpu(backend, body).reason


def test_a_wait_that_returns_during_a_pause_fails_without_any_read(backend):
    def body(gpu):
        stream = gpu.stream()
        stream.pause()
        stream.wait()

    assert on_gpu(backend, body).outcome == "pass"
    assert on_gpu(backend, body, drop("stream_wait")).failed_by == "comparison"


@pytest.mark.parametrize("fault", [drop("memcpy"), fail("memcpy"), fail("stream_wait")])
def test_no_fault_touches_filling_and_reading(backend, fault):
    result = on_gpu(backend, lambda gpu: gpu.alloc(64, Pattern(1)).expect(Pattern(1)), fault)
    assert (result.outcome, result.faults_fired) == ("pass", 0)


@pytest.mark.parametrize(
    ("fault", "symptom"),
    [
        (drop, "64 of 64 bytes wrong"),
        (flip_bit, "1 of 64 bytes wrong at offset 32"),
        (shift, "between offsets 0 and"),
        (shorten, "1 of 64 bytes wrong at offset 63"),
        (overrun, "written up to 8 B past its end"),
        (reorder, "never written"),
    ],
)
def test_a_data_fault_does_what_its_name_says_and_leaves_nothing_behind(backend, fault, symptom):
    result = on_gpu(backend, upload, fault("memcpy_async"))
    assert (result.failed_by, result.faults_fired) == ("comparison", 1)
    assert symptom in result.reason
    assert on_gpu(backend, upload).outcome == "pass"


def test_two_flips_on_the_way_of_one_byte_do_not_heal_it(backend):
    def body(gpu):
        first, second = gpu.alloc(64), gpu.alloc(64)
        gpu.copy(first, gpu.pageable(64, Pattern(1)))
        gpu.copy(second, first)
        second.expect(Pattern(1))

    assert "flipped bits" in on_gpu(backend, body, flip_bit("memcpy")).reason


def use_everything(gpu):
    stream, event, module = gpu.stream(), gpu.event(), gpu.module()
    buffers = [allocate(gpu, 64) for allocate in KINDS]
    remote = reach(gpu, peers_of(gpu)[0]).alloc(64)
    stream.pause()
    stream.launch(module.kernel("write_indices"), buffers[2], 16, 0)
    stream.copy(remote, buffers[0])
    stream.record(event)


@pytest.mark.parametrize(
    "op", ["alloc", "alloc_pinned", "host_register", "peer_enable", "launch", "memcpy_peer_async", "event_record"]
)
def test_all_is_freed_wherever_a_check_stops_even_with_work_in_flight(backend, op):
    assert on_gpu(backend, use_everything).outcome == "pass"
    outstanding = simulator(backend.removeprefix("sim-")).outstanding
    before = outstanding()
    assert on_gpu(backend, use_everything, fail(op)).failed_by == "call"
    assert outstanding() == before


def test_a_failed_free_fails_the_check(backend):
    result = on_gpu(backend, upload, fail("free"))
    assert (result.outcome, result.reason.startswith("while freeing: ")) == ("fail", True)


def test_another_thread_works_on_the_same_gpu(backend):
    def body(gpu):
        target, stream, kernel = gpu.alloc(64), gpu.stream(), gpu.kernel("write_indices")
        thread = threading.Thread(target=lambda: stream.launch(kernel, target, target.words, 3))
        thread.start()
        thread.join()
        stream.wait()
        target.expect(indices(16, 3))

    result = on_gpu(backend, body, ordinal=2)
    assert result.outcome == "pass", result


@pytest.mark.parametrize(
    ("misuse", "complaint"),
    [
        (lambda gpu: gpu.copy(gpu.alloc(8), gpu.pinned(4)), "doesn't copy"),
        (lambda gpu: gpu.alloc(8).part(4, 5), "not within"),
        (lambda gpu: gpu.stream().launch(gpu.kernel("write_indices"), gpu.alloc(8)), "takes 3 arguments"),
        (lambda gpu: gpu.stream().launch(gpu.kernel("write_indices"), gpu.pageable(8), 2, 0), "can't reach pageable"),
    ],
)
def test_a_mistake_in_a_check_never_reaches_the_driver(backend, misuse, complaint):
    result = on_gpu(backend, misuse)
    assert result.failed_by == "exception"
    assert complaint in result.reason
