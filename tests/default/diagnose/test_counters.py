from unittest.mock import patch

import pytest

from hva.agent import counters
from hva.diagnose.counters import counter_findings
from hva.drivers import nvml
from support.host import bridges, healthy


def read(tree):
    return counters.read_counters(tree.root(), tree.facts(), [0, 1], ["mlx5_0", "mlx5_1"])


def found(before, after):
    return {(each.part.partition("/")[2], each.cause, each.severity) for each in counter_findings(before, after)}


def port(tree, name, folder="counters"):
    return f"{tree.nics[name].folder}/infiniband/{name}/ports/1/{folder}"


@pytest.mark.parametrize(
    ("counter", "cause", "severity"),
    [("link_downed", "link-flap", "error"), ("link_error_recovery", "link-errors", "warning")],
)
def test_a_link_that_flaps_during_the_run_is_named(counter, cause, severity):
    tree = healthy()
    before = read(tree)
    tree.put(port(tree, "mlx5_1"), **{counter: 2})
    assert found(before, read(tree)) == {("mlx5_1", cause, severity)}


def test_old_counts_cleared_counts_other_devices_and_other_jobs_traffic_are_no_finding():
    tree = healthy()
    tree.put(port(tree, "mlx5_0"), link_downed=200, symbol_error=9)
    tree.put(port(tree, "mlx5_0", "hw_counters"), packet_seq_err=1, rnr_nak_retry_err=1)
    before = read(tree)
    tree.put(port(tree, "mlx5_0"), symbol_error=0, local_link_integrity_errors=5)
    tree.put(port(tree, "mlx5_0", "hw_counters"), packet_seq_err=900, rnr_nak_retry_err=900)
    tree.put(port(tree, "mlx5_3"), link_downed=9)
    tree.put(tree.gpus[0].folder, aer_dev_correctable="TOTAL_ERR_COR 12")
    tree.put(f"{tree.gpus[0].folder}/ras", umc_err_count="ue: 0\nce: 50")
    assert found(before, read(tree)) == set()


def test_pcie_errors_on_a_bridge_are_laid_to_the_devices_below_it():
    tree = healthy()
    bridge = max((each for each in bridges(tree) if tree.gpus[1].folder.startswith(f"{each}/")), key=len)
    tree.put(bridge, aer_dev_fatal="TOTAL_ERR_FATAL 0")
    before = read(tree)
    tree.put(bridge, aer_dev_fatal="TOTAL_ERR_FATAL 1")
    assert found(before, read(tree)) == {(f"GPU {tree.gpus[1].bdf}", "pcie-errors", "error")}


@pytest.mark.parametrize("name", ["umc_err_count", "aca_gfx"])
def test_a_new_uncorrectable_error_fails_an_amd_gpu(name):
    tree = healthy()
    tree.put(f"{tree.gpus[1].folder}/ras", **{name: "ue: 0\nce: 3"})
    before = read(tree)
    tree.put(f"{tree.gpus[1].folder}/ras", **{name: "ue: 1\nce: 3"})
    assert found(before, read(tree)) == {(f"GPU {tree.gpus[1].bdf}", "gpu-uncorrectable-errors", "error")}


@pytest.mark.parametrize(
    ("counter", "rise", "expected"),
    [
        (nvml.ECC_ERRORS, 1, {("gpu-uncorrectable-errors", "error")}),
        (nvml.LINK_FAILED_RECOVERIES, 1, {("nvlink-errors", "error")}),
        (nvml.LINK_RECOVERIES, 1, {("nvlink-errors", "error")}),
        (nvml.LINK_SYMBOL_ERRORS, 1, {("nvlink-errors", "error")}),
        (nvml.LINK_REPLAYS, 1_000_001, {("nvlink-errors", "error"), ("nvlink-errors", "warning")}),
        ("umc.de", 1, {("gpu-uncorrectable-errors", "error")}),
        (nvml.LINK_CRC_ERRORS, 101, {("nvlink-errors", "warning")}),
        (nvml.LINK_REPLAYS, 101, {("nvlink-errors", "warning")}),
        (nvml.LINK_REPLAYS, 100, set()),
    ],
)
def test_the_errors_that_nvml_counts_are_watched(counter, rise, expected):
    tree = healthy("nvidia")
    address = tree.gpus[0].bdf
    readings = [{address: {counter: count}} for count in (4, 4 + rise)]
    with patch.object(counters, "read_nvml_counters", side_effect=readings):
        assert found(read(tree), read(tree)) == {(f"GPU {address}", *each) for each in expected}
