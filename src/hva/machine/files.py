"""The one way to read a machine's files, whether it is the live machine, a saved one, or either with changes."""

import errno
import os
import re
import stat
from collections.abc import Mapping
from dataclasses import dataclass

# No file that describes a machine is larger, and a saved tree may hold anything.
MAX_FILE_BYTES = 32 << 20
_MAX_LINKS = 40


@dataclass(frozen=True)
class Link:
    target: str


@dataclass(frozen=True)
class Failure:
    """A path that is there but can't be read, listed or opened. With ENOENT it isn't there."""

    errno: int


@dataclass(frozen=True)
class Folder:
    pass


@dataclass(frozen=True)
class _OnDisk:
    """A file whose content hasn't been read. Only a regular one ever is: a device or a FIFO might block."""

    regular: bool


Entry = bytes | Link | Failure | Folder
Overlay = Mapping[str, Entry | str]
ABSENT = Failure(errno.ENOENT)


def _natural(name: str) -> list[str | int]:
    """Returns a sort key that puts mlx5_2 before mlx5_10."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]{1,30})", name))]


class Root:
    """A machine's files. What is missing, empty or unreadable is None, and `errno` tells why.

    Paths start at the root, with or without a slash. Links are followed as under chroot, so none leads outside.
    `overlay` replaces or adds entries, in order; its paths may pass through links. With `path=None` it is all there
    is.
    """

    def __init__(self, path: str | os.PathLike[str] | None = "/", overlay: Overlay | None = None) -> None:
        self._base = None if path is None else os.fspath(path).rstrip("/")
        self._record = False
        self.seen: dict[str, Entry] = {}
        # These are keyed by real paths: a slash before each part, and no links. The root itself is "".
        self._overlay: dict[str, Entry] = {}
        self._added: dict[str, set[str]] = {}
        # Folders that only the overlay has. The disk may have a link of that name, which must not be followed.
        self._made: set[str] = {""} if path is None else set()
        self._folders: dict[str, str] = {}
        self._lay(overlay or {})

    def changed(self, overlay: Overlay) -> "Root":
        """Returns the same machine with `overlay` on top."""
        root = Root(self._base)
        root._overlay = dict(self._overlay)
        root._added = {folder: set(names) for folder, names in self._added.items()}
        root._made = set(self._made)
        root._lay(overlay)
        return root

    def recording(self) -> "Root":
        """Returns the same machine, which records in `seen` an overlay that gives an empty root the same answers."""
        root = self.changed({})
        root._record = True
        return root

    def raw(self, path: str) -> bytes | None:
        content = self._read(path)
        return content or None if isinstance(content, bytes) else None

    def text(self, path: str) -> str | None:
        """Returns the file's text without the white space around it."""
        return _decode(self._read(path))

    def number(self, path: str, base: int = 10) -> int | None:
        return parse_number(self.text(path), base)

    def errno(self, path: str) -> int:
        """Returns the errno with which reading the file fails, or 0."""
        content = self._read(path)
        return content.errno if isinstance(content, Failure) else 0

    def exists(self, path: str) -> bool:
        return self._find(path)[1] != ABSENT

    def resolve(self, path: str) -> str | None:
        """Returns the path with every link followed, if it is there."""
        real, entry = self._find(path)
        return None if entry == ABSENT else real or "/"

    def link_name(self, path: str) -> str | None:
        """Returns the last part of a link's target, which need not be there: how sysfs names a device's driver."""
        entry = self._find(path, follow=False)[1]
        return _decode(os.fsencode(entry.target.rstrip("/").rpartition("/")[2])) if isinstance(entry, Link) else None

    def names(self, folder: str) -> list[str]:
        """Lists the folder, in natural order."""
        # A name that isn't UTF-8 couldn't be put into a report.
        return sorted((name for name in self._list(folder)[1] if name.isprintable()), key=_natural)

    def texts(self, folder: str) -> dict[str, str]:
        """Reads every file of the folder that has text, in no order. Much quicker than asking for each."""
        real, names = self._list(folder)
        found = {}
        for name, regular in names.items():
            path = f"{real}/{name}"
            if text := _decode(self._load(path) if regular else self._read(path)):
                found[name] = text
        return found

    def access(self, path: str) -> int:
        """Returns the errno with which opening a device node for reading and writing would fail, or 0.

        EPERM is a device cgroup's answer, EACCES that of the node's mode. A plain file stands for a saved node.
        """
        real, entry = self._find(path)
        if isinstance(entry, _OnDisk) and not entry.regular and (code := _access(f"{self._base}{real}")):
            entry = self._note(real, Failure(code))
        return entry.errno if isinstance(entry, Failure) else 0

    def _lay(self, overlay: Overlay) -> None:
        for path, entry in overlay.items():
            folder, _, name = path.rstrip("/").rpartition("/")
            if name not in ("", ".", ".."):
                self._put(self._make_folder(folder), name, entry.encode() if isinstance(entry, str) else entry)

    def _make_folder(self, path: str) -> str:
        real, entry = self._find(path)
        if isinstance(entry, Folder):
            return real
        real = ""
        for name in filter(None, path.split("/")):
            below, entry = self._find(f"{real}/{name}")
            real = below if isinstance(entry, Folder) else self._put(real, name, Folder())
        return real

    def _put(self, folder: str, name: str, entry: Entry) -> str:
        path = f"{folder}/{name}"
        before = self._entry(path)
        if isinstance(entry, Folder) and entry != before:
            self._made.add(path)
        if isinstance(before, Link | Folder) and entry != before:
            self._folders.clear()
        self._overlay[path] = entry
        self._added.setdefault(folder, set()).add(name)
        return path

    def _find(self, path: str, follow: bool = True) -> tuple[str, Entry | _OnDisk]:
        """Returns the real path and its entry. Folders are cached, since most reads share theirs with the last."""
        folder, _, name = path.rpartition("/")
        if folder not in self._folders:
            real, entry = self._walk("", folder, follow=True)
            if not isinstance(entry, Folder):
                return real, entry if isinstance(entry, Failure) else ABSENT
            self._folders[folder] = real
        return self._walk(self._folders[folder], name, follow)

    def _walk(self, real: str, path: str, follow: bool) -> tuple[str, Entry | _OnDisk]:
        ahead = path.split("/")[::-1]
        entry: Entry | _OnDisk = Folder()
        links = 0
        while ahead:
            name = ahead.pop()
            if not isinstance(entry, Folder):
                return real, entry if isinstance(entry, Failure) else ABSENT
            if name == "..":
                real = real.rpartition("/")[0]
            elif name not in ("", "."):
                entry = self._entry(f"{real}/{name}")
                if not isinstance(entry, Link) or not (follow or ahead):
                    real = f"{real}/{name}"
                elif (links := links + 1) > _MAX_LINKS:
                    return real, Failure(errno.ELOOP)
                else:
                    ahead += entry.target.split("/")[::-1]
                    real, entry = "" if entry.target.startswith("/") else real, Folder()
        return real, entry

    def _entry(self, real: str) -> Entry | _OnDisk:
        entry: Entry | _OnDisk | None = self._overlay.get(real)
        if entry is None:
            entry = ABSENT if real.rpartition("/")[0] in self._made else _inspect(f"{self._base}{real}")
        if self._record and entry != ABSENT:
            # A file's presence is recorded at once, and its content only when it is read.
            self.seen.setdefault(real, b"" if isinstance(entry, _OnDisk | bytes) else entry)
        return entry

    def _read(self, path: str) -> bytes | Failure:
        real, entry = self._find(path)
        if isinstance(entry, Failure):
            return entry
        if isinstance(entry, bytes):
            self._note(real, entry)
            return entry
        if isinstance(entry, _OnDisk):
            return self._load(real) if entry.regular else b""
        return Failure(errno.EISDIR)

    def _load(self, real: str) -> bytes | Failure:
        content = _read_file(f"{self._base}{real}")
        self._note(real, content)
        return content

    def _list(self, folder: str) -> tuple[str, dict[str, bool]]:
        """Returns the folder's real path and its names, each with whether it is a regular file on disk."""
        real, entry = self._find(folder)
        if not isinstance(entry, Folder):
            return real, {}
        names = {} if real in self._made else _list_folder(f"{self._base}{real}/")
        for name in self._added.get(real, ()):
            names[name] = False
            if self._overlay[f"{real}/{name}"] == ABSENT:
                del names[name]
        if self._record:
            for name in names:
                self._entry(f"{real}/{name}")
        return real, names

    def _note(self, real: str, entry: Entry) -> Entry:
        if self._record:
            self.seen[real] = entry
        return entry


