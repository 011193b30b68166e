"""The host checks on EFA and Cassini devices."""

import pytest
from msgspec.structs import replace

from hva.agent.counters import read_counters
from hva.diagnose.counters import counter_findings
from hva.gate.plan import make_plan
from hva.kit.check import REGISTRY
from hva.kit.host.questions import PROVIDERS, Providers
from hva.machine.snapshot import Sysroot, open_sysroot, pack
from hva.machine.topology import read_topology
from hva.model.facts import RankSlot
from hva.model.ofi import OfiDomain, OfiStack
from hva.model.settings import Settings
from hva.placement.environment import environment_of
from hva.placement.ranks import place
from hva.runner.snapshot import read_as_the_checks_do
from support.host import answer, equip, judge, judge_files, limits
from support.rails import cray_ex, errors, one_efa, p4d, p5, unbind, unplug
from support.sysfs import node


def found(tree, **config):
    return judge(equip(tree, "nvidia"), **config).found


def test_a_cassini_is_read_from_its_own_class():
    nic = cray_ex().topology().nic("cxi3")
    assert (nic.provider, nic.driver, nic.numa_node, nic.device_node) == ("cxi", "cxi_ss1", 3, "/dev/cxi3")
    assert (nic.node_guid, nic.fw_ver, nic.board_id) == ("HA21350001-1", "1.5.53", "P43012-001")
    assert [(port.state, port.link_layer, port.gbps, port.netdev) for port in nic.ports] == [
        ("ACTIVE", "Slingshot", 200, "hsn3")
    ]


@pytest.mark.parametrize("host", [p4d, one_efa, cray_ex])
def test_a_healthy_host_has_no_error_whatever_is_set_for_verbs(host):
    tree = host(NCCL_IB_DISABLE="1", NCCL_IB_HCA="mlx5", NCCL_IB_GID_INDEX="3")
    assert not {each for each in found(tree) if each[2] == "error" or each[1].startswith("nccl-")}


@pytest.mark.parametrize("host", [p4d, cray_ex])
def test_a_check_that_cannot_see_into_such_a_port_does_not_pass_and_strict_allows_that(host):
    tree = equip(host(), "nvidia")
    for gpu in tree.gpus:  # EFA shows no firmware, so only the GPUs have one to compare.
        tree.vbios(gpu, "92.00.36.00.10")
    judged, facts = judge(tree), tree.facts()
    slot = RankSlot(rank=0, host=facts.name, worker_index=0, placement=place(facts, Settings(), 0))
    specs = [REGISTRY[name].spec for name in judged.results]
    plan = make_plan(specs, None, {slot: environment_of(facts, slot.placement)}, {}, Settings(strict=True))
    foreign = {step.spec.id for step in plan.steps if step.decisions[slot].foreign}
    verbs = equip(node(4, "nvidia"), "nvidia")
    hidden_by_a_vm = {"acs_leaves_peer_traffic_alone", "pcie_links_are_fully_trained"}
    assert judged.with_outcome("na") & judge(verbs).with_outcome("pass") - hidden_by_a_vm <= foreign
    assert foreign - {"libibverbs_lists_every_nic"} <= judged.with_outcome("na")


def test_libibverbs_is_blamed_for_an_efa_only_if_libfabric_lacks_it_too():
    tree = equip(p4d(), "nvidia")
    answer(tree, PROVIDERS, Providers())
    domains = tuple(OfiDomain(name=f"efa_{number}-rdm", nic=f"efa_{number}", provider="efa") for number in (0, 1, 3))
    facts = replace(tree.facts(), ofi=OfiStack(wanted_by="a test", domains=domains))
    listing = judge_files(Sysroot(tree.root(), {}), facts).results["libibverbs_lists_every_nic"]
    assert [(each.part, each.cause) for each in listing.findings] == [("node1/efa_2", "provider-missing")]


