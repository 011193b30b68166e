"""Runs live hva as on a host with EFA or Cassini devices. The data goes over tcp, on the loopback.

    hva("-n", 2, "--backend", "sim-cuda", env=live(p5(), tmp_path))
    hva("-n", 2, env=live(p4d(), tmp_path, *P4D))
    hva("-n", 2, env=live(cray_ex(), tmp_path, failing={"cxi1": UNREACHABLE}))

`live` gives hva the tree's files and the stand-in of efa.c. The stand-in has these traits:

    cuda, rocr                     it was built for that GPU memory, and has found the runtime
    direct                         it also offers the fabric efa-direct
    emulated-read, emulated-write  the device lacks that operation
    in-order                       it takes the options for 128 bytes in order
    no-p2p, no-gdrcopy             efa, or cxi, can't do without calls to CUDA
    no-dmabuf, no-peer-memory      it refuses a registration by that route
    no-atomics                     it offers none
    no-service                     cxi opens no domain, as for a job without a VNI
    reach-each-other               the `failing` NICs lose only what they exchange with the others
    small-arrive                   they lose only what is above 1 KiB
    host-memory-works              they lose nothing, and refuse GPU memory
"""

import errno
import hashlib
import os
import pickle
import subprocess
from pathlib import Path
from typing import NamedTuple

from support.cli import ROOT
from support.toolchain import program

SOURCE = Path(__file__).with_suffix(".c")
P4D = ("cuda", "emulated-write")
P5 = ("cuda", "direct")
HEALTHY = {"efa": (*P5, "rocr"), "cxi": ("cuda", "rocr")}
# These stay the real machine's.
_NOT_THE_TREES = ("/proc/sys/kernel/hostname", "/dev/null", "/dev/kmsg")


class Failure(NamedTuple):
    """The error completion of a transfer: `err`, `prov_errno`, and what `fi_cq_strerror` says."""

    error: int
    provider_error: int
    text: str


# EFA's status for a peer that has never answered, as behind a security group that doesn't admit its own members.
UNREACHABLE = Failure(errno.EHOSTUNREACH, 15, "Unreachable remote - never received a response")
# No completion at all.
SILENCE = Failure(0, 0, "")


def library():
    """Builds the stand-in, once for each version of its source."""
    path = ROOT / ".cache/stand-ins" / f"libfabric-{hashlib.sha256(SOURCE.read_bytes()).hexdigest()[:12]}.so"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(f".{os.getpid()}")
        flags = ["-shared", "-fPIC", "-Wall", "-Werror", "-Wl,-Bsymbolic"]
        subprocess.run([program("cc"), *flags, "-o", draft, SOURCE, "-ldl"], check=True)
        draft.replace(path)
    return path


def stand_in(provider, nics, *traits, version="2.6", failing=None):
    """The environment for a libfabric with a domain on each of `nics`, which is {name: PCI address or None}.

    With no traits it is healthy, and takes either vendor's GPUs. `failing` is {name: Failure}, with one Failure for
    all: every transfer from or to those NICs ends with it.
    """
    suffix = "-rdm" if provider == "efa" else ""
    (failure,) = set((failing or {}).values()) or {UNREACHABLE}
    return {
        "HVA_LIBFABRIC_LIBRARY": str(library()),
        "STAND_IN_PROVIDER": provider,
        "STAND_IN_VERSION": version,
        "STAND_IN_DOMAINS": ",".join(f"{name}{suffix}={bdf or ''}" for name, bdf in nics.items()),
        "STAND_IN_TRAITS": ",".join(traits or HEALTHY[provider]),
        "STAND_IN_FAILING": ",".join(name + suffix for name in failing or ()),
        "STAND_IN_ERROR": str(failure.error),
        "STAND_IN_PROVIDER_ERROR": str(failure.provider_error),
        "STAND_IN_ERROR_TEXT": failure.text,
    }


def files_of(tree, folder, *, gpus=False):
    """The environment in which a live run reads the tree's files, laid over the machine's.

    No driver here has the tree's GPUs, which would fail the run, so they are left out unless asked for.
    """
    hidden = () if gpus else ("/proc/driver/nvidia", "/sys/class/kfd", "/dev/nvidia", "/dev/kfd", "/dev/dri")
    hidden += tuple(path for gpu in tree.gpus if not gpus for path in (gpu.folder, f"/sys/bus/pci/devices/{gpu.bdf}"))
    saved = pickle.dumps(
        {path: each for path, each in tree.files.items() if not path.startswith(hidden + _NOT_THE_TREES)}
    )
    path = folder / f"tree-{hashlib.sha256(saved).hexdigest()[:12]}.pickle"
    path.write_bytes(saved)
    return {**tree.environ, "LIVE_TREE": str(path)}


def live(tree, folder, *traits, gpus=False, **options):
    """The environment of a live run on the tree, with a domain on each of its EFA or Cassini devices."""
    nics = [nic for nic in tree.topology().nics if nic.provider]
    domains = {nic.name: nic.bdf for nic in nics}
    return files_of(tree, folder, gpus=gpus) | stand_in(nics[0].provider, domains, *traits, **options)
