"""Checks what the kernel has logged since boot about the devices, the CPUs and the memory."""

from hva.drivers.nvml import RESET_REQUIRED, Nvml, NvmlGpu
from hva.kit.faults import Fault
from hva.kit.host import Damage, Machine, causes, host_check
from hva.kit.host.questions import KERNEL_LOG, NVML, KernelLog
from hva.machine.counters import MEMORY_CONTROLLERS, memory_errors


def _nic_addresses(machine: Machine) -> list[str]:
    """Lists those of the NICs in scope. The log knows a device by its PCI address."""
    return [nic.bdf for nic in machine.facts.topology.nics if nic.bdf and not nic.withheld_by]


def _logs(cause: str, on: str, line: str, *, gates: bool = True) -> Fault:
    """Declares the fault that the kernel logs this line. `on` is `nvidia`, `amd`, `gpu`, `nic` or `host`."""

    def damage(machine: Machine) -> Damage | None:
        nics = _nic_addresses(machine)
        gpus = [gpu.bdf for gpu in machine.gpus() if on in (gpu.vendor, "gpu")]
        if not (addresses := [""] if on == "host" else nics if on == "nic" else gpus):
            return None
        lines = tuple(line.format(at=address, slot=address[:-2]) for address in addresses)
        unwell = Nvml(gpus=dict.fromkeys((gpu.bdf for gpu in machine.gpus("nvidia")), NvmlGpu(error=RESET_REQUIRED)))
        return Damage(answers={KERNEL_LOG: KernelLog(readable=True, lines=lines, every_driver=True), NVML: unwell})

    damage.__name__ = f"logged_{cause.replace('-', '_')}"
    return causes(cause, gates=gates)(damage)


def _xid(cause: str, text: str, *, gates: bool = True) -> Fault:
    return _logs(cause, "nvidia", f"NVRM: Xid (PCI:{{slot}}): {text}", gates=gates)


def _sxid(cause: str, text: str, *, gates: bool = True) -> Fault:
    return _logs(cause, "nvidia", f"nvidia-nvswitch0: SXid (PCI:ffff:00:00.0): {text}", gates=gates)


_DEVICE_FAULTS = (
    _xid("gpu-memory-error-logged", "48, An uncorrectable double bit error"),
    _xid("gpu-memory-repair-failed", "64, Row Remapper Error"),
    _xid("gpu-off-bus", "79, GPU has fallen off the bus."),
    _xid("gpu-firmware-hung", "119, Timeout waiting for RPC from GSP"),
    _xid("gpu-start-failed", "143, Error status while polling for FSP boot complete"),
    _xid("gpu-needs-reset", "154, GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"),
    _xid("gpu-needs-reboot", "154, GPU recovery action changed from 0x0 (None) to 0x2 (Node Reboot Required)"),
    _xid("gpu-link-to-cpu-failed", "173, C2C link failure"),
    _xid("nvlink-error-logged", "74, NVLink: fatal error detected on link 0"),
    _xid("gpu-memory-wearing", "92, High single-bit ECC error rate", gates=False),
    _xid("gpu-errors-logged", "32, Channel ID 00000001", gates=False),
    _sxid("nvswitch-link-failed", "20034, Fatal, Link 30 LTSSM Fault Up"),
    _sxid("nvswitch-failed", "22003, Fatal, Link 00 Minion Halt"),
    _sxid("nvswitch-errors-logged", "20001, Non-fatal, Link 30 TX Replay Error", gates=False),
    _logs("amd-ras-error-logged", "amd", "amdgpu {at}: 1 uncorrectable hardware errors detected", gates=False),
    _logs("amd-gpu-hung", "amd", "amdgpu {at}: GPU reset begin!"),
    _logs("amd-gpu-reset-failed", "amd", "amdgpu {at}: GPU reset(1) failed"),
    _logs("nic-firmware-failed", "nic", "mlx5_core {at}: health recovery failed", gates=False),
    _logs("nic-errors-logged", "nic", "mlx5_core {at}: Health issue observed, firmware internal error", gates=False),
    _logs("nic-hot-or-underpowered", "nic", "mlx5_core {at}: High temperature on sensors", gates=False),
    _logs("nic-cable-error", "nic", "mlx5_core {at}: Port module event[error]: module 0, Cable error", gates=False),
    _logs("pcie-link-failed", "gpu", "pci {at}: PCIe Bus Error: severity=Uncorrectable (Fatal)"),
    _logs("pcie-errors", "gpu", "pci {at}: PCIe Bus Error: severity=Uncorrectable (Non-Fatal)", gates=False),
    _logs("iommu-faults", "gpu", "pci {at}: AMD-Vi: Event logged [IO_PAGE_FAULT address=0x0]", gates=False),
)
_HOST_FAULTS = (
    _logs("host-memory-errors", "host", "Memory failure: 0x1000: recovery action for unknown page: Failed"),
    _logs(
        "machine-check", "host", "mce: [Hardware Error]: CPU 0: Machine Check: 0 Bank 5: be00000000800400", gates=False
    ),
    _logs("hardware-errors-corrected", "host", "EDAC MC0: 1 CE memory read error on DIMM_A1", gates=False),
)


def _require_a_device(machine: Machine) -> None:
    machine.require(machine.gpus() or _nic_addresses(machine), "no GPU and no NIC on the PCI bus is in scope")


def _judge_log(machine: Machine, *, of_the_host: bool) -> None:
    log = machine.ask(KERNEL_LOG)
    machine.require(log.readable, "the kernel log is closed to this user (kernel.dmesg_restrict)")
    if log.lines:
        from hva.kit.host.log_history import earlier_findings

        judged = earlier_findings(machine, log, of_the_host=of_the_host)
        machine.trial.findings += [each.finding for each in judged]
        machine.require_seen(
            (each.finding.parts[0] for each in judged if each.unknown), "whether a logged error was cleared"
        )
    machine.require(log.every_driver, "an older hva took this snapshot, and kept only some of the kernel's errors")


@host_check("kernel_log", *_DEVICE_FAULTS)
def kernel_has_logged_no_device_errors(machine: Machine) -> None:
    """A GPU, NVSwitch, NIC or PCIe link that has failed ends the next job too, and often only the log says why."""
    _require_a_device(machine)
    _judge_log(machine, of_the_host=False)


@causes("host-memory-errors")
def counted_by_edac(machine: Machine) -> Damage:
    return Damage({f"{MEMORY_CONTROLLERS}/mc0/ue_count": "77"})


@host_check("kernel_log", counted_by_edac, *_HOST_FAULTS)
def host_has_had_no_machine_checks(machine: Machine) -> None:
    """Bad host memory kills whichever rank is given it."""
    _require_a_device(machine)
    if counts := [f"{count} on {name}" for name, count in memory_errors(machine.root).items() if count]:
        machine.error("host-memory-errors", None, f"EDAC counts uncorrected memory errors: {', '.join(counts)}")
    _judge_log(machine, of_the_host=True)
