"""Which findings a waiver covers, and which failed checks it lets pass. The results are made up."""

import dataclasses
from datetime import date, datetime, timedelta

import pytest
from msgspec.structs import replace

from hva.diagnose.table import causes_by_code, finding
from hva.gate.policy import parse_policy
from hva.gate.waivers import Waivers, refuse_bad_causes
from hva.model.errors import UsageError
from hva.model.facts import GpuRuntime, HostFacts, RankSlot
from hva.model.inventory import Card, HostInventory
from hva.model.parts import Part, combination, path_between
from hva.model.result import Result
from hva.model.settings import Config, Settings, Waiver
from hva.model.spec import CheckSpec, Unmet
from hva.runner import jobs
from hva.runner.jobs import Runs
from hva.runner.report import make_report
from hva.runner.state import Layout, Remarks
from hva.views.console import detail, headline
from support.states import planned, with_runs

LAST_DAY = date(2027, 3, 31)
BAD, OTHER, FAR = Part("nic", "n0", "mlx5_3"), Part("nic", "n0", "mlx5_4"), Part("nic", "n1", "mlx5_3")
ON_A_PORT = CheckSpec(id="c", category="verbs/x", parts=("nic",), uses=("nic",))
ON_ALL_PORTS, OF_A_PAIR = replace(ON_A_PORT, scope="host"), replace(ON_A_PORT, group="pair")
PASS, PARTNER = Result("pass"), Result("fail", "the other rank failed", failed_by="partner")


def waiver(part="n0/mlx5_3", cause="nic-broken", until=LAST_DAY):
    return Waiver(cause=cause, part=part, reason="RMA 4711", until=until)


def broken(part=BAD, cause="nic-broken", **more):
    return finding(cause, part, f"{part} is broken", **more)


def failed(*findings, explained_by="diagnosis", **more):
    more = {"failed_by": "comparison", "duration_ms": 1} | more
    return Result("fail", "a write was lost", findings=findings, explained_by=explained_by, **more)


def report_of(*results, spec=ON_A_PORT, waivers=None, day=LAST_DAY, rows=None, of_the_run=(), unmet=None, **flags):
    """Each result is that of a host of its own."""
    hosts = {f"n{n}": HostFacts(name=f"n{n}", runtime=GpuRuntime(backend="hip")) for n in range(len(results))}
    slots = [RankSlot(rank=rank, host=host, worker_index=0) for rank, host in enumerate(hosts)]
    config = Config(waivers=(waiver(),) if waivers is None else tuple(waivers))
    layout = Layout(Settings(hosts=tuple(hosts), ranks=len(slots), config=config, **flags), hosts, slots)
    state = planned(layout, [spec], rows and parse_policy(rows.encode(), "p"), unmet and {("c", slots[0]): unmet})
    late = datetime(day.year, day.month, day.day, 23, 59).timestamp()
    state = dataclasses.replace(state, started=late, remarks=Remarks(of_the_run))
    given = {slot: replace(each, rank=slot.rank) for slot, each in zip(slots, results, strict=True) if each}
    return make_report(with_runs(state, Runs(given, 1, 1)), None)


def test_a_waived_finding_stays_in_the_report_and_gates_again_the_day_after():
    report = report_of(failed(broken()))
    [entry], [found] = report.tests, report.findings
    assert headline(report) == "ACCEPTANCE: PASS — 1 finding(s) waived"
    assert (entry.status, entry.gate_fail, entry.waived, report.summary.failed) == ("fail", False, True, 1)
    assert entry.note == "nic-broken on n0/mlx5_3 is waived until 2027-03-31: RMA 4711: a write was lost"
    assert detail(entry, 1).count("a write was lost") == 1
    assert (found.severity, found.waived, found.checks, report.idle_waivers) == ("warning", True, ("c",), ())

    report = report_of(failed(broken()), day=LAST_DAY + timedelta(1))
    [entry], [found] = report.tests, report.findings
    assert (entry.gate_fail, entry.waived, found.severity, found.waived) == (True, False, "error", False)
    assert headline(report).endswith("bad part: n0/mlx5_3; the waiver for n0/mlx5_3 ran out after 2027-03-31")


