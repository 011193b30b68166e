"""`--kind perf` from the command line, on the simulator."""

import csv

import pytest

from hva.measure.perf_keys import parse
from hva.views.text import spreadsheet_text
from support.cli import Hva

SMALL = ("--backend", "sim-cuda", "--max-bytes", "4KiB", "--kind", "perf", "--set", "perf_samples=3")
# GPU 0 is healthy, GPU 1 is slow once, GPU 2 always. The figures are made up, and so is their being hardware's.
SITE = """
    from pathlib import Path
    from hva import Gpu, Meter, check
    from hva.kit import meter as meter_module
    from hva.model.metric import Link, Receipt

    meter_module._describe_devices = lambda trial, *devices: {"model": "X", "device": f"GPU {trial.slot.placement.gpu}"}

    @check(category="site/speed", scope="gpu")
    def copies(gpu: Gpu, meter: Meter):
        earlier = Path(f"ran{gpu.ordinal}").exists()
        Path(f"ran{gpu.ordinal}").touch()
        rate = 20 if gpu.ordinal == 2 or (gpu.ordinal == 1 and not earlier) else 52.1
        meter.record("=h2d()", "GB/s", [rate] * 3, Receipt(link=Link("PCIe 5 x16", 63.02), saturates=True), 1 << 28)
        meter.verified("nothing")

    @check(category="site/speed", scope="gpu")
    def fails_on_one_gpu(gpu: Gpu, meter: Meter):
        meter.record("fast", "GB/s", [1], Receipt())
        meter.verified("nothing")
        assert gpu.ordinal != 3

    @check(category="site/speed")
    def unverified(meter: Meter):
        with meter.once("fast"): ...
"""


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return Hva(tmp_path_factory.mktemp("site")).site(SITE, *SMALL, "--perf-csv", "perf.csv")


@pytest.fixture(scope="module")
def builtin(tmp_path_factory):
    return Hva(tmp_path_factory.mktemp("builtin"))(*SMALL, "--filter-category", "gpu/[sd][pa]*", "--perf-csv", "no/dir")


def test_the_copy_and_launch_checks_give_their_metrics_with_receipts(builtin):
    assert builtin.code == 0, builtin
    names = {metric.name for entry in builtin.checks.values() for metric in parse(entry["perf"])}
    assert names >= {f"{leg}.{how}" for leg in ("h2d", "d2h", "d2d", "p2p") for how in ("sync", "async")}
    assert names >= {"pinned.d2h.duplex", "gpu3.device.memory", "launch.latency", "launch.enqueue", "p2p.gpu3_to_gpu1"}
    results = [result for entry in builtin.checks.values() for result in entry["results"]]
    assert not any("withheld" in result for result in results)
    for receipt in (metric["receipt"] for result in results for metric in result.get("metrics", ())):
        assert receipt["path"].startswith("cu")
        assert receipt["oracle"].startswith("compared the")
        assert (receipt["stand_in"], receipt["versions"]["cuda"]) == ("the simulator", "13.0")


def test_pairs_with_no_direct_link_are_not_each_others_siblings(builtin):
    [result] = builtin.checks["Memcpy_Size_Sweep"]["results"]
    families = {metric["receipt"].get("family") for metric in result["metrics"] if metric["name"].startswith("p2p")}
    assert families == {"GPU 0 to GPU 1"}


def test_simulated_figures_are_not_judged(builtin):
    assert builtin.report["findings"] == []
    assert "not judged: the simulator" in builtin.stdout


def test_a_csv_that_cannot_be_written_only_warns(builtin):
    assert "warning: no/dir: cannot write" in builtin.stderr


def test_the_block_gives_the_share_of_the_link(site):
    block = [line.split() for line in site.lines[site.lines.index("--- performance ---") + 1 :]]
    assert block[:4] == [
        ["metric", "size", "median", "min", "max", "unit", "n"],
        ["site/speed"],
        ["copies"],
        ["=h2d()", "256MiB", "52.1", "52.1", "52.1", "GB/s", "3", "83%", "of", "PCIe", "5", "x16"],
    ]


def test_only_a_figure_that_is_slow_twice_is_blamed(site):
    blamed = {
        (each["part"].partition("/")[2], each["cause"], each["severity"])
        for each in site.report["findings"]
        if "slow" in each["cause"]
    }
    assert blamed == {("GPU 2", "slow-for-its-link", "warning"), ("GPU 2", "slower-than-siblings", "warning")}
    [metric] = site.checks["copies"]["results"][1]["metrics"]
    assert (metric["median"], metric["receipt"]["other_median"]) == (52.1, 20)
    assert not site.checks["copies"]["gate_fail"]


def test_repeated_runs_pool_their_samples(hva):
    run = hva.site(SITE, *SMALL, "--filter", "copies", "--device", 1, "--repeat", 3)
    [metric] = parse(run.checks["copies"]["perf"])
    assert (metric.min, metric.median, metric.iters) == (20, 52.1, 9), run


def test_a_check_that_fails_anywhere_or_verifies_nothing_has_no_number(site):
    assert site.checks["fails_on_one_gpu"]["status"] == "fail"
    assert '"fast' not in (site.folder / "report.json").read_text()
    advice = "compare the data, or call meter.verified(what)"
    assert f"withheld: unverified: no comparison passed after fast was measured; {advice}" in site.lines


def test_the_csv_has_a_row_for_each_metric_and_no_formula(site):
    header, first, *others = csv.reader((site.folder / "perf.csv").read_text().splitlines())
    assert ",".join(header) == "category,test,metric,size,size_bytes,median,min,max,avg,unit,iters,host,device"
    assert ",".join(first[:-2]) == "site/speed,copies,'=h2d(),256MiB,268435456,52.1,52.1,52.1,52.1,GB/s,3"
    places = [tuple(row[-2:]) for row in (first, *others)]
    assert places == [
        (site.report["nodes"][0]["host"], f"GPU {gpu['bdf']}")
        for gpu in site.report["nodes"][0]["environment"]["gpu_devices"]
    ]


@pytest.mark.parametrize("start", ["=", "+", "-", "@", "\t=", "\r=", " =", "a;=", '"='])
def test_no_cell_starts_a_formula(start):
    cells = spreadsheet_text(f"{start}SUM(1)").split(";")
    assert cells[-1].startswith("'")


@pytest.mark.parametrize(
    ("flags", "code", "reason"),
    [
        (("--filter", "copies"), 0, ""),
        (("--filter", "copies", "--gate-perf"), 1, "GPU 2: =h2d().256MiB is 20 GB/s, 32% of PCIe 5 x16"),
        (("--filter", "unverified", "--gate-perf"), 1, "no comparison passed"),
        (("--filter", "copies", "--device", 0, "--gate-perf", "--set", "floors.typo=1"), 1, "floors.typo"),
    ],
)
def test_speed_changes_the_verdict_only_under_gate_perf(hva, flags, code, reason):
    run = hva.site(SITE, *SMALL, *flags)
    assert (run.code, reason in run.lines[-1]) == (code, True), run


@pytest.mark.parametrize(
    "flags", [("--perf-csv", "a.csv"), ("--gate-perf",), ("--kind=all", "--perf-csv=./report.json")]
)
def test_flags_that_make_no_sense_are_exit_2(hva, flags):
    run = hva(*flags)
    assert run.code == 2, run
    assert not list(hva.folder.iterdir())
