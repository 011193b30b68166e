"""Finds the driver calls in a source tree, a source file or a shared library."""

import mmap
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from hva.files.storage import decode_text, read_input
from hva.gaps.names import API_NAME, exercised_as, may_be_call, plain
from hva.gaps.source import Found, Site, scan_source
from hva.model.errors import UsageError
from hva.model.units import MiB

_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|hxx|hip|inc|inl|ipp|go|rs|py|pyx|pxd)(\.in)?", re.IGNORECASE)
_LIBRARY = re.compile(r".*\.so(\.\d+)*")
_LARGEST_SOURCE = 64 * MiB
# A name that a library imports, or looks up with dlsym, is a string of its own in the file.
_STRING_IN_BINARY = re.compile(rf"\0(?:wrap_|pfn_)?({API_NAME})(?=\0|@)".encode())


def scan(path: str, known: Collection[str]) -> tuple[list[Site], list[str]]:
    """The call sites, and a note on each thing that was left out.

    A function that the tree defines is taken for its own, unless `known` shows it to be a driver's.
    """
    root = Path(path)
    found, unread = Found(), list[str]()
    if root.is_dir():
        files = list(_files_under(root, unread))
        sources = [file for file in files if _SOURCE.fullmatch(file.name)]
        for file in sources:
            _scan_file(file, str(file.relative_to(root)), found, unread)
        # A tree's own build products would only repeat its sources, less exactly.
        for file in [] if found.sites else [file for file in files if _LIBRARY.fullmatch(file.name)]:
            _scan_file(file, str(file.relative_to(root)), found, unread)
    else:
        _scan_file(root, root.name, found, unread)
    own = {site.name for site in found.sites if site.name in found.defined and exercised_as(site.name) not in known}
    notes = [f"left out {cause}" for cause in unread]
    if own:
        notes.append(f"left out, as the source defines them itself: {', '.join(sorted(own))}")
    return [site for site in found.sites if site.name not in own], notes


def _files_under(root: Path, unread: list[str]) -> Iterator[Path]:
    """Each regular file once, through links too."""
    seen: set[str] = set()

    def is_new(entry: Path) -> bool:
        real = os.path.realpath(entry)
        new = real not in seen
        seen.add(real)
        return new

    is_new(root)
    for folder, folders, names in os.walk(root, onerror=lambda error: unread.append(str(error)), followlinks=True):
        folders[:] = [name for name in sorted(folders) if name != ".git" and is_new(Path(folder, name))]
        files = (Path(folder, name) for name in sorted(names))
        yield from (file for file in files if os.path.isfile(file) and is_new(file))  # noqa: PTH113 - never raises


def _scan_file(file: Path, shown: str, found: Found, unread: list[str]) -> None:
    shown = shown.encode(errors="replace").decode()
    try:
        with file.open("rb") as stream:
            if stream.read(4) == b"\x7fELF":
                with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as image:
                    names = {plain(name.decode()) for name in _STRING_IN_BINARY.findall(image)}
                found.sites += [Site(name, shown) for name in sorted(names) if may_be_call(name)]
                return
        scan_source(decode_text(read_input(str(file), "source file", _LARGEST_SOURCE), shown), shown, found)
    except OSError as error:
        unread.append(f"{shown}: {error.strerror}")
    except UsageError as error:
        unread.append(str(error))
