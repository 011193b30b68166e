"""Holds a host's versions, and its cards' firmware, against those that --expect gives."""

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from hva.kit.host import Damage, Machine
from hva.kit.host.questions import NVML
from hva.kit.outcomes import NotCovered
from hva.machine import cassini, nics, pci
from hva.machine.gpus import NVIDIA, read_vbios
from hva.machine.labels import filled_in
from hva.model.expectations import AMD_VBIOS, OF_CARDS, Wanted, is_nvidia_vbios
from hva.model.topology import PciGpu, RdmaNic
from hva.placement.inventory import versions_of
from hva.placement.rails import card_at

_MELLANOX = 0x15B3


class Subject(NamedTuple):
    name: str
    update: str
    # Where its version comes from.
    source: str


_SUBJECTS = {
    "driver": Subject(
        "the GPU driver",
        "install that GPU driver and reboot",
        "load the GPU driver; the kernel's own amdgpu has no version, so expect the kernel's",
    ),
    "cuda": Subject(
        "the driver's CUDA",
        "install an NVIDIA driver for that CUDA (nvidia-smi shows it, as two numbers)",
        "cuda takes an NVIDIA driver that starts",
    ),
    "rocm": Subject("ROCm", "install that ROCm, or point ROCM_PATH at it", "install ROCm, or point ROCM_PATH at it"),
    "kernel": Subject("the kernel", "boot that kernel", "mount /proc"),
    "nccl": Subject(
        "the collective library",
        "install that NCCL or RCCL where the loader finds it first",
        "nccl takes the live machine, a GPU, and an NCCL or RCCL that loads",
    ),
    "bios": Subject("the BIOS", "flash that BIOS", "bios takes /sys/class/dmi/id/bios_version"),
    "fw": Subject(
        "the NIC firmware",
        "flash that firmware with the NIC vendor's tool, then power-cycle the node",
        "fw takes an RDMA device whose driver shows its firmware",
    ),
    "vbios": Subject(
        "the VBIOS",
        "flash that VBIOS with the server vendor's update, then power-cycle the node",
        "vbios takes a real GPU whose driver has started it",
    ),
}


class Firmware(NamedTuple):
    """A card's firmware. Its `key` is that of --expect."""

    key: str
    card: PciGpu | RdmaNic
    version: str

    @property
    def names_its_model(self) -> bool:
        """Tells whether the version starts with a chip or a board: 28 is ConnectX-7, and 32 BlueField-3."""
        if isinstance(self.card, RdmaNic):
            return self.card.vendor_id == _MELLANOX
        return self.version.startswith(AMD_VBIOS) or is_nvidia_vbios(self.version)

    def meant(self, wanted: Sequence[Wanted]) -> list[Wanted]:
        """Selects the versions that this card could have."""
        return [each for each in wanted if not self.names_its_model or each.is_of_the_line_of(self.version)]

    def meets(self, wanted: Sequence[Wanted]) -> bool:
        return any(each.is_met_by(self.version) for each in self.meant(wanted))


def board_of(machine: Machine, card: PciGpu | RdmaNic) -> Hashable:
    """Returns what cards that take the same firmware have in common. Few drivers but NVIDIA's give a NIC a board id."""
    if isinstance(card, RdmaNic) and card.board_id:
        return card.vendor_id, card.device_id, card.board_id
    function = machine.function(card)
    return function and tuple(map(function.id, ("vendor", "device", "subsystem_vendor", "subsystem_device")))


def nic_firmware(devices: Iterable[RdmaNic]) -> list[Firmware]:
    """Lists each card once, by its first RDMA device: its functions have one firmware."""
    cards: dict[object, Firmware] = {}
    for nic in devices:
        if not nic.deviceless:
            cards.setdefault((card_at(nic), nic.fw_ver), Firmware("fw", nic, filled_in(nic.fw_ver)))
    return list(cards.values())


def gpu_firmware(machine: Machine) -> list[Firmware]:
    """Lists the GPUs of the main model. One that is withheld counts only if its VBIOS shows."""
    ours = machine.gpus()
    found = (Firmware("vbios", gpu, _vbios(machine, gpu)) for gpu in machine.fabric.gpus)
    return [each for each in found if each.version or each.card in ours]


def _vbios(machine: Machine, gpu: PciGpu) -> str:
    """Reads the file again, since NVIDIA's driver fills it in only when the GPU is first used, and then asks NVML."""
    version = gpu.vbios or read_vbios(machine.root, gpu)
    if not version and gpu.driver == "nvidia" and "vbios" in machine.config.expect:
        with suppress(NotCovered):
            reading = machine.ask(NVML).gpus.get(gpu.bdf)
            version = reading.vbios if reading else None
    return filled_in(version)


