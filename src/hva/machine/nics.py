"""Network cards: their models, RDMA devices, ports and GID tables."""

import re
from collections.abc import Sequence

from msgspec.structs import replace

from hva.machine import cassini, pci, system
from hva.machine.files import Root, parse_number
from hva.machine.network import INTERFACES
from hva.model.providers import LINK_LAYERS
from hva.model.topology import Gid, NetworkCard, Port, RdmaNic

DEVICES = "/sys/class/infiniband"
UVERBS = "/sys/class/infiniband_verbs"
_CONNECTX_7 = (0x15B3, 0x1021)
_NETWORK_CLASS, _INFINIBAND_CLASS, _OTHER_NETWORK_CLASS = 0x02, 0x0207, 0x0280
# The RDMA module for each driver of a PCI function.
_RDMA_MODULES = {
    "mlx5_core": "mlx5_ib",
    "mlx4_core": "mlx4_ib",
    "bnxt_en": "bnxt_re",
    "ionic": "ionic_rdma",
    "ice": "irdma",
}
_GID = re.compile(r"[0-9a-f]{4}(:[0-9a-f]{4}){7}")
# InfiniBand keeps the subnet prefix in a slot that is empty.
_EMPTY_GIDS = {"0000" + ":0000" * 7, "fe80" + ":0000" * 7}

Model = tuple[int | None, int | None]

_MELLANOX, _BROADCOM, _PENSANDO, _AMAZON, _INTEL = 0x15B3, 0x14E4, 0x1DD8, 0x1D0F, 0x8086
_CRAY, _HPE = 0x17DB, 0x1590
# The Gb/s of the fastest port of each chip that can do RDMA.
_RATES: dict[int, dict[int, tuple[int, ...]]] = {
    _MELLANOX: {
        25: (0x1015, 0x1016, 0x101F),  # ConnectX-4 Lx and -6 Lx
        56: (0x1003, 0x1004, 0x1007, 0x1011, 0x1012),  # ConnectX-3, Connect-IB
        100: (0x1013, 0x1014, 0x1017, 0x1018, 0x1019, 0x101A, 0x101D, 0x101E),  # ConnectX-4, -5, -6 Dx; any later VF
        200: (0x101B, 0x101C, 0xA2D6),  # ConnectX-6, BlueField-2
        400: (0x1021, 0xA2DC),  # ConnectX-7, BlueField-3
        800: (0x1023, 0x1025),  # ConnectX-8 and -9
    },
    _BROADCOM: {25: (0x16D6, 0x16D7, 0x16D8, 0x1751, 0x1752), 200: (0x1750,), 400: (0x1760,)},
    _PENSANDO: {400: (0x1002,)},
    _AMAZON: {100: tuple(range(0xEFA0, 0xEFB0))},  # EFA; the rate of a later one depends on the instance
    _CRAY: {200: (0x0501,)},  # Cassini 1
    _HPE: {400: (0x0371, 0x0372)},  # Cassini 2, and its virtual function
}
_RATE_OF: dict[Model, int] = {
    (vendor, id_): rate for vendor, rates in _RATES.items() for rate, ids in rates.items() for id_ in ids
}
_MAKERS = {
    _MELLANOX: "NVIDIA",
    _BROADCOM: "Broadcom",
    _PENSANDO: "AMD Pensando",
    _AMAZON: "Amazon EFA",
    _INTEL: "Intel",
    _CRAY: "HPE Slingshot",
    _HPE: "HPE Slingshot",
}
_CHIPS = {
    _MELLANOX: {
        0x1003: "ConnectX-3",
        0x1007: "ConnectX-3 Pro",
        0x1011: "Connect-IB",
        0x1013: "ConnectX-4",
        0x1015: "ConnectX-4 Lx",
        0x1017: "ConnectX-5",
        0x1019: "ConnectX-5 Ex",
        0x101B: "ConnectX-6",
        0x101D: "ConnectX-6 Dx",
        0x101F: "ConnectX-6 Lx",
        0x1021: "ConnectX-7",
        0x1023: "ConnectX-8",
        0x1025: "ConnectX-9",
        0xA2D6: "BlueField-2",
        0xA2DC: "BlueField-3",
    },
    _BROADCOM: {
        0x16D6: "BCM57412",
        0x16D7: "BCM57414",
        0x16D8: "BCM57416",
        0x1750: "BCM57508",
        0x1751: "BCM57504",
        0x1752: "BCM57502",
        0x1760: "BCM57608",
    },
    _CRAY: {0x0501: "Cassini 1"},
    _HPE: {0x0371: "Cassini 2"},
}
_VIRTUAL = {(_MELLANOX, device) for device in (0x1004, 0x1012, 0x1014, 0x1016, 0x1018, 0x101A, 0x101C, 0x101E)}
_PROVIDERS: dict[int | None, str] = {_AMAZON: "efa", _CRAY: "cxi", _HPE: "cxi"}
# The kernel modules that drive each provider's cards, the present name first.
PROVIDER_MODULES = {"efa": ("efa",), "cxi": ("cxi_ss1", "cxi_core")}


