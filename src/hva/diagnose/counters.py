"""Judges the error counters by how far they rose during a run. What they stood at before is history."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from hva.diagnose.table import finding
from hva.model.diagnosis import Counters
from hva.model.result import Finding, Severity


class Alarm(NamedTuple):
    cause: str
    severity: Severity
    # Globs.
    counters: tuple[str, ...]
    tolerated: int = 0


# No program can raise these, so they mean the same whatever else uses the device.
ALARMS = (
    Alarm("link-flap", "error", ("link_downed", "carrier_down_count")),
    Alarm("link-errors", "warning", ("symbol_error", "link_error_recovery", "local_link_integrity_errors")),
    # Slingshot's link layer sends such a codeword again, so only a steady rise means a bad cable.
    Alarm("link-errors", "warning", ("hni_pcs_uncorrected_cw",), tolerated=1000),
    Alarm("nic-firmware-failed", "error", ("no_completion_cmds",)),
    Alarm("pcie-errors", "error", ("AER fatal *",)),
    Alarm("pcie-errors", "warning", ("AER nonfatal *",)),
    # A link corrects a few errors whenever it changes speed, as a GPU's does under load.
    Alarm("pcie-errors", "warning", ("AER correctable *",), tolerated=100),
    Alarm("gpu-uncorrectable-errors", "error", ("*.ue", "*.de", "uncorrected ECC errors")),
    Alarm("nvlink-errors", "error", ("NVLink recoveries", "NVLink failed recoveries", "NVLink symbol errors")),
    Alarm("nvlink-errors", "error", ("NVLink CRC errors", "NVLink replays"), tolerated=1_000_000),
    Alarm("nvlink-errors", "warning", ("NVLink CRC errors", "NVLink replays"), tolerated=100),
)
# Those, and the other faults of a cable or a memory. Retransmissions, discards and failed requests are left out:
# congestion raises them on a healthy NIC, and so do hva's own checks of refusals.
_OF_THE_HARDWARE = (
    *(glob for alarm in ALARMS for glob in alarm.counters),
    *("*.ce", "port_rcv_errors", "port_rcv_remote_physical_errors", "excessive_buffer_overrun_errors"),
    *("rx_icrc_encapsulated", "hni_llr_?x_replay_event"),
)


def of_the_hardware(counters: Mapping[str, int]) -> dict[str, int]:
    """Selects the counters of a card's own errors that aren't zero."""
    return dict(sorted(rises(dict.fromkeys(counters, 0), counters, _OF_THE_HARDWARE).items()))


def rises(before: Mapping[str, int], after: Mapping[str, int], globs: tuple[str, ...]) -> dict[str, int]:
    """Returns how far each matching counter rose.

    A counter that was cleared meanwhile, or that only one of the readings has, did not rise.
    """
    watched = [name for name in after if name in before and any(fnmatchcase(name, glob) for glob in globs)]
    return {name: after[name] - before[name] for name in watched if after[name] > before[name]}


def in_words(risen: Mapping[str, int]) -> str:
    return ", ".join(f"{name} rose by {rise}" for name, rise in risen.items())


def raised_alarms(risen: Mapping[str, int], alarms: Sequence[Alarm]) -> Iterator[tuple[Alarm, str]]:
    """Yields each alarm that these rises set off, with the rises in words."""
    for alarm in alarms:
        watched = rises(dict.fromkeys(risen, 0), risen, alarm.counters)
        if sum(watched.values()) > alarm.tolerated:
            yield alarm, in_words(watched)


def counter_findings(before: Counters, after: Counters) -> list[Finding]:
    return [
        finding(alarm.cause, part, f"during this run, {words}", "observed", severity=alarm.severity)
        for part, now in after.items()
        for alarm, words in raised_alarms(rises(before.get(part, {}), now, ("*",)), ALARMS)
    ]
