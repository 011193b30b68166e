"""What host checks ask the live machine, because no file says it. None of it changes anything."""

import errno
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

from msgspec import Struct

from hva.drivers.errors import DriverError, LibraryError
from hva.drivers.memfd import memory_file
from hva.drivers.nvml import Nvml, read_nvml
from hva.drivers.tap import in_flight
from hva.drivers.verbs.tables import VERBS
from hva.kit.host.fixture import RUNTIME, Machine, Question
from hva.kit.trial import warm
from hva.kit.verbs.needs import takes_dmabuf
from hva.kit.verbs.port import listed_devices

_SHM = "/dev/shm"
# The rest of the kernel's log is none of our business, and stays out of snapshots.
_OF_INTEREST = re.compile(r"NVRM: Xid|amdgpu.*(uncorrectable|fatal error)|IO_PAGE_FAULT|DMAR: \[DMA", re.IGNORECASE)
_MOST_LINES = 1000


class SharedMemory(Struct, frozen=True):
    writable: bool
    free: int = 0


class Providers(Struct, frozen=True):
    devices: tuple[str, ...] = ()
    # What libibverbs printed, which is the only place where it says why it lists no more.
    warnings: str = ""
    library_error: str | None = None


class KernelLog(Struct, frozen=True):
    readable: bool
    lines: tuple[str, ...] = ()


def _shared_memory(machine: Machine) -> SharedMemory:
    if not os.access(_SHM, os.W_OK | os.X_OK):
        return SharedMemory(writable=False)
    space = os.statvfs(_SHM)
    # A tmpfs without a size limit reports no blocks at all.
    return SharedMemory(writable=True, free=space.f_bavail * space.f_frsize if space.f_blocks else 1 << 62)


def _providers(machine: Machine) -> Providers:
    if not machine.rails():
        return Providers()
    names: tuple[str, ...] = ()
    try:
        with _captured_stderr() as printed, suppress(DriverError), listed_devices() as devices:
            names = tuple(devices)
    except LibraryError as error:
        return Providers(library_error=str(error))
    return Providers(names, printed.decode(errors="replace"))


@contextmanager
def _captured_stderr() -> Iterator[bytearray]:
    """Holds, once the block has ended, what C code printed in it."""
    printed, saved, capture = bytearray(), os.dup(2), memory_file("stderr")
    os.dup2(capture, 2)
    try:
        yield printed
    finally:
        os.dup2(saved, 2)
        printed += os.pread(capture, 1 << 16, 0)
        os.close(saved)
        os.close(capture)


def _dmabuf_support(machine: Machine) -> dict[str, bool]:
    """By NIC. One that can't be opened is left out."""
    support = {}
    for name in {rail.nic.name for rail in machine.rails()}:
        with suppress(LibraryError, DriverError, KeyError), ExitStack() as opened:
            with listed_devices() as devices:
                context = VERBS.call("open_device", devices[name])
            opened.callback(VERBS.call, "close_device", context)
            domain = VERBS.call("alloc_pd", context)
            opened.callback(VERBS.call, "dealloc_pd", domain)
            support[name] = VERBS.has("reg_dmabuf_mr") and takes_dmabuf(domain)
    return support


def _kernel_log(machine: Machine) -> KernelLog:
    try:
        with in_flight("a read of /dev/kmsg"), ExitStack() as opened:
            descriptor = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
            opened.callback(os.close, descriptor)
            return read_kernel_log(descriptor)
    except OSError:
        return KernelLog(readable=False)


def read_kernel_log(descriptor: int) -> KernelLog:
    """Keeps the last lines that concern devices. Raises OSError."""
    lines = [line for line in _records(descriptor) if _OF_INTEREST.search(line)]
    return KernelLog(readable=True, lines=tuple(lines[-_MOST_LINES:]))


def _records(descriptor: int) -> Iterator[str]:
    """Each read gives one record: its header, a semicolon, its text, and lines of attributes."""
    while True:
        try:
            record = os.read(descriptor, 8192)
        except OSError as error:
            if error.errno == errno.EPIPE:  # The kernel has overwritten the next record.
                continue
            if error.errno == errno.EAGAIN:
                return
            raise
        if not record:
            return
        yield record.partition(b";")[2].partition(b"\n")[0].decode(errors="replace")


def _nvml(machine: Machine) -> Nvml:
    """Starting NVML can take seconds, so the checks share one reading."""
    addresses = tuple(gpu.bdf for gpu in machine.gpus("nvidia"))
    return warm(("nvml", addresses), lambda: read_nvml(addresses)) if addresses else Nvml()


SHARED_MEMORY = Question("shared-memory", SharedMemory, _shared_memory)
PROVIDERS = Question("providers", Providers, _providers)
DMABUF_SUPPORT = Question("dmabuf-support", dict[str, bool], _dmabuf_support)
KERNEL_LOG = Question("kernel-log", KernelLog, _kernel_log)
NVML = Question("nvml", Nvml, _nvml)
_ALL: tuple[Question[Any], ...] = (RUNTIME, SHARED_MEMORY, PROVIDERS, DMABUF_SUPPORT, KERNEL_LOG, NVML)
QUESTIONS = {question.name: question for question in _ALL}
