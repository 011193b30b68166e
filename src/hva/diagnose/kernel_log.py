"""Recognises the errors that drivers log about the devices on a job's path, and gives each its cause."""

import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

Action = Literal["none", "reset", "reboot", "replace"]
# What a device still shows until such an error is cleared. With `log`, only a later line can tell.
Sign = Literal["log", "no answer", "error count", "failed repair", "links down", "recovery action"]


class ErrorClass(NamedTuple):
    cause: str
    # As it stands in a finding.
    what: str
    # A fatal error whose action is `none` ends the work at hand, and leaves the device usable.
    fatal: bool = False
    action: Action = "none"
    sign: Sign = "no answer"
    # So many lines make a finding.
    fewest: int = 1


def fatal(cause: str, what: str, action: Action, sign: Sign = "no answer") -> ErrorClass:
    return ErrorClass(cause, what, True, action, sign)


# No error: the driver has started or recovered the device.
RECOVERED = ErrorClass("", "a recovery")
# No error: the driver has withdrawn its request for a reset.
NO_ACTION_NEEDED = ErrorClass("", "the end of a request", sign="recovery action")
OFF_THE_BUS = fatal("gpu-off-bus", "a fall off the bus", "reboot")
FAILED_START = fatal("gpu-start-failed", "a failed start", "reset")
FAILED_REPAIR = fatal("gpu-memory-repair-failed", "bad memory that can't be retired", "replace", "failed repair")
MEMORY_WEAR = ErrorClass("gpu-memory-wearing", "a memory error that was corrected or contained")

_NVLINK = fatal("nvlink-error-logged", "a fatal NVLink error", "reset", "links down")
_RESET_REQUEST = fatal("gpu-needs-reset", "a request for a reset", "reset", "recovery action")
_REBOOT_REQUEST = fatal("gpu-needs-reboot", "a request for a reboot", "reboot", "recovery action")
_NOT_FATAL = ErrorClass("gpu-errors-logged", "an error that is not known to be fatal")
_RECOVERY_ACTION_CHANGED = 154
# Each of these says itself whether it is fatal.
_NVLINK5 = range(144, 151)
# The actions are those of NVIDIA's catalogue of Xids. None: a program's own fault, its being killed, or mere news.
_XID_CLASSES = {
    None: (11, 13, 25, 31, 43, 45, 69, 106, 107, 137, 162, 174),
    MEMORY_WEAR: (63, 92, 94, 157, 160, 161),
    fatal("gpu-memory-error-logged", "an uncorrectable memory error", "reset", "error count"): (48, 95, 140, 171, 172),
    fatal("gpu-firmware-hung", "a hang or crash of its firmware", "reset"): (46, 62, 109, 110, 119, 120, 158, 167, 169),
    _NVLINK: (74, 136, 155, *_NVLINK5),
    fatal("gpu-link-to-cpu-failed", "a fatal error of its link to the CPU", "reboot"): (173,),
    fatal("gpu-needs-reset", "a repair that takes a reset", "reset"): (156,),
    fatal("gpu-needs-reboot", "a failed key rotation", "reboot"): (151,),
    fatal("gpu-off-bus", "a lack of auxiliary power", "reboot"): (54,),
    FAILED_START: (143,),
    OFF_THE_BUS: (79,),
    FAILED_REPAIR: (64,),
}
_XIDS = {number: kind for kind, numbers in _XID_CLASSES.items() for number in numbers}

_SWITCH_PORT = fatal("nvswitch-link-failed", "a fatal error of a link", "reset", "links down")
_WHOLE_SWITCH = fatal("nvswitch-failed", "an error that is fatal to the whole switch", "reboot", "links down")
_SWITCH_NOT_FATAL = ErrorClass("nvswitch-errors-logged", "an error that is not fatal")
_ALWAYS_FATAL_SXIDS = (10003, 12020, 22003, 22011, *range(23001, 23018))
# The end of a thermal event, and an interrupt that NVIDIA says to ignore.
_HARMLESS_SXIDS = (10005, 22013)


def class_of_xid(number: int, text: str) -> ErrorClass | None:
    """Returns the class of an Xid. `text` is what follows its number in the log."""
    if number == _RECOVERY_ACTION_CHANGED:
        wanted = text.rpartition(" to ")[2]
        return NO_ACTION_NEEDED if "(None)" in wanted else _REBOOT_REQUEST if "Reboot" in wanted else _RESET_REQUEST
    if number in _NVLINK5 and "Nonfatal" in text:
        return _NOT_FATAL
    return _XIDS.get(number, _NOT_FATAL)


def class_of_sxid(number: int, text: str) -> ErrorClass | None:
    """Returns the class of an SXid.

    Many SXids are fatal on one occasion and not on another, and the driver says which. Lines of detail follow.
    """
    if text.startswith(("Severity ", "Data {")):
        return None
    if text.startswith("Non-fatal"):
        return None if number in _HARMLESS_SXIDS else _SWITCH_NOT_FATAL
    if number in _ALWAYS_FATAL_SXIDS or re.search("Shutting Down|SOE (HALTED|Watchdog|init [Ff]ailed)", text):
        return _WHOLE_SWITCH
    if text.startswith("Fatal"):
        return _SWITCH_PORT if "Link" in text else _WHOLE_SWITCH
    return None if number in _HARMLESS_SXIDS else _SWITCH_NOT_FATAL


