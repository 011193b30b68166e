import ctypes
import os
from ctypes import byref, c_int, c_void_p

import pytest

from hva.drivers.gpu.sim.library import EXPORTS, Out
from hva.drivers.gpu.sim.status import Status
from support.sim import Sim, status_of


def test_every_function_of_the_tables_is_simulated(sim):
    assert [entry.symbol for op, entry in sim.table.entries.items() if not sim.table.has(op)] == []


def test_the_simulator_reads_each_argument_at_the_width_that_the_tables_pass(sim):
    def widths(kinds):
        return [8 if issubclass(kind, Out) else max(4, ctypes.sizeof(kind)) for kind in kinds]

    for entry in sim.table.entries.values():
        if export := EXPORTS.get((sim.api, entry.symbol)):
            assert widths(export.prototype()[0]) == widths(entry.args), entry.symbol


def test_one_vendors_symbols_are_absent_from_the_other():
    assert Sim("hip").simulator.address_of("cuInit") is None
    assert Sim("cuda").simulator.address_of("hipInit") is None


@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt, SystemExit])
def test_an_exception_inside_a_call_fails_it_and_all_later_ones(sim, monkeypatch, capfd, error):
    def explode(*args, **options):
        raise error

    monkeypatch.setattr(sim.simulator.driver, "allocate", explode)
    assert status_of(sim.make, "alloc", 8) == Status.UNKNOWN
    assert status_of(sim.stream) == Status.UNKNOWN
    assert error.__name__ in capfd.readouterr().err


def test_an_exception_inside_queued_work_fails_the_wait(sim, monkeypatch):
    sim.launch("empty")
    monkeypatch.setattr("hva.drivers.gpu.sim.runner.Runner.run", None)
    assert sim.attempt("stream_wait", 0) == Status.UNKNOWN


def test_a_refusal_gives_its_reason_on_stderr(sim, capfd):
    sim.attempt("stream_destroy", 0x1234)
    assert "0x1234 is no live stream" in capfd.readouterr().err


def test_outstanding_lists_what_was_made_and_not_given_back(sim):
    memory, stream, event, module = sim.make("alloc", 12), sim.stream(), sim.make("event_create", 0), sim.module()
    sim.launch("empty", module=module)
    assert sim.simulator.outstanding() == [
        f"12 B of device memory at {memory:#x}",
        f"stream {stream:#x}",
        f"event {event:#x}",
        f"module {module:#x}",
    ]
    for op, handle in [("free", memory), ("stream_destroy", stream), ("event_destroy", event)]:
        sim.call(op, handle)
    sim.call("module_unload", module)
    assert sim.simulator.outstanding() == []


def test_hip_keeps_a_threads_last_error_until_it_is_read():
    sim = Sim("hip")
    sim.attempt("device_set", 4)
    assert [sim.attempt("last_error"), sim.attempt("last_error")] == [Status.INVALID_DEVICE, Status.SUCCESS]


def test_an_entry_point_resolves_to_its_newest_symbol_or_to_null(sim):
    name, symbol = {"hip": (b"hipMalloc", "hipMalloc"), "cuda": (b"cuMemAlloc", "cuMemAlloc_v2")}[sim.api]
    address, found = c_void_p(), c_int()
    sim.call("proc_address", name, byref(address), 700, 0, byref(found))
    assert (address.value, found.value) == (sim.simulator.address_of(symbol), 0)
    sim.attempt("proc_address", b"noSuchCall", byref(address), 700, 0, byref(found))
    assert (address.value, found.value) == (None, 1)


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
def test_a_process_forked_from_a_live_driver_has_no_gpu(sim):
    child = os.fork()
    if not child:
        os._exit(status_of(sim.make, "alloc", 8))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == Status.NOT_INITIALIZED


def test_a_call_fails_even_if_reporting_its_failure_does(sim, monkeypatch):
    monkeypatch.setattr(sim.simulator, "_report", None)
    assert sim.attempt("stream_destroy", 0x1234) == Status.UNKNOWN


def test_an_exception_inside_hips_last_error_is_an_error(monkeypatch):
    sim = Sim("hip")
    monkeypatch.setattr(sim.simulator, "_call", None)
    assert sim.attempt("last_error") == Status.UNKNOWN
