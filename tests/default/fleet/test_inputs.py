"""The flags and files of `hva fleet`, and what it makes of hosts that differ."""

import json
import re

import pytest
from msgspec.structs import replace

from hva.cli import fleet as command
from hva.files.saved import read_report
from hva.fleet.groups import read_groups
from hva.fleet.outliers import outliers
from hva.fleet.place import once_a_device, place_fleet
from hva.fleet.report import shortened, with_fleet, with_parts
from hva.model.errors import UsageError
from hva.model.result import Result
from hva.model.settings import Config, Settings
from hva.model.spec import CheckSpec
from hva.placement.inventory import inventory_of
from hva.placement.matching import match_rails
from hva.runner.jobs import Runs
from hva.runner.report import make_report
from support.states import planned, with_runs
from support.sysfs import node, roce_gids

ON_A_GPU = CheckSpec(id="x", category="gpu/x", parts=("gpu",), scope="gpu")


def placed(*trees):
    return placement(*trees)[0]


def placement(*trees):
    facts = {f"n{number}": replace(tree.facts(), name=f"n{number}") for number, tree in enumerate(trees)}
    return place_fleet(facts, Settings(hosts=tuple(facts), ranks=len(facts), rank_per_nic=True))


def test_groups_are_lines_of_a_switch_and_hosts_or_slurms(tmp_path):
    text = "# leaves\nleaf1 a[1-2] B\n\nSwitchName=s2 Nodes=c,d LinkSpeed=1\nSwitchName=top Switches=s[1-2]\n"
    (path := tmp_path / "groups").write_text(text)
    assert read_groups(str(path), ["a2", "b", "d"]).leaves == {"a2": "leaf1", "b": "leaf1", "d": "s2"}


@pytest.mark.parametrize(
    "text",
    [
        "BlockName=r1 Nodes=a[1-2]\nBlockName=r2 Nodes=b\nBlockName=planned\nBlockSizes=2,4\n",
        'blocksizes = 2\nblockname = r1 \\\n  nodes = "a[1-2]"  # rack 1\nBLOCKNAME=r2 NODES=b',
        "BlockName=r1 BlockIndex=0 Nodes=a[1-2] BlockSize=2\nBlockName=r2 BlockIndex=1 Nodes=b BlockSize=2\n"
        "BlockName=r3 BlockIndex=2 BlockSize=2\nAggregatedBlock=r[1-2] BlockIndex=3 Nodes=a[1-2],b BlockSize=4\n",
        "SwitchName=top Level=1 LinkSpeed=1 Nodes=a[1-2],b Switches=r[1-2]\n"
        "SwitchName=r1 Level=0 LinkSpeed=1 Nodes=a[1-2]\nSwitchName=r2 Level=0 LinkSpeed=1 Nodes=b\n",
    ],
    ids=["blocks", "blocks, typed freely", "scontrol's blocks", "scontrol's tree"],
)
def test_groups_are_slurms_lowest_blocks_or_switches(tmp_path, text):
    (path := tmp_path / "groups").write_text(text)
    assert read_groups(str(path), ["a1", "a2", "b"]).leaves == {"a1": "r1", "a2": "r1", "b": "r2"}


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ((), "# Slurm\n---\n- topology: t\n", "groups:2: hva doesn't read YAML; give it the output of `scontrol"),
        ((), "BlockName=r1 Nodes=a\nBlock=r2 Nodes=b\n", "groups:2: write a switch and its hosts"),
        ((), "leaf1 a\n", "groups: it names no switch for b"),
        ((), "leaf1 a,b\nleaf2 b\n", "groups:2: b is behind leaf1 already"),
        ((), "a,b\n", "groups:1: write a switch and its hosts"),
        ((), "leaf1 a[1-\n", "groups:1: 'a[1-' is neither a host"),
        (("--report", "groups"), "leaf1 a,b\n", "--report"),
        (("--sysroot", "."), "", "--sysroot is a saved machine"),
        (("--hca", "x,y", "--gid", "1,2,3"), "", "--hca has 2 values"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, monkeypatch, flags, text, message):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(command, "run", None)
    (tmp_path / "groups").write_text(text)
    with pytest.raises(UsageError, match=re.escape(message)):
        command.main(["-hosts", "a,b", "--groups", "groups", *flags])


def test_a_rail_follows_the_pci_address_where_names_differ():
    usual = node(gpus=3).facts()
    first, _, last = usual.topology.nics
    renumbered = replace(usual, topology=replace(usual.topology, nics=(first, replace(last, name="mlx5_1"))))
    moved = tuple(replace(nic, name=f"ib{n}", bdf=f"0001:0{n}:00.0") for n, nic in enumerate(usual.topology.nics))
    other = replace(usual, topology=replace(usual.topology, nics=moved))
    rails = match_rails({"a": renumbered, "b": usual, "c": usual, "d": other}, Config())
    assert rails["a"] == {"mlx5_0": "mlx5_0", "mlx5_1": "mlx5_2"}
    assert rails["d"] == {"ib0": "mlx5_0", "ib1": "mlx5_1", "ib2": "mlx5_2"}


