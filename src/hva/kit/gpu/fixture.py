"""The GPU that a check runs on."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial

from hva.drivers.call_hooks import spared
from hva.drivers.errors import DriverError, LibraryError
from hva.drivers.gpu.backend import NULL_STREAM, SUBMITTING, Backend, Limits, Memset, Work
from hva.drivers.gpu.detect import connect
from hva.drivers.gpu.hipcuda.context import Context
from hva.drivers.gpu.hipcuda.driver import OUT, load
from hva.drivers.gpu.kernels import image
from hva.kit.gpu.buffers import Buffer, Kind, Staging, address_of, copy_between, host_pages, with_guards
from hva.kit.gpu.pattern_kernel import COUNTERS_SIZE, PatternKernel
from hva.kit.gpu.streams import Event, Kernel, Module, Stream
from hva.kit.needs import need
from hva.kit.outcomes import Mismatch, remember
from hva.kit.patterns import GUARD_SIZE, POISON, Content, next_guard
from hva.kit.trial import Fixture, Trial, forget_warm, warm
from hva.model.parts import Part
from hva.model.spec import Unmet
from hva.model.units import MiB, format_size

_RELEASE_AGAIN_S = 0.001
_HIP_HIGH_PRIORITY = -1


# The same value as in kernels/compute_unit.h.
UNKNOWN_UNIT = 0xFFFFFFFF
_MOST_NAMED = 4
# The kinds of thing that a worker keeps in a context, each under its kind, the back end and the ordinal.
_LASTING = ("stream", "module", "kernel", "sweeper")


def open_gpu(trial: Trial, ordinal: int) -> tuple[Backend, Limits]:
    runtime = trial.facts.runtime
    if runtime.simulated:
        load(str(runtime.backend)).host.set_name(trial.facts.name)

    def open_device() -> tuple[Backend, Limits]:
        backend = connect(runtime, ordinal)
        return backend, backend.limits()

    return warm(("gpu", runtime.backend, ordinal), open_device)


@need("gpu", uses=["gpu"])
def a_gpu(trial: Trial) -> Unmet | None:
    """Requires a GPU, and opens it, so that one that hangs at the start costs one time limit, not one a check."""
    runtime, ordinal = trial.facts.runtime, trial.slot.placement.gpu
    if runtime.problem is None:
        try:
            open_gpu(trial, ordinal)
        except DriverError as error:
            if error.name != "CUDA_ERROR_DEVICE_UNAVAILABLE" or not runtime.devices[ordinal].exclusive:
                raise
            reason = f"GPU {ordinal}'s compute mode allows only one process, and another has it: {error}"
            return Unmet("broken", reason, for_us_alone=True)
    return runtime.problem


class _Streams(Fixture):
    """The trial's streams on all its GPUs. Nothing is freed while one of them could still touch it."""

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        self.streams: list[Stream] = []

    def add(self, stream: Stream) -> Stream:
        """Tracks a stream until its scope ends, drained or not: a failed GPU must not affect other scopes."""
        self.streams.append(stream)
        self.trial.defer(lambda: self.streams.remove(stream))
        return stream

    def drain(self, then_on: Backend) -> None:
        """Raises the first error. A step that fails gets a second try; after that, its device runs nothing any more."""
        SUBMITTING.held = None
        for pause in (pause for stream in self.streams for pause in stream.pauses):
            pause.release()
        waits: list[Callable[[], None]] = [partial(each.backend.stream_wait, each.handle) for each in self.streams]
        errors: list[DriverError] = []
        with spared():
            for step in (self._release_waits, *waits, then_on.enter):
                try:
                    step()
                except DriverError as error:
                    errors.append(error)
                    remember(error, "while freeing: ")
                    with suppress(DriverError):
                        step()
        for stream in self.streams:
            stream.releases = {}
        if errors:
            raise errors[0]

    def _release_waits(self) -> None:
        """Releases the waiting streams repeatedly, because queued work may put a smaller value back into a flag."""
        waiting = [stream for stream in self.streams if stream.releases]
        while waiting:
            try:
                waiting = [stream for stream in waiting if not stream.done()]
            finally:  # A stream that can't be asked may be waiting all the same.
                run_all([release for stream in waiting for release in stream.releases.values()])
            time.sleep(_RELEASE_AGAIN_S if waiting else 0)


