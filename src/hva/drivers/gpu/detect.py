"""Chooses a host's back end, finds its version and its devices or why it has none, and opens a device."""

import ctypes
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from hva.drivers.errors import DriverError, LibraryError
from hva.drivers.gpu import libraries, opencl
from hva.drivers.gpu.backend import Backend
from hva.drivers.gpu.effects import data_effects
from hva.drivers.gpu.hipcuda.context import Context
from hva.drivers.gpu.hipcuda.driver import Driver, load
from hva.drivers.gpu.opencl.devices import cache_problem, require_linker
from hva.machine.gpus import likely_api
from hva.machine.masks import hides_all, masks_for
from hva.model.facts import CpuPlatform, GpuRuntime, RuntimeGpu
from hva.model.settings import Backend as BackendName
from hva.model.spec import Unmet
from hva.model.topology import PciGpu, Topology

_NATIVE: dict[str, BackendName] = {"nvidia": "cuda", "amd": "hip"}
_OLDEST = {"hip": ("ROCm", 6), "cuda": ("CUDA", 12)}


class Rocm(NamedTuple):
    version: str | None = None
    path: str | None = None
    source: str = "none"


@dataclass(frozen=True)
class _Attempt:
    backend: BackendName
    devices: tuple[RuntimeGpu, ...] = ()
    # The reason why there are no devices.
    failure: str = ""
    # The driver counts a GPU, whether or not it can be used.
    saw_gpu: bool = False
    # The library can't be loaded, or is too old for hva, which says nothing of the devices.
    no_library: bool = False
    # The name of the driver's error.
    error: str = ""

    def broken(self, reason: str = "") -> Unmet:
        return Unmet("broken", reason or self.failure, for_us_alone=self.no_library, error=self.error)


def detect(backend: BackendName | None, allow_cpu: bool, topology: Topology) -> GpuRuntime:
    """Chooses the back end and lists its devices, with no context. `backend` is the operator's choice, if any."""
    if backend in ("sim-hip", "sim-cuda"):
        simulated = _try(backend)
        return _runtime(simulated, None if simulated.devices else simulated.broken())
    if topology.gpus:
        # There is no second choice of back end: it would hide a broken stack.
        return _on_machine_with_gpus(backend or likely_api(topology), allow_cpu, topology)
    return _on_machine_without_gpus(backend)


def cpu_runtime(platform: CpuPlatform) -> GpuRuntime | None:
    """Lists the platform's CPU devices; None if there is no such platform. Raises LibraryError and DriverError."""
    if not opencl.has_platform(platform):
        return None
    if not (devices := opencl.list_devices(platform)):
        raise LibraryError(cache_problem() or "an OpenCL platform lists no CPU device")
    require_linker(platform)
    return replace(_runtime(_Attempt("opencl", devices)), cpu=True, cpu_platform=platform, no_gpu=True)


def _on_machine_with_gpus(backend: BackendName, allow_cpu: bool, topology: Topology) -> GpuRuntime:
    attempt = _try(backend)
    if attempt.devices:
        return _runtime(attempt)
    served = [gpu for gpu in topology.gpus if backend in (_NATIVE.get(gpu.vendor), "opencl")]
    obstacles = [gpu.withheld_by or _hiding_mask(_masks(gpu, backend, topology)) for gpu in served]
    if served and all(obstacles):
        causes = " and ".join(dict.fromkeys(filter(None, obstacles)))
        return _runtime(attempt, Unmet("withheld", f"every GPU ({len(served)}) is withheld by {causes}"))
    usable = [gpu for gpu, held_by in zip(served, obstacles, strict=True) if not held_by] or topology.gpus
    clauses = [f"the machine has {_name(usable)}, but {attempt.failure}"]
    clauses += [f"{name} is {value!r}" for name, value in _masks(usable[0], backend, topology).items()]
    if unbound := [gpu.bdf for gpu in usable if gpu.driver is None]:
        clauses.append(f"no kernel driver is bound to {', '.join(unbound)}")
    if any(gpu.mig for gpu in usable):
        clauses.append("MIG mode is on, and may have no instance")
    if allow_cpu:
        clauses.append("--allow-cpu is only for a machine with no GPU")
    return _runtime(attempt, attempt.broken("; ".join(clauses)))


def _on_machine_without_gpus(backend: BackendName | None) -> GpuRuntime:
    """Asks the drivers all the same: a sandbox can hide the PCI bus and still pass a GPU through."""
    candidates: tuple[BackendName, ...] = (backend,) if backend else ("cuda", "hip", "opencl")
    for candidate in candidates:
        attempt = _try(candidate)
        if attempt.saw_gpu:
            return _runtime(attempt, None if attempt.devices else attempt.broken())
    # With --backend opencl, the other drivers have not been asked yet.
    no_gpu = backend is None or (backend == "opencl" and not any(_try(other).saw_gpu for other in _NATIVE.values()))
    hint = "; --allow-cpu lets its CPU stand in" if no_gpu else ""
    if backend:
        reason = f"--backend {backend} doesn't work here: {attempt.failure}{hint}"
        return replace(_runtime(attempt, Unmet("broken", reason, for_us_alone=True)), no_gpu=no_gpu)
    runtime = GpuRuntime(problem=Unmet("hardware", f"this machine has no GPU{hint}"), no_gpu=True)
    return _with_rocm(runtime, find_rocm(load("hip")))


