"""Causes that a GPU's driver reports."""

from hva.diagnose.table import Cause

TITLE = "GPU health"
CAUSES = (
    Cause(
        "driver-library-mismatch",
        "NVIDIA's libraries don't match its kernel module",
        symptoms="`Driver/library version mismatch`, or CUDA error 803 or 804, after a package update.",
        remedy="install matching packages and reboot; hold their versions",
    ),
    Cause(
        "fabric-manager-down",
        "No fabric manager has set up the NVSwitches",
        symptoms="CUDA error 802, `system not yet initialized`. `nvidia-smi -q` shows a fabric state of `Not Started` "
        "or `In Progress`.",
        remedy="install the nvidia-fabricmanager of the driver's version, then `systemctl enable --now "
        "nvidia-fabricmanager`; in an NVLink rack it runs on a switch tray, as NMX-C",
    ),
    Cause(
        "fabric-registration-refused",
        "The NVSwitch fabric did not admit a GPU",
        symptoms="`nvidia-smi -q` shows a fabric state of `Completed` with a status such as `Insufficient Resources`. "
        "CUDA error 802, or NCCL can't use NVLink.",
        remedy="look for this GPU in the fabric manager's log (/var/log/fabricmanager.log, or NMX-C's in a rack); "
        "check its NVLinks and that it is in an active partition, then reset the GPU",
    ),
    Cause(
        "fabric-degraded",
        "The NVLink fabric is degraded",
        symptoms="Collectives over NVLink are slow or time out. `nvidia-smi -q` shows `Bandwidth: Degraded` or "
        "`Route Unhealthy: True`.",
        remedy="find the failed NVSwitch or trunk link in the fabric manager's log and repair it, then reset the "
        "GPUs; a recovery that is under way may end by itself",
    ),
    Cause(
        "fabric-misconfigured",
        "A GPU doesn't fit the NVLink fabric's configuration",
        symptoms="`nvidia-smi -q` shows an `Incorrect Configuration` under the fabric's health.",
        remedy="correct the NVLink partition, the firmware or the tray's identity, as the summary says; then reset "
        "the GPU",
    ),
    Cause(
        "imex-channel-missing",
        "Hosts that NVLink joins have no IMEX channel",
        symptoms="NCCL says `MNNVL (cliqueSize N) is available but not working on this system`.",
        remedy="start nvidia-imex and give the user a channel in /dev/nvidia-caps-imex-channels, or run hva inside a "
        "job that is given one; NCCL_MNNVL_ENABLE=0 makes NCCL use the NICs instead",
    ),
    Cause(
        "imex-needs-recovery",
        "NVIDIA's driver asks for the IMEX domain to be recovered",
        symptoms="Jobs across the hosts of an NVLink rack fail to share memory, after one host has failed.",
        remedy="stop the jobs of the IMEX domain, restart nvidia-imex on its hosts, and check `nvidia-imex-ctl -N`",
    ),
    Cause(
        "nvlink-errors",
        "A GPU's NVLinks have errors",
        symptoms="Collectives in the node are slow or stall now and then; `nvidia-smi nvlink -e` shows rising counts.",
        remedy="reset the GPUs; if the counts rise again, reseat or replace the bridge, the GPU module or the tray",
    ),
    Cause(
        "gpu-memory-repair-pending",
        "Bad GPU memory is still in use",
        symptoms="An uncorrectable error, always on the same GPU. On NVIDIA, Xid 48, 63 or 94.",
        remedy="drain the node and reset the GPU or reboot, which retires that memory",
    ),
    Cause(
        "gpu-memory-repair-failed",
        "Bad GPU memory could not be retired",
        symptoms="Uncorrectable errors that return after a reset. On NVIDIA, Xid 64.",
        remedy="replace the GPU",
    ),
    Cause(
        "amdgpu-misreports-pages",
        "An old amdgpu can't tell whether bad pages are retired",
        symptoms="Every line of `ras/gpu_vram_bad_pages` ends in `F`.",
        remedy="update amdgpu to 6.10 or later and look again; replace the GPU only if they still show as failed",
    ),
    Cause(
        "gpu-sram-failing",
        "A GPU's SRAM has had too many uncorrectable errors",
        symptoms="`nvidia-smi -q` shows `SRAM Threshold Exceeded: Yes`.",
        remedy="replace the GPU",
    ),
    Cause(
        "gpu-ecc-off",
        "A GPU's ECC is off",
        symptoms="Wrong results or NaNs, with no error logged.",
        remedy="unless it is off on purpose, run `nvidia-smi --ecc-config=1` and reboot",
    ),
    Cause(
        "gpu-needs-reset",
        "A GPU's driver asks for a reset",
        symptoms="nvidia-smi prints `GPU requires reset` or `ERR!`, often after Xid 119 or 120.",
        remedy="drain the node, and run `nvidia-smi --gpu-reset` or reboot; replace the GPU if it recurs",
    ),
    Cause(
        "gpu-needs-reboot",
        "A GPU's driver asks for a reboot",
        symptoms="`nvidia-smi -q` shows `GPU Recovery Action: Reboot`, and a reset of the GPU doesn't help.",
        remedy="drain the node and reboot it; replace the GPU if it recurs",
    ),
    Cause(
        "gpu-uncorrectable-errors",
        "A GPU has had uncorrectable errors",
        symptoms="Jobs die with an ECC error, or lock up, on the same GPU.",
        remedy="drain the node and reset the GPU or reboot; replace the GPU if the count rises again",
    ),
    Cause(
        "gpu-errors-logged",
        "The kernel has logged a GPU's hardware errors",
        symptoms="`NVRM: Xid` or amdgpu errors in dmesg.",
        remedy="if they are recent or recur, reset the GPU and look the message up in its vendor's catalogue",
    ),
    Cause(
        "gpu-links-down",
        "A GPU has lost NVLink or xGMI links",
        symptoms="Collectives in the node are slow, or stall as they start.",
        remedy="reset the GPUs or reboot; if it stays, reseat the bridge or the GPU module; where every GPU has "
        "lost links, look at the baseboard, and at driver options that turn links off",
    ),
    Cause(
        "gpu-throttled",
        "A GPU is slowed by heat or its power supply",
        symptoms="Steps get slower as a job goes on, and one rank is always last.",
        remedy="check the fans, the air flow, the heat sink and the power supplies",
    ),
)
