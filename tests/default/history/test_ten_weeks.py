"""`hva history` over the reports of ten real `hva fleet` runs on made-up hosts."""

import json
from datetime import date, timedelta

import pytest

from support.cli import ROOT, Hva
from support.fleet import environment_for

A, B, C, D = (f"127.0.0.{number}" for number in range(1, 5))
FLEET = "fleet", "--checks", ROOT / "tests/support/weekly_fleet.py", "--filter", "pair_*", "--allow-busy"
DAYS = [date(2026, 3, 2) + timedelta(weeks=week) for week in range(10)]


@pytest.fixture(scope="module")
def weeks(tmp_path_factory):
    """B's second NIC fails in three weeks, GPU 1 goes from A to D, and GPU 4 loses 2% a week."""
    hva = Hva(tmp_path_factory.mktemp("weeks"))
    (hva.folder / "reports").mkdir()
    for week, day in enumerate(DAYS):
        gpus = {A: [0, 1], B: [2, 3], C: [4, 5], D: [6, 7]} | ({A: [0, 8], D: [1, 7]} if week >= 5 else {})
        environment = environment_for({f"{B}/mlx5_1": "mute"} if week in (2, 6, 7) else {})
        environment["HVA_TEST_WEEK"] = json.dumps({"week": week, "gpus": gpus, "speed": {4: 0.98**week}})
        run = hva(*FLEET, "--kind", "perf", "-hosts", "127.0.0.[1-4]", env=environment)
        assert run.code == (week in (2, 6, 7)), run
        dated = run.report | {"started": f"{day}T03:00:00Z"}
        # The names are in another order than the runs.
        hva.write(f"reports/run-{7 * week % 10}.json", json.dumps(dated, indent=2))
    return hva


def test_it_names_the_failing_nic_the_moved_gpu_and_the_slowing_one_and_nothing_else(weeks):
    run = weeks("history", "reports", "--json")
    assert (run.code, run.stderr) == (0, ""), run
    found = json.loads(run.stdout)
    (failing,), (slowing,), (move,) = found["failing"], found["slowing"], found["moves"]
    assert found["gathering"] == []
    assert [(part["host"], part["device"]) for part in failing["parts"]] == [(B, "mlx5_1")]
    assert [each["time"][:10] for each in failing["failures"]] == [str(DAYS[week]) for week in (2, 6, 7)]
    assert (move["part"]["id"], move["time"][:10]) == ("GPU-c0de000000000001", str(DAYS[5]))
    assert (move["before"], move["after"]) == (f"{A}/GPU 0000:0a:00.0", f"{D}/GPU 0000:04:00.0")
    assert [part["id"] for part in slowing["parts"]] == ["GPU-c0de000000000004"]
    assert (slowing["shape"], slowing["weekly_loss"]) == ("gradual", pytest.approx(0.02, abs=0.004))
    assert slowing["since"][:10] <= str(DAYS[3])


def test_the_text_and_the_page_say_the_same(weeks):
    run = weeks("history", "reports", "--html", "history.html")
    assert run.lines[-1] == "history: 1 failing repeatedly, 1 slower, 0 gathering errors, 1 moved", run
    assert f"{B}/mlx5_1: failed in 3 of 10 runs since {DAYS[2]}; passed the last 2" in run.lines
    page = (weeks.folder / "history.html").read_text()
    assert page.count("<article") == page.count("<svg") == 2
    assert "failed in 3 of 10 runs" in page
