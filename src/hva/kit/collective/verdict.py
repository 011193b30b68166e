"""What each rank says of one step of a collective, and which ranks that puts at fault."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from msgspec import Struct

_MOST_NAMED = 4


class Damage(Struct, frozen=True, array_like=True):
    """What is wrong with one rank's result."""

    text: str
    # The ranks whose part of it is wrong, if that shows, and whether that part is only missing.
    sources: tuple[int, ...] = ()
    missing: bool = False
    # The library never wrote to it.
    untouched: bool = False


class Status(Struct, frozen=True, array_like=True):
    """A rank's progress. `calling`: the library's call hasn't returned. `waiting`: its GPU hasn't finished."""

    state: Literal["calling", "waiting", "done"]
    damage: Damage | None = None
    # What it passes to rank 0.
    value: bytes = b""


class Verdict(Struct, frozen=True, array_like=True):
    """Rank 0's word on a step: a failure, or else its answer to the ranks' values."""

    failure: str = ""
    suspects: tuple[int, ...] = ()
    # The rank whose result or wait the failure quotes.
    witness: int = 0
    hung: bool = False
    answer: bytes = b""


class Ranks:
    """The ranks of a group, with a name for each one's GPU where it is known."""

    def __init__(self, count: int, names: Sequence[str] = ()) -> None:
        self.count, self._names = count, names

    def name(self, ranks: Iterable[int]) -> str:
        ordered = sorted(ranks)
        named = [f"rank {rank}" + (f" ({self._names[rank]})" if self._names else "") for rank in ordered[:_MOST_NAMED]]
        return ", ".join(named) + (f" and {len(ordered) - _MOST_NAMED} more" if ordered[_MOST_NAMED:] else "")


def judge_damage(ranks: Ranks, damages: Mapping[int, Damage], receivers: int, unfinished: int = 0) -> Verdict:
    """Names the ranks at fault for wrong results. `receivers` is how many ranks get any one rank's data.

    What a rank sends wrongly is wrong for all its receivers. A result that only one rank gets wrongly is that rank's.
    Anything between may have been spoilt by any rank that passed it on, and names none. Nor can the results be
    compared while some ranks are `unfinished`.
    """
    if untouched := [rank for rank, damage in damages.items() if damage.untouched]:
        named = len(untouched) == 1 or 2 * len(untouched) <= ranks.count
        return Verdict(
            f"nothing was written on {ranks.name(untouched)}", tuple(sorted(untouched)) * named, untouched[0]
        )
    witness = min(damages)
    damage, sources = damages[witness], sorted({rank for each in damages.values() for rank in each.sources})
    traced = all(each.sources for each in damages.values()) and 0 < len(sources) < max(2, ranks.count)
    if unfinished:
        text = (
            f"{ranks.name(damages)} got a wrong result, and {unfinished} rank(s) none; on rank {witness}, {damage.text}"
        )
        return Verdict(text, (), witness)
    if len(damages) == 1:
        part = f", in the part from {ranks.name(sources)}" if traced and sources != [witness] else ""
        return Verdict(f"only {ranks.name([witness])} got a wrong result: {damage.text}{part}", (witness,), witness)
    if traced and all(sum(source in each.sources for each in damages.values()) >= receivers for source in sources):
        how = "missing" if all(each.missing for each in damages.values()) else "wrong"
        text = f"the data of {ranks.name(sources)} is {how} on {len(damages)} ranks; on rank {witness}, {damage.text}"
        return Verdict(text, tuple(sources), witness)
    who = "every rank" if len(damages) == ranks.count else ranks.name(damages)
    return Verdict(f"{who} got a wrong result; on rank {witness}, {damage.text}", (), witness)


def judge_hang(ranks: Ranks, statuses: Mapping[int, Status]) -> Verdict:
    """Names the ranks that never arrived: those that said nothing, or else the few whose call never returned."""
    silent = [rank for rank in range(ranks.count) if rank not in statuses]
    calling, waiting = (
        sorted(rank for rank, status in statuses.items() if status.state == state) for state in ("calling", "waiting")
    )
    witness = min([*calling, *waiting], default=0)
    if silent:
        return Verdict(f"{ranks.name(silent)} never arrived", tuple(silent), witness, hung=True)
    if len(calling) == ranks.count > 1:
        return Verdict("every rank is still inside the library's call", (), witness, hung=True)
    stuck, how = (calling, "never arrived: the call did not return") if calling else (waiting, "never finished")
    if len(stuck) == ranks.count > 1:
        return Verdict("every rank arrived, and none finished", (), witness, hung=True)
    # A rank that waits may be waiting for any other, and so may the calls of most.
    named = ranks.count == 1 or (bool(calling) and 2 * len(calling) <= ranks.count)
    text = f"{ranks.name(stuck)} {how}" if calling else f"every rank arrived, and {ranks.name(stuck)} {how}"
    return Verdict(text, tuple(stuck) * named, witness, hung=True)