def test_a_spare_port_that_is_down_fails_only_where_most_hosts_have_it_up():
    def with_spare(state):
        tree = node(gpus=1)
        tree.port("mlx5_0", 2, state=state)
        return tree

    up, down = with_spare("4: ACTIVE"), with_spare("1: DOWN")
    assert [(each.part, each.severity) for each in placement(up, up, down)[1].findings] == [("n2/mlx5_0:2", "error")]
    assert {each.severity for each in placement(up, down, down)[1].findings} == {"warning"}


def test_each_gpu_is_checked_once_whether_it_has_two_nics_or_none():
    tree = node(gpus=1)
    tree.port("mlx5_0", 2), tree.port("mlx5_0", 3)
    few = node(gpus=1)
    few.amd_gpu()
    for host, gpus, nics in ((tree, [0], 3), (few, [0, 1], 1)):
        layout = placed(host)
        [step] = planned(layout, [ON_A_GPU]).plan.steps
        assert ([slot.placement.gpu for slot in once_a_device(step).slots], layout.settings.ranks) == (gpus, nics)


def test_odd_ones_out_are_folded():
    trees = [node(gpus=2) for _ in range(5)]
    for tree in trees:
        tree.put("/sys/module/mlx5_core", version="24.10" if tree is trees[0] else "25.01")
    for tree in trees[1:3]:
        tree.put("/sys/module/amdgpu", version="6.8.5")
    trees[3].put(f"{trees[3].nics['mlx5_1'].folder}/net/eth1", mtu=1500)
    trees[4].port("mlx5_0", gids={slot + 4: gid for slot, gid in roce_gids("fd00::1").items()})
    for number, tree in enumerate(trees):
        tree.chassis(bios="1.9.0" if number == 1 else "1.10.2")
        for gpu in tree.gpus:
            tree.vbios(gpu, "113-M3000100-101" if number == 2 else "113-M3000100-102")
    layout = placed(*trees)
    inventory = {facts.name: inventory_of(facts, {}) for facts in layout.facts.values()}
    layout.facts["n4"] = replace(layout.facts["n4"], runtime=replace(layout.facts["n4"].runtime, rocm_version="7.0"))
    assert {odd.what: (odd.hosts, odd.value, odd.usual) for odd in outliers(layout, inventory)} == {
        "the BIOS": ("n1", "1.9.0", "1.10.2"),
        "the VBIOS": ("n2", "113-M3000100-101", "113-M3000100-102"),
        "the NIC driver": ("n0", "24.10", "25.01"),
        "the GPU driver": ("n[1-2]", "6.8.5", "6.10.5"),
        "the MTU": ("n3", "1500", "4200"),
        "the GID type": ("n4", "RoCE v2, IPv6", "RoCE v2, IPv4"),
        "ROCm": ("n4", "7.0", "unknown"),
    }


@pytest.fixture(scope="module")
def large():
    state = planned(placed(*10 * [node(gpus=8, vendor="nvidia")]), [ON_A_GPU])
    [step] = state.plan.steps
    results = {slot: Result("fail" if slot.rank == 77 else "pass", rank=slot.rank) for slot in step.slots}
    state = with_runs(state, with_parts(state.layout, step, Runs(results, 1, 1)))
    state.execution.entries["x"] = shortened(state.execution.entries["x"], state.settings.ranks)
    return with_fleet(10, make_report(state, None), state)


def test_a_large_fleets_report_keeps_every_failure_and_some_passes_and_opens_again(large, tmp_path):
    [entry], [finding] = large.tests, large.findings
    assert (len(entry.results), entry.reduced_from["77"], large.fleet.exclude) == (65, "fail", "n9")
    assert finding.serials == (f"{finding.part}: UUID GPU-00000005-1111-2222-3333-444444444444",)
    (path := tmp_path / "report.json").write_bytes(large.to_json())
    assert read_report(str(path)).nodes == large.nodes


@pytest.mark.parametrize("index", [-1, 8, "0"])
def test_a_report_that_lacks_a_nodes_environment_is_refused(large, tmp_path, index):
    document = json.loads(large.to_json())
    document["nodes"][3]["environment"] = index
    (path := tmp_path / "report.json").write_text(json.dumps(document))
    with pytest.raises(UsageError, match="not a valid report"):
        read_report(str(path))
