import errno

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hva.machine.files import ABSENT, Failure, Folder, Link, Root
from hva.machine.pci import route
from hva.machine.topology import read_topology
from hva.model.settings import Config, Settings
from hva.model.topology import Topology
from hva.placement.environment import environment_of, scope_note
from hva.placement.ranks import place, placement_findings
from hva.views.topology import describe
from support.sysfs import V1, V2, Tree, node, nvidia_uuid


def distance(tree):
    topology = tree.topology()
    return route(topology.gpus[0].path, topology.nics[0].path).distance.name


def test_a_machine_with_no_files_has_nothing():
    assert read_topology(Root(None), {}) == Topology()


def test_gpus_without_a_driver_count_and_other_adapters_do_not():
    tree = Tree()
    gpus = [(0x120000, 0x1002, 0x74A1), (0x038000, 0x1002, 0x740C), (0x030200, 0x10DE, 0x2330), (0x038000, 0x8086, 1)]
    aspeed, es1000, qemu = (0x030000, 0x1A03, 0x2000), (0x030000, 0x1002, 0x515E), (0x030000, 0x1234, 0x1111)
    nvswitch, audio, npu = (0x068000, 0x10DE, 0x22A3), (0x040300, 0x10DE, 0x22BA), (0x120000, 0x8086, 0x7D1D)
    for ids in (*gpus, aspeed, es1000, qemu, nvswitch, audio, npu):
        tree.function(tree.slot(), *ids)
    found = [(gpu.vendor, gpu.driver) for gpu in tree.topology().gpus]
    assert found == [("amd", None), ("amd", None), ("nvidia", None), ("intel", None)]


@pytest.mark.parametrize(("version", "arch"), [(90402, "gfx942"), (90010, "gfx90a"), (120500, "gfx1250")])
def test_an_amd_gpu_is_described_by_its_kfd_node(version, arch):
    tree = Tree()
    tree.amd_gpu(tree.slot(numa=1), gfx=version, bdf="0002:c5:00.0")
    (gpu,) = tree.topology().gpus
    assert (gpu.bdf, gpu.arch, gpu.numa_node) == ("0002:c5:00.0", arch, 1)
    assert (gpu.uuid, gpu.driver_version) == ("GPU-a000000000000000", "6.10.5")


def test_partitions_belong_to_one_gpu_and_virtual_functions_do_not():
    tree = Tree()
    tree.amd_gpu(bdf="0000:c1:00.0", partitions=3)
    tree.amd_gpu(bdf="0000:c2:02.0")
    tree.amd_gpu(bdf="0000:c2:02.1")
    assert [len(gpu.partitions) for gpu in tree.topology().gpus] == [3, 1, 1]


@pytest.mark.parametrize(
    "words", ["x86_64 Kernel Module  550.54.15  Tue", "Open Kernel Module for x86_64  550.54.15  R"]
)
def test_an_nvidia_gpu_is_described_by_procfs(words):
    tree = Tree()
    tree.nvidia_gpu(mig=2)
    tree.put("/proc/driver/nvidia", version=f"NVRM version: NVIDIA UNIX {words}\nGCC version:  gcc version 12.2.0 ")
    (gpu,) = tree.topology().gpus
    assert (gpu.name, gpu.uuid, gpu.driver_version) == ("NVIDIA H100 80GB HBM3", nvidia_uuid(0), "550.54.15")
    assert (gpu.mig, len(gpu.partitions)) == (True, 2)


def test_a_gid_table_is_read_past_its_holes_in_numeric_order():
    tree = Tree()
    tree.soft_nic("rxe0")
    tree.port("rxe0", gids={1023: ("::ffff:10.1.1.1", V2), 9: ("fd00::1", V2), 100: ("fe80::1", V1)}, slots=1024)
    (nic,) = tree.topology().nics
    assert [(gid.index, gid.address) for gid in nic.ports[0].gids] == [
        (9, "fd00::1"),
        (100, "fe80::1"),
        (1023, "10.1.1.1"),
    ]
    assert (nic.bdf, nic.path, nic.ports[0].netdev) == (None, None, "eth0")


