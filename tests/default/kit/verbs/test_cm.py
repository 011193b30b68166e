"""RDMA CM on InfiniBand rests on IPoIB, which a fabric that serves NCCL need not have in order."""

from types import SimpleNamespace

import pytest

from hva.checks.verbs import connection
from hva.kit.outcomes import NotCovered
from hva.machine.files import Root
from hva.machine.network import IPV4_CONF, ROUTES


def routes(**networks):
    rows = (
        f"{name}\t00{third:02X}000A\t00000000\t0001\t0\t0\t0\t00FFFFFF\t0\t0\t0" for name, third in networks.items()
    )
    return {ROUTES: "\n".join(rows)}


def arp(scope="all", **settings):
    values = {"arp_ignore": 0, "arp_filter": 0, "rp_filter": 0} | settings
    return {f"{IPV4_CONF}/{scope}/{name}": str(value) for name, value in values.items()}


@pytest.fixture
def nic_with(monkeypatch):
    def nic_with(files, ethernet=False):
        root = Root(None, {"/dev/infiniband/rdma_cm": "", **files})
        monkeypatch.setattr(connection, "Root", lambda: root)
        monkeypatch.setattr(connection, "ip_of", lambda nic: "10.0.1.7")
        port = SimpleNamespace(netdev="ib1")
        return SimpleNamespace(port=SimpleNamespace(ethernet=ethernet), sysfs=SimpleNamespace(port=port))

    return nic_with


@pytest.mark.parametrize(
    ("files", "why"),
    [
        ({}, None),
        ({"/sys/class/net/ib1/operstate": "up", **routes(ib0=0, ib1=1), **arp()}, None),
        ({"/sys/class/net/ib1/operstate": "down"}, "ib1 is down"),
        (routes(ib0=1, ib1=1) | arp(), "ib0 may answer ARP for ib1"),
        (routes(ib0=1, ib1=1) | arp() | arp("ib1", arp_ignore=1), "ib0 may answer ARP for ib1"),
        (routes(ib0=1, ib1=1) | arp(arp_ignore=1), None),
        (routes(ib0=1, ib1=1) | arp(arp_filter=1), None),
        (routes(ib0=1, ib1=1) | arp(arp_ignore=1, rp_filter=1), "rp_filter=1"),
        (routes(ib0=0, ib2=0, ib1=1) | arp(), None),
    ],
)
def test_an_interface_that_is_down_or_may_be_answered_for_is_not_covered(nic_with, files, why):
    unmet = connection.CONNECTION_MANAGER.judge.function(nic_with(files))
    assert unmet is None if why is None else (why in unmet.reason and unmet.kind == "software")


def test_roce_is_not_excused_since_nccl_needs_its_addresses_too(nic_with):
    assert connection.CONNECTION_MANAGER.judge.function(nic_with(routes(ib0=1, ib1=1) | arp(), ethernet=True)) is None


def test_ports_on_different_ipoib_subnets_are_not_covered(nic_with):
    peer = SimpleNamespace(exchange=lambda ours, kind: ["10.0.2.0/24"])
    with pytest.raises(NotCovered, match=r"10\.0\.1\.0/24 and 10\.0\.2\.0/24"):
        connection.rdma_cm_connects_by_ip_address(nic_with(routes(ib1=1)), peer)
