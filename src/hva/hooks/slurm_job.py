"""Confines a prolog or epilog to its job's GPUs."""

import re
from collections.abc import Mapping
from pathlib import PurePath

from hva.hooks.status import SCRIPT_CONTEXT
from hva.machine import kfd
from hva.machine.files import Root
from hva.model.errors import UsageError

_ON_THE_NODE = ("prolog_slurmd", "epilog_slurmd")
_NUMBERS = re.compile(r"[0-9]+(,[0-9]+)*")
# A file that is included may say so too.
_CONSTRAINS_DEVICES = re.compile(r"^[^#\n]*\bConstrainDevices\s*=\s*\"?(yes|true|up|1)|^\s*include\s", re.I | re.M)


def job_masks(environ: Mapping[str, str], root: Root) -> dict[str, str]:
    """Returns the variables that show each runtime the job's GPUs alone; none if it has no GPU here.

    Raises UsageError.
    """
    if (context := environ[SCRIPT_CONTEXT]) not in _ON_THE_NODE:
        raise UsageError(f"the hook is for Prolog, Epilog and HealthCheckProgram, and this is {context}")
    if not (gpus := environ.get("SLURM_JOB_GPUS")):
        return {}
    if not _NUMBERS.fullmatch(gpus):
        raise UsageError(f"SLURM_JOB_GPUS={gpus} is no list of GPUs")
    # Slurm gives every mask the same list, which on AMD would filter twice. These count within the first.
    within = ",".join(map(str, range(gpus.count(",") + 1)))
    # Slurm's own mask may hold UUIDs, as for MIG instances.
    cuda, rocr = (environ.get(name) or gpus for name in ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES"))
    if _NUMBERS.fullmatch(rocr) and _jobs_get_device_files(environ, root):
        rocr = _in_rocr_order(rocr, root)
    return {
        "CUDA_VISIBLE_DEVICES": cuda,
        "ROCR_VISIBLE_DEVICES": rocr,
        "ZE_AFFINITY_MASK": gpus,
        "HIP_VISIBLE_DEVICES": within,
        "GPU_DEVICE_ORDINAL": within,
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    }


def _jobs_get_device_files(environ: Mapping[str, str], root: Root) -> bool:
    """Tells whether Slurm confines jobs to their GPUs' device files.

    Without ConstrainDevices a job gets only Slurm's numbers, as a mask. It is assumed where it can't be read.
    """
    main = environ.get("SLURM_CONF")
    if not main or root.text(main) is None:
        return True
    return bool(_CONSTRAINS_DEVICES.search(root.text(str(PurePath(main).parent / "cgroup.conf")) or ""))


def _in_rocr_order(numbers: str, root: Root) -> str:
    """Renumbers AMD GPUs. Slurm counts them by address, and ROCr as the driver found them."""
    nodes = kfd.gpu_nodes(root)
    by_address = sorted(range(len(nodes)), key=lambda position: nodes[position].address())
    renumbered = {str(number): str(position) for number, position in enumerate(by_address)}
    return ",".join(renumbered.get(number, number) for number in numbers.split(","))
