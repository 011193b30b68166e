"""The answers that SOURCES.md gives for each machine. Those for RCCL's files follow from NCCL's rules, not a run."""

import json
import re
from collections import Counter

import pytest

from hva.machine import pci
from hva.machine.kfd import gpu_nodes
from hva.machine.pci import route
from hva.machine.snapshot import open_sysroot
from hva.machine.topology import read_topology
from hva.model.settings import Settings
from hva.placement.environment import environment_of
from hva.placement.fabric import all_rails, nearest
from hva.placement.ranks import place, placement_findings
from support.host import judge
from support.machines import from_json, from_kfd, from_lspci, from_nccl_xml, source

ASUS = "asus-esc8000a-lspci-nvidia-topo.txt"
HWLOC = "hwloc-40intel64-qib-sysfs.tar.bz2"
KFD = "kfd-topology-mi210-mi300cpx.tar.gz"
XML = [
    "aws-p4d-24xl-topo.xml",
    "azure-ndv5-topo.xml",
    *(f"rccl-topo_{n}.xml" for n in ("8p_940", "8p_940vm", "8p1h_4")),
]


def gpus_of(tree):
    """In the order in which the source numbers them."""
    by_address = {gpu.bdf: gpu for gpu in tree.topology().gpus}
    return [by_address[gpu.bdf] for gpu in tree.gpus]


def matrix(tree):
    nics = tree.topology().nics
    return [[route(gpu.path, nic.path).distance.name for nic in nics] for gpu in gpus_of(tree)]


def nearest_nics(tree):
    """For each GPU, {name: distance} of the NICs that tie for nearest."""
    rails = all_rails(tree.topology())
    return [
        {rail.nic.name: route(gpu.path, rail.nic.path).distance.name for rail in nearest(gpu.path, rails)}
        for gpu in gpus_of(tree)
    ]


def slots(tree):
    facts = tree.facts()
    return [place(facts, Settings(), rank) for rank in range(len(tree.gpus))]


def findings(tree):
    return placement_findings(tree.facts(), Settings(), slots(tree))


def environment(tree):
    return environment_of(tree.facts(), place(tree.facts(), Settings(), 0))


def test_asus_has_the_distances_that_nvidia_smi_printed():
    rows = re.findall(r"^GPU\d .*", source(ASUS).read_text(), re.MULTILINE)
    printed = [row.replace("NODE", "PHB").split()[5:9] for row in rows]
    assert printed == [["PHB", "PHB", "SYS", "SYS"]] * 2 + [["SYS", "SYS", "PHB", "PHB"]] * 2
    assert [gpu.bdf[5:] for gpu in gpus_of(from_lspci(ASUS))] == ["01:00.0", "41:00.0", "c1:00.0", "e1:00.0"]
    assert matrix(from_lspci(ASUS)) == printed


def test_asus_fails_for_its_four_down_ports_and_not_for_its_idle_links():
    tree = from_lspci(ASUS)
    assert {pci.Function(tree.root(), gpu.folder).speed("current") for gpu in tree.gpus} == {2.5}
    assert {gpu.path.bandwidth for gpu in gpus_of(tree)} == {24}
    found = [(finding.part, finding.cause, finding.severity) for finding in findings(tree)]
    assert found == [(f"node1/mlx5_{index}", "port-down", "error") for index in range(4)]


def test_p4d_has_two_gpus_on_each_nics_switch():
    tree = from_nccl_xml("aws-p4d-24xl-topo.xml")
    assert nearest_nics(tree) == [{f"nic{gpu // 2}": "PIX"} for gpu in range(8)]
    assert environment(tree).gpu_model == "a100"


def test_ndv5_pairs_gpus_and_nics_across_pci_domains():
    tree = from_nccl_xml("azure-ndv5-topo.xml")
    pairs = [(tree.gpus[slot.gpu].bdf[:4], tree.nics[slot.hca].bdf[:4]) for slot in slots(tree)]
    assert pairs == [(f"000{gpu}", f"010{nic}") for gpu, nic in zip("12389abc", "12345678", strict=True)]
    assert not any(each.ambiguous for each in environment(tree).gpu_nic_affinity)


def test_mi300x_pairs_each_gpu_with_one_nic():
    tree = from_nccl_xml("rccl-topo_8p_940.xml")
    assert nearest_nics(tree) == [{f"mlx5_{gpu}": "PXB"} for gpu in range(8)]
    assert [(slot.hca, slot.local, slot.note) for slot in slots(tree)] == [(f"mlx5_{i}", True, None) for i in range(8)]
    assert (environment(tree).gpu_model, environment(tree).vendor) == ("mi300", "connectx")


def test_a_flat_vm_ties_on_each_sockets_nics():
    tree = from_nccl_xml("rccl-topo_8p_940vm.xml")
    assert matrix(tree) == [["PHB"] * 4 + ["SYS"] * 4] * 4 + [["SYS"] * 4 + ["PHB"] * 4] * 4
    assert [list(tied) for tied in nearest_nics(tree)] == [
        [f"mlx5_{g // 4 * 4 + n}" for n in range(4)] for g in range(8)
    ]
    assert all(each.ambiguous for each in environment(tree).gpu_nic_affinity)


def test_broadcom_switches_are_flattened_into_ties():
    tree = from_nccl_xml("rccl-topo_8p1h_4.xml")
    ties = [{f"mlx5_{first}": "PXB", f"mlx5_{first + 1}": "PXB"} for first in (0, 0, 2, 2, 5, 5, 7, 7)]
    assert nearest_nics(tree) == ties
    assert [slot.hca for slot in slots(tree)] == [f"mlx5_{index}" for index in (0, 1, 2, 3, 5, 6, 7, 8)]
    assert environment(tree).gpu_model == "mi250"


