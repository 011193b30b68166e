"""Judges what the kernel logged before the run. A fatal error stands while the device or the log shows it."""

from contextlib import suppress
from typing import NamedTuple

from hva.diagnose.kernel_log import Event, Sign, clears, events_in
from hva.drivers.nvml import NvmlGpu
from hva.kit.host.fixture import Machine
from hva.kit.host.logged import LoggedPart, event_finding, is_needed, last_errors, logged_parts
from hva.kit.host.questions import NVML, KernelLog
from hva.kit.outcomes import NotCovered
from hva.machine.counters import memory_errors, ras_counters, uncorrected_ras_errors
from hva.machine.nvlink import is_part_of_a_board, module_of
from hva.model.parts import Part
from hva.model.result import Finding
from hva.model.topology import PciGpu, RdmaNic
from hva.placement.scope import count_alike

_IF_IT_RECURS = "none now; if it recurs, have the part replaced"


class Judged(NamedTuple):
    finding: Finding
    # Nothing tells whether the error has been cleared.
    unknown: bool = False


def earlier_findings(machine: Machine, log: KernelLog, *, of_the_host: bool) -> list[Judged]:
    """Returns the gravest finding of each cause on each part: for the CPUs and the memory, or for the devices."""
    events = [event for event in events_in(log.lines) if (event.source == "host") == of_the_host]
    gravest: dict[tuple[Part, str], Judged] = {}
    for part in logged_parts(machine, events):
        judged = [_judge(machine, log, part, position) for position, _ in last_errors(part.events)]
        judged.sort(key=lambda each: (each.finding.severity == "error", each.unknown))
        gravest |= {(part.part, each.finding.cause): each for each in judged}
    return list(gravest.values())


def _judge(machine: Machine, log: KernelLog, part: LoggedPart, position: int) -> Judged:
    event = part.events[position]

    def found(rest: str, *, stands: bool = False, remedy: str | None = None) -> Finding:
        sure = stands and is_needed(machine, part)
        return event_finding(machine, part, event, "the kernel has logged {}" + rest, sure=sure, remedy=remedy)

    if event.kind.action == "none":
        return Judged(found(""))
    shown = _still_shows(machine, part, event)
    recovered = any(clears(later, event) for later in part.events[position + 1 :])
    # The port of a NIC that has recovered may be down for another reason.
    if shown and not (recovered and isinstance(part.device, RdmaNic)):
        return Judged(found(", and the device still shows it", stands=True))
    if recovered:
        return Judged(found(", and then a reset or a restart of the driver", remedy=_IF_IT_RECURS))
    if shown is not None:
        return Judged(found(", which the device no longer shows", remedy=_IF_IT_RECURS))
    # The log is of this boot, but not every driver logs a reset.
    would_be_logged = log.every_driver and (event.kind.sign == "log" or event.kind.action == "reboot")
    if would_be_logged or event.kind.action == "replace":
        return Judged(found(", and nothing shows that it was cleared", stands=True))
    return Judged(found(", and nothing tells whether it was cleared"), unknown=True)


def _still_shows(machine: Machine, part: LoggedPart, event: Event) -> bool | None:
    """Returns None if the part can't be asked, or has no way to tell."""
    device, sign = part.device, event.kind.sign
    if sign == "log":
        return None
    if isinstance(device, RdmaNic):
        return not any(port.active for port in device.ports)
    if isinstance(device, PciGpu) and device.vendor == "nvidia":
        return _nvidia_gpu_shows(machine, device, sign)
    if isinstance(device, PciGpu):
        function = machine.function(device) if sign == "error count" else None
        counts = uncorrected_ras_errors(ras_counters(function)) if function else {}
        return any(counts.values()) if counts else None
    if part.part.kind == "component":
        # An NVSwitch, which only the fabric manager can ask. But every GPU has links to each.
        shown = [_lacks_links_to_switches(machine, gpu) for gpu in machine.gpus("nvidia")]
        return True if any(shown) else None if None in shown else False
    if part.part.kind != "host":
        return None
    counted = memory_errors(machine.root)
    return any(counted.values()) if counted else None


def _readings(machine: Machine) -> dict[str, NvmlGpu]:
    with suppress(NotCovered):
        return machine.ask(NVML).gpus
    return {}


def _has_fewer_links_by_design(machine: Machine, gpu: PciGpu, reading: NvmlGpu) -> bool:
    module, installed = module_of(gpu), count_alike(machine.facts, gpu)
    in_part = module and is_part_of_a_board(
        machine.root, module, installed, len(machine.nvswitches), reading.active_links or 0
    )
    return bool(gpu.mig or reading.mig_mode or in_part)


def _lacks_links_to_switches(machine: Machine, gpu: PciGpu) -> bool | None:
    """Tells whether a GPU lacks links to the NVSwitches.

    A switch that fails takes links from every GPU alike, so its siblings are no measure.
    """
    reading, module = _readings(machine).get(gpu.bdf, NvmlGpu()), module_of(gpu)
    if reading.active_links is not None and not _has_fewer_links_by_design(machine, gpu, reading):
        too_few = reading.active_links < module.links if module else reading.down_links
        if too_few or reading.fabric_status:
            return True
    return _nvidia_gpu_shows(machine, gpu, "links down")


def _nvidia_gpu_shows(machine: Machine, gpu: PciGpu, sign: Sign) -> bool | None:
    readings = _readings(machine)
    reading = readings.get(gpu.bdf)
    if reading is None or reading.error == "NO_PERMISSION":
        return None
    if reading.error or reading.recovery_action:
        return True
    match sign:
        case "error count":
            known = reading.uncorrected_errors is not None or reading.repair_pending is not None
            return reading.shows_a_fault or (False if known else None)
        case "failed repair":
            return reading.unrepairable or reading.repair_failed
        case "links down" if gpu.mig or reading.mig_mode:  # MIG turns the links off.
            return False
        case "links down":
            siblings = [readings.get(each.bdf) for each in machine.gpus() if each.device_id == gpu.device_id]
            most = max((each.active_links or 0 for each in siblings if each), default=0)
            fewest = max(most, not _has_fewer_links_by_design(machine, gpu, reading))
            return None if reading.active_links is None else reading.active_links < fewest
        case "recovery action":
            return None if reading.recovery_action is None else False
    return False
