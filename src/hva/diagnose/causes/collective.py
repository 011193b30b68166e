"""Causes that only NCCL or RCCL itself shows."""

from hva.diagnose.table import Cause

TITLE = "NCCL and RCCL"
CAUSES = (
    Cause(
        "collective-library-broken",
        "The library can't be loaded, crashes, or refuses valid work",
        symptoms="Every job ends at its start or its first collective, with a segfault or `unhandled cuda error`.",
        remedy="install a build of NCCL or RCCL for this GPU and driver, or name the one that jobs use in "
        "HVA_NCCL_LIBRARY; the result's output has the library's log",
    ),
    Cause(
        "collective-library-differs",
        "Hosts have different versions of the library",
        symptoms="Jobs that span these hosts hang or fail at their start, with `Message truncated` or a mismatch.",
        remedy="install one version on all hosts, or run hva in the image that jobs use",
    ),
    Cause(
        "collective-on-sockets",
        "The library uses TCP beside a healthy fabric",
        symptoms="Jobs on several hosts run, at a small share of their speed. The log has `Using network Socket`.",
        remedy="give the job libibverbs, the NIC's provider and /dev/infiniband, inside its container too; "
        "NCCL_NET=IB makes the library fail instead, and say why",
    ),
    Cause(
        "collective-without-gpudirect",
        "The library doesn't use GPUDirect where it should",
        symptoms="Bandwidth between hosts is about half. The log's `via NET` lines lack `GDRDMA`.",
        remedy="load nvidia-peermem or amdgpu's peer memory, or allow dma-buf (NCCL_DMABUF_ENABLE=1); in a VM, set "
        "NCCL_TOPO_FILE to the provider's file",
    ),
    Cause(
        "collective-avoids-gpu-links",
        "The library doesn't use the links between GPUs",
        symptoms="Collectives in one host are several times too slow. The log has `via SHM` or `via NET`.",
        remedy="check `nvidia-smi topo -p2p n` or `amd-smi topology`, that NCCL_TOPO_FILE is this machine's, and "
        "that the job sees the host's /sys",
    ),
    Cause(
        "collective-rank-at-fault",
        "One rank's share of a collective is wrong, missing or late",
        symptoms="NaNs, diverging replicas or a watchdog's timeout, only in jobs that have this GPU.",
        remedy="look for the GPU in dmesg, and run `hva --level burn` on it; if jobs pass without it, reset it, and "
        "then replace it",
    ),
)