def test_without_flattening_the_last_four_gpus_share_their_closest_switch_with_one_nic():
    topology = (tree := from_nccl_xml("rccl-topo_8p1h_4.xml")).topology()
    for index, gpu in enumerate(gpus_of(tree)[4:], 5):
        shared = {nic.name: len(set(nic.path.bridges) & set(gpu.path.bridges)) for nic in topology.nics}
        assert [name for name in shared if shared[name] == max(shared.values())] == [f"mlx5_{index}"]


@pytest.mark.parametrize("name", XML)
def test_a_healthy_machine_has_no_finding_and_replays_from_its_snapshot(name, hva, tmp_path):
    tree = from_nccl_xml(name)
    assert findings(tree) == []
    assert hva("snapshot", "saved.tar.gz", "--sysroot", tree.save(tmp_path / "tree")).code == 0
    assert read_topology(open_sysroot(str(tmp_path / "saved.tar.gz")).root, {}) == tree.topology()


def test_mi210_has_eight_gpus_in_two_hives():
    gpus = from_kfd(KFD, "topo-mi210-xgmi-pcie").topology().gpus
    assert [(gpu.arch, len(gpu.partitions)) for gpu in gpus] == [("gfx90a", 1)] * 8
    assert list(Counter(gpu.hive for gpu in gpus).values()) == [4, 4]
    # The first two nodes are the CPUs.
    assert sorted(gpu.partitions[0].kfd_node for gpu in gpus) == list(range(2, 10))


def test_mi300_in_cpx_mode_has_63_partitions_on_eight_gpus():
    tree = from_kfd(KFD, "topo-mi300-cpx")
    counts = {gpu.bdf[5:7]: len(gpu.partitions) for gpu in tree.topology().gpus}
    assert (counts.pop("e5"), list(counts.values())) == (7, [8] * 7)
    assert (environment(tree).gpu_count, environment(tree).gpu_model) == (63, "mi300")


def test_hwlocs_archive_is_read_as_it_is(hva):
    topology = read_topology(open_sysroot(str(source(HWLOC))).root, {})
    (nic,) = topology.nics
    assert (nic.name, nic.bdf, nic.numa_node, nic.driver) == ("qib0", "0000:43:00.0", 2, "ib_qib")
    assert [(port.state, port.rate, port.netdev) for port in nic.ports] == [("ACTIVE", "40 Gb/sec (4X QDR)", "ib0")]
    assert topology.gpus == ()
    found = json.loads(hva("topo", "--json", "--sysroot", source(HWLOC)).stdout)
    assert (found["gpu_count"], found["rdma_devices"][0]["gid_index"]) == (0, 0)


def test_hwlocs_old_kernel_shows_no_link_limits_and_too_little_config_space_for_acs():
    root = open_sysroot(str(source(HWLOC))).root
    nic = pci.function_above(root, "/sys/class/infiniband/qib0")
    assert (nic.speed("max"), nic.width("max")) == (None, None)
    assert len(root.raw(f"{nic.parent.folder}/config")) == 64


def test_procfs_has_three_nics_four_ports_and_no_gid():
    tree = from_json("procfs-infiniband-pci.json")
    ports = [(str(rail), rail.port.state, rail.port.gbps, rail.port.gids) for rail in all_rails(tree.topology())]
    rates = {"hfi1_0": 100, "mlx4_0:1": 40, "mlx4_0:2": 40, "mlx5_0": 25}
    assert ports == [(name, "ACTIVE", rate, ()) for name, rate in rates.items()]
    assert (findings(tree), place(tree.facts(), Settings(), 0).gid_index) == ([], -1)


@pytest.mark.parametrize("name", XML)
def test_no_host_check_fails_on_a_healthy_machine(name):
    judged = judge(from_nccl_xml(name))
    assert (judged.with_outcome("fail"), judged.results["no_gpu_is_missing"].outcome) == (set(), "pass")


def test_the_host_checks_find_only_the_down_ports_of_asus():
    judged = judge(from_lspci(ASUS))
    assert judged.found == {(f"mlx5_{index}", "port-down", "error") for index in range(4)}
    assert judged.results["pcie_links_are_fully_trained"].outcome == "pass"


def with_render_nodes(tree):
    """The archive has no /dev."""
    tree.files["/dev/kfd"] = ""
    tree.files |= {f"/dev/dri/renderD{node.properties['drm_render_minor']}": "" for node in gpu_nodes(tree.root())}
    return tree


def test_the_host_checks_find_nothing_on_mi210_and_the_lost_partition_on_mi300():
    mi210, mi300 = (
        judge(with_render_nodes(from_kfd(KFD, name))) for name in ("topo-mi210-xgmi-pcie", "topo-mi300-cpx")
    )
    assert (mi210.found, mi300.found) == (set(), {("GPU 0000:e5:00.0", "gpu-missing", "error")})
    assert {each.results["sibling_gpus_have_the_same_xgmi_links"].outcome for each in (mi210, mi300)} == {"pass"}


def test_no_host_check_fails_on_the_partial_trees(hva):
    assert judge(from_json("procfs-infiniband-pci.json")).with_outcome("fail") == set()
    run = hva("--sysroot", source(HWLOC), "--filter-category", "host/*")
    assert (run.code, run.report["findings"], run.checks["acs_leaves_peer_traffic_alone"]["status"]) == (0, [], "na")
