"""Digests many files, in several processes where that pays."""

import multiprocessing
import os
import signal
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from functools import cache
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import msgspec

from hva.agent.processes import end_with_parent
from hva.history.digest import Digest, Digester
from hva.history.folders import read_json_object
from hva.model.errors import UsageError
from hva.model.inventory import HostInventory
from hva.model.units import MiB

# Less than this is read sooner than processes start.
_WORTH_PROCESSES = 64 * MiB
# One process takes in all digests, and keeps up with no more readers.
_MOST_READERS = 4
# A larger report is a fleet's. Sending its digest costs as much as making it, and each reader would hold a whole file.
_LARGEST = 8 * MiB
_BATCH = 16 * MiB
_GZIP_RATIO = 30

_Batch = list[Digest | UsageError]


def digests_of(paths: Sequence[str]) -> Iterator[Digest | UsageError]:
    """Yields, in their order, each file's digest or why it has none."""
    sizes, done = list(map(_size_of, paths)), 0
    largest = max([1, *sizes])
    readers = min(len(os.sched_getaffinity(0)), _MOST_READERS)
    if readers > 1 and largest <= _LARGEST and sum(sizes) >= _WORTH_PROCESSES:
        # A container may forbid processes or semaphores, and a reader may be killed. The rest is then read here.
        with suppress(OSError, NotImplementedError, BrokenProcessPool):
            for batch in _in_processes(paths, readers, max(_BATCH // largest, 1)):
                yield from batch
                done += len(batch)
    digester = Digester()
    yield from (_digest(digester, path) for path in paths[done:])


def _in_processes(paths: Sequence[str], readers: int, step: int) -> Iterator[_Batch]:
    """Reads only a little ahead, so that digests don't pile up."""
    ahead: deque[Future[_Batch]] = deque()
    with ProcessPoolExecutor(readers, multiprocessing.get_context("fork"), _become_reader) as pool:
        for start in range(0, len(paths), step):
            ahead.append(pool.submit(_read_batch, paths[start : start + step]))
            if len(ahead) > readers + 1:
                yield ahead.popleft().result()
        yield from (each.result() for each in ahead)


def _become_reader() -> None:
    end_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # Pickle is slow with structs.
    ForkingPickler.register(HostInventory, lambda host: (_inventory_from, (msgspec.msgpack.encode(host),)))


def _inventory_from(packed: bytes) -> HostInventory:
    return msgspec.msgpack.decode(packed, type=HostInventory)


_readers_digester = cache(Digester)


def _read_batch(paths: Sequence[str]) -> _Batch:
    return [_digest(_readers_digester(), path) for path in paths]


def _digest(digester: Digester, path: str) -> Digest | UsageError:
    try:
        return digester.digest(read_json_object(path), path)
    except UsageError as error:
        # The traceback of the first holds the file's bytes.
        return UsageError(str(error))


def _size_of(path: str) -> int:
    try:
        return Path(path).stat().st_size * (_GZIP_RATIO if path.endswith(".gz") else 1)
    except OSError:
        return 0
