"""The load is made up here: tests of the readers are beside the readers."""

from hva.agent import occupancy
from hva.model.facts import HostFacts
from hva.model.occupancy import GpuLoad, Occupancy
from hva.model.settings import Config

SITE = """
    from hva import Gpu, check
    from hva.kit.meter import Meter
    from hva.kit.peer import Peer
    from hva.model.occupancy import GpuLoad, GpuProcess
    from hva.agent import occupancy

    busy = GpuLoad(percent=97, memory=3 << 30, processes=(GpuProcess(2**22 + 1),))
    occupancy.read_loads = lambda facts, ordinals: {n: busy if n == 1 else GpuLoad(percent=0) for n in ordinals}

    @check(category="site/a")
    def measures(gpu: Gpu, meter: Meter):
        for _ in meter.rounds("nothing"):
            pass
        meter.verified("nothing")

    @check(category="site/a", disruptive=True)
    def disrupts(gpu: Gpu):
        open(f"disrupted{gpu.ordinal}", "w").close()

    @check(category="site/a", disruptive=True)
    def disrupts_in_pairs(gpu: Gpu, peer: Peer):
        pass
"""
FLAGS = ["--backend", "sim-cuda", "-n", 2, "--set", "busy_settle_s=0"]
WHY = "GPU 1 is busy: 97% utilisation, 3.0 GiB in use, by "


def test_a_busy_gpu_is_checked_but_neither_measured_nor_disrupted(hva):
    run = hva.site(SITE, *FLAGS, "--kind", "perf")
    assert (run.code, run.with_status("na")) == (0, {"disrupts", "disrupts_in_pairs"}), run
    assert [file.name for file in hva.folder.glob("disrupted*")] == ["disrupted0"]
    assert run.checks["disrupts"]["not_covered"].startswith(WHY)
    assert "pid 4194305" in run.checks["disrupts"]["not_covered"]
    idle, busy = run.checks["measures"]["results"]
    assert (idle["outcome"], len(idle["metrics"]), busy["outcome"], "metrics" in busy) == ("pass", 1, "pass", False)
    assert busy["withheld"][0].startswith(WHY)
    assert [(each["part"], each["cause"]) for each in run.report["findings"]] == [("GPU 1", "gpu-busy")]


def test_allow_busy_measures_and_disrupts_anyway(hva):
    run = hva.site(SITE, *FLAGS, "--kind", "perf", "--allow-busy")
    assert (run.code, len(run.with_status("pass"))) == (0, 3), run
    assert all(result["metrics"] for result in run.checks["measures"]["results"])


def test_a_proof_is_refused_on_a_busy_gpu(hva):
    run = hva("prove", "--checks", hva.write("site.py", SITE), "--filter-category", "site/*", *FLAGS)
    assert (run.code, run.stdout) == (4, ""), run
    assert WHY in run.stderr


def test_a_gpu_that_the_last_run_has_only_just_left_is_not_busy(monkeypatch):
    looks = iter([{0: GpuLoad(percent=100)}, {0: GpuLoad(percent=0)}])
    monkeypatch.setattr(occupancy, "read_loads", lambda facts, ordinals: next(looks))
    assert occupancy.read_occupancy(HostFacts(name="h"), [0], Config(busy_settle_s=30)) == Occupancy()
