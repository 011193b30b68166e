"""Causes for which a run has fewer devices than it should."""

from hva.diagnose.table import Cause

TITLE = "Devices that are absent"
CAUSES = (
    Cause(
        "no-devices",
        "No GPU and no RDMA device",
        symptoms="Nothing to check: the runtime counts 0 GPUs and `ibv_devices` lists none.",
        remedy="load the drivers, and pass the devices into the container or job; on a machine that has none, "
        "--allow-cpu or --backend sim-cuda shows hva at work",
    ),
    Cause(
        "probe-failed",
        "Reading the host's state crashed or hung",
        symptoms="`nvidia-smi`, `rocminfo` or `ibv_devinfo` hangs too, often in state D.",
        remedy="look in the kernel log for a hung or crashed driver",
    ),
    Cause(
        "gpu-fallback",
        "More ranks than GPUs",
        symptoms="Several ranks share GPU 0. NCCL refuses that with `Duplicate GPU detected`.",
        remedy="run no more ranks than GPUs, or name each rank's GPU with --device; see `hva topo`",
    ),
    Cause(
        "gpu-missing",
        "A GPU is missing",
        symptoms="The runtime counts fewer GPUs than the node was built with; jobs fail with `invalid device ordinal`.",
        remedy="look for its address in lspci and dmesg; power-cycle the node, and reseat or replace the GPU if it "
        "stays away",
    ),
    Cause(
        "gpu-runtime-down",
        "The GPU runtime doesn't start",
        symptoms="lspci shows the GPUs, and every program finds none.",
        remedy="fix what other findings name; else install the runtime that matches the kernel driver, and read dmesg",
    ),
    Cause(
        "gpu-module-missing",
        "The GPUs' kernel module is not loaded",
        symptoms="`nvidia-smi` can't communicate with the driver, or `rocminfo` says that the module is not loaded; "
        "often after a kernel update.",
        remedy="load the module; build it for this kernel if that fails",
    ),
    Cause(
        "gpu-library-unusable",
        "The GPU runtime's library is absent, too old or a stub",
        symptoms="`libcuda.so.1` or `libamdhip64.so` can't be opened, or CUDA error 34, while the kernel module has "
        "the GPUs.",
        remedy="install the runtime where the job runs, and see that the loader finds that copy first",
    ),
    Cause(
        "gpu-off-bus",
        "A GPU has fallen off the bus",
        symptoms="Xid 79, `GPU is lost`, or `rev ff` in lspci, often minutes into a heavy load.",
        remedy="power-cycle the node, then check the GPU's power supply, cables, seating and cooling",
    ),
    Cause(
        "nic-missing",
        "A NIC is missing",
        symptoms="NCCL logs `NET/Socket` or lists fewer devices than the node has, and throughput between nodes "
        "collapses.",
        remedy="look for it in lspci and dmesg, and power-cycle the node; if the node is built without it, name the"
        " fabric's NICs with --nics",
    ),
    Cause(
        "rdma-module-missing",
        "The fabric's cards have no RDMA driver",
        symptoms="lspci and `ip link` show the NICs, and `ibv_devices` lists none. NCCL logs `NET/IB : No device "
        "found`.",
        remedy="load the cards' RDMA module, such as mlx5_ib or bnxt_re; if jobs here use TCP, set NCCL_IB_DISABLE=1",
    ),
    Cause(
        "fewer-than-expected",
        "The node has less than --expect says",
        symptoms="Fewer GPUs, fewer ACTIVE ports or a lower rate than was ordered.",
        remedy="`hva topo` shows what the node has; repair what is absent or slow, or correct --expect",
    ),
    Cause(
        "unexpected-version",
        "A driver, library or kernel is not the version that --expect says",
        symptoms="Jobs fail or slow down only where they include a node that an update missed.",
        remedy="install the expected version, or correct --expect",
    ),
    Cause(
        "unexpected-firmware",
        "A NIC, a GPU or the BIOS has other firmware than --expect says",
        symptoms="A bug that was fixed comes back after a part or a board is replaced.",
        remedy="flash the expected firmware and power-cycle the node, or correct --expect",
    ),
    Cause(
        "version-unknown",
        "A version that --expect names can't be read",
        symptoms="The host lacks that part, its driver shows no version, or a snapshot doesn't hold it.",
        remedy="run hva where it can see that part, or take the key out of --expect",
        of_the_machine=False,
    ),
    Cause(
        "firmware-differs",
        "A NIC or GPU has other firmware than its siblings",
        symptoms="One rail or one GPU behaves differently, often after a card was replaced.",
        remedy="flash one firmware on all cards of this model and power-cycle the node; --expect fw= or vbios= "
        "says which is right",
    ),
)
