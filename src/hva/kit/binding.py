"""Calls a function with the fixtures that its parameters' types ask for."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from hva.kit.trial import Fixture, Trial
from hva.model.errors import near_misses

P = ParamSpec("P")
T = TypeVar("T")

_FIXTURES = ("Gpu", "Nic", "Machine", "Meter", "Peer", "World", "HostWorld")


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
    wanted, parameters = {}, inspect.signature(function, eval_str=True).parameters
    if (unknown := set(given) - set(parameters)) and all(each.kind != each.VAR_KEYWORD for each in parameters.values()):
        raise TypeError(f"`given` has {min(unknown)!r}, which is no parameter{near_misses(min(unknown), parameters)}")
    for name, parameter in parameters.items():
        kind = parameter.annotation
        if name in given or parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if isinstance(kind, type) and issubclass(kind, Fixture | Trial):
            wanted[name] = kind
        elif parameter.default is parameter.empty:
            likely = [f"`{name}: {each}`" for each in _FIXTURES if each.lower() == name.lower()]
            kinds = likely[0] if likely else f"one of {', '.join(_FIXTURES)}"
            raise TypeError(f"parameter {name!r} needs a type that hva provides ({kinds}), or a value in `given`")
    return BoundFunction(function, given, wanted)


def explains_arguments(usage: str) -> Callable[[Callable[P, T]], Callable[P, T]]:
    """Makes a public function answer a call that doesn't fit its signature with this example."""

    def decorate(function: Callable[P, T]) -> Callable[P, T]:
        @wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> T:
            try:
                return function(*args, **kwargs)
            except TypeError:
                signature = inspect.signature(function)
                if unknown := [name for name in kwargs if name not in signature.parameters]:
                    hint = near_misses(unknown[0], signature.parameters) or f"; write it as {usage}"
                    raise TypeError(f"{function.__name__} has no argument {unknown[0]!r}{hint}") from None
                try:
                    signature.bind(*args, **kwargs)
                except TypeError as error:
                    problem = "it needs parentheses" if args and inspect.isfunction(args[0]) else error
                    raise TypeError(f"{function.__name__}(): {problem}; write it as {usage}") from None
                raise

        return call

    return decorate