def parse_number(text: str | None, base: int = 10) -> int | None:
    """Returns the number, if the text is one that a kernel could have printed."""
    try:
        number = int(text or "", base)
    except ValueError:
        return None
    return number if -(1 << 63) <= number < 1 << 64 else None


def _decode(content: bytes | Failure) -> str | None:
    return content.decode(errors="replace").strip() or None if isinstance(content, bytes) else None


def _failure(error: OSError) -> Failure:
    return Failure(error.errno or errno.EIO)


def _inspect(path: str) -> Entry | _OnDisk:
    try:
        mode = os.lstat(path).st_mode
        if stat.S_ISLNK(mode):
            return Link(os.readlink(path))  # noqa: PTH115 - pathlib would tidy the target
    except OSError as error:
        return _failure(error)
    except ValueError:  # A name taken from a file's content may hold a NUL.
        return ABSENT
    return Folder() if stat.S_ISDIR(mode) else _OnDisk(stat.S_ISREG(mode))


def _list_folder(path: str) -> dict[str, bool]:
    try:
        with os.scandir(path) as entries:
            return {entry.name: entry.is_file(follow_symlinks=False) for entry in entries}
    except OSError:
        return {}


def _read_file(path: str) -> bytes | Failure:
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError as error:
        return _failure(error)
    try:
        content = bytearray()
        while chunk := os.read(descriptor, 65536):
            content += chunk
            if len(content) > MAX_FILE_BYTES:
                return Failure(errno.EFBIG)
        return bytes(content)
    except OSError as error:
        return _failure(error)
    finally:
        os.close(descriptor)


def _access(path: str) -> int:
    if os.access(path, os.R_OK | os.W_OK):
        return 0
    import ctypes  # os.access doesn't say why.

    refused = ctypes.CDLL(None, use_errno=True).access(os.fsencode(path), os.R_OK | os.W_OK)
    return ctypes.get_errno() if refused else 0
