"""The report says what each host is made of."""

import errno

import pytest

from hva.agent.cards import read_cards, read_nic_labels
from hva.machine.files import Failure
from hva.machine.labels import parse_vpd
from hva.model.facts import GpuRuntime, Placement, RuntimeGpu
from hva.model.inventory import Card, Label, card_id
from hva.placement.environment import environment_of
from hva.placement.inventory import inventory_of
from support.host import healthy, nvml_says
from support.sysfs import Tree, node, nvidia_uuid, vpd


def cards_of(tree, runtime=None):
    facts = tree.facts(runtime)
    return {card.device: card for card in inventory_of(facts, read_cards(tree.root(), facts)).cards}


def test_a_host_has_its_product_serial_and_versions():
    tree = node(2, "nvidia")
    tree.chassis(boot_id="b-1")
    host = inventory_of(tree.facts(), {})
    assert (host.product, host.chassis_serial, host.boot_id) == ("Dell Inc. PowerEdge XE9680", "7XK2Q34", "b-1")
    assert host.versions == {"bios": "1.10.2", "kernel": "6.12.0", "os": "Debian 12", "driver": "550.54.15"}


@pytest.mark.parametrize(
    "serial",
    [
        "To be filled by O.E.M.",
        "Default string",
        "0123456789",
        "Not Specified",
        "000",
        Failure(errno.EACCES),
        "01234567890123456789AB",
        "123456789012",
    ],
)
def test_a_placeholder_is_no_serial(serial):
    tree = Tree()
    tree.chassis(serial)
    assert tree.topology().chassis.serial == ""
    tree.chassis(serial, product_serial="S4521")
    assert tree.topology().chassis.serial == "S4521"


def test_a_gpu_is_listed_once_however_it_is_split_and_whoever_has_it():
    tree = Tree()
    split = tree.amd_gpu(partitions=8, product_name="AMD Instinct MI300X OAM", serial_number="692251001124")
    tree.vbios(split, "113-M3000100-102")
    idle, passed_on = (tree.amd_gpu(partitions=0, driver=driver) for driver in (None, "vfio-pci"))
    cards = cards_of(tree)
    assert list(cards) == [split.bdf, idle.bdf, passed_on.bdf]
    assert cards[split.bdf] == Card(
        kind="gpu",
        device=split.bdf,
        bdf=split.bdf,
        model="AMD Instinct MI300X OAM",
        id="GPU-a000000000000000",
        serial="692251001124",
        firmware="113-M3000100-102",
        driver="amdgpu 6.10.5",
    )
    assert (cards[idle.bdf].model, cards[passed_on.bdf].driver) == ("AMD MI300 [1002:74a1]", "vfio-pci")


def test_a_gpu_in_mig_mode_keeps_its_own_uuid():
    tree = Tree()
    gpu = tree.nvidia_gpu(mig=2)
    instance = RuntimeGpu(name="NVIDIA H100 80GB HBM3 MIG 1g.10gb", bdf=gpu.bdf, uuid=nvidia_uuid(77))
    runtime = GpuRuntime(backend="cuda", devices=(instance,))
    assert cards_of(tree, runtime)[gpu.bdf].id == nvidia_uuid(0)
    seen = environment_of(tree.facts(runtime), Placement())
    assert seen.gpu_devices[0].uuid == nvidia_uuid(77).replace("GPU-", "MIG-")


def test_a_vbios_that_the_driver_learns_during_the_run_is_listed():
    tree = Tree()
    gpu = tree.nvidia_gpu()
    tree.vbios(gpu, "??.??.??.??.??")
    before = tree.facts()
    assert inventory_of(before, {}).cards[0].firmware == ""
    tree.vbios(gpu, "96.00.74.00.0d")
    assert inventory_of(before, read_cards(tree.root(), before)).cards[0].firmware == "96.00.74.00.0D"


@pytest.mark.parametrize(
    ("given", "spelt"),
    [
        ("GPU-61303030-3030-3030-3030-303030303031", "GPU-a000000000000001"),
        ("GPU-a000000000000001", "GPU-a000000000000001"),
        (nvidia_uuid(3), nvidia_uuid(3)),
        ("a088:c203:0000:0001", "a088:c203:0000:0001"),
        ("0000:0000:0000:0000", ""),
        ("GPU-30303030-3030-3030-3030-303030303030", ""),
        ("GPU-XX", ""),
    ],
)
def test_an_id_has_one_spelling(given, spelt):
    assert card_id(given) == spelt


