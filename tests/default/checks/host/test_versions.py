"""Versions that --expect gives, and firmware that differs among siblings."""

import pytest

from hva.files.config import load_config
from hva.model.errors import UsageError
from hva.model.expectations import wanted_in
from support.host import healthy, judge, nvml_says
from support.sysfs import Tree

FIRMWARE = "28.43.2566"
EXPECTED = "host_has_what_is_expected"


@pytest.mark.parametrize(
    ("seen", "met", "unmet"),
    [
        ("12.4.1", "12 12.4 v12.4.1 12.4.1.0 >=12.4 >=11.8", "1 12.4.0 12.40 >=12.4.2 >=12.10"),
        ("12.4", "12.4.0 >=12.4.0", "12.4.1 >=12.4.1"),
        ("6.10.5", ">=6.9 >=6.10", "6.1 >=6.11"),
        ("550.54.03", "550.54.3 550", "550.5 >=570.86"),
        ("5.15.0-105-generic", "5.15 5.15.0-105-generic >=5.15.0-91-generic >=5.4", "5.15.0-105-aws >=5.15.0-1050"),
        ("5.14.0-427.13.1.el9_4.x86_64", ">=5.14.0-427.el9 >=5.14.0-70", ">=5.14.0-427.20"),
        ("96.00.74.00.0d", "96.00.74.00.0D >=96.00.74.00.09 >=96.00.6F", ">=96.00.74.00.10 >=96.00.A0 >=96.zz"),
        ("96.00.A0.00.01", ">=96.00.99.00.0D", "96.00.10"),
        ("113-M3000100-102", "113-m3000100-102 >=113-M3000100-99", ">=113-M3000100-103 113-M3000100-10"),
        ("U46", "u46 >=U32", "U4 >=U50 >=A47 >=1.2"),
        ("2.1a", ">=2.1 2.1A", "2.1 >=2.1b >=U46"),
        ("231.2.63.0", "231.2.63 >=230.2.52.0", ">=231.10"),
        ("?", "", "0 >=0"),
    ],
)
def test_versions_compare_as_their_makers_mean(seen, met, unmet):
    assert [text for text in f"{met} {unmet}".split() if wanted_in(text)[0].is_met_by(seen)] == met.split()


def failed(tree, **expect):
    return {(part, cause) for part, cause, severity in judge(tree, expect=expect).found if severity == "error"}


def warned(tree, **config):
    return {part for part, cause, _ in judge(tree, **config).found if cause == "firmware-differs"}


@pytest.mark.parametrize("wanted", [FIRMWARE, ">=28.40"])
def test_only_the_nic_that_is_behind_is_named(wanted):
    tree = healthy(gpus=2)
    assert failed(tree, fw=wanted) == set()
    tree.firmware("mlx5_1", "28.39.1002")
    assert judge(tree, expect={"fw": wanted}).found == {
        ("mlx5_1", "unexpected-firmware", "error"),
        ("mlx5_1", "firmware-differs", "warning"),
    }


def test_a_nic_of_another_model_is_held_only_to_a_version_of_its_own_chip():
    tree = healthy(gpus=2)
    tree.nic("mlx5_9", device=0x101F)
    tree.port("mlx5_9", rate="25 Gb/sec (1X EDR)")
    tree.firmware("mlx5_9", "26.36.1010", board_id="MT_0000000531")
    assert failed(tree, fw=FIRMWARE) == failed(tree, fw=">=28.40") == warned(tree) == set()
    assert failed(tree, fw=f"{FIRMWARE}|>=26.40") == {("mlx5_9", "unexpected-firmware")}
    assert failed(tree, fw=">=26.30") == {(name, "unexpected-firmware") for name in ("mlx5_0", "mlx5_1")}


def test_a_vbios_comes_from_the_file_or_else_from_nvml():
    tree = healthy("nvidia", 3)
    for gpu, version in zip(tree.gpus, ("96.00.74.00.0d", "??.??.??.??.??", "??.??.??.??.??"), strict=True):
        tree.vbios(gpu, version)
    nvml_says(tree, {1: {"vbios": "96.00.74.00.01"}})
    behind, unknown = (f"GPU {gpu.bdf}" for gpu in tree.gpus[1:])
    assert failed(tree, vbios=">=96.00.74.00.0A") == {(behind, "unexpected-firmware"), (unknown, "version-unknown")}


def test_an_amd_vbios_may_be_spelt_as_in_rocms_release_notes():
    tree = healthy(gpus=1)
    tree.vbios(gpu := tree.gpus[0], "113-D3430401-037")
    assert failed(tree, vbios="D3430401-037") == failed(tree, vbios=">=113-D3430401-036") == set()
    for other in (">=D3430401-038", ">=D3430400-001", ">=113-D3430400-001"):
        assert failed(tree, vbios=other) == {(f"GPU {gpu.bdf}", "unexpected-firmware")}


def test_each_wrong_version_of_the_host_is_told():
    tree = healthy("nvidia", 1)
    tree.chassis(bios="1.9.0")
    assert failed(tree, driver=">=550.54", kernel="6.12", bios="1.9") == set()
    findings = judge(tree, expect={"driver": ">=570.86", "kernel": "6.1", "bios": ">=1.10"}).results[EXPECTED].findings
    assert [(each.part, each.summary) for each in findings] == [
        (
            "node1",
            "the GPU driver is 550.54.15, and 570.86 or later is expected; the kernel is 6.12.0, and 6.1 is expected",
        ),
        ("node1", "the BIOS is 1.9.0, and 1.10 or later is expected"),
    ]


