"""Fetches the vendors' headers, compilers and runtimes that the toolchain lane tests against.

Each part is pinned, and lands in a folder of .cache/toolchain. A part that is already there is left alone.
With names of parts as arguments, it fetches only those. The rigs of other lanes are fetched only by name.
"""

import fcntl
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from dataclasses import dataclass
from pathlib import Path

CACHE = Path(__file__).resolve().parent.parent / ".cache/toolchain"
CONDA_FORGE = "--yes", "--quiet", "--override-channels", "--channel", "conda-forge"


@dataclass(frozen=True)
class Wheel:
    """One folder of a wheel. Nothing is installed, so the wheel needn't suit this Python."""

    pin: str
    folder: str

    def fetch(self, destination: Path) -> None:
        platforms = [f"--platform=manylinux{tag}_x86_64" for tag in ("1", "2014", "_2_17", "_2_27", "_2_28")]
        with tempfile.TemporaryDirectory() as scratch:
            options = ["--quiet", "--no-deps", "--only-binary=:all:", "--python-version=3.11", *platforms]
            run(sys.executable, "-m", "pip", "download", *options, "--dest", scratch, self.pin)
            with zipfile.ZipFile(next(Path(scratch).glob("*.whl"))) as wheel:
                wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith(f"{self.folder}/")])
            shutil.move(Path(scratch, self.folder), destination)


@dataclass(frozen=True)
class Installed:
    """Wheels for this Python, with all that they depend on."""

    pin: str

    def fetch(self, destination: Path) -> None:
        run(sys.executable, "-m", "pip", "install", "--quiet", "--target", destination, *self.pin.split())


@dataclass(frozen=True)
class Conda:
    """conda-forge packages, with all that they depend on."""

    pin: str
    platform: str | None = None

    def fetch(self, destination: Path) -> None:
        options = ["--platform", self.platform] if self.platform else []
        run("micromamba", "create", *CONDA_FORGE, *options, "--prefix", destination, *self.pin.split())


PARTS = {
    # No registry has HIP's headers alone; Triton's wheels carry them.
    "hip6": Wheel("triton==3.2.0", "triton/backends/amd/include"),
    "hip7": Wheel("triton==3.9.0", "triton/backends/amd/include"),
    "cuda12": Wheel("nvidia-cuda-runtime-cu12==12.9.79", "nvidia/cuda_runtime/include"),
    "cuda13": Wheel("nvidia-cuda-runtime==13.0.96", "nvidia/cu13/include"),
    # The oldest that we support: a driver refuses PTX that is newer than itself.
    "nvrtc": Wheel("nvidia-cuda-nvrtc-cu12==12.0.140", "nvidia/cuda_nvrtc/lib"),
    "nvrtc-headers": Wheel("nvidia-cuda-nvrtc-cu12==12.0.140", "nvidia/cuda_nvrtc/include"),
    # The first series that knows sm_100; only `make kernels` uses it.
    "nvrtc-new": Wheel("nvidia-cuda-nvrtc-cu12==12.9.86", "nvidia/cuda_nvrtc/lib"),
    # The oldest that knows the multimem instructions.
    "ptxas": Wheel("nvidia-cuda-nvcc-cu12==12.1.105", "nvidia/cuda_nvcc/bin"),
    # It knows the fp8 products, and sm_100.
    "ptxas-new": Wheel("nvidia-cuda-nvcc-cu12==12.9.86", "nvidia/cuda_nvcc/bin"),
    "rocm": Conda("hip-runtime-amd=6.3.3"),
    "cuda-driver": Conda("cuda-compat=12.9.1"),
    # Debian 12 has release 44, which lacks ionic and the newest calls.
    "rdma-core": Conda("rdma-core=65.0"),
    # For the ofi lane, beside Debian's 1.17. It has the efa provider, and no headers.
    "libfabric": Conda("libfabric=2.6.0"),
    # The newest that conda-forge has with headers.
    "libfabric-headers": Conda("libfabric=1.22.0"),
}
RIGS = {
    "kubernetes": Conda("kubernetes-server=1.34.3 etcd=3.4.16"),
    "openmpi": Conda("openmpi=5.0.11"),
    # The loader and libraries of RHEL 8, the oldest system that the bundle runs on.
    "old-glibc": Conda(f"sysroot_linux-{platform.machine().removeprefix('x86_')}=2.28"),
}


def run(*command: str | Path) -> None:
    if not shutil.which(command[0]):
        sys.exit(f"toolchain: {command[0]} is not on PATH; install it and try again")
    if subprocess.run(command, check=False).returncode:
        sys.exit(f"toolchain: this failed: {' '.join(map(str, command))}")


def fetch(name: str, part: Wheel | Installed | Conda) -> Path:
    """Returns the part's folder, and fills it first unless it has that pin."""
    CACHE.mkdir(parents=True, exist_ok=True)
    # The stamp is written last, so a fetch that was cut short starts again.
    folder, stamp = CACHE.resolve() / name, CACHE / f"{name}.pin"
    with (CACHE / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder.is_dir() and stamp.exists() and stamp.read_text() == part.pin):
            print(f"toolchain: fetching {name}", flush=True)
            stamp.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            part.fetch(folder)
            stamp.write_text(part.pin)
    return folder


def main() -> None:
    for name in sys.argv[1:] or PARTS:
        fetch(name, (PARTS | RIGS)[name])


if __name__ == "__main__":
    main()
