"""The ways to launch a kernel, the work that a launch gives a stream or a graph, and occupancy."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from hva.drivers.gpu.kernels import image
from hva.drivers.gpu.sim import variants
from hva.drivers.gpu.sim.calls.devices import attribute
from hva.drivers.gpu.sim.calls.modules import Kernel, kernel_by_symbol, kernel_of
from hva.drivers.gpu.sim.calls.streams import record_event
from hva.drivers.gpu.sim.devices import MAX_BLOCK
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Int, Out32, Out64, Size, Unsigned, export
from hva.drivers.gpu.sim.memory import reaching
from hva.drivers.gpu.sim.rates import Rates
from hva.drivers.gpu.sim.resources import Stream, Work
from hva.drivers.gpu.sim.runner import RUNNER
from hva.drivers.gpu.sim.status import Status, crash, require, require_flags
from hva.drivers.gpu.tables.launches import SHAPE, CUlaunchConfig, dim3, hipFuncAttributes, hipLaunchConfig_t

CU_LAUNCH_ATTRIBUTE_COOPERATIVE = hipLaunchAttributeCooperative = 2
CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION = 4
CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6

_BLOCKS_PER_UNIT = 32
_PORTABLE_CLUSTER = 8
_HARDWARE_QUEUES = 4


def kernel_work(
    driver: Driver, kernel: Kernel, stream: Stream, grid: Sequence[int], block: Sequence[int], shared: int, params: int
) -> Work:
    """Checks a launch and takes its arguments, as the call does. A bad pointer shows only when the kernel runs."""
    signature, blocks, threads = kernel.signature, grid[0], block[0]
    require(kernel.context is stream.context, "the kernel is in another context", Status.INVALID_HANDLE)
    require(all(grid) and all(block) and threads <= MAX_BLOCK, f"{grid} blocks of {block} threads")
    require(blocks < 1 << 31 and (driver.api == "cuda" or blocks * threads < 1 << 32), "the grid is too large")
    require({*grid[1:], *block[1:]} == {1}, "hva's kernels have one dimension", Status.NOT_SUPPORTED)
    require(shared <= kernel.max_shared, f"{shared} B of shared memory, where the kernel may have {kernel.max_shared}")
    args = _arguments(signature.parameters, params)
    pointers = [arg for arg, kind in zip(args, signature.parameters, strict=True) if kind is ctypes.c_void_p and arg]
    regions = {pointer: driver.memory.at(pointer) for pointer in pointers}

    def run() -> None:
        for pointer, region in regions.items():
            reachable = region and region.reachable_from(stream.context)
            require(reachable, f"{signature.name} can't reach {pointer:#x}", Status.ILLEGAL_ADDRESS)
        with reaching(stream.context.device, regions.values(), next(iter(pointers), 0)), _globals_in_place(kernel):
            RUNNER.run(signature.name, args, blocks, threads, shared, waits=signature.waits)

    uses = (kernel.module, *filter(None, regions.values()))
    buffers = [(region.device, region.address + region.size - at) for at, region in regions.items() if region]
    named = dict(zip(signature.names, args, strict=True))
    seconds = driver.state(Rates).kernel_seconds(stream.context.device, threads, blocks, named, buffers)
    waits = signature.waits
    return Work(run=run, seconds=seconds, uses=uses, threaded=waits, spins=waits, watched=waits)


def _arguments(kinds: Sequence[type["ctypes._SimpleCData[int]"]], params: int) -> list[int]:
    require(params or not kinds, "the kernel takes arguments")
    places = (ctypes.c_uint64 * len(kinds)).from_address(params)[:]
    require(all(places), "an argument is missing")
    return [kind.from_address(place).value or 0 for kind, place in zip(kinds, places, strict=True)]


@contextmanager
def _globals_in_place(kernel: Kernel) -> Iterator[None]:
    """Copies the module's globals into the runner's one set, and back. A kernel that runs beside others gets none."""
    owned = {} if kernel.signature.waits else kernel.module.globals
    pairs = [(RUNNER.module_global(name), region) for name, region in owned.items()]
    for variable, region in pairs:
        ctypes.memmove(variable, region.address, region.size)
    before = [variable.raw for variable, _ in pairs]
    yield
    for (variable, region), content in zip(pairs, before, strict=True):
        if variable.raw != content:  # Or else we might undo a store that the kernel made through a pointer.
            ctypes.memmove(region.address, variable, region.size)


attribute(1, hip=("CooperativeLaunch", 10), cuda=("COOPERATIVE_LAUNCH", 95))
attribute(1, cuda=("CLUSTER_LAUNCH", 120))


def _resident(driver: Driver, threads: int, shared: int) -> int:
    """Returns how many blocks a compute unit holds at once."""
    if not 0 < threads <= MAX_BLOCK:
        return 0
    return min(_BLOCKS_PER_UNIT, 2 * MAX_BLOCK // threads, driver.model.shared_opt_in // max(shared, 1))


def _has_lost_its_queue(driver: Driver, stream: Stream) -> bool:
    """Tells whether the stream is idle while more streams than there are queues want one."""
    streams = [each for each in driver.resources.values() if isinstance(each, Stream)]
    return not stream.pending and sum(each.context is stream.context for each in streams) > _HARDWARE_QUEUES


def _launch(
    driver: Driver,
    kernel: Kernel,
    shape: Sequence[int],
    shared: int,
    handle: int,
    params: int,
    *,
    cooperative: bool = False,
) -> None:
    stream = driver.stream(handle)
    require(kernel.context is driver.context(), "the kernel's context is not current", Status.INVALID_HANDLE)
    if cooperative and variants.has("cooperative-launch-crash") and _has_lost_its_queue(driver, stream):
        crash()
    work = kernel_work(driver, kernel, stream, shape[:3], shape[3:], shared, params)
    room = _resident(driver, shape[3], shared) * driver.model.compute_units
    require(not cooperative or shape[0] <= room, f"only {room} blocks fit at once", Status.COOPERATIVE_LAUNCH_TOO_LARGE)
    driver.scheduler.enqueue(stream, work)


def _shape(grid: dim3, block: dim3) -> list[int]:
    return [grid.x, grid.y, grid.z, block.x, block.y, block.z]


@export(hip="hipModuleLaunchKernel", cuda="cuLaunchKernel")
def launch(
    driver: Driver,
    handle: Address,
    grid_x: Unsigned,
    grid_y: Unsigned,
    grid_z: Unsigned,
    block_x: Unsigned,
    block_y: Unsigned,
    block_z: Unsigned,
    shared: Unsigned,
    stream: Address,
    params: Address,
    extra: Address,
) -> None:
    kernel = kernel_of(driver, handle) if driver.api == "cuda" else driver.get(Kernel, handle)
    require(not extra, "arguments in `extra` are not simulated", Status.NOT_SUPPORTED)
    _launch(driver, kernel, (grid_x, grid_y, grid_z, block_x, block_y, block_z), shared, stream, params)


@export(hip="hipLaunchKernel")
def by_symbol(
    driver: Driver, symbol: Address, grid: dim3, block: dim3, params: Address, shared: Size, stream: Address
) -> None:
    _launch(driver, kernel_by_symbol(driver, symbol), _shape(grid, block), shared, stream, params)


@export(hip="hipExtLaunchKernel")
def between_events(
    driver: Driver,
    symbol: Address,
    grid: dim3,
    block: dim3,
    params: Address,
    shared: Size,
    stream: Address,
    start: Address,
    stop: Address,
    flags: Int,
) -> None:
    require_flags(flags, 0)
    if start:
        record_event(driver, start, stream)
    by_symbol(driver, symbol, grid, block, params, shared, stream)
    if stop:
        record_event(driver, stop, stream)


@export(hip="hipLaunchCooperativeKernel")
def hip_cooperative(
    driver: Driver, symbol: Address, grid: dim3, block: dim3, params: Address, shared: Unsigned, stream: Address
) -> None:
    _launch(driver, kernel_by_symbol(driver, symbol), _shape(grid, block), shared, stream, params, cooperative=True)


@export(cuda="cuLaunchCooperativeKernel")
def cuda_cooperative(
    driver: Driver,
    handle: Address,
    grid_x: Unsigned,
    grid_y: Unsigned,
    grid_z: Unsigned,
    block_x: Unsigned,
    block_y: Unsigned,
    block_z: Unsigned,
    shared: Unsigned,
    stream: Address,
    params: Address,
) -> None:
    shape = grid_x, grid_y, grid_z, block_x, block_y, block_z
    _launch(driver, kernel_of(driver, handle), shape, shared, stream, params, cooperative=True)


@export(hip="hipLaunchKernelExC")
def hip_extended(driver: Driver, address: Address, symbol: Address, params: Address) -> None:
    require(address, "the configuration is NULL")
    config = hipLaunchConfig_t.from_address(address)
    given = config.attrs[: config.numAttrs]
    require(all(each.id == hipLaunchAttributeCooperative for each in given), "an attribute is not simulated")
    kernel, shape = kernel_by_symbol(driver, symbol), _shape(config.gridDim, config.blockDim)
    cooperative = any(each.value.cooperative for each in given)
    _launch(driver, kernel, shape, config.dynamicSmemBytes, config.stream or 0, params, cooperative=cooperative)


def _awaits_the_kernel_ahead(kernel: Kernel) -> bool:
    from_its_start = image(kernel.module.unit, "cuda").partition(f".entry {kernel.signature.name}(".encode())[2]
    return b"griddepcontrol.wait" in from_its_start.partition(b".entry ")[0]


@export(cuda="cuLaunchKernelEx")
def cuda_extended(driver: Driver, address: Address, handle: Address, params: Address, extra: Address) -> None:
    require(address and not extra, "no configuration, or arguments in `extra`")
    config = CUlaunchConfig.from_address(address)
    shape, cooperative = [getattr(config, name) for name, _ in SHAPE], False
    for each in config.attrs[: config.numAttrs]:
        if each.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION:
            size, *others = each.value.clusterDim
            fits = 0 < size <= _PORTABLE_CLUSTER and others == [1, 1] and shape[0] % size == 0
            require(fits, f"{shape[0]} blocks make no clusters of {size}", Status.INVALID_CLUSTER_SIZE)
        elif each.id == CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION:
            # The overlap is the driver's choice, and here there is none. So the kernel's code is read instead.
            require(_awaits_the_kernel_ahead(kernel_of(driver, handle)), "the kernel may start early, and never waits")
        else:
            require(each.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE, f"attribute {each.id} is not simulated")
            cooperative = bool(each.value.cooperative)
    kernel = kernel_of(driver, handle)
    _launch(driver, kernel, shape, config.sharedMemBytes, config.hStream or 0, params, cooperative=cooperative)


@export(hip="hipFuncGetAttributes")
def attributes(driver: Driver, out: Out64, symbol: Address) -> None:
    shared = kernel_by_symbol(driver, symbol).max_shared
    record = hipFuncAttributes(maxThreadsPerBlock=MAX_BLOCK, maxDynamicSharedSizeBytes=shared, numRegs=16)
    ctypes.memmove(out.address, bytes(record), ctypes.sizeof(record))


@export(hip="hipModuleOccupancyMaxActiveBlocksPerMultiprocessor", cuda="cuOccupancyMaxActiveBlocksPerMultiprocessor")
def resident_blocks(driver: Driver, out: Out32, handle: Address, threads: Int, shared: Size) -> None:
    driver.get(Kernel, handle)
    require(threads > 0, "a block has no threads")
    out.set(_resident(driver, threads, shared))


@export(hip="hipModuleOccupancyMaxPotentialBlockSize")
def best_block(driver: Driver, blocks: Out32, threads: Out32, handle: Address, shared: Size, limit: Int) -> None:
    driver.get(Kernel, handle)
    threads.set(size := min(limit or MAX_BLOCK, MAX_BLOCK))
    blocks.set(_resident(driver, size, shared) * driver.model.compute_units)


@export(cuda="cuOccupancyMaxPotentialBlockSize")
def cuda_best_block(
    driver: Driver, blocks: Out32, threads: Out32, handle: Address, shared_by_size: Address, shared: Size, limit: Int
) -> None:
    require(not shared_by_size, "a function for the shared memory is not simulated", Status.NOT_SUPPORTED)
    best_block(driver, blocks, threads, handle, shared, limit)
