"""Fills the registry: the built-in checks, those of installed packages, and `--checks` files."""

import ast
import gc
import importlib
import linecache
import pkgutil
import sys
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from importlib.util import decode_source
from pathlib import Path
from types import ModuleType

import hva.checks
from hva.agent.site_source import refuse_latent_mistakes
from hva.diagnose.table import SITE_CAUSES
from hva.files.storage import valid_utf8
from hva.kit.check import REGISTRY
from hva.kit.mistakes import in_plain_words, places_of
from hva.model.errors import UsageError
from hva.model.settings import SiteFile

ENTRY_POINT_GROUP = "hva.checks"


@cache
def load_builtin() -> None:
    gc.disable()
    for module in pkgutil.walk_packages(hva.checks.__path__, "hva.checks."):
        importlib.import_module(module.name)
    # What is loaded by now lives to the end. Collecting it would copy its pages in every fork, and slow down the exit.
    gc.freeze()
    gc.enable()


def load_site(files: Sequence[SiteFile], announce: Callable[[str], object] = str) -> None:
    """Runs other people's code, so never call it in a process that supervises. Raises UsageError.

    `announce` is told of each entry point and file before it loads.
    """
    from importlib.metadata import entry_points

    for entry_point in entry_points(group=ENTRY_POINT_GROUP):
        announce(name := f"entry point {entry_point.value}")
        try:
            entry_point.load()
        except BaseException as error:
            part = entry_point.module.replace(".", "/")
            passed = [frame.filename for frame in traceback.extract_tb(error.__traceback__)]
            own = [file for file in (*passed, str(getattr(error, "filename", ""))) if part in file]
            raise _blame(error, own, name) from None
    trees = {}
    for number, file in enumerate(files):
        announce(file.path)
        trees[file.path] = _load_file(file, f"hva_site_{number}")
    for path, tree in trees.items():  # Last, because one file may declare the causes of another.
        refuse_latent_mistakes(tree, path)


def _load_file(file: SiteFile, module_name: str) -> ast.Module:
    source = _text_of(file)
    # Tracebacks and failed asserts quote the source, and this host may not have the file.
    linecache.cache[file.path] = (len(source), None, source.splitlines(keepends=True), file.path)
    module = sys.modules[module_name] = ModuleType(module_name)
    module.__file__ = file.path
    known, causes = set(REGISTRY), len(SITE_CAUSES)
    # Last, so that a file beside it never stands in for a module that hva imports.
    sys.path.append(folder := str(Path(file.path).absolute().parent))
    try:
        tree = ast.parse(source, file.path)
        exec(compile(tree, file.path, "exec", dont_inherit=True), vars(module))
    except BaseException as error:
        for name in set(REGISTRY) - known:  # They would run without the rest of their file.
            del REGISTRY[name]
        raise _blame(error, [file.path], file.path) from None
    finally:
        with suppress(ValueError):
            sys.path.remove(folder)
    if len(REGISTRY) == len(known) and len(SITE_CAUSES) == causes:
        refuse_latent_mistakes(tree, file.path)
        raise UsageError(f'{file.path}: declares no check; put @check("my_id", category="site/smoke") on a function')
    return tree


def _text_of(file: SiteFile) -> str:
    """Decodes the file as Python does. Raises UsageError with the first line that is not UTF-8."""
    try:
        source = decode_source(file.source)
        if "\0" not in source:
            return source
        problem = "it has null bytes"
    except (SyntaxError, UnicodeError, LookupError) as error:
        problem = str(error)
    lines = enumerate(file.source.splitlines(), 1)
    line = next((number for number, text in lines if b"\0" in text or text.decode(errors="ignore").encode() != text), 1)
    raise UsageError(f"{file.path}:{line}: Python can't decode it ({problem}); save it as UTF-8")


def _blame(error: BaseException, files: Sequence[str], fallback: str) -> UsageError:
    return UsageError(valid_utf8(": ".join((*(places_of(error, files) or [fallback]), in_plain_words(error)))))
