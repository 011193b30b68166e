"""Tests the paths of ports that sent packets again. Other jobs raise those counters too, so a rise proves nothing."""

from collections.abc import Sequence

from hva.diagnose.table import finding
from hva.model.diagnosis import Observation
from hva.model.facts import RankSlot
from hva.model.parts import path_between
from hva.model.result import Finding, Severity
from hva.runner.diagnosis import Diagnosis

# A sender and its target.
Way = tuple[RankSlot, RankSlot]
_GAVE_UP = ("fails", "hangs")


def loss_findings(diagnosis: Diagnosis, ways: Sequence[Way]) -> dict[Way, Finding]:
    """Returns the worst finding of each path, by the way that showed it. All paths are tested side by side."""
    first: dict[frozenset[RankSlot], Way] = {}
    for way in ways:
        first.setdefault(frozenset(way), way)
    found = _test(diagnosis, list(first.values()))
    settled = {*first.values(), *((way[1], way[0]) for way, each in found.items() if each.severity == "error")}
    for (sender, target), each in _test(diagnosis, [way for way in ways if way not in settled]).items():
        if each.severity == "error" or (target, sender) not in found:
            found.pop((target, sender), None)
            found[sender, target] = each
    return found


def _test(diagnosis: Diagnosis, ways: Sequence[Way]) -> dict[Way, Finding]:
    """Writes that don't get through count only if they fail again."""
    seen: dict[Way, Observation] = {}
    for _ in range(2):
        observations = diagnosis.observe([("retransmission", (target, sender)) for sender, target in ways])
        seen.update(zip(ways, observations, strict=True))
        ways = [way for way in ways if seen[way].seen in _GAVE_UP]
    shown = (*_GAVE_UP, "retransmits", "loses many")
    return {way: _finding(diagnosis, way, each) for way, each in seen.items() if each.seen in shown}


def _finding(diagnosis: Diagnosis, way: Way, observation: Observation) -> Finding:
    sender, target = (diagnosis.end_of(slot).nic_part for slot in way)
    fate = "twice did not get through" if observation.seen in _GAVE_UP else "succeed only by sending packets again"
    summary = f"writes from {sender} to {target} {fate}: {observation.detail}"
    severity: Severity = "warning" if observation.seen == "retransmits" else "error"
    return finding("packet-loss", path_between(sender, target), summary, "observed", severity=severity)
