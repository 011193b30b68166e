"""Loads the machine's own shared libraries."""

import ctypes
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from hva.drivers.call_hooks import in_flight
from hva.drivers.errors import LibraryError


@dataclass
class Library:
    """A library by the names that it may have. The environment variable `override` names another file."""

    names: Sequence[str]
    override: str

    @cached_property
    def handle(self) -> ctypes.CDLL:
        """Loads the library, once. Raises LibraryError."""
        chosen = os.environ.get(self.override)
        names = [chosen] if chosen else self.names
        errors = []
        for name in names:
            try:
                with in_flight(f"dlopen({name})"):
                    return ctypes.CDLL(name, use_errno=True)
            except OSError as error:
                errors.append((name, str(error)))
        # A library that is there and lacks a dependency says more than one that is absent.
        name, text = min(errors, key=lambda error: error[1].startswith(f"{error[0]}: cannot open"))
        cause = text.removeprefix(f"{name}: ")
        message = f"cannot load {name} ({cause}); set LD_LIBRARY_PATH or {self.override}"
        raise LibraryError(message, absent=text.startswith(f"{name}: cannot open"))

    def address_of(self, symbol: str) -> int | None:
        """Returns the symbol's address, or None if the library lacks it. Raises LibraryError."""
        try:
            return ctypes.cast(self.handle[symbol], ctypes.c_void_p).value
        except AttributeError:
            return None


@contextmanager
def variable_set(name: str, value: str) -> Iterator[None]:
    """Sets an environment variable inside the block, for a library that reads it during a call."""
    earlier = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        del os.environ[name]
        os.environ.update({} if earlier is None else {name: earlier})


def mapped_libraries() -> tuple[str, ...]:
    """Returns the real paths of this process's shared libraries, without Python's extension modules."""
    maps = Path("/proc/self/maps").read_text(errors="replace")
    paths = set(re.findall(r"^\S+ ..x[^/\n]*(/.*\.so(?:\.[\w.]+)?)(?: \(deleted\))?$", maps, re.MULTILINE))
    return tuple(sorted(path for path in paths if ".cpython-" not in path and ".abi3." not in path))
