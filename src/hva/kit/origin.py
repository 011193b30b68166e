"""Tells whose code a function is: hva's, a library's or a site's."""

import inspect
from functools import cache, partial
from pathlib import Path

_HVA, _STANDARD = Path(__file__).parent.parent, Path(inspect.__file__).parent


def file_of(function: object) -> str:
    """Empty for one that isn't written in Python."""
    while isinstance(function, partial):
        function = function.func
    if callable(function) and hasattr(function, "__wrapped__"):
        function = inspect.unwrap(function)
    code = getattr(function, "__code__", None)
    return code.co_filename if code else ""


@cache
def is_hvas(file: str) -> bool:
    return Path(file).is_relative_to(_HVA)


@cache
def is_site_code(file: str, check_file: str) -> bool:
    """Whether the file is the check's, in the same installed package, or not installed at all."""
    if not file or is_hvas(file):
        return False
    if package := _package_of(file):
        return package == _package_of(check_file)
    return not (file.startswith("<frozen") or Path(file).is_relative_to(_STANDARD))


def _package_of(file: str) -> str:
    return file.partition("-packages/")[2].partition("/")[0]
