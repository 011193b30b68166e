"""Keeps the readings of a burn as they arrive, shows its progress, and holds its GPUs against each other."""

import time
from collections.abc import Callable

from msgspec.structs import replace

from hva.diagnose.burn import burn_findings
from hva.kit.burn.timeline import phase_at
from hva.measure.telemetry import Recorder
from hva.model.facts import RankSlot
from hva.model.result import Finding, Result
from hva.model.telemetry import Progress, Readings, Telemetry
from hva.runner.jobs import Runs
from hva.runner.state import Layout

# The report is saved this often during a burn, unless that would take more than the given share of the time.
_SAVE_EVERY_S, _SAVING_SHARE = 5.0, 0.02
_SHOW_EVERY_S = 0.9


class BurnMonitor:
    """`show` gets the progress. `save` is called now and then, since the launcher's host may be the one to die."""

    def __init__(self, layout: Layout, show: Callable[[Progress], None], save: Callable[[], None]) -> None:
        self._layout, self._show, self._save = layout, show, save
        self._recorder = Recorder(2 * len(layout.slots))
        self._next_show = self._next_save = 0.0
        self._judged = False

    def add(self, host: str, readings: Readings) -> None:
        self._recorder.add(self._layout.facts[host].name, readings)
        now, self._judged = time.monotonic(), False
        if readings.samples and now >= self._next_show:
            self._next_show, duration_s = now + _SHOW_EVERY_S, self._layout.settings.duration_s
            elapsed_s = min(readings.samples[0].time_s, duration_s)
            self._show(Progress(elapsed_s, duration_s, phase_at(elapsed_s, duration_s), self._recorder.latest()))
        if readings.samples and now >= self._next_save:
            self._save()
            self._next_save = now + max(_SAVE_EVERY_S, (time.monotonic() - now) / _SAVING_SHARE)

    def telemetry(self) -> Telemetry:
        return self._recorder.telemetry()

    def judged(self, runs: Runs) -> Runs:
        """Adds what the readings show to the result of each device's worker. An error fails that result."""
        results, self._judged = dict(runs.worst), True
        owners = {
            (self._layout.facts[slot.host].name, device): slot
            for slot, result in results.items()
            if result.outcome != "none"
            for device in (f"GPU {slot.placement.gpu}", *result.ports)
        }
        firsts: dict[str, RankSlot] = {host: slot for (host, _), slot in reversed(owners.items())}
        for host, device, found in burn_findings(self.telemetry(), self._layout.config):
            slot = owners.get((host, device)) or firsts.get(host)
            if slot:
                results[slot] = _with_finding(results[slot], found)
            else:
                self._judged = False
        return Runs(results, runs.count, runs.failed or any(each.outcome == "fail" for each in results.values()))

    def unjudged(self) -> list[Finding]:
        """Returns the findings that no result has, because the burn was cut short or their host was lost."""
        return [] if self._judged else [found for _, _, found in burn_findings(self.telemetry(), self._layout.config)]


def _with_finding(result: Result, found: Finding) -> Result:
    result = replace(result, findings=(*result.findings, found))
    if found.severity != "error" or result.outcome == "fail":
        return result
    reason = f"the telemetry shows that {found.summary}"
    return replace(result, outcome="fail", reason=reason, failed_by="comparison", explained_by="findings")
