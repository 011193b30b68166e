"""Injects one fault into one run of a check, between the check and the drivers' tables."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, cast

from msgspec.structs import replace

from hva.drivers.call_hooks import CALL_HOOKS, spared
from hva.drivers.table import Call, Effect, Entry
from hva.inject.effects import effect_of
from hva.inject.tracing import LeakTracker, frees, makes, site_of
from hva.model.facts import GpuRuntime
from hva.model.injection import Injection, Site, Trace

# These choose a thread's device, which works even if that device is lost.
_HOST_ONLY = ("context_set", "device_set")


@dataclass(frozen=True)
class CallFault:
    """An effect, and the calls that it replaces."""

    kind: str
    op: str
    effect: Effect
    # Which of the matching calls to hit, counted from 1. None hits them all.
    nth: int | None = None
    # It acts in each of the check's children, and not in the check's own process.
    in_child: bool = field(default=False, kw_only=True)
    # Only calls from this site match, spared or not. Without a site, all calls of `op` match that aren't spared.
    site: Site | None = field(default=None, kw_only=True)


class _Untraced(threading.local):
    depth = 0


class Injector:
    """The fault of one run of a check in one process, and the record of what it did.

    Under a declared fault it sees only the calls of that operation. Otherwise it sees every call, to trace it.
    """

    def __init__(
        self,
        injection: Injection,
        declared: Sequence[CallFault] = (),
        runtime: GpuRuntime | None = None,
        *,
        in_child: bool = False,
    ) -> None:
        """Takes the faults that the check declares, and the runtime of its GPUs if it uses any."""
        fault = _fault_of(injection, declared)
        # None if the run has no fault, or has it in another process.
        self.fault = fault if fault and fault.in_child == in_child else None
        self.for_children = injection if fault is None or fault.in_child else None
        # How often the fault has taken effect, here and in children.
        self.fired = 0
        self.dropped_wait = self.abandoned = False
        self._lists_sites = injection == Injection()
        self._leaks = LeakTracker(runtime) if injection.declared is None else None
        self._sites: dict[Site, None] = {}
        self._matches = 0
        self._declined = self._device_lost = False
        self._fallback = ""
        self._lock = threading.Lock()
        self._untraced = _Untraced()

    def intercepts(self, entry: Entry) -> bool:
        """Returns whether this thread's calls of the entry must go through `intercept`."""
        return self._leaks is not None or self._targets(entry)

    def intercept(self, call: Call) -> Any:
        """Makes the call, or applies the fault in its place."""
        entry = call.entry
        if self._leaks is None:
            return self._inject_if_due(call)
        # Looking up an error's name is part of reporting the failure.
        if self._untraced.depth or entry.family == "error_name":
            return call.proceed()
        if not entry.returns.fallible or (self._device_lost and entry.family in _HOST_ONLY):
            result = call.proceed()
        else:
            result = self._fail_after_loss(call) if self._device_lost else self._inject_if_due(call)
        if frees(entry) or not entry.returns.code(result, call.args):
            with self._lock:
                self._leaks.record(entry)
        return result

    @contextmanager
    def lasting(self) -> Iterator[None]:
        """Leaves the block untraced: what it makes is meant to outlive the check."""
        with self._leaks.lasting() if self._leaks else nullcontext(), self._not_tracing():
            yield

    def add_child(self, fired: int, trace: Trace) -> None:
        """Adds a child's trace, and the times that its fault has fired since its last report."""
        self.fired += fired
        self._sites |= {replace(site, in_child=True): None for site in trace.sites}
        self._declined |= trace.declined
        self._fallback = self._fallback or trace.fallback

    def trace(self, *, with_leaks: bool = False) -> Trace:
        trace = Trace(tuple(self._sites), self._declined, self._fallback, self.abandoned)
        if self._leaks is None or not with_leaks:
            return trace
        return replace(trace, leaks=self._leaks.leaked_objects(), leaked_descriptors=self._leaks.leaked_descriptors())

    def _targets(self, entry: Entry) -> bool:
        fault = self.fault
        if fault is None:
            return False
        if fault.site is None:
            return fault.op in (entry.op, entry.family) and not CALL_HOOKS.sparing.depth
        return fault.op == entry.op and not self._matches and _current_site(entry).key == fault.site.key

    def _inject_if_due(self, call: Call) -> Any:
        if self._lists_sites:
            self._sites[_current_site(call.entry)] = None
        elif self.fault and self._targets(call.entry):
            with self._lock:
                self._matches += 1
                due = self.fault.nth in (None, self._matches)
            if due:
                return self._inject(self.fault, call)
        return call.proceed()

    def _inject(self, fault: CallFault, call: Call) -> Any:
        self._fallback = CALL_HOOKS.sparing.fallback
        if fault.site and fault.kind == "lose":
            self._device_lost = True
            result = self._fail_after_loss(call)
        else:
            self.dropped_wait = fault.site is not None and fault.kind == "drop" and "wait" in call.entry.family
            with self._not_tracing(), spared():
                result = fault.effect(call)
        self.fired += not call.declined
        self._declined |= call.declined
        return result

    def _fail_after_loss(self, call: Call) -> Any:
        """Fails the call. The kit's clean-up still takes effect: the device is really there, and must come to rest."""
        op = call.entry.family
        if CALL_HOOKS.sparing.depth and not makes(op) and op not in _HOST_ONLY:
            call.proceed()
            return call.feign(call.table.injected_error)
        with self._not_tracing():
            return _fail_without_leaking(call)

    @contextmanager
    def _not_tracing(self) -> Iterator[None]:
        self._untraced.depth += 1
        try:
            yield
        finally:
            self._untraced.depth -= 1


def active_injector() -> Injector | None:
    """Returns the injector of the check that is running, if it has one."""
    return cast("Injector | None", CALL_HOOKS.injector)


def note_abandoned() -> None:
    """Records that the running check leaves objects open on purpose, because closing them could hang or crash."""
    if injector := active_injector():
        injector.abandoned = True


def injects_declared_fault(*ops: str) -> bool:
    """Returns whether the running check is under a fault that it declares, in one of these operations."""
    injector = active_injector()
    fault = injector.fault if injector else None
    return fault is not None and fault.site is None and fault.op in ops


def _fault_of(injection: Injection, declared: Sequence[CallFault]) -> CallFault | None:
    if injection.declared is not None:
        return declared[injection.declared]
    kind, site = injection.kind, injection.site
    if kind is None or site is None:
        return None
    effect = _fail_without_leaking if kind in ("fail", "lose") else effect_of(kind)
    return CallFault(kind, site.op, effect, nth=1, in_child=site.in_child, site=site)


def _fail_without_leaking(call: Call) -> Any:
    """Reports an error. A free still takes effect, so that whatever is left in the end is the check's own leak."""
    if frees(call.entry):
        call.proceed()
    elif call.entry.family == "capture_end" and not call.proceed():  # A failed one ends the capture, with no graph.
        call.table.call("graph_destroy", call.args[1].contents)
    return call.feign(call.table.injected_error)


def _current_site(entry: Entry) -> Site:
    return site_of(entry, spared=bool(CALL_HOOKS.sparing.depth))
