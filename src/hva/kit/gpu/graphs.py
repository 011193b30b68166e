"""Graphs, built node by node or captured from a stream. A node is its handle."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from hva.drivers.errors import DriverError
from hva.drivers.gpu.backend import Launch
from hva.drivers.gpu.hipcuda import launches
from hva.drivers.gpu.hipcuda.context import argument_pointers, callback
from hva.drivers.gpu.hipcuda.driver import OUT
from hva.drivers.gpu.tables.graphs import CUDA_KERNEL_NODE_PARAMS, hipKernelNodeParams
from hva.kit.gpu.buffers import Buffer
from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.streams import Event, Kernel, Stream
from hva.kit.gpu.virtual import not_null
from hva.kit.outcomes import Mismatch

_THREADS = 64


def _array(handles: Sequence[int]) -> Any:
    return (ctypes.c_void_p * len(handles))(*handles) if handles else None


def _revised(gpu: Gpu, op: str, before: Sequence[Any], after: Sequence[Any]) -> Any:
    """Makes one of the calls that CUDA 13 gave an argument for the edges' data."""
    if gpu.context.driver.offers(f"{op}.data"):
        return gpu.context.get(f"{op}.data", *before, None, *after)
    return gpu.context.get(op, *before, *after)


class _Owned:
    """A handle that lasts until the check ends, unless the check destroys it first."""

    def __init__(self, gpu: Gpu, handle: int, destroyed_by: str) -> None:
        self.gpu, self.handle, self._destroyed_by = gpu, handle, destroyed_by
        gpu.defer(self.destroy)

    def destroy(self) -> None:
        if handle := self.handle:
            self.handle = 0
            self.gpu.context.call(self._destroyed_by, handle)


class Executable(_Owned):
    def launch(self, stream: Stream) -> None:
        self.gpu.context.call("graph_launch", self.handle, stream.handle)


class Graph(_Owned):
    def __init__(self, gpu: Gpu, handle: int | None = None) -> None:
        super().__init__(gpu, gpu.context.get("graph_create", OUT, 0) if handle is None else handle, "graph_destroy")

    def add_record(self, event: Event, after: Sequence[int] = ()) -> int:
        return self._add("graph_add_record", after, event.handle)

    def add_wait(self, event: Event, after: Sequence[int] = ()) -> int:
        return self._add("graph_add_wait", after, event.handle)

    def add_call(self, function: Callable[[], object], after: Sequence[int] = ()) -> int:
        params = self.gpu.context.driver.structs["host_node"](*callback(function))
        return self._add("graph_add_host", after, ctypes.pointer(params))

    def add_kernel(self, kernel: Kernel, *args: Buffer | int, after: Sequence[int] = ()) -> int:
        """Adds a node that launches a linked kernel."""
        context, launch = self.gpu.context, Launch(kernel.handle, 1, _THREADS, kernel.pack(args))
        shape, places = launches.shape(context, launch), argument_pointers(launch)
        params: ctypes.Structure
        if context.api == "hip":
            params = hipKernelNodeParams(func=kernel.handle, gridDim=shape[0], blockDim=shape[1])
        else:
            params = CUDA_KERNEL_NODE_PARAMS(launches.function_of(context, kernel.handle), *shape)
        params.kernelParams = ctypes.cast(places, ctypes.c_void_p)
        return self._add("graph_add_kernel", after, ctypes.pointer(params))

    def add_edge(self, source: int, target: int) -> None:
        _revised(self.gpu, "graph_add_edges", [self.handle, _array([source]), _array([target])], [1])

    def edges(self) -> set[tuple[int, int]]:
        count = _revised(self.gpu, "graph_edges", [self.handle, None, None], [OUT])
        if not count:
            return set()
        sources, targets = _array([0] * count), _array([0] * count)
        _revised(self.gpu, "graph_edges", [self.handle, sources, targets], [ctypes.pointer(ctypes.c_size_t(count))])
        return set(zip(sources, targets, strict=True))

    def own(self, destructor: Callable[[], object]) -> None:
        """Gives the graph the one reference to a new user object."""
        context, (function, argument) = self.gpu.context, callback(destructor)
        handle = context.get("object_create", OUT, argument, function, 1, context.driver["object_no_sync"])
        not_null(handle, "making a user object")
        try:
            context.call("graph_retain_object", self.handle, handle, 1, context.driver["object_move"])
        except DriverError:
            self.gpu.defer(lambda: context.call("object_release", handle, 1))
            raise

    def instantiate(self) -> Executable:
        handle = self.gpu.context.get("graph_instantiate", OUT, self.handle, 0)
        return Executable(self.gpu, not_null(handle, "making an executable graph"), "executable_destroy")

    def _add(self, op: str, after: Sequence[int], what: Any) -> int:
        return not_null(self.gpu.context.get(op, OUT, self.handle, _array(after), len(after), what), "making a node")


class CaptureInfo(NamedTuple):
    id: int
    graph: int
    # The nodes that the stream's next one will depend on.
    dependencies: list[int]


def capture_info(gpu: Gpu, stream: Stream) -> CaptureInfo:
    status, number, graph, dependencies, count = _revised(
        gpu, "capture_info", [stream.handle, OUT, OUT, OUT, OUT], [OUT]
    )
    if status != gpu.context.driver["capturing"] or not graph:
        raise Mismatch(f"a stream that should be capturing has the status {status} and the graph {graph:#x}")
    return CaptureInfo(number, graph, list((ctypes.c_uint64 * count).from_address(dependencies)))


def continue_after(gpu: Gpu, stream: Stream, node: int) -> None:
    """Makes the capturing stream's next node depend on this node alone."""
    _revised(gpu, "capture_update", [stream.handle, _array([node])], [1, gpu.context.driver["set_dependencies"]])


@contextmanager
def capture(gpu: Gpu, stream: Stream) -> Iterator[Graph]:
    """Captures the block's work on the stream into a graph. The capture ends even if the block raises."""
    context, graph = gpu.context, Graph(gpu, 0)
    context.call("capture_begin", stream.handle, context.driver["capture_relaxed"])
    try:
        graph.handle = announced = capture_info(gpu, stream).graph
        yield graph
    except BaseException:
        graph.handle = 0
        with suppress(DriverError):
            graph.handle = context.get("capture_end", stream.handle, OUT)
        raise
    graph.handle = 0
    graph.handle = context.get("capture_end", stream.handle, OUT)
    if graph.handle != announced:
        raise Mismatch(f"the capture went into the graph {announced:#x}, and ended with {graph.handle:#x}")
