"""The addresses of RoCE ports, and the IP settings that they depend on."""

from hva.checks.host._siblings import sibling_groups
from hva.checks.host.ports import folder_of
from hva.kit.host import Damage, Machine, causes, host_check
from hva.machine import network
from hva.machine.files import ABSENT
from hva.placement.fabric import NicPort
from hva.placement.gids import default_gid, nccl_gid_index, pinned_gid_index

_V1, _V2 = "IB/RoCE v1", "RoCE v2"
_LINK_LOCAL = "fe80:0000:0000:0000:0000:0000:0000:0009"
_IPV4 = "0000:0000:0000:0000:0000:ffff:c000:0209"
_IPV6 = "fd00:0000:0000:0000:0000:0000:0000:0009"
_NO_CHOICE = dict.fromkeys(("NCCL_IB_GID_INDEX", "NCCL_IB_ADDR_FAMILY", "NCCL_IB_ADDR_RANGE"))
# These can make NCCL pass over a routable address.
_SEARCH = ("NCCL_IB_ADDR_RANGE", "NCCL_IB_ADDR_FAMILY")


def _roce_rails(machine: Machine) -> list[NicPort]:
    """Returns the RoCE rails. InfiniBand's GIDs are link-local by design, and NCCL doesn't choose among them."""
    return [rail for rail in machine.rails() if rail.port.link_layer == "Ethernet"]


def _with_gids(machine: Machine, *gids: tuple[str, str], pin: str | None = None) -> Damage:
    """Gives every RoCE port's table just these GIDs."""
    files: dict[str, str] = {}
    for rail in _roce_rails(machine):
        folder = folder_of(rail)
        files |= {f"{folder}/gids/{gid.index}": "0000" + ":0000" * 7 for gid in rail.port.gids}
        for index, (value, kind) in enumerate(gids):
            files |= {f"{folder}/gids/{index}": value, f"{folder}/gid_attrs/types/{index}": kind}
    return Damage(files, {**_NO_CHOICE, "NCCL_IB_GID_INDEX": pin})


@causes("gid-none")
def no_address(machine: Machine) -> Damage:
    return _with_gids(machine)


@causes("gid-empty-slot")
def pinned_to_nothing(machine: Machine) -> Damage:
    return _with_gids(machine, (_IPV4, _V2), pin="1")


@causes("gid-roce-v1", gates=False)
def pinned_to_v1(machine: Machine) -> Damage:
    return _with_gids(machine, (_IPV4, _V1), (_IPV4, _V2), pin="0")


@causes("gid-link-local", gates=False)
def pinned_to_link_local(machine: Machine) -> Damage:
    return _with_gids(machine, (_LINK_LOCAL, _V2), (_IPV4, _V2), pin="0")


@causes("gid-ipv6-only", gates=False)
def only_ipv6(machine: Machine) -> Damage:
    return _with_gids(machine, (_LINK_LOCAL, _V2), (_IPV6, _V2))


@host_check("roce", no_address, pinned_to_nothing, pinned_to_v1, pinned_to_link_local, only_ipv6)
def nccl_would_choose_a_routable_gid(machine: Machine) -> None:
    """NCCL takes the GID that its settings and its search lead to, which need not be the best."""
    rails = machine.require(_roce_rails(machine), "no ACTIVE RoCE port is in scope")
    seen = [rail for rail in rails if machine.root.exists(f"{folder_of(rail)}/gids/0")]
    indexes = {rail: nccl_gid_index(rail.port, machine.environ) for rail in seen}
    sound = [rail for rail in machine.rails() if rail not in seen or rail.port.gid(indexes[rail])]
    for rail, index in indexes.items():
        if rail in sound:
            _judge_gid(machine, rail, index)
        else:
            cause, summary = _why_empty(rail, index, any(other.kind == rail.kind for other in sound), machine)
            machine.report(cause, rail, summary, sure=machine.needs_rail(rail))
    machine.require_seen((rail for rail in rails if rail not in seen), "the GID table")


def _why_empty(rail: NicPort, index: int, works_on_siblings: bool, machine: Machine) -> tuple[str, str]:
    best = default_gid(rail.port)
    if best is None:
        return "gid-none", "its GID table is empty"
    instead = f"{best.address} is at {best.index}"
    if pinned_gid_index(machine.environ) is None:
        cause = "gid-none" if best.ipv4 or best.link_local else "gid-ipv6-only"
        return cause, f"NCCL finds no address of its family and stays on slot {index}, which is empty; {instead}"
    summary = f"{machine.facts.topology.setting('NCCL_IB_GID_INDEX')} is an empty slot here"
    if works_on_siblings:
        return "gid-index-drift", f"{summary}, though not on its siblings; {instead}"
    return "gid-empty-slot", f"{summary}; {instead}"