def run_all(steps: Iterable[Callable[[], object]]) -> None:
    """Runs every step, even after one has failed, and then raises the first error."""
    errors: list[Exception] = []
    for step in steps:
        try:
            step()
        except Exception as error:
            errors.append(error)
    if errors:
        raise errors[0]


class Gpu(Fixture):
    """The rank's GPU. What it hands out is freed when the check ends, and a failed free fails the check.

    A new buffer holds `content`, between guard bytes.
    """

    needs = (a_gpu,)
    part = "gpu"

    def __init__(self, trial: Trial, ordinal: int | None = None) -> None:
        super().__init__(trial)
        self.ordinal = trial.slot.placement.gpu if ordinal is None else ordinal
        self.backend, self.limits = open_gpu(trial, self.ordinal)
        trial.gpus.add(self.ordinal)
        self.api = self.backend.api
        self.runtime = trial.facts.runtime
        self.device = self.runtime.devices[self.ordinal]
        # True for a CPU or a simulator, whose memory is the host's.
        self.stands_in = self.runtime.cpu or self.runtime.simulated
        self._staging = Staging(self._oracle_kernel)
        self._streams = trial.fixture(_Streams)

    @property
    def context(self) -> Context:
        """Returns the context, for calls that only HIP and CUDA have. A check that uses it needs `hip_or_cuda`."""
        if not isinstance(self.backend, Context):
            raise TypeError(f"{self.api} has no such call; the check must need hip_or_cuda")
        return self.backend

    def call(self, symbol: str, *args: object) -> None:
        """Calls any function of HIP or CUDA that returns a status, with ctypes values or integers as arguments."""
        self.context.activate()
        self.context.table.call_symbol(symbol, args)

    def other(self, ordinal: int) -> "Gpu":
        """Returns another GPU of this host, in the same trial."""
        return Gpu(self.trial, ordinal)

    def size(self, wanted: int) -> int:
        """Scales one size as `sizes` does, to whole 32-bit words."""
        return max(4, self.sizes(wanted)[0] // 4 * 4)

    def sizes(self, *wanted: int) -> list[int]:
        """Caps each size at `--max-bytes`, without repeats. One that the GPU can't fit is scaled down, with a note."""
        sizes = self.trial.sizes(*wanted)
        if max(sizes) <= MiB:
            return sizes
        # A check may hold a few buffers of the size at once.
        free = self.free_memory()
        room = max(MiB, min(free // 4, (self.limits.max_allocation or free) // 2))
        if max(sizes) <= room:
            return sizes
        room = 1 << room.bit_length() - 1
        scaled = f"{format_size(max(sizes))} scaled down to {format_size(room)}"
        self.trial.note(f"{scaled} to fit GPU {self.ordinal}, which has {free // MiB} MiB free")
        return list(dict.fromkeys(min(size, room) for size in sizes))

    def free_memory(self) -> int:
        """Returns the free bytes. OpenCL can't tell, so there all the memory counts."""
        if self.api == "opencl":
            return self.device.memory
        with spared():
            return int(self.context.get("memory_info", OUT, OUT)[0])

    def rounds(self, wanted: int, each: int = 4096) -> int:
        """Returns how often to repeat something under `--max-bytes`, at `each` bytes a round. At least twice."""
        return max(2, self.trial.size(wanted * each) // each)

    def defer(self, release: Callable[[], object]) -> None:
        """Calls `release` at the end, once no stream has work left."""
        self.trial.defer(partial(self._when_idle, release))

    def _when_idle(self, release: Callable[[], object]) -> None:
        run_all([lambda: self._streams.drain(self.backend), release])

    def alloc(self, size: int, content: Content = POISON) -> Buffer:
        return self.adopt("device", self.backend.alloc(with_guards(size)), size, content, self.backend.free)

    def managed(self, size: int, content: Content = POISON) -> Buffer:
        return self.adopt("managed", self.backend.alloc_managed(with_guards(size)), size, content, self.backend.free)

    def pinned(self, size: int, content: Content = POISON, flags: int = 0) -> Buffer:
        """Allocates pinned host memory. `flags` are HIP's or CUDA's, besides portable and mapped."""
        total = with_guards(size)
        base = self.context.alloc_pinned(total, flags) if flags else self.backend.alloc_pinned(total)
        return self.adopt("pinned", base, size, content, self.backend.free_pinned)

    def pageable(self, size: int, content: Content = POISON) -> Buffer:
        memory = host_pages(with_guards(size))
        return self.adopt("pageable", address_of(memory), size, content, lambda base: memory.close())

    def registered(self, size: int, content: Content = POISON, flags: int = 0) -> Buffer:
        """Pages of our own that the driver pins and maps. `flags` as for `pinned`."""
        memory = host_pages(with_guards(size))
        self.defer(memory.close)
        if flags:
            self.context.register(address_of(memory), len(memory), flags)
        else:
            self.backend.register(address_of(memory), len(memory))
        return self.adopt("registered", address_of(memory), size, content, self.backend.unregister)

    def adopt(self, kind: Kind, base: int, size: int, content: Content, free: Callable[[int], object]) -> Buffer:
        """Makes a buffer of an allocation of `with_guards(size)` bytes, which `free(base)` will release."""
        if base:
            self.defer(lambda: free(base))
        return self._guarded(kind, base, size, content)

    def _guarded(self, kind: Kind, base: int, size: int, content: Content) -> Buffer:
        if not base:
            raise Mismatch(f"an allocation of {kind} memory succeeded and gave NULL")
        buffer = Buffer(self.backend, self._staging, kind, base, base + GUARD_SIZE, size, next_guard())
        buffer.fill(content)
        return buffer

    def borrow(self, address: int, size: int, kind: Kind = "device") -> Buffer:
        """Returns a buffer over memory that something else owns. It has no guards, and keeps its content."""
        if not address:
            raise Mismatch(f"the driver gave NULL as the address of {kind} memory")
        return Buffer(self.backend, self._staging, kind, address, address, size, None)

    def copy(self, target: Buffer, source: Buffer) -> None:
        """Makes the synchronous copy."""
        self._finish(copy_between(target, source, self.backend), arrives_by_itself=target.on_host)

    def memset(self, target: Buffer, byte: int) -> None:
        """Makes the synchronous memset."""
        self._finish(Memset(target.address, byte, target.size), arrives_by_itself=False)

    def _finish(self, work: Work, arrives_by_itself: bool) -> None:
        """Waits only where the vendors let a synchronous call return early."""
        self.backend.submit(work)
        if not arrives_by_itself:
            with spared():
                self.backend.stream_wait(NULL_STREAM)

    def stream(self) -> Stream:
        return self._own_stream(self.backend.stream_create())

    def unshared_stream(self) -> Stream:
        """Returns a stream for long kernels, which must not hold other streams up.

        HIP deals its streams, the null stream too, to four hardware queues, each of which works in order. Every
        priority has four of its own.
        """
        return self.prioritized_stream(_HIP_HIGH_PRIORITY) if self.api == "hip" else self.stream()

    def prioritized_stream(self, priority: int) -> Stream:
        """Returns a stream of HIP or CUDA with this priority. Lower numbers come first."""
        flags = self.context.driver["stream_non_blocking"]
        return self._own_stream(self.context.get("stream_create.priority", OUT, flags, priority))

    def _own_stream(self, handle: int) -> Stream:
        stream = self._streams.add(Stream(self.backend, self.limits, handle))
        self.defer(lambda: self.backend.stream_destroy(stream.handle))
        return stream

    def null_stream(self) -> Stream:
        """Returns the synchronous calls' stream. While something waits on it, so does every fill and read."""
        return self._borrow_stream(NULL_STREAM)

    def lasting_stream(self) -> Stream:
        """Returns a stream that stays for the worker's life, for a library that remembers it."""
        return self._borrow_stream(warm(("stream", self.runtime.backend, self.ordinal), self.backend.stream_create))

    def _borrow_stream(self, handle: int) -> Stream:
        stream = self._streams.add(Stream(self.backend, self.limits, handle))
        self.defer(lambda: None)  # Its work is drained before it is forgotten.
        return stream

    def event(self, timing: bool = False) -> Event:
        event = Event(self.backend, self.backend.event_create(timing))
        self.defer(lambda: self.backend.event_destroy(event.handle))
        return event

    def image(self, unit: str = "basic") -> bytes:
        """Returns the unit's code for this device."""
        with spared():
            return image(unit, str(self.runtime.backend), self.device.arch or "")

    def kernel(self, name: str, unit: str = "basic") -> Kernel:
        """Returns a kernel of a module that stays loaded for the worker's life."""
        key = self.runtime.backend, self.ordinal, unit
        handle = warm(("module", *key), lambda: self.backend.module_load(self.image(unit)))
        return warm(("kernel", *key, name), lambda: Module(self.backend, handle, unit).kernel(name))

    def pattern_kernel(self, counters: int, stream: int = NULL_STREAM) -> PatternKernel:
        return PatternKernel(self.backend, self.kernel("sweep_words", "sweep"), self.limits.max_block, counters, stream)

    def _oracle_kernel(self) -> PatternKernel | None:
        """Returns the pattern kernel, or None if it can't be built or loaded. The host then verifies copies."""

        def make() -> PatternKernel | None:
            try:
                return self.pattern_kernel(self.backend.alloc(COUNTERS_SIZE))
            except (DriverError, LibraryError):
                return None

        return warm(("sweeper", self.runtime.backend, self.ordinal), make)

    def forget_lasting(self) -> None:
        """Drops the modules, kernels, streams and memory that the worker keeps on this GPU. A reset destroys them."""
        owner = self.runtime.backend, self.ordinal
        forget_warm(lambda key: isinstance(key, tuple) and key[0] in _LASTING and key[1:3] == owner)

    def module(self, unit: str = "basic", handle: int | None = None) -> Module:
        """Loads a module that the check owns, or takes over the `handle` of one that it has loaded in another way."""
        module = Module(self.backend, self.backend.module_load(self.image(unit)) if handle is None else handle, unit)
        self.defer(lambda: self.backend.module_unload(module.handle))
        return module


def gpu_name(gpu: Gpu, ordinal: int | None = None) -> str:
    """Returns the name of this GPU, or of another of its host."""
    ordinal = gpu.ordinal if ordinal is None else ordinal
    bdf = gpu.runtime.devices[ordinal].bdf
    return f"GPU {ordinal} ({bdf})" if bdf else f"GPU {ordinal}"


def gpu_part(gpu: Gpu) -> Part:
    return Part("gpu", gpu.trial.facts.name, gpu.runtime.gpu_name(gpu.ordinal))


def unit_name(api: str, unit: int) -> str:
    """Names a compute unit in the vendor's terms. AMD's numbers are the hardware's own, so they have gaps."""
    if api == "cuda":
        return f"SM {unit}"
    return f"XCC {unit >> 8} SE {unit >> 5 & 7} CU {unit & 31}"


def on_units(api: str, units: Iterable[int]) -> str:
    """Returns a phrase such as ` on SM 3, SM 7`; empty where the back end can't tell."""
    names = [unit_name(api, unit) for unit in sorted(set(units) - {UNKNOWN_UNIT})]
    more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
    return f" on {', '.join(names[:_MOST_NAMED])}{more}" if names else ""
