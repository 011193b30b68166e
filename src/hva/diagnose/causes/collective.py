"""Causes that only NCCL or RCCL itself shows."""

from hva.diagnose.table import Cause

TITLE = "NCCL and RCCL"
CAUSES = (
    Cause(
        "collective-library-broken",
        "The library can't be loaded, crashes, or refuses valid work",
        symptoms="Every job ends at its start or its first collective, with a segfault or `unhandled cuda error`.",
        remedy="read the library's log in the result's output, and correct any NCCL_ setting that it refuses; or "
        "else install a build for this GPU and driver, or name the one that jobs use in HVA_NCCL_LIBRARY",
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
    Cause(
        "collective-fails-with-nvls",
        "Collectives fail with NVLink SHARP, and pass without",
        symptoms="AllReduce hangs, is wrong, or ends in `transport/nvls.cc`. NCCL_NVLS_ENABLE=0 cures it.",
        remedy="stop all jobs, reset the GPUs and restart nvidia-fabricmanager, whose version must be the driver's; "
        "until then set NCCL_NVLS_ENABLE=0",
    ),
    Cause(
        "collective-fails-with-gpudirect",
        "Collectives fail with GPUDirect RDMA, and pass without",
        symptoms="Status 4 (LOC_PROT_ERR), a hang or wrong data between hosts. NCCL_NET_GDR_LEVEL=LOC cures it.",
        remedy="turn ACS off, boot with iommu=pt, and bring the GPU's and the NIC's drivers to releases that match; "
        "until then set NCCL_NET_GDR_LEVEL=LOC",
    ),
    Cause(
        "collective-fails-with-plugin",
        "Collectives fail with the network plugin, and pass without",
        symptoms="A crash or hang after `NET/Plugin` or `NET/OFI` in the log. NCCL_NET_PLUGIN=none cures it.",
        remedy="install the plugin's release for this library, and check the fabric if only the plugin can use it, as "
        "on EFA; until then set NCCL_NET_PLUGIN=none, which on such a fabric means TCP",
    ),
    Cause(
        "collective-fails-with-shm",
        "Collectives fail with shared memory, and pass without",
        symptoms="A bus error or a hang in one host, with `via SHM` in the log. NCCL_SHM_DISABLE=1 cures it.",
        remedy="give /dev/shm room (--shm-size or --ipc=host), and try NCCL_CUMEM_HOST_ENABLE=0 where NUMA calls are "
        "forbidden; until then set NCCL_SHM_DISABLE=1",
    ),
    Cause(
        "collective-fails-with-p2p",
        "Collectives fail with peer access, and pass without",
        symptoms="The first collective in a host hangs or is wrong, with `via P2P` in the log. NCCL_P2P_DISABLE=1 "
        "cures it.",
        remedy="on PCIe, turn ACS off and boot with iommu=pt; on NVLink or xGMI, read the links' errors and reset the "
        "GPUs; until then set NCCL_P2P_DISABLE=1",
    ),
    Cause(
        "collective-fails-with-rdma",
        "Collectives fail over RDMA, and pass over TCP",
        symptoms="`NET/IB` errors or a hang between hosts, although plain writes arrive. NCCL_NET=Socket cures it.",
        remedy="run `hva fleet` to try more paths, and check the job's NCCL_IB_ settings against the library's log in "
        "the result; until then set NCCL_NET=Socket, which is many times slower",
    ),
)
