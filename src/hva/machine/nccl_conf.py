"""Reads the files that NCCL and RCCL take their settings from, in their order and with their mistakes."""

import errno
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from hva.files.storage import valid_utf8
from hva.machine.files import Entry, Failure, Root
from hva.model.topology import ConfProblem, PciGpu

MAX_CONF_BYTES = 1 << 20
# A snapshot keeps the user's file here, so that it need not tell where the user's home is.
_SAVED_USER_FILE = "/hva-answers/user-{}.conf"
_LIBRARIES = {"nvidia": "nccl", "amd": "rccl"}
_SETTING = re.compile(r"(\ufeff?)([ \t]*)(export[ \t]+)?((?:NCCL|RCCL)_\w{1,200})(?!\w)([ \t]*=)?(.*)", re.ASCII)
_FILE_FLAWS = (
    (rb"\A(\xff\xfe|\xfe\xff)|N\0C\0C\0L\0_", "is UTF-16, so no line has an effect"),
    (rb"\r(NCCL|RCCL)_", "ends lines with CR alone, so they are read as one"),
)
# NCCL stops reading a number at its first other character.
_NUMBER = re.compile(r"\s*-?(0x[0-9a-fA-F]+|[0-9]+)(\s.*)?", re.ASCII)
_VALUE_FLAWS = (
    (r"""^\s*["']|["']\s*$""", "has quotes, which are read as part of the value"),
    (r"\s#", "has a comment after the value, which is read as part of it"),
    (r"\$[{(\w]|^~/", "has a `$` or `~` that only a shell would expand"),
    (r"^[ \t]|[ \t]\r?$|,[ \t]", "has a space, which is read as part of the value"),
    (r"\r$", "ends with CRLF, and RCCL and NCCL before 2.30 read the CR as part of the value"),
)
# A stray character in one of these names another part, or none.
_NAMING = ("NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "NCCL_NET", "NCCL_GRAPH_FILE")


class ConfFile(NamedTuple):
    # The name for messages.
    name: str
    path: str
    saved_path: str


class FileSettings(NamedTuple):
    """The settings that the files add to the environment."""

    values: dict[str, str]
    # The file that each value came from.
    files: dict[str, str]
    problems: list[ConfProblem]


def libraries_for(gpus: Sequence[PciGpu]) -> list[str]:
    """Returns `nccl`, `rccl`, or both if the GPUs don't tell which of them jobs use."""
    vendors = {gpu.vendor for gpu in gpus}
    return [library for vendor, library in _LIBRARIES.items() if vendor in vendors] or [*_LIBRARIES.values()]


def read_file_settings(root: Root, environ: Mapping[str, str], libraries: Sequence[str]) -> FileSettings:
    """Reads the user's file and then the system's. The first to set a name wins, and the environment beats both."""
    # A snapshot must not get these files whole: `files_to_save` gives it their settings.
    root, found = root.changed({}), FileSettings({}, {}, [])
    for file in {file.name: file for file in _conf_files(root, environ, libraries)}.values():
        content = _content(root, file)
        if isinstance(content, Failure):
            if content.errno != errno.ENOENT or file.name == environ.get("NCCL_CONF_FILE"):
                why = "it is above 1 MiB" if content.errno == errno.EFBIG else os.strerror(content.errno)
                found.problems.append(ConfProblem(valid_utf8(file.name), "unreadable", f"can't be read: {why}"))
        elif flaw := _flaw_of_file(content):
            found.problems.append(ConfProblem(valid_utf8(file.name), "ignored", flaw[0]))
        else:
            _take_lines(valid_utf8(file.name), content, environ, found)
    for other in (library for library in _LIBRARIES.values() if library not in libraries):
        content = _content(root, file := _system_file(other))
        names = [match[4] for _, match in _settings_in(content)] if isinstance(content, bytes) else []
        if lost := [name for name in names if name not in environ and name not in found.values]:
            text = f"sets {lost[0]}, but {libraries[0].upper()} reads /etc/{libraries[0]}.conf and not this file"
            # Images that serve both vendors have both files.
            if not root.exists(_system_file(libraries[0]).path):
                found.problems.append(ConfProblem(file.name, "ignored", text))
    return found


def files_to_save(root: Root, environ: Mapping[str, str]) -> dict[str, Entry]:
    """Returns the files as a snapshot keeps them: each setting on its own line, and nothing else."""
    root, saved = root.changed({}), dict[str, Entry]()
    for file in _conf_files(root, environ, [*_LIBRARIES.values()]):
        content = _content(root, file)
        if isinstance(content, Failure):
            saved |= {} if content.errno == errno.ENOENT else {file.saved_path: content}
        elif flaw := _flaw_of_file(content):
            saved[file.saved_path] = flaw[1]
        else:
            lines = {number: match[0] for number, match in _settings_in(content)}
            kept = (lines.get(number, "") + "\n" for number in range(1, max(lines, default=0) + 1))
            saved[file.saved_path] = "".join(kept).encode()
    return saved


def _conf_files(root: Root, environ: Mapping[str, str], libraries: Sequence[str]) -> Iterator[ConfFile]:
    for library in libraries:
        if (named := environ.get("NCCL_CONF_FILE")) == os.devnull:
            break
        if named:
            path = named if named.startswith("/") else f"/proc/self/cwd/{named}"
            yield ConfFile(named, path, _SAVED_USER_FILE.format("named"))
        else:
            saved = _SAVED_USER_FILE.format(library)
            paths = [f"{home}/.{library}.conf" for home in _homes(root, environ)]
            path = next((path for path in paths if root.errno(path) not in (errno.ENOENT, errno.EACCES)), saved)
            yield ConfFile(f"~/.{library}.conf", path, saved)
    yield from map(_system_file, libraries)


def _system_file(library: str) -> ConfFile:
    return ConfFile(*[f"/etc/{library}.conf"] * 3)


def _homes(root: Root, environ: Mapping[str, str]) -> list[str]:
    """Returns the user's home folders: HOME for NCCL 2.30 and later, and the password file's for earlier ones."""
    user = re.search(r"^Uid:\s*([0-9]+)", root.text("/proc/self/status") or "", re.MULTILINE)
    entries = (line.split(":") for line in (root.text("/etc/passwd") or "").splitlines()) if user else ()
    listed = [entry[5] for entry in entries if user and entry[5:] and entry[2] == user[1]]
    return [home for home in (environ.get("HOME"), *listed[:1]) if home]


def _content(root: Root, file: ConfFile) -> bytes | Failure:
    path = file.path if root.exists(file.path) or not root.exists(file.saved_path) else file.saved_path
    if code := root.errno(path):
        return Failure(code)
    content = root.raw(path) or b""
    return content if len(content) <= MAX_CONF_BYTES else Failure(errno.EFBIG)


def _flaw_of_file(content: bytes) -> tuple[str, bytes] | None:
    """Returns why its lines can't be told apart, and the few bytes that show it."""
    return next(((flaw, match[0]) for pattern, flaw in _FILE_FLAWS if (match := re.search(pattern, content))), None)


def _settings_in(content: bytes) -> Iterator[tuple[int, re.Match[str]]]:
    """Yields each line that is meant as a setting, with its number. NCCL reads bytes, so no encoding is guessed."""
    for number, line in enumerate(content.decode(errors="replace").split("\n"), 1):
        if match := _SETTING.match(line):
            yield number, match


def _take_lines(file: str, content: bytes, environ: Mapping[str, str], found: FileSettings) -> None:
    ignored: dict[str, ConfProblem] = {}
    for number, match in _settings_in(content):
        name, value, place = match[4], match[6], f"{file}:{number}"
        if why := _why_ignored(match):
            ignored.setdefault(name, ConfProblem(place, "ignored", f"{why}, so {name} is not set"))
        elif found.files.get(name) == file:
            if found.values[name] != value.removesuffix("\r"):
                text = f"sets {name} again, and the first value counts: {found.values[name]!r}"
                found.problems.append(ConfProblem(place, "ignored", text))
        elif name not in environ and name not in found.values:
            found.values[name], found.files[name] = value.removesuffix("\r"), file
            if flaw := _flaw_of(value):
                text = f"{flaw}: {name} is {value[:200]!r}"
                found.problems.append(ConfProblem(place, "misnames" if _names_a_part(name, value) else "misread", text))
    found.problems.extend(each for name, each in ignored.items() if name not in environ and name not in found.values)


def _why_ignored(line: re.Match[str]) -> str | None:
    mark, indent, export, _, equals, _ = line.groups()
    reasons = (
        (mark, "starts with a byte-order mark"),
        (export, "starts with `export`"),
        (indent, "starts with a space"),
        (not equals, "has no `=` after the name"),
        (equals != "=", "has a space before the `=`"),
    )
    return next((reason for applies, reason in reasons if applies), None)


def _flaw_of(value: str) -> str | None:
    if _NUMBER.fullmatch(value):
        return None
    return next((flaw for pattern, flaw in _VALUE_FLAWS if re.search(pattern, value)), None)


def _names_a_part(name: str, value: str) -> bool:
    """Tells whether a stray character changes what is named. It is harmless after a port, or in an exclusion."""
    harmless = value.startswith("^") or re.fullmatch(r"""[^\s"'$]*:[0-9]+(\s[^,]*)?""", value)
    # Another check judges the interface that the first name of a list takes.
    listed = name == "NCCL_SOCKET_IFNAME" and re.fullmatch(r"[\w.=-]+(, *[\w.-]+)+ *", value)
    return name in _NAMING and not (harmless or listed)
