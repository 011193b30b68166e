"""Which ports a job depends on, on machines of many shapes, and what follows when one is down or slow."""

import pytest

from hva.kit.host.questions import PROVIDERS, Providers
from hva.model.settings import Settings
from hva.placement.environment import environment_of
from hva.placement.ranks import place, place_on_each_port
from support.host import answer, equip, judge
from support.rails import (
    DOWN,
    E810,
    IB,
    IB_DOWN,
    IB_INIT,
    THOR,
    UNRATED,
    add,
    at,
    beside,
    down,
    errors,
    flat,
    names,
    paired,
    swept,
)
from support.sysfs import Slot, Tree, node


@pytest.mark.parametrize("sockets", [1, 2])
@pytest.mark.parametrize("state", [IB_DOWN, IB_INIT])
@pytest.mark.parametrize("lost", [(), (5,), (0, 1, 2, 3), (1, 3, 5, 7), tuple(range(8))])
@pytest.mark.parametrize("front_end", ["mlx5_an0", "mlx5_8"])
def test_a_vms_front_end_port_stands_in_for_no_rail(sockets, state, lost, front_end):
    tree = flat(sockets=sockets)
    add(tree, front_end, tree.root_bus(), at(100), device=0x101A, **UNRATED)
    for name in names(*lost):
        tree.port(name, **state)
    assert errors(tree) == down(*lost)
    assert front_end not in (*swept(tree), place(tree.facts(), Settings(), 0).hca)


@pytest.mark.parametrize("lost", [(3,), (1, 3, 5, 7), (2, 3), tuple(range(8))])
def test_a_rail_is_needed_although_its_neighbour_on_the_switch_is_up(lost):
    tree = paired()
    add(tree, "irdma0", port=at(25), **E810)
    for name in names(*lost):
        tree.port(name, **DOWN)
    assert errors(tree) == down(*lost)
    assert errors(tree, ignore_nics=tuple(names(*lost))) == set()


@pytest.mark.parametrize("build", [flat, paired])
@pytest.mark.parametrize("slow", [(2,), (1, 3, 5, 7), tuple(range(1, 8))])
def test_a_slow_rail_fails_wherever_it_is(build, slow):
    tree = build()
    for name in names(*slow):
        tree.port(name, **(IB if build is flat else {}), rate="200 Gb/sec (2X NDR)")
    assert errors(tree) == {(name, "port-slow") for name in names(*slow)}


@pytest.mark.parametrize(
    ("rate", "fails"),
    [
        ("200 Gb/sec (4X HDR)", False),
        ("100 Gb/sec (4X EDR)", False),
        ("10 Gb/sec (4X SDR)", True),
        ("100 Gb/sec (1X NDR)", True),
    ],
)
def test_all_rails_may_run_at_an_older_switchs_rate_but_not_at_a_crawl(rate, fails):
    assert errors(flat(port=IB | {"rate": rate})) == {(name, "port-slow") for name in names(*range(8)) if fails}


def test_rails_that_are_down_stay_rails_when_two_of_sixteen_are_gone():
    tree = flat(8, 14)
    tree.port("mlx5_3", **IB_DOWN)
    assert errors(tree) >= down(3)


@pytest.mark.parametrize("state", [IB_INIT, IB_DOWN])
@pytest.mark.parametrize("on_the_switch", [True, False])
def test_slower_front_end_cards_do_not_displace_the_fabric_by_their_place_or_their_number(state, on_the_switch):
    tree = Tree()
    switch = tree.switch(tree.slot())
    for _ in range(4):
        tree.nvidia_gpu(tree.slot(switch))
    for name in names(0, 1):
        add(tree, name, port=IB)
    for number in range(1 if on_the_switch else 3):
        add(tree, f"front{number}", tree.slot(switch if on_the_switch else None), at(100), device=0x101D)
    assert (errors(tree), swept(tree)) == (set(), names(0, 1))
    for name in names(0, 1):
        tree.port(name, **state)
    assert errors(tree) == down(0, 1)


def test_intel_cards_beside_each_gpu_are_rails():
    tree = paired(0)
    for gpu in range(8):
        add(tree, f"irdma{gpu}", beside(tree, gpu), at(100) | {"state": "1: DOWN"}, **E810)
    assert errors(tree) == {(name, "port-down") for name in tree.nics}


@pytest.mark.parametrize("port", [DOWN, at(100), {"gids": {}} | at(100)])
@pytest.mark.parametrize("card", [{}, {"device": 0x101D}, THOR])
@pytest.mark.parametrize("switches", [(0,), (0, 4), (0, 2, 4)])
def test_storage_cards_on_the_gpus_switches_at_most_warn(port, card, switches):
    tree = paired()
    for gpu in switches:
        add(tree, f"storage{gpu}", beside(tree, gpu), port, **card)
    assert (errors(tree), swept(tree)) == (set(), names(*range(8)))
    tree.port("mlx5_1", **DOWN)
    assert errors(tree)


def test_a_second_slower_port_for_each_gpu_is_another_network():
    tree = paired(ports=2)
    for name in names(*range(1, 16, 2)):
        tree.port(name, **at(100))
    assert (errors(tree), swept(tree)) == (set(), names(*range(0, 16, 2)))
    for name in names(*range(1, 16, 2)):
        tree.port(name, **at(10))
    assert errors(tree) == {(name, "port-slow") for name in names(*range(1, 16, 2))}


@pytest.mark.parametrize("cards", [1, 2])
def test_an_uncabled_second_port_is_spare_until_most_cards_have_two_cables(cards):
    tree = paired(cards, ports=2)
    for name in names(*range(1, 8 * cards, 2)):
        tree.port(name, **DOWN)
    assert errors(tree) == set()
    tree.port("mlx5_2", **DOWN)
    assert errors(tree) == down(2)
    both = paired(cards, ports=2)
    both.port("mlx5_3", **DOWN)
    assert errors(both) == down(3)


