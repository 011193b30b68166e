"""Each format says what the report says, and keeps other people's text as text."""

import os
from xml.etree import ElementTree

import pytest
from msgspec.structs import replace
from prometheus_client.parser import text_string_to_metric_families

from hva.model.metric import Metric
from hva.model.parts import Part, device_part, path_between
from hva.model.result import Finding, Result
from hva.views.formats import render
from hva.views.html.grids import Marks
from support.own_reports import HOSTILE, entry, report

FINDING = Finding(
    part=HOSTILE, cause="port-down", severity="error", evidence="static", summary=HOSTILE, remedy="plug it in",
    repeat="hva again",
)  # fmt: skip
MEASURED = Result("pass", device="GPU 0", metrics=(Metric.of("h2d", "GB/s", [50.0], 1 << 20),))
REPORT = report(
    entry("passes", results=(MEASURED,), oracles=("a seeded pattern",)),
    entry("fails", "fail", reason=HOSTILE, ticket=HOSTILE, results=(Result("fail", HOSTILE, output=HOSTILE),)),
    entry("hangs", "fail", synth="timeout"),
    entry("waived", "fail", gate_fail=False, note="known failure"),
    entry("absent", "na", not_covered="no peer"),
    hosts=("node1", "node2", HOSTILE),
    findings=(FINDING, FINDING),
    simulated=True,
)
WAITING = """
    import signal
    from hva import check

    @check(category="site/x", level="quick", timeout_s=600)
    def waits():
        open("{beacon}", "w").close()
        signal.pause()
"""


def text(name, of=REPORT):
    return render(of, name).decode()


@pytest.mark.parametrize("name", ["text", "md", "html", "junit"])
def test_a_finding_comes_with_the_command_that_repeats_it(name):
    assert "hva again" in text(name)


def test_the_page_marks_every_device_that_a_finding_names():
    path = path_between(Part("nic", "node1", "mlx5_0"), Part("nic", "node2", "mlx5_1"))
    parts = (path, device_part("node2", "mlx5_2 + GPU 1"), device_part("node1", "GPU 2 -> GPU 3"))
    findings = tuple(replace(FINDING, parts=part.leaves) for part in parts)
    marks = Marks(report(hosts=("node1", "node2"), findings=findings))
    assert marks.devices_of("node1") == ["mlx5_0", "GPU 2", "GPU 3"]
    assert marks.devices_of("node2") == ["mlx5_1", "mlx5_2", "GPU 1"]


def test_the_text_summary_gives_the_verdict_counts_and_findings():
    lines = text("text").splitlines()
    assert [line for line in lines if line.startswith("ACCEPTANCE")] == ["ACCEPTANCE: FAIL — 2 test(s) failed the gate"]
    assert "simulated" in lines[1]
    assert ["hip/x", "1", "3", "0", "1"] in [line.split() for line in lines]
    assert lines[lines.index("--- findings: static ---") + 3].split() == ["remedy", "plug", "it", "in"]
    assert all(line.isprintable() or "\ufffe" in line for line in lines)


@pytest.mark.parametrize("name", ["text", "md"])
def test_a_summary_names_the_failures_that_were_allowed(name):
    assert "waived" in text(name).partition("failures that were allowed")[2]


def test_junit_fails_exactly_what_fails_the_gate():
    cases = ElementTree.fromstring(text("junit")).findall("testsuite/testcase")
    outcomes = {
        case.get("name").split()[0]: [child.tag for child in case if child.tag != "system-out"] for case in cases
    }
    expected = {
        "acceptance": ["failure"],
        "passes": [],
        "fails": ["failure"],
        "hangs": ["error"],
        "waived": ["skipped"],
    }
    assert outcomes.items() >= {**expected, "absent": ["skipped"]}.items()
    assert len({case.get("name") for case in cases}) == len(cases) == 8


@pytest.mark.parametrize(("name", "sign"), [("junit", "<failure"), ("prometheus", "hva_gate_passed 0.0")])
def test_a_run_in_which_nothing_ran_is_red_in_every_format(name, sign):
    assert sign in text(name, report(entry("absent", "na")))
    assert sign not in text(name, report(entry("passes")))


def test_prometheus_has_base_units_and_no_series_twice():
    families = {family.name: family.samples for family in text_string_to_metric_families(text("prometheus") + "\n")}
    assert {sample.labels["check"]: sample.value for sample in families["hva_check_failed"]} == {
        "passes": 0, "fails": 1, "hangs": 1, "waived": 0,
    }  # fmt: skip
    assert [sample.value for sample in families["hva_bandwidth_bytes_per_second"]] == [50e9]
    assert [sample.value for sample in families["hva_run_end_timestamp_seconds"]] == [1767225602]
    assert ["<script>" in sample.labels["part"] for sample in families["hva_finding"]] == [True]


def test_a_run_writes_each_format_and_summarize_makes_the_same_from_its_report(hva):
    run = hva("--filter", "syn_pass", "--junit", "junit", "--prometheus", "prometheus")
    assert run.code == 0
    for name in ("junit", "prometheus"):
        assert hva("summarize", "report.json", "--format", name).stdout == (hva.folder / name).read_text()


def test_an_output_that_cannot_be_written_is_exit_3_and_the_others_are_still_saved(hva):
    run = hva("--filter", "syn_pass", "--junit", "no/folder.xml", "--prometheus", "hva.prom")
    assert (run.code, run.report["verdict"], (hva.folder / "hva.prom").exists()) == (3, "PASS", True)
    assert hva("--filter", "syn_pass", "--junit", "report.json").code == 2


@pytest.mark.parametrize("command", ["", "hook npd --timeout=10m"])
@pytest.mark.parametrize("earlier", ["pass", "fail"])
def test_a_run_that_is_killed_leaves_no_earlier_pass_and_takes_back_no_failure(hva, command, earlier):
    files = {name: hva.folder / name for name in ("prometheus", *(() if command else ("junit", "html")))}
    for name, file in files.items():
        file.write_bytes(render(report(entry("old", earlier)), name) + b"\n")
    os.mkfifo(beacon := hva.folder / "beacon")
    hva.write("site.py", WAITING.format(beacon=beacon))
    flags = [f"--{name}={name}" for name in files]
    process = hva.start(*command.split(), "--checks=site.py", "--filter=waits", *flags)
    beacon.read_text()
    process.kill()
    hva.finish(process)
    assert [name for name, file in files.items() if file.exists()] == ["prometheus"]
    left = {family.name: family.samples for family in text_string_to_metric_families(files["prometheus"].read_text())}
    assert [sample.value for sample in left["hva_gate_passed"]] == [0] * (earlier == "fail")
    assert [sample.value for sample in left["hva_run_end_timestamp_seconds"]] == [1767225602]
