"""Saves the files that hva read on a machine, and opens such an archive or a folder as a machine again."""

import errno
import io
import os
import tarfile
import time
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

import msgspec

from hva.files.storage import read_input, valid_utf8
from hva.machine.files import MAX_FILE_BYTES, Entry, Failure, Folder, Link, Root
from hva.machine.topology import relevant_environ
from hva.model.errors import UsageError
from hva.model.units import MiB, format_size
from hva.version import VERSION

MANIFEST = "hva-snapshot.json"
# Raised only when an older hva would misread a snapshot. Keys that it doesn't know, it ignores.
FORMAT = 1
# An archive is held in memory. A node with 16 NICs of 1,024 GID slots takes 33 MiB.
_MAX_UNPACKED = 256 * MiB
_MAX_PATH = 4096
# Marks a machine that was saved without the files that NCCL's settings name and without NVML's word on MIG mode, so
# that their absence says nothing.
OLDER_SNAPSHOT = "/hva-answers/older-snapshot"


class Sysroot(NamedTuple):
    """A machine: its files, and the environment in which to judge them."""

    root: Root
    environ: Mapping[str, str]


class _Versioned(msgspec.Struct):
    format: int


class _Manifest(_Versioned):
    """The parts of a snapshot that a tar archive has no place for."""

    hva_version: str = ""
    environ: dict[str, str] = {}
    # The name of the error that each path gave.
    errors: dict[str, str] = {}
    # Whether the hva that wrote it looked for the files that NCCL's settings name.
    job_files: bool = False


def open_sysroot(path: str | None) -> Sysroot:
    """Opens the machine in a folder or tar archive; with None, this one. Raises UsageError.

    An archive is read into memory, so nothing is ever unpacked. A snapshot, packed or not, brings its own
    environment; any other tree is judged in ours.
    """
    if path is None:
        return Sysroot(Root(), os.environ)
    root = Root(path) if path and os.path.isdir(path) else Root(None, _read_archive(path))  # noqa: PTH112 - never raises
    if root.exists(MANIFEST):
        manifest = _read_manifest(root.raw(MANIFEST) or b"", path)
        codes = {name: code for code, name in errno.errorcode.items()}
        failures = {name: Failure(codes.get(error, errno.EIO)) for name, error in manifest.errors.items()}
        marks = {OLDER_SNAPSHOT: b""} if manifest.hva_version and not manifest.job_files else {}
        return Sysroot(root.changed({**failures, **marks}), manifest.environ)
    if not root.names("/sys") and not root.names("/proc"):
        raise UsageError(f"{path}: this is not a saved machine: it has nothing under sys/ or proc/")
    return Sysroot(root, os.environ)


def open_once(path: str | None) -> Sysroot:
    """Opens a machine as `open_sysroot` does, but reads an archive only once. Forked children inherit it."""
    return open_sysroot(None) if path is None else _open_saved(path)


_open_saved = cache(open_sysroot)


def answer_path(question: str) -> str:
    """Returns the path under which a snapshot keeps an answer that only the live machine could give."""
    return f"/hva-answers/{question}.json"


def pack(seen: Mapping[str, Entry], environ: Mapping[str, str]) -> bytes:
    """Returns a .tar.gz of what a recording root has seen."""
    failed = {path: entry.errno for path, entry in seen.items() if isinstance(entry, Failure)}
    errors = {valid_utf8(path): errno.errorcode.get(code, "EIO") for path, code in sorted(failed.items())}
    manifest = _Manifest(FORMAT, VERSION, relevant_environ(environ), errors, job_files=True)
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz", compresslevel=6, format=tarfile.GNU_FORMAT) as archive:
        _add(archive, MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)) + b"\n")
        for path in sorted(seen):
            _add(archive, path.lstrip("/"), seen[path])
    return packed.getvalue()


def _add(archive: tarfile.TarFile, name: str, entry: Entry) -> None:
    member = tarfile.TarInfo(name)
    member.mtime = int(time.time())
    content = entry if isinstance(entry, bytes) else b""
    member.size = len(content)
    if isinstance(entry, Folder):
        member.type, member.mode = tarfile.DIRTYPE, 0o755
    elif isinstance(entry, Link):
        member.type, member.linkname = tarfile.SYMTYPE, entry.target
    archive.addfile(member, io.BytesIO(content))


def _read_manifest(data: bytes, path: str) -> _Manifest:
    try:
        version = msgspec.json.decode(data, type=_Versioned).format
        if version != FORMAT:
            raise UsageError(f"{path}: the snapshot has format {version}, and hva {VERSION} reads format {FORMAT}")
        return msgspec.json.decode(data, type=_Manifest)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise UsageError(f"{path}: {MANIFEST} is damaged: {error}") from None


def _read_archive(path: str) -> dict[str, Entry]:
    packed = io.BytesIO(read_input(path, "snapshot", _MAX_UNPACKED))
    try:
        with tarfile.open(fileobj=io.BytesIO(_decompress(packed, path)), mode="r:") as archive:
            entries: dict[str, Entry] = {}
            for member in archive:
                entries[_checked_name(member, path)] = _entry_of(archive, member)
            return entries
    except UsageError:
        raise
    except Exception:  # Each decompressor has errors of its own, and a Python may be built without some of them.
        raise UsageError(f"{path}: this is neither a folder nor a whole tar archive") from None


def _decompress(packed: io.BytesIO, path: str) -> bytes:
    """Decompresses the whole archive, because the checksum that reveals damage comes last."""
    with tarfile.open(fileobj=packed) as archive:
        stream = archive.fileobj
        stream.seek(0)
        data = stream.read(_MAX_UNPACKED + 1)
    if len(data) > _MAX_UNPACKED:
        raise UsageError(f"{path}: a snapshot may unpack to at most {format_size(_MAX_UNPACKED)}")
    return data


def _checked_name(member: tarfile.TarInfo, path: str) -> str:
    name = member.name
    if name.startswith("/") or ".." in Path(name).parts or len(name) > _MAX_PATH:
        raise UsageError(f"{path}: the archive holds a path that leads outside it: {name[:200]}")
    return name


def _entry_of(archive: tarfile.TarFile, member: tarfile.TarInfo) -> Entry:
    if member.isdir():
        return Folder()
    if member.issym():
        return Link(member.linkname)
    if member.islnk():
        return Link("/" + member.linkname)
    if member.size > MAX_FILE_BYTES or member.issparse():
        return Failure(errno.EFBIG)
    content = archive.extractfile(member)
    return content.read() if content else b""
