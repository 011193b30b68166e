"""Reads the files that people write, and writes files that are never seen half done."""

import math
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from hva.model.errors import OutputError, UsageError
from hva.model.units import MiB, format_size

INPUT_LIMIT = 8 * MiB

# The library's sampling is made for prose, and takes a short UTF-8 line with "5 °C" for cp1252. With one byte
# sampled, the first encoding that fits wins. Latin-1 fits all, so a comment in another code page costs no row.
_USUAL: dict[str, Any] = {
    "cp_isolation": ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"],
    "steps": 1,
    "chunk_size": 1,
}
# Offered together with those, these would win short cp1252 lines.
_WIDE: dict[str, Any] = {"cp_isolation": ["utf_16_le", "utf_16_be", "utf_32", "latin_1"]}


def read_input(path: str, what: str, limit: int = INPUT_LIMIT) -> bytes:
    """Raises UsageError for a file that can't be read or is above the limit."""
    try:
        with Path(path).open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise UsageError(f"{path}: cannot read the {what}: {error.strerror}") from None
    if len(data) > limit:
        raise UsageError(f"{path}: a {what} may be at most {format_size(limit)}")
    return data


def decode_text(data: bytes, path: str) -> str:
    """Returns the text of a file as an editor or spreadsheet saved it, with plain newlines."""
    from charset_normalizer import from_bytes

    among = _WIDE if b"\0" in data[:2] else _USUAL
    text = str(from_bytes(data, threshold=math.inf, preemptive_behaviour=False, **among).best())
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n").rstrip("\x1a")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise UsageError(f"{path}:{line}: this is not a text file")
    return text


def valid_utf8(text: str) -> str:
    """Replaces what can't be encoded, such as the odd bytes of a path or a variable, so that JSON can carry it."""
    return text.encode(errors="replace").decode()


def is_stream(path: str) -> bool:
    """Tells whether the path is a device or a pipe, which must be written to and never replaced."""
    try:
        target = Path(path)
        return target.exists() and not target.is_file() and not target.is_dir()
    except OSError:
        return False


def descriptor_of(path: str) -> int | None:
    """Returns the descriptor of this process that a path such as /dev/stdout names."""
    named = {"/dev/stdout": "/dev/fd/1", "/dev/stderr": "/dev/fd/2"}.get(path, path)
    return int(ours[1]) if (ours := re.fullmatch(r"/(?:dev|proc/self)/fd/([0-9]+)", named)) else None


def write_atomically(path: str, data: bytes, what: str) -> None:
    """Writes all of `data`, or leaves the file as it was. Raises OutputError."""
    try:
        if is_stream(path):
            _write_stream(path, data)
        else:
            _replace(Path(os.path.realpath(path)), data)
    except OSError as error:
        raise OutputError(f"{path}: cannot write the {what}: {error.strerror}") from None


def _write_stream(path: str, data: bytes) -> None:
    """Writes to a device or pipe. An open descriptor is reused: a socket or another user's pipe can't be reopened."""
    ours = descriptor_of(path)
    with open(path if ours is None else ours, "wb", closefd=ours is None) as stream:
        stream.write(data)


def _replace(target: Path, data: bytes) -> None:
    aside = target.parent / f".hva-{os.urandom(6).hex()}.tmp"
    try:
        with aside.open("xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        aside.replace(target)
    finally:
        with suppress(OSError):
            aside.unlink()
