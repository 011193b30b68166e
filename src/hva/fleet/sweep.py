"""Plans a sweep round by round, from plain outcomes. It runs nothing itself."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hva.fleet.evidence import Evidence, Pair, Port, by_rail
from hva.fleet.pairing import all_pairs_rounds, cross_rail_rounds, opening_rounds
from hva.fleet.retries import PartnerPicker, Round
from hva.fleet.speed import Figure, Speeds
from hva.model.fleet import DIRECTIONS, Direction, Flow

# After this many rounds only suspects are tried, and only with good partners.
USUAL_ROUNDS = 6
# Reached only where good partners are scarce. On a rail that is no longer, every two suspects may meet.
MOST_ROUNDS = 16
_GPU_FAILURES = 2


class Side(NamedTuple):
    """What one port did in a meeting."""

    sent: Flow
    # The directions in which its GPU's memory failed; None if that wasn't tried.
    gpu_failed: Collection[Direction] | None = None
    figure: Figure | None = None


@dataclass
class GpuRecord:
    works: set[Direction] = field(default_factory=set)
    # The partners that it failed with.
    failed: dict[Direction, list[Port]] = field(default_factory=dict)

    @property
    def broken(self) -> list[Direction]:
        return [each for each in DIRECTIONS if each in self.failed and each not in self.works]

    @property
    def in_doubt(self) -> bool:
        """One failure may be the partner's."""
        return any(each not in self.works and len(self.failed.get(each, ())) < _GPU_FAILURES for each in DIRECTIONS)


class Sweep:
    """The caller runs each round of `rounds`, and records its outcomes before asking for the next."""

    def __init__(
        self, ports: Sequence[Port], *, seed: int = 0, all_pairs: bool = False, sibling_share: float = 0.8
    ) -> None:
        self.evidence = Evidence(ports)
        self.speeds = Speeds(sibling_share)
        self.gpus = {port: GpuRecord() for port in ports if port.gpu}
        # Meetings between rails, which say nothing of a port.
        self.crossings: dict[Pair, tuple[Flow, Flow]] = {}
        self.round_count = self.pair_count = 0
        self._fixed = all_pairs_rounds(ports) if all_pairs else iter(opening_rounds(ports, seed))

    def rounds(self) -> Iterator[list[Pair]]:
        for pairs in self._fixed:
            yield from self._counted(pairs)
        while self.round_count < MOST_ROUNDS and (pairs := self._retries()):
            yield from self._counted(pairs)

    def cross_rail_rounds(self, families: Sequence[Collection[str]]) -> Iterator[list[Pair]]:
        """Among the good ports. Only the rails of one family, a link layer, can reach each other."""
        good = [port for port in self.evidence.contacts if port in self.evidence.good]
        for rails in families:
            for pairs in cross_rail_rounds([port for port in good if port.rail in rails]):
                yield from self._counted(pairs)

    def uses_gpus(self, pair: Pair) -> bool:
        """Both reach a GPU's memory. One that is known to be broken is used only to judge the other."""
        records = [self.gpus[port] for port in pair if port in self.gpus]
        return len(records) == 2 and (
            any(each.in_doubt for each in records) or not any(each.broken for each in records)
        )

    def record(self, pair: Pair, sides: tuple[Side, Side]) -> None:
        first, second = sides
        self.pair_count += 1
        if pair[0].rail != pair[1].rail:
            self.crossings[pair] = first.sent, second.sent
            return
        self.evidence.add(pair, first.sent, second.sent)
        if first.figure and second.figure:
            self.speeds.add(pair, first.figure, second.figure)
        for port, partner, side in zip(pair, pair[::-1], sides, strict=True):
            for direction in DIRECTIONS if side.gpu_failed is not None else ():
                if direction in (side.gpu_failed or ()):
                    self.gpus[port].failed.setdefault(direction, []).append(partner)
                else:
                    self.gpus[port].works.add(direction)

    def lose(self, hosts: Collection[str]) -> None:
        for port in [port for port in self.evidence.contacts if port.host in hosts]:
            self.evidence.forget(port)
            self.gpus.pop(port, None)

    def without_distant_partner(self) -> list[Port]:
        rails = self._rails(self.evidence, Round(self.evidence))
        return [port for rail in rails for port in rail.without_distant_partner()]

    def _counted(self, pairs: list[Pair]) -> Iterator[list[Pair]]:
        alive = self.evidence.contacts
        if pairs := [pair for pair in pairs if pair[0] in alive and pair[1] in alive]:
            self.round_count += 1
            yield pairs

    def _retries(self) -> list[Pair]:
        current, early = Round(self.evidence), self.round_count < USUAL_ROUNDS
        small = len(max(by_rail(self.evidence.contacts), key=len, default=())) <= MOST_ROUNDS
        rails = self._rails(self.evidence, current)
        in_doubt = {port for port, record in self.gpus.items() if record.in_doubt}
        broken = {port for port, record in self.gpus.items() if record.broken and not record.in_doubt}
        for rail in rails:
            rail.try_suspects(blindly=early or small)
            rail.try_gpus(in_doubt, broken)
        for rail in self._rails(self.speeds.evidence(self.evidence.good), current):
            rail.try_suspects(blindly=early)
        for rail in rails if early else ():
            rail.complete_coverage()
        return current.pairs

    def _rails(self, evidence: Evidence, current: Round) -> list[PartnerPicker]:
        in_order = (port for port in self.evidence.contacts if port in evidence.contacts)
        return [PartnerPicker(ports, evidence, current) for ports in by_rail(in_order)]