def read_nics(root: Root) -> tuple[RdmaNic, ...]:
    uverbs = {root.text(f"{UVERBS}/{node}/ibdev"): node for node in root.names(UVERBS) if node.startswith("uverbs")}
    nics = [_with_function(root, cassini.DEVICES, cassini.read_nic(root, name)) for name in root.names(cassini.DEVICES)]
    nics += [_nic(root, name, uverbs.get(name)) for name in root.names(DEVICES)]
    bridges = _nvswitch_bridges(root, nics)
    return tuple(replace(nic, manages_nvswitch=True) if nic.name in bridges else nic for nic in nics)


def read_other_cards(root: Root, nics: Sequence[RdmaNic]) -> tuple[NetworkCard, ...]:
    """Lists each card once, by its first function. Bonded ports have one RDMA device between them."""
    known = {pci.card_of(nic.bdf) for nic in nics if nic.bdf}
    cards = []
    for function in pci.functions(root):
        if pci.card_of(function.bdf) in known or (function.id("class") or 0) >> 16 != _NETWORK_CLASS:
            continue
        if not root.link_name(f"{function.folder}/physfn"):
            known.add(pci.card_of(function.bdf))
            cards.append(_other_card(function, nics))
    return tuple(cards)


def rdma_module_of(driver: str | None) -> str | None:
    return _RDMA_MODULES.get(driver or "")


def _other_card(function: pci.Function, nics: Sequence[RdmaNic]) -> NetworkCard:
    root, driver = function.root, function.driver
    module = None if any(nic.driver == driver for nic in nics) else rdma_module_of(driver)
    absent = module and root.exists(f"/sys/module/{driver}") and not root.exists(f"/sys/module/{module}")
    # An RDMA device in another network namespace leaves an empty folder behind.
    elsewhere = root.exists(f"{function.folder}/infiniband") or (not absent and system.in_container(root))
    # Cassini's driver always makes a device, which an older snapshot doesn't hold.
    elsewhere = elsewhere or driver in PROVIDER_MODULES["cxi"]
    interfaces = root.names(f"{function.folder}/net")
    return NetworkCard(
        bdf=function.bdf,
        vendor_id=function.id("vendor"),
        device_id=function.id("device"),
        infiniband=_is_infiniband(function),
        driver=driver,
        path=pci.path_of(function),
        mac=next((root.text(f"{function.folder}/net/{name}/address") for name in interfaces), None),
        absent_module=module if absent else None,
        withheld=bool(driver and elsewhere) or pci.is_passed_through(driver),
    )


def _is_infiniband(function: pci.Function) -> bool:
    """Tells whether the card is InfiniBand. A ConnectX-3 has one class for both, but an interface only as Ethernet."""
    subclass = (function.id("class") or 0) >> 8
    if subclass == _OTHER_NETWORK_CLASS and function.driver == "mlx4_core":
        root = function.root
        # A container hides the host's interfaces, and an older snapshot has neither them nor the modules.
        shown = root.exists("/sys/module/mlx4_core") and not system.in_container(root)
        return shown and not root.names(f"{function.folder}/net")
    return subclass == _INFINIBAND_CLASS


def _nvswitch_bridges(root: Root, nics: list[RdmaNic]) -> set[str]:
    """Finds the ConnectX-7 with four InfiniBand functions through which HGX B200 and B300 reach their NVSwitches.

    No network card has that many. Where only some are shown, their VPD tells, but only root can read it.
    """
    chips: dict[str, list[str]] = {}
    for nic in nics:
        infiniband = any(port.link_layer == "InfiniBand" for port in nic.ports)
        if nic.bdf and infiniband and (nic.vendor_id, nic.device_id) == _CONNECTX_7:
            chips.setdefault(pci.card_of(nic.bdf), []).append(nic.name)

    def is_marked(name: str) -> bool:
        return b"SMDL=SW_MNG" in (root.raw(f"{DEVICES}/{name}/device/vpd") or b"")

    return {name for names in chips.values() if len(names) == 4 or any(map(is_marked, names)) for name in names}


def _nic(root: Root, name: str, uverbs: str | None) -> RdmaNic:
    folder = f"{DEVICES}/{name}"
    numbers = (parse_number(entry) for entry in root.names(f"{folder}/ports"))
    nic = RdmaNic(
        name=name,
        node_guid=root.text(f"{folder}/node_guid"),
        fw_ver=root.text(f"{folder}/fw_ver"),
        board_id=root.text(f"{folder}/board_id"),
        uverbs=uverbs,
        withheld_by=system.withheld_by(root, f"/dev/infiniband/{uverbs}") if uverbs else None,
        ports=tuple(_port(root, folder, number) for number in numbers if number is not None),
    )
    nic = _with_function(root, DEVICES, nic)
    if provider_of((nic.vendor_id, nic.device_id)) != "efa" and nic.driver != "efa":
        return nic
    # An older device has no GUID, and shows zeros.
    guid = nic.node_guid if (nic.node_guid or "").strip("0:") else None
    ports = tuple(replace(port, link_layer=LINK_LAYERS["efa"]) for port in nic.ports)
    return replace(nic, provider="efa", node_guid=guid, ports=ports)


