"""Which hosts and devices the report has something against."""

from typing import Literal

from hva.model.environment import GpuDevice
from hva.model.parts import Part, device_part
from hva.model.report import Report

Mark = Literal["", "warning", "error"]
_ORDER: tuple[Mark, ...] = ("", "warning", "error")


def hosts_of(report: Report) -> list[str]:
    """Those of a fleet include the ones that were lost before they had a rank."""
    launch = report.launch
    named = launch.hosts if report.fleet and launch.hosts != ("localhost",) else ()
    return list(dict.fromkeys([*named, *(node.host for node in report.nodes)]))


class Marks:
    """Findings name the part at fault. A failed check marks its devices only if no finding accounts for it."""

    def __init__(self, report: Report) -> None:
        self._marks: dict[str, dict[str, Mark]] = {host: {} for host in hosts_of(report)}
        hosts = {node.rank: node.host for node in report.nodes}
        only = next(iter(self._marks)) if len(self._marks) == 1 else ""
        for finding in report.findings:
            for part in finding.parts:
                self._add(part.host or only, part, finding.severity)
        explained = {name for each in report.findings if each.severity == "error" for name in each.checks}
        for entry in report.tests:
            for result in entry.results if entry.gate_fail and entry.id not in explained else ():
                if result.outcome == "fail" and result.failed_by != "partner":
                    for part in device_part(hosts.get(result.rank, ""), result.device).leaves:
                        self._add(part.host, part, "error")

    def of_host(self, host: str) -> Mark:
        return worst(*self._marks[host].values())

    def devices_of(self, host: str) -> list[str]:
        return [device for device in self._marks[host] if device]

    def of_nic(self, host: str, name: str) -> Mark:
        return self._marks.get(host, {}).get(name, "")

    def of_gpu(self, host: str, gpu: GpuDevice) -> Mark:
        names = (f"GPU {gpu.hip_ordinal}", f"GPU {gpu.bdf}", f"GPU {gpu.hip_ordinal} ({gpu.bdf})")
        return worst(*(self._marks[host].get(name, "") for name in names))

    def _add(self, host: str, part: Part, mark: Mark) -> None:
        if host in self._marks:
            device = part.nic_name or part.label
            self._marks[host][device] = worst(self._marks[host].get(device, ""), mark)


def worst(*marks: Mark) -> Mark:
    return max(marks, key=_ORDER.index, default="")
