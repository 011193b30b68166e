"""Traces a check's driver calls: the site that each comes from, and the objects that they make and never free."""

import hashlib
import itertools
import os
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import CodeType, FrameType
from typing import Literal

from hva.drivers.table import Entry
from hva.model.facts import GpuRuntime
from hva.model.injection import Site

_HVA = Path(__file__).parent.parent
_Layer = Literal["outside", "ignored", "drivers", "kit", "check"]
# Each operation that frees, and those whose objects it frees. A dma-buf counts as a descriptor, and a graph
# may take a user object over.
_FREES = {
    "free": ("alloc", "alloc_managed", "alloc_flagged"),
    "free_pinned": ("alloc_pinned",),
    "free_async": ("alloc_async", "pool_alloc"),
    "host_unregister": ("host_register",),
    "hsa_unlock": ("hsa_lock",),
    "dmabuf_close": (),
    "object_release": (),
    "ipc_close": ("ipc_open",),
    "peer_disable": ("peer_enable",),
    "module_unload": ("module_load",),
    "library_unload": ("library_load",),
    "event_destroy": ("event_create", "event_open"),
    "graph_destroy": ("graph_create", "capture_end"),
    "executable_destroy": ("graph_instantiate",),
    "vmm_release": ("vmm_create", "vmm_import", "multicast_create"),
    "vmm_unreserve": ("vmm_reserve",),
    "vmm_unmap": ("vmm_map",),
    "multicast_unbind": ("multicast_bind",),
    **{f"{kind}_destroy": (f"{kind}_create",) for kind in ("stream", "pool", "texture", "context")},
    "free_device_list": ("get_device_list",),
    "close_device": ("open_device",),
    "dealloc_pd": ("alloc_pd", "alloc_parent_domain"),
    "dereg_mr": ("reg_mr", "reg_mr_iova", "reg_mr_iova2", "reg_dmabuf_mr", "mlx5dv_reg_dmabuf_mr"),
    "destroy_qp": ("create_qp", "mlx5dv_create_qp"),
    "ack_cm_event": ("get_cm_event",),
    **{f"destroy_{kind}": (f"create_{kind}",) for kind in ("cq", "srq", "ah", "comp_channel", "event_channel", "id")},
    "freeinfo": ("getinfo", "allocinfo", "dupinfo"),
    "close.mr": ("mr_reg", "mr_regattr"),
    **{f"close.{kind}": (f"{kind}_open",) for kind in ("av", "cq", "cntr")},
    **{f"close.{kind}": (kind,) for kind in ("fabric", "domain", "endpoint")},
}
_FREED_BY = {made: free for free, makers in _FREES.items() for made in makers}


def site_of(entry: Entry, spared: bool) -> Site:
    """Returns the site of the call that this thread is making.

    A spared call is known only by the kit's function that makes it: every fill of a buffer is the same site.
    """
    frame: FrameType | None = sys._getframe()
    chain, place, in_check = [entry.op], "", False
    while frame and (layer := _layer(frame.f_code.co_filename)) != "outside":
        if layer != "ignored":
            position = _position(frame.f_code, frame.f_lasti, frame.f_lineno)
            chain.append(position)
            if not in_check:
                place, in_check = position.rpartition(":")[0], layer == "check"
        if spared and layer in ("kit", "check"):
            break
        frame = frame.f_back
    key = int.from_bytes(hashlib.blake2b(" ".join(chain).encode(), digest_size=7).digest(), "big")
    return Site(key, entry.op, entry.symbol, place, spared)


@cache
def _layer(file: str) -> _Layer:
    path = Path(file)
    if path == _HVA / "kit/execute.py":
        return "outside"
    if path.is_relative_to(_HVA):
        layers: dict[str, _Layer] = {"kit": "kit", "drivers": "drivers", "inject": "ignored"}
        return layers.get(path.relative_to(_HVA).parts[0], "check")
    standard = path.is_relative_to(Path(threading.__file__).parent)
    return "ignored" if standard and "site-packages" not in path.parts else "check"


@cache
def _position(code: CodeType, offset: int, line: int | None) -> str:
    """Tells two calls on one line apart: by column since Python 3.11, whose offsets change as the code warms up."""
    column: object = offset
    if sys.version_info >= (3, 11):
        column = next(itertools.islice(code.co_positions(), offset // 2, None))[3]
    return f"{Path(code.co_filename).name}:{line}:{column}"


def frees(entry: Entry) -> bool:
    return entry.op in _FREES or entry.family in _FREES


def makes(op: str) -> bool:
    return op in _FREED_BY


class LeakTracker:
    """Finds leaks by counting the calls that make and free, and by listing descriptors and the simulator's objects."""

    def __init__(self, runtime: GpuRuntime | None) -> None:
        """Takes the runtime of the GPUs that the check uses, if it uses any."""
        self._runtime = runtime
        self._known = self._alive()
        self._balance = Counter[str]()
        self._makers: dict[str, str] = {}

    def record(self, entry: Entry) -> None:
        """Counts a call that has succeeded, or an attempt to free."""
        op = entry.op if entry.op in _FREES else entry.family
        if op == "device_reset":
            self._balance.clear()
        elif frees(entry):
            self._balance[op] -= 1
        elif free := _FREED_BY.get(op):
            self._balance[free] += 1
            self._makers[free] = entry.symbol

    @contextmanager
    def lasting(self) -> Iterator[None]:
        """Counts nothing that the block makes as a leak."""
        before = self._alive()
        try:
            yield
        finally:
            self._known |= self._alive() - before

    def leaked_objects(self) -> tuple[str, ...]:
        counted = [f"{count} from {self._makers[free]}" for free, count in self._balance.items() if count > 0]
        return *counted, *sorted(_simulated_objects(self._runtime) - self._known)

    def leaked_descriptors(self) -> tuple[str, ...]:
        return tuple(sorted(_open_descriptors() - self._known))

    def _alive(self) -> set[str]:
        return _simulated_objects(self._runtime) | _open_descriptors()


def _open_descriptors() -> set[str]:
    descriptors = set()
    for number in os.listdir("/proc/self/fd"):  # noqa: PTH208
        with suppress(FileNotFoundError):  # The listing's own is gone by now.
            descriptors.add(f"descriptor {number} ({os.readlink(f'/proc/self/fd/{number}')})")  # noqa: PTH115
    return descriptors


def _simulated_objects(runtime: GpuRuntime | None) -> set[str]:
    """Lists the simulator's live objects. No real driver can be asked for its own."""
    if runtime is None or not runtime.simulated:
        return set()
    from hva.drivers.gpu.sim import simulator

    return set(simulator("hip" if runtime.backend == "sim-hip" else "cuda").outstanding())