@pytest.mark.parametrize("card", [E810, THOR, {"device": 0x101F}, {"device": 0x101D}])
@pytest.mark.parametrize("port", [DOWN, {"gids": {}} | at(25), at(25)])
def test_a_hosts_only_port_at_most_warns_if_it_is_no_fabric(card, port):
    tree = flat(4, 0)
    add(tree, "lom0", port=port, **card)
    answer(equip(tree, "nvidia"), PROVIDERS, Providers(library_error="cannot load libibverbs.so.1"))
    assert judge(tree).with_outcome("fail") == set()
    assert judge(tree, nics=("lom0",)).with_outcome("fail")


def test_a_rank_gets_a_hosts_only_ethernet_port_if_nccl_would_try_it():
    tree = flat(4, 0)
    add(tree, "lom0", port=at(25), **E810)
    assert swept(tree) == ["lom0"]
    tree.function(tree.slot(), 0x020000, 0x17DB, 0x0501, driver="cxi_ss1")
    assert swept(tree) == [None]


def test_a_hosts_only_port_fails_if_it_is_infiniband_or_beside_a_gpu():
    roce = node(1)
    roce.port("mlx5_0", **DOWN)
    assert errors(flat(8, 1, IB_DOWN)) == errors(roce) == down(0)


def test_uncabled_dpus_do_not_outvote_the_one_card_that_works():
    tree = flat(8, 1, IB | at(200))
    for number in (1, 2):
        add(tree, f"mlx5_{number}", port=DOWN, device=0xA2DC)
    assert errors(tree) == set()


@pytest.mark.parametrize("build", [flat, lambda: node(8, "nvidia")])
def test_a_rail_that_is_set_to_the_other_link_layer_fails(build):
    tree = build()
    for name in tree.nics:
        tree.port(name, **IB)
    tree.port("mlx5_6", **DOWN)
    assert errors(tree) == down(6)
    tree.port("mlx5_6")
    assert errors(tree) == {("", "mixed-link-layers")}


def test_a_replaced_card_of_another_model_is_a_rail():
    tree = flat(8, 7)
    add(tree, "mlx5_7", tree.root_bus(1), IB, device=0xA2DC, **UNRATED)
    assert (errors(tree), swept(tree)) == (set(), names(*range(8)))


def test_the_policy_follows_the_rails_and_not_the_first_nic_by_name():
    tree = Tree()
    add(tree, "bnxt_re0", port=at(200), **THOR), add(tree, "irdma0", port={"gids": {}}, **E810)
    for index in range(8):
        tree.amd_gpu(tree.root_bus(), **UNRATED)
        tree.nic(f"ionic_{index}", tree.root_bus(), vendor=0x1DD8, device=0x1002, driver="ionic", **UNRATED)
    slots = place_on_each_port(tree.facts(), Settings())
    assert [slot.hca for slot in slots] == [f"ionic_{index}" for index in range(8)]
    assert environment_of(tree.facts(), slots[0]).vendor == "ionic"


def with_virtual_functions(**environ):
    """Each card has two. A pod holds the first card's, and the idle ones are down."""
    tree = node(4, "nvidia", **environ)
    for index, card in enumerate(list(tree.nics.values())):
        for function in (1, 2):
            slot, bdf = Slot(card.folder.rpartition("/")[0], card.numa), f"{card.bdf[:-1]}{function}"
            nic = add(
                tree, f"mlx5_{len(tree.nics) + 6}", slot, DOWN if index else {}, bdf=bdf, device=0x101E, **UNRATED
            )
            tree.link(f"{nic.folder}/physfn", card.folder)
    return tree


@pytest.mark.parametrize("setting", ["", "mlx5", "mlx5_0,mlx5_1,mlx5_2,mlx5_3"])
def test_virtual_functions_are_no_rails_beside_their_physical_ones(setting):
    tree = equip(with_virtual_functions(NCCL_IB_HCA=setting), "nvidia")
    assert (judge(tree).found, swept(tree)) == (set(), names(0, 1, 2, 3))
    assert errors(tree, ignore_nics=("mlx5_2",)) == set()


def test_a_virtual_function_is_a_rail_if_it_is_named_or_is_all_that_a_pod_has():
    assert errors(with_virtual_functions(NCCL_IB_HCA="=mlx5_10,mlx5_12")) == down(12)
    pod = with_virtual_functions()
    pod.contain("/dev/nvidiactl", "/dev/nvidia0", "/dev/infiniband/uverbs4")
    assert (errors(pod), swept(pod)) == (set(), ["mlx5_10"])
    pod.port("mlx5_10", **DOWN)
    assert errors(pod) == down(10)


def test_representors_are_no_rails():
    tree = node(2, "nvidia")
    for name in tree.nics:
        tree.port(name, 2, gids={}, slots=0), tree.port(name, 3, gids={}, slots=0, **DOWN)
    assert (judge(equip(tree, "nvidia")).found, swept(tree)) == (set(), names(0, 1))
    assert errors(tree, nics=("mlx5_0:3",)) == {("mlx5_0:3", "port-down")}


def test_the_smi_devices_of_a_multi_plane_port_are_no_rails():
    tree = flat(2, 2)
    for index, card in enumerate(list(tree.nics.values())):
        tree.nics[f"smi{index}"] = card
        tree.link(f"/sys/class/infiniband/smi{index}", f"{card.folder}/infiniband/smi{index}")
        for plane in range(1, 5):
            tree.port(f"smi{index}", plane, **IB, **at(100))
    assert (judge(equip(tree, "nvidia")).found, swept(tree)) == (set(), names(0, 1))
