"""A site's own causes, needs and figures, from its file to the report."""

import pytest

from hva.kit.figures import direction_of, samples_of, validate_labels

CHECKS = """
    from hva import *

    FULL = cause("scratch-full", "The scratch disk is full", remedy="empty /scratch")

    @host_check("site")
    def of_the_host(machine: Machine): machine.error(FULL, "scratch", "99% used")

    @check(category="site/a")
    def of_a_gpu(gpu: Gpu, machine: Machine): machine.error("scratch-full", gpu, "so it waits")
"""
NEEDS = """
    import sys
    from hva import *

    def needing(name, need): check(name, category="site/a", needs=[need])(lambda: None)

    needing("met", has_program(sys.executable))
    needing("no_program", has_program("no-such-program"))
    needing("no_disk", need("a disk", hardware=True)(lambda: False))
"""
MISTAKES = """
    from hva import *

    def on_a_gpu(gpu: Gpu): {}["key"]
    check("raises", category="site/a")(on_a_gpu)
    check("returns", category="site/a")(lambda: False)

    def asserts(): assert False
    for name, judge in dict(forgets=lambda: None, divides=lambda: 1 / 0, asserts=asserts, exits=exit).items():
        check(name, category="site/a", needs=[need(name)(lambda judge=judge: judge())])(on_a_gpu)
"""
FIGURES = """
    from hva import *

    @check(category="site/a", scope="host")
    def tools(meter: Meter):
        meter.record("read", "MB/s", 812.5)
        meter.record("power", "W", [300, 310], Receipt(timer="a meter"), device=1, better="lower")
        for disk, rate in dict(nvme0=1000, nvme1=1000, nvme2=300).items():
            meter.record("random", "IOPS", [rate] * 3, device=disk)
"""
FLEET = """
    from hva import *
    from hva.kit.trial import Trial

    @host_check("site")
    def own_cause(machine: Machine, trial: Trial):
        if trial.slot.host == "127.0.0.2": machine.error(FULL, None, "99% used")

    @host_check("site")
    def own_mistake(trial: Trial):
        if trial.slot.host == "127.0.0.3": 1 / 0

    FULL = cause("scratch-full", remedy="empty /scratch")
"""
# The launcher loads it first, and then the host.
LOADS_ONCE = """
    from hva import *
    check("plain", category="site/a")(lambda: None)
    check("needy", category="site/a", needs=[has_program("sh")])(lambda: None)
    open("loaded", "x").close()
"""
SIMULATED = ("--backend", "sim-cuda", "--set", "rerun_failed=false")


def test_a_cause_reaches_the_report_and_needs_no_file_afterwards(hva):
    run = hva("--checks", hva.write("site.py", CHECKS), "--filter", "of_*", *SIMULATED)
    found = [(each["parts"][0]["kind"], each["cause"], each["remedy"]) for each in run.report["findings"]]
    assert found == [(kind, "scratch-full", "empty /scratch") for kind in ("component", "gpu")], run
    assert "bad parts: " in run.lines[-1]
    assert "The scratch disk is full" in hva("explain", "scratch-full", "--checks", "site.py").stdout
    (hva.folder / "site.py").unlink()
    assert "empty /scratch" in hva("summarize", "report.json").stdout


def test_an_unmet_need_is_neutral_unless_the_run_is_strict(hva):
    run = hva.site(NEEDS, *SIMULATED)
    statuses = {name: entry["status"] for name, entry in run.checks.items()}
    assert (run.code, statuses) == (0, {"met": "pass", "no_program": "skip", "no_disk": "na"}), run
    assert hva.site(NEEDS, *SIMULATED, "--strict").with_status("fail") == {"no_program", "no_disk"}


def test_a_mistake_in_a_body_or_a_need_fails_with_its_line_and_blames_no_part(hva):
    run = hva.site(MISTAKES, *SIMULATED)
    assert run.with_status("fail") == {"raises", "returns", "forgets", "divides", "asserts", "exits"}, run
    assert all("site.py:" in entry["reason"] for entry in run.checks.values()), run
    assert "site.py:3: KeyError: 'key'" in run.checks["raises"]["reason"]
    findings = run.report["findings"]
    assert {each["cause"] for each in findings} == {"site-code-failed"}
    assert "gpu" not in {part["kind"] for each in findings for part in each["parts"]}
    assert "bad part" not in run.stdout
    assert "Traceback" not in f"{run}{run.report}"


def test_a_fleet_excludes_a_host_for_a_cause_and_none_for_a_mistake_there(hva):
    run = hva("fleet", "-hosts", "127.0.0.[1-3]", "--checks", hva.write("site.py", FLEET), "--filter", "own_*")
    assert run.with_status("fail") == {"own_cause", "own_mistake"}, run
    assert run.report["fleet"]["exclude"] == "127.0.0.2"


def test_a_host_that_cannot_load_the_file_gives_the_line(hva):
    run = hva.site(LOADS_ONCE, *SIMULATED)
    assert run.with_status("fail") == {"plain", "needy"}, run
    assert all("site.py:4: FileExistsError" in entry["reason"] for entry in run.checks.values()), run
    assert {each["cause"] for each in run.report["findings"]} == {"site-code-failed"}


def test_a_figure_keeps_its_unit_and_device_and_is_judged(hva):
    bounds = "--set", "floors.read=900", "--set", "ceilings.power=200"
    run = hva.site(FIGURES, *SIMULATED, "--kind", "perf", "--set", "perf_passes=1", *bounds)
    perf = run.checks["tools"]["perf"]
    assert (perf["read.median"], perf["read.unit"], perf["power.median"]) == (812.5, "MB/s", 305)
    assert perf["random.nvme2.median"] == 300
    found = {(each["cause"], each["parts"][0]["kind"]): each["part"] for each in run.report["findings"]}
    assert found.pop(("slower-than-siblings", "component")).endswith("/nvme2")
    assert set(found) == {("slower-than-required", "host"), ("slower-than-required", "gpu")}


def test_a_run_that_keeps_no_figure_says_how_to_get_one(hva):
    run = hva.site(FIGURES, *SIMULATED)
    assert run.code == 0, run
    assert "kept only under --kind perf" in run.stdout


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "12.5", None, True, [], [1, "2"], {1: 2}])
def test_what_is_no_measurement_is_refused(value):
    with pytest.raises(ValueError, match=r"^read "):
        samples_of("read", value)


def test_the_better_way_is_known_or_told():
    assert all(direction_of(unit, None) for unit in ("GB/s", "MiB/s", "Gb/sec", "Gbps", "IOPS", "TFLOPS", "tokens/s"))
    assert not any(direction_of(unit, None) for unit in ("us", "µs", "usec", "ms", "s", "us/op"))
    assert not direction_of("errors/s", "lower")
    with pytest.raises(ValueError, match='better="higher"'):
        direction_of("W", None)


def test_a_value_in_the_place_of_the_unit_is_told_the_order():
    with pytest.raises(ValueError, match="name, unit and value"):
        validate_labels("read", 812.5, None)
