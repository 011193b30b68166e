"""What the rdma lane's tests share. They run inside the machine that scripts/rdma_vm boots."""

import re
import subprocess

from support.cli import ROOT

PAIR = ("-n", "2", "--hca", "rxe0,rxe1")
ALL_VERBS = ("--filter-category", "verbs/*")
IN_HOST_MEMORY = ("--filter-category", "verbs/[!h]*")
SMALL = ("--max-bytes", "20KiB")
DMABUF = ("--checks", str(ROOT / "scripts/stand_ins/dmabuf.py"))
VENDOR_NICS = ("--checks", str(ROOT / "scripts/stand_ins/vendor_nics.py"))
PATH = "rdma-vm/rxe0 <-> rdma-vm/rxe1"
ONCE = ("--set", "rerun_failed=false")

# What Soft-RoCE and Debian 12's libibverbs lack, by the stand-in that covers it.
STOOD_IN = {
    "ionic": {
        "vat_ionic_sq_sig_all",
        "vat_ionic_udma_mask",
        "vat_ionic_gda_enable",
        "ionic_send_queue_works_in_each_placement",
    },
    "mlx5": {
        "vat_ece_negotiation",
        "vat_async_event_monitor",
        "active_port_reports_a_speed",
        "dmabuf_probe_is_refused_for_its_descriptor",
        "mlx5dv_queue_pair_carries_data",
        "mlx5dv_data_direct_device_exists",
        "mlx5_parent_domain_reaches_the_regions_under_it",
    },
}
NOT_ON_SOFT_ROCE = set().union(*STOOD_IN.values())


def shell(script):
    return subprocess.run(["sh", "-ec", script], check=True, stdout=subprocess.PIPE, text=True).stdout


def named(run):
    """The part and the cause of each finding."""
    return [(each["part"], each["cause"]) for each in run.report["findings"]]


def proofs(run, status):
    """The ids that `hva prove` printed with this status."""
    return set(re.findall(rf"^\[ *{status} *\] (\S+)", run.stdout, re.MULTILINE))
