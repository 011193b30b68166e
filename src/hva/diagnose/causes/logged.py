"""Causes that the kernel's log shows."""

from hva.diagnose.table import Cause

TITLE = "The kernel's log"
CAUSES = (
    Cause(
        "gpu-memory-error-logged",
        "An NVIDIA GPU has logged an uncorrectable memory error",
        symptoms="Xid 48, 95, 140, 171 or 172; jobs die with an ECC error.",
        remedy="drain the node and reset the GPU with `nvidia-smi --gpu-reset`; replace it if that recurs",
    ),
    Cause(
        "gpu-memory-wearing",
        "A GPU has corrected or contained memory errors",
        symptoms="Xid 63, 92 or 94, or amdgpu's `RAS records exceeds 90% of threshold`.",
        remedy="none now, unless another finding asks for one; replace the GPU if these lines keep coming",
    ),
    Cause(
        "gpu-firmware-hung",
        "An NVIDIA GPU's firmware has hung or crashed",
        symptoms="Xid 119, 120, 62 or 109; CUDA calls and nvidia-smi hang.",
        remedy="drain the node and reset the GPU with `nvidia-smi --gpu-reset`; if that recurs, update the driver",
    ),
    Cause(
        "gpu-start-failed",
        "The driver could not start a GPU",
        symptoms="`RmInitAdapter failed`, Xid 143 or `Fatal error during GPU init`; lspci shows one more GPU than "
        "programs do.",
        remedy="reset the GPU or reboot; if it stays, power-cycle the node, and then replace the GPU",
    ),
    Cause(
        "gpu-link-to-cpu-failed",
        "The link between a superchip's GPU and its CPU has failed",
        symptoms="Xid 173.",
        remedy="drain the node and reboot it; replace the module if that recurs",
    ),
    Cause(
        "nvlink-error-logged",
        "A GPU has logged a fatal NVLink error",
        symptoms="Xid 74, 136, 155, or 144 to 150 with `Fatal`; jobs die with `uncorrectable NVLink error`.",
        remedy="drain the node and reset the GPUs with `nvidia-smi --gpu-reset`; if that recurs, reseat the bridge or "
        "the GPU module",
    ),
    Cause(
        "nvswitch-link-failed",
        "An NVSwitch has logged a fatal error of a link",
        symptoms="An SXid with `Fatal, Link`, often beside Xid 74 or 45; jobs on the GPU at that link die.",
        remedy="drain the node, stop nvidia-fabricmanager, reset all GPUs and NVSwitches with "
        "`nvidia-smi --gpu-reset`, and start it again; replace the baseboard if that recurs",
    ),
    Cause(
        "nvswitch-failed",
        "An NVSwitch has failed as a whole",
        symptoms="SXid 12020, 22003, 22011 or 23001 to 23017; every job that uses NVLink dies.",
        remedy="drain the node and reboot it; replace the baseboard if that recurs",
    ),
    Cause(
        "nvswitch-errors-logged",
        "An NVSwitch has logged errors that are not fatal",
        symptoms="An SXid with `Non-fatal`, or about its temperature.",
        remedy="none now; if they keep coming, check the cooling and look the SXid up in the fabric manager's guide",
    ),
    Cause(
        "amd-ras-error-logged",
        "An AMD GPU has logged an uncorrectable error",
        symptoms="`uncorrectable hardware errors detected` or `poison is consumed`, and often a reset of all GPUs.",
        remedy="drain the node and reboot it; replace the GPU if that recurs",
    ),
    Cause(
        "amd-gpu-hung",
        "amdgpu has had to reset a GPU",
        symptoms="`GPU reset begin!`; every job on the GPU dies, with `GPU Hang` or `HW Exception`.",
        remedy="drain the node and reset the GPU with `amd-smi reset --gpureset`, or reboot; if that recurs, update "
        "amdgpu and the firmware",
    ),
    Cause(
        "amd-gpu-reset-failed",
        "amdgpu could not reset a GPU",
        symptoms="`GPU reset(N) failed` or `ASIC reset failed`; every ROCm program hangs.",
        remedy="drain the node and reboot it, with a power cycle; replace the GPU if that recurs",
    ),
    Cause(
        "nic-firmware-failed",
        "A NIC's firmware has stopped",
        symptoms="`Fatal error 1 detected`, `health compromised` or `FW STALL`; jobs get the event `local catastrophic "
        "error`.",
        remedy="reset the NIC by reloading its driver, or reboot; if that recurs, update its firmware or replace it",
    ),
    Cause(
        "nic-errors-logged",
        "A NIC has logged errors of its firmware",
        symptoms="`Health issue observed`, or commands that time out.",
        remedy="none now; if they keep coming, update the NIC's firmware",
    ),
    Cause(
        "nic-hot-or-underpowered",
        "A NIC has logged too much heat or too little power",
        symptoms="`High temperature` or `insufficient power on the PCIe slot`; its port goes down under load.",
        remedy="check the air flow over the NIC and its transceiver, and the power of its slot",
    ),
    Cause(
        "nic-cable-error",
        "A NIC has logged an error of its cable or transceiver",
        symptoms="`Port module event[error]`, and a port that stays down.",
        remedy="reseat the cable or transceiver; replace it if that recurs",
    ),
    Cause(
        "pcie-link-failed",
        "A PCIe link has failed",
        symptoms="`Uncorrectable (Fatal)`, `DPC: containment event` or `Link Down`; the devices below it stop.",
        remedy="drain the node and reboot it; if that recurs, reseat the card, riser or cable and check its power",
    ),
    Cause(
        "host-memory-errors",
        "The host's memory has had an uncorrected error",
        symptoms="`EDAC ... UE` or `Memory failure`; jobs die of SIGBUS.",
        remedy="drain the node, and replace the DIMM that EDAC or the BMC's log names",
    ),
    Cause(
        "machine-check",
        "The CPU or the board has reported an uncorrected error",
        symptoms="`[Hardware Error]` lines; processes are killed, or the node restarts by itself.",
        remedy="find the part in the BMC's log or with `ras-mc-ctl --errors`; replace it if that recurs",
    ),
    Cause(
        "hardware-errors-corrected",
        "The host has corrected hardware errors",
        symptoms="`EDAC ... CE` or `Machine check events logged`. A flood of them slows one rank.",
        remedy="none now; if they keep coming, replace the part that `ras-mc-ctl --errors` or the BMC's log names",
    ),
)
