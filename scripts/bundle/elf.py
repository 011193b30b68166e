"""Reads what a bundle's programs and libraries ask of the loader, and finds what a machine might not give them."""

import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

OLDEST_GLIBC = (2, 28)
GLIBC_LIBRARY = re.compile(r"lib(c|m|dl|rt|util|pthread|resolv)\.so\.\d|ld-linux[-\w]*\.so\.\d")
# What a manylinux wheel may expect of a machine, beyond glibc. They lie where the loader doesn't look.
SPARES = "libgcc_s.so.1", "libstdc++.so.6", "libz.so.1"
SPARE_FOLDER = "runtime/spare"
# The marks of a name that no machine's library has: ours, and the hash that a wheel's libraries carry.
PRIVATE_NAME = re.compile(r"-hva\.so|-[0-9a-f]{8}\b")


@dataclass(frozen=True)
class Elf:
    path: Path
    needed: list[str]
    folders: list[str]
    glibc_versions: set[str]

    @classmethod
    def read(cls, path: Path) -> "Elf":
        command = ["readelf", "--wide", "--dynamic", "--version-info", path]
        text = subprocess.check_output(command, text=True, env=os.environ | {"LC_ALL": "C"})
        folders = [each for paths in re.findall(r"\(R(?:UN)?PATH\).*\[(.+)\]", text) for each in paths.split(":")]
        needs = text.partition("Version needs section")[2]
        versions = set(re.findall(r"Name: GLIBC_(\S+)", needs))
        return cls(path, re.findall(r"\(NEEDED\).*\[(.+)\]", text), folders, versions)

    def finds(self, name: str) -> Path | None:
        """Returns the file of that name in the folders that this one names."""
        paths = (Path(folder.replace("$ORIGIN", str(self.path.parent)), name) for folder in self.folders)
        return next((path for path in paths if path.exists()), None)


def elves(root: Path) -> list[Elf]:
    files = (path for path in sorted(root.rglob("*")) if path.is_file() and not path.is_symlink())
    return [Elf.read(path) for path in files if _is_elf(path)]


def problems(root: Path) -> list[str]:
    """Returns what would stop the bundle on the oldest glibc, or would hide a library of the machine from a driver."""
    return [f"{elf.path.relative_to(root)} {problem}" for elf in elves(root) for problem in _problems(elf, root)]


def _problems(elf: Elf, root: Path) -> Iterator[str]:
    for version in sorted(elf.glibc_versions):
        if not re.fullmatch(r"[\d.]+", version) or tuple(map(int, version.split(".")[:2])) > OLDEST_GLIBC:
            yield f"needs GLIBC_{version}, which glibc {'.'.join(map(str, OLDEST_GLIBC))} lacks"
    for folder in elf.folders:
        if not folder.startswith("$ORIGIN"):
            yield f"looks for libraries in {folder}, outside the bundle"
    # Only numpy loads the spares.
    may_use_spares = elf.path.is_relative_to(root / SPARE_FOLDER) or {"numpy", "numpy.libs"} & {*elf.path.parts}
    for name in elf.needed:
        if GLIBC_LIBRARY.fullmatch(name) or (may_use_spares and (root / SPARE_FOLDER / name).exists()):
            continue
        if not elf.finds(name):
            yield f"needs {name}, which the bundle lacks"
        elif not PRIVATE_NAME.search(name):
            yield f"loads the bundle's {name}, which would hide the machine's"


def _is_elf(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"
