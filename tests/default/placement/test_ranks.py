import errno

import pytest

from hva.machine.files import Failure
from hva.model.errors import UsageError
from hva.model.facts import GpuRuntime, Placement
from hva.model.settings import Config, Settings
from hva.placement.fabric import fabric_rails
from hva.placement.ranks import other_gpus, place, placement_findings
from support.sysfs import V1, V2, Tree, node, roce_gids

DOWN = "1: DOWN"


def placed(tree, rank=0, **flags):
    return place(tree.facts(), Settings(**flags), rank)


def findings(tree, ranks=1, **config):
    facts, settings = tree.facts(), Settings(config=Config(**config))
    found = placement_findings(facts, settings, [place(facts, settings, rank) for rank in range(ranks)])
    return [(finding.part.removeprefix("node1/"), finding.cause, finding.severity) for finding in found]


def test_a_rank_gets_its_gpu_and_that_gpus_nearest_nic():
    expected = Placement(gpu=2, hca="mlx5_2", hca_source="affinity", local=True, port=1, gid_index=3)
    assert placed(node(), 2) == expected


def test_a_lone_rank_takes_every_other_gpu_through_its_own_nearest_nic():
    tree = node(8)
    others = other_gpus(tree.facts(), Settings(), placed(tree))
    assert [(each.gpu, each.hca, each.local) for each in others] == [(n, f"mlx5_{n}", True) for n in range(1, 8)]


def test_the_nic_follows_the_gpu_that_a_mask_renumbered():
    assert placed(node(HIP_VISIBLE_DEVICES="3,1"), 0).hca == "mlx5_3"


def test_a_named_nic_brings_its_nearest_gpu():
    slot = placed(node(), 1, hcas=("mlx5_0", "mlx5_3"))
    assert (slot.hca, slot.hca_source, slot.gpu, slot.gpu_source, slot.local) == ("mlx5_3", "user", 3, "affinity", True)


def test_a_named_gpu_and_nic_are_taken_even_if_far_apart():
    slot = placed(node(), 1, hcas=("mlx5_0",), devices=(3,))
    assert (slot.hca, slot.gpu, slot.gpu_source, slot.local) == ("mlx5_0", 3, "user", False)


def test_bandwidth_counts_before_distance():
    tree = node(1)
    tree.nic("mlx5_1")
    tree.port("mlx5_0", rate="25 Gb/sec (1X EDR)")
    assert placed(tree).hca == "mlx5_1"


def test_gpus_that_tie_take_the_tied_nics_in_turn_and_say_so():
    tree = Tree()
    for name, numa in (("far", 1), ("near0", 0), ("near1", 0)):
        tree.amd_gpu()
        tree.nic(name, tree.slot(numa=numa))
    assert [placed(tree, rank).hca for rank in range(3)] == ["near0", "near1", "near0"]
    assert "near0, near1 are equally near" in placed(tree).note


def test_with_no_affinity_the_first_active_nic_is_used_with_a_note():
    tree = Tree()
    for name in ("rxe0", "rxe2", "rxe10"):
        tree.soft_nic(name)
    tree.port("rxe0", state=DOWN)
    slot = placed(tree)
    assert (slot.hca, slot.hca_source, slot.local) == ("rxe2", "default", False)
    assert "first ACTIVE" in slot.note


def test_with_no_active_port_a_nic_is_still_named():
    tree = node(1)
    tree.port("mlx5_0", state=DOWN, gids={})
    slot = placed(tree)
    assert (slot.hca, slot.port, slot.gid_index) == ("mlx5_0", 1, -1)


def test_a_host_with_nothing_gets_an_empty_placement():
    assert (placed(Tree(), 1), findings(Tree(), ranks=2)) == (Placement(), [])


def test_a_card_is_used_on_its_active_port_unless_another_is_named():
    tree = node(1)
    tree.port("mlx5_0", 1, state=DOWN)
    tree.port("mlx5_0", 2)
    assert [placed(tree, hcas=hcas).port for hcas in ((), ("mlx5_0",), ("mlx5_0:1",))] == [2, 2, 1]


def test_a_withheld_nic_is_neither_used_nor_blamed():
    tree = node(2)
    tree.files["/dev/infiniband/uverbs0"] = Failure(errno.EPERM)
    assert placed(tree).hca == "mlx5_1"
    tree.port("mlx5_0", state=DOWN)
    assert findings(tree) == []


def test_falling_back_to_gpu_0_is_a_finding():
    assert (placed(node(2), 2).gpu, findings(node(2), ranks=3)) == (0, [("GPU 0", "gpu-fallback", "warning")])
    assert findings(node(2), ranks=2) == []


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"devices": (2,)}, "--device 2: node1 has no such GPU in scope; it has GPUs 0 to 1"),
        ({"hcas": ("mlx5_9",)}, "--hca mlx5_9: node1 has no such RDMA device; it has mlx5_0, mlx5_1"),
        ({"hcas": ("mlx5_0:2",)}, "--hca mlx5_0:2: mlx5_0 on node1 has no such port; it has 1"),
        ({"gids": (4,)}, "--gid 4: that slot of mlx5_0 on node1 is empty; in use: 0, 1, 2, 3"),
    ],
)
def test_naming_what_the_host_lacks_is_a_usage_error(flags, message):
    with pytest.raises(UsageError) as error:
        placed(node(2), **flags)
    assert str(error.value) == message


