"""Puts a mistake in a site's code into one line that opens with its file and line."""

import re
import sys
import traceback
from collections.abc import Container
from typing import TypeVar

import msgspec

import hva
from hva.diagnose.table import SITE_CODE_FAILED, finding
from hva.kit.strays import is_hvas, is_site_code
from hva.model.errors import near_misses
from hva.model.parts import Part
from hva.model.result import Result

T = TypeVar("T")

# The files, other than hva's, that have declared a check or a need.
SITE_FILES: set[str] = set()


class Mistake(TypeError):
    """A mistake that shows only after the function has returned, so that no traceback leads to it."""

    def __init__(self, function: object, text: str) -> None:
        super().__init__(text)
        code = getattr(getattr(function, "__wrapped__", function), "__code__", None)
        self.places = [f"{code.co_filename}:{code.co_firstlineno}"] if code and code.co_filename in SITE_FILES else []


def places_of(error: BaseException, files: Container[str]) -> list[str]:
    """Returns the last `FILE:LINE` in these files that the error passed, and then that of a helper module, if any."""
    lines = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        lines.append((error.filename, error.lineno))
    own = [each for each in lines if each[0] in files]
    if not own:
        return error.places if isinstance(error, Mistake) else []
    deepest = [each for each in lines if each in own or _is_helper(each[0], own[-1][0])][-1]
    return [f"{file}:{line}" for file, line in dict.fromkeys((own[-1], deepest))]


def _is_helper(file: str, of_file: str) -> bool:
    return not file.startswith("<") and is_site_code(file, of_file)


def in_plain_words(error: BaseException) -> str:
    """Returns the error's text on one line, with what may have been meant."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    kind, text = type(error).__name__, " ".join(str(error).split())
    match error:
        case SyntaxError():
            text = error.msg
        case SystemExit():
            text = (
                f"it exits with {error.code or 0!r}. Fail a check with assert, leave one out with a need, and keep "
                'a script\'s code under `if __name__ == "__main__":`'
            )
        case ModuleNotFoundError(name=str(name)):
            text += _instead_of_module(name)
        case ImportError(name=str(module)) if module in sys.modules and (asked := re.search(r"name '(\w+)'", text)):
            text = f"{module} has no {asked[1]!r}{_instead_of(asked[1], sys.modules[module])}"
        case AttributeError(name=str(name)):
            text += _instead_of(name, error.obj)
        case NameError(name=str(name)) if name in hva.__all__:
            text += f"; add `from hva import {name}`"
        case NameError(name=str(name)) if frames:
            text += near_misses(name, [*frames[-1].f_locals, *frames[-1].f_globals, *hva.__all__])
        case TypeError() | ValueError() if frames and is_hvas(frames[-1].f_code.co_filename):
            return text
    return f"{kind}: {text}" if text else kind


def _instead_of(name: str, owner: object) -> str:
    if owner is not hva:
        return near_misses(name, [each for each in dir(owner) if not each.startswith("_")])
    if name.lower() not in map(str.lower, hva.__all__):
        for home, module in list(sys.modules.items()):
            if home.startswith("hva.kit.") and getattr(vars(module).get(name), "__module__", "") == home:
                return f"; it is in {home}"
    return near_misses(name, hva.__all__) or "; docs/extend/api.md lists the names"


def _instead_of_module(name: str) -> str:
    if name.startswith("hva."):
        return near_misses(name, [each for each in sys.modules if each.rpartition(".")[0] == name.rpartition(".")[0]])
    return f"; each host needs it beside the checks file, or installed for {sys.executable}"


def as_sent(value: T, what: str) -> T:
    """Returns a value as the launcher will decode it. Raises TypeError for a field with which it would not arrive."""
    try:
        return msgspec.convert(msgspec.to_builtins(value), type(value))
    except (msgspec.ValidationError, TypeError) as error:
        raise TypeError(f"{what} has a value of a wrong type: {error}") from None


def site_failure(text: str, places: list[str]) -> Result:
    """Returns the failure of a site's code. Its finding keeps any part of the machine from being blamed."""
    reason = ": ".join((*places, text))
    found = finding(SITE_CODE_FAILED, Part("run", device=places[0] if places else "--checks"), text, "observed")
    return Result("fail", reason, failed_by="exception", findings=(found,))
