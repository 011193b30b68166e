"""The heat maps: every host of a fleet, and every pair of a host's GPUs."""

import re
from dataclasses import dataclass

from hva.measure.doubts import receipt_of
from hva.model.metric import Metric
from hva.model.report import Report
from hva.views.html.marks import Mark, Marks, hosts_of

_PAIR = re.compile(r"GPU (\d{1,3}) to GPU (\d{1,3})")
_HOSTS_IN_A_ROW = 40
_SLOWEST_HOSTS = 32


@dataclass(frozen=True)
class Cell:
    text: str = ""
    title: str = ""
    mark: Mark = ""
    # From 0 to 100, for a cell that holds a figure.
    heat: int | None = None


@dataclass(frozen=True)
class Grid:
    title: str
    legend: str
    columns: list[str]
    rows: list[tuple[str, list[Cell]]]


def fleet_grid(report: Report, marks: Marks) -> list[Grid]:
    hosts = hosts_of(report)
    if len(hosts) < 2:
        return []
    cells = [Cell("", ": ".join([host, *marks.devices_of(host)]), marks.of_host(host)) for host in hosts]
    rows = [(hosts[first], cells[first : first + _HOSTS_IN_A_ROW]) for first in range(0, len(hosts), _HOSTS_IN_A_ROW)]
    faulty = sum(cell.mark == "error" for cell in cells)
    legend = (
        "A cell is a host, and a row is named for its first. ✗ has a fault, ! a warning. Point at one for its name."
    )
    return [Grid(f"Fleet: {faulty} of {len(hosts)} hosts at fault", legend, [], rows)]


def bandwidth_grid(report: Report, marks: Marks) -> list[Grid]:
    """Of a fleet's slowest hosts."""
    rates = sweep.bandwidth if (sweep := report.fleet or report.sweep) else {}
    hosts = sorted((host for host in rates if rates[host]), key=lambda host: min(rates[host].values()))[:_SLOWEST_HOSTS]
    nics = list(dict.fromkeys(nic for host in hosts for nic in rates[host]))
    best = max((rate for each in rates.values() for rate in each.values()), default=0) or 1

    def cell(host: str, nic: str) -> Cell:
        rate = rates[host].get(nic)
        if rate is None:
            return Cell("none", f"{host}/{nic}", marks.of_nic(host, nic))
        return Cell(f"{rate:.3g}", f"{host}/{nic}", heat=round(100 * rate / best))

    rows = [(host, [cell(host, nic) for nic in nics]) for host in hosts]
    legend = "GB/s of each NIC in its slower direction, with its best partner. Fuller is faster."
    return [Grid(f"Bandwidth: the slowest {len(hosts)} of {len(rates)} hosts", legend, nics, rows)] if rows else []


def peer_grids(report: Report) -> list[Grid]:
    """Of each check's first rank that measured pairs."""
    grids = []
    for entry in report.tests:
        for result in entry.results:
            pairs: dict[tuple[int, int], Metric] = {}
            for metric in sorted(result.metrics, key=lambda metric: metric.size or 0):
                if metric.unit == "GB/s" and (match := _PAIR.fullmatch(receipt_of(metric).device)):
                    pairs[int(match[1]), int(match[2])] = metric
            if len(pairs) > 1:
                grids.append(_peer_grid(entry.id, pairs))
                break
    return grids


def _peer_grid(check_id: str, pairs: dict[tuple[int, int], Metric]) -> Grid:
    gpus = sorted({gpu for pair in pairs for gpu in pair})
    best = max(metric.median for metric in pairs.values()) or 1

    def cell(pair: tuple[int, int]) -> Cell:
        metric = pairs.get(pair)
        if metric is None:
            return Cell("" if pair[0] == pair[1] else "none")
        return Cell(f"{metric.median:.3g}", metric.label, heat=round(100 * metric.median / best))

    rows = [(f"GPU {source}", [cell((source, target)) for target in gpus]) for source in gpus]
    legend = "GB/s from each row's GPU to each column's. Fuller is faster."
    return Grid(f"Peer matrix: {check_id}", legend, [f"GPU {gpu}" for gpu in gpus], rows)
