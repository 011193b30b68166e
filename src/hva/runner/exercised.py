"""Counts the devices that a run's checks have put to work."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from hva.model.facts import RankSlot
from hva.model.report import Exercised
from hva.model.result import Result

_SENDS = "ibv_post_send"


@dataclass
class DeviceTally:
    # Each with its host.
    _gpus: set[tuple[str, int]] = field(default_factory=set)
    _ports: set[tuple[str, str]] = field(default_factory=set)
    _pairs: set[tuple[tuple[str, str], ...]] = field(default_factory=set)

    def add(self, results: Mapping[RankSlot, Result], *, paired: bool) -> None:
        """Takes one check's results. If they are `paired`, they are those of the two ranks that worked together."""
        for slot, result in results.items():
            if (result.gpus or result.ports) and (result.outcome == "pass" or result.failed_by == "comparison"):
                self._gpus.update((slot.host, ordinal) for ordinal in result.gpus)
                self._ports.update((slot.host, port) for port in result.ports)
        if paired and any(_SENDS in result.calls for result in results.values()):
            ends = {(slot.host, f"{slot.placement.hca}:{slot.placement.port}") for slot in results}
            self._ports |= ends
            self._pairs.update([tuple(sorted(ends))] if len(ends) == 2 else [])

    def counts(self) -> Exercised:
        hosts = {(one, other) for (one, _), (other, _) in self._pairs if one != other}
        return Exercised(len(self._gpus), len(self._ports), len(self._pairs), len(hosts))
