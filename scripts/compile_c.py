"""Compiles the package's C libraries. Run as a script, it refreshes those of a checkout."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

PACKAGE = Path(__file__).resolve().parent.parent / "src/hva"
COMMON_FLAGS = ["-std=gnu11", "-O3", "-Wall", "-Wextra", "-fPIC", "-shared"]
WHAT_TO_INSTALL = "install gcc and libc6-dev (Debian, Ubuntu) or gcc and glibc-devel (RHEL, SUSE), or set CC"
KERNEL_UNITS = sorted(str(unit) for unit in PACKAGE.glob("drivers/gpu/kernels/*.c"))

# Each library, with its source, globs of what else it is built from, and its own flags.
LIBRARIES = {
    "drivers/libhva.so": ("drivers/native.c", [], ["-ffreestanding", "-fno-stack-protector", "-nostdlib"]),
    # The dot keeps Python from listing it as a module.
    "drivers/gpu/sim/libhva.sim.so": (
        "drivers/gpu/sim/runner.c",
        ["drivers/gpu/sim/*.h", "drivers/gpu/kernels/*.[ch]"],
        [*KERNEL_UNITS, "-ffp-contract=off", "-fno-strict-aliasing", "-Wl,-Bsymbolic", "-lm"],
    ),
}


def compile_all(destination: Path) -> None:
    """Builds each library under `destination`, unless it is newer than all that it is made from."""
    compiler = shlex.split(os.environ.get("CC") or "cc")
    for name, (source, includes, flags) in LIBRARIES.items():
        library = destination / name
        inputs = [Path(__file__), PACKAGE / source, *(file for glob in includes for file in PACKAGE.glob(glob))]
        if library.exists() and all(file.stat().st_mtime < library.stat().st_mtime for file in inputs):
            continue
        library.parent.mkdir(parents=True, exist_ok=True)
        if not shutil.which(compiler[0]):
            sys.exit(f"hva needs a C compiler to install, and finds no `{compiler[0]}`: {WHAT_TO_INSTALL}")
        command = [*compiler, *COMMON_FLAGS, str(PACKAGE / source), *flags, "-o", str(library)]
        if subprocess.run(command, check=False).returncode:
            sys.exit(f"`{compiler[0]}` could not build hva's {source}: {WHAT_TO_INSTALL}")


if __name__ == "__main__":
    compile_all(PACKAGE)
