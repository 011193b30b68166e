"""Which GPUs a prolog checks on an AMD host whose driver doesn't count them in the order of their addresses."""

import pytest

from hva.hooks.slurm_job import job_masks
from hva.machine.topology import read_topology
from hva.placement.scope import expected_runtime
from support.sysfs import Tree

FIRST, SECOND, THIRD = "0000:05:00.0", "0000:35:00.0", "0000:75:00.0"
CONFIGURED = {"/etc/slurm/slurm.conf": "TaskPlugin=task/cgroup"}


def checked(gpus, files=None, **environ):
    tree = Tree()
    for bdf in (THIRD, FIRST, SECOND):
        tree.amd_gpu(bdf=bdf)
    root = tree.root().changed(files or {})
    prolog = {"SLURM_SCRIPT_CONTEXT": "prolog_slurmd", "SLURM_CONF": "/etc/slurm/slurm.conf", "SLURM_JOB_GPUS": gpus}
    masks = job_masks(prolog | environ, root)
    return [gpu.bdf for gpu in expected_runtime(read_topology(root, masks)).devices]


@pytest.mark.parametrize("files", [{}, CONFIGURED | {"/etc/slurm/cgroup.conf": "#\n constraindevices = YES # ours"}])
def test_a_job_that_is_given_device_files_has_the_gpus_in_the_order_of_their_addresses(files):
    assert checked("0", files) == [FIRST]
    assert checked("1,2", files, ROCR_VISIBLE_DEVICES="1,2") == [SECOND, THIRD]


@pytest.mark.parametrize("cgroup", [None, "ConstrainDevices=no", "# ConstrainDevices=yes\nConstrainCores=yes"])
def test_a_job_that_is_given_only_a_mask_has_the_gpus_in_the_runtimes_order(cgroup):
    assert checked("0", CONFIGURED | ({"/etc/slurm/cgroup.conf": cgroup} if cgroup else {})) == [THIRD]


def test_a_uuid_names_its_gpu_in_any_order():
    assert checked("1", ROCR_VISIBLE_DEVICES="GPU-a000000000000002") == [SECOND]


def test_a_number_beyond_the_hosts_gpus_selects_none():
    assert checked("3") == []
