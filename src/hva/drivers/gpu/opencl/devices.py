"""Finds an OpenCL loader and its devices, and explains the failures for which PoCL gives no reason."""

import os
import re
import shutil
import uuid
from ctypes import byref, c_ubyte, c_uint32, c_uint64, c_void_p
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from hva.drivers.errors import LibraryError
from hva.drivers.gpu.opencl import api
from hva.drivers.gpu.opencl.api import ask, ask_text
from hva.drivers.library import Library
from hva.drivers.table import Table
from hva.model.facts import CpuPlatform, RuntimeGpu

_OVERRIDE = "HVA_OPENCL_LIBRARY"


@dataclass(frozen=True)
class Device:
    table: Table
    platform: int
    handle: int

    def text(self, question: int) -> str:
        return ask_text(self.table, "device_properties", self.handle, question)

    def number(self, question: int) -> int:
        """Queries a property whose type has 64 bits."""
        return int(ask(self.table, "device_properties", self.handle, question, c_uint64()).value)

    def identity(self) -> RuntimeGpu:
        extensions = self.text(api.CL_DEVICE_EXTENSIONS).split()
        return RuntimeGpu(
            name=self.text(api.CL_DEVICE_NAME),
            bdf=self._bdf() if "cl_khr_pci_bus_info" in extensions else None,
            uuid=self._uuid() if "cl_khr_device_uuid" in extensions else None,
            memory=self.number(api.CL_DEVICE_GLOBAL_MEM_SIZE),
        )

    def shares_memory(self) -> bool:
        """Tells whether the device has fine-grained SVM, which the host and kernels both use without mapping."""
        if re.match(r"OpenCL 1\.", self.text(api.CL_DEVICE_VERSION)):
            return False
        return bool(self.number(api.CL_DEVICE_SVM_CAPABILITIES) & api.CL_DEVICE_SVM_FINE_GRAIN_BUFFER)

    def _bdf(self) -> str:
        at = ask(self.table, "device_properties", self.handle, api.CL_DEVICE_PCI_BUS_INFO_KHR, api.PciBusInfo())
        return f"{at.pci_domain:04x}:{at.pci_bus:02x}:{at.pci_device:02x}.{at.pci_function:x}"

    def _uuid(self) -> str:
        raw = ask(self.table, "device_properties", self.handle, api.CL_DEVICE_UUID_KHR, (c_ubyte * 16)())
        return str(uuid.UUID(bytes=bytes(raw)))


def list_devices(cpu: CpuPlatform | None) -> tuple[RuntimeGpu, ...]:
    """Lists the GPUs, or else that platform's CPU devices. Raises LibraryError and DriverError."""
    return tuple(device.identity() for device in find_devices(cpu))


def has_platform(cpu: CpuPlatform) -> bool:
    """Tells whether the platform exists; False if there is no loader. Raises LibraryError and DriverError."""
    if cpu.bundled and not _bundled_loaders():
        return False
    try:
        return cpu.index < len(_handles(_loader(cpu.bundled), "platforms"))
    except LibraryError:
        if os.environ.get(_OVERRIDE):
            raise
        return False


@cache
def find_devices(cpu: CpuPlatform | None) -> tuple[Device, ...]:
    table = _loader(bool(cpu and cpu.bundled))
    platforms = _handles(table, "platforms")
    if cpu:
        return tuple(_devices(table, platforms[cpu.index : cpu.index + 1], api.CL_DEVICE_TYPE_CPU))
    found: list[Device] = []
    for platform in platforms:
        devices = _devices(table, [platform], api.CL_DEVICE_TYPE_GPU)
        # Two drivers may offer one GPU. And a simulator claims to be every kind of device, but is no GPU.
        known = {device.identity().bdf for device in found} - {None}
        real = [device for device in devices if not device.number(api.CL_DEVICE_TYPE) & api.CL_DEVICE_TYPE_CPU]
        found += [device for device in real if device.identity().bdf not in known]
    return tuple(found)


def _devices(table: Table, platforms: list[int], kind: int) -> list[Device]:
    return [Device(table, each, handle) for each in platforms for handle in _handles(table, "devices", each, kind)]


def _handles(table: Table, op: str, *of: int) -> list[int]:
    count = c_uint32()
    code = table.attempt(op, *of, 0, None, byref(count))
    if code not in (0, api.Error.CL_PLATFORM_NOT_FOUND_KHR, api.Error.CL_DEVICE_NOT_FOUND):
        raise table.error(op, code, of)
    if code or not count.value:
        return []
    handles = (c_void_p * count.value)()
    table.call(op, *of, count.value, handles, None)
    return list(handles)


@cache
def _loader(bundled: bool) -> Table:
    """Binds the system's loader, which knows the GPUs' drivers, or pyopencl's, which also knows its own PoCL."""
    return api.bind(Library([*(_bundled_loaders() if bundled else ()), "libOpenCL.so.1"], _OVERRIDE).address_of)


def _bundled_loaders() -> list[str]:
    """Finds the loader in pyopencl's wheel, and does for it what importing the package would."""
    package = find_spec("pyopencl")
    if package is None or package.origin is None or os.environ.get(_OVERRIDE):
        return []
    home = Path(package.origin).parent
    os.environ["PYOPENCL_HOME"] = str(home)
    for pocl in home.glob(".libs/libpocl*"):
        # The loader asks for it by its bare name, which finds it only if it is loaded already.
        Library([str(pocl)], _OVERRIDE).address_of("clIcdGetPlatformIDsKHR")
    return [str(file) for file in home.glob(".libs/libOpenCL*")]


def cache_problem() -> str:
    """Returns why PoCL can't create or write its cache folder; empty if it can."""
    home = os.environ.get("XDG_CACHE_HOME") or os.environ.get("HOME", "/tmp") + "/.cache"
    cache = Path(os.environ.get("POCL_CACHE_DIR") or f"{home}/pocl").absolute()
    nearest = next(folder for folder in (cache, *cache.parents) if os.access(folder, os.F_OK))
    writable = nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)
    return "" if writable else f"PoCL can't write its cache, {cache}; set POCL_CACHE_DIR"


def require_linker(platform: CpuPlatform) -> None:
    """Raises LibraryError if the platform could not run a kernel."""
    if "pocl" in find_devices(platform)[0].text(api.CL_DEVICE_VERSION).lower() and not shutil.which("ld"):
        raise LibraryError("PoCL links kernels with `ld`, which is not on PATH; install binutils and libc6-dev")