Source = Literal["nvidia", "nvswitch", "amdgpu", "nic", "pcie", "iommu", "host"]


class Event(NamedTuple):
    source: Source
    kind: ErrorClass
    # A PCI address, which in an Xid lacks the function. It is empty if the line has none.
    address: str
    line: str
    # Such as `Xid 48`.
    code: str = ""


_NIC = "nic-firmware-failed"
# mlx5 and ionic log each recovery. Of the others, the port's state must tell.
_NIC_STOPPED = fatal(_NIC, "a fatal error of its firmware", "reset", "log")
_NIC_FAILED = fatal(_NIC, "a fatal error of its firmware", "reset")
_NIC_TROUBLE = ErrorClass("nic-errors-logged", "an error of its firmware")
_NIC_STRAINED = ErrorClass("nic-hot-or-underpowered", "too much heat or too little power")
_IOMMU_FAULT = fatal("iommu-faults", "an access that the IOMMU refused", "none")
_PCIE_NOT_FATAL = ErrorClass("pcie-errors", "a PCIe error that is not fatal")
# The kernel that logs one of these has contained it: otherwise it would have stopped.
_BAD_MEMORY = fatal("host-memory-errors", "an uncorrected memory error", "none")
_UNCORRECTED = fatal("machine-check", "an uncorrected machine check", "none")

