"""The lane runs as on a machine with no GPU, no NIC, no OpenCL runtime and no scheduler."""

import os
import re
from pathlib import Path

import pytest

from hva.machine import files
from support.bare_machine import sitecustomize

_OF_THE_SITE = re.compile(
    r"\w+_VISIBLE_DEVICES|GPU_DEVICE_ORDINAL|(NCCL|RCCL|HSA|ACCEPT|SLURM|SLURMD|OCL_ICD)_\w+"
    r"|HVA_(POLICY_DIR|NCCL_LIBRARY|SIM_MACHINE|SIM_COLLECTIVE)"
)


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers():
    """Returns more workers than cores, as many tests wait for a time limit to pass."""
    return len(os.sched_getaffinity(0)) + 2


def pytest_collection_modifyitems(items):
    """Puts the files that start the command first, so that the lane doesn't end on one worker that waits."""
    slow = {item.path for item in items if "hva" in item.fixturenames or hasattr(item.module, "Hva")}
    items.sort(key=lambda item: item.path not in slow)


@pytest.fixture(scope="session", autouse=True)
def _bare_machine(tmp_path_factory):
    nothing = tmp_path_factory.mktemp("hidden-from-the-tests")
    with pytest.MonkeyPatch.context() as patch:
        for name in filter(_OF_THE_SITE.fullmatch, list(os.environ)):
            patch.delenv(name)
        for library in ("CUDA", "HIP", "HSA", "OPENCL", "VERBS"):
            patch.setenv(f"HVA_{library}_LIBRARY", str(nothing / "library.so"))
        patch.setenv("HIDE_COLLECTIVE_LIBRARIES", "1")
        patch.setenv("OCL_ICD_VENDORS", str(nothing))
        patch.setenv("OPENBLAS_NUM_THREADS", "1")  # Otherwise each import of numpy starts threads that spin.
        patch.setenv("PYTHONPATH", str(Path(sitecustomize.__file__).parent), prepend=os.pathsep)
        patch.setattr(files.Root, "__init__", files.Root.__init__)
        sitecustomize.hide_devices(files)
        yield
