"""Chooses the GID that a port is addressed by, and works out which one NCCL would choose."""

from collections.abc import Mapping
from ipaddress import ip_address, ip_network

from hva.model.topology import Gid, Port
from hva.placement.job_settings import nccl_number


def job_gid(port: Port, environ: Mapping[str, str]) -> Gid | None:
    """Returns the GID that a job would use. If its slot is empty, which a host check reports, returns the best one."""
    if port.link_layer == "InfiniBand":
        routable = port.gid(nccl_number(environ, "NCCL_IB_ROUTABLE_FLID_GID_INDEX", 1))
        return routable if routable and _has_floating_lid(routable) else next(iter(port.gids), None)
    return port.gid(nccl_gid_index(port, environ)) or default_gid(port)


def default_gid(port: Port) -> Gid | None:
    """Returns the best GID, whatever the settings say: on RoCE a routable v2 one, IPv4 first; else the lowest."""
    if port.link_layer == "InfiniBand" and (second := port.gid(1)) and _has_floating_lid(second):
        return second
    v2 = [gid for gid in port.gids if gid.type == "RoCE v2"]
    routable = sorted((gid for gid in v2 if not gid.link_local), key=lambda gid: not gid.ipv4)
    return next(iter(routable or v2 or port.gids), None)


def _has_floating_lid(gid: Gid) -> bool:
    """Tells whether a GID has a floating LID. An empty slot still shows the subnet's prefix, and no GUID after it."""
    groups = [int(group, 16) for group in gid.value.split(":")]
    return bool(groups[2]) and any(groups[4:])


def pinned_gid_index(environ: Mapping[str, str]) -> int | None:
    index = nccl_number(environ, "NCCL_IB_GID_INDEX", -1)
    return index if index >= 0 else None


def nccl_gid_index(port: Port, environ: Mapping[str, str]) -> int:
    """Returns the slot that NCCL 2.21 and later take on a RoCE port.

    It may be empty: with nothing better, they stay on 0.
    """
    if (pinned := pinned_gid_index(environ)) is not None:
        return pinned
    ipv4 = environ.get("NCCL_IB_ADDR_FAMILY") != "AF_INET6"
    version = "IB/RoCE v1" if nccl_number(environ, "NCCL_IB_ROCE_VERSION_NUM", 2) == 1 else "RoCE v2"

    def is_ideal(gid: Gid) -> bool:
        return gid.type == version and (gid.ipv4 or not gid.link_local)

    chosen = port.gid(0)
    for gid in port.gids:
        if gid.index and gid.ipv4 == ipv4 and _in_range(gid, environ.get("NCCL_IB_ADDR_RANGE", "")):
            of_other_family = bool(chosen and chosen.ipv4) != ipv4
            if of_other_family or (is_ideal(gid) and not (chosen and is_ideal(chosen))):
                chosen = gid
    return chosen.index if chosen else 0


def _in_range(gid: Gid, network: str) -> bool:
    """Tells whether a GID is in NCCL's address range.

    NCCL ignores a range that it can't read, that has no length, or that is of the other family.
    """
    try:
        address, subnet = ip_address(gid.address), ip_network(network, strict=False)
    except ValueError:
        return True
    return "/" not in network or subnet.version != address.version or address in subnet
