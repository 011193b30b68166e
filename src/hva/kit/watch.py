"""Sees every driver call of one run of a check, and deals the walk's or the sweep's blow to one of them."""

import sys
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from msgspec.structs import replace

from hva.drivers.call_hooks import CALL_HOOKS, spared
from hva.drivers.table import Call
from hva.kit import faults
from hva.kit.leaks import Ledger, frees, makes
from hva.kit.sites import site_of
from hva.model.facts import GpuRuntime
from hva.model.trace import Aim, Site, Trace

# They choose a thread's device, which works even if that is lost.
_ON_THE_HOST = ("context_set", "device_set")
_FATES = ("unreached", "declined", "struck")


class _Aside(threading.local):
    depth = 0


class Watcher:
    """`runtime` is that of the GPUs which the check uses, if it uses any."""

    def __init__(self, aim: Aim, runtime: GpuRuntime | None = None) -> None:
        self.aim = aim
        self.dropped_wait = False
        self._trace = Trace()
        self._sites: dict[Site, None] = {}
        self._waiting = aim.site if aim.site and not aim.site.in_child else None
        self._lost = False
        self._lock = threading.Lock()
        self._aside = _Aside()
        self._ledger = Ledger(lambda: _simulated_objects(runtime))

    def __call__(self, call: Call) -> Any:
        op = call.entry.op.partition(".")[0]
        # Looking an error's name up is part of reporting the failure.
        if self._aside.depth or op == "error_name":
            return call.proceed()
        if not call.entry.returns.fallible or (self._lost and op in _ON_THE_HOST):
            result = call.proceed()
        else:
            result = self._fail(call, op) if self._lost else self._meet(call, op)
        if frees(op) or not call.entry.returns.code(result, call.args):
            with self._lock:
                self._ledger.enter(op, call.entry.symbol)
        return result

    @contextmanager
    def lasting(self) -> Iterator[None]:
        with self._ledger.lasting(), self._unwatched():
            yield

    def for_child(self) -> Aim | None:
        if self.aim.site is None:
            return self.aim
        return replace(self.aim, site=replace(self.aim.site, in_child=False)) if self.aim.site.in_child else None

    def hear(self, child: Trace) -> None:
        self._sites |= {replace(site, in_child=True): None for site in child.sites}
        if _FATES.index(child.fate) > _FATES.index(self._trace.fate):
            self._trace = Trace(fate=child.fate, fallback=child.fallback)

    def trace(self) -> Trace:
        return replace(self._trace, sites=tuple(self._sites))

    def leaks(self) -> tuple[str, ...]:
        return tuple(self._ledger.leaks())

    def _meet(self, call: Call, op: str) -> Any:
        if self.aim.blow == "none":
            self._sites[self._site(call)] = None
        elif (site := self._waiting) and site.op == call.entry.op and self._site(call).key == site.key:
            with self._lock:
                first, self._waiting = self._waiting, None
            if first:
                return self._strike(call, op)
        return call.proceed()

    def _site(self, call: Call) -> Site:
        frame = sys._getframe()
        while frame.f_code.co_filename == __file__ and frame.f_back:
            frame = frame.f_back
        return site_of(call.entry, frame, spared=bool(CALL_HOOKS.sparing.depth))

    def _strike(self, call: Call, op: str) -> Any:
        blow = self.aim.blow
        self._trace = Trace(fate="struck", fallback=CALL_HOOKS.sparing.fallback)
        self._lost, self.dropped_wait = blow == "lose", blow == "drop" and "wait" in op
        if blow in ("fail", "lose"):
            return self._fail(call, op)
        fault = {"stall": faults.stall, "drop": faults.drop, "corrupt": faults.corrupt, "shift": faults.shift}[blow]
        with self._unwatched(), spared():
            result = fault(op).effect(call)
        if call.declined:
            self._trace = Trace(fate="declined")
        return result

    def _fail(self, call: Call, op: str) -> Any:
        """A free still takes effect, so that what is left in the end is the check's doing.

        So does what the kit does to clean up after a loss: the device is really still there, and must come to rest.
        """
        if frees(op) or (self._lost and CALL_HOOKS.sparing.depth and not makes(op) and op not in _ON_THE_HOST):
            call.proceed()
        elif op == "capture_end" and not call.proceed():  # One that fails ends the capture, and gives no graph.
            with self._unwatched():
                call.table.call("graph_destroy", call.args[1].contents)
        return call.feign(call.table.injected_error)

    @contextmanager
    def _unwatched(self) -> Iterator[None]:
        self._aside.depth += 1
        try:
            yield
        finally:
            self._aside.depth -= 1


def _simulated_objects(runtime: GpuRuntime | None) -> Iterable[str]:
    if runtime is None or not runtime.simulated:
        return ()
    from hva.drivers.gpu.sim import simulator

    return simulator("hip" if runtime.backend == "sim-hip" else "cuda").outstanding()
