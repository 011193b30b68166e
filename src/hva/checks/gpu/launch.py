"""Kernel launches: with shared memory, by symbol, with events or attributes, and cooperative ones."""

import ctypes
import os
import time
from array import array

from hva.drivers.call_hooks import CALL_HOOKS, falls_back
from hva.drivers.errors import DriverError
from hva.drivers.gpu.hipcuda.context import Context
from hva.drivers.gpu.hipcuda.driver import OUT
from hva.drivers.gpu.hipcuda.launches import FatBinary
from hva.drivers.gpu.kernels import ptx_target
from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit, lie, reorder
from hva.kit.gpu import Buffer, Gpu, Kernel, Stream, indices
from hva.kit.gpu.linked import between_events, binary, cooperative, linked, resolved, with_attributes
from hva.kit.gpu.needs import advertises, capability, hip_or_cuda, kernels, operation, runs_on
from hva.kit.meter import Meter
from hva.kit.needs import lacks_by_design, lacks_software, need
from hva.kit.outcomes import Mismatch, expect_equal
from hva.kit.patterns import POISON, ZEROS, Pattern, render
from hva.model.spec import KnownBug, Unmet
from hva.model.units import KiB, MiB, format_size

CATEGORY = "gpu/launch"
_NEEDS = [hip_or_cuda, kernels]
_COOPERATES = advertises("can_cooperate", "cooperative launches")
# A look at device memory takes some hundred nanoseconds, so a block waits a few seconds for the others.
_POLLS = 1 << 23
# That is some tens of milliseconds.
_LOOKS_FOR_THE_NEXT = 1 << 16
# CUDA's names for the two `griddepcontrol` instructions. No table sees a call that a kernel makes.
_IN_THE_KERNELS = ("cudaTriggerProgrammaticLaunchCompletion", "cudaGridDependencySynchronize")
_HIP_QUEUES, _MOST_QUEUES, _RECLAIM_S = "4", 60, 0.05
# The size of `module_words`, the words that `descend` keeps in each frame, and a bound on all of that frame.
_VARIABLE_SIZE, _FRAME_WORDS, _FRAME_SIZE = 256 * 4, 64, 512


@check(
    "Kernel_Launch_DynShared_LastError",
    category=CATEGORY,
    needs=[kernels],
    catches=[drop("launch"), flip_bit("launch"), fail("launch"), fail("last_error", 2).where(runs_on("hip"))],
)
def launch_with_shared_memory_leaves_no_error(gpu: Gpu) -> None:
    """Collective kernels keep their work lists in dynamic shared memory, and the launcher trusts the last error."""
    kernel = gpu.kernel("reverse_tiles")
    if gpu.api == "hip":
        # Reading clears what an earlier check's deliberate refusal left behind. CUDA's driver keeps no last error.
        with falls_back("whatever error it holds is an earlier check's"):
            gpu.context.attempt("last_error")
    _expect_tiles_reversed(gpu, kernel, gpu.size(1 * KiB))
    if gpu.api == "hip":
        gpu.context.call("last_error")


@check(
    "Launch_DynShared_FuncAttr",
    category=CATEGORY,
    needs=[hip_or_cuda, kernels],
    catches=[flip_bit("launch"), fail("function_set_attribute"), lie("function_attribute")],
)
def kernel_gets_the_shared_memory_it_opts_in_to(gpu: Gpu) -> None:
    """NCCL's kernels take more shared memory than a launch gets by default, and ask for it function by function."""
    context, kernel = gpu.context, gpu.module().kernel("reverse_tiles")
    shared = gpu.size(max(gpu.limits.shared_per_block, _opt_in_limit(context)))
    context.call("function_set_attribute", kernel.handle, context.driver["set_max_dynamic_shared"], shared)
    granted = context.get("function_attribute", OUT, context.driver["get_max_dynamic_shared"], kernel.handle)
    assert granted >= shared, f"the kernel asked for {shared} bytes of shared memory and may use {granted}"
    _expect_tiles_reversed(gpu, kernel, shared)
    gpu.trial.note(f"{format_size(shared)} a block")


