"""Tests the paths of ports that sent packets again. Other jobs raise those counters too, so a rise proves nothing."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence

from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.model.facts import RankSlot
from hva.model.result import Finding, Severity
from hva.runner.diagnosis import Diagnosis

_GAVE_UP = ("fails", "hangs")
# Each takes a second or more, and they run in turn.
_MOST_TRIED = 32


def loss_findings(
    diagnosis: Diagnosis,
    pairs: Sequence[tuple[RankSlot, RankSlot]],
    shares: Mapping[str, float],
    name_path: Callable[[str, str], str],
) -> list[Finding]:
    """`shares` has, for each port under suspicion, the share of the run's packets that it sent again."""
    ports = {slot: diagnosis.end_of(slot).nic_part for pair in pairs for slot in pair}
    ways = [way for pair in pairs for way in (pair, pair[::-1])]
    waiting = sorted((way for way in ways if ports[way[1]] in shares), key=lambda way: -shares[ports[way[1]]])
    paths: dict[tuple[str, ...], Finding] = {}
    tried: set[tuple[RankSlot, RankSlot]] = set()
    while waiting and len(tried) < _MOST_TRIED:
        target, sender = way = waiting.pop(0)
        ends = tuple(sorted((ports[target], ports[sender])))
        settled = ends in paths and paths[ends].severity == "error"
        if way in tried or settled or _culprits(paths).intersection(ends):
            continue
        tried.add(way)
        if found := _loss_between(diagnosis, target, sender, name_path(*ends)):
            paths[ends] = found
            if found.severity == "error":  # Their other partners tell which end is at fault.
                waiting[:0] = [each for each in ways if each[0] == target or each[1] == sender]
    findings: dict[str, Finding] = {}
    culprits = _culprits(paths)
    for ends, found in sorted(paths.items(), key=lambda each: each[1].severity == "error"):
        findings |= {part: replace(found, part=part) for part in culprits.intersection(ends) or [found.part]}
    return list(findings.values())


def _culprits(paths: Mapping[tuple[str, ...], Finding]) -> set[str]:
    """Returns the ports that lose too much with two partners."""
    counts = Counter(port for ends, found in paths.items() if found.severity == "error" for port in ends)
    return {port for port, count in counts.items() if count > 1}


def _loss_between(diagnosis: Diagnosis, target: RankSlot, sender: RankSlot, path: str) -> Finding | None:
    writes = f"writes from {diagnosis.end_of(sender).nic_part} to {diagnosis.end_of(target).nic_part}"
    observation = diagnosis.observe("retransmission", [target, sender])
    if observation.seen in _GAVE_UP:
        observation = diagnosis.observe("retransmission", [target, sender])
    if observation.seen in _GAVE_UP:
        return finding("packet-loss", path, f"{writes} twice did not get through: {observation.detail}", "observed")
    if observation.seen not in ("retransmits", "loses many"):
        return None
    summary = f"{writes} succeed only by sending packets again: {observation.detail}"
    severity: Severity = "error" if observation.seen == "loses many" else "warning"
    return finding("packet-loss", path, summary, "observed", severity=severity)
