"""Declares the experiments that narrow a failure down. They are no checks: no list, policy or report has them."""

from collections.abc import Callable
from typing import Any, TypeVar

from hva.diagnose.case import EXPERIMENTS
from hva.kit.injection import Injected, inject
from hva.model.diagnosis import Observation

Body = TypeVar("Body", bound=Callable[..., Observation])

EXPERIMENT_BODIES: dict[str, Injected] = {}


def experiment(name: str, **given: Any) -> Callable[[Body], Body]:
    """The function asks for fixtures as a check does, and says what it saw. A failure is an observation too."""

    def register(function: Body) -> Body:
        if name not in EXPERIMENTS:
            raise KeyError(f"the rules know no experiment {name!r}")
        EXPERIMENT_BODIES[name] = inject(function, given)
        return function

    return register
