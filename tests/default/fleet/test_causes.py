"""A sweep reads the counters around each round, and sends its bad ports through the ordinary diagnosis."""

from collections import Counter

import pytest

from hva.model.messages import JobResult
from hva.model.result import Result
from support.scripted_fleet import BAD, WHOLE, Scripted, errors, fabric

DEAD = {"transfer": "loses all", "other GID": "fails", "default class": "untried"}


def resends(port):
    return ["packet_seq_err"]


@pytest.mark.parametrize(
    ("seen", "cause"),
    [
        (DEAD, "path-dead"),
        (DEAD | {"other GID": "works"}, "gid-unreachable"),
        (DEAD | {"default class": "works"}, "traffic-class-dropped"),
        ({"transfer": "loses large"}, "path-mtu"),
        ({"transfer": "corrupts"}, "path-corrupts-data"),
        ({"retransmission": "loses many"}, "packet-loss"),
        ({"port": "down"}, "port-down"),
        ({"loopback": "fails"}, "nic-broken"),
        ({}, "port-fails-with-all"),
    ],
)
def test_a_bad_port_gets_the_cause_that_the_rules_find(sweep, seen, cause):
    report = sweep(*4 * [WHOLE], session=fabric(seen=seen))
    assert (errors(report), report.fleet.exclude) == ({(BAD, cause)}, "n1")


@pytest.mark.parametrize(
    ("seen", "found"), [(DEAD, ("n0/mlx5_1 and n1/mlx5_1", "path-dead")), ({"port": "down"}, (BAD, "port-down"))]
)
def test_of_two_hosts_only_the_diagnosis_can_single_out_a_port(sweep, seen, found):
    assert errors(sweep(WHOLE, WHOLE, session=fabric(seen=seen))) == {found}


@pytest.mark.parametrize("hosts", [2, 5])
def test_a_link_that_goes_down_is_named_alone(sweep, hosts):
    flaps = fabric(rises=lambda port: ["packet_seq_err", *["link_downed"] * (port == BAD)])
    assert errors(sweep(*hosts * [WHOLE], session=flaps)) == {(BAD, "link-flap")}


def test_every_lossy_port_is_named_however_many_there_are(sweep):
    bad = {f"n{host}/mlx5_{host % 2}" for host in range(0, 120, 3)}
    report = sweep(
        *120 * [WHOLE], session=fabric(bad, fails=False, rises=resends, seen={"retransmission": "loses many"})
    )
    assert errors(report) == {(port, "packet-loss") for port in bad}


def test_the_diagnoses_of_many_ports_run_side_by_side(sweep):
    bad = {f"n{host}/mlx5_0" for host in range(0, 70, 7)}
    sweep(*70 * [WHOLE], session=fabric(seen=DEAD))
    for_one = sweep.session.batches
    assert errors(sweep(*70 * [WHOLE], session=fabric(bad, seen=DEAD))) == {(port, "path-dead") for port in bad}
    assert sweep.session.batches < 2 * for_one


@pytest.mark.parametrize(
    ("bad", "seen", "warned"),
    [
        ([BAD], "works", []),
        ([BAD], "retransmits", [BAD]),
        ([f"n{host}/mlx5_{nic}" for host in range(8) for nic in (0, 1)], "retransmits", ["the fabric"]),
    ],
    ids=["another job's retransmissions", "slight loss", "a shared fabric"],
)
def test_retransmissions_that_are_few_or_not_ours_fail_nothing(sweep, bad, seen, warned):
    report = sweep(*8 * [WHOLE], session=fabric(bad, fails=False, rises=resends, seen={"retransmission": seen}))
    assert (report.verdict, [each.part for each in report.findings if each.cause == "packet-loss"]) == ("PASS", warned)


def test_loss_that_could_not_be_looked_for_is_listed(sweep):
    assert (
        sweep(WHOLE, WHOLE, session=Scripted).fleet.untested["packet loss: hva found no counter of it"]
        == "n[0-1]/mlx5_0,mlx5_1"
    )


def unreadable(session, failing):
    """Each host's reading number `failing` fails. The first is the run's, and the second precedes round 1."""

    class Unreadable(session):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.readings = Counter()

        def _read(self, job):
            self.readings[job.slot.host] += bool(job.task.ports)
            return JobResult(0, Result("fail")) if self.readings[job.slot.host] == failing else super()._read(job)

    return Unreadable


@pytest.mark.parametrize("failing", [1, 2, 3])
def test_a_reading_of_the_counters_that_fails_hides_no_loss(sweep, failing):
    lossy = fabric(fails=False, rises=resends, seen={"retransmission": "loses many"})
    report = sweep(*4 * [WHOLE], session=unreadable(lossy, failing))
    assert any(BAD in part and cause == "packet-loss" for part, cause in errors(report))


def test_ports_whose_last_reading_failed_are_listed(sweep):
    untested = sweep(WHOLE, WHOLE, session=unreadable(fabric(()), 3)).fleet.untested
    assert untested["packet loss: hva found no counter of it"] == "n[0-1]/mlx5_0,mlx5_1"
