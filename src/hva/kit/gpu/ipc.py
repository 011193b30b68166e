"""GPU memory that is exported to another process by IPC handle."""

from hva.drivers.gpu.hipcuda.driver import OUT
from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.virtual import not_null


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