def _opt_in_limit(context: Context) -> int:
    """Returns the most shared memory that a kernel can opt in to, or 0: HIP has none, and may refuse the query."""
    limit, driver = ctypes.c_int(), context.driver
    args = ctypes.pointer(limit), driver["shared_per_block_opt_in"], driver.device(context.ordinal)
    with falls_back("HIP has nothing to opt in to" if context.api == "hip" else ""):
        code = context.attempt("device_attribute", *args)
    if code and context.api != "hip":
        raise context.table.error("device_attribute", code, args)
    return 0 if code else limit.value


def _expect_tiles_reversed(gpu: Gpu, kernel: Kernel, shared: int) -> None:
    """Passes every word through shared memory, from one thread to another. The last tile is short if it can be."""
    size, tile = max(shared, gpu.size(4 * shared + 12)), shared // 4
    source, target, stream = gpu.alloc(size, Pattern(1)), gpu.alloc(size), gpu.stream()
    stream.launch(kernel, target, source, source.words, tile, blocks=2, shared=shared)
    stream.wait()
    words = array("I", render(Pattern(1), size))
    target.expect(b"".join(words[start : start + tile][::-1].tobytes() for start in range(0, len(words), tile)))


def _expect_indices(gpu: Gpu, kernel: Kernel, what: str, blocks: int = 0, threads: int = 0) -> None:
    target, stream = gpu.alloc(gpu.size(16 * KiB)), gpu.stream()
    stream.launch(kernel, target, target.words, 3, blocks=blocks, threads=threads)
    stream.wait()
    target.expect(indices(target.words, 3), what)


@check(
    "Kernel_LaunchVariants_Smoke",
    category=CATEGORY,
    needs=[kernels],
    catches=[
        drop("launch", 1),
        flip_bit("launch", 1),
        drop("launch", 2).where(hip_or_cuda),
        flip_bit("launch", 2).where(hip_or_cuda),
    ],
)
def loaded_and_linked_kernels_both_run(gpu: Gpu) -> None:
    """A collective library's own kernels are linked into it, and a plug-in's are loaded while it runs."""
    _expect_indices(gpu, gpu.kernel("write_indices"), "a loaded kernel")
    if gpu.api == "opencl":
        gpu.trial.note("loaded only: OpenCL links no kernels in")
    else:
        _expect_indices(gpu, linked(gpu, "write_indices"), "a linked kernel")


@check(
    "GetFuncBySymbol_Resolve",
    category=CATEGORY,
    needs=[*_NEEDS, operation("symbol_function")],
    catches=[lie("symbol_function"), flip_bit("launch"), lie("function_attributes").where(runs_on("hip"))],
)
def symbol_leads_to_its_function(gpu: Gpu) -> None:
    """NCCL turns a kernel's symbol into a function, to launch it through the driver with attributes."""
    context, symbol = gpu.context, linked(gpu, "write_indices")
    function = resolved(gpu, symbol)
    assert function.handle, "the symbol's function is NULL"
    assert function.handle != resolved(gpu, linked(gpu, "empty")).handle, "two symbols lead to one function"
    if gpu.api == "hip":
        largest = context.get("function_attribute", OUT, context.driver["function_max_block"], function.handle)
        by_symbol = context.get("function_attributes", OUT, symbol.handle).maxThreadsPerBlock
        expect_equal(by_symbol, largest, "the largest block, asked for by symbol")
    _expect_indices(gpu, function, "the symbol's function")


@check(category=CATEGORY, needs=[runs_on("hip"), kernels], catches=[drop("launch", 1), drop("stream_wait_event")])
def launch_records_its_own_event(gpu: Gpu) -> None:
    """RCCL has the launch itself record the event that the user's other streams wait for."""
    size, producer, consumer, done = gpu.size(4 * KiB), gpu.stream(), gpu.stream(), gpu.event()
    data, seen, copy = gpu.alloc(size), gpu.alloc(size), gpu.kernel("copy_words")
    write = between_events(gpu, linked(gpu, "write_indices"), 0, done.handle)
    producer.pause()
    producer.launch(write, data, data.words, 1)
    consumer.wait_for(done)
    consumer.launch(copy, seen, data, data.words)
    consumer.wait()
    seen.expect(indices(seen.words, 1), "what another stream read behind the launch's event")
    producer.wait()
    data.expect(indices(data.words, 1), "what the launch wrote")