def _judge_gid(machine: Machine, rail: NicPort, index: int) -> None:
    """Judges a port's GID. Any GID works among hosts on one switch, so a poor one only warns."""
    gid, best = rail.port.gid(index), default_gid(rail.port)
    if gid is None or best is None:
        return
    summary = f"NCCL would use GID {index} ({gid.address}, {gid.type or 'of unknown type'})"
    better = f"; GID {best.index} is {best.address}, {best.type}" if best != gid else ", and the port has no better one"
    searched = pinned_gid_index(machine.environ) is None
    summary += "" if searched else f" because of {machine.facts.topology.setting('NCCL_IB_GID_INDEX')}"
    if searched and best.ipv4 and gid.link_local and (given := [name for name in _SEARCH if name in machine.environ]):
        remedy = f"correct {given[0]}, or unset it"
        summary += f" because of {machine.facts.topology.setting(given[0])}"
        machine.report("gid-link-local", rail, summary + better, sure=False, remedy=remedy)
    elif gid.link_local and searched and not best.link_local and not best.ipv4:
        machine.warn("gid-ipv6-only", rail, summary + better)
    elif gid.type == _V1 and best.type == _V2 and not best.link_local:
        machine.warn("gid-roce-v1", rail, summary + better)
    elif gid.link_local:
        machine.warn("gid-link-local", rail, summary + better)
    else:
        machine.note(f"GID {index}")


def _roce_siblings(machine: Machine) -> list[list[NicPort]]:
    return sibling_groups(_roce_rails(machine), lambda rail: rail.kind)


@causes("mtu-mismatch", gates=False)
def small_mtu(machine: Machine) -> Damage:
    first, second, *_ = _roce_siblings(machine)[0]
    mtus = {first.port.netdev: "400", second.port.netdev: "9000"}
    return Damage({f"{network.INTERFACES}/{interface}/mtu": mtu for interface, mtu in mtus.items()})


@host_check("roce", small_mtu)
def sibling_ports_have_one_mtu(machine: Machine) -> None:
    """Between ports of different MTUs small messages pass, so that only a real job fails."""
    groups = machine.require(_roce_siblings(machine), "no two ACTIVE RoCE ports are of one kind")
    mtus = {rail: network.roce_mtu(machine.root, rail.port.netdev) for group in groups for rail in group}
    for group in groups:
        best = max(mtus[rail] or 0 for rail in group)
        machine.note(f"{best} B")
        for rail in group:
            if mtus[rail] not in (None, best):
                summary = f"{rail.port.netdev} carries RoCE packets of {mtus[rail]} B, and its siblings of {best} B"
                machine.warn("mtu-mismatch", rail, summary)
    machine.require_seen((rail for rail, mtu in mtus.items() if mtu is None), "the MTU")


def _interfaces(machine: Machine) -> list[str]:
    return list(dict.fromkeys(rail.port.netdev for rail in _roce_rails(machine) if rail.port.netdev))


@causes("arp-flux", gates=False)
def one_subnet(machine: Machine) -> Damage:
    routes = "".join(f"{name}\t007100CB\t00000000\t0001\t0\t0\t0\t00FFFFFF\t0\t0\t0\n" for name in _interfaces(machine))
    settings = ("arp_ignore", "arp_filter")
    files = {f"{network.IPV4_CONF}/{name}/{each}": "0" for name in _interfaces(machine) for each in settings}
    return Damage({network.ROUTES: routes, f"{network.IPV4_CONF}/all": ABSENT, **files})


@host_check("roce", one_subnet)
def nics_on_one_subnet_answer_for_themselves(machine: Machine) -> None:
    """By default any interface answers ARP for any local address, so that all RoCE traffic arrives at one NIC."""
    interfaces, root = _interfaces(machine), machine.root
    machine.require(interfaces[1:], "fewer than two ACTIVE RoCE ports are in scope")
    subnets = network.subnets(root)
    machine.require(subnets is not None, "the routes are unknown")
    unseen = []
    for subnet, members in (subnets or {}).items():
        sharing = [name for name in interfaces if name in members]
        if len(sharing) < 2:
            continue
        faults = set()
        for name in sharing:
            ignore, by_route, strict = (
                network.ipv4_setting(root, name, each) for each in ("arp_ignore", "arp_filter", "rp_filter")
            )
            unseen += [name] if ignore is None else []
            faults |= {"arp_ignore=0"} if ignore == 0 and not by_route else set()
            faults |= {"rp_filter=1"} if strict == 1 else set()
        if faults:
            machine.warn("arp-flux", subnet, f"{', '.join(sharing)} share it, with {' and '.join(sorted(faults))}")
    machine.require_seen(unseen, "arp_ignore")
