"""Sweeps of made-up fleets."""

import json
import os

from hva.fleet.matrix import Port
from hva.fleet.planner import PairSchedule, Side
from support.cli import ROOT

# `hva fleet` on the hosts of made_up_fleet.py, each with two GPUs and two NICs.
MADE_UP = "fleet", "--checks", ROOT / "tests/support/made_up_fleet.py", "--filter", "pair_*", "--allow-busy"


def environment_for(trouble):
    path = os.pathsep.join(filter(None, (str(ROOT / "tests"), os.environ.get("PYTHONPATH"))))
    return {"PYTHONPATH": path, "HVA_TEST_FLEET": json.dumps(trouble)}


def errors_of(run):
    return {(each["part"], each["cause"]) for each in run.report["findings"] if each["severity"] == "error"}


def ports_of(hosts, rails=1, leaf=0):
    """`leaf` hosts are behind each switch; with 0 the switches are unknown."""
    return [
        Port(f"n{host}", f"nic{rail}", f"nic{rail}", f"leaf{host // leaf}" if leaf else "", str(rail))
        for host in range(hosts)
        for rail in range(rails)
    ]


def swept(ports, side, *, cross_rail=False, after_round=lambda schedule, pairs: None, **options):
    """`side(port, partner)` is what a port does in a pair test: a Side, or only its flow."""
    schedule = PairSchedule(ports, **options)

    def run(rounds):
        for pairs in rounds:
            assert len({port for pair in pairs for port in pair}) == 2 * len(pairs)
            for pair in pairs:
                sides = side(*pair), side(*pair[::-1])
                schedule.record(pair, tuple(each if isinstance(each, Side) else Side(each, ()) for each in sides))
            after_round(schedule, pairs)

    run(schedule.rounds())
    run(schedule.cross_rail_rounds([{port.rail for port in ports}]) if cross_rail else ())
    return schedule
