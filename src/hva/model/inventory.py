"""The report's key `inventory`: what each host is made of, for tickets and for following parts over time."""

import re
from typing import Literal

from msgspec import Struct


class Card(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """A whole GPU or an RDMA device. Empty text means unknown."""

    kind: Literal["gpu", "nic"]
    # As in a Part: a GPU's PCI address, or its ordinal where that is unknown; a NIC's name, without a port.
    device: str
    bdf: str = ""
    model: str = ""
    # What stays with it when it is moved: a GPU's UUID, a NIC's GUID.
    id: str = ""
    # The number on its label.
    serial: str = ""
    # The number by which a NIC is ordered.
    part_number: str = ""
    # The name of its slot on the board.
    slot: str = ""
    # A NIC's firmware, or a GPU's VBIOS.
    firmware: str = ""
    # Its kernel driver's name and version: `nvidia 570.86.15`.
    driver: str = ""
    # Its error counters at the end of the run, without those that are zero. None if they were not read.
    counters: dict[str, int] | None = None


class HostInventory(Struct, frozen=True, kw_only=True, omit_defaults=True):
    product: str = ""
    chassis_serial: str = ""
    # Most counters start again from zero when this changes.
    boot_id: str = ""
    # The known ones of `bios`, `kernel`, `os`, `driver`, `cuda`, `rocm`, `nccl` and `libfabric`.
    versions: dict[str, str] = {}
    cards: tuple[Card, ...] = ()


# By the host's name, as in `nodes[]`.
Inventory = dict[str, HostInventory]


class Label(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """What a card says of itself only when asked, or once it has been used."""

    serial: str = ""
    part_number: str = ""
    firmware: str = ""


class CardReading(Struct, frozen=True, omit_defaults=True):
    label: Label = Label()
    counters: dict[str, int] | None = None


def card_id(text: str | None) -> str:
    """Spells a UUID or GUID in one way, whoever gave it. One of zeros alone is none, and so is ROCm's `GPU-XX`.

    AMD's runtimes may give a UUID whose sixteen bytes are the ASCII of the kernel's sixteen hex digits.
    """
    digits = re.sub(r"^gpu-|[-:]", "", (text or "").lower())
    if re.fullmatch(r"(3[0-9]|6[1-6]){16}", digits):
        return card_id(f"GPU-{bytes.fromhex(digits).decode()}")
    return "" if re.fullmatch(r"(0x)?0*|xx", digits) else text or ""
