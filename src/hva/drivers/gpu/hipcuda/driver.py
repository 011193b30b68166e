"""HIP's or CUDA's library behind its table. Nothing here needs a context."""

import ctypes
import os
import uuid
from collections.abc import Callable, Sequence
from functools import cache, cached_property
from typing import Any

from hva.drivers.call_hooks import spared
from hva.drivers.gpu import libraries
from hva.drivers.gpu.hipcuda.effects import EFFECTS, lies
from hva.drivers.gpu.host import Host
from hva.drivers.gpu.tables import Constant, Function, Layout, Vendor, Version, declarations
from hva.drivers.table import Table
from hva.model.facts import RuntimeGpu

# Stands for a result among the arguments of `get`.
OUT = object()

_TEXT_SIZE = 256
# Variables that make launches block, or streams share a queue. Work that waits for a flag would then never get it.
_SERIALISING = (
    "CUDA_LAUNCH_BLOCKING",
    "CUDA_DEVICE_MAX_CONNECTIONS",
    "HIP_LAUNCH_BLOCKING",
    "AMD_SERIALIZE_KERNEL",
    "AMD_SERIALIZE_COPY",
)
# hva's kernels are PTX, which a driver refuses under these.
_WITHOUT_JIT = ("CUDA_DISABLE_PTX_JIT", "CUDA_DISABLE_JIT")


class Driver:
    def __init__(self, vendor: Vendor, address_of: Callable[[str], int | None], host: Host | None = None) -> None:
        declared = declarations(vendor)
        self.vendor = vendor
        self.address_of = address_of
        self.host = host or Host()
        self._constants = {each.key: each for each in declared if isinstance(each, Constant)}
        self.structs = {each.key: each.ctype for each in declared if isinstance(each, Layout)}
        self.table = Table(
            [each for each in declared if isinstance(each, Function)],
            address_of,
            error_name=self.error_name,
            injected_error=self["unknown_error"],
        )
        self.table.effects = lies(self.table, not_ready=self["not_ready"]) | EFFECTS

    def __getitem__(self, key: str) -> int:
        """Returns a constant's value."""
        return self._constants[key].value

    def knows(self, key: str) -> bool:
        """Tells whether this vendor has the constant, in the installed version."""
        return key in self._constants and self.version >= self._constants[key].since

    def offers(self, op: str) -> bool:
        """Tells whether programs built for the installed version call this form of an operation."""
        entry = self.table.entries.get(op)
        return isinstance(entry, Function) and entry.since <= self.version and self.table.has(op)

    def get(self, op: str, *args: Any, at: int | None = None) -> Any:
        """Makes a call in which each `OUT` is a pointer to a result. Returns that result, or a tuple of several."""
        return results_of(self.table, op, args, at)

    def error_name(self, code: int) -> str:
        with spared():
            if self.vendor == "hip":
                name = self.table.call("error_name", code)
            else:
                text = ctypes.c_char_p()
                self.table.attempt("error_name", code, ctypes.pointer(text))
                name = text.value
        return name.decode(errors="replace") if name else "an unknown error"

    @cached_property
    def release(self) -> tuple[int, ...]:
        """Returns HIP's major, minor and patch numbers, or CUDA's major and minor. Needs no GPU."""
        with spared():
            return self.decode_version(self.get("runtime_version" if self.vendor == "hip" else "driver_version", OUT))

    @property
    def version(self) -> Version:
        return self.release[0], self.release[1]

    def decode_version(self, number: int) -> tuple[int, ...]:
        if self.vendor == "hip":
            return number // 10_000_000, number // 100_000 % 100, number % 100_000
        return number // 1000, number % 1000 // 10

    def count_devices(self) -> int:
        """Starts the driver, which creates no context. A driver that finds no device has 0."""
        count = ctypes.c_int()
        # Some releases of hipInit report no device as another error; hipGetDeviceCount starts HIP as well.
        steps: list[tuple[str, Any]] = [("init", 0)] if self.vendor == "cuda" else []
        for op, argument in [*steps, ("device_count", ctypes.pointer(count))]:
            code = self.table.attempt(op, argument)
            if code == self["no_device"]:
                return 0
            if code:
                raise self.table.error(op, code, [argument])
        return count.value

    def device(self, ordinal: int) -> int:
        return int(self.get("device_get", OUT, ordinal))

    def attribute(self, key: str, ordinal: int) -> int:
        return int(self.get("device_attribute", OUT, self[key], self.device(ordinal)))

    def describe(self, ordinal: int) -> RuntimeGpu:
        device = self.device(ordinal)
        if self.vendor == "hip":
            properties = self.get("device_properties", OUT, ordinal)
            arch, identifier = properties.gcnArchName.decode(), _hip_uuid(bytes(properties.uuid))
        else:
            arch = f"sm_{self.attribute('capability_major', ordinal)}{self.attribute('capability_minor', ordinal)}"
            identifier = f"GPU-{uuid.UUID(bytes=bytes(self.get('device_uuid', OUT, device)))}"
        return RuntimeGpu(
            name=self._text("device_name", device),
            arch=arch,
            bdf=self._text("device_pci", device).lower(),
            uuid=identifier,
            memory=self.get("device_memory", OUT, device),
            exclusive=self.vendor == "cuda" and self.attribute("compute_mode", ordinal) == self["one_process_only"],
            gpudirect=bool(self.attribute("has_gpudirect", ordinal)) if self.vendor == "cuda" else None,
            dmabuf=bool(self.attribute("has_dmabuf", ordinal)) if self.vendor == "cuda" else None,
        )

    def _text(self, op: str, device: int) -> str:
        text = ctypes.create_string_buffer(_TEXT_SIZE)
        self.table.call(op, text, _TEXT_SIZE, device)
        return text.value.decode(errors="replace")


@cache
def load(backend: str) -> Driver:
    """Returns the process's one driver for `hip`, `cuda`, `sim-hip` or `sim-cuda`. Its first call loads the library."""
    vendor: Vendor = "hip" if backend.endswith("hip") else "cuda"
    for name in (*_SERIALISING, *_WITHOUT_JIT):
        os.environ.pop(name, None)
    if backend.startswith("sim-"):
        from hva.drivers.gpu.sim import address_of
        from hva.drivers.gpu.sim.host import SimulatedHost

        return Driver(vendor, address_of(vendor), SimulatedHost(vendor))
    return Driver(vendor, (libraries.hip() if vendor == "hip" else libraries.cuda()).address_of)


def results_of(table: Table, op: str, args: Sequence[Any], at: int | None = None) -> Any:
    kinds = table.entries[op].args
    results = {index: kinds[index]._type_() for index, arg in enumerate(args) if arg is OUT}
    filled = [ctypes.pointer(results[index]) if index in results else arg for index, arg in enumerate(args)]
    table.call(op, *filled, at=at)
    values = tuple(map(_plain, results.values()))
    return values[0] if len(values) == 1 else values


def _plain(result: Any) -> Any:
    if isinstance(result, ctypes.c_void_p):
        return result.value or 0
    return result if isinstance(result, ctypes.Structure | ctypes.Union) else result.value


def _hip_uuid(raw: bytes) -> str | None:
    """Decodes HIP's UUID, which is 16 hex digits as text. Returns None for a GPU that has no unique id."""
    text = raw.decode("ascii", errors="replace")
    return f"GPU-{text}" if set(text) <= set("0123456789abcdefABCDEF") else None