def test_a_card_has_the_nearest_slot_above_it():
    tree = Tree()
    riser = tree.switch()
    plain, own_switch = tree.nic("mlx5_0", tree.slot(riser)), tree.switch(tree.slot(riser))
    tree.nic("mlx5_1", tree.slot(own_switch))
    for name, device in (("1", riser), ("33", plain), ("34", own_switch), ("0-2", tree.nic("mlx5_2"))):
        tree.name_slot(name, device)
    assert [card.slot for card in cards_of(tree).values()] == ["33", "34", ""]


def test_only_error_counters_are_kept_and_ports_stay_apart():
    tree = node(2)
    tree.put(f"{tree.port('mlx5_0')}/counters", symbol_error=4, link_downed=0, port_rcv_data=99)
    tree.put(f"{tree.port('mlx5_1', 1)}/counters", symbol_error=0)
    tree.put(f"{tree.port('mlx5_1', 2)}/counters", symbol_error=7)
    tree.put(f"{tree.gpus[0].folder}/ras", umc_err_count="ue: 0\nce: 3")
    counters = [card.counters for card in cards_of(tree).values()]
    assert counters == [{"umc.ce": 3}, None, {"symbol_error": 4}, {"port 2 symbol_error": 7}]


def test_a_nic_without_a_driver_is_listed_and_one_that_a_vm_has_is_not_asked():
    tree = Tree()
    label = vpd(PN="MCX75310AAS-NEAT  ", SN="MT2312X01234")
    idle, lent = (tree.function(tree.slot(), 0x020700, 0x15B3, 0x1021, driver=d, vpd=label) for d in (None, "vfio-pci"))
    tree.function(tree.slot(), 0x020000, 0x8086, 0x1521, driver="igb")
    assert {name: card.model for name, card in cards_of(tree).items()} == dict.fromkeys(
        (idle.bdf, lent.bdf), "NVIDIA ConnectX-7"
    )
    expected = Label(serial="MT2312X01234", part_number="MCX75310AAS-NEAT")
    assert read_nic_labels(tree.root(), tree.facts()) == {idle.bdf: expected}


def test_vpd_that_is_cut_short_gives_no_part_of_a_serial():
    whole = vpd(SN="MT2312X01234")
    assert {parse_vpd(whole[:length]).serial for length in range(len(whole))} == {"", "MT2312X01234"}
    assert parse_vpd(b"\xff" * 256) == Label()


def test_a_run_lists_the_same_from_a_tree_and_from_its_snapshot(hva, tmp_path):
    tree = healthy("nvidia", 2)
    tree.chassis()
    nic = tree.nics["mlx5_1"]
    tree.name_slot("34", nic)
    tree.put(nic.folder, vpd=vpd(PN="MCX75310AAS-NEAT", SN="MT2312X01234"))
    tree.put(f"{nic.folder}/infiniband/mlx5_1/ports/1/counters", port_rcv_errors=9)
    tree.firmware("mlx5_1", "28.39.1002")
    nvml_says(tree, {0: {"serial": "1654123000002", "link_errors": {"NVLink replays": 2}}})
    folder = tree.save(tmp_path / "tree")
    assert hva("snapshot", "node.tar.gz", "--sysroot", folder).code == 0
    flags = "--filter=host_has_what*", "--expect=fw>=28.43", "--set=rerun_failed=false"
    live, saved = (hva("--sysroot", each, *flags).report for each in (folder, "node.tar.gz"))
    host = saved["inventory"]["node1"]
    assert (host, host["chassis_serial"]) == (live["inventory"]["node1"], "7XK2Q34")
    assert (host["cards"][0]["serial"], host["cards"][0]["counters"]["NVLink replays"]) == ("1654123000002", 2)
    assert host["cards"][3] == {
        "kind": "nic",
        "device": "mlx5_1",
        "bdf": nic.bdf,
        "model": "NVIDIA ConnectX-7 (MT_0000000834)",
        "id": "a088:c203:0000:0001",
        "serial": "MT2312X01234",
        "part_number": "MCX75310AAS-NEAT",
        "slot": "34",
        "firmware": "28.39.1002",
        "driver": "mlx5_core",
        "counters": {f"AER correctable at {nic.bdf}": 2, "link_downed": 1, "port_rcv_errors": 9},
    }
    assert saved["findings"][0]["serials"] == ["node1/mlx5_1: serial MT2312X01234, GUID a088:c203:0000:0001"]
