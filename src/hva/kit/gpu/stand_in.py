"""Tries whether an OpenCL runtime for the CPU can stand in for a GPU."""

from msgspec.structs import replace

from hva.drivers.gpu.detect import cpu_runtime
from hva.kit.gpu.exercise import expect_kernels_to_use
from hva.kit.gpu.fixture import Gpu
from hva.kit.trial import Trial
from hva.model.facts import CpuPlatform, GpuRuntime
from hva.model.units import KiB


def try_cpu(trial: Trial, platform: CpuPlatform) -> GpuRuntime | None:
    """Raises unless a kernel builds and runs: a runtime lists a CPU that its compiler doesn't know, too.

    The worker keeps the context and the module for its checks.
    """
    if runtime := cpu_runtime(platform):
        trial.facts = replace(trial.facts, runtime=runtime)
        gpu = Gpu(trial, 0)
        expect_kernels_to_use(gpu, gpu.alloc(4 * KiB))
    return runtime
