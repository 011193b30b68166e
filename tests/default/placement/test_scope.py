import errno

import pytest
from msgspec.structs import replace

from hva.machine.files import Failure
from hva.machine.gpus import likely_api
from hva.model.facts import GpuRuntime, RuntimeGpu
from hva.model.settings import Settings
from hva.placement.environment import environment_of, scope_note
from hva.placement.ranks import place
from hva.placement.scope import devices_of
from support.sysfs import KFD, Tree, node, nvidia_uuid


def listing(tree, backend, *positions):
    """The host's facts with a runtime that lists these of its GPUs."""
    devices = tuple(RuntimeGpu(name="GPU", bdf=tree.gpus[position].bdf) for position in positions)
    return tree.facts(GpuRuntime(backend=backend, devices=devices))


def scopes(facts):
    return [device.ordinal if device.listed else device.withheld_by or "missing" for device in devices_of(facts)]


def environment(facts):
    return environment_of(facts, place(facts, Settings(), 0))


HIP, ROCR, CUDA = (f"{name}_VISIBLE_DEVICES" for name in ("HIP", "ROCR", "CUDA"))


@pytest.mark.parametrize(
    ("vendor", "environ", "expected"),
    [
        ("amd", {}, [0, 1, 2]),
        ("amd", {HIP: "2,0"}, [1, HIP, 0]),
        ("amd", {ROCR: "1,2", HIP: "1"}, [ROCR, HIP, 0]),
        ("amd", {ROCR: "GPU-a000000000000001"}, [ROCR, 0, ROCR]),
        ("amd", {CUDA: "1"}, [CUDA, 0, CUDA]),
        ("amd", {CUDA: "1", HIP: "0"}, [0, HIP, HIP]),
        ("nvidia", {HIP: "0"}, [0, 1, 2]),
        ("nvidia", {CUDA: ""}, [CUDA] * 3),
        ("nvidia", {CUDA: "1,-1,2"}, [CUDA, 0, CUDA]),
        ("nvidia", {CUDA: nvidia_uuid(2)[:12]}, [CUDA, CUDA, 0]),
    ],
)
def test_masks_withhold_and_renumber_gpus(vendor, environ, expected):
    assert scopes(node(3, vendor, **environ).facts()) == expected


def test_a_gpu_that_the_runtime_drops_for_no_reason_is_missing():
    assert scopes(listing(node(3), "hip", 0, 2)) == [0, "missing", 1]


def test_a_mask_does_not_excuse_a_gpu_that_it_asks_for():
    assert scopes(listing(node(3, "nvidia", **{CUDA: "0,1"}), "cuda", 0)) == [0, "missing", CUDA]


def test_a_runtime_that_counts_in_another_order_misses_nothing():
    assert scopes(listing(node(3, "nvidia", **{CUDA: "0"}), "cuda", 2)) == [CUDA, CUDA, 0]


def test_a_cgroup_withholds_gpus_and_the_mask_counts_the_rest():
    tree = node(4, "nvidia", **{CUDA: "0,1"})
    tree.files |= dict.fromkeys(["/dev/nvidia0", "/dev/nvidia1"], Failure(errno.EPERM))
    assert scopes(tree.facts()) == ["a cgroup", "a cgroup", 0, 1]
    assert scope_note(tree.facts(), {0, 1}) == "checked 2 of 4 GPUs (2 withheld by a cgroup)"


def test_a_hidden_kfd_node_excuses_one_gpu_and_no_more():
    tree = node(2)
    tree.put(f"{KFD}/1", properties=Failure(errno.EPERM))
    tree.amd_gpu(partitions=0)
    assert sorted(map(str, scopes(tree.facts()))) == ["0", "a cgroup", "missing"]


@pytest.mark.parametrize(("vendor", "given"), [("amd", "/dev/dri/renderD129"), ("nvidia", "/dev/nvidia1")])
def test_a_container_withholds_the_gpus_that_it_has_no_node_for(vendor, given):
    tree = node(2, vendor)
    tree.contain(given)
    assert scopes(tree.facts()) == ["a container", 0]


@pytest.mark.parametrize("fault", [errno.ENOENT, errno.EACCES])
def test_a_bad_node_on_the_host_itself_withholds_nothing(fault):
    tree = node(2, "nvidia")
    tree.files["/dev/nvidia1"] = Failure(fault)
    assert scopes(listing(tree, "cuda", 0)) == [0, "missing"]


def test_vfio_withholds_a_gpu_and_having_no_driver_does_not():
    tree = Tree()
    for driver in ("nvidia", "vfio-pci", None):
        tree.nvidia_gpu(driver=driver)
    assert scopes(tree.facts()) == [0, "vfio", "missing"]


def test_a_gpu_without_a_driver_takes_no_number_in_a_mask():
    tree = Tree(**{CUDA: "0,1"})
    tree.nvidia_gpu(driver=None)
    tree.nvidia_gpu()
    assert scopes(tree.facts()) == ["missing", 0]
    tree.nvidia_gpu()
    assert scopes(tree.facts()) == [CUDA, 0, 1]


def test_mig_instances_are_devices_and_those_not_listed_are_not_missing():
    tree = Tree()
    tree.nvidia_gpu(mig=2)
    tree.nvidia_gpu()
    assert scopes(listing(tree, "cuda", 0)) == [0, "MIG", "MIG"]


