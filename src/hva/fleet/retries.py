"""Finds partners for the ports that the rounds so far have left in doubt."""

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from hva.fleet.evidence import Evidence, Pair, Port

# How many good ports a suspect must fail with. Where the switches are unknown, its neighbour on one side may be
# behind another switch, so it is tried with both.
_WITNESSES, _WITNESSES_WITHOUT_GROUPS = 2, 3


class Round:
    """The pairs of one round, as they are chosen. No two ports meet twice."""

    def __init__(self, history: Evidence) -> None:
        self.pairs: list[Pair] = []
        self.busy: set[Port] = set()
        self._met = history.contacts

    def may_pair(self, port: Port, partner: Port) -> bool:
        return partner != port and partner not in self._met[port]

    def add(self, port: Port, partner: Port | None) -> None:
        if partner:
            self.pairs.append((port, partner))
            self.busy |= {port, partner}


class PartnerPicker:
    """Chooses the partners of one rail's ports, for one round."""

    def __init__(self, ports: Sequence[Port], evidence: Evidence, current: Round) -> None:
        self._ports, self._evidence, self._round = ports, evidence, current
        self._position = {port: position for position, port in enumerate(ports)}
        self._grouped = any(port.group for port in ports)
        self._good = [port for port in ports if port in evidence.good]
        self._witnesses = self._pools(self._good)

    def try_suspects(self, *, blindly: bool) -> None:
        """With good ports. Where a group has none, `blindly` lets its suspects look for one among themselves."""
        suspects = [port for port in self._ports if port not in self._evidence.good]
        unwitnessed = []
        for port in sorted(self._free(suspects), key=lambda port: len(self._evidence.witnesses(port))):
            witnesses = self._evidence.witnesses(port)
            beside = [each for each in witnesses if each.is_beside(port)]
            wanted = _WITNESSES if self._grouped else _WITNESSES_WITHOUT_GROUPS
            if beside and len(witnesses) >= wanted:
                continue
            partner = self._take(self._witnesses.get(port.group, []), port, self._untried_side(port, beside))
            if not partner and len(witnesses) < wanted:
                tried = {each.group for each in witnesses}
                partner = self._take(self._witnesses[None], port, accept=lambda each: each.group not in tried)  # noqa: B023
            self._round.add(port, partner)
            if not beside and port.group not in self._witnesses:
                unwitnessed.append(port)
        pools = self._pools(unwitnessed if blindly else ())
        for port in self._free(unwitnessed if blindly else ()):
            self._round.add(port, self._take(pools[port.group], port) or self._take(pools[None], port))

    def try_gpus(self, in_doubt: Collection[Port], broken: Collection[Port]) -> None:
        """The ports whose GPUs are `in_doubt` need a partner that reaches GPU memory too."""
        pool = self._pools(port for port in self._good if port.gpu and port not in broken)[None]
        for port in self._free(port for port in self._good if port in in_doubt):
            self._round.add(port, self._take(pool, port, accept=port.is_beside) or self._take(pool, port))

    def complete_coverage(self) -> None:
        """A good port is owed two good partners, one of them distant. One that was broken doesn't count."""
        pool = self._witnesses[None]
        for port in self._free(self.without_distant_partner()):
            opposite = (self._position[port] + len(self._ports) // 2) % len(self._ports)
            self._round.add(port, self._take(pool, port, opposite, lambda each: self._are_distant(port, each)))  # noqa: B023
        for port in self._free(port for port in self._good if len(self._evidence.witnesses(port)) < 2):
            self._round.add(port, self._take(pool, port))

    def without_distant_partner(self) -> list[Port]:
        """Empty if the rail has no two good ports that are distant."""
        if not any(self._are_distant(self._good[0], port) for port in self._good):
            return []
        witnesses = self._evidence.witnesses
        return [port for port in self._good if not any(self._are_distant(port, each) for each in witnesses(port))]

    def _are_distant(self, port: Port, other: Port) -> bool:
        if self._grouped:
            return port.group != other.group
        half = len(self._ports) // 2
        return (self._position[port] < half) != (self._position[other] < half)

    def _untried_side(self, port: Port, witnesses: Sequence[Port]) -> int:
        """Where to start looking: at the nearest good port on the other side than its nearest witness."""
        here, pool = self._position[port], self._witnesses.get(port.group, [])
        closest = min((self._position[each] - here for each in witnesses), key=abs, default=-1)
        index = bisect_left(pool, here) - (closest > 0)
        return pool[index] if 0 <= index < len(pool) else here

    def _free(self, ports: Iterable[Port]) -> Iterator[Port]:
        return (port for port in ports if port not in self._round.busy)

    def _pools(self, ports: Iterable[Port]) -> dict[str | None, list[int]]:
        """Their positions in order, by group, and under None all of them."""
        pools: dict[str | None, list[int]] = {None: []}
        for port in sorted(ports, key=self._position.__getitem__):
            for key in (None, port.group):
                pools.setdefault(key, []).append(self._position[port])
        return pools

    def _take(
        self, pool: list[int], port: Port, near: int | None = None, accept: Callable[[Port], bool] = lambda _: True
    ) -> Port | None:
        """The free partner that is nearest to that position. Busy ones leave the pool, so no search is long."""
        near = self._position[port] if near is None else near
        above = bisect_left(pool, near)
        below = above - 1
        while below >= 0 or above < len(pool):
            upwards = below < 0 or (above < len(pool) and pool[above] - near <= near - pool[below])
            index = above if upwards else below
            partner = self._ports[pool[index]]
            if partner in self._round.busy:
                del pool[index]
                above -= 1
            elif self._round.may_pair(port, partner) and accept(partner):
                return partner
            above, below = above + upwards, below - (not upwards)
        return None