# For each driver: how its lines are known, and then their classes. The first that matches counts.
_Patterns = tuple[tuple[str, ErrorClass | None], ...]
_DRIVERS: tuple[tuple[Source, str, _Patterns], ...] = (
    ("iommu", "AMD-Vi|IO_PAGE_FAULT|DMAR|smmu", (
        # With a process's own address space, it is that process's bad pointer.
        (r"\[DMA \w+ PASID |\] PASID (?!ffffffff)| ssid: 0x[1-9a-f]", None),
        (r"IO_PAGE_FAULT|DMAR: \[DMA|event: \w+ client: ", _IOMMU_FAULT),
        (r"event 0x1[0-3] received|Unhandled context fault", _IOMMU_FAULT._replace(fatal=False)),
    )),
    ("pcie", "AER|DPC|PCIe Bus Error|pciehp", (
        (r"device recovery successful|Slot\([^)]{0,40}\): Link Up$", RECOVERED),
        (r"Uncorrect\w+ \(Fatal\)", fatal("pcie-link-failed", "a fatal PCIe error", "reboot")),
        (r"containment event|Slot\([^)]{0,40}\): (Link Down|Card not present)$",
         fatal("pcie-link-failed", "the loss of a PCIe link", "reboot")),
        (r"Uncorrect\w+ \(Non-Fatal\)|device recovery failed|aer_uncor_severity", _PCIE_NOT_FATAL),
        ("severity=Correct", ErrorClass("pcie-errors", "many corrected PCIe errors", fewest=10)),
    )),
    ("nvidia", "NVRM", (
        ("NVRM: loading NVIDIA", RECOVERED),
        ("fallen off the bus", OFF_THE_BUS),
        ("RmInitAdapter failed|rm_init_adapter failed", FAILED_START),
    )),
    ("nvswitch", "nvidia-nvswitch", (("Probing device", RECOVERED),)),
    ("amdgpu", "amdgpu|kfd", (
        (r"GPU reset(\([0-9]+\))? succeeded|active_cu_number|Initialized amdgpu", RECOVERED),
        ("device lost from bus", OFF_THE_BUS._replace(sign="log")),
        (r"GPU reset\([0-9]+\) failed|ASIC reset failed|GPU Recovery Failed",
         fatal("amd-gpu-reset-failed", "a reset that failed", "reboot", "log")),
        ("Fatal error during GPU init", FAILED_START._replace(action="reboot", sign="log")),
        ("RAS records:[0-9]+ exceed threshold|bad pages [0-9]+ reaches threshold", FAILED_REPAIR._replace(sign="log")),
        ("RAS records:[0-9]+ exceeds 90", MEMORY_WEAR),
        (r"(?<!\b0 )(?<!\b0 new )(?<!\bno )([Uu]ncorrectable|deferred) (hardware )?error"
         "|poison is consumed|poison consumption is",
         fatal("amd-ras-error-logged", "an uncorrectable error", "reboot", "error count")),
        ("GPU reset begin", fatal("amd-gpu-hung", "a hang that needs a reset", "reset", "log")),
        (r"ring \S+ timeout, signaled|MES\S* failed to respond|unrecoverable state|not done with your previous",
         ErrorClass("gpu-errors-logged", "an engine that didn't answer in time")),
    )),
    ("nic", "mlx5_core", (
        ("health recovery succe|firmware version: ", RECOVERED),
        ("Fatal error [0-9]+ detected|health recovery (failed|flow aborted)|Driver is in error state", _NIC_STOPPED),
        ("mlx5_(init|load)_one failed", _NIC_STOPPED),
        # By default the driver doesn't reset a firmware that has crashed, and the port can stay ACTIVE.
        ("irisc not responding|unrecoverable hardware error|HW fatal error", _NIC_STOPPED),
        ("High [Tt]emperature|insufficient power|Power budget exceeded", _NIC_STRAINED),
        ("health compromised|PCI slot is unavailable", _NIC_FAILED),
        (r"Health issue observed|synd 0x\w+: |timeout. Will cause a leak", _NIC_TROUBLE),
        (r"Port module event\[error\]", ErrorClass("nic-cable-error", "an error of its cable or transceiver")),
    )),
    ("nic", "bnxt_", (
        ("found at mem", RECOVERED),
        ("Fatal firmware reset event|firmware fatal condition|Firmware reset aborted|FW STALL Detected", _NIC_FAILED),
        ("Non-fatal firmware reset event", _NIC_TROUBLE),
        ("temperature has gone above", _NIC_STRAINED),
    )),
    ("nic", "ionic", (
        ("FW Up: LIFs restarted|FW heartbeat restored", RECOVERED),
        ("FW Up: LIFs restart failed|FW heartbeat stalled|FW Down: Stopping|Surprise FW stop", _NIC_FAILED),
    )),
    ("nic", "^ice |^i40e |irdma", (
        ("critical PE Error|HMC Error|Requesting a reset|Rebuild failed, unload", _NIC_FAILED),
    )),
    ("nic", "^efa ", (
        ("IB device registered", RECOVERED),
        (r"didn't send any completion|Admin queue is closed|completion \(polling\) timeout", _NIC_FAILED),
    )),
    ("host", "Hardware Error|EDAC|Memory failure|mce: ", (
        (r"EDAC \w+: [0-9]+ UE ", fatal("host-memory-errors", "an uncorrected memory error", "replace", "error count")),
        (r"EDAC \w+: [0-9]+ CE ", ErrorClass("hardware-errors-corrected", "a corrected memory error")),
        ("recovery action for (?!already poisoned)[^:]*: Failed",
         fatal("host-memory-errors", "a bad page that is still in use", "replace", "log")),
        ("recovery action for|Uncorrected hardware memory error", _BAD_MEMORY),
        # Bits 63 and 61 of the bank's status: valid, and uncorrected.
        (r"Machine Check[^:]*: \w+ Bank [0-9]+: [abef]\w{15}|Uncorrected, software|System Fatal error", _UNCORRECTED),
        ("event severity: fatal", _UNCORRECTED),
        ("event severity: recoverable", ErrorClass("machine-check", "an error that the firmware calls recoverable")),
        ("Machine check events logged|Machine Check: |event severity: corrected",
         ErrorClass("hardware-errors-corrected", "a corrected hardware error")),
    )),
)  # fmt: skip
# One pass over a line rules most out.
_OF_A_DRIVER = re.compile("|".join(("Xid", *(known_by for _, known_by, _ in _DRIVERS))))
_XID = re.compile(r"\b(S?Xid) \((?:PCI:)?([0-9a-fA-F:.]{1,20})[^)]{0,40}\): ([0-9]{1,9})\b,? *(.*)")
# Intel's IOMMU, and AMD's in older kernels, leave out the domain.
_ADDRESS = r"(?:([0-9a-f]{4,8}):)?(?:0x)?([0-9a-f]{2}):(?:0x)?([0-9a-f]{2}\.[0-7])\b"
_ABOUT_ANOTHER = r"(?:received:? (?:from )?|device=|device \[|client: )"


def event_in(line: str) -> Event | None:
    """Returns None for a line that is about something else, or about a program's own fault."""
    if not _OF_A_DRIVER.search(line):
        return None
    if match := _XID.search(line):
        name, address, number, text = match.groups()
        kind = (class_of_xid if name == "Xid" else class_of_sxid)(int(number), text)
        source: Source = "nvidia" if name == "Xid" else "nvswitch"
        return Event(source, kind, address.lower(), line, f"{name} {number}") if kind else None
    for source, known_by, patterns in _DRIVERS:
        for pattern, kind in patterns if re.search(known_by, line) else ():
            if re.search(pattern, line):
                return Event(source, kind, "" if source == "host" else _address_in(line), line) if kind else None
    return None


def events_in(lines: Iterable[str]) -> list[Event]:
    return [event for line in lines if (event := event_in(line))]


def _address_in(line: str) -> str:
    """Returns the PCI address that a line is about.

    A root port or an IOMMU gives its own address first, and then that of the device.
    """
    match = re.search(_ABOUT_ANOTHER + _ADDRESS, line) or re.search(_ADDRESS, line)
    return f"{match[1] or '0000'}:{match[2]}:{match[3]}" if match else ""


def clears(later: Event, error: Event) -> bool:
    """Tells whether a later event of the same device shows that the error is over.

    A driver that starts needs its link.
    """
    if later.kind.cause or error.kind.action == "replace":
        return False
    if later.kind is not RECOVERED:
        return error.kind.sign == later.kind.sign
    return later.source != "pcie" or error.source == "pcie"
