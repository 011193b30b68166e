"""Checks the GPUs' health as NVIDIA's driver reports it."""

from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from hva.drivers.nvml import GPU_IS_LOST, RESET_REQUIRED, VERSION_MISMATCH, Nvml, NvmlGpu
from hva.kit.host import Damage, Machine, causes, host_check
from hva.kit.host.questions import NVML
from hva.kit.needs import need
from hva.kit.outcomes import NotCovered
from hva.model.topology import PciGpu

# What cuInit says.
MISMATCH_ERRORS = ("SYSTEM_DRIVER_MISMATCH", "COMPAT_NOT_SUPPORTED_ON_DEVICE")
NOT_READY = "SYSTEM_NOT_READY"
_NO_GPU = "no NVIDIA GPU is in scope"
# By nvmlDeviceGpuRecoveryAction_t: the cause, and what the driver asks for.
_RECOVERY_ACTIONS = {
    1: ("gpu-needs-reset", "a reset"),
    2: ("gpu-needs-reboot", "a reboot of the node"),
    3: ("gpu-needs-reset", "all peer-to-peer traffic to stop"),
    4: ("gpu-needs-reset", "a reset, once its work has ended"),
    5: ("imex-needs-recovery", "the IMEX domain to be recovered"),
    6: ("gpu-needs-reboot", "a reset of its PCI bus"),
    7: ("gpu-needs-reboot", "a reboot of the whole system"),
}
# By bit. The power cap and an idle GPU are no faults. The second value: whether it is never part of normal work.
_SLOWDOWNS = {
    0x08: ("a hardware slowdown", False),
    0x20: ("the driver's thermal limit", False),
    0x40: ("a thermal emergency", True),
    0x80: ("the power supply's brake", True),
}


@need("an answer from NVML")
def NVML_RETURNS(machine: Machine) -> None:
    """Requires NVML to answer. It hangs on a bad GPU or bridge; as a need it does so once, and not in each check."""
    with suppress(NotCovered):
        machine.ask(NVML)


def nvml_readings(machine: Machine) -> dict[PciGpu, NvmlGpu]:
    gpus = machine.require(machine.gpus("nvidia"), _NO_GPU)
    nvml = machine.ask(NVML)
    machine.require(not nvml.error, f"NVML doesn't start: {nvml.error}")
    return {gpu: nvml.gpus.get(gpu.bdf, NvmlGpu()) for gpu in gpus}


def reading_of(machine: Machine, gpu: PciGpu | None = None, **changes: Any) -> Damage:
    """Makes NVML say this of one GPU."""
    nvml, address = machine.ask(NVML), (gpu or machine.gpus("nvidia")[0]).bdf
    return Damage(answers={NVML: Nvml(gpus={**nvml.gpus, address: replace(nvml.gpus[address], **changes)})})


def cuda_failed_with(machine: Machine, *errors: str) -> str | None:
    problem = machine.facts.runtime.problem
    return next((error for error in errors if problem and error in problem.reason), None)


@causes("driver-library-mismatch")
def updated_libraries(machine: Machine) -> Damage:
    return Damage(answers={NVML: Nvml(error=VERSION_MISMATCH)})


@causes("gpu-off-bus")
def lost_gpu(machine: Machine) -> Damage:
    return reading_of(machine, error=GPU_IS_LOST)


@causes("gpu-needs-reset")
def wedged_gpu(machine: Machine) -> Damage:
    return reading_of(machine, error=RESET_REQUIRED)


@host_check("nvidia", updated_libraries, lost_gpu, wedged_gpu, needs=[NVML_RETURNS])
def nvidia_driver_reaches_every_gpu(machine: Machine) -> None:
    """A package update replaces the libraries at once, and the kernel module only at the next boot."""
    loaded = machine.require(machine.gpus("nvidia"), _NO_GPU)[0].driver_version or "of an unknown version"
    refusal = cuda_failed_with(machine, *MISMATCH_ERRORS)
    if refusal or machine.ask(NVML).error == VERSION_MISMATCH:
        summary = f"the kernel module is {loaded}, and the libraries refuse it with {refusal or VERSION_MISMATCH}"
        machine.error("driver-library-mismatch", None, summary, "observed")
    readings = nvml_readings(machine)
    for gpu, reading in readings.items():
        if reading.error in (GPU_IS_LOST, "INSUFFICIENT_POWER"):
            machine.error("gpu-off-bus", gpu, f"NVML answers {reading.error}", "observed")
        elif reading.error == RESET_REQUIRED:
            machine.error("gpu-needs-reset", gpu, f"NVML answers {reading.error}", "observed")
    machine.note(f"driver {loaded}")
    machine.require_seen((gpu for gpu, reading in readings.items() if reading.error), "NVML's answer")


@causes("gpu-needs-reset")
def reset_requested(machine: Machine) -> Damage:
    return reading_of(machine, recovery_action=1)