class _GridBarriers:
    """Launches whose blocks all wait for each other, each with poisoned output of its own."""

    def __init__(self, gpu: Gpu, launches: int) -> None:
        self._blocks = min(gpu.limits.compute_units, max(2, gpu.size(1 * MiB) // KiB))
        self._out, self._slots = (gpu.alloc(4 * self._blocks * launches) for _ in range(2))
        self._arrived, self._launched = gpu.alloc(4 * launches, ZEROS), 0

    def launch(self, stream: Stream, kernel: Kernel) -> None:
        size, number = 4 * self._blocks, self._launched
        out, slots = (buffer.part(number * size, size) for buffer in (self._out, self._slots))
        arrived = self._arrived.part(4 * number, 4)
        stream.launch(kernel, out, slots, arrived, number << 16, _POLLS, blocks=self._blocks, threads=64)
        self._launched += 1

    def expect(self) -> None:
        """Verifies that each block got its neighbour's number."""
        passed = (indices(self._blocks - 1, (n << 16) + 1) + indices(1, n << 16) for n in range(self._launched))
        self._out.expect(b"".join(passed), "what blocks that run side by side passed each other")


def _expect_refusal(gpu: Gpu, kernel: Kernel, blocks: int, what: str, code: int | None = None) -> None:
    """Verifies that the launch is refused, which shows that the driver has read the attribute."""
    stream, driver = gpu.stream(), gpu.context.driver
    try:
        stream.launch(kernel, blocks=blocks)
    except DriverError as error:
        by_the_launch = error.call == driver.table.entries["launch.extended"].symbol
        if not by_the_launch or error.code == driver["unknown_error"] or code not in (None, error.code):
            raise
    else:
        raise Mismatch(f"{what} was accepted")


@check(
    "LaunchKernelEx_ClusterAttrs",
    category=CATEGORY,
    needs=[*_NEEDS, _COOPERATES, operation("launch.extended")],
    catches=[drop("launch", 1), drop("launch", 2), flip_bit("launch", 1)],
)
def launch_attributes_take_effect(gpu: Gpu) -> None:
    """NCCL groups its channels into clusters of blocks through the attributes of an extended launch."""
    context, stream, barriers, empty = gpu.context, gpu.stream(), _GridBarriers(gpu, 1), linked(gpu, "empty")
    barriers.launch(stream, with_attributes(gpu, linked(gpu, "meet_and_pass_on", "launches"), launch_cooperative=[1]))
    stream.wait()
    barriers.expect()
    together, too_many = with_attributes(gpu, empty, launch_cooperative=[1]), 1024 * gpu.limits.compute_units
    _expect_refusal(gpu, together, too_many, "a cooperative grid that can't fit", context.driver["grid_too_large"])
    if not capability(gpu, "can_cluster"):
        gpu.trial.note("cooperative only: the device has no clusters")
        return
    clustered = with_attributes(gpu, linked(gpu, "write_indices"), launch_cluster=[4, 1, 1])
    _expect_indices(gpu, clustered, "clusters of 4 blocks", blocks=16)
    _expect_refusal(gpu, with_attributes(gpu, empty, launch_cluster=[4, 1, 1]), 6, "a grid of one and a half clusters")


@need("gpu.dependent_launch", after=[runs_on("cuda")])
def _launches_early(gpu: Gpu) -> Unmet | None:
    recent = 10 * gpu.context.attribute("capability_major") >= ptx_target("dependent").sm
    return None if recent else lacks_by_design("programmatic dependent launch needs sm_90 or later")


@check(category=CATEGORY, needs=[_launches_early], catches=[reorder("launch", 1), drop("launch", 1), drop("launch", 2)])
def kernel_that_starts_early_waits_for_the_one_ahead(gpu: Gpu) -> None:
    """DeepEP starts a kernel before the dispatch ahead of it has ended, and has it wait there for the tokens."""
    size, state, stream = gpu.size(4 * KiB), gpu.alloc(8, ZEROS), gpu.stream()
    data, seen = gpu.alloc(size), gpu.alloc(size)
    write, copy = (linked(gpu, name, "dependent") for name in ("write_after_release", "copy_after_wait"))
    resolved(gpu, copy)  # Loading it later could wait for the first kernel.
    stream.launch(write, data, data.words, 1, state, _LOOKS_FOR_THE_NEXT, blocks=1)
    stream.launch(with_attributes(gpu, copy, launch_early=[1]), seen, data, data.words, state, blocks=1)
    stream.wait()
    CALL_HOOKS.calls.update(_IN_THE_KERNELS)
    seen.expect(indices(seen.words, 1), "what the second kernel read after its wait")
    data.expect(indices(data.words, 1), "what the first kernel wrote")
    if not any(state.part(4, 4).read()):
        gpu.trial.note("the driver chose not to overlap the two kernels")


def _hardware_queues(gpu: Gpu) -> int | None:
    text = os.environ.get("GPU_MAX_HW_QUEUES", _HIP_QUEUES) if gpu.api == "hip" else _HIP_QUEUES
    return int(text) if text.isascii() and text.isdigit() and 0 < int(text) <= _MOST_QUEUES else None


@need("gpu.hardware_queues")
def _queues_can_be_outnumbered(gpu: Gpu) -> Unmet | None:
    return None if _hardware_queues(gpu) else lacks_software(f"GPU_MAX_HW_QUEUES is not from 1 to {_MOST_QUEUES}")


@check(
    "Launch_Cooperative_AfterQueueReclaim",
    category=CATEGORY,
    timeout_s=60,
    needs=[*_NEEDS, _COOPERATES, _queues_can_be_outnumbered],
    catches=[drop("launch.cooperative", 3), flip_bit("launch.cooperative", 2)],
    known_bugs=[KnownBug("ROCM-29369", "hipLaunchCooperativeKernel")],
)
def cooperative_launch_works_on_a_stream_that_was_idle(gpu: Gpu, meter: Meter) -> None:
    """With more streams than hardware queues, HIP takes an idle stream's queue away, as happens between two steps."""
    streams = [gpu.stream() for _ in range((_hardware_queues(gpu) or 0) + 4)]
    ordinary, kernel = linked(gpu, "write_indices"), cooperative(gpu, linked(gpu, "meet_and_pass_on", "launches"))
    for cycle in range(gpu.rounds(4, 64 * KiB)):
        barriers, marks = _GridBarriers(gpu, 2 * len(streams)), gpu.alloc(4 * len(streams))
        for number, stream in enumerate(streams):
            stream.launch(ordinary, marks.part(4 * number, 4), 1, number)
        if gpu.api == "hip":
            time.sleep(_RECLAIM_S)
        streams[cycle].wait()
        for stream in (*streams, *streams):
            with meter.once("launch.cooperative_after_reclaim", "launch.cooperative"):
                barriers.launch(stream, kernel)
        for stream in streams:
            stream.wait()
        marks.expect(indices(len(streams)), "what each stream wrote before it was idle")
        barriers.expect()


@check(
    "Occupancy_Query",
    category="gpu/libsurface",
    needs=_NEEDS,
    catches=[lie("occupancy_block"), lie("occupancy_resident"), drop("launch")],
)
def suggested_block_fits_and_runs(gpu: Gpu) -> None:
    """Kernels whose blocks wait for each other are sized by what the driver says fits at once."""
    context, kernel = gpu.context, gpu.kernel("write_indices")
    no_callback = [None] if gpu.api == "cuda" else []
    blocks, threads = context.get("occupancy_block", OUT, OUT, kernel.handle, *no_callback, 0, 0)
    assert blocks > 0, "the suggested grid is empty"
    assert 0 < threads <= gpu.limits.max_block, f"{threads} threads are suggested, of at most {gpu.limits.max_block}"
    resident, room = (
        context.get("occupancy_resident", OUT, kernel.handle, threads, 0),
        context.attribute("threads_per_unit"),
    )
    # An AMD compute unit may be one half of what holds a block.
    assert 0 < resident * threads <= 2 * room, f"{resident} blocks of {threads} are said to fit where {room} threads do"
    _expect_indices(gpu, kernel, f"blocks of {threads} threads", threads=threads)
    gpu.trial.note(f"{resident} blocks of {threads} threads to a compute unit")


@check(
    "Memcpy_Symbol",
    category="gpu/libsurface",
    needs=_NEEDS,
    catches=[drop("memcpy", 1), drop("memcpy", 2), flip_bit("launch", 1), drop("launch", 2)],
)
def linked_variable_is_shared_with_its_kernels(gpu: Gpu) -> None:
    """RCCL's host code reaches the tables that are linked in beside its kernels by their symbols."""
    sent, returned = gpu.pageable(_VARIABLE_SIZE, Pattern(1)), gpu.pageable(_VARIABLE_SIZE)
    seen, answer, stream = gpu.alloc(_VARIABLE_SIZE), gpu.alloc(_VARIABLE_SIZE, Pattern(2)), gpu.stream()
    _copy_symbol(gpu, sent, to_device=True)
    stream.launch(linked(gpu, "read_global"), seen)
    stream.launch(linked(gpu, "write_global"), answer)
    stream.wait()
    _copy_symbol(gpu, returned, to_device=False)
    seen.expect(Pattern(1), "what a kernel read from the variable")
    returned.expect(Pattern(2), "what a kernel wrote to the variable")


def _copy_symbol(gpu: Gpu, host: Buffer, to_device: bool) -> None:
    """Copies to or from the variable. CUDA's runtime asks the driver for its address, and makes an ordinary copy."""
    context, unit = gpu.context, binary(gpu)
    if not isinstance(unit, FatBinary):
        variable = _variable(gpu)
        gpu.copy(*((variable, host) if to_device else (host, variable)))
        return
    symbol = unit.variable("module_words", host.size)
    if to_device:
        context.call("memcpy.to_symbol", symbol, host.address, host.size, 0, context.driver["h2d"])
        context.stream_wait(0)
    else:
        context.call("memcpy.from_symbol", host.address, symbol, host.size, 0, context.driver["d2h"])


def _variable(gpu: Gpu) -> Buffer:
    context, unit = gpu.context, binary(gpu)
    if not isinstance(unit, FatBinary):
        return gpu.borrow(*context.get("symbol_address", OUT, OUT, unit.handle, b"module_words"))
    return gpu.borrow(context.get("symbol_address", OUT, unit.variable("module_words", _VARIABLE_SIZE)), _VARIABLE_SIZE)


@check(category="gpu/libsurface", needs=_NEEDS, catches=[lie("symbol_address"), drop("memcpy_async"), drop("launch")])
def symbol_leads_to_its_variable(gpu: Gpu) -> None:
    """NVSHMEM asks for the address of its kernels' state, and copies each update there."""
    variable, seen, stream = _variable(gpu), gpu.alloc(_VARIABLE_SIZE), gpu.stream()
    variable.fill(POISON)
    stream.copy(variable, gpu.pinned(_VARIABLE_SIZE, Pattern(1)))
    stream.launch(linked(gpu, "read_global"), seen)
    stream.wait()
    seen.expect(Pattern(1), "what a kernel read from the variable, by its name")


@check(
    "DeviceSetLimit_StackSize",
    category="gpu/device",
    needs=_NEEDS,
    catches=[drop("limit_set", 1), fail("limit_set", 1), flip_bit("launch")],
)
def kernel_gets_the_stack_that_was_set(gpu: Gpu) -> None:
    """RCCL's kernels call through function pointers, so their stack is whatever this limit says."""
    context, key, kernel = gpu.context, gpu.context.driver["stack_size"], gpu.kernel("sum_on_the_stack", "launches")
    target, stream, original = gpu.alloc(256), gpu.stream(), context.get("limit_get", OUT, key)
    # The driver sets a stack aside for every thread that the device can hold.
    affordable = gpu.free_memory() // 4 // (gpu.limits.compute_units * context.attribute("threads_per_unit"))
    wanted = gpu.size(32 * KiB)
    limit = max(2 * _FRAME_SIZE, min(wanted, affordable) // _FRAME_SIZE * _FRAME_SIZE)
    gpu.defer(lambda: context.call("limit_set", key, original))
    context.call("limit_set", key, limit)
    assert (granted := context.get("limit_get", OUT, key)) >= limit, f"a stack of {limit} bytes became {granted}"
    depth = limit // _FRAME_SIZE - 1
    stream.launch(kernel, target, target.words, depth, _FRAME_WORDS, blocks=1, threads=target.words)
    stream.wait()
    sums = (_FRAME_WORDS * sum(range(index, index + depth)) for index in range(target.words))
    target.expect(array("I", sums).tobytes(), f"sums from {depth} calls deep")
    gpu.trial.note(f"{format_size(limit)} a thread" + (", as the GPU is too full for more" if limit < wanted else ""))
