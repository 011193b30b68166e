"""The names and locations of the vendors' GPU libraries."""

import os
from functools import cache
from pathlib import Path

from hva.drivers.library import Library

DEFAULT_ROCM = Path("/opt/rocm")


@cache
def hip() -> Library:
    # ROCm 5 comes last, and only so that we can say that it is too old.
    return Library(
        [*in_rocm("libamdhip64.so", "libamdhip64.so.7", "libamdhip64.so.6"), "libamdhip64.so.5"], "HVA_HIP_LIBRARY"
    )


@cache
def hsa() -> Library:
    return Library(in_rocm("libhsa-runtime64.so.1"), "HVA_HSA_LIBRARY")


@cache
def cuda() -> Library:
    # The name without a version may be the toolkit's stub.
    return Library(["libcuda.so.1"], "HVA_CUDA_LIBRARY")


def in_rocm(*names: str) -> list[str]:
    """Adds ROCm's paths after the bare names. The loader's own search comes first, as it does for jobs."""
    tree = Path(os.environ.get("ROCM_PATH") or DEFAULT_ROCM)
    return [*names, *(str(tree / "lib" / name) for name in names)]


def unmask_stand_in(no_gpu: bool) -> None:
    """Machines with no GPU often have a mask that hides all. It is not meant for the simulator that stands in."""
    if no_gpu:
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
