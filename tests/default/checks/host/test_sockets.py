"""The IP interface on which a job's ranks would meet."""

import pytest

from hva.drivers.linux import InterfaceAddress, read_addresses
from hva.model.settings import Settings
from support.host import Sysroot, addresses, healthy, judge, judge_files
from support.job_settings import causes, nvidia

NET = "/sys/class/net"
SOCKETS = "ranks_meet_on_a_reachable_interface"


def networked(**environ):
    """bond0 has the address of its member eno1, and ib0 has an address and no link."""
    tree = nvidia(**environ)
    for number, name in enumerate(("eno1", "docker0", "bond0", "ib0"), 10):
        tree.put(f"{NET}/{name}", ifindex=number, flags="0x1003", operstate="down" if name == "ib0" else "up")
    addresses(tree, lo="127.0.0.1", docker0="172.17.0.1", bond0="10.9.0.1", ib0="10.8.0.1")
    return tree


@pytest.mark.parametrize(
    ("environ", "found"),
    [
        ({"NCCL_SOCKET_IFNAME": "bond"}, None),
        ({"NCCL_SOCKET_IFNAME": "^lo,docker"}, None),
        ({"NCCL_SOCKET_IFNAME": "=eno1,bond0,ib0"}, None),
        ({"NCCL_SOCKET_IFNAME": "^docker0"}, ("socket-interface-local", "error")),
        ({"NCCL_SOCKET_IFNAME": "bond0,lo"}, ("socket-interface-local", "error")),
        ({"NCCL_SOCKET_IFNAME": "^lo"}, ("socket-interface-local", "error")),
        ({"NCCL_SOCKET_IFNAME": "^docker0", "NCCL_COMM_ID": "10.9.0.2:99"}, None),
        ({"NCCL_SOCKET_IFNAME": "ib"}, ("socket-interface-down", "error")),
        ({"NCCL_SOCKET_IFNAME": "eno1"}, ("socket-interface-no-address", "error")),
        ({"NCCL_SOCKET_IFNAME": "bond0", "NCCL_SOCKET_FAMILY": "AF_INET6"}, ("socket-interface-no-address", "error")),
        ({}, ("socket-interface-down", "warning")),
    ],
)
def test_the_interface_that_nccl_would_take_is_judged(environ, found):
    assert causes(networked(**environ)) == ({found} if found else set())


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("bond0", None),
        ("bond", "gloo-interface-missing"),
        ("^lo", "gloo-interface-missing"),
        ("bond0,ib0", "socket-interface-down"),
        ("eno1", "socket-interface-no-address"),
        ("lo", "socket-interface-local"),
    ],
)
def test_gloo_needs_every_name_whole_and_usable(names, cause):
    found = judge(networked(NCCL_SOCKET_IFNAME="bond0", GLOO_SOCKET_IFNAME=names)).found
    assert found == ({("GLOO_SOCKET_IFNAME", cause, "error")} if cause else set())


@pytest.mark.parametrize(
    ("first", "address", "found"),
    [
        ("docker0", "172.17.0.1", set()),
        ("br-0123456789ab", "172.18.0.1", {("socket-interface-local", "error")}),
        ("usb0", "169.254.3.1", {("socket-interface-local", "warning")}),
        ("br-ex", "10.5.0.1", set()),
    ],
)
def test_nccls_own_choice_is_judged(first, address, found):
    tree = nvidia()
    addresses(tree, lo="127.0.0.1", **{first: address}, eth0="10.0.0.1")
    assert causes(tree) == found


def test_a_host_with_no_fabric_may_stay_on_loopback():
    tree = networked(NCCL_SOCKET_IFNAME="lo")
    tree.remove("/sys/class/infiniband")
    assert [each.severity for each in judge(tree).results[SOCKETS].findings] == ["warning"]


def test_without_rdma_a_bridge_later_in_the_list_carries_data_too():
    tree = networked(NCCL_SOCKET_IFNAME="^lo", NCCL_IB_DISABLE="1")
    addresses(tree, bond0="10.9.0.1", docker0="172.17.0.1")
    assert causes(tree) == {("socket-interface-local", "warning"), ("nccl-transport-disabled", "warning")}


@pytest.mark.parametrize(("setting", "outcome"), [("eno1", "na"), ("^docker0", "fail"), ("ib0", "fail")])
def test_unknown_addresses_are_neither_healthy_nor_broken(setting, outcome):
    tree = networked(NCCL_SOCKET_IFNAME=setting)
    tree.remove("/hva-answers/addresses.json")
    assert judge(tree).results[SOCKETS].outcome == outcome


def test_the_live_addresses_start_with_loopback():
    assert read_addresses().listed[0] == InterfaceAddress("lo", "127.0.0.1")


@pytest.mark.parametrize(("name", "outcome"), [("node1", "fail"), ("127.0.0.2", "pass")])
def test_a_worker_knows_that_loopback_will_not_do_for_several_hosts(name, outcome):
    tree = healthy("nvidia", NCCL_SOCKET_IFNAME="lo", NCCL_IB_HCA="^mlx5")
    addresses(tree, lo="127.0.0.1")
    # A worker's settings name only its own host.
    settings = Settings(sysroot="tree", ranks=2, hosts=(name,))
    assert judge_files(Sysroot(tree.root(), tree.environ), tree.facts(), settings).results[SOCKETS].outcome == outcome
