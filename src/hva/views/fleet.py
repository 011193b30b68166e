"""The closing lines of a fleet's sweep and collectives."""

from collections.abc import Iterator

from hva.model.fleet import Cluster
from hva.model.report import Report
from hva.model.result import Finding
from hva.views.blocks import Table


def fleet_lines(report: Report) -> Iterator[tuple[str, str]]:
    """Yields the label and the text of each line on the report's hosts. The last are the lists for a scheduler."""
    yield from _sweep_lines(report)
    if report.cluster:
        yield from _cluster_lines(report.cluster, stopped=bool(report.stopped))
    if exclude := (lists := report.cluster or report.fleet) and lists.exclude:
        yield "for Slurm", f"--exclude={exclude}"
    if report.cluster and report.cluster.nodelist:
        yield "for Slurm", f"--nodelist={report.cluster.nodelist}"


def _cluster_lines(cluster: Cluster, *, stopped: bool) -> Iterator[tuple[str, str]]:
    yield "collectives", f"{cluster.hosts} hosts in {cluster.rounds} round(s)"
    lists = {"fails them": cluster.bad, "slows them": cluster.slow, "undecided": cluster.undecided}
    yield from ((label, hosts) for label, hosts in lists.items() if hosts)
    yield "passed together", "unknown, since the run was stopped" if stopped else cluster.passed or "no two hosts"


def _sweep_lines(report: Report) -> Iterator[tuple[str, str]]:
    if (fleet := report.fleet or report.sweep) is None:
        return
    yield (
        "fleet" if report.fleet else "sweep",
        f"{fleet.hosts} host(s); {fleet.ports} port(s) met in {fleet.pairs} pair(s) and {fleet.rounds} round(s), "
        f"{fleet.gpu_ports} with GPU memory too",
    )
    if rates := sorted(rate for nics in fleet.bandwidth.values() for rate in nics.values()):
        yield "GB/s of a port", f"median {rates[len(rates) // 2]:.4g}, min {rates[0]:.4g}, max {rates[-1]:.4g}"
    for odd in report.fleet.odd_ones if report.fleet else ():
        yield "odd one out", f"{odd.hosts}: {odd.what} is {odd.value}, and on most {odd.usual}"
    for reason, parts in fleet.untested.items():
        yield "not tested", f"{parts}: {reason}"
    for part in report.fleet.bad_parts if report.fleet else ():
        yield "bad part", part


def fleet_table(report: Report) -> Table:
    return Table("the fleet", ("what", "which"), list(fleet_lines(report)))


def with_serials(finding: Finding) -> str:
    """Returns what was seen, with the devices' serial numbers and the finding's waiver."""
    serials = f" ({'; '.join(finding.serials)})" if finding.serials else ""
    return finding.summary + serials + (f"; {finding.waiver}" if finding.waiver else "")
