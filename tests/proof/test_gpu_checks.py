"""The walk and the sweep over every GPU check, on both simulated drivers."""

import re

import pytest

from support.cli import ROOT, Hva
from support.gpu import GPU_CHECKS, SIMULATORS

# The inventory names every check, so it explains none.
MANUAL = (ROOT / "docs/dev/evidence.md").read_text().partition("\n## Inventory\n")[0]
# Two GPUs have every call that four have, and a sixth of the pairs.
TWO_GPUS = {"CUDA_VISIBLE_DEVICES": "0,1"}


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """All side by side, because each spends much of its time waiting."""
    started = {}
    for backend in SIMULATORS:
        for way in ("walk", "sweep"):
            hva = Hva(tmp_path_factory.mktemp(way))
            args = "prove", f"--{way}", "--backend", backend, *GPU_CHECKS, "--seed", 1
            started[way, backend] = hva, hva.start(*args, env=TWO_GPUS)
    return {key: hva.finish(process) for key, (hva, process) in started.items()}


def tagged(run, tag):
    return set(re.findall(rf"^\[ *{tag} *\] (\S+)", run.stdout, re.MULTILINE))


@pytest.mark.parametrize("backend", SIMULATORS)
def test_every_failed_call_is_named_and_nothing_leaks(runs, backend):
    run = runs["walk", backend]
    assert run.code == 0, run
    # A walk that can't find its call sites again would find no flaw either.
    named, unreached = map(int, re.search(r"named=(\d+) .*unreached=(\d+)", run.stdout).groups())
    assert unreached < named / 5


def test_every_check_is_walked_on_a_simulator(runs):
    # That one is for an older GPU.
    assert set.intersection(*(tagged(runs["walk", each], "UNPROVEN") for each in SIMULATORS)) == {"Hdp_Flush_Ordering"}


def test_the_check_for_an_older_gpu_is_walked_too(hva):
    args = "prove", "--walk", "--backend", "sim-hip", "--filter", "Hdp_Flush_Ordering", "--seed", 1
    run = hva(*args, env={"HVA_SIM_MACHINE": "gfx908"})
    assert run.code == 0, run


@pytest.mark.parametrize("backend", SIMULATORS)
def test_the_sweep_catches_its_share_and_the_manual_explains_each_data_fault_that_survives(runs, backend):
    run = runs["sweep", backend]
    assert run.code == 0, run
    survivors = re.findall(
        r"^\[ PARTLY  \] (\S+).*(?:\n +survived +remove .*)*\n +survived +(?!remove| )", run.stdout, re.MULTILINE
    )
    assert [name for name in survivors if f"`{name}`" not in MANUAL] == [], run
