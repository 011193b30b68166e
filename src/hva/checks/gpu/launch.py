"""Kernel launches with dynamic shared memory."""

import ctypes
from array import array

from hva.drivers.call_hooks import falls_back
from hva.drivers.gpu.hipcuda.context import Context
from hva.drivers.gpu.hipcuda.driver import OUT
from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit, lie
from hva.kit.gpu import Gpu, Kernel
from hva.kit.gpu.needs import hip_or_cuda, kernels, runs_on
from hva.kit.patterns import Pattern, render
from hva.model.units import KiB, format_size

CATEGORY = "gpu/launch"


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
    """AMD GPUs have nothing more to opt in to, and HIP may refuse the question."""
    limit, driver = ctypes.c_int(), context.driver
    args = ctypes.pointer(limit), driver["shared_per_block_opt_in"], driver.device(context.ordinal)
    with falls_back("HIP has nothing to opt in to" if context.api == "hip" else ""):
        code = context.attempt("device_attribute", *args)
    if code and context.api != "hip":
        raise context.table.error("device_attribute", code, args)
    return 0 if code else limit.value


def _expect_tiles_reversed(gpu: Gpu, kernel: Kernel, shared: int) -> None:
    """Every word passes through shared memory, from one thread to another. The last tile is short if it can be."""
    size, tile = max(shared, gpu.size(4 * shared + 12)), shared // 4
    source, target, stream = gpu.alloc(size, Pattern(1)), gpu.alloc(size), gpu.stream()
    stream.launch(kernel, target, source, source.words, tile, blocks=2, shared=shared)
    stream.wait()
    words = array("I", render(Pattern(1), size))
    target.expect(b"".join(words[start : start + tile][::-1].tobytes() for start in range(0, len(words), tile)))
