"""Sizes for checks that hold many buffers at once."""

from hva.kit.gpu.fixture import (
    Gpu,
)
from hva.model.units import KiB, MiB, format_size

_LEAST = 4 * KiB


def fitting(gpu: Gpu, wanted: int, copies: int, least: int = 0) -> int:
    """Halves the size under `--max-bytes` until so many copies fit in half the free memory, but not below `least`."""
    size = asked = max(gpu.trial.size(wanted) // 4 * 4, least, 4)
    free = gpu.free_memory()
    while size * copies > free // 2 and size // 2 >= max(least, _LEAST):
        size = size // 8 * 4
    if size < asked:
        gpu.trial.note(f"scaled down to {format_size(size)}: GPU {gpu.ordinal} has {free // MiB} MiB free")
    return size
