"""Waivers as a site writes them, on a saved machine and on the simulator."""

import json
import socket

import pytest

from hva.files.config import load_config
from hva.model.errors import UsageError
from support.hooks import BAD_GPU
from support.sysfs import Tree, node

KEYS = {"cause": '"port-down"', "part": '"node7/mlx5_3"', "reason": '"RMA <4711>"', "until": "2999-03-31"}
MARK = "waived until 2999-03-31: RMA <4711>"


def table(**changed):
    return "[[waivers]]\n" + "".join(f"{key} = {value}\n" for key, value in (KEYS | changed).items() if value)


def test_the_day_is_a_date_or_its_text(tmp_path):
    (tmp_path / "s.toml").write_text(table() + table(until='"2999-03-31"'))
    first, second = load_config(str(tmp_path / "s.toml"), []).waivers
    assert (first, str(first.until), first.part) == (second, "2999-03-31", "node7/mlx5_3")


def test_one_table_may_list_several_causes(tmp_path):
    (tmp_path / "s.toml").write_text(table(cause='["port-down", "link-flap"]'))
    waivers = load_config(str(tmp_path / "s.toml"), []).waivers
    assert [(each.cause, each.part) for each in waivers] == [
        ("port-down", "node7/mlx5_3"),
        ("link-flap", "node7/mlx5_3"),
    ]


@pytest.mark.parametrize("day", ["31.03.2027", "2027-3-31"])
def test_a_day_that_is_no_toml_is_told_its_form(tmp_path, day):
    (tmp_path / "s.toml").write_text(table(until=day))
    with pytest.raises(UsageError, match=r"s.toml:5: .*such as 2027-03-31"):
        load_config(str(tmp_path / "s.toml"), [])


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        *(({key: None}, f"a waiver needs {key}") for key in KEYS),
        ({"cause": "[]"}, "a waiver needs cause"),
        ({"reason": '" "'}, "a waiver needs reason"),
        ({"until": '"03/04/2027"'}, "a waiver needs until"),
        ({"until": "2027-03-31T12:00:00"}, "a waiver needs until"),
        ({"until": '"2027-02-30"'}, "there is no day 2027-02-30"),
        ({"untill": "1"}, "a waiver has no key 'untill'; did you mean until"),
        ({"qp_retries": "1"}, ".* other settings go above it"),
        *(({"part": f'"{part}"'}, ".* lacks its host") for part in ("mlx5_3", "GPU 0000:18:00.0")),
        *(
            ({"part": f'"{part}"'}, ".* many parts")
            for part in ("n7/*", "n[1-9]/mlx5_3", "n7/mlx5_3, n7/mlx5_4", "the fabric", "GUID 0000:0000")
        ),
    ],
)
def test_a_mistake_is_refused_with_its_line(tmp_path, changed, message):
    (tmp_path / "s.toml").write_text(table() + table(**changed))
    with pytest.raises(UsageError, match=f"s.toml:6: {message}"):
        load_config(str(tmp_path / "s.toml"), [])


@pytest.mark.parametrize("text", ['[waivers]\ncause = "x"', 'waivers = "x"', 'waivers = ["x"]'])
def test_another_form_is_told_the_right_one(tmp_path, text):
    (tmp_path / "s.toml").write_text(text)
    with pytest.raises(UsageError, match=r"s.toml:1: write each waiver as a \[\[waivers\]\] table"):
        load_config(str(tmp_path / "s.toml"), [])


def on_a_machine(hva, down, waivers, *flags):
    tree = node(gpus=8)
    tree.put("/proc/sys/kernel", hostname="node7")
    tree.put(f"{tree.nics['mlx5_3'].folder}/infiniband/mlx5_3", node_guid="a088:c203:0000:0333")
    for name in down:
        tree.port(name, state="1: DOWN")
    tree.save(hva.folder / "machine")
    config = hva.write("s.toml", waivers)
    flags = ("--filter", "fabric_ports_are_active", "--expect", "nics=8", *flags)
    return hva("--sysroot", "machine", "--no-policy", "--config", config, *flags)


def test_a_port_that_is_down_is_waived_in_every_view_and_for_expect(hva):
    views = {"--html": "r.html", "--junit": "r.xml", "--prometheus": "r.prom"}
    waivers = table() + table(part='"node7/mlx5_0"')
    run = on_a_machine(hva, ["mlx5_3"], waivers, *(word for pair in views.items() for word in pair))
    assert (run.code, run.lines[-1]) == (0, "ACCEPTANCE: PASS — 2 finding(s) waived"), run
    assert [(each["status"], each["gate_fail"]) for each in run.report["tests"]] == [("fail", False)] * 2
    assert {"waived: node7/mlx5_3  [port-down]", f"    waiver  {MARK}"} <= set(run.lines)
    assert "note: the waiver of port-down on node7/mlx5_0 matched no finding" in run.lines
    assert any(line.startswith("[  FAIL   ] fabric_ports_are_active") and MARK in line for line in run.lines)
    html, junit, prometheus = ((hva.folder / name).read_text() for name in views.values())
    assert all("waived until 2999-03-31: RMA &lt;4711&gt;" in text for text in (html, junit))
    assert "<failure" not in junit
    assert 'hva_waiver_end_timestamp_seconds{cause="port-down",part="node7/mlx5_3",reason="RMA <4711>"}' in prometheus