def test_a_runtime_that_lists_nothing_is_not_blamed_on_the_device_flag():
    assert place(node(2).facts(GpuRuntime(backend="hip")), Settings(devices=(1,)), 0).gpu == 1


@pytest.mark.parametrize(
    ("gids", "index"),
    [
        (roce_gids("10.0.0.1"), 3),
        (roce_gids("fd00::1"), 0),
        ({4: ("fd00::1", V1), 5: ("fd00::1", V2)}, 5),
        (roce_gids("fd00::1") | {7: ("::ffff:10.0.0.1", V2)}, 7),
        (roce_gids("169.254.0.1") | {7: ("fd00::1", V2)}, 3),
        ({0: ("::ffff:10.0.0.1", V1), 1: ("fe80::1", V2)}, 0),
        ({5: ("fe80::1", V1), 10: ("fe80::2", Failure(errno.EINVAL))}, 5),
        ({}, -1),
    ],
)
def test_the_gid_is_the_one_that_nccl_takes_or_where_that_slot_is_empty_the_best(gids, index):
    tree = node(1)
    tree.port("mlx5_0", gids=gids)
    assert placed(tree).gid_index == index


@pytest.mark.parametrize(("second", "index"), [("fec0:0:1234:1::9", 1), ("fec0:0:0:1::8", 0), ("fec0:0:1234:1::", 0)])
def test_infiniband_takes_its_second_gid_if_that_has_a_floating_lid(second, index):
    tree = node(1)
    kind = Failure(errno.EINVAL)
    tree.port("mlx5_0", link_layer="InfiniBand", gids={0: ("fec0:0:0:1::9", kind), 1: (second, kind)})
    assert placed(tree).gid_index == index


def test_a_named_gid_wins():
    assert placed(node(2), 1, gids=(1, 0)).gid_index == 0


@pytest.mark.parametrize(
    ("variable", "config", "expected"),
    [
        ("", {}, "mlx5_1:1 mlx5_1:2 mlx5_10 rxe0"),
        ("mlx5_1", {}, "mlx5_1:1 mlx5_1:2 mlx5_10"),
        ("=mlx5_1", {}, "mlx5_1:1 mlx5_1:2"),
        ("=mlx5_1:2,rxe0", {}, "mlx5_1:2 rxe0"),
        ("^mlx5_1", {}, "rxe0"),
        ("^=mlx5_1", {}, "mlx5_10 rxe0"),
        ("rxe", {"nics": ("mlx5_1",)}, "mlx5_1:1 mlx5_1:2"),
        ("mlx5", {"ignore_nics": ("mlx5_1:1", "*0")}, "mlx5_1:2"),
    ],
)
def test_the_fabric_follows_the_flags_and_then_nccl_ib_hca(variable, config, expected):
    tree = Tree(NCCL_IB_HCA=variable)
    for name in ("mlx5_1", "mlx5_10", "rxe0"):
        tree.soft_nic(name)
    tree.port("mlx5_1", 2)
    assert " ".join(map(str, fabric_rails(tree.topology(), Config(**config)))) == expected


def test_an_ignored_nic_is_not_chosen():
    assert placed(node(), config=Config(ignore_nics=("mlx5_0",))).hca == "mlx5_1"


def test_a_down_port_that_strands_a_gpu_is_an_error_unless_it_is_ignored():
    tree = node()
    tree.port("mlx5_3", state=DOWN)
    assert findings(tree) == [("mlx5_3", "port-down", "error")]
    assert findings(tree, ignore_nics=("mlx5_3",)) == []


def test_a_down_port_beside_a_withheld_gpu_only_warns():
    tree = node(HIP_VISIBLE_DEVICES="0")
    tree.port("mlx5_3", state=DOWN)
    assert findings(tree) == [("mlx5_3", "port-down", "warning")]


@pytest.mark.parametrize("model", [0x1021, 0x101D])
def test_a_down_storage_port_only_warns_unless_it_is_declared_fabric(model):
    tree = node()
    for numa in (0, 1):
        tree.nic(f"storage{numa}", tree.slot(numa=numa), device=model)
    tree.port("storage1", state=DOWN)
    assert findings(tree) == [("storage1", "port-down", "warning")]
    assert findings(tree, nics=("mlx5_*", "storage1")) == [("storage1", "port-down", "error")]


def test_an_uncabled_second_port_only_warns():
    tree = node()
    tree.port("mlx5_0", 2, state=DOWN)
    assert findings(tree) == [("mlx5_0:2", "port-down", "warning")]


def test_it_is_an_error_if_no_port_is_up_but_not_if_their_state_is_unknown():
    tree = node(1)
    tree.port("mlx5_0", state="2: INIT")
    assert findings(tree) == [("mlx5_0", "port-down", "error")]
    tree.port("mlx5_0", state=Failure(errno.EINVAL))
    assert findings(tree) == []


def test_a_fabric_nic_that_is_not_there_is_an_error():
    assert findings(node(1), nics=("mlx5_0", "mlx5_1")) == [("mlx5_1", "nic-missing", "error")]
    assert findings(node(1, NCCL_IB_HCA="=ib0")) == [("ib0", "nic-missing", "error")]
    assert findings(node(1, NCCL_IB_HCA="ib0,mlx5")) == []