def _with_function(root: Root, class_folder: str, nic: RdmaNic) -> RdmaNic:
    """Adds what the device's PCI function says, if it has one."""
    folder = f"{class_folder}/{nic.name}"
    function = pci.function_above(root, f"{folder}/device") or pci.function_above(root, folder)
    if function is None:
        return nic
    scalable = ".sf." in (root.resolve(folder) or "")
    return replace(
        nic,
        bdf=function.bdf,
        physical_function=function.bdf if scalable else root.link_name(f"{function.folder}/physfn"),
        driver=function.driver,
        driver_version=root.text(f"/sys/module/{function.driver}/version") if function.driver else None,
        vendor_id=function.id("vendor"),
        device_id=function.id("device"),
        numa_node=function.numa_node,
        path=pci.path_of(function),
    )


def _port(root: Root, nic: str, number: int) -> Port:
    folder = f"{nic}/ports/{number}"
    rate = root.text(f"{folder}/rate")
    link_layer = root.text(f"{folder}/link_layer")
    gids = _gids(root, folder)
    netdev = next((gid.netdev for gid in gids if gid.netdev), None) or _netdev(root, nic, number)
    return Port(
        number=number,
        state=_state(root.text(f"{folder}/state")),
        phys_state=_state(root.text(f"{folder}/phys_state")),
        link_layer=None if link_layer == "Unknown" else link_layer,
        rate=rate,
        gbps=pci.leading_number(rate) or None,
        lid=root.number(f"{folder}/lid", 16),
        netdev=netdev,
        mtu=root.number(f"{INTERFACES}/{netdev}/mtu") if netdev and link_layer == "Ethernet" else None,
        gids=gids,
        pkeys=_pkeys(root, folder) if link_layer == "InfiniBand" else (),
        link_downs=link_downs(root, nic, number, netdev if link_layer == "Ethernet" else None),
    )


def link_downs(root: Root, nic_folder: str, number: int, roce_netdev: str | None) -> int | None:
    """Returns how often a port's link has gone down. A RoCE port counts that in its network interface."""
    if roce_netdev:
        return root.number(f"{INTERFACES}/{roce_netdev}/carrier_down_count")
    return root.number(f"{nic_folder}/ports/{number}/counters/link_downed")


def _pkeys(root: Root, port: str) -> tuple[int, ...]:
    slots = {parse_number(slot): parse_number(key, 16) or 0 for slot, key in root.texts(f"{port}/pkeys").items()}
    used = [slot for slot, key in slots.items() if slot is not None and 0 <= slot <= 0xFFFF and key & 0x7FFF]
    return tuple(slots.get(slot, 0) for slot in range(max(used, default=-1) + 1))


def _state(text: str | None) -> str | None:
    """Returns the name in `4: ACTIVE`."""
    return (text or "").partition(":")[2].strip() or None


def _gids(root: Root, port: str) -> tuple[Gid, ...]:
    """Reads the GIDs in use. A table has holes, so every slot is read; only those in use have attributes."""
    gids = (
        Gid(
            index=index,
            value=value,
            type=root.text(f"{port}/gid_attrs/types/{slot}"),
            netdev=root.text(f"{port}/gid_attrs/ndevs/{slot}"),
        )
        for slot, value in root.texts(f"{port}/gids").items()
        if value not in _EMPTY_GIDS and _GID.fullmatch(value) and (index := parse_number(slot)) is not None
    )
    return tuple(sorted(gids, key=lambda gid: gid.index))


def _netdev(root: Root, nic: str, port: int) -> str | None:
    """Finds the interface of a port whose GIDs name none: IPoIB, or a link that is down. Soft-RoCE's is `parent`."""
    for name in root.names(f"{nic}/device/net"):
        if (root.number(f"{nic}/device/net/{name}/dev_port") or 0) == port - 1:
            return name
    return root.text(f"{nic}/parent")


def rated_gbps(model: Model) -> int | None:
    """Returns the rate that the chip is built for. A port that is down shows no true rate."""
    return _RATE_OF.get(model)


def chip_name(model: Model) -> str:
    """Returns `NVIDIA ConnectX-7`, or the PCI ids of a chip that has no name here."""
    vendor, device = model
    if vendor is None or device is None:
        return ""
    chip = _CHIPS.get(vendor, {}).get(device, f"[{vendor:04x}:{device:04x}]")
    return f"{_MAKERS.get(vendor, 'NIC')} {chip}"


def is_virtual_function(model: Model) -> bool:
    return model in _VIRTUAL


def is_dpu(model: Model) -> bool:
    """Tells whether the card is a BlueField-2 or -3, which often serves a node's front end."""
    return model in ((_MELLANOX, 0xA2D6), (_MELLANOX, 0xA2DC))


def provider_of(model: Model) -> str | None:
    """Returns the libfabric provider through which alone a job can use such a card."""
    return _PROVIDERS.get(model[0]) if model in _RATE_OF else None


def is_on_board(model: Model) -> bool:
    """Tells whether the card is Intel's. Those offer RDMA on every port, and claim 100 Gb/s for one that is down."""
    return model[0] == _INTEL
