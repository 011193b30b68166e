"""The failure walk: fails each of a check's driver calls in turn, loses its device, and stalls it."""

import random
from collections import Counter
from collections.abc import Sequence

from hva.drivers.call_hooks import STALLED
from hva.model.injection import FaultKind
from hva.prove.fault_runner import FaultRunner, RankRun, Target
from hva.prove.proof import InjectionResult, Method, Proof, unless_passed
from hva.runner.reserve import Needs

_LOSSES = 3
# A stalled run gets this long, on top of a multiple of the clean one. If that is too short to reach the call, more.
_STALL_LIMIT_S = 0.1


class Walk(Method):
    def prove(self, runner: FaultRunner, needs: Needs) -> Proof:
        clean = runner.trace()
        if proof := unless_passed([each.result for each in clean]):
            return proof
        faults = _walk(runner, clean)
        counts = Counter(fault.outcome for fault in faults)
        summary = ", ".join(f"{count} {outcome}" for outcome, count in counts.items()) or "it calls no driver"
        tried = counts["named"] or counts["fell back"]
        return Proof("failed" if counts["flawed"] else "proven" if tried else "unproven", summary, faults)

    def totals(self) -> str:
        checks, faults = self.statuses, self.outcomes
        return (
            f"walk: proven={checks['proven']} failed={checks['failed']} unproven={checks['unproven']} | faults "
            f"named={faults['named']} fell_back={faults['fell back']} unreached={faults['unreached']} "
            f"flawed={faults['flawed']}"
        )

    def failure(self) -> str | None:
        if failed := self.statuses["failed"]:
            return f"{failed} check(s) did not end cleanly"
        return None if self.statuses["proven"] else "no check could be walked here"


def _walk(runner: FaultRunner, clean: Sequence[RankRun]) -> list[InjectionResult]:
    # A driver may open files of its own on first use, so only what a second run leaves is a leak.
    if _leaks(runner, clean) and (leaks := _leaks(runner, runner.trace())):
        runner.replace_workers()
        return [InjectionResult("without a fault", "flawed", leaks)]
    targets = runner.targets(clean)
    faults = [_fail(runner, "fail", target) for target in targets]
    reached = [target for target, fault in zip(targets, faults, strict=True) if fault.outcome in ("named", "flawed")]
    chance = random.Random(f"{runner.seed}/{runner.spec.id}")
    faults += [_fail(runner, "lose", target) for target in chance.sample(reached, min(_LOSSES, len(reached)))]
    if own := [target for target in reached if not target.site.spared]:
        faults.append(_stall(runner, chance.choice(own), max(each.result.duration_ms for each in clean) / 1000))
    return faults


def _fail(runner: FaultRunner, kind: FaultKind, target: Target) -> InjectionResult:
    """Fails a call. The check must fail by that call or have a declared fallback, and no rank may die or leak."""
    label, runs = f"{kind} {target.label}", runner.inject(kind, target)
    first = runs[0].result
    if first.outcome == "fail" and not first.faults_fired and not first.synth:
        # An earlier fault has spoilt the worker, and would hide every later site.
        runner.replace_workers()
        runs = runner.inject(kind, target)
    result, fallback = runs[0].result, runs[0].trace.fallback
    closed = [each for each in runs if not each.trace.abandoned]
    flaw = next((each.result.reason for each in runs if each.result.synth), "") or _leaks(runner, closed)
    if flaw or len(closed) < len(runs):
        runner.replace_workers()
    if flaw:
        return InjectionResult(label, "flawed", flaw)
    if not result.faults_fired:
        return InjectionResult(label, "unreached", result.reason if result.outcome == "fail" else "")
    # Once the device is lost, another thread may be the first to say so.
    named = target.site.symbol in result.reason or (kind == "lose" and result.failed_by == "call")
    if named and result.outcome == "fail" and result.failed_by != "exception":
        return InjectionResult(label, "named", result.reason)
    if fallback and result.failed_by != "exception":
        return InjectionResult(label, "fell back", fallback)
    if result.outcome == "fail":
        return InjectionResult(label, "flawed", f"it failed, but not by that call: {result.reason}")
    return InjectionResult(label, "flawed", f"the error was swallowed, and the check ended `{result.outcome}`")


def _stall(runner: FaultRunner, target: Target, clean_s: float) -> InjectionResult:
    """Stalls a call. The timeout's message must name it."""
    label, limit_s = f"stall {target.label}", min(_STALL_LIMIT_S + 2 * clean_s, runner.limit_s)
    while True:
        result = runner.inject("stall", target, limit_s)[0].result
        if target.site.symbol + STALLED in result.reason:
            return InjectionResult(label, "named", result.reason)
        if result.outcome == "pass":
            return InjectionResult(label, "unreached")
        if limit_s >= runner.limit_s:
            return InjectionResult(label, "flawed", f"it ended without naming the call: {result.reason}")
        limit_s = min(4 * limit_s, runner.limit_s)


def _leaks(runner: FaultRunner, runs: Sequence[RankRun]) -> str:
    """Describes what the ranks leaked, if anything.

    A fresh process's descriptors don't count: no earlier run tells the driver's own files from the check's.
    """
    leaks = [leak for each in runs for leak in each.trace.leaks]
    if not runner.spec.fresh_process:
        leaks += [descriptor for each in runs for descriptor in each.trace.leaked_descriptors]
    return f"it left behind {', '.join(leaks)}" if leaks else ""
