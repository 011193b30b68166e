"""What `hva history` makes of the files that lie in a site's folders."""

import gzip
import json
import os

import msgspec
import pytest
from msgspec.structs import replace

from hva.cli.history import main
from hva.history import readers
from hva.model.errors import OutputError, UsageError
from hva.model.history import History
from support import reports as rocm
from support.histories import bad, fleet_of, measured, monday, named, port, week


@pytest.fixture
def folder(tmp_path):
    for n in range(2):
        (tmp_path / f"{n}.json").write_bytes(week(n, fleet_of(1), findings=(bad(port("n0")),)).to_json())
    return tmp_path


@pytest.fixture
def history(capfd):
    def read(*paths):
        assert main([*map(str, paths), "--json"]) == 0
        printed = capfd.readouterr()
        read.stderr = printed.err
        return msgspec.json.decode(printed.out, type=History)

    return read


def test_a_copy_counts_once_however_it_was_saved(folder, history):
    text = (folder / "0.json").read_text()
    (folder / "old").mkdir()
    (folder / "old/compact.json").write_text(json.dumps(json.loads(text)))
    (folder / "old/windows.json").write_text(text.replace("\n", "\r\n"), "utf-16")
    (folder / "old/packed.json.gz").write_bytes(gzip.compress(text.encode()))
    (folder / "latest").symlink_to("1.json")
    found = history(folder, folder / "old")
    assert (len(found.reports), len(found.copies), found.passed_over) == (2, 4, ())


def test_what_is_no_report_is_named_and_passed_over(folder, history):
    whole = (folder / "0.json").read_bytes()
    contents = {
        "cut.json": (whole[:500], "truncated"),
        "cut.json.gz": (gzip.compress(whole)[:-20], "cannot read it"),
        "empty.json": (b"", "empty"),
        "other.json": (b'{"a": 1}', "no `schema_version`"),
        "newer.json": (whole.replace(b'"1.3"', b'"9.0"'), "update hva"),
        "page.html": (b"<!doctype html>", "not a JSON object"),
        "begun.json": (week(3, {}, stopped="the run did not finish").to_json(), "lists no host"),
        "huge.json": (b"{", "at most 1 GiB"),
    }
    for name, (data, _) in contents.items():
        (folder / name).write_bytes(data)
    os.truncate(folder / "huge.json", 1 << 36)
    os.mkfifo(folder / "pipe")
    (folder / "loop").symlink_to("loop")
    (folder / "again").symlink_to(folder)
    found = history(folder)
    reasons = {name: why for name, (_, why) in contents.items()} | {"pipe": "a pipe", "loop": "cannot read it"}
    assert {each.path for each in found.passed_over} == {str(folder / name) for name in reasons}
    for each in found.passed_over:
        assert reasons[each.path.rpartition("/")[2]] in each.message
        assert each.message in history.stderr
    assert named(found.failing) == [("part", "n0/mlx5_0")]


def test_many_other_files_take_a_few_lines_and_hide_no_damaged_report(folder, history):
    for name in (*(f"{n}.log" for n in range(40)), "z.json"):
        (folder / name).write_text("text")
    assert len(history(folder).passed_over) == 41
    assert (history.stderr.count("\n"), "z.json" in history.stderr) == (11, True)


def test_no_report_and_a_missing_path_are_errors(folder):
    (folder / "empty").mkdir()
    with pytest.raises(UsageError, match="found no report"):
        main([str(folder / "empty")])
    with pytest.raises(UsageError, match="typo: there is no such file"):
        main([str(folder), str(folder / "typo")])


def test_the_page_replaces_an_earlier_page_and_never_a_report(folder):
    (folder / "link.html").symlink_to("1.json")
    for name in "0.json", "link.html":
        with pytest.raises(UsageError, match="would overwrite"):
            main([str(folder), "--html", str(folder / name)])
    assert [main([str(folder), "--html", str(folder / "page.html")]) for _ in range(2)] == [0, 0]
    with pytest.raises(OutputError):
        main([str(folder), "--html", str(folder / "missing/page.html")])


def test_reports_of_rocms_suite_are_dated_by_their_paths_or_else_their_files(tmp_path, history, capfd):
    for n in range(8):
        write = rocm.entry("write", perf=rocm.perf("bw", [40.0 if n < 4 else 30.0]))
        send = rocm.entry("send", "fail" if n in (1, 6) else "pass") | {"duration_ms": n}
        entries = (each | {"category": "verbs/datapath"} for each in (write, send))
        path = rocm.save(tmp_path / (f"{monday(n):%Y%m%d}.json" if n % 2 else f"{9 - n}.json"), *entries)
        os.utime(path, (0, 0 if n % 2 else monday(n).timestamp()))
    found = history(tmp_path)
    assert [each.dated_by for each in found.reports] == ["file", "name"] * 4
    assert named(found.failing) == named(found.slowing) == [("part", "node1/ionic_0")]
    assert found.slowing[0].since == monday(4)
    main([str(tmp_path)])
    assert "4 report(s) give no time, and are ordered by the date in their paths" in capfd.readouterr().out


def test_a_report_with_nulls_and_nan_goes_through_the_careful_reader(tmp_path, history):
    rocm.save(tmp_path / "a.json", rocm.entry("x", perf=rocm.perf("bw", [float("nan")]) | rocm.perf("ok", [2.0])))
    assert history(tmp_path).short_series == 1


@pytest.mark.parametrize("killed", [False, True])
def test_several_processes_read_what_one_does(folder, history, monkeypatch, killed):
    for n in range(2, 9):
        (folder / f"{n}.json").write_bytes(week(n, fleet_of(1), measured([48 * 0.9**n])).to_json())
    (folder / "5.log").write_text("text")
    alone, read, here, own = history(folder), readers.read_json_object, [], os.getpid()

    def noting(path):
        here.append(path)
        if killed and os.getpid() != own and path.endswith("7.json"):
            os._exit(1)
        return read(path)

    for name, value in {"_WORTH_PROCESSES": 0, "_BATCH": 0, "read_json_object": noting}.items():
        monkeypatch.setattr(readers, name, value)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})
    assert (history(folder), bool(here), len(alone.slowing)) == (alone, killed, 1)


def test_a_flat_key_that_is_no_number_costs_no_report(tmp_path, history):
    check = replace(measured([48]), perf={"write.median.64KiB": "n/a"})
    (tmp_path / "a.json").write_bytes(week(0, fleet_of(1), check).to_json())
    assert history(tmp_path).short_series == 1