@causes("gpu-needs-reboot")
def reboot_requested(machine: Machine) -> Damage:
    return reading_of(machine, recovery_action=2)


@causes("imex-needs-recovery")
def imex_recovery_requested(machine: Machine) -> Damage:
    return reading_of(machine, recovery_action=5)


@host_check("nvidia", reset_requested, reboot_requested, imex_recovery_requested, needs=[NVML_RETURNS])
def nvidia_gpus_need_no_recovery(machine: Machine) -> None:
    """After some faults a GPU still answers, and its driver only notes what must be done before the next job."""
    readings = nvml_readings(machine)
    for gpu, reading in readings.items():
        if action := reading.recovery_action:
            cause, wanted = _RECOVERY_ACTIONS.get(action, ("gpu-needs-reset", f"recovery action {action}"))
            machine.error(cause, gpu, f"its driver asks for {wanted}")
    machine.require_seen((gpu for gpu, each in readings.items() if each.recovery_action is None), "the recovery action")


@causes("gpu-memory-repair-pending")
def pending_remap(machine: Machine) -> Damage:
    return reading_of(machine, repair_pending=True)


@causes("gpu-memory-repair-failed")
def failed_remap(machine: Machine) -> Damage:
    return reading_of(machine, repair_failed=True)


@causes("gpu-memory-repair-failed")
def unrepairable_memory(machine: Machine) -> Damage:
    return reading_of(machine, repair_failed=False, unrepairable=True)


@causes("gpu-uncorrectable-errors")
def ecc_errors(machine: Machine) -> Damage:
    return reading_of(machine, uncorrected_errors=77)


@causes("gpu-ecc-off", gates=False)
def ecc_off(machine: Machine) -> Damage:
    return reading_of(machine, ecc_enabled=False)


@host_check("nvidia", pending_remap, failed_remap, unrepairable_memory, ecc_errors, ecc_off, needs=[NVML_RETURNS])
def nvidia_memory_needs_no_repair(machine: Machine) -> None:
    """A bad row stays in use until the GPU is reset, and ends whichever job is given it."""
    readings = nvml_readings(machine)
    for gpu, reading in readings.items():
        if reading.repair_failed:
            machine.error("gpu-memory-repair-failed", gpu, "remapping a bad row has failed")
        elif reading.unrepairable:
            machine.error("gpu-memory-repair-failed", gpu, "the driver marks its memory as unrepairable")
        elif reading.repair_pending:
            machine.error("gpu-memory-repair-pending", gpu, "bad memory waits for a reset to be retired")
        in_sram = reading.uncorrected_sram_errors or 0
        if count := max(reading.uncorrected_errors or 0, in_sram):
            summary = f"{count} uncorrected ECC error(s) since the driver loaded"
            machine.error("gpu-uncorrectable-errors", gpu, summary + f", {in_sram} in SRAM" * bool(in_sram))
        if reading.ecc_enabled is False:
            machine.warn("gpu-ecc-off", gpu, "ECC is off, so memory errors are neither corrected nor counted")
    unseen = (gpu for gpu, each in readings.items() if each.repair_pending is None and each.uncorrected_errors is None)
    machine.require_seen(unseen, "the state of ECC")


@causes("gpu-sram-failing")
def worn_sram(machine: Machine) -> Damage:
    return reading_of(machine, sram_threshold_exceeded=True)


@host_check("nvidia", worn_sram, needs=[NVML_RETURNS])
def nvidia_sram_is_within_its_error_limit(machine: Machine) -> None:
    """Caches and registers have no spare rows, so their errors come back after a reset."""
    exceeded = {gpu: reading.sram_threshold_exceeded for gpu, reading in nvml_readings(machine).items()}
    for gpu in filter(exceeded.get, exceeded):
        machine.error("gpu-sram-failing", gpu, "its uncorrected SRAM errors are over NVIDIA's threshold")
    machine.require_seen((gpu for gpu in exceeded if exceeded[gpu] is None), "the state of SRAM")


@causes("gpu-throttled")
def overheated(machine: Machine) -> Damage:
    return reading_of(machine, clock_events=0x48)


@host_check("nvidia", overheated, needs=[NVML_RETURNS])
def nvidia_gpus_are_not_throttled(machine: Machine) -> None:
    """Every rank of a collective waits for the slowest GPU."""
    readings = nvml_readings(machine)
    for gpu, reading in readings.items():
        if active := {text: sure for bit, (text, sure) in _SLOWDOWNS.items() if (reading.clock_events or 0) & bit}:
            summary = f"its clocks are held down by {' and '.join(active)}"
            machine.report("gpu-throttled", gpu, summary, sure=any(active.values()))
    machine.require_seen((gpu for gpu, each in readings.items() if each.clock_events is None), "throttling")
