"""Compiles for an AMD GPU with the machine's own hiprtc.

The compiler runs in a process of its own, because it crashes on an architecture that it doesn't know.
"""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

from hva.drivers.call_hooks import in_flight
from hva.drivers.errors import DriverError, LibraryError
from hva.drivers.gpu.kernels.cache import cached
from hva.drivers.gpu.kernels.rtc import Compiler
from hva.drivers.library import Library

OVERRIDE = "HVA_HIPRTC_LIBRARY"
# Without contraction a product is rounded before it is added, as on every other back end.
OPTIONS = ("-O3", "-ffp-contract=off")


def code_object(source: str, arch: str) -> bytes:
    """Raises LibraryError where there is no hiprtc, and DriverError where it fails."""
    library = _locate()
    # hiprtcVersion stays the same from release to release, so the file stands for the version.
    status = library.stat()
    version = f"{library} {status.st_size} {status.st_mtime_ns}"
    return cached([source, arch, version, *OPTIONS], lambda: _compile_apart(library, source, arch))


def _mapped() -> list[tuple[range, Path]]:
    lines = re.findall(r"^(\w+)-(\w+) [^/\n]*(/.*)$", Path("/proc/self/maps").read_text(errors="replace"), re.MULTILINE)
    return [(range(int(start, 16), int(end, 16)), Path(file)) for start, end, file in lines]


def _locate() -> Path:
    """The file that holds hiprtc, by preference that of the runtime in use. ROCm 6 has it in the runtime too."""
    runtimes = list(dict.fromkeys(file for _, file in _mapped() if file.name.startswith("libamdhip64.so")))
    sonames = ["libhiprtc.so.7", "libhiprtc.so.6", "libhiprtc.so"]
    beside = [runtime.with_name(name) for runtime in runtimes for name in sonames]
    installed = [Path(os.environ.get("ROCM_PATH") or "/opt/rocm", "lib", name) for name in sonames]
    library = Library([str(name) for name in (*beside, *runtimes, *sonames, *installed)], OVERRIDE)
    address = library.address_of("hiprtcCompileProgram")
    for addresses, file in _mapped():
        if address and address in addresses and file.exists():
            return file
    raise LibraryError(f"cannot find hiprtc; install ROCm's libhiprtc or set {OVERRIDE}")


def _compile_apart(library: Path, source: str, arch: str) -> bytes:
    # With -c and our own path, the child imports this very package and nothing from the working directory.
    program = f"import sys; sys.path[:] = {sys.path!r}; from {__name__} import serve; serve()"
    with in_flight("hiprtcCompileProgram"):
        child = subprocess.run(
            [sys.executable, "-c", program, arch],
            input=source.encode(),
            capture_output=True,
            env=os.environ | {OVERRIDE: str(library)},
            check=False,
        )
    if child.returncode == 0 and child.stdout:
        return child.stdout
    cause = child.stderr.decode(errors="replace").strip()
    if child.returncode < 0:
        cause = f"a crash ({signal.strsignal(-child.returncode)}); {library.name} may be too old for this GPU"
    raise DriverError("hiprtcCompileProgram", 0, cause or "no output", arch)


def serve() -> None:
    """The child: source on stdin, the code object on stdout, and whatever the compiler prints on stderr."""
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        try:
            compiler = Compiler(Library([], OVERRIDE), "hiprtc", "Code")
            output.write(compiler.compile(sys.stdin.read(), [f"--offload-arch={sys.argv[1]}", *OPTIONS]))
        except DriverError as error:
            sys.exit(error.name)
        except LibraryError as error:
            sys.exit(str(error))