def test_partitions_that_report_one_address_are_told_apart_by_order():
    tree = Tree(**{HIP: "1,2"})
    tree.amd_gpu(partitions=4)
    assert scopes(listing(tree, "hip", 0, 0)) == [HIP, 0, 1, HIP]


def test_amd_gpus_are_numbered_as_their_kfd_nodes_are():
    tree = Tree()
    tree.amd_gpu(bdf="0000:e0:00.0")
    tree.amd_gpu(bdf="0000:a0:00.0")
    assert [device.bdf for device in devices_of(tree.facts())] == ["0000:e0:00.0", "0000:a0:00.0"]


@pytest.mark.parametrize(
    ("vendor", "uuid"), [("nvidia", nvidia_uuid(1)), ("amd", "a000000000000001"), ("amd", b"a000000000000001".hex())]
)
def test_a_device_without_an_address_is_found_by_its_uuid(vendor, uuid):
    runtime = GpuRuntime(backend="opencl", devices=(RuntimeGpu(name="GPU", uuid=uuid),))
    assert scopes(node(2, vendor).facts(runtime)) == ["missing", 0]


def test_a_device_with_neither_is_counted_once():
    assert scopes(node(1).facts(GpuRuntime(backend="opencl", devices=(RuntimeGpu(name="GPU"),)))) == [0]


def test_a_cpus_own_graphics_is_neither_counted_nor_missed():
    tree = node(1, "nvidia")
    tree.function(tree.root_bus(), 0x030000, 0x8086, 0x4680, driver="i915")
    assert (likely_api(tree.topology()), scopes(tree.facts())) == ("cuda", [0])


def test_a_host_with_no_gpu_lists_its_checks_under_hip():
    assert likely_api(Tree().topology()) == "hip"


def test_the_note_gives_each_reason_and_is_silent_when_all_gpus_are_checked():
    assert scope_note(node(4).facts(), range(4)) is None
    note = scope_note(listing(node(4, **{HIP: "0,1,2"}), "hip", 0, 1), {0})
    assert note == f"checked 1 of 4 GPUs (1 left out by the flags or the policy, 1 missing, 1 withheld by {HIP})"


def test_the_count_ignores_masks_and_a_hidden_gpu_has_no_ordinal():
    found = environment(node(3, **{HIP: "2"}).facts())
    assert (found.gpu_count, [gpu.hip_ordinal for gpu in found.gpu_devices]) == (3, [-1, -1, 0])
    assert [(each.gpu, each.nearest_nic) for each in found.gpu_nic_affinity] == [(i, f"mlx5_{i}") for i in range(3)]
    assert [nic.device for nic in found.rdma_devices] == ["mlx5_2", "mlx5_0", "mlx5_1"]


def test_simulated_devices_are_counted_but_are_no_model_and_a_cpu_is_no_gpu():
    devices = (RuntimeGpu(name="simulated", arch="gfx942"),) * 4
    simulated = environment(node(2).facts(GpuRuntime(backend="sim-hip", devices=devices)))
    assert (simulated.gpu_count, simulated.gpu_model, simulated.driver_version) == (4, None, None)
    assert environment(Tree().facts(GpuRuntime(backend="opencl", devices=devices, cpu=True))).gpu_count == 0


@pytest.mark.parametrize(
    ("build", "options", "key"),
    [
        (Tree.amd_gpu, {"gfx": 90010}, "mi250"),
        (Tree.amd_gpu, {"gfx": 90402}, "mi300"),
        (Tree.amd_gpu, {"gfx": 90500}, "mi350"),
        (Tree.amd_gpu, {"gfx": 120500}, "mi450"),
        (Tree.amd_gpu, {"gfx": 110000, "device": 0x744C}, "gfx1100"),
        (Tree.amd_gpu, {"partitions": 0, "driver": None}, "mi300"),
        (Tree.nvidia_gpu, {"driver": None}, "h100"),
        (Tree.nvidia_gpu, {"device": 0x26B9, "model": "NVIDIA L40S"}, "l40s"),
    ],
)
def test_a_gpu_has_its_policy_key(build, options, key):
    tree = Tree()
    build(tree, **options)
    assert environment(tree.facts()).gpu_model == key


def test_feature_flags_are_no_part_of_an_architecture():
    facts = Tree().facts()
    runtime = GpuRuntime(backend="hip", devices=(RuntimeGpu(name="GPU", arch="gfx942:sramecc+:xnack-"),))
    assert environment(replace(facts, runtime=runtime)).gpu_model == "mi300"


@pytest.mark.parametrize(
    ("name", "driver", "vendor", "key"),
    [
        ("rocep1s0", "mlx5_core", 0x15B3, "connectx"),
        ("mlx5_0", "bnxt_en", 0x14E4, "thor"),
        ("rdma0", None, 0x1DD8, "ionic"),
        ("mlx5_0", "mlx4_core", 0x15B3, None),
    ],
)
def test_a_nic_has_its_policy_key_whatever_it_is_called(name, driver, vendor, key):
    tree = Tree()
    tree.nic(name, driver=driver, vendor=vendor)
    assert environment(tree.facts()).vendor == key
