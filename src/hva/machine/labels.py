"""Reads what a repair ticket calls a host and its cards: product names, serial numbers and slots."""

import re
from collections.abc import Iterable

from hva.machine.files import Root
from hva.model.inventory import Label
from hva.model.topology import Chassis, NetworkCard, PciGpu, RdmaNic

DMI = "/sys/class/dmi/id"
SLOTS = "/sys/bus/pci/slots"
BOOT_ID = "/proc/sys/kernel/random/boot_id"
# What makers leave in a field that they didn't fill in.
_PLACEHOLDER = re.compile(
    r"to be filled.*|default string|not (specified|applicable|available|provided|present)|none|unknown|empty|n/?a"
    r"|o\.?e\.?m\.?|(system|chassis) (serial number|product name|manufacturer)"
    r"|0?123456789[0-9a-f]*|(0x)?[0xf .:?-]*",
    re.IGNORECASE,
)
_LONGEST = 100
# The tags of VPD's resources: the product's name, and the fields that can't be written.
_VPD_NAME, _VPD_FIELDS = 0x82, 0x90


def filled_in(text: str | None) -> str:
    """Returns a label's text on one line, or nothing for a placeholder."""
    words = " ".join("".join(each if each.isprintable() else " " for each in (text or "")[:_LONGEST]).split())
    return "" if _PLACEHOLDER.fullmatch(words) else words


def read_chassis(root: Root) -> Chassis:
    """Reads the firmware's tables. Only root may read a serial number."""

    def field(name: str) -> str:
        return filled_in(root.text(f"{DMI}/{name}"))

    vendor, name = field("sys_vendor"), field("product_name")
    bios = field("bios_version")
    # HPE's version may be only the ROM's family, which no update changes. Its release notes say `U46 v1.72`.
    if vendor in ("HP", "HPE") and re.fullmatch(r"[A-Z][0-9]+", bios) and (release := field("bios_release")):
        bios += f" v{release}"
    return Chassis(
        product=name if name.startswith(vendor) else f"{vendor} {name}".strip(),
        serial=field("chassis_serial") or field("product_serial"),
        bios=bios,
        boot_id=filled_in(root.text(BOOT_ID)),
    )


def read_slots(root: Root, cards: Iterable[PciGpu | RdmaNic | NetworkCard]) -> dict[str, str]:
    """Returns each card's slot by its address. Of a card that has a switch of its own, the slot holds that switch."""
    # A port that nobody numbered is slot 0, and the kernel calls the next such ones 0-1, 0-2 and so on.
    names = {root.text(f"{SLOTS}/{name}/address"): name for name in root.names(SLOTS) if name.partition("-")[0] != "0"}
    slots = {}
    for card in cards:
        upwards = filter(None, (card.bdf, *reversed(card.path.bridges if card.path else ())))
        # A slot's address has no function, and may have no device number.
        places = (bdf.rpartition(separator)[0] for bdf in upwards for separator in ".:")
        if card.bdf and (name := next((names[place] for place in places if place in names), None)):
            slots[card.bdf] = name
    return slots


def parse_vpd(data: bytes) -> Label:
    """Returns the serial and part number in a card's Vital Product Data. A field that is cut short is left out."""
    fields = {}
    while len(data) >= 3 and data[0] == _VPD_NAME:
        data = data[3 + int.from_bytes(data[1:3], "little") :]
    data = data[3 : 3 + int.from_bytes(data[1:3], "little")] if data[:1] == bytes([_VPD_FIELDS]) else b""
    while len(data) >= 3 and len(data) >= (end := 3 + data[2]):
        fields[data[:2]] = filled_in(data[3:end].decode("ascii", "ignore"))
        data = data[end:]
    return Label(serial=fields.get(b"SN", ""), part_number=fields.get(b"PN", ""))
