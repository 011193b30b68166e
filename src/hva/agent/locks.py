"""The lock of each device on this host: `flock` on a file, so that it dies with its holder and needs no root.

Anyone can put anything into the folder. So no link is followed, nothing but a regular file is used, and no file is
written unless we have just made it: a lock's file stays empty, and each holder keeps a record of its own beside it.
"""

import errno
import fcntl
import os
import stat
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import msgspec
from msgspec.structs import replace

from hva.machine.system import user_name
from hva.model.messages import Claim, JobResult
from hva.model.occupancy import Devices, Grant, Holder
from hva.model.result import Result
from hva.model.units import KiB, format_duration

_RECORD = ".holder"
_RECORD_LIMIT = 64 * KiB


class DeviceLocks:
    """The locks that this process holds. They last until `close`, or until it ends."""

    def __init__(self) -> None:
        self._folder: int | None = None
        self._locks = ExitStack()
        self._record = ExitStack()
        self._devices: Devices = {}
        self._published: Holder | None = None
        self._since = time.time()

    def take(self, claim: Claim) -> Grant:
        """Takes locks, in the order of their names, up to the first that another run holds. It never waits.

        What it has taken it keeps, for a later call to go on from.
        """
        try:
            return self._take(claim, self._open(claim.folder))
        except OSError as error:
            return Grant(trouble=f"{claim.folder}: {error.strerror}")

    def answer(self, job: int, claim: Claim) -> JobResult:
        return JobResult(job, Result("pass"), msgspec.msgpack.encode(self.take(claim)))

    def close(self) -> None:
        self._record.close()
        self._locks.close()

    def _take(self, claim: Claim, folder: int) -> Grant:
        holders = _live_holders(folder, sweep=True)
        ours = {key for holder in holders if holder.run in (claim.run, *claim.inherited) for key in holder.devices}
        awaited = trouble = None
        for key in sorted(claim.devices.keys() - ours - self._devices.keys()):
            try:
                self._lock(folder, f"{key}.lock")
                self._devices[key] = claim.devices[key]
            except BlockingIOError:
                awaited = key
                break
            except OSError as error:
                trouble = f"{claim.folder}/{key}.lock: {error.strerror}"
        with suppress(OSError):  # A full disk costs the holder its name, not its locks.
            self._publish(folder, claim, claim.devices[awaited] if awaited else None)
        if awaited is None:
            return Grant(trouble=trouble)
        holder = next((_describe(each) for each in holders if awaited in each.devices), "a process with no record")
        return Grant(f"{claim.devices[awaited]} is held by {holder}", trouble)

    def _open(self, path: str) -> int:
        if self._folder is None:
            with _exact_modes(), suppress(FileExistsError):
                os.mkdir(path, 0o1777)  # noqa: PTH102
            self._folder = _open_folder(path)
            self._locks.callback(os.close, self._folder)
            with suppress(OSError):  # systemd-tmpfiles leaves a locked folder alone.
                fcntl.flock(self._folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return self._folder

    def _lock(self, folder: int, name: str) -> None:
        # In a sticky folder the kernel may refuse O_CREAT on another user's file, so making and opening are apart.
        with suppress(FileExistsError):
            os.close(_create(folder, name))
        with _regular_file(folder, name) as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._locks.callback(os.close, os.dup(file))  # The lock lasts as long as any copy does.

    def _publish(self, folder: int, claim: Claim, awaited: str | None) -> None:
        """Names a record once it is whole and locked, so that one which isn't locked is a dead process's."""
        holder = Holder(
            run=claim.run,
            pid=os.getpid(),
            purpose=claim.purpose,
            since=self._since,
            devices=dict(self._devices),
            awaited=awaited,
        )
        if holder == self._published or not (self._devices or awaited):
            return
        draft = os.urandom(8).hex()
        with ExitStack() as stack:
            file = _create(folder, draft)
            stack.callback(os.close, file)
            stack.callback(_remove, folder, draft)
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            os.write(file, msgspec.json.encode(holder))
            os.rename(draft, draft + _RECORD, src_dir_fd=folder, dst_dir_fd=folder)
            stack.callback(_remove, folder, draft + _RECORD)
            self._record.close()
            self._record, self._published = stack.pop_all(), holder


def holders_in(path: str) -> list[Holder]:
    """Lists who holds or awaits a lock, oldest first. It takes no lock, so no run waits for it. Raises OSError."""
    try:
        folder = _open_folder(path)
    except FileNotFoundError:
        return []
    try:
        return _live_holders(folder, sweep=False)
    finally:
        os.close(folder)


def _describe(holder: Holder) -> str:
    return f"{holder.user} (pid {holder.pid}, for {format_duration(time.time() - holder.since)}): {holder.purpose}"


def _live_holders(folder: int, *, sweep: bool) -> list[Holder]:
    holders = []
    for name in (name for name in os.listdir(folder) if name.endswith(_RECORD)):
        with suppress(OSError, ValueError, RecursionError), _regular_file(folder, name) as file:
            if _is_locked(file):
                holder = msgspec.json.decode(os.read(file, _RECORD_LIMIT), type=Holder)
                holders.append(replace(holder, user=user_name(os.fstat(file).st_uid)))
            elif sweep:
                _remove(folder, name)
    return sorted(holders, key=lambda holder: holder.since)


def _is_locked(file: int) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def _open_folder(path: str) -> int:
    # With a slash at its end, a link would be followed.
    return os.open(os.path.normpath(path), os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)


@contextmanager
def _regular_file(folder: int, name: str) -> Iterator[int]:
    """Opens a lock file to read. That is all `flock` needs, so every user can lock a file that one user owns."""
    file = os.open(name, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
    try:
        if not stat.S_ISREG(os.fstat(file).st_mode):
            raise OSError(errno.EINVAL, "Not a regular file")
        yield file
    finally:
        os.close(file)


def _create(folder: int, name: str) -> int:
    with _exact_modes():
        return os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o444, dir_fd=folder)


def _remove(folder: int, name: str) -> None:
    with suppress(OSError):
        os.unlink(name, dir_fd=folder)


@contextmanager
def _exact_modes() -> Iterator[None]:
    """Clears the umask. A chmod afterwards would leave a moment in which another user is refused the lock."""
    umask = os.umask(0)
    try:
        yield
    finally:
        os.umask(umask)
