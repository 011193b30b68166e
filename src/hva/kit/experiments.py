"""Declares the experiments that narrow a failure down. They are no checks: no list, policy or report has them."""

from collections.abc import Callable
from typing import Any, TypeVar

from hva.diagnose.case import EXPERIMENTS
from hva.kit.binding import BoundFunction, bind
from hva.model.diagnosis import Observation

Body = TypeVar("Body", bound=Callable[..., Observation])

EXPERIMENT_BODIES: dict[str, BoundFunction] = {}


def experiment(name: str, **given: Any) -> Callable[[Body], Body]:
    """Registers a function that asks for fixtures as a check does, and returns what it saw, a failure too."""

    def register(function: Body) -> Body:
        if name not in EXPERIMENTS:
            raise KeyError(f"the rules know no experiment {name!r}")
        EXPERIMENT_BODIES[name] = bind(function, given)
        return function

    return register
