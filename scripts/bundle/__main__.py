"""Builds dist/hva-bundle-VERSION-ARCH.tar.gz: hva with its own Python, which runs wherever it is unpacked.

  bin/hva, bin/policy/   the command, and the policies that it uses
  runtime/               conda-forge's Python as conda-pack relocates it, and the wheels of requirements.lock
  share/                 the manual, the examples and the licenses

ARCH.lock, beside this file, pins conda-forge's packages. `--lock` writes those files anew.
"""

import argparse
import json
import os
import platform
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path
from subprocess import check_output

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
sys.path.append(str(HERE.parent))

import elf  # noqa: E402
from toolchain import CACHE, CONDA_FORGE, Conda, Installed, fetch, run  # noqa: E402

from hva.version import VERSION  # noqa: E402

MOST_BYTES = 120_000_000
PLATFORMS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}
PYTHON = "python3.12"
WANTED = "python=3.12", "libstdcxx"
PACKER = Installed("conda-pack==0.9.2 patchelf==0.19.3.0")
# conda-pack writes this in place of the build's folder. Python finds its files without it.
USUAL_PREFIX = "/opt/hva/runtime"
# What only a developer's or a desktop's Python needs, with the libraries that those modules would bring.
UNUSED = [
    *("site-packages/*", "config-*", "ensurepip", "idlelib", "lib2to3", "test", "tkinter", "turtledemo", "venv"),
    *("curses", "sqlite3", "**/__pycache__"),
    *(f"lib-dynload/{name}*" for name in ("_crypt", "_curses", "_sqlite3", "_test", "_tkinter", "nis", "readline")),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=ROOT / "dist", help="where the archive goes")
    parser.add_argument("--arch", default=platform.machine(), help="for another than this machine's, set CC too")
    parser.add_argument("--lock", action="store_true", help="pin the newest packages, and build nothing")
    arguments = parser.parse_args()
    if arguments.arch not in PLATFORMS:
        sys.exit(f"bundle: there is none for {arguments.arch}, only for {' and '.join(PLATFORMS)}")
    if arguments.lock:
        lock()
    else:
        print(build(arguments.arch, arguments.folder))


def lock() -> None:
    for arch, name in PLATFORMS.items():
        solve = ["micromamba", "create", "--dry-run", "--json", *CONDA_FORGE, "--platform", name, "--name", "hva-lock"]
        packages = json.loads(check_output([*solve, *WANTED]))["actions"]["LINK"]
        pins = sorted("{name}={version}={build}\n".format_map(package) for package in packages)
        (HERE / f"{arch}.lock").write_text("".join(pins))


def build(arch: str, folder: Path) -> Path:
    os.umask(0o022)
    environment, packer = fetch_python(arch), fetch("packer", PACKER)
    python = fetch_python(platform.machine()) / "bin" / PYTHON
    archive = folder / f"hva-bundle-{VERSION}-{arch}.tar.gz"
    archive.unlink(missing_ok=True)
    with tempfile.TemporaryDirectory(prefix="hva-bundle-") as name:
        scratch = Path(name)
        packed, root = scratch / "packed", scratch / "bundle"
        relocate(environment, packer, packed)
        add_python(packed, root, packer / "bin/patchelf")
        add_wheels(python, arch, scratch / "wheels", root / "runtime/lib" / PYTHON / "site-packages")
        add_own_files(root, environment)
        if problems := elf.problems(root):
            sys.exit("\n  ".join(["bundle: it would not run on every machine:", *problems]))
        # Unpacking or copying may change the files' times, and a shared file system may be read-only.
        options = ["-q", "-f", "-j0", "--invalidation-mode=unchecked-hash", "-s", root / "runtime", "-p", USUAL_PREFIX]
        run(python, "-I", "-m", "compileall", *options, root / "runtime/lib")
        pack(root, scratch / archive.name)
        folder.mkdir(parents=True, exist_ok=True)
        shutil.move(scratch / archive.name, archive)
    return archive


def fetch_python(arch: str) -> Path:
    return fetch(f"python-{arch}", Conda((HERE / f"{arch}.lock").read_text(), PLATFORMS[arch]))


def relocate(environment: Path, packer: Path, destination: Path) -> None:
    """Copies the environment, without the path that it was installed at."""
    archive = destination.with_suffix(".tar")
    options = ["--quiet", "--prefix", environment, "--dest-prefix", USUAL_PREFIX, "--output", archive]
    run("env", f"PYTHONPATH={packer}", sys.executable, "-m", "conda_pack.cli", *options, "--exclude", "share/*")
    destination.mkdir()
    run("tar", "--extract", "--no-same-owner", "--file", archive, "--directory", destination)


