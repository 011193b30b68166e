"""Faults that only the experiments can tell apart, made for real."""

import pytest

from support.rdma import ONCE, PAIR, PATH, named, shell

IMPATIENT = (*PAIR, *ONCE, "--set", "qp_timeout=14", "--set", "completion_timeout_s=3")
WRITE = (*IMPATIENT, "--filter", "vat_rdma_write")
IN_MID_RUN = """
import os
from hva import check
from hva.kit.peer import Peer
from hva.kit.verbs import Nic
from hva.kit.verbs.domain import write_to_peer

@check(category="site/a")
def first(nic: Nic, peer: Peer):
    qp = nic.connect(peer)
    assert peer.is_initiator or os.system({command!r}) == 0
    write_to_peer(nic, qp, peer)

@check(category="site/b")
def second(nic: Nic):
    pass
"""
GPU_MEMORY_IS_REFUSED = """
from hva import check
from hva.drivers.errors import DriverError
from hva.kit.gpu import Gpu
from hva.kit.gpudirect import gpu_region, reachable, regions
from hva.kit.verbs import Nic

def refuse(*arguments):
    raise DriverError("ibv_reg_mr", 14, "EFAULT")
regions.register = refuse

@check(category="site/a", needs=[reachable()])
def registers(gpu: Gpu, nic: Nic):
    gpu_region(gpu, nic, 4096)
"""


def with_site(forked, source, *flags):
    (forked.folder / "site.py").write_text(source)
    return forked("--checks", "site.py", "--filter-category", "site/*", *flags)


@pytest.mark.parametrize(
    ("lost", "flags", "cause", "words"),
    [
        ("ip saddr 192.0.2.1", (), "path-one-way", "from rdma-vm/rxe0 to rdma-vm/rxe1"),
        ("meta nfproto ipv4", (), "gid-unreachable", "GID 0 reaches GID 0"),
        ("ip dscp 26", ("--set", "traffic_class=104"), "traffic-class-dropped", "traffic class 104"),
    ],
)
def test_the_kind_of_packet_that_is_lost_names_the_cause(forked, wire, lost, flags, cause, words):
    wire.lose(lost)
    run = forked(*WRITE, *flags)
    assert named(run) == [(PATH, cause)], run
    assert words in run.report["findings"][0]["summary"]


def test_an_ipv6_gid_against_an_ipv4_one_is_named_with_gids_that_work(forked):
    run = forked(*WRITE, "--gid", "0,1")
    assert named(run) == [(PATH, "gid-family-mismatch")], run
    assert "GID 1 reaches GID 1" in run.report["findings"][0]["summary"]


def test_a_link_that_goes_down_in_mid_run_is_named_and_only_its_checks_are_not_run(forked):
    try:
        run = with_site(forked, IN_MID_RUN.format(command="ip link set cable0 down"), *IMPATIENT)
    finally:
        shell("ip link set cable0 up; until rdma link show rxe0/1 | grep -q ACTIVE; do sleep 0.1; done")
    assert named(run) == [("rdma-vm/rxe0", "port-down"), ("rdma-vm/rxe0", "link-flap")], run
    assert run.checks["second"]["reduced_from"] == {"0": "fail", "1": "pass"}


def test_a_link_that_is_up_again_when_the_diagnosis_begins_is_named_alone(forked, wire):
    wire.lose("ip daddr 192.0.2.1")
    flap = "ip link set cable0 down; ip link set cable0 up; until rdma link show rxe0/1 | grep -q ACTIVE; do :; done"
    run = with_site(forked, IN_MID_RUN.format(command=flap), *IMPATIENT)
    assert named(run) == [("rdma-vm/rxe0", "link-flap")], run


def test_an_address_that_goes_away_in_mid_run_is_named(forked):
    try:
        run = with_site(forked, IN_MID_RUN.format(command="ip address del 192.0.2.1/24 dev eth0"), *IMPATIENT)
    finally:
        shell("ip address add 192.0.2.1/24 dev eth0")
    assert named(run) == [("rdma-vm/rxe0", "gid-index-drift")], run


def test_an_mtu_that_shrinks_under_a_connection_is_named(forked):
    try:
        run = with_site(forked, IN_MID_RUN.format(command="ip link set eth1 mtu 1500"), *IMPATIENT)
    finally:
        shell("ip link set eth1 mtu 4200")
    assert named(run) == [(PATH, "mtu-mismatch")], run
    assert "rdma-vm/rxe1 has 1024" in run.report["findings"][0]["summary"]


def test_rails_on_subnets_that_do_not_reach_each_other_are_named(forked, wire):
    shell("ip address del 192.0.2.2/24 dev eth1; ip address add 198.51.100.2/24 dev eth1")
    wire.lose()
    try:
        run = forked(*WRITE)
    finally:
        shell("ip address del 198.51.100.2/24 dev eth1; ip address add 192.0.2.2/24 dev eth1")
    assert named(run) == [(PATH, "rails-not-routed")], run


def test_gpu_memory_that_is_refused_while_host_memory_works_names_the_module(forked):
    run = with_site(forked, GPU_MEMORY_IS_REFUSED, "--backend", "sim-cuda", "--device", "0", *ONCE)
    assert named(run) == [("rdma-vm/rxe0 + GPU 51a0:1b:00.0", "nvidia-peermem-missing")], run