def test_a_second_port_fails_beside_one_that_is_waived_by_its_guid(hva):
    run = on_a_machine(hva, ["mlx5_3", "mlx5_5"], table(part='"GUID a088:c203:0000:0333"'))
    assert (run.code, [each["gate_fail"] for each in run.report["tests"]]) == (1, [True, True]), run
    assert run.checks["fabric_ports_are_active"]["reason"].startswith("node7/mlx5_5: ")
    assert run.lines[-1].endswith("; 1 finding(s) waived")


@pytest.mark.parametrize(("left", "code"), [(1, 0), (0, 1)])
def test_the_waiver_of_a_nic_that_a_gpu_lacks_is_for_one(hva, left, code):
    tree = Tree()
    tree.put("/proc/sys/kernel", hostname="node7")
    for number, nics in enumerate((2, 2, 2, left)):
        switch = tree.switch(tree.slot())
        gpus = [tree.amd_gpu(tree.slot(switch)) for _ in range(2)]
        for each in range(nics):
            tree.nic(f"mlx5_{2 * number + each}", tree.slot(switch))
    tree.save(hva.folder / "machine")
    config = hva.write("s.toml", "".join(table(cause='"nic-missing"', part=f'"node7/GPU {gpu.bdf}"') for gpu in gpus))
    flags = ("--filter", "no_nic_is_missing", "--expect", "nics=8", "--config", config)
    run = hva("--sysroot", "machine", "--no-policy", *flags)
    assert (run.code, run.checks["no_nic_is_missing"]["waived"]) == (code, not code), run


@pytest.mark.parametrize(("flags", "code"), [([], 0), (["--strict"], 1)])
def test_a_waiver_hides_from_strict_nothing_that_its_check_could_not_see(hva, flags, code):
    source = SITE.replace('assert not machine.config.nics, "and so is something else"', 'machine.require(0, "no root")')
    config = hva.write("s.toml", table(cause='"nic-worn"', part=json.dumps(f"{socket.gethostname()}/mlx5_3")))
    run = hva.site(source, "--backend", "sim-hip", "--config", config, *flags)
    assert (run.code, "the rest was not checked" in run.checks["reports"]["reason"]) == (code, bool(code)), run


@pytest.mark.parametrize("flags", [["--lint"], []])
def test_an_unknown_cause_is_refused(hva, flags):
    run = hva("--config", hva.write("s.toml", table(cause='"port-dwn"')), *flags)
    assert (run.code, "did you mean port-down" in run.stderr) == (2, True)


SITE = """
    from hva import Machine, cause, check

    cause("nic-worn", remedy="replace it")

    @check(category="site/x", scope="host", level="quick")
    def reports(machine: Machine):
        machine.error("nic-worn", "mlx5_3", "it is broken")
        assert not machine.config.nics, "and so is something else"

    @check(category="site/x", scope="host", level="quick")
    def passes(machine: Machine):
        pass
"""


@pytest.mark.parametrize(
    ("until", "flags", "code", "words"),
    [
        ("2999-03-31", [], 0, f"mlx5_3 nic-worn is {MARK}"),
        ("2020-03-31", [], 1, "its waiver ran out after 2020-03-31"),
        ("2999-03-31", ["--set", "nics=x"], 1, "and so is something else"),
    ],
)
def test_a_hook_drains_no_node_for_a_waived_finding(hva, until, flags, code, words):
    waiver = table(cause='"nic-worn"', part=json.dumps(f"{socket.gethostname()}/mlx5_3"), until=until)
    files = ("--checks", hva.write("site.py", SITE), "--config", hva.write("s.toml", waiver))
    run = hva("hook", "nhc", "--backend", "sim-hip", "--filter-category", "site/*", *files, *flags)
    assert (run.code, words in run.stdout) == (code, True), run


BAD_SUMS = """
    from hva import Gpu, check

    @check(category="gpu/numerics", scope="gpu")
    def site_sums(gpu: Gpu):
        assert gpu.trial.slot.placement.gpu not in BAD, "the sum is wrong"
"""


