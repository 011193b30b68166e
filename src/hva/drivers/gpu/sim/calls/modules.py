"""Modules, fat binaries and libraries, with their kernels and globals. The code is always the runner's.

An image only says which unit it is. Each context loads a fat binary or a library as a module when it first uses it.
"""

import ctypes
import os
import struct
from dataclasses import dataclass, field
from pathlib import Path

from hva.drivers.gpu.kernels import Signature, module_globals, signatures, stamp, units
from hva.drivers.gpu.sim import variants
from hva.drivers.gpu.sim.calls.copies import hip_copy
from hva.drivers.gpu.sim.devices import MAX_BLOCK
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Int, Optional64, Out32, Out64, Size, Text, Unsigned, export
from hva.drivers.gpu.sim.memory import Region
from hva.drivers.gpu.sim.resources import Context, Resource
from hva.drivers.gpu.sim.runner import RUNNER
from hva.drivers.gpu.sim.status import RefusalError, Status, require

CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = HIP_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK = 0
CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = HIP_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES = 1
CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = hipFuncAttributeMaxDynamicSharedMemorySize = 8

_HIP_WRAPPER = (0x48495046, 1)
_BUNDLE = b"__CLANG_OFFLOAD_BUNDLE__"


@dataclass(eq=False, kw_only=True)
class Module(Resource):
    context: Context
    unit: str
    globals: dict[str, Region] = field(default_factory=dict)
    kernels: dict[str, "Kernel"] = field(default_factory=dict)


@dataclass(eq=False, kw_only=True)
class Kernel(Resource):
    context: Context
    module: Module
    signature: Signature
    max_shared: int
    owned_by_caller: bool = False


def unit_of(image: bytes) -> str:
    unit = next((unit for unit in units() if image.startswith(stamp(unit).encode())), None)
    if unit is None:
        raise RefusalError(Status.INVALID_IMAGE, "this is no image of a current kernel unit; is `make ptx` due?")
    return unit


def _require_that_nothing_waits(driver: Driver, context: Context) -> None:
    """Refuses to load code under waiting work: a real load, even of one kernel, may wait for the whole context."""
    why = "loading code could deadlock, because a kernel or a stream waits on memory"
    require(not driver.scheduler.waits_on_memory(context), why, Status.NOT_PERMITTED)


def load_image(driver: Driver, image: bytes) -> int:
    context = driver.context()
    _require_that_nothing_waits(driver, context)
    module = Module(context=context, unit=unit_of(image))
    for name in module_globals(module.unit):
        region = driver.allocate("device", len(RUNNER.module_global(name)), freed_by="unload")
        region.owned_by_caller = False
        ctypes.memset(region.address, 0, region.size)
        module.globals[name] = region
    return driver.add(module).handle


@export(hip="hipModuleLoadData", cuda="cuModuleLoadData")
def load(driver: Driver, out: Out64, image: Text) -> None:
    require(image is not None, "the image is NULL")
    out.set(load_image(driver, image or b""))


def _read_image(path: bytes | None) -> bytes:
    require(path is not None, "the path is NULL")
    try:
        return Path(os.fsdecode(path or b"")).read_bytes()
    except OSError as error:
        raise RefusalError(Status.FILE_NOT_FOUND, str(error)) from None


@export(hip="hipModuleLoad", cuda="cuModuleLoad")
def load_file(driver: Driver, out: Out64, path: Text) -> None:
    out.set(load_image(driver, _read_image(path)))


@export(hip="hipModuleUnload", cuda="cuModuleUnload")
def unload(driver: Driver, handle: Address) -> None:
    driver.context()
    module = driver.get(Module, handle)
    for resource in (module, *module.kernels.values(), *module.globals.values()):
        driver.remove(resource)


@export(hip="hipModuleGetFunction", cuda="cuModuleGetFunction")
def get_function(driver: Driver, out: Out64, handle: Address, text: Text) -> None:
    driver.context()
    out.set(kernel_named(driver, driver.get(Module, handle), (text or b"").decode(errors="replace")).handle)