@pytest.mark.parametrize(
    ("spec", "results"),
    [
        (ON_A_PORT, [failed(broken()), PASS]),
        (ON_A_PORT, [failed(broken(replace(BAD, device="mlx5_3:2")))]),
        (ON_A_PORT, [failed(broken(), synth="timeout", failed_by=None)]),
        (ON_A_PORT, [failed(broken(), rerun=PASS)]),
        (ON_ALL_PORTS, [failed(broken(), failed_ports=("mlx5_3",))]),
        (ON_ALL_PORTS, [failed(broken(), broken(OTHER, severity="warning"), explained_by="findings")]),
        (OF_A_PAIR, [failed(broken()), PARTNER]),
        (OF_A_PAIR, [failed(broken()), Result("fail", "timeout", synth="timeout", call="a wait for the other rank")]),
    ],
)
def test_a_check_that_failed_only_through_the_waived_finding_passes_the_gate(spec, results):
    report = report_of(*results, spec=spec)
    assert (report.verdict, [entry.waived for entry in report.tests]) == ("PASS", [True])


CRASH = Result("fail", "SIGSEGV", synth="crash")
UNWAIVED = {
    "another cause": (ON_A_PORT, [failed(broken(cause="link-flap"))]),
    "another NIC": (ON_A_PORT, [failed(broken(OTHER))]),
    "a NIC with a longer name": (ON_A_PORT, [failed(broken(replace(BAD, device="mlx5_30")))]),
    "another host too": (ON_A_PORT, [failed(broken()), failed(broken(FAR))]),
    "a path to it": (OF_A_PAIR, [failed(broken(path_between(BAD, FAR))), PARTNER]),
    "it and another": (ON_A_PORT, [failed(broken(combination([BAD, OTHER])))]),
    "no cause": (ON_A_PORT, [failed(broken()), failed(explained_by="")]),
    "a skip elsewhere": (ON_A_PORT, [failed(broken()), Result("skip", "no")]),
    "no result elsewhere": (ON_A_PORT, [failed(broken()), None]),
    "a crash": (ON_A_PORT, [failed(broken(), synth="crash")]),
    "a crash in the second run": (ON_A_PORT, [failed(broken(), rerun=CRASH)]),
    "a process that won't die": (ON_A_PORT, [failed(broken(), synth="timeout", unkillable=True)]),
    "a bug in the check": (ON_A_PORT, [failed(broken(), failed_by="exception")]),
    "an assertion beside it": (ON_A_PORT, [failed(broken(), explained_by="")]),
    "a second finding": (ON_ALL_PORTS, [failed(broken(), broken(OTHER), explained_by="findings")]),
    "a second port": (ON_ALL_PORTS, [failed(broken(), failed_ports=("mlx5_3", "mlx5_4"))]),
    "a second port in the second run": (
        ON_ALL_PORTS,
        [failed(broken(), failed_ports=("mlx5_3",), rerun=failed(failed_ports=("mlx5_3", "mlx5_4")))],
    ),
    "a second finding in the second run": (
        ON_ALL_PORTS,
        [failed(broken(), explained_by="findings", rerun=failed(broken(OTHER), explained_by="findings"))],
    ),
    "the other ports were never tried": (ON_ALL_PORTS, [failed(broken(), symptom="blocked")]),
    "a partner's own failure": (OF_A_PAIR, [failed(broken()), failed(explained_by="")]),
    "a partner's crash": (OF_A_PAIR, [failed(broken()), replace(PARTNER, synth="crash")]),
    "a lost partner in another group": (
        replace(ON_A_PORT, group="host"),
        [failed(broken(), explained_by="findings"), PARTNER],
    ),
}


@pytest.mark.parametrize("case", UNWAIVED)
def test_anything_more_still_fails_the_check(case):
    spec, results = UNWAIVED[case]
    report = report_of(*results, spec=spec)
    assert (report.verdict, [(entry.id, entry.gate_fail) for entry in report.tests]) == ("FAIL", [("c", True)])


def test_a_second_bad_port_is_named_in_place_of_the_waived_one():
    report = report_of(failed(broken(), failed_ports=("mlx5_3", "mlx5_4")), spec=ON_ALL_PORTS)
    assert report.verdict_reason == "1 test(s) failed the gate; bad part: n0/mlx5_4"
    assert report.tests[0].reason == "not waived, because mlx5_4 failed too: a write was lost"
    [entry] = report_of(failed(broken(), broken(OTHER), explained_by="findings"), spec=ON_ALL_PORTS).tests
    assert entry.reason == "n0/mlx5_4: n0/mlx5_4 is broken"


