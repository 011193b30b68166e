import pytest
from msgspec.structs import replace

from hva.gate.devices import busy_slots, describe_load, gpus_used, is_busy, locks_for, nics_used
from hva.model.facts import Placement, RankSlot
from hva.model.occupancy import GpuLoad, GpuProcess
from hva.model.settings import Config
from hva.model.spec import CheckSpec
from hva.model.units import GiB, MiB
from support.sysfs import Tree, node

SLOT = RankSlot(rank=0, host="h", worker_index=0, placement=Placement(gpu=1, hca="mlx5_1"))


def spec(*parts, uses=(), **more):
    return CheckSpec(id="c", category="site/a", parts=parts, uses=(*parts, *uses), **more)


@pytest.mark.parametrize(
    ("check", "gpus", "nics"),
    [
        (spec(), set(), set()),
        (spec("gpu"), {1}, set()),
        (spec("nic", disruptive=True), set(), {"mlx5_1"}),
        (spec("gpu", uses=["peers"]), {0, 1, 2}, set()),
        (spec("gpu", "nic", scope="host"), {0, 1, 2}, {"mlx5_0", "mlx5_1", "mlx5_2"}),
        (spec(disruptive=True), {0, 1, 2}, set()),
        (spec("gpu", "nic", group="pair"), set(), set()),
    ],
)
def test_a_run_uses_the_devices_that_its_checks_reach(check, gpus, nics):
    facts = {"h": node(3, "nvidia").facts()}
    assert gpus_used([check], [SLOT], facts) == {"h": gpus}
    assert nics_used([check], [SLOT], facts, Config()) == {"h": nics}


def test_a_gpus_lock_does_not_depend_on_a_visibility_mask():
    tree = node(3, "nvidia")
    plain = locks_for(tree.facts(), [2], [])
    tree.environ["CUDA_VISIBLE_DEVICES"] = "2"
    assert locks_for(tree.facts(), [0], []) == plain
    assert list(plain.values()) == [f"GPU {tree.gpus[2].bdf}"]


def test_the_partitions_of_a_gpu_share_its_lock():
    tree = Tree()
    tree.amd_gpu(partitions=4)
    assert len(locks_for(tree.facts(), range(4), [])) == 1


def test_a_nics_lock_follows_its_guid_unless_it_has_none():
    facts = node(2, "nvidia").facts()

    def locks(guid):
        nics = tuple(replace(nic, node_guid=guid) for nic in facts.topology.nics)
        return list(locks_for(replace(facts, topology=replace(facts.topology, nics=nics)), [], ["mlx5_0", "mlx5_1"]))

    assert locks("0c42:a103:0000:0001") == ["nic-0c42_a103_0000_0001"]
    assert len(locks("0000:0000:0000:0000")) == 2


def test_simulated_gpus_have_no_lock():
    facts = node(1, "nvidia").facts()
    assert locks_for(replace(facts, runtime=replace(facts.runtime, backend="sim-cuda")), [0], []) == {}


@pytest.mark.parametrize(
    ("load", "busy"),
    [
        (GpuLoad(), False),
        (GpuLoad(percent=2, memory=285 * MiB), False),
        (GpuLoad(percent=60, memory=0), True),
        (GpuLoad(percent=0, memory=40 * GiB), True),
        (GpuLoad(processes=(GpuProcess(7, 2 * GiB),)), True),
    ],
)
def test_utilisation_or_memory_makes_a_gpu_busy(load, busy):
    assert is_busy(load, Config()) is busy


def test_the_largest_users_are_named_first():
    load = GpuLoad(percent=80, processes=tuple(GpuProcess(pid, pid * GiB) for pid in range(1, 5)))
    text = describe_load(load, {pid: f"p{pid}" for pid in range(1, 5)})
    assert text == "80% utilisation, 10.0 GiB in use, by p4, p3, p2 and 1 more"


def test_a_busy_neighbour_matters_only_to_a_check_that_reaches_it():
    slot = replace(SLOT, busy_gpus=((0, "why"),))
    assert busy_slots(spec("gpu"), [slot]) == {}
    assert busy_slots(spec("gpu", uses=["peers"]), [slot]) == {slot: "why"}


def test_a_gpu_check_that_uses_a_nic_where_there_is_one_locks_it():
    check = spec("gpu", uses=["optional nic"])
    assert nics_used([check], [SLOT], {"h": node(3, "nvidia").facts()}, Config()) == {"h": {"mlx5_1"}}
