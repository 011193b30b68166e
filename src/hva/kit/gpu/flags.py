"""Flags in coherent memory, and the streams and kernels that wait for them. A check's end releases every wait.

A flag is a buffer of 4 or 8 bytes that starts at zero and only grows. Allocate all that the check needs before
anything waits: an allocation, a free or the loading of a kernel may itself wait for the device.
"""

import ctypes
import time
from collections.abc import Callable, Sequence

from hva.drivers.call_hooks import in_flight, spared
from hva.drivers.gpu.hipcuda.context import Context
from hva.inject.injector import active_injector, injects_declared_fault
from hva.kit.gpu.buffers import Buffer
from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.needs import advertises
from hva.kit.gpu.streams import Stream
from hva.kit.outcomes import Mismatch
from hva.kit.patterns import ZEROS

_PATIENCE_S = 10.0
_MOMENT_S = 0.005
_LOOK_S = 0.0002
# A look takes a microsecond or more, so a kernel whose host is gone ends by itself in a minute or two.
_POLLS = 1 << 26
# The words for each state in kernels/flags.c.
_STATES = ("has not started", "is still waiting for its flag", "has finished", "timed out waiting for its flag")
_RUNNING, _FINISHED = 1, 2


stream_values = advertises("stream_values", "streams that wait on memory")


def value_of(flag: Buffer) -> int:
    return int.from_bytes(flag.read(), "little")


def set_value(flag: Buffer, value: int) -> None:
    """Stores the value from the host. No fault touches this store."""
    flag.part(0, flag.size).fill(value.to_bytes(flag.size, "little"))


def wait_value(stream: Stream, flag: Buffer, value: int) -> None:
    """Makes the stream's later work wait until the flag is at least `value`."""
    context, bits = _context(stream), 8 * flag.size
    mask = [(1 << bits) - 1] if context.api == "hip" else []
    condition = context.driver["wait_at_least"]
    context.call(f"stream_wait_value.{bits}", stream.handle, flag.device_address(), value, condition, *mask)
    stream.releases[flag.address] = lambda: set_value(flag, value)


def write_value(stream: Stream, flag: Buffer, value: int) -> None:
    """Stores the value once all of the stream's earlier stores are visible."""
    _context(stream).call(f"stream_write_value.{8 * flag.size}", stream.handle, flag.device_address(), value, 0)


def write_batch(stream: Stream, writes: Sequence[tuple[Buffer, int]]) -> None:
    """Writes each 4-byte flag as `write_value` does, in one call."""
    context = _context(stream)
    batch = (context.driver.structs["batch_operation"] * len(writes))()
    for entry, (flag, value) in zip(batch, writes, strict=True):
        write = entry.writeValue
        write.operation, write.address, write.value = context.driver["batch_write_32"], flag.device_address(), value
    context.call("stream_batch", stream.handle, len(batch), batch, 0)


def _context(stream: Stream) -> Context:
    assert isinstance(stream.backend, Context)
    return stream.backend


def expect_soon(gpu: Gpu, happened: Callable[[], object], otherwise: str) -> None:
    """Waits for something that no call can wait for, and fails with `otherwise` where a wait would hang."""
    patience = _PATIENCE_S * gpu.trial.settings.config.timeout_scale
    deadline = time.monotonic() + patience
    while not happened():
        if time.monotonic() > deadline:
            raise Mismatch(f"{otherwise} after {patience:g} s", symptom="stuck")
        gpu.trial.heed_partner()
        with in_flight("a wait for the GPU"):
            time.sleep(_LOOK_S)


def expect_still_waiting(stream: Stream, otherwise: str) -> None:
    """Looks for a moment. A healthy device passes whatever its length; a wait that doesn't hold needs it to show."""
    injector = active_injector()
    spoilt = injector and injector.fired and injects_declared_fault("stream_wait_value")
    deadline = time.monotonic() + (_PATIENCE_S if spoilt else _MOMENT_S)
    while time.monotonic() < deadline:
        if stream.done():
            raise Mismatch(otherwise)
        time.sleep(_LOOK_S)


def expect_woken(gpu: Gpu, stream: Stream) -> None:
    """Waits, with a time limit, for a stream whose flag has been written or is about to be."""
    expect_soon(gpu, stream.done, "a stream still waits for its flag")
    stream.wait()


class Spinner:
    """A kernel of the unit `flags`, on a stream of its own. Making one loads the kernel, and `start` launches it."""

    def __init__(self, gpu: Gpu, name: str = "copy_after_flag", on_null_stream: bool = False) -> None:
        self._gpu, self._name = gpu, f"{name} on GPU {gpu.ordinal}"
        self._kernel = gpu.kernel(name, "flags")
        self._control = gpu.pinned(8, ZEROS)
        self._state = ctypes.c_uint32.from_address(self._control.address + 4)
        self._stream = gpu.null_stream() if on_null_stream else gpu.stream()

    def start(self, *args: Buffer | int) -> None:
        """Launches with `args`, up to `control`. For `copy_after_flag`: out, in, words, an 8-byte flag, value."""
        self._stream.releases[self._control.address] = lambda: set_value(self._control.part(0, 4), 1)
        self._state.value = 0
        self._stream.launch(self._kernel, *args, self._control, _POLLS, blocks=1)

    def expect_running(self) -> None:
        """Returns once it spins, and fails if it has already gone past its flag."""
        with spared():
            expect_soon(self._gpu, lambda: self._state.value or self._stream.done(), f"{self._name} has not started")
        self._expect(_RUNNING)

    @property
    def running(self) -> bool:
        """Makes no driver call."""
        return self._state.value == _RUNNING

    def expect_finished(self) -> None:
        expect_soon(self._gpu, self._stream.done, f"{self._name} has not finished")
        self._expect(_FINISHED)

    def _expect(self, state: int) -> None:
        if (seen := self._state.value) != state:
            raise Mismatch(f"{self._name} {_STATES[seen] if seen < len(_STATES) else f'reports the state {seen}'}")
