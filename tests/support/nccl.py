"""Where the Makefile puts NCCL's wheels. Asking for one that is missing fails the test."""

import pytest

from support.cli import ROOT

VERSIONS = NEWER, OLDER = "2.32.7", "2.28.9"


def libnccl(version=NEWER):
    path = ROOT / ".cache/nccl" / version / "nvidia/nccl/lib/libnccl.so.2"
    if not path.exists():
        pytest.fail(f"{path} is missing; `make test-nccl` fetches it", pytrace=False)
    return path.resolve()


def version_of(library):
    return library.parents[3].name
