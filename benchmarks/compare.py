"""How the cost of `hva compare` grows with the hosts, once the reports are read."""

import time
from collections.abc import Iterator, Sequence

from benchmarks.timing import figure
from hva.measure.compare import compare
from hva.model.report import Report
from hva.views.blocks import render
from hva.views.comparison import against_baseline
from support.hosts_and_parts import check, found, gpu, host_of, nic_card, report, result

_FEW, _MANY = 128, 512
_CHECKS, _MEASURING = 20, 3


def figures() -> Iterator[str]:
    few, many = _seconds(_FEW), _seconds(_MANY)
    for what, seconds in many.items():
        yield figure(f"{_MANY} hosts, {what}", seconds, "s")
        yield figure(
            f"    a host's cost, against that among {_FEW}", seconds / few[what] * _FEW / _MANY, "x", at_most=2
        )


def _seconds(count: int) -> dict[str, float]:
    hosts, others = ([f"{name}{number:03}" for number in range(count)] for name in ("node", "other"))
    cases = {
        "in one report": ([_run(hosts, 0)], [_run(hosts, 1)]),
        "against other hosts": ([_run(others, 0)], [_run(hosts, 1)]),
        "in a report each": ([_run([host], 0) for host in hosts], [_run([host], 1) for host in hosts]),
    }
    seconds = {}
    for what, sides in cases.items():
        started = time.process_time()
        render(against_baseline(compare(*sides, 0.1), 0.1, show_all=False), "text")
        seconds[what] = time.process_time() - started
    return seconds


def _run(hosts: Sequence[str], week: int) -> Report:
    """Returns a week's report. Each host has another driver, finding and failing GPU than in the last."""
    slots = [(rank, number) for rank in range(len(hosts)) for number in (0, 1)]
    entries = [check(*(result("fail" if number == week else "pass", rank, f"GPU {number}") for rank, number in slots))]
    for index in range(1, _CHECKS):
        rate = 50 if index <= _MEASURING else None
        entries.append(
            check(*(result("pass", rank, f"GPU {number}", rate) for rank, number in slots), name=f"c{index}")
        )
    cards = [nic_card(number, counters={"symbol_error": week}) for number in range(8)]
    inventory = dict.fromkeys(hosts, host_of(*cards, versions={"driver": str(570 + week)}))
    return report(*entries, hosts=hosts, inventory=inventory, findings=tuple(found(gpu(host, week)) for host in hosts))