def test_a_repeated_check_is_waived_only_if_each_run_failed_alike():
    first = failed(broken(), explained_by="findings")
    assert report_of(jobs._worse(first, first)).verdict == "PASS"
    assert report_of(jobs._worse(first, CRASH)).verdict == "FAIL"
    assert report_of(jobs._worse(first, failed(explained_by=""))).verdict == "FAIL"


def test_a_waiver_hides_nothing_of_strict_or_of_a_known_failure():
    results = failed(broken()), Result("na", "it needs root")
    assert [report_of(*results, strict=strict).verdict for strict in (False, True)] == ["PASS", "FAIL"]
    assert report_of(failed(broken()), PASS, rows="c,KNOWN_FAILURE,,pass").verdict == "FAIL"


def test_a_run_in_which_the_waived_fault_let_no_check_start_is_no_pass():
    report = report_of(failed(broken(), duration_ms=0), unmet=Unmet("broken", "it is down"))
    assert report.verdict_reason == "no check ran: a write was lost"
    assert [entry.id for entry in report.tests if entry.gate_fail] == ["hva_verdict"]


def test_a_finding_that_no_check_met_is_waived_too():
    assert report_of(PASS, of_the_run=[broken()]).verdict == "PASS"
    assert report_of(PASS, of_the_run=[broken(), broken(cause="link-flap")]).verdict == "FAIL"


def test_a_waiver_that_matched_nothing_is_noted_where_its_host_took_part():
    waivers = [
        waiver(),
        waiver("n0/mlx5_4", "link-flap"),
        waiver("n9/mlx5_3"),
        waiver("n0/x", "nic-slow", until=date(2026, 1, 1)),
    ]
    assert report_of(failed(broken(OTHER)), waivers=waivers).idle_waivers == (
        "the waiver of nic-slow on n0/x matched no finding; it ran out after 2026-01-01",
        "the waiver of nic-broken on n0/mlx5_3 matched no finding; there is nic-broken on n0/mlx5_4",
        "the waiver of link-flap on n0/mlx5_4 matched no finding; there is nic-broken on n0/mlx5_4",
    )


@pytest.mark.parametrize("name", ["n0:mlx5_3", "n0 mlx5_3", "n0.example.com/mlx5_3"])
def test_a_part_in_another_form_is_told_the_right_one(name):
    [note] = report_of(failed(broken()), waivers=[waiver(name)]).idle_waivers
    assert note.endswith("; there is nic-broken on n0/mlx5_3")


def is_waived(found, *waivers, others=()):
    card = Card(kind="nic", device="mlx5_3", bdf="0000:3b:00.0", id="a088:c203:0000:0003", serial="MT2243X1")
    hosts = {"n0": HostInventory(cards=(card,))} | dict.fromkeys(("n2.a", "n3.a", "n3.b"), HostInventory())
    return Waivers(waivers, LAST_DAY, hosts, [found, *others]).applied(found).waived


@pytest.mark.parametrize(
    ("names", "part", "waived"),
    [
        (["N0/MLX5_3"], BAD, True),
        (["GUID a088:c203:0000:0003"], BAD, True),
        (["0xa088c20300000003"], BAD, True),
        (["GUID a0:88:c2:03:00:00:00:03"], BAD, True),
        (["n0 / mlx5_3"], BAD, True),
        (["n0/NIC 0000:3b:00.0"], BAD, True),
        (["n0/3b:00.0"], BAD, True),
        (["n0/3b:00.1"], BAD, False),
        (["n0/GPU 18:00.0"], Part("gpu", "n0", "0000:18:00.0"), True),
        (["n0/GPU 00000000:18:00.0"], Part("gpu", "n0", "0000:18:00.0"), True),
        (["n0/GPU 18:00.0"], Part("gpu", "n0", "0001:18:00.0"), False),
        (["MT2243X1"], replace(BAD, device="mlx5_3:2"), True),
        (["serial MT2243X1"], FAR, False),
        (["n2/mlx5_3"], replace(BAD, host="n2.a"), True),
        (["n3/mlx5_3"], replace(BAD, host="n3.a"), False),
        (["n0"], BAD, False),
        (["n0"], Part("host", "n0"), True),
        (["n0/mlx5_3:1"], replace(BAD, device="mlx5_3:2"), False),
        (["n0/GPU 0000:18:00.0"], Part("gpu", "n0", "0000:18:00.0"), True),
        (["n0/mlx5_3 <-> n1/mlx5_3"], path_between(BAD, FAR), True),
        (["n0/mlx5_3", "n1/mlx5_3"], path_between(BAD, FAR), True),
    ],
)
def test_how_a_part_is_named(names, part, waived):
    assert is_waived(broken(part), *map(waiver, names)) == waived


