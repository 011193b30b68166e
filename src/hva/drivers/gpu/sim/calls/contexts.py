"""HIP's current device, CUDA's contexts, and their limits."""

import socket
from pathlib import Path

from hva.drivers.gpu.sim import variants
from hva.drivers.gpu.sim.calls.devices import attribute
from hva.drivers.gpu.sim.devices import Device
from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.library import Address, Int, Optional64, Out32, Out64, Size, Unsigned, export
from hva.drivers.gpu.sim.memory import round_up
from hva.drivers.gpu.sim.resources import Context
from hva.drivers.gpu.sim.status import RefusalError, Status, require, require_flags

CU_COMPUTEMODE_EXCLUSIVE_PROCESS = 3

CU_CTX_SYNC_MEMOPS = 0x80
CU_CTX_FLAGS_MASK = 0xFF

CU_LIMIT_STACK_SIZE = hipLimitStackSize = 0

_DEFAULT = 1024
_LARGEST = {"hip": (128 << 10) - 16, "cuda": 512 << 10}


attribute(lambda *_: CU_COMPUTEMODE_EXCLUSIVE_PROCESS * variants.has("exclusive-process"), cuda=("COMPUTE_MODE", 20))


class _Claims(dict[str, socket.socket]):
    """The names that this process has to itself."""


def is_first_to_claim(driver: Driver, name: str) -> bool:
    """Binds a name until the process ends, unless another has it. Those that work in one folder share a machine."""
    claims = driver.state(_Claims)
    if name not in claims:
        folder, claim = Path.cwd().stat(), socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0hva-sim-{folder.st_dev}-{folder.st_ino}-{name}")
        except OSError:
            claim.close()
            return False
        claims[name] = claim
    return True


def _claim(driver: Driver, device: Device) -> Device:
    if variants.has("exclusive-process") and not is_first_to_claim(driver, str(device.index)):
        raise RefusalError(Status.DEVICE_UNAVAILABLE, "another process has a context on the device")
    return device


def live_context(driver: Driver, handle: int) -> Context:
    context = driver.get(Context, handle, Status.INVALID_CONTEXT)
    require(context.references, "the context has been destroyed", Status.CONTEXT_IS_DESTROYED)
    return context


@export(hip="hipSetDevice")
def set_device(driver: Driver, ordinal: Int) -> None:
    driver.device(ordinal)
    driver.thread.ordinal = ordinal


@export(hip="hipGetDevice", cuda="cuCtxGetDevice")
def current_device(driver: Driver, out: Out32) -> None:
    out.set(driver.devices.index(driver.context().device))


@export(hip="hipDeviceSynchronize", cuda="cuCtxSynchronize")
def synchronize(driver: Driver) -> None:
    context = driver.context()
    driver.wait(context, driver.scheduler.queued_in(context))


@export(hip="hipDeviceReset")
def reset_current(driver: Driver) -> None:
    reset(driver, driver.thread.ordinal)


@export(cuda="cuDevicePrimaryCtxReset_v2")
def reset(driver: Driver, ordinal: Int) -> None:
    driver.reset(driver.primary(driver.device(ordinal)))


@export(cuda="cuDevicePrimaryCtxRetain")
def retain(driver: Driver, out: Out64, ordinal: Int) -> None:
    """Retains the primary context, without making it current."""
    context = driver.started(driver.primary(_claim(driver, driver.device(ordinal))))
    context.references += 1
    out.set(context.handle)


@export(cuda="cuDevicePrimaryCtxRelease_v2")
def release(driver: Driver, ordinal: Int) -> None:
    context = driver.primary(driver.device(ordinal))
    require(context.references, "the context is not retained", Status.INVALID_CONTEXT)
    context.references -= 1
    if not context.references:
        driver.reset(context)


@export(cuda="cuCtxSetCurrent")
def set_current(driver: Driver, handle: Address) -> None:
    """Replaces the top of the thread's stack; NULL pops it."""
    driver.thread.contexts[-1:] = [live_context(driver, handle)] if handle else []


@export(cuda="cuCtxGetCurrent")
def get_current(driver: Driver, out: Out64) -> None:
    out.set(driver.thread.contexts[-1].handle if driver.thread.contexts else 0)


@export(cuda="cuCtxPushCurrent_v2")
def push(driver: Driver, handle: Address) -> None:
    driver.thread.contexts.append(live_context(driver, handle))


@export(cuda="cuCtxPopCurrent_v2")
def pop(driver: Driver, out: Optional64) -> None:
    require(driver.thread.contexts, "this thread has no current context", Status.INVALID_CONTEXT)
    out.set(driver.thread.contexts.pop().handle)


@export(cuda="cuCtxCreate_v2")
def create(driver: Driver, out: Out64, flags: Unsigned, ordinal: Int) -> None:
    """Creates a context, and pushes it onto the thread's stack."""
    require_flags(flags, CU_CTX_FLAGS_MASK)
    context = driver.started(
        driver.add(Context(device=_claim(driver, driver.device(ordinal)), references=1, flags=flags))
    )
    driver.thread.contexts.append(context)
    out.set(context.handle)


@export(cuda="cuCtxCreate_v4")
def create_13(driver: Driver, out: Out64, parameters: Address, flags: Unsigned, ordinal: Int) -> None:
    require(not parameters, "a context's parameters are not simulated", Status.NOT_SUPPORTED)
    create(driver, out, flags, ordinal)


@export(cuda="cuCtxDestroy_v2")
def destroy(driver: Driver, handle: Address) -> None:
    context = live_context(driver, handle)
    require(context.owned_by_caller, "this is a primary context", Status.INVALID_CONTEXT)
    driver.reset(context)
    driver.remove(context)
    context.references = 0
    if driver.thread.contexts[-1:] == [context]:
        driver.thread.contexts.pop()


@export(cuda="cuCtxGetFlags")
def get_flags(driver: Driver, out: Out32) -> None:
    out.set(driver.context().flags)


@export(cuda="cuCtxSetFlags")
def set_flags(driver: Driver, flags: Unsigned) -> None:
    require_flags(flags, CU_CTX_FLAGS_MASK)
    driver.context().flags = flags


class _Stacks(dict[Context, int]):
    """The stack limits that have been set. Kernels run on the runner's own stacks, whatever these are."""


def _context(driver: Driver, limit: int) -> Context:
    require(limit == CU_LIMIT_STACK_SIZE, f"limit {limit} is not simulated", Status.UNSUPPORTED_LIMIT)
    return driver.context()


@export(hip="hipDeviceSetLimit", cuda="cuCtxSetLimit")
def set_limit(driver: Driver, limit: Int, size: Size) -> None:
    require(size <= _LARGEST[driver.api], f"no thread can have {size} B of stack")
    driver.state(_Stacks)[_context(driver, limit)] = round_up(size, 16)


@export(hip="hipDeviceGetLimit", cuda="cuCtxGetLimit")
def get_limit(driver: Driver, out: Out64, limit: Int) -> None:
    out.set(driver.state(_Stacks).get(_context(driver, limit), _DEFAULT))
