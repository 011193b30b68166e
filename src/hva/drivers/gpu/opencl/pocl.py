"""What PoCL needs of the machine. Without it PoCL lists no device, or aborts, and doesn't say why."""

import os
import shutil
from pathlib import Path

from hva.drivers.errors import LibraryError
from hva.drivers.gpu.opencl import api
from hva.drivers.gpu.opencl.devices import find_devices
from hva.model.facts import CpuPlatform


def cache_problem() -> str:
    """Empty if PoCL can make its folder, or write to it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("HOME", "/tmp") + "/.cache"
    cache = Path(os.environ.get("POCL_CACHE_DIR") or f"{home}/pocl").absolute()
    nearest = next(folder for folder in (cache, *cache.parents) if os.access(folder, os.F_OK))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    return "" if writable else f"PoCL can't write its cache, {cache}; set POCL_CACHE_DIR"


def require_linker(platform: CpuPlatform) -> None:
    """Raises LibraryError if the platform could not run a kernel."""
    if "pocl" in find_devices(platform)[0].text(api.CL_DEVICE_VERSION).lower() and not shutil.which("ld"):
        raise LibraryError("PoCL links kernels with `ld`, which is not on PATH; install binutils and libc6-dev")
