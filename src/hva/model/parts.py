"""The parts of a cluster that a finding can name."""

import re
from collections.abc import Iterable
from typing import Literal

from msgspec import Struct

# On a host: the `host` itself, a `gpu`, a `nic` or one of its ports, a network `card` that has no RDMA device, or any
# other `component`, such as a module or a setting. Between hosts: a `switch`, a `rail`, or the whole `fabric`.
# `run`: a flag, a file or a process of hva's.
# The rest have members. `path`: what lies between two ports. `combination`: devices of one host that fail together.
# `one_of`: at least one member is at fault.
PartKind = Literal[
    "host", "gpu", "nic", "card", "component", "switch", "rail", "fabric", "run", "path", "combination", "one_of"
]


class Part(Struct, frozen=True, omit_defaults=True):
    kind: PartKind
    host: str = ""
    # Its name: a GPU's PCI address, or its ordinal where that is unknown; `mlx5_3` or `mlx5_3:2`; a switch's name.
    device: str = ""
    # What a repair ticket calls it, such as `GUID a088:c203:0000:0003`. The report fills it in.
    serial: str = ""
    members: "tuple[Part, ...]" = ()

    def __str__(self) -> str:
        match self.kind:
            case "path":
                return " <-> ".join(map(str, self.members))
            case "one_of":
                return " and ".join(map(str, self.members))
        return "/".join(filter(None, (self.host, self.label)))

    @property
    def label(self) -> str:
        """Returns its name without its host, such as `GPU 0000:18:00.0`."""
        match self.kind:
            case "gpu":
                return f"GPU {self.device}"
            case "card":
                return f"NIC {self.device}"
            case "switch" | "rail":
                return f"{self.kind} {self.device}"
            case "combination":
                return self.device or " + ".join(member.label for member in self.members)
        return self.device

    @property
    def nic_name(self) -> str:
        """Returns the RDMA device's name without a port, or nothing if the part is no NIC."""
        return self.device.partition(":")[0] if self.kind == "nic" else ""

    @property
    def leaves(self) -> tuple["Part", ...]:
        """Returns the parts without members that it consists of."""
        return tuple(leaf for member in self.members for leaf in member.leaves) or (self,)


THE_FABRIC = Part("fabric", device="the fabric")


def path_between(one: Part, other: Part) -> Part:
    return Part("path", members=tuple(sorted((one, other), key=str)))


def one_of(parts: Iterable[Part]) -> Part:
    first, *others = parts
    return Part("one_of", members=(first, *others)) if others else first


def combination(devices: Iterable[Part]) -> Part:
    """Joins devices of one host."""
    first, *others = devices
    return Part("combination", first.host, members=(first, *others)) if others else first


def device_part(host: str, name: str, otherwise: PartKind = "nic") -> Part:
    """Returns the part for a device name in the public format: a result's or a receipt's `device`, or a site's own.

    The forms are `GPU 0`, `NIC 0000:3b:00.0`, `device nvme0` for any other component, several joined by `+`, `to`
    or `->`, and none for the host itself. Any other name is of the kind `otherwise`.
    """
    names = re.split(r" \+ | (?:to|->) (?=GPU )", name)
    if names[1:]:
        return Part("combination", host, name, members=tuple(device_part(host, each, otherwise) for each in names))
    if match := re.fullmatch(r"(GPU|NIC) ([0-9a-fA-F:.]+)", name):
        return Part("gpu" if match[1] == "GPU" else "card", host, match[2])
    if name.startswith("device "):
        return Part("component", host, name.removeprefix("device "))
    return Part(otherwise if name else "host", host, name)
