"""The lane runs real NCCL and its test double over the simulator, as on a machine with no GPU and no NIC."""

import os
import re
from pathlib import Path

import pytest

from support.bare_machine import sitecustomize
from support.nccl import VERSIONS, libnccl

_OF_THE_SITE = re.compile(r"\w+_VISIBLE_DEVICES|(NCCL|RCCL|SLURM|SLURMD|HVA_SIM)_\w+|HVA_(POLICY_DIR|NCCL_LIBRARY)")


@pytest.fixture(scope="session", autouse=True)
def _bare_machine():
    with pytest.MonkeyPatch.context() as patch:
        for name in filter(_OF_THE_SITE.fullmatch, list(os.environ)):
            patch.delenv(name)
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # Otherwise each import of numpy starts threads that spin.
        patch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)
        yield


@pytest.fixture(params=VERSIONS)
def nccl_library(request):
    """The path of each release of real NCCL in turn, for HVA_NCCL_LIBRARY."""
    return libnccl(request.param)
