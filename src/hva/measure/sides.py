"""The two sides of a comparison, host by host."""

from collections.abc import Sequence
from dataclasses import dataclass

from hva.measure.by_part import Parts
from hva.model.parts import Part
from hva.model.report import Report


@dataclass(frozen=True)
class Change:
    """Something other than a figure that differs between the sides."""

    subject: str
    before: str
    after: str
    regression: bool = False
    reason: str = ""
    # None for a change of the run as a whole.
    part: Part | None = None


class Side:
    """The reports on one side, from the oldest. They may be runs of the same hosts, or each of other hosts."""

    def __init__(self, reports: Sequence[Report]) -> None:
        self.runs = [Parts(report) for report in sorted(reports, key=lambda report: report.started or "")]
        # The last run of each host.
        self.latest = {host: run for run in self.runs for host in hosts_of(run)}


def hosts_of(run: Parts) -> list[str]:
    return list(run.hosts) or [run.host_of(0)]


class Sides:
    """A host is compared with its own earlier runs. One that has none is compared with the baselines' hosts."""

    def __init__(self, baselines: Sequence[Report], reports: Sequence[Report]) -> None:
        self.before, self.after = Side(baselines), Side(reports)
        self.common = {host for host in self.after.latest if host in self.before.latest}
        self.new = [host for host in self.after.latest if host not in self.common]
        # Baselines that have none of these hosts are a model for them, and their own hosts are not missed.
        self.absent = [host for host in self.before.latest if host not in self.common] if self.common else []

    @property
    def has_one_host(self) -> bool:
        return len(self.after.latest) == 1 and not self.absent