def add_python(packed: Path, root: Path, patchelf: Path) -> None:
    """Takes the interpreter, its standard library and the libraries that those need."""
    runtime, standard = root / "runtime", packed / "lib" / PYTHON
    for path in [path for pattern in UNUSED for path in standard.glob(pattern)]:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    shutil.copytree(standard, runtime / "lib" / PYTHON)
    (runtime / "bin").mkdir()
    shutil.copy(packed / "bin" / PYTHON, runtime / "bin/python3")

    # Under its usual name, a library of ours would be given to every driver that asks for the machine's.
    users = elf.elves(runtime)
    for user in users:
        for name in (name for name in user.needed if not elf.GLIBC_LIBRARY.fullmatch(name)):
            private = runtime / "lib" / name.replace(".so", "-hva.so", 1)
            if not private.exists():
                shutil.copy(packed / "lib" / name, private)
                run(patchelf, "--set-soname", private.name, private)
                users.append(elf.Elf.read(private))
            run(patchelf, "--replace-needed", name, private.name, user.path)
    (root / elf.SPARE_FOLDER).mkdir()
    for name in elf.SPARES:
        shutil.copy(packed / "lib" / name, root / elf.SPARE_FOLDER)


def add_wheels(python: Path, arch: str, wheels: Path, packages: Path) -> None:
    """Installs hva and what it needs. Left alone, pip would choose wheels for this machine's glibc."""
    locked = ["--quiet", "--constraint", ROOT / "requirements.lock", "--cache-dir", CACHE / "pip"]
    pip_wheel = [sys.executable, "-m", "pip", "wheel", *locked, "--no-deps", "--wheel-dir", wheels]
    run(*pip_wheel, "--no-build-isolation", ROOT)
    run(*pip_wheel, "ClusterShell")  # It is pure Python, and may be published as source only.
    tags = ["manylinux2014", *(f"manylinux_2_{minor}" for minor in range(17, elf.OLDEST_GLIBC[1] + 1))]
    platforms = [*(f"--platform={tag}_{arch}" for tag in tags), f"--platform=linux_{platform.machine()}"]
    options = ["--only-binary=:all:", "--no-compile", "--root-user-action=ignore", "--upgrade", "--target", packages]
    run(python, "-I", "-m", "pip", "install", *locked, *platforms, *options, *wheels.iterdir())
    # Scripts and these records have the build's paths.
    for path in [*packages.glob("bin"), *packages.glob("numpy/**/tests")]:
        shutil.rmtree(path)
    for path in packages.glob("*.dist-info/direct_url.json"):
        path.unlink()


def add_own_files(root: Path, environment: Path) -> None:
    packages = root / "runtime/lib" / PYTHON / "site-packages"
    for source, target in {"bin": root / "bin", "runtime": root / "runtime", "site-packages": packages}.items():
        shutil.copytree(HERE / "files" / source, target, dirs_exist_ok=True)
    # There is one copy of the policies, so what a site changes there holds however hva is started.
    (packages / "hva/policy").rename(root / "bin/policy")
    (packages / "hva/policy").symlink_to(os.path.relpath(root / "bin/policy", packages / "hva"))
    for name in "docs", "examples":
        shutil.copytree(ROOT / name, root / "share/hva" / name)
    for name in "README.md", "CHANGELOG.md", "LICENSE":
        shutil.copy(ROOT / name, root / "share/hva")
    shutil.copytree(environment / "share/licenses", root / "share/hva/licenses")  # GCC's, for the spares.
    for record in environment.glob("conda-meta/*.json"):
        licenses = Path(json.loads(record.read_text())["extracted_package_dir"], "info/licenses")
        if licenses.is_dir():
            shutil.copytree(licenses, root / "share/hva/licenses" / record.stem)


def pack(root: Path, archive: Path) -> None:
    """Writes an archive with no folder at its top, which every user may read once it is unpacked."""

    def for_everyone(member: tarfile.TarInfo) -> tarfile.TarInfo:
        member.uid, member.gid, member.uname, member.gname = 0, 0, "root", "root"
        member.mode = 0o755 if member.mode & 0o100 else 0o644
        return member

    with tarfile.open(archive, "w:gz", compresslevel=6, format=tarfile.GNU_FORMAT) as tar:
        for path in sorted(root.iterdir()):
            tar.add(path, path.name, filter=for_everyone)
    if (size := archive.stat().st_size) > MOST_BYTES:
        sys.exit(f"bundle: it has {size / 1e6:.1f} MB, and may have {MOST_BYTES / 1e6:.0f}")


if __name__ == "__main__":
    main()
