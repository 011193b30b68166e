import subprocess
import sys

import pytest

from hva.cli.compare import main
from hva.model.errors import UsageError
from support.cli import ROOT
from support.reports import entry, perf, save

HOSTILE = "<b>x</b>|[a](b)\nACCEPTANCE: PASS"


@pytest.fixture
def reports(tmp_path):
    def both(h2d):
        return perf("h2d", [h2d - 1, h2d, h2d + 1]) | perf("lat", [2.0, 2.1, 2.2], "64B", "us/op")

    old = save(tmp_path / "old.json", entry("copy", perf=both(50)), entry(HOSTILE))
    new = save(tmp_path / "new.json", entry("copy", perf=both(40)), entry(HOSTILE, "fail"), rocm="7.1.0")
    return new, old


def shown(capsys, *argv):
    code = main(argv)
    return code, [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]


def test_with_no_baseline_every_metric_is_listed_with_its_band(reports, capsys):
    code, lines = shown(capsys, reports[0])
    assert (code, lines[2:4]) == (0, ["copy h2d 1MiB 40 39..41 GB/s 3", "copy lat 64B 2.1 2..2.2 us/op 3"])


def test_only_what_changed_is_listed_unless_all_is_asked_for(reports, capsys):
    code, lines = shown(capsys, reports[0], "--baseline", reports[1])
    assert code == 0
    assert "ROCm 7.0.1 7.1.0" in lines
    assert [line for line in lines if line.startswith("copy")] == [
        "copy h2d 1MiB 50 49..51 40 39..41 GB/s -20.0% 4% worse"
    ]
    assert lines[-1] == "2 metric(s) at a threshold of 10%: 1 worse, 1 ~ | 2 regression(s)"
    assert not any(line.startswith("ACCEPTANCE") for line in lines)
    _, lines = shown(capsys, reports[0], "--baseline", reports[1], "--show-all", "--threshold", "25")
    assert [line[-1] for line in lines if line.startswith("copy")] == ["~", "~"]


def test_a_verdict_from_one_baseline_run_comes_with_a_caution(reports, capsys):
    def cautioned(*argv):
        return any("one baseline run" in line for line in shown(capsys, reports[0], *argv)[1])

    assert cautioned("--baseline", reports[1])
    assert not cautioned("--baseline", reports[0])
    assert not cautioned("--baseline", reports[1], "--baseline", reports[1])


def test_markdown_keeps_a_reports_text_as_text(reports, capsys):
    _, lines = shown(capsys, reports[0], "--baseline", reports[1], "--format", "md")
    assert r"| `<b>x</b>\|[a](b)` `\|` ACCEPTANCE: PASS | pass | fail | regression |" in lines


def test_statuses_need_no_metrics_but_a_listing_does(tmp_path, capsys):
    plain, empty = save(tmp_path / "plain.json", entry("a")), save(tmp_path / "empty.json")
    assert main([plain]) == 1
    assert main([plain, "--baseline", plain, "--fail-on-regression"]) == 0
    assert main([empty, "--baseline", plain, "--fail-on-regression"]) == 1
    assert main([empty, "--baseline", empty]) == 1


@pytest.mark.parametrize("threshold", ["-1", "nan", "inf", "ten"])
def test_a_threshold_that_is_no_percentage_is_refused(reports, threshold):
    with pytest.raises(UsageError, match="percentage"):
        main([reports[0], "--threshold", threshold])


def test_the_script_is_the_same_command_with_the_same_exit_codes(reports, tmp_path):
    def script(*argv):
        return subprocess.run(
            [sys.executable, ROOT / "scripts/perf_report.py", *argv], capture_output=True, check=False
        )

    regressed = script(reports[0], "--baseline", reports[1], "--fail-on-regression")
    assert (regressed.returncode, b"worse" in regressed.stdout) == (1, True)
    (tmp_path / "cut.json").write_text('{"schema_version": "1.3", "tests": [')
    refused = script(tmp_path / "cut.json")
    assert (refused.returncode, refused.stderr.endswith(b"cut.json:1: the report is truncated\n")) == (2, True)
