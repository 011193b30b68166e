"""Compiles a unit for an AMD GPU with the machine's own hiprtc, and caches the code between runs.

The compiler runs in a process of its own, because it crashes on an architecture that it doesn't know.
"""

import hashlib
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p, create_string_buffer
from pathlib import Path

from hva.drivers.call_hooks import in_flight
from hva.drivers.errors import DriverError, LibraryError
from hva.drivers.library import Library
from hva.drivers.table import Entry, Table

# hiprtcResult and nvrtcResult agree on these.
_RESULTS = {1: "OUT_OF_MEMORY", 2: "PROGRAM_CREATION_FAILURE", 3: "INVALID_INPUT", 4: "INVALID_PROGRAM"}

OVERRIDE = "HVA_HIPRTC_LIBRARY"
# Without contraction a product is rounded before it is added, as on every other back end.
OPTIONS = ("-O3", "-ffp-contract=off")

_RESULTS |= {5: "INVALID_OPTION", 6: "COMPILATION", 7: "BUILTIN_OPERATION_FAILURE", 11: "INTERNAL_ERROR"}


def entries(prefix: str, product: str) -> list[Entry]:
    """Declares the calls of `hiprtc` or `nvrtc`. `product` is what they name the output: `Code` or `PTX`."""
    texts = POINTER(c_char_p)
    return [
        Entry("create", f"{prefix}CreateProgram", [POINTER(c_void_p), c_char_p, c_char_p, c_int, texts, texts]),
        Entry("compile", f"{prefix}CompileProgram", [c_void_p, c_int, texts]),
        Entry("log_size", f"{prefix}GetProgramLogSize", [c_void_p, POINTER(c_size_t)]),
        Entry("log", f"{prefix}GetProgramLog", [c_void_p, c_char_p]),
        Entry("output_size", f"{prefix}Get{product}Size", [c_void_p, POINTER(c_size_t)]),
        Entry("output", f"{prefix}Get{product}", [c_void_p, c_char_p]),
        Entry("destroy", f"{prefix}DestroyProgram", [POINTER(c_void_p)]),
    ]


class Compiler:
    def __init__(self, library: Library, prefix: str, product: str) -> None:
        self._table = Table(
            entries(prefix, product),
            library.address_of,
            error_name=lambda code: f"{prefix.upper()}_ERROR_{_RESULTS.get(code, code)}",
            injected_error=11,
        )
        # The last compilation's messages.
        self.log = ""

    def compile(self, source: str, options: Sequence[str]) -> bytes:
        """Raises DriverError, with the compiler's log."""
        table, program = self._table, c_void_p()
        table.call("create", byref(program), source.encode(), b"unit.cu", 0, None, None)
        try:
            encoded = (c_char_p * len(options))(*(option.encode() for option in options))
            code = table.attempt("compile", program, len(options), encoded)
            self.log = self._fetch("log", program).rstrip(b"\0\n").decode(errors="replace")
            if code:
                symbol = table.entries["compile"].symbol
                raise DriverError(symbol, code, f"{table.error_name(code)}: {self.log}", " ".join(options))
            return self._fetch("output", program)
        finally:
            table.call("destroy", byref(program))

    def _fetch(self, op: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._table.call(f"{op}_size", program, byref(size))
        text = create_string_buffer(size.value + 1)
        self._table.call(op, program, text)
        return text.raw[: size.value]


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
    """Finds the file that holds hiprtc, preferring that of the runtime in use. ROCm 6 has it in the runtime too."""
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
    """Compiles in the child process: source on stdin, the code object on stdout, and messages on stderr."""
    with os.fdopen(os.dup(1), "wb") as output:
        os.dup2(2, 1)
        try:
            compiler = Compiler(Library([], OVERRIDE), "hiprtc", "Code")
            output.write(compiler.compile(sys.stdin.read(), [f"--offload-arch={sys.argv[1]}", *OPTIONS]))
        except DriverError as error:
            sys.exit(error.name)
        except LibraryError as error:
            sys.exit(str(error))


def cached(key: Sequence[str], build: Callable[[], bytes]) -> bytes:
    """Returns what `build` gave for this key in an earlier run, or gives now. No fault of the cache fails a run."""
    folder = _folder()
    if folder is None:
        return build()
    entry = folder / hashlib.sha256("\0".join(key).encode()).hexdigest()
    content = _read(entry)
    if content is None:
        content = build()
        with suppress(OSError):
            _write(entry, content)
    return content


def _folder() -> Path | None:
    for root in (Path(os.environ.get("XDG_CACHE_HOME", "")), Path(os.path.expanduser("~/.cache"))):  # noqa: PTH111
        if root.is_absolute():
            return root / "hva/kernels"
    return None


def _seal(entry: Path, content: bytes) -> bytes:
    """Starts each entry, so that one that was cut short, damaged or renamed is never loaded."""
    return hashlib.sha256(entry.name.encode() + content).digest()


def _read(entry: Path) -> bytes | None:
    try:
        # Under sudo the home may be another user's, whose code must not run as ours.
        stored = entry.read_bytes() if entry.stat().st_uid == os.geteuid() else b""
    except OSError:
        return None
    seal, content = stored[:32], stored[32:]
    return content if seal == _seal(entry, content) else None


def _write(entry: Path, content: bytes) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as staging:
        draft = Path(staging, entry.name)
        draft.write_bytes(_seal(entry, content) + content)
        draft.replace(entry)
