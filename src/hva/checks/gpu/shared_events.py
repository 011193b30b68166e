"""Events that order the streams of two processes, shared by IPC handle."""

import mmap
import os

from hva.drivers.linux import memory_file
from hva.kit.check import check
from hva.kit.child import Child, Parent, in_child
from hva.kit.faults import drop, fail, lie
from hva.kit.gpu import Buffer, Gpu
from hva.kit.gpu.buffers import address_of
from hva.kit.gpu.ipc import ipc_events, open_event, shared_event
from hva.kit.gpu.needs import a_second_process, feature
from hva.kit.patterns import POISON, Pattern
from hva.kit.waits import poll_until

_TURNS = (1, 2)
# The exporter's stream is held until the importer has queued its wait. The limit is for a driver in which that blocks.
_HELD_S = 5.0
# The time in which the importer's copy would run if the wait didn't hold it.
_MOMENT_S = 0.003


@check(
    category="gpu/ipc",
    needs=[a_second_process, ipc_events, feature("register")],
    catches=[
        lie("event_export"),
        in_child(fail("event_open")),
        *(drop("event_record", turn) for turn in _TURNS),
        in_child(drop("stream_wait_event")),
        in_child(lie("event_query", 1)),
    ],
)
def event_orders_the_streams_of_two_processes(gpu: Gpu, child: Child) -> None:
    """NVSHMEM's ranks on one GPU wait for each other's events at every barrier, and record their own again."""
    descriptor = memory_file("hva-shared-page")
    gpu.trial.defer(lambda: os.close(descriptor))
    os.ftruncate(descriptor, mmap.PAGESIZE)
    page, stream, (event, handle) = _mapped(gpu, descriptor), gpu.stream(), shared_event(gpu)
    sources = [gpu.alloc(page.size, Pattern(turn)) for turn in _TURNS]
    importer = child.borrow(_importer)
    importer.send(handle, [descriptor])
    for source in sources:
        importer.wait()
        page.fill(POISON)
        pause = stream.pause(_HELD_S)
        stream.copy(page, source)
        stream.record(event)
        importer.send()
        said_done, held = importer.receive(bool), pause.seconds is None
        pause.release()
        stream.wait()
        assert not (said_done and held), "the other process finds the event complete before the work ahead of it"
    importer.finish()


def _importer(gpu: Gpu, parent: Parent) -> None:
    event = open_event(gpu, parent.receive(bytes))
    page, stream = _mapped(gpu, parent.descriptors[0]), gpu.stream()
    seen = gpu.alloc(page.size)
    for turn in _TURNS:
        parent.send()
        parent.wait()
        said_done = False
        try:
            said_done = event.done()
            stream.wait_for(event)
            stream.copy(seen, page)
            poll_until(gpu.trial, stream.done, _MOMENT_S)
        finally:  # Even after a failure, this stream ends only once the exporter lets its own go on.
            parent.send(said_done)
        stream.wait()
        seen.expect(Pattern(turn), f"what a stream read behind record {turn} of the other process's event")


def _mapped(gpu: Gpu, descriptor: int) -> Buffer:
    """Returns the host page that both processes share. With no IPC handle of memory, only the event is under test."""
    memory = mmap.mmap(descriptor, mmap.PAGESIZE)
    gpu.defer(memory.close)
    gpu.backend.register(address := address_of(memory), len(memory))
    gpu.defer(lambda: gpu.backend.unregister(address))
    return gpu.borrow(address, len(memory), "registered")