def test_an_infiniband_port_has_a_lid_and_its_prefix_alone_is_no_gid():
    tree = Tree()
    tree.nic("ibp1s0")
    tree.port("ibp1s0", link_layer="InfiniBand", lid="0x12a", gids={0: ("fe80::7", V1), 1: ("fe80::", V1)})
    (port,) = tree.topology().nics[0].ports
    assert (port.lid, port.gbps, [gid.index for gid in port.gids], port.netdev) == (0x12A, 400, [0], "eth0")


def test_only_variables_that_steer_devices_are_kept():
    tree = Tree(NCCL_IB_HCA="mlx5\udcff", CUDA_VISIBLE_DEVICES="", API_TOKEN="secret")
    assert tree.topology().environ == {"CUDA_VISIBLE_DEVICES": "", "NCCL_IB_HCA": "mlx5?"}


def test_one_switch_is_pix_and_several_are_pxb():
    assert distance(node(1)) == "PIX"
    tree = Tree()
    top = tree.switch()
    tree.amd_gpu(tree.slot(tree.switch(tree.slot(top))))
    tree.nic("mlx5_0", tree.slot(top))
    assert distance(tree) == "PXB"


@pytest.mark.parametrize(("gpu", "nic", "expected"), [(0, 0, "PHB"), (-1, -1, "PHB"), (0, 1, "SYS")])
def test_without_a_shared_switch_the_numa_node_decides(gpu, nic, expected):
    tree = Tree()
    tree.amd_gpu(tree.slot(tree.switch(tree.slot(numa=gpu))))
    tree.nic("mlx5_0", tree.slot(numa=nic))
    assert distance(tree) == expected


@pytest.mark.parametrize(
    ("device", "upper", "lower", "expected"),
    [
        (0xC010, "0xa096", "0xa096", "PIX"),
        (0xC010, "0x1096", "0x1096", "PXB"),
        (0xC030, "0x0072", "0x1072", "PIX"),
        (0xC030, "0x0072", "0x0072", "PXB"),
    ],
)
def test_the_levels_of_one_broadcom_chip_are_one_switch(device, upper, lower, expected):
    tree = Tree()
    chip = {"vendor": 0x1000, "device": device, "subsystem_vendor": "0x1000"}
    top = tree.switch(subsystem_device=upper, **chip)
    tree.amd_gpu(tree.slot(tree.switch(tree.slot(top), subsystem_device=lower, **chip)))
    tree.nic("mlx5_0", tree.slot(tree.switch(tree.slot(top), subsystem_device=lower, **chip)))
    assert distance(tree) == expected


def test_a_link_is_as_fast_as_its_slower_end_is_built_whatever_it_trained_to():
    tree = Tree()
    tree.amd_gpu(tree.slot(speed="16 GT/s", width=8), current_link_speed="2.5 GT/s PCIe")
    tree.amd_gpu(tree.root_bus(), speed="Unknown", width=255)
    assert {gpu.path.bandwidth for gpu in tree.topology().gpus} == {12.0}


def mixed_node():
    tree = node(2)
    tree.nvidia_gpu(mig=1)
    tree.soft_nic("rxe0")
    return tree


MIXED = mixed_node().files
DAMAGE = st.sampled_from(
    [ABSENT, Failure(errno.EINVAL), Failure(errno.EPERM), Folder(), Link("."), Link("/"), Link("\udcff"), "", "-1"]
) | st.binary(max_size=8)


@settings(max_examples=100)
@given(st.dictionaries(st.sampled_from(sorted(MIXED)), DAMAGE, min_size=10, max_size=40))
def test_no_damage_to_the_files_stops_a_host_from_being_described(damage):
    tree = Tree()
    tree.files = MIXED | damage
    facts = tree.facts()
    placement = place(facts, Settings(), 0)
    told = environment_of(facts, placement), placement_findings(facts, Settings(), [placement])
    assert msgspec.json.encode([told, scope_note(facts, {0}), describe(facts, Config())])
    assert msgspec.json.decode(msgspec.json.encode(facts.topology), type=Topology) == facts.topology
