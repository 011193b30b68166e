"""An event that two drivers share. Each simulator here stands for a process."""

import os
from ctypes import byref

import pytest

from hva.drivers.gpu.sim import scheduler
from hva.drivers.gpu.sim.status import Status
from support.sim import Sim, status_of

SHAREABLE = 6


def export(sim, event):
    handle = sim.table.entries["event_export"].args[0]._type_()
    sim.call("event_export", byref(handle), event)
    return handle


@pytest.fixture
def shared(sim, monkeypatch):
    """The exporter's event, the other driver, and the event as that has opened it."""
    monkeypatch.setattr(scheduler, "GRACE", 3600)
    event, other = sim.make("event_create", SHAREABLE), Sim(sim.api)
    handle = export(sim, event)
    other.use()
    with monkeypatch.context() as patch:
        patch.setattr(os, "getpid", lambda: 1)
        patch.setattr(other.simulator.driver, "_process", 1)
        return event, other, other.make("event_open", handle)


def test_the_importer_waits_for_each_record_until_the_exporters_stream_reaches_it(sim, shared):
    (event, other, opened), stream = shared, sim.stream()
    waiting = other.stream()
    assert other.attempt("event_query", opened) == Status.SUCCESS
    for _ in range(2):
        sim.call("event_record", event, stream)
        other.call("stream_wait_event", waiting, opened, 0)
        assert {other.attempt("stream_query", waiting) for _ in range(3)} == {Status.NOT_READY}
        assert other.attempt("event_query", opened) == Status.NOT_READY
        sim.call("stream_wait", stream)
        other.call("event_wait", opened)
        other.call("stream_wait", waiting)
        assert other.attempt("event_query", opened) == Status.SUCCESS


def test_an_event_that_its_exporter_has_destroyed_can_only_be_destroyed(sim, shared):
    event, other, opened = shared
    sim.call("event_destroy", event)
    assert other.attempt("event_query", opened) == Status.INVALID_HANDLE
    other.call("event_destroy", opened)
    assert other.simulator.outstanding() == []


def test_only_an_event_that_was_made_for_it_is_exported_and_only_to_another_process(sim):
    assert status_of(export, sim, sim.make("event_create", 2)) == Status.INVALID_HANDLE
    own = export(sim, sim.make("event_create", SHAREABLE))
    assert status_of(sim.make, "event_open", own) == Status.INVALID_CONTEXT
