"""The sweep: spoils each call with which a check moves data, and removes each of its waits."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

from hva.model.injection import FaultKind
from hva.prove.aimed import Ending, Range, Target

# The share of the data faults that a selection of checks must catch.
LEAST_SHARE = 0.95

# They also match the symbols that a check gives to `call`.
_MOVES = re.compile("memcpy|memset|launch|graph_add_kernel|write_?value|stream_batch|post_send", re.IGNORECASE)
_WAITS = re.compile("wait|synchronize", re.IGNORECASE)
_DATA_BLOWS: tuple[FaultKind, ...] = ("drop", "corrupt", "shift")


@dataclass(frozen=True)
class Shot:
    what: str
    kind: Literal["data", "wait"]
    # `void`: the blow has nothing to act on, such as the address of a kernel that takes none.
    fate: Literal["caught", "survived", "void"]
    detail: str = ""


def sweep(check: Range, clean: Sequence[Ending]) -> list[Shot]:
    targets = [target for target in check.targets(clean) if not target.site.spared]
    shots = list(_shots(check, targets, keep=True))
    # A fault may have left damage that later ones were credited with. Then each gets a worker of its own.
    if shots and any(each.result.outcome == "fail" for each in check.clean()):
        return list(_shots(check, targets, keep=False))
    return shots


def _shots(check: Range, targets: Sequence[Target], keep: bool) -> Iterator[Shot]:
    for target in targets:
        if _MOVES.search(target.site.op):
            for blow in _DATA_BLOWS:
                yield _judged(f"{blow} {target}", "data", check.strike(blow, target, keep=keep))
        elif _WAITS.search(target.site.op):
            yield _judged(f"remove {target}", "wait", check.strike("drop", target, keep=keep))


def _judged(what: str, kind: Literal["data", "wait"], endings: Sequence[Ending]) -> Shot:
    fate = "struck" if endings[0].result.faults_fired else "declined" if endings[0].trace.declined else "unreached"
    failures = [each.result for each in endings if each.result.outcome == "fail"]
    if fate == "declined":
        return Shot(what, kind, "void")
    if fate == "struck" and (catches := [each for each in failures if each.failed_by == "comparison"]):
        return Shot(what, kind, "caught", catches[0].reason)
    if failures:
        culprit = min(failures, key=lambda each: each.failed_by == "partner")
        return Shot(what, kind, "survived", f"it failed, but not by a comparison: {culprit.reason}")
    return Shot(what, kind, "survived", "the check passed" if fate == "struck" else "this run didn't make the call")
