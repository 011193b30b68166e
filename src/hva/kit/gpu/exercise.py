"""Short, verified uses of a GPU, which show that kernels run and can use a buffer."""

from msgspec.structs import replace

from hva.drivers.gpu.detect import cpu_runtime
from hva.kit.faults import drop, flip_bit
from hva.kit.gpu.buffers import Buffer
from hva.kit.gpu.fixture import Gpu
from hva.kit.patterns import POISON, Pattern
from hva.kit.trial import Trial
from hva.model.facts import CpuPlatform, GpuRuntime
from hva.model.units import KiB

KERNEL_FAULTS = [drop("launch"), flip_bit("launch")]

_FIRST_TAG = 1000


def expect_kernels_to_use(gpu: Gpu, *buffers: Buffer) -> None:
    """Has a kernel store to each buffer, and then one load from each. Two that share memory can't both pass."""
    with gpu.trial.scope():
        stream, copy = gpu.stream(), gpu.kernel("copy_words")
        patterns = [Pattern(_FIRST_TAG + index) for index in range(len(buffers))]
        others = [gpu.alloc(buffer.size, pattern) for buffer, pattern in zip(buffers, patterns, strict=True)]
        for buffer, other in zip(buffers, others, strict=True):
            stream.launch(copy, buffer, other, buffer.words)
        stream.wait()
        for index, (buffer, other, pattern) in enumerate(zip(buffers, others, patterns, strict=True)):
            buffer.expect(pattern, f"a kernel's stores to buffer {index}")
            other.fill(Pattern(0))
            stream.launch(copy, other, buffer, buffer.words)
            stream.wait()
            other.expect(pattern, f"a kernel's loads from buffer {index}")


def read_then_overwrite(gpu: Gpu, theirs: Buffer, by_kernel: bool) -> None:
    """Verifies `Pattern(1)` in the exporter's buffer, and then writes `Pattern(2)` there."""
    ours, stream = gpu.alloc(theirs.size), gpu.stream()

    def move(target: Buffer, source: Buffer) -> None:
        if by_kernel:
            stream.launch(gpu.kernel("copy_words"), target, source, source.words)
            stream.wait()
        else:
            gpu.copy(target, source)

    move(ours, theirs)
    ours.expect(Pattern(1), "what the importer read")
    if not by_kernel:  # A copy can fall one byte short, and two patterns can share that byte.
        theirs.fill(POISON)
    ours.fill(Pattern(2))
    move(theirs, ours)


def try_cpu(trial: Trial, platform: CpuPlatform) -> GpuRuntime | None:
    """Raises unless a kernel builds and runs: a runtime lists a CPU that its compiler doesn't know, too.

    The worker keeps the context and the module for its checks.
    """
    if runtime := cpu_runtime(platform):
        trial.facts = replace(trial.facts, runtime=runtime)
        gpu = Gpu(trial, 0)
        expect_kernels_to_use(gpu, gpu.alloc(4 * KiB))
    return runtime