def _try(backend: BackendName) -> _Attempt:
    if backend == "opencl":
        return _try_opencl()
    driver, count, name = load(backend), 0, ""
    try:
        count = driver.count_devices()
        failure = _too_old(driver) or ("" if count else f"{driver.vendor.upper()} finds no device")
        if not failure:
            return _Attempt(backend, tuple(map(driver.describe, range(count))), saw_gpu=True)
    except LibraryError as error:
        return _Attempt(backend, failure=str(error), saw_gpu=count > 0, no_library=True)
    except DriverError as error:
        failure, name = str(error), error.name
    too_old = _too_old(driver)
    return _Attempt(backend, failure=too_old or failure, saw_gpu=count > 0, no_library=bool(too_old), error=name)


def _try_opencl() -> _Attempt:
    try:
        devices = opencl.list_devices(None)
    except (LibraryError, DriverError) as error:
        return _Attempt("opencl", failure=str(error), no_library=isinstance(error, LibraryError))
    return _Attempt("opencl", devices, "" if devices else "OpenCL finds no GPU", saw_gpu=bool(devices))


def _version(driver: Driver) -> tuple[int, int] | None:
    try:
        return driver.version
    except (LibraryError, DriverError):
        return None


def _too_old(driver: Driver) -> str:
    version, (product, oldest) = _version(driver), _OLDEST[driver.vendor]
    if version is None or version[0] >= oldest:
        return ""
    return f"{product} {version[0]}.{version[1]} is too old: hva needs {product} {oldest} or later"


def _runtime(attempt: _Attempt, problem: Unmet | None = None) -> GpuRuntime:
    runtime = GpuRuntime(backend=attempt.backend, devices=attempt.devices, problem=problem)
    if attempt.backend == "opencl":
        return _with_rocm(runtime, find_rocm(None))
    driver = load(attempt.backend)
    version = _version(driver)
    text = f"{version[0]}.{version[1]}" if version else None
    if attempt.backend == "sim-hip":
        return _with_rocm(runtime, Rocm(text, None, "hip_runtime"))
    return _with_rocm(runtime, find_rocm(driver)) if driver.vendor == "hip" else replace(runtime, cuda_version=text)


def _with_rocm(runtime: GpuRuntime, rocm: Rocm) -> GpuRuntime:
    return replace(runtime, rocm_version=rocm.version, rocm_path=rocm.path, rocm_version_source=rocm.source)


def _masks(gpu: PciGpu, backend: BackendName, topology: Topology) -> dict[str, str]:
    return {name: topology.environ[name] for name in masks_for(gpu.vendor, backend, topology.environ)}


def _hiding_mask(masks: dict[str, str]) -> str | None:
    return next((f"{name}={value!r}" for name, value in masks.items() if hides_all(value)), None)


def _name(gpus: Sequence[PciGpu]) -> str:
    first = f"{gpus[0].vendor} {gpus[0].bdf}"
    return f"a GPU ({first})" if len(gpus) == 1 else f"{len(gpus)} GPUs ({first}, ...)"


def connect(runtime: GpuRuntime, ordinal: int) -> Backend:
    """Creates a context. Raises LibraryError and DriverError."""
    if runtime.backend is None or not 0 <= ordinal < len(runtime.devices):
        raise ValueError(f"there is no GPU {ordinal}: the back end lists {len(runtime.devices)}")
    backend: Backend
    if runtime.backend == "opencl":
        backend = opencl.open_backend(ordinal, runtime.cpu_platform if runtime.cpu else None)
    else:
        backend = Context(load(runtime.backend), ordinal)
    backend.table.effects = {**data_effects(), **backend.table.effects}
    return backend


def find_rocm(hip: Driver | None) -> Rocm:
    """Returns ROCm's version and path. The loaded runtime's own tree comes first: a machine may have several."""
    tree, reported = _loaded_runtime(hip) if hip else (None, None)
    return (
        _from_tree(tree, "runtime_info")
        or _from_tree(os.environ.get("ROCM_PATH"), "rocm_path")
        or (Rocm(reported, tree, "hip_runtime") if reported else None)
        or _from_tree(str(libraries.DEFAULT_ROCM), "opt_rocm")
        or Rocm()
    )


def _loaded_runtime(hip: Driver) -> tuple[str | None, str | None]:
    """Returns the tree that the library was loaded from, and the version that it reports."""
    try:
        version = ".".join(map(str, hip.release))
    except (LibraryError, DriverError):
        return None, None
    file = _file_at(hip.address_of("hipRuntimeGetVersion"))
    return str(file.parent.parent) if file else None, version


def _file_at(address: int | None) -> Path | None:
    # A Dl_info is four pointers, and the first is the file's name.
    info = (ctypes.c_char_p * 4)()
    found = ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), info)
    return Path(os.fsdecode(info[0])).resolve() if found and info[0] else None


def _from_tree(tree: str | None, source: str) -> Rocm | None:
    if not tree:
        return None
    try:
        text = Path(tree, ".info", "version").read_text(errors="replace")
    except OSError:
        return None
    version = re.match(r"\s*(\d+(?:\.\d+)+)", text)
    return Rocm(version[1], tree, source) if version else None
