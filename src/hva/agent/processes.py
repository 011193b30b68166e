"""Forks processes, collects what they print, and makes sure that none outlives us."""

import ctypes
import os
import resource
import select
import signal
import sys
import time
import traceback
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path

from hva.agent.loop import Loop
from hva.model.units import KiB

# How long a process may take to die of SIGKILL before we go on without it. One inside a hung driver never does.
DEATH_WAIT_S = 3.0

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl


def fork(main: Callable[[], object], *, output: int, keep: Collection[int] = ()) -> int:
    """Runs `main` in a child that leads its own process group, prints to `output`, and inherits only `keep`."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    if pid := os.fork():
        with suppress(OSError):  # Both sides do it, so that it holds whichever runs first.
            os.setpgid(pid, pid)
        return pid
    code = 70
    try:
        os.setpgid(0, 0)
        _forget_parent(output, keep)
        main()
        code = 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _forget_parent(output: int, keep: Collection[int]) -> None:
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGCHLD):
        signal.signal(number, signal.SIG_DFL)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(output, 1)
    os.dup2(output, 2)
    for descriptor in open_descriptors() - {0, 1, 2, *keep}:
        os.close(descriptor)
    sys.stdout, sys.stderr = (os.fdopen(n, "w", 1, "utf-8", "backslashreplace", closefd=False) for n in (1, 2))


def open_descriptors() -> set[int]:
    # The listing includes the descriptor that made it, which is gone by the second look.
    return {int(link.name) for link in list(Path("/proc/self/fd").iterdir()) if link.is_symlink()}


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant whose own parent ends, so that a daemon can't slip away."""
    _prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def end_with_parent() -> None:
    """Has the kernel send this process SIGTERM once its parent has gone, however that ended."""
    _prctl(_PR_SET_PDEATHSIG, *map(ctypes.c_ulong, (signal.SIGTERM, 0, 0, 0)))


def allow_descriptors(count: int) -> int:
    """Raises the limit on open files if it is below `count`, as far as it may, and returns it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft < count:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft := min(count, hard), hard))
    return soft


def own_limits() -> dict[str, int]:
    """Returns the finite soft limits that can stop hva itself, by the flag of `ulimit`."""
    kinds = {
        "-v": resource.RLIMIT_AS,
        "-d": resource.RLIMIT_DATA,
        "-f": resource.RLIMIT_FSIZE,
        "-n": resource.RLIMIT_NOFILE,
        "-u": resource.RLIMIT_NPROC,
        "-t": resource.RLIMIT_CPU,
    }
    limits = {flag: resource.getrlimit(kind)[0] for flag, kind in kinds.items()}
    if os.getuid() == 0:  # The kernel doesn't hold root to it.
        del limits["-u"]
    return {flag: limit for flag, limit in limits.items() if limit != resource.RLIM_INFINITY}


def signal_group(leader: int, number: signal.Signals) -> None:
    """Signals a child, and the group that it leads."""
    try:
        os.killpg(leader, number)
    except OSError:  # It leads no group.
        with suppress(OSError):
            os.kill(leader, number)


def reap() -> dict[int, int]:
    """Returns the exit code of each child that has ended, or minus the number of its signal."""
    ended = {}
    with suppress(ChildProcessError):
        while (child := os.waitpid(-1, os.WNOHANG))[0]:
            ended[child[0]] = os.waitstatus_to_exitcode(child[1])
    return ended


def kill_children(spare: Collection[int] = ()) -> bool:
    """Sends SIGKILL to this process's children. Returns whether there were any."""
    doomed = [pid for pid in _children() if pid not in spare]
    for pid in doomed:
        signal_group(pid, signal.SIGKILL)
    return bool(doomed)


def end_descendants(grace_s: float = 0) -> None:
    """Kills all descendants of a process that adopts orphans. Its children first get `grace_s` to end."""
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGCHLD])
    _reap_while(_children, grace_s)
    # The deepest first: a scheduler may kill us too at any moment, and can't find a process whose parent has died.
    for pid in _descendants(os.getpid()):
        signal_group(pid, signal.SIGKILL)
    _reap_while(kill_children, DEATH_WAIT_S)


def _descendants(ancestor: int) -> list[int]:
    """Lists the descendants, each before its parent."""
    found = [ancestor]
    for pid in found:
        with suppress(OSError):
            found += map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())
    return found[:0:-1]


def _reap_while(any_left: Callable[[], object], limit_s: float) -> None:
    deadline = time.monotonic() + limit_s
    reap()
    while any_left() and signal.sigtimedwait([signal.SIGCHLD], max(deadline - time.monotonic(), 0)):
        reap()


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    try:
        return f"died of {signal.Signals(-code).name}"
    except ValueError:
        return f"died of signal {-code}"


def _children() -> list[int]:
    me = os.getpid()
    with suppress(OSError):
        return [int(pid) for pid in Path(f"/proc/{me}/task/{me}/children").read_text().split()]
    children = []  # That file is a kernel option.
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            if int(stat.read_bytes().rpartition(b")")[2].split()[1]) == me:
                children.append(int(stat.parent.name))
    return children


_KEPT_AT_EACH_END = 8 * KiB
_PIPE_SIZE = 64 * KiB


class Capture:
    """Drains a pipe, keeping the start and the end of a flood. The other process writes to `sink`."""

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._source, self.sink = os.pipe()
        self._kept = bytearray()
        self._dropped = 0
        os.set_blocking(self._source, False)
        loop.watch(self._source, select.POLLIN, self._read)

    def take(self) -> str:
        """Returns what was printed since the last call."""
        self._read()
        if self._dropped:
            self._kept[_KEPT_AT_EACH_END:_KEPT_AT_EACH_END] = f"\n[{self._dropped} bytes left out]\n".encode()
        text = self._kept.decode(errors="replace")
        self._kept.clear()
        self._dropped = 0
        return text

    def close(self) -> None:
        if self._source >= 0:
            self._loop.watch(self._source, select.POLLIN, None)
            os.close(self._source)
            self._source = -1

    def _read(self) -> None:
        if self._source < 0:
            return
        try:
            data = os.read(self._source, 16 * _PIPE_SIZE)
        except BlockingIOError:
            return
        if not data:
            self.close()
        self._kept += data
        if (excess := len(self._kept) - 2 * _KEPT_AT_EACH_END) > 0:
            del self._kept[_KEPT_AT_EACH_END : _KEPT_AT_EACH_END + excess]
            self._dropped += excess
