"""The needs that a check has of the machine. They are judged in a worker, before the plan is made."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from hva.kit.binding import BoundFunction, bind
from hva.model.spec import Unmet, Use

NEEDS: dict[str, "Need"] = {}


@dataclass(frozen=True, eq=False)
class Need:
    name: str
    judge: BoundFunction
    # Needs that must be met before this one can be judged.
    after: tuple["Need", ...]
    # What it asks about, and so what a check that has it works on. That of the earlier needs is included.
    uses: frozenset[Use]


def need(
    name: str, *, after: Iterable[Need] = (), uses: Iterable[Use] = (), **given: Any
) -> Callable[[Callable[..., Unmet | None]], Need]:
    """Declares a need. The function asks for fixtures as a check does, and returns None if the need is met.

    A need is what the machine says of itself, never a try at the work: what is advertised and then refused must
    fail its check. If the function raises, the checks that have this need fail. `name` identifies the need, so a
    factory may declare the same one many times; `given` supplies the function's other parameters.
    """

    def declare(function: Callable[..., Unmet | None]) -> Need:
        judge = bind(function, given)
        earlier = (*(each for fixture in judge.fixtures for each in fixture.needs), *after)
        declared = NEEDS.setdefault(name, Need(name, judge, earlier, uses_of(earlier).union(uses)))
        if (declared.judge.function.__code__, declared.judge.given) != (function.__code__, given):
            raise ValueError(f"two different needs are named {name!r}")
        return declared

    return declare


def names_in_order(needs: Iterable[Need]) -> tuple[str, ...]:
    """Returns the names of the needs and of those that they depend on, dependencies first."""
    return tuple(dict.fromkeys(name for each in needs for name in (*names_in_order(each.after), each.name)))


def uses_of(needs: Iterable[Need]) -> frozenset[Use]:
    return frozenset(use for each in needs for use in each.uses)


def lacks_hardware(reason: str) -> Unmet:
    return Unmet("hardware", reason)


def lacks_by_design(reason: str) -> Unmet:
    """Says that the check is for another vendor's hardware, or another kind of it. --strict lets that pass."""
    return Unmet("hardware", reason, by_design=True)


def lacks_software(reason: str) -> Unmet:
    return Unmet("software", reason)
