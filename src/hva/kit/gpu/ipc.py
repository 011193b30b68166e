"""GPU memory and events that are exported to another process by IPC handle."""

from hva.drivers.gpu.hipcuda.driver import OUT
from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.needs import hip_or_cuda, unless_advertised
from hva.kit.gpu.streams import Event
from hva.kit.gpu.virtual import not_null
from hva.kit.needs import lacks_software, need
from hva.model.spec import Unmet

# In ROCm 6 a record never reaches the state that the processes share: ROCm/hip issue 3778. In 7.2 it does.
_HIP_SHARES_EVENTS = (7, 2)


def ipc_handle(gpu: Gpu, base: int) -> bytes:
    """Returns the handle of the allocation that starts at `base`."""
    handle = bytes(gpu.context.get("ipc_export", OUT, base))
    not_null(any(handle), "the call for an IPC handle")
    return handle


def open_ipc(gpu: Gpu, handle: bytes) -> int:
    """Opens a handle and returns its address. The check or scope must end, closing it, before the exporter frees."""
    context, driver = gpu.context, gpu.context.driver
    record = driver.structs["ipc_handle"].from_buffer_copy(handle)
    base = not_null(context.get("ipc_open", OUT, record, driver["ipc_enable_peer"]), "opening an IPC handle")
    gpu.defer(lambda: context.call("ipc_close", base))
    return base


@need("gpu.ipc_events", after=[hip_or_cuda])
def ipc_events(gpu: Gpu) -> Unmet | None:
    if gpu.api == "cuda":
        return unless_advertised(gpu, "has_ipc_events", "IPC events")
    if gpu.context.driver.version < _HIP_SHARES_EVENTS:
        return lacks_software("before HIP 7.2, a wait for another process's event may not wait")
    return None


def shared_event(gpu: Gpu) -> tuple[Event, bytes]:
    """Returns a new event, and the handle by which another process opens it."""
    driver = gpu.context.driver
    event = _owned(gpu, gpu.context.get("event_create", OUT, driver["event_no_timing"] | driver["event_interprocess"]))
    handle = bytes(gpu.context.get("event_export", OUT, event.handle))
    not_null(any(handle), "the call for an event's IPC handle")
    return event, handle


def open_event(gpu: Gpu, handle: bytes) -> Event:
    """Opens another process's event. The check or scope must end before the exporter destroys it."""
    record = gpu.context.driver.structs["event_handle"].from_buffer_copy(handle)
    return _owned(gpu, not_null(gpu.context.get("event_open", OUT, record), "opening an event's IPC handle"))


def _owned(gpu: Gpu, handle: int) -> Event:
    gpu.defer(lambda: gpu.backend.event_destroy(handle))
    return Event(gpu.backend, handle)