@pytest.mark.parametrize(("bad", "code"), [([2], 0), ([1, 2], 1)])
def test_a_diagnosed_gpu_is_waived_and_its_sibling_is_not(hva, bad, code):
    waiver = table(cause='"gpu-corrupts-data"', part=json.dumps(f"{socket.gethostname()}/GPU {BAD_GPU}"))
    files = "--checks", hva.write("site.py", BAD_SUMS.replace("BAD", str(bad))), "--config", hva.write("s.toml", waiver)
    run = hva("--backend", "sim-hip", "--filter", "site_sums", *files)
    assert (run.code, run.checks["site_sums"]["waived"]) == (code, not code), run
    [row] = [line for line in run.lines if line.startswith("[  FAIL   ]")]
    assert ("GPU 1" in row, "GPU 2" in row, MARK in row) == (bool(code), not code, not code)
    assert MARK in hva("summarize", "report.json").stdout


DISKS = """
    from hva import Machine, Meter, cause, check

    cause("disk-worn", remedy="replace it")

    @check(category="site/x", scope="host")
    def disks(machine: Machine, meter: Meter):
        machine.error("disk-worn", "nvme0", "it is worn")
        meter.record("disk.read", "MB/s", 10, device="nvme1")
"""


@pytest.mark.parametrize(("floor", "errors"), [(5, []), (50, ["slower-than-required"])])
def test_the_figures_of_a_waived_check_are_still_held_to_their_floor(hva, floor, errors):
    config = hva.write("s.toml", table(cause='"disk-worn"', part=json.dumps(f"{socket.gethostname()}/nvme0")))
    flags = ("--kind", "perf", "--gate-perf", "--set", f"floors.disk.read={floor}", "--config", config)
    run = hva.site(DISKS, "--backend", "sim-hip", *flags)
    found = [each["cause"] for each in run.report["findings"] if each["severity"] == "error"]
    assert (run.code, found) == (len(errors), errors), run


RATES = """
    from hva import Gpu, Machine, Meter, cause, check

    cause("gpu-worn", remedy="replace it")

    @check(category="site/x", scope="gpu")
    def rates(gpu: Gpu, machine: Machine, meter: Meter):
        ordinal = gpu.trial.slot.placement.gpu
        meter.record("rate", "MB/s", 10 if ordinal == 1 else 100)
        if ordinal == 2:
            machine.error("gpu-worn", gpu, "it is worn")
"""


def test_a_waived_gpu_does_not_hide_that_another_is_slow(hva):
    config = hva.write("s.toml", table(cause='"gpu-worn"', part=json.dumps(f"{socket.gethostname()}/GPU {BAD_GPU}")))
    flags = ("--kind", "perf", "--gate-perf", "--set", "perf_passes=1", "--set", "floors.rate=50", "--config", config)
    run = hva.site(RATES, "--backend", "sim-hip", *flags)
    found = [each["cause"] for each in run.report["findings"] if each["severity"] == "error"]
    assert (run.code, found, run.checks["rates"]["waived"]) == (1, ["slower-than-required"], True), run
    assert "in another run" in run.report["findings"][0]["summary"]
    assert [each["device"] for each in run.checks["rates"]["results"] if not each.get("metrics")] == ["GPU 2"]


def test_a_waived_gpu_does_not_hide_that_another_has_become_slower(hva):
    config = hva.write("s.toml", table(cause='"gpu-worn"', part=json.dumps(f"{socket.gethostname()}/GPU {BAD_GPU}")))
    steady = RATES.replace("10 if ordinal == 1", "80 if ordinal == 1")
    sources = {"healthy": steady.replace("== 2", "== 9"), "steady": steady, "slower": RATES}
    for name, source in sources.items():
        run = hva.site(source, "--backend", "sim-hip", "--kind", "perf", "--config", config, "--report", name)
        assert run.code == 0, run
    same, worse = (hva("compare", name, "--baseline", "healthy", "--fail-on-regression") for name in list(sources)[1:])
    assert (same.code, worse.code) == (0, 1), (same, worse)
    assert len([line for line in worse.lines if "worse" in line and "rate" in line]) == 1, worse


ONE_END_IS_WORN = """
    from hva import Gpu, Machine, Meter, Peer, cause, check

    cause("gpu-worn", remedy="replace it")

    @check(category="site/x")
    def rates(gpu: Gpu, peer: Peer, machine: Machine, meter: Meter):
        meter.record("rate", "MB/s", 100)
        peer.barrier()
        if peer.rank:
            machine.error("gpu-worn", gpu, "it is worn")
"""


def test_what_was_measured_together_with_a_waived_part_is_not_kept(hva):
    config = hva.write("s.toml", table(cause='"gpu-worn"', part=json.dumps(f"{socket.gethostname()}/GPU {BAD_GPU}")))
    run = hva.site(
        ONE_END_IS_WORN, "--backend", "sim-hip", "-n", 2, "--device", "0,2", "--kind", "perf", "--config", config
    )
    rates = run.checks["rates"]
    assert (rates["waived"], rates["reduced_from"], rates["perf"]) == (True, {"0": "pass", "1": "fail"}, {}), run
    assert not any(each.get("metrics") for each in rates["results"])
