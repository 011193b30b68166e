"""The other users of a device: another run that holds its lock, or a process that keeps a GPU busy."""

from typing import Annotated

from msgspec import Meta, Struct

# The devices of a lock: a name that is the same for every user of the host, and the one that people read.
Devices = dict[str, str]


class Holder(Struct, frozen=True, kw_only=True):
    """The record that a process keeps beside the locks that it holds."""

    run: str
    pid: int
    purpose: str
    since: Annotated[float, Meta(ge=0, le=1e11)]
    devices: Devices
    # The device that it is waiting for.
    awaited: str | None = None
    # The owner of the record's file, whatever the record says.
    user: str = ""


class Grant(Struct, frozen=True):
    """The answer to a claim."""

    # Which device is not to be had yet, and who has it. None once the claim is met.
    held_by: str | None = None
    # The reason why some locks can't be used at all.
    trouble: str | None = None


class GpuProcess(Struct, frozen=True):
    pid: int
    memory: int | None = None


class GpuLoad(Struct, frozen=True, kw_only=True):
    """The load on one GPU. A field is None if the driver doesn't report it."""

    percent: int | None = None
    # Bytes in use.
    memory: int | None = None
    processes: tuple[GpuProcess, ...] = ()


class Occupancy(Struct, frozen=True):
    """The reason why each busy GPU of a host is busy, and the GPUs whose load can't be read, by ordinal."""

    busy: dict[int, str] = {}
    unknown: tuple[int, ...] = ()