def kernel_named(driver: Driver, module: Module, name: str) -> Kernel:
    require(name in signatures(module.unit), f"{module.unit} has no kernel {name}", Status.NOT_FOUND)
    if name not in module.kernels:
        _require_that_nothing_waits(driver, module.context)
        signature, limit = signatures(module.unit)[name], driver.model.shared_per_block
        kernel = Kernel(context=module.context, module=module, signature=signature, max_shared=limit)
        module.kernels[name] = driver.add(kernel)
    return module.kernels[name]


@export(hip="hipModuleGetGlobal", cuda="cuModuleGetGlobal_v2")
def get_global(driver: Driver, address: Optional64, size: Optional64, handle: Address, text: Text) -> None:
    driver.context()
    module, name = driver.get(Module, handle), (text or b"").decode(errors="replace")
    require(name in module.globals, f"{module.unit} has no global {name}", Status.NOT_FOUND)
    address.set(module.globals[name].address)
    size.set(module.globals[name].size)


@export(hip="hipFuncGetAttribute", cuda="cuFuncGetAttribute")
def get_attribute(driver: Driver, out: Out32, number: Int, handle: Address) -> None:
    answers = {
        CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: MAX_BLOCK,
        CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES: 0,
        CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES: driver.get(Kernel, handle).max_shared,
    }
    require(number in answers, f"attribute {number} is unknown")
    out.set(answers[number])


@export(hip="hipFuncSetAttribute", cuda="cuFuncSetAttribute")
def set_attribute(driver: Driver, handle: Address, number: Int, value: Int) -> None:
    kernel = driver.get(Kernel, handle)
    require(number == CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, f"attribute {number} can't be set")
    require(0 <= value <= driver.model.shared_opt_in, f"a block can't have {value} B of shared memory")
    kernel.max_shared = value


@dataclass(eq=False, kw_only=True)
class Binary(Resource):
    image: bytes
    modules: dict[Context, Module] = field(default_factory=dict)
    owned_by_caller: bool = False

    def module(self, driver: Driver) -> Module:
        context = driver.context()
        if context not in self.modules or self.modules[context].handle not in driver.resources:
            self.modules[context] = driver.get(Module, load_image(driver, self.image))
            self.modules[context].owned_by_caller = False
        return self.modules[context]


class Symbols(dict[int, tuple[Binary, str]]):
    """The binary and name of each host symbol, and of each kernel of a library."""


def _meaning(driver: Driver, symbol: int) -> tuple[Module, str]:
    if symbol not in driver.state(Symbols):
        raise RefusalError(Status.INVALID_HANDLE, f"{symbol:#x} is no symbol", hip=Status.INVALID_VALUE)
    binary, name = driver.state(Symbols)[symbol]
    return binary.module(driver), name


def kernel_by_symbol(driver: Driver, symbol: int) -> Kernel:
    return kernel_named(driver, *_meaning(driver, symbol))


def kernel_of(driver: Driver, handle: int) -> Kernel:
    """Returns the kernel for a handle that is either a symbol or a function."""
    return kernel_by_symbol(driver, handle) if handle in driver.state(Symbols) else driver.get(Kernel, handle)


@export(hip="__hipRegisterFatBinary")
def register_binary(driver: Driver, wrapper: Address) -> Address:
    magic, version, bundle = struct.unpack("<IIQ", ctypes.string_at(wrapper, 16))
    require((magic, version) == _HIP_WRAPPER and ctypes.string_at(bundle, len(_BUNDLE)) == _BUNDLE, "no fat binary")
    at, images = bundle + len(_BUNDLE) + 8, {}
    for _ in range(ctypes.c_uint64.from_address(at - 8).value):
        offset, size, length = (ctypes.c_uint64 * 3).from_address(at)
        images[ctypes.string_at(at + 24, length).decode()] = ctypes.string_at(bundle + offset, size)
        at += 24 + length
    target = f"hipv4-amdgcn-amd-amdhsa--{variants.amd_arch()}"
    image = next((code for name, code in images.items() if name.startswith(target)), b"")
    return driver.add(Binary(context=None, image=image)).handle