def test_of_two_waivers_for_one_finding_the_later_counts():
    assert is_waived(broken(), waiver(), waiver(until=date(2020, 1, 1)), waiver("MT2243X1", until=date(2020, 1, 1)))


@pytest.mark.parametrize(
    ("lacking", "of_the_count", "down", "waived"),
    [
        (1, True, 0, True),
        (2, True, 0, False),
        (1, False, 1, True),
        (2, True, 1, False),
        (2, False, 2, True),
        (None, True, 1, False),
    ],
)
def test_a_count_is_waived_for_no_more_devices_than_have_a_waiver(lacking, of_the_count, down, waived):
    count = broken(Part("component", "n0", "NICs"), "fewer-than-expected", lacking=lacking)
    waivers = [waiver(str(part), "port-down") for part in (BAD, OTHER, FAR)]
    waivers += [waiver("n0/NICs", "fewer-than-expected")] * of_the_count
    others = [broken(part, "port-down") for part in (FAR, BAD, OTHER)[: 1 + down]]
    assert is_waived(count, *waivers, others=others) == waived


@pytest.mark.parametrize(("lacking", "waived"), [(1, True), (2, False)])
@pytest.mark.parametrize("parts", [[Part("host", "n0")], [Part("gpu", "n0", bdf) for bdf in ("18:00.0", "19:00.0")]])
def test_findings_that_stand_for_an_absent_nic_excuse_one_port_of_a_count(parts, lacking, waived):
    count = broken(Part("component", "n0", "NICs"), "fewer-than-expected", lacking=lacking)
    others = [broken(part, "nic-missing", lacking=1) for part in parts]
    assert is_waived(count, *(waiver(str(part), "nic-missing") for part in parts), others=others) == waived


@pytest.mark.parametrize(
    ("cause", "message"),
    [
        ("port-dwn", "there is no cause 'port-dwn'; did you mean port-down"),
        ("unknown", "any fault may be behind it"),
        ("check-failed", "any fault may be behind it"),
        ("host-lost", "could not do its work"),
        ("not-burnt", "could not do its work"),
    ],
)
def test_a_cause_that_cannot_be_waived_is_refused(cause, message):
    with pytest.raises(UsageError, match=message):
        refuse_bad_causes([waiver(cause=cause)], causes_by_code())


@pytest.mark.parametrize(
    ("result", "more", "note"),
    [
        (None, {"unmet": Unmet("broken", "no driver")}, "it could not start: no driver"),
        (Result("na", "it needs root"), {"strict": True}, "not covered, under --strict: it needs root"),
        (Result("fail", "n0 was lost", synth="missing"), {}, "no result from rank 0: n0 was lost"),
    ],
)
def test_a_note_has_the_cause_and_a_row_says_it_once(result, more, note):
    [entry] = report_of(result, waivers=(), **more).tests
    assert (entry.note, detail(entry, 1).count(entry.reason)) == (note, 1)


@pytest.mark.parametrize(
    ("result", "of_the_run", "reason"),
    [
        (PASS, [broken()], "n0/mlx5_3: n0/mlx5_3 is broken [nic-broken on n0/mlx5_3]"),
        (Result("na", "it needs root"), [], "no check ran: it needs root"),
    ],
)
def test_a_failed_run_has_a_row_that_fails_the_gate(result, of_the_run, reason):
    report = report_of(result, waivers=(), of_the_run=of_the_run)
    check, row = report.tests
    assert (row.id, row.status, row.gate_fail, row.note, row.reason) == ("hva_verdict", "fail", True, None, reason)
    assert (report.summary.failed, report.checks) == (1, (check,))
    assert reason.startswith(report.verdict_reason)
