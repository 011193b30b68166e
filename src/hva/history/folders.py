"""Finds the files under some paths, and reads those that may be reports."""

import gzip
import os
import re
import stat
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path

from hva.files.saved import REPORT_LIMIT
from hva.model.errors import UsageError
from hva.model.history import DatedBy
from hva.model.units import KiB, format_size

_GLANCE = 4 * KiB
_GZIP = b"\x1f\x8b"
# White space, byte order marks, the zeros of UTF-16, and DOS's end of file.
_PADDING = b" \t\r\n\xef\xbb\xbf\xff\xfe\0\x1a"
_DATE = re.compile(
    r"(?<![0-9])(20[0-9]{2})[-_./]?([01][0-9])[-_./]?([0-3][0-9])"
    r"(?:[-_T. ]?([01][0-9]|2[0-3])[-_:.]?([0-5][0-9])(?:[-_:.]?([0-5][0-9]))?)?(?![0-9])"
)


def files_under(paths: Sequence[str]) -> Iterator[str]:
    """Yields all but the folders that can be listed. Each folder is entered once, however many links lead to it."""
    if missing := [path for path in paths if not os.path.lexists(path)]:
        raise UsageError(f"{missing[0]}: there is no such file or folder")
    entered, waiting = set(), list(reversed(paths))
    while waiting:
        path = waiting.pop()
        try:
            status = Path(path).stat()
            if stat.S_ISDIR(status.st_mode):
                if (status.st_dev, status.st_ino) not in entered:
                    waiting += sorted(map(str, Path(path).iterdir()), reverse=True)
                    entered.add((status.st_dev, status.st_ino))
                continue
        except OSError:
            pass  # Reading it says why.
        yield path


def read_json_object(path: str) -> bytes:
    """Returns a file's bytes, unpacked if it is gzipped. Raises UsageError if a glance shows that it is no report."""
    try:
        status = Path(path).stat()
        if not stat.S_ISREG(status.st_mode) and not stat.S_ISDIR(status.st_mode):
            raise UsageError(f"{path}: not a report: it is a pipe, a socket or a device")
        with Path(path).open("rb") as plain:
            packed = plain.peek(2).startswith(_GZIP)
            file = gzip.GzipFile(fileobj=plain) if packed else plain
            if not (start := file.read(_GLANCE)).lstrip(_PADDING).startswith(b"{"):
                raise UsageError(f"{path}: not a report: {'not a JSON object' if start else 'it is empty'}")
            file.seek(0)
            data = b"" if status.st_size > REPORT_LIMIT else file.read(REPORT_LIMIT + 1 if packed else status.st_size)
    except (OSError, EOFError, zlib.error) as error:
        raise UsageError(f"{path}: cannot read it: {getattr(error, 'strerror', None) or error}") from None
    if max(status.st_size, len(data)) > REPORT_LIMIT:
        raise UsageError(f"{path}: a report may be at most {format_size(REPORT_LIMIT)}")
    if b"\0" not in start and b'"schema_version"' not in data:
        raise UsageError(f"{path}: not a report: it has no `schema_version`")
    if not data[-_GLANCE:].rstrip(_PADDING).endswith(b"}"):
        raise UsageError(f"{path}: the report is truncated, or other text follows it")
    return data


def time_of(path: str, started: str | None) -> tuple[datetime, DatedBy]:
    """Returns the time of a run. A date in the path comes before the file's own, which copying changes."""
    with suppress(ValueError, OverflowError):
        time = datetime.fromisoformat((started or "").replace("Z", "+00:00"))
        return time.replace(tzinfo=time.tzinfo or timezone.utc).astimezone(timezone.utc), "started"
    for numbers in reversed(_DATE.findall(str(Path(path).absolute()))):
        with suppress(ValueError):
            year, month, day, hour, minute, second = (int(each or 0) for each in numbers)
            return datetime(year, month, day, hour, minute, second, tzinfo=timezone.utc), "name"
    try:
        return datetime.fromtimestamp(Path(path).stat().st_mtime, timezone.utc), "file"
    except (OSError, ValueError, OverflowError):
        raise UsageError(f"{path}: neither the report nor its file has a time") from None
