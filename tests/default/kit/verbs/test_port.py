"""What `ibv_modify_qp` is told. Soft-RoCE has one port and no InfiniBand, so only these tests reach those paths."""

from ipaddress import IPv6Address

import pytest
from msgspec.structs import replace

from hva.drivers.verbs.constants import IBV_LINK_LAYER_ETHERNET, IBV_QPF_GRH_REQUIRED, QpState
from hva.kit.verbs import Endpoint
from hva.kit.verbs.port import Address

THERE = Address("far/ib1", ethernet=False, lid=9, gid=IPv6Address("fe80::9").packed, mtu=5, reads=4)


def connect(scripted, there=THERE, **settings):
    return scripted.run(lambda nic: nic.qp().connect(Endpoint(there, number=0x99, psn=0x123456)), **settings)


def test_infiniband_is_addressed_by_lid_from_the_ranks_own_port(scripted):
    assert connect(scripted, service_level=5).outcome == "pass"
    ready = scripted.moves[QpState.RTR]
    assert (ready.ah_attr.dlid, ready.ah_attr.is_global, ready.ah_attr.sl) == (9, 0, 5)
    assert (ready.dest_qp_num, ready.rq_psn) == (0x99, 0x123456)
    assert scripted.moves[QpState.INIT].port_num == ready.ah_attr.port_num == 2


@pytest.mark.parametrize(("flags", "gid"), [(IBV_QPF_GRH_REQUIRED, "fe80::9"), (0, "fec0:0:0:1::9")])
def test_infiniband_adds_the_gid_where_the_port_or_another_subnet_demands_it(scripted, flags, gid):
    scripted.port.flags = flags
    connect(scripted, replace(THERE, gid=IPv6Address(gid).packed))
    route = scripted.moves[QpState.RTR].ah_attr
    assert (route.dlid, route.is_global, bytes(route.grh.dgid)) == (9, 1, IPv6Address(gid).packed)


@pytest.mark.parametrize(("gid", "lid", "routed"), [("fe80:0:1234:1::9", 0x1234, 1), ("fe80:0:1234:0::9", 9, 0)])
def test_only_another_subnet_is_reached_by_the_floating_lid_in_its_gid(scripted, gid, lid, routed):
    connect(scripted, replace(THERE, gid=IPv6Address(gid).packed))
    route = scripted.moves[QpState.RTR].ah_attr
    assert (route.dlid, route.is_global) == (lid, routed)


def test_roce_is_addressed_by_gid_even_if_the_port_reports_a_lid(scripted):
    scripted.port.link_layer = IBV_LINK_LAYER_ETHERNET
    connect(scripted, replace(THERE, ethernet=True), traffic_class=106)
    route = scripted.moves[QpState.RTR].ah_attr
    assert (route.dlid, route.is_global, bytes(route.grh.dgid)) == (0, 1, THERE.gid)
    assert (route.grh.sgid_index, route.grh.traffic_class) == (3, 106)


@pytest.mark.parametrize(("settings", "used"), [({}, (106, 3)), ({"traffic_class": 0, "service_level": 0}, (0, 0))])
def test_class_and_level_are_the_jobs_unless_a_setting_says(scripted, settings, used):
    scripted.port.link_layer = IBV_LINK_LAYER_ETHERNET
    scripted.environ |= {"NCCL_IB_TC": "106", "NCCL_IB_SL": "3"}
    connect(scripted, replace(THERE, ethernet=True), **settings)
    route = scripted.moves[QpState.RTR].ah_attr
    assert (route.grh.traffic_class, route.sl) == used


@pytest.mark.parametrize(("environ", "ranks", "index"), [({}, 1, 2), ({}, 2, 0), ({"NCCL_IB_PKEY": "0"}, 1, 0)])
def test_only_a_lone_rank_that_is_given_no_index_passes_over_a_limited_key(scripted, environ, ranks, index):
    def connect_on_a_tenants_port(nic):
        trial, (card,) = nic.trial, nic.trial.facts.topology.nics
        card = replace(card, ports=(replace(card.ports[0], pkeys=(0x7FFF, 0, 0x8012)),))
        trial.facts = replace(trial.facts, topology=replace(trial.facts.topology, nics=(card,), environ=environ))
        trial.settings = replace(trial.settings, ranks=ranks)
        nic.qp().connect(Endpoint(THERE, number=0x99, psn=1))

    assert scripted.run(connect_on_a_tenants_port).outcome == "pass"
    assert scripted.moves[QpState.INIT].pkey_index == index


def test_of_two_keys_of_one_partition_the_full_members_is_taken(scripted):
    scripted.pkeys[0] = 0x0012
    connect(scripted, partition_key=0x0012)
    assert scripted.moves[QpState.INIT].pkey_index == 2


def test_mixed_link_layers_fail_naming_both_ports(scripted):
    result = connect(scripted, replace(THERE, ethernet=True))
    assert result.reason == "far/ib1 is RoCE and node/ib0:2 is InfiniBand, so they can't connect"


@pytest.mark.parametrize(("ours", "theirs"), [(5, 3), (3, 5)])
def test_the_path_has_the_smaller_mtu(scripted, ours, theirs):
    scripted.port.active_mtu = ours
    connect(scripted, replace(THERE, mtu=theirs))
    assert scripted.moves[QpState.RTR].path_mtu == 3


@pytest.mark.parametrize(("key", "index"), [(None, 0), (0x8012, 2), (0x0012, 2), (0x7FFF, 0)])
def test_a_partition_is_found_whatever_the_membership_bit(scripted, key, index):
    assert connect(scripted, partition_key=key).outcome == "pass"
    assert scripted.moves[QpState.INIT].pkey_index == index


@pytest.mark.parametrize(
    ("variable", "key", "index"), [("2", None, 2), ("0x2", None, 2), ("2", 0x7FFF, 0), ("", None, 0), ("-1", None, 0)]
)
def test_without_a_key_the_partition_is_the_one_that_nccl_is_given(scripted, variable, key, index):
    scripted.environ["NCCL_IB_PKEY"] = variable
    assert connect(scripted, partition_key=key).outcome == "pass"
    assert scripted.moves[QpState.INIT].pkey_index == index


def test_an_nccl_ib_pkey_beyond_the_table_fails(scripted):
    scripted.environ["NCCL_IB_PKEY"] = "0x8012"
    assert connect(scripted).reason == "NCCL_IB_PKEY=0x8012 is an index, and ib0:2 has 3 partition keys"


@pytest.mark.parametrize("key", [0x8013, 0x8000])
def test_a_partition_that_the_port_lacks_fails(scripted, key):
    assert connect(scripted, partition_key=key).reason == f"ib0:2 is not a member of partition {key:#06x}"


def test_timeout_and_retries_are_the_settings(scripted):
    connect(scripted, qp_timeout=20, qp_retries=3)
    assert (scripted.moves[QpState.RTS].timeout, scripted.moves[QpState.RTS].retry_cnt) == (20, 3)


def test_the_seed_decides_the_first_packet_number(scripted):
    def first_psn(seed):
        connect(scripted, seed=seed)
        return scripted.moves[QpState.RTS].sq_psn

    assert first_psn(1) == first_psn(1) != first_psn(2)
