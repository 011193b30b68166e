"""Calls a function with the fixtures that its parameters' types ask for."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from hva.kit.trial import Fixture, Trial


@dataclass(frozen=True)
class BoundFunction:
    """A function, the values that it is given, and the fixtures that it asks for."""

    function: Callable[..., Any]
    given: Mapping[str, Any]
    wanted: Mapping[str, type[Fixture] | type[Trial]]

    @property
    def fixtures(self) -> list[type[Fixture]]:
        return [kind for kind in self.wanted.values() if issubclass(kind, Fixture)]

    def __call__(self, trial: Trial) -> Any:
        made = {name: trial.fixture(kind) if issubclass(kind, Fixture) else trial for name, kind in self.wanted.items()}
        return self.function(**made, **self.given)


def bind(function: Callable[..., Any], given: Mapping[str, Any]) -> BoundFunction:
    """Finds each parameter's fixture. Raises TypeError for one that is no fixture, not given, and has no default."""
    wanted = {}
    for name, parameter in inspect.signature(function, eval_str=True).parameters.items():
        kind = parameter.annotation
        if name in given or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if isinstance(kind, type) and issubclass(kind, Fixture | Trial):
            wanted[name] = kind
        elif parameter.default is parameter.empty:
            raise TypeError(f"parameter {name!r} needs a type that hva provides, such as Gpu, or a value in `given`")
    return BoundFunction(function, given, wanted)