@pytest.mark.parametrize("key", ["driver", "cuda", "rocm", "fw", "vbios", "bios", "kernel", "nccl"])
def test_a_version_that_cannot_be_read_never_passes(key):
    tree = healthy(gpus=1)
    tree.files = {
        name: entry for name, entry in tree.files.items() if not name.endswith(("version", "fw_ver", "release"))
    }
    assert [each.cause for each in judge(tree, expect={key: ">=0"}).results[EXPECTED].findings] == ["version-unknown"]


@pytest.mark.parametrize(("cards", "named"), [(3, [1]), (2, [0, 1])])
def test_firmware_that_differs_from_the_siblings_warns(cards, named):
    tree = healthy(gpus=cards)
    tree.firmware("mlx5_1", "28.39.1002")
    for number, gpu in enumerate(tree.gpus):
        tree.vbios(gpu, f"113-M3000100-10{int(number == 1)}")
    parts = [part for number in named for part in (f"mlx5_{number}", f"GPU {tree.gpus[number].bdf}")]
    assert judge(tree).found == {(part, "firmware-differs", "warning") for part in parts}


def test_another_board_of_the_same_chip_is_no_sibling():
    tree = healthy(gpus=3)
    tree.firmware("mlx5_1", "28.39.1002", board_id="DEL0000000041")
    assert warned(tree) == set()


def test_a_nic_without_a_board_id_is_told_apart_by_its_subsystem():
    tree = Tree()
    for number, (subsystem, rate, version) in enumerate([*[("0x9140", 400, "231.2")] * 3, ("0x9120", 200, "229.1")]):
        name = f"bnxt_re{number}"
        nic = tree.nic(name, vendor=0x14E4, device=0x1760, driver="bnxt_en", subsystem_device=subsystem)
        tree.port(name, rate=f"{rate} Gb/sec (4X NDR)")
        tree.firmware(name, version)
        tree.remove(f"{nic.folder}/infiniband/{name}/board_id")
    assert (warned(tree), "unexpected-firmware" in dict(failed(tree, fw="231.2")).values()) == (set(), False)
    tree.firmware("bnxt_re1", "229.1")
    assert warned(tree) == {"bnxt_re1"}
    assert ("bnxt_re1", "unexpected-firmware") in failed(tree, fw="231.2")


def test_efas_zeros_are_no_firmware_to_compare():
    tree = Tree()
    tree.efa("efa_0"), tree.efa("efa_1")
    results = judge(tree, expect={"fw": ">=0"}).results
    assert results["siblings_have_one_firmware"].outcome != "pass"
    assert {each.cause for each in results[EXPECTED].findings} == {"version-unknown"}


def test_hpes_bios_is_its_rom_family_and_its_release():
    tree = healthy(gpus=1)
    tree.chassis(bios="U46", sys_vendor="HPE", bios_release="1.72")
    assert failed(tree, bios="U46") == failed(tree, bios=">=U46 v1.70") == set()
    assert failed(tree, bios=">=U46 v2.10") == {("", "unexpected-firmware")}
    tree.chassis(bios="F12", sys_vendor="GIGABYTE", bios_release="5.27")
    assert tree.topology().chassis.bios == "F12"


def test_settings_take_versions(tmp_path):
    (file := tmp_path / "c.toml").write_text('[expect]\ngpus = 8\ncuda = ">= 12.4"\nfw = "28.43 | >=32.41"')
    expect = load_config(str(file), ["expect.driver>=570.86", "expect.nics>=4", "expect.rocm=7"]).expect
    assert expect == {"gpus": 8, "cuda": ">=12.4", "fw": "28.43|>=32.41", "driver": ">=570.86", "nics": 4, "rocm": "7"}
    file.write_text("[expect]\nrocm = 6.10")
    with pytest.raises(UsageError, match=r"c\.toml:2: rocm takes a version in quotes"):
        load_config(str(file), [])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpus=8,driver", "quote the list"),
        ("driver>570", "takes = or >="),
        ("driver=latest", "is no version"),
        ("fw=", "is no version"),
        ("cuda=12.4,cuda=12.8", "given twice"),
        ("kernal=6.8", "did you mean kernel"),
    ],
)
def test_a_bad_expectation_is_exit_2(hva, text, message):
    run = hva("--expect", text)
    assert (run.code, message in run.stderr) == (2, True), run


def test_nccl_is_asked_whatever_the_filter(hva):
    flags = "--backend=sim-hip", "--level=quick", "--filter=HipMalloc_Free_Integrity", "--set=diagnose=false"
    run = hva(*flags, "--expect", "gpus>=1,nccl>=99,rocm>=6", env={"HVA_NCCL_LIBRARY": "double"})
    [finding], [host] = run.report["findings"], run.report["inventory"].values()
    assert (run.code, finding["cause"]) == (1, "unexpected-version"), run
    assert f"is {host['versions']['nccl']}, and 99 or later is expected" in finding["summary"]
