"""Declares a site's own causes and needs."""

import inspect
import re
import shutil
from collections.abc import Callable
from typing import Any, overload

from hva.diagnose.table import SITE_CAUSES, Cause, causes_by_code
from hva.kit import needs
from hva.kit.binding import BoundFunction, bind, explains_arguments
from hva.kit.host.fixture import NEEDS_LIVE_MACHINE
from hva.kit.mistakes import SITE_FILES, Mistake, in_plain_words
from hva.kit.needs import NEEDS, Need, lacks_hardware, lacks_software
from hva.kit.strays import file_of
from hva.kit.trial import Trial
from hva.model.spec import Unmet

Judge = Callable[..., bool]

_CODE = re.compile(r"[A-Za-z0-9][\w.-]{0,63}", re.ASCII)


@explains_arguments('cause("scratch-full", "The scratch disk is full", remedy="empty /scratch")')
def cause(code: str, title: str = "", *, remedy: str, symptoms: str = "") -> str:
    """Declares a cause of the site's own, and returns its code."""
    if not isinstance(code, str) or not _CODE.fullmatch(code):
        raise ValueError(f"a cause's code looks like 'scratch-full', not {code!r}")
    if code in causes_by_code():
        raise ValueError(f"hva already has the cause {code!r}; report it without declaring it, or choose another code")
    if not all(isinstance(each, str) for each in (title, remedy, symptoms)) or not remedy.strip():
        raise ValueError(f"the title, remedy and symptoms of {code!r} are text, and the remedy is not empty")
    title, remedy, symptoms = (" ".join(each.split()) for each in (title, remedy, symptoms))
    declared = Cause(code, title or "A cause of this site's own", symptoms, remedy)
    if SITE_CAUSES.setdefault(code, declared) != declared:
        raise ValueError(f"the cause {code!r} is already declared, with other words")
    return code


@overload
def need(name: Judge) -> Need: ...
@overload
def need(name: str = "", *, hardware: bool = False) -> Callable[[Judge], Need]: ...
@explains_arguments('@need("a scratch disk")')
def need(name: str | Judge = "", *, hardware: bool = False) -> Need | Callable[[Judge], Need]:
    """Makes a need of a function that returns True where it is met. It asks for fixtures as a check does.

    Where it is unmet, a check is SKIP, or NA if it is `hardware` that the machine lacks.
    """
    if callable(name):
        return _declare(name.__name__, name, hardware)
    if not isinstance(name, str):
        raise TypeError(f'a need\'s name is text, as in @need("a scratch disk"), not {name!r}')
    return lambda function: _declare(name or function.__name__, function, hardware)


def _declare(name: str, function: Judge, hardware: bool) -> Need:
    asked = bind(function, {})
    if together := [fixture.__name__ for fixture in asked.fixtures if fixture.group != "rank" or fixture.measures]:
        raise TypeError(f"a need can't ask for a {together[0]}: each rank judges it alone, before any check")
    if name in NEEDS:
        earlier = NEEDS[name].judge.given
        if "asked" not in earlier or (_essence(earlier["asked"].function), earlier["hardware"]) != (
            _essence(function),
            hardware,
        ):
            raise ValueError(f"there already is another need named {name!r}")
        return NEEDS[name]
    SITE_FILES.add(file_of(function))
    after = [each for fixture in asked.fixtures for each in fixture.needs]
    return needs.need(name, after=after, asked=asked, what=name, hardware=hardware)(_judge)


def _essence(function: Judge) -> tuple[Any, ...]:
    """Returns what is equal for two functions that a factory has made of the same arguments."""
    if not inspect.isfunction(function):
        return (function,)
    return function.__code__, function.__defaults__, inspect.getclosurevars(function).nonlocals


def _judge(trial: Trial, asked: BoundFunction, what: str, hardware: bool) -> Unmet | None:
    if trial.settings.sysroot is not None and not (asked.fixtures and all(each.replayable for each in asked.fixtures)):
        return NEEDS_LIVE_MACHINE
    try:
        answer = asked(trial)
    except AssertionError as error:  # In a check, that would be the machine's fault.
        raise Mistake(asked.function, f"{in_plain_words(error)}; a need returns True or False") from None
    if type(answer).__name__ not in ("bool", "bool_"):  # numpy has its own.
        raise Mistake(asked.function, f"it returned {answer!r:.80}; a need returns True or False")
    return None if answer else (lacks_hardware if hardware else lacks_software)(f"it needs {what}")


@explains_arguments('has_program("fio")')
def has_program(name: str) -> Need:
    """Requires a program: one on the host's PATH, or one at this path."""
    if not isinstance(name, str) or not name or ("/" not in name and name.split() != [name]):
        raise ValueError(f'has_program takes one name or path with no arguments, as has_program("fio"), not {name!r}')
    return needs.need(f"the program {name}", program=name)(_finds_program)


def _finds_program(trial: Trial, program: str) -> Unmet | None:
    if trial.settings.sysroot is not None:
        return NEEDS_LIVE_MACHINE
    lack = "is no program" if "/" in program else "is not on the PATH"
    return None if shutil.which(program) else lacks_software(f"{program} {lack}")
