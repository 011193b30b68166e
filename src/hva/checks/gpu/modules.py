"""Code that is loaded at run time."""

import os
import tempfile
from functools import partial

from hva.drivers.gpu.hipcuda.driver import OUT
from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit, lie
from hva.kit.gpu import Gpu, Module, indices
from hva.kit.gpu.linked import of_library
from hva.kit.gpu.needs import hip_or_cuda, kernels, operation
from hva.kit.outcomes import expect_equal
from hva.kit.patterns import Pattern
from hva.model.units import KiB

CATEGORY = "gpu/module"
# The size of `module_words` in the kernels' source.
_GLOBAL_SIZE = 256 * 4


@check(
    "Module_Load_Launch_Lifecycle",
    category=CATEGORY,
    needs=[kernels],
    catches=[fail("module_load"), fail("module_function"), flip_bit("launch"), fail("module_unload")],
)
def loaded_module_runs_and_unloads(gpu: Gpu) -> None:
    """Plug-ins and generated collectives bring their kernels as code objects, long after start-up."""
    module = gpu.module() if gpu.api == "opencl" else _load_from_file(gpu)
    target, stream = gpu.alloc(gpu.size(4 * KiB)), gpu.stream()
    stream.launch(module.kernel("write_indices"), target, target.words, 5)
    stream.wait()
    target.expect(indices(target.words, 5))


def _load_from_file(gpu: Gpu) -> Module:
    return gpu.module(handle=gpu.context.get("module_load.file", OUT, _saved_image(gpu)))


def _saved_image(gpu: Gpu) -> bytes:
    """Saves the kernels' code, and returns the file's path."""
    file = tempfile.NamedTemporaryFile(prefix="hva-module-")  # noqa: SIM115
    # A driver may read the file late, so it outlives the module.
    gpu.trial.defer(file.close)
    file.write(gpu.image())
    file.flush()
    return os.fsencode(file.name)


@check(
    category=CATEGORY,
    needs=[hip_or_cuda, operation("library_unload"), kernels],
    catches=[fail("library_load.file"), fail("library_unload"), drop("launch", 1), flip_bit("launch", 2)],
)
def library_from_a_file_runs_and_loads_again(gpu: Gpu) -> None:
    """DeepEP compiles its kernels while a job runs, loads each file as a library, and unloads it when done."""
    context, path, target, stream = gpu.context, _saved_image(gpu), gpu.alloc(gpu.size(4 * KiB)), gpu.stream()
    for turn in (1, 2):
        with gpu.trial.scope():
            library = context.get("library_load.file", OUT, path, None, None, 0, None, None, 0)
            gpu.defer(partial(context.call, "library_unload", library))
            stream.launch(of_library(gpu, library, "write_indices"), target, target.words, turn << 24)
            stream.wait()
            target.expect(indices(target.words, turn << 24), f"a kernel from load {turn} of the library")


@check(
    "Module_GetGlobal_Resolve",
    category=CATEGORY,
    needs=[hip_or_cuda, kernels],
    catches=[lie("module_global"), drop("memcpy"), flip_bit("launch", 1), drop("launch", 2)],
)
def module_global_is_shared_with_its_kernels(gpu: Gpu) -> None:
    """The host fills a module's tables through their addresses, and its kernels read them by name."""
    module = gpu.module()
    address, size = gpu.context.get("module_global", OUT, OUT, module.handle, b"module_words")
    expect_equal(size, _GLOBAL_SIZE, "the global's size")
    variable, seen, stream = gpu.borrow(address, size), gpu.alloc(size), gpu.stream()
    gpu.copy(variable, gpu.pageable(size, Pattern(1)))
    variable.expect(Pattern(1), "the global, as the host wrote it")
    stream.launch(module.kernel("read_global"), seen)
    stream.launch(module.kernel("write_global"), gpu.alloc(size, Pattern(2)))
    stream.wait()
    seen.expect(Pattern(1), "what a kernel read from the global")
    variable.expect(Pattern(2), "the global, as a kernel wrote it")