def test_a_cassini_whose_link_is_down_or_slow_is_named():
    assert errors(cray_ex(down=("cxi2",))) == {("cxi2", "port-down")}
    assert errors(cray_ex(down=("cxi2",)), ignore_nics=("cxi2",)) == set()
    tree = cray_ex()
    tree.put(f"{tree.nics['cxi1'].folder}/net/hsn1", speed=100000)
    assert errors(tree) == {("cxi1", "port-slow")}


def test_a_cassini_needs_its_node_and_no_limit_of_locked_memory():
    tree = equip(cray_ex(), "nvidia")
    tree.put("/proc/self", limits=limits(locked_memory=65536))
    tree.remove("/dev/cxi1")
    assert {each for each in judge(tree).found if each[2] == "error"} == {("cxi1", "device-node-missing", "error")}


@pytest.mark.parametrize(("host", "module"), [(p4d, "efa"), (one_efa, "efa"), (cray_ex, "cxi_ss1")])
def test_cards_without_their_driver_are_named_with_its_module(host, module):
    tree = host()
    cards = {unbind(tree, name).bdf for name in list(tree.nics)}
    tree.remove(f"/sys/module/{module}")
    named = [each for each in judge(equip(tree, "nvidia")).findings if each.severity == "error"]
    assert {(each.parts[0].device, each.cause) for each in named} == {(card, "rdma-module-missing") for card in cards}
    assert all(f"modprobe {module}" in each.remedy for each in named)


def test_one_efa_of_many_is_missed():
    tree = p5()
    unplug(tree, "efa_5")
    card = unbind(tree, "efa_20")
    named = {(each.parts[0].device, each.cause) for each in judge(equip(tree, "nvidia")).findings}
    assert {(tree.gpus[1].bdf, "nic-missing"), (card.bdf, "nic-missing")} <= named


def test_expect_counts_their_ports():
    assert errors(cray_ex(), expect={"nics": 4, "rate": 200}) == set()
    assert errors(p4d(), expect={"nics": 5}) == {("NICs", "fewer-than-expected")}


def test_verbs_cannot_be_demanded_of_an_efa():
    assert ("NCCL_NET", "nccl-net-unavailable") in errors(one_efa(NCCL_NET="IB"))


def test_a_snapshot_holds_a_cassinis_files_and_an_older_one_blames_no_card(tmp_path):
    tree = equip(cray_ex(down=("cxi2",)), "nvidia")
    root = tree.root().recording()
    read_as_the_checks_do(Sysroot(root, {}))
    (tmp_path / "new.tar.gz").write_bytes(pack(root.seen, {}))
    assert read_topology(*open_sysroot(str(tmp_path / "new.tar.gz"))).nics == tree.topology().nics
    tree.remove("/sys/class/cxi")
    assert not {each for each in judge(tree).found if each[2] == "error"}


@pytest.mark.parametrize(
    ("host", "file", "text", "alarm"),
    [
        (one_efa, "infiniband/efa_0/hw_counters/no_completion_cmds", "1", ("nic-firmware-failed", "error")),
        (one_efa, "infiniband/efa_0/ports/1/hw_counters/rx_drops", "5000", None),
        (cray_ex, "net/hsn0/carrier_down_count", "2", ("link-flap", "error")),
        (cray_ex, "telemetry/hni_pcs_uncorrected_cw", "5000@1700000001.000000001", ("link-errors", "warning")),
    ],
)
def test_a_counter_that_rises_during_a_run_names_its_port(host, file, text, alarm):
    tree = host()
    name, nic = next(iter(tree.nics.items()))
    tree.put(nic.folder, **{"telemetry/hni_pcs_uncorrected_cw": "7@1700000000.000000001"})
    before = read_counters(tree.root(), tree.facts(), (), [name])
    tree.put(nic.folder, **{file: text})
    findings = counter_findings(before, read_counters(tree.root(), tree.facts(), (), [name]))
    assert [(each.part, each.cause, each.severity) for each in findings] == (
        [(f"node1/{name}", *alarm)] if alarm else []
    )
