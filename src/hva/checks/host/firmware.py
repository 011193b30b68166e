"""Checks that cards of one model have one firmware."""

from collections import Counter

from hva.checks.host._siblings import sibling_groups
from hva.checks.host._versions import Firmware, board_of, gpu_firmware, nic_firmware, with_other_firmware
from hva.kit.host import Damage, Machine, causes, host_check


def _siblings(machine: Machine) -> list[list[Firmware]]:
    """Groups the cards whose firmware is known by their board."""
    cards = [*nic_firmware(port.nic for port in machine.fabric.ports if port.nic.bdf), *gpu_firmware(machine)]
    groups = sibling_groups((each for each in cards if each.version), lambda each: board_of(machine, each.card))
    ours = [*machine.gpus(), *(port.nic for port in machine.ports())]
    return [group for group in groups if any(each.card in ours for each in group)]


@causes("firmware-differs", gates=False)
def one_card_behind(machine: Machine) -> Damage | None:
    groups = _siblings(machine)
    return with_other_firmware(machine, groups[0][0]) if groups else None


@host_check("inventory", one_card_behind)
def siblings_have_one_firmware(machine: Machine) -> None:
    """A card that was swapped in, or that an update missed, brings old bugs to the one rail that it serves."""
    for group in machine.require(_siblings(machine), "no two cards of one model show their firmware"):
        counts = Counter(each.version for each in group)
        what = "firmware" if group[0].key == "fw" else "VBIOS"
        machine.note(f"{len(group)} card(s) with {what} {' or '.join(counts)}")
        for each in _odd_ones(machine, group) if len(counts) > 1 else ():
            others = ", ".join(f"{version} on {count}" for version, count in counts.items() if version != each.version)
            machine.warn("firmware-differs", each.card, f"its {what} is {each.version}; its siblings' is {others}")


def _odd_ones(machine: Machine, group: list[Firmware]) -> list[Firmware]:
    """Returns the cards that --expect rejects, or else those outside the majority. In a tie, that is all."""
    wanted = machine.config.expected_versions.get(group[0].key, [])
    if len(rejected := [each for each in group if not each.meets(wanted)]) not in (0, len(group)):
        return rejected
    (usual, most), (_, runner_up), *_ = Counter(each.version for each in group).most_common()
    return [each for each in group if each.version != usual or most == runner_up]