def with_other_firmware(machine: Machine, firmware: Firmware) -> Damage:
    """Gives a card a version that is older than any real one."""
    match firmware.card:
        case RdmaNic(provider="cxi", name=name):
            return Damage({f"{cassini.DEVICES}/{name}/device/uc/qspi_blob_version": "0.0.1"})
        case RdmaNic(name=name):
            return Damage({f"{nics.DEVICES}/{name}/fw_ver": "0.0.1"})
        case PciGpu(driver="nvidia", bdf=bdf):
            path = f"{NVIDIA}/gpus/{bdf}/information"
            return Damage({path: f"{machine.root.text(path) or ''}\nVideo BIOS: 0.0.1"})
    return Damage({f"{pci.DEVICES}/{firmware.card.bdf}/vbios_version": "0.0.1"})


def expected_cards(machine: Machine, key: str) -> list[Firmware]:
    """Returns the cards that `fw` or `vbios` speaks of.

    For `fw` those are the rails' models, and any other whose chip a version names. A management NIC is neither.
    """
    if key == "vbios":
        return gpu_firmware(machine)
    wanted, fabric = machine.config.expected_versions[key], machine.fabric
    rails = fabric.rails or fabric.ports
    boards, chips = {board_of(machine, rail.nic) for rail in rails}, {rail.model for rail in rails}
    cards = nic_firmware(port.nic for port in fabric.ports if board_of(machine, port.nic) in boards)
    others = nic_firmware(port.nic for port in fabric.ports if port.model not in chips)
    # Among rails of several chips, a version is of the most common chip, and of any that counts in the same way.
    most = Counter(each.card.device_id for each in cards).most_common(1)
    alike = (each for each in cards if any(one.is_of_the_line_of(each.version) for one in wanted))
    named = {*dict(most), *(each.card.device_id for each in alike)}
    cards = [each for each in cards if each.card.device_id in named]
    return cards + [each for each in others if each.names_its_model and each.meant(wanted)]


class _Miss(NamedTuple):
    cause: str
    card: PciGpu | RdmaNic | None
    summary: str
    remedy: str


def judge_versions(machine: Machine) -> list[str]:
    """Reports each part whose version is wrong or unknown. Returns what was compared, for a note."""
    misses: dict[tuple[str, PciGpu | RdmaNic | None], list[_Miss]] = {}
    compared = []
    for key, wanted in machine.config.expected_versions.items():
        cards = expected_cards(machine, key) if key in OF_CARDS else []
        for miss in _of_cards(cards, wanted) if cards else _of_the_host(machine, key, wanted):
            misses.setdefault((miss.cause, miss.card), []).append(miss)
        compared.append(f"{key} of {len(cards)} card(s)" if cards else key)
    # A report keeps one finding for each part and cause.
    for (cause, card), alike in misses.items():
        summary, remedy = "; ".join(each.summary for each in alike), "; ".join(each.remedy for each in alike)
        machine.report(cause, card, summary, sure=True, remedy=f"{remedy}; or correct --expect")
    return compared


def _of_cards(cards: Sequence[Firmware], wanted: Sequence[Wanted]) -> Iterator[_Miss]:
    for each in cards:
        if not (each.version and each.meets(wanted)):
            miss = _miss(each.key, each.card, each.version, each.meant(wanted) or wanted)
            foreign = each.version and not each.meant(wanted)
            yield miss._replace(summary=f"{miss.summary}, which is firmware of another model") if foreign else miss


def _of_the_host(machine: Machine, key: str, wanted: Sequence[Wanted]) -> Iterator[_Miss]:
    seen, library = versions_of(machine.facts).get(key, ""), machine.facts.collectives
    if not (seen and wanted[0].is_met_by(seen)):
        miss = _miss(key, None, seen, wanted)
        if (
            key == "nccl"
            and library
            and (detail := library.path if seen else library.problem and library.problem.reason)
        ):
            miss = miss._replace(summary=f"{miss.summary} ({detail})")
        yield miss


def _miss(key: str, card: PciGpu | RdmaNic | None, seen: str, wanted: Sequence[Wanted]) -> _Miss:
    subject, expected = _SUBJECTS[key], f"{' or '.join(map(str, wanted))} is expected"
    if not seen:
        return _Miss(
            "version-unknown", card, f"the version of {subject.name} is unknown, and {expected}", subject.source
        )
    cause = "unexpected-firmware" if key in (*OF_CARDS, "bios") else "unexpected-version"
    return _Miss(cause, card, f"{subject.name} is {seen}, and {expected}", subject.update)