@export(hip="__hipRegisterFunction")
def register_kernel(
    driver: Driver,
    binary: Address,
    symbol: Address,
    on_host: Text,
    name: Text,
    limit: Unsigned,
    thread: Address,
    block: Address,
    block_size: Address,
    grid_size: Address,
    warp: Address,
) -> None:
    driver.state(Symbols)[symbol] = driver.get(Binary, binary), (name or b"").decode()


@export(hip="__hipRegisterVar")
def register_variable(
    driver: Driver,
    binary: Address,
    symbol: Address,
    name: Text,
    on_device: Text,
    external: Int,
    size: Size,
    constant: Int,
    is_global: Int,
) -> None:
    driver.state(Symbols)[symbol] = driver.get(Binary, binary), (name or b"").decode()


def _export_library_load(hip: str, cuda: str, *, from_file: bool) -> None:
    """Exports a way to load a library. One from memory stands for linked code, which nobody unloads."""

    @export(hip=hip, cuda=cuda)
    def load_library(
        driver: Driver,
        out: Out64,
        given: Text,
        jit_options: Address,
        jit_values: Address,
        jit_count: Unsigned,
        options: Address,
        values: Address,
        count: Unsigned,
    ) -> None:
        require(given, "the image or its path is NULL")
        require(not jit_count and not count, "options are not simulated", Status.NOT_SUPPORTED)
        image = _read_image(given) if from_file else given or b""
        out.set(driver.add(Binary(context=None, image=image, owned_by_caller=from_file)).handle)


_export_library_load("", "cuLibraryLoadData", from_file=False)
_export_library_load("hipLibraryLoadFromFile", "cuLibraryLoadFromFile", from_file=True)


@export(hip="hipLibraryUnload", cuda="cuLibraryUnload")
def unload_library(driver: Driver, handle: Address) -> None:
    """Ends the library, the handles of its kernels, and its module in every context."""
    binary, symbols = driver.get(Binary, handle), driver.state(Symbols)
    for symbol in [symbol for symbol, (owner, _) in symbols.items() if owner is binary]:
        del symbols[symbol]
        driver.remove(driver.get(Resource, symbol))
    for module in binary.modules.values():
        if module.handle in driver.resources:
            unload(driver, module.handle)
    driver.remove(binary)


@export(hip="hipLibraryGetKernel", cuda="cuLibraryGetKernel")
def library_kernel(driver: Driver, out: Out64, handle: Address, text: Text) -> None:
    """Looks a kernel up without loading it. Its first use in a context loads it."""
    binary, name = driver.get(Binary, handle), (text or b"").decode(errors="replace")
    unit = unit_of(binary.image)
    require(name in signatures(unit), f"{unit} has no kernel {name}", Status.NOT_FOUND)
    symbol = driver.add(Resource(context=None, owned_by_caller=False)).handle
    driver.state(Symbols)[symbol] = binary, name
    out.set(symbol)


@export(cuda="cuLibraryGetGlobal")
def library_global(driver: Driver, address: Optional64, size: Optional64, handle: Address, name: Text) -> None:
    get_global(driver, address, size, driver.get(Binary, handle).module(driver).handle, name)


@export(hip="hipGetFuncBySymbol", cuda="cuKernelGetFunction")
def function_by_symbol(driver: Driver, out: Out64, symbol: Address) -> None:
    out.set(kernel_by_symbol(driver, symbol).handle)


def _variable(driver: Driver, symbol: int, size: int, offset: int) -> int:
    module, name = _meaning(driver, symbol)
    require(name in module.globals and offset + size <= module.globals[name].size, f"the range is not within {name}")
    return module.globals[name].address + offset


@export(hip="hipGetSymbolAddress")
def symbol_address(driver: Driver, out: Out64, symbol: Address) -> None:
    out.set(_variable(driver, symbol, 0, 0))


@export(hip="hipMemcpyToSymbol")
def copy_to_symbol(driver: Driver, symbol: Address, source: Address, size: Size, offset: Size, kind: Int) -> None:
    hip_copy(driver, _variable(driver, symbol, size, offset), source, size, kind)


@export(hip="hipMemcpyFromSymbol")
def copy_from_symbol(driver: Driver, target: Address, symbol: Address, size: Size, offset: Size, kind: Int) -> None:
    hip_copy(driver, target, _variable(driver, symbol, size, offset), size, kind)
