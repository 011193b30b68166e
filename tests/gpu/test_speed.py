"""hva's figures on this machine's own HIP or CUDA GPU, which must be idle, against a plain native program's."""

import os
import shlex
import subprocess
from pathlib import Path

import pytest

from hva.measure.perf_keys import parse
from hva.measure.samples import LEAST_PAIRS, paired_ratio
from support.cli import Hva

FLAGS = ("--kind", "perf", "--filter", "Memcpy_Size_Sweep", *shlex.split(os.environ.get("HVA_TEST_FLAGS", "")))
LEGS = ("h2d", "d2h", "d2d")


def library_of(report):
    assert report["backend"] in ("hip", "cuda"), "the plain program is for HIP and CUDA"
    rocm = report["nodes"][0]["environment"]["rocm_path"]
    return "libcuda.so.1" if report["backend"] == "cuda" else min(Path(rocm, "lib").glob("libamdhip64.so*"))


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """For each direction, hva's GB/s and the program's, from runs that take turns."""
    hva = Hva(tmp_path_factory.mktemp("speed"))
    program = hva.folder / "plain_copies"
    subprocess.run(["cc", "-O2", Path(__file__).with_name("plain_copies.c"), "-o", program, "-ldl"], check=True)
    pairs = {leg: [] for leg in LEGS}
    for _ in range(LEAST_PAIRS + 1):
        run = hva(*FLAGS)
        largest = {metric.name: metric for metric in parse(run.checks["Memcpy_Size_Sweep"]["perf"])}
        assert largest, f"nothing was measured: {run}"
        assert "measurement-implausible" not in [finding["cause"] for finding in run.report["findings"]], run
        report, size = run.report, largest["h2d.async"].size
        words = program, report["backend"], library_of(report), report["nodes"][0]["topology"]["gpu"], size
        for leg, rate in map(str.split, subprocess.check_output(list(map(str, words)), text=True).splitlines()):
            pairs[leg].append((largest[f"{leg}.async"].median, float(rate)))
    return pairs


@pytest.mark.parametrize("leg", LEGS)
def test_a_copy_reads_at_least_97_percent_of_a_plain_programs_figure(pairs, leg):
    ratio = paired_ratio(*zip(*pairs[leg], strict=True))
    print(f"{leg}: {ratio}")
    assert ratio.median >= 0.97, ratio
