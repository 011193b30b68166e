import json
import math

import pytest

from hva.files.saved import read_report
from hva.model.errors import UsageError
from hva.model.parts import Part
from support.reports import document, entry, perf, save


def refusal(path, data):
    path.write_bytes(data.encode() if isinstance(data, str) else data)
    with pytest.raises(UsageError) as raised:
        read_report(str(path))
    assert str(raised.value).startswith(f"{path}:")
    return str(raised.value)


def test_a_report_without_our_added_keys_opens_and_survives_a_round_trip(tmp_path):
    report = read_report(save(tmp_path / "r.json", entry("a", perf=perf("h2d", [1.0, 2.0])), entry("b\ud800", "fail")))
    assert (report.verdict, [each.id for each in report.tests]) == (None, ["a", "b?"])
    assert report.nodes[0].environment.rdma_devices[0].vendor_id == "0x1dd8"
    (tmp_path / "again.json").write_bytes(report.to_json())
    assert read_report(str(tmp_path / "again.json")) == report


def test_a_number_that_is_none_does_not_cost_the_whole_report(tmp_path):
    odd = {"x.median": math.nan, "x.min": None, "x.samples.GB/s": [None, math.inf]}
    assert math.isnan(read_report(save(tmp_path / "r.json", entry("a", perf=odd))).tests[0].perf["x.median"])


def test_a_report_cut_off_anywhere_is_called_truncated(tmp_path):
    whole = json.dumps(document(entry("é", perf=perf("h2d", [1.5e-9, 2.0]))), indent=1)
    causes = {refusal(tmp_path / "r.json", whole[:end]).rpartition(": ")[2] for end in range(1, len(whole))}
    assert causes == {"the report is truncated"}


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ("", "empty"),
        ("id,status\n", "not JSON"),
        (b"\x1f\x8b\x08\x00\x00", "not a text file"),
        ("[" * 100_000, "not a report"),
        ("[1]", "not a report of hva"),
        ('{"tests": []}', "not a report of hva"),
        (json.dumps(document(schema_version="next")), "schema_version is 'next'"),
        (json.dumps(document(schema_version="1.10")), "its schema is 1.10"),
        (json.dumps(document(schema_version="2.0", tests=7)), "its schema is 2.0"),
        (json.dumps(document(tests=None)), "not a report of hva"),
        (json.dumps(document(entry("a", "great"))), "$.tests[0].status"),
        (json.dumps(document(entry("a"), entry("a", "fail"))), "a twice"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_anything_else_is_refused_with_its_cause(tmp_path, data, cause):
    assert cause in refusal(tmp_path / "r.json", data)


NIC, GPU = Part("nic", "node1", "mlx5_0"), Part("gpu", "node1", "0000:1b:00.0")


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("node1", [Part("host", "node1")]),
        ("node1/mlx5_0:2", [Part("nic", "node1", "mlx5_0:2")]),
        ("node1/mlx5_0 <-> node2/mlx5_0", [NIC, Part("nic", "node2", "mlx5_0")]),
        ("node1/GPU 0000:1b:00.0 and node1/mlx5_0", [GPU, NIC]),
        ("node1/mlx5_0 + GPU 0000:1b:00.0", [NIC, GPU]),
        ("node1/GPU 0000:1b:00.0 -> GPU 1", [GPU, Part("gpu", "node1", "1")]),
        ("node1/NIC 0000:3b:00.0", [Part("card", "node1", "0000:3b:00.0")]),
        ("node1/ulimit -s", [Part("component", "node1", "ulimit -s")]),
        ("GPU 0", [Part("gpu", device="0")]),
        ("switch a and switch b", [Part("switch", device="a"), Part("switch", device="b")]),
        ("the fabric", [Part("fabric", device="the fabric")]),
        ("site/policy.csv:3", [Part("run", device="site/policy.csv:3")]),
    ],
)
def test_findings_that_were_saved_without_parts_get_them(tmp_path, text, parts):
    old = {"part": text, "cause": "x", "severity": "error", "evidence": "static", "summary": "", "remedy": ""}
    failed = entry("a", "fail") | {"results": [{"outcome": "fail", "findings": [old]}]}
    saved = document(failed, findings=[old], launch={"np": 2, "ppn": 1, "hosts": ["node1", "node2"]})
    (tmp_path / "old.json").write_text(json.dumps(saved))
    report = read_report(str(tmp_path / "old.json"))
    assert report.findings == report.tests[0].results[0].findings
    assert (report.findings[0].part, list(report.findings[0].parts)) == (text, parts)
