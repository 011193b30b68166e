"""The failure walk: fails each of a check's driver calls in turn, loses its device, and stalls it."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from hva.inject.effects import STALLED
from hva.model.injection import FaultKind
from hva.prove.aimed import Ending, Range, Target

_LOSSES = 3
# A stalled run gets this long, on top of a multiple of the clean one. If that is too short to reach the call, more.
_STALL_LIMIT_S = 0.1


@dataclass(frozen=True)
class Step:
    what: str
    # `unreached`: the call depends on timing, or on what ran before, and this run didn't make it.
    fate: Literal["named", "fell back", "unreached", "flawed"]
    detail: str = ""


def walk(check: Range, clean: Sequence[Ending]) -> list[Step]:
    # A driver may open files of its own on first use, so only what a second run leaves is a leak.
    if _leaks(check, clean) and (leaks := _leaks(check, check.clean())):
        check.renew()
        return [Step("without a fault", "flawed", leaks)]
    targets = check.targets(clean)
    steps = [_step(check, "fail", target) for target in targets]
    reached = [target for target, step in zip(targets, steps, strict=True) if step.fate in ("named", "flawed")]
    chance = random.Random(f"{check.seed}/{check.spec.id}")
    steps += [_step(check, "lose", target) for target in chance.sample(reached, min(_LOSSES, len(reached)))]
    if own := [target for target in reached if not target.site.spared]:
        steps.append(_stall(check, chance.choice(own), max(each.result.duration_ms for each in clean) / 1000))
    return steps


def _step(check: Range, blow: FaultKind, target: Target) -> Step:
    what, endings = f"{blow} {target}", check.strike(blow, target)
    first = endings[0]
    if first.result.outcome == "fail" and not first.result.faults_fired and not first.result.synth:
        # An earlier blow has spoilt the worker, and would hide every later site.
        check.renew()
        endings = check.strike(blow, target)
    result, trace = endings[0].result, endings[0].trace
    if died := [each.result.reason for each in endings if each.result.synth]:
        check.renew()
        return Step(what, "flawed", died[0])
    if leaks := _leaks(check, endings):
        check.renew()
        return Step(what, "flawed", leaks)
    if not result.faults_fired:
        return Step(what, "unreached", result.reason if result.outcome == "fail" else "")
    # Once the device is lost, another thread may be the first to say so.
    named = target.site.symbol in result.reason or (blow == "lose" and result.failed_by == "call")
    if named and result.outcome == "fail" and result.failed_by != "exception":
        return Step(what, "named", result.reason)
    if trace.fallback and result.failed_by != "exception":
        return Step(what, "fell back", trace.fallback)
    if result.outcome == "fail":
        return Step(what, "flawed", f"it failed, but not by that call: {result.reason}")
    return Step(what, "flawed", f"the error was swallowed, and the check ended `{result.outcome}`")


def _stall(check: Range, target: Target, clean_s: float) -> Step:
    what, limit_s = f"stall {target}", min(_STALL_LIMIT_S + 2 * clean_s, check.limit_s)
    while True:
        result = check.strike("stall", target, limit_s)[0].result
        if target.site.symbol + STALLED in result.reason:
            return Step(what, "named", result.reason)
        if result.outcome == "pass":
            return Step(what, "unreached")
        if limit_s >= check.limit_s:
            return Step(what, "flawed", f"it ended without naming the call: {result.reason}")
        limit_s = min(4 * limit_s, check.limit_s)


def _leaks(check: Range, endings: Sequence[Ending]) -> str:
    """In a fresh process, no earlier run tells the files that the driver opens for itself from the check's."""
    leaks = [leak for each in endings for leak in each.trace.leaks]
    leaks = [leak for leak in leaks if not (check.spec.fresh_process and leak.startswith("descriptor"))]
    return f"it left behind {', '.join(leaks)}" if leaks else ""
