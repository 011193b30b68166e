"""Runs a round's pairs side by side, and tells the sweep what each showed."""

from collections import Counter
from collections.abc import Mapping, Sequence

from hva.fleet.evidence import Pair, Port
from hva.fleet.place import rail_at
from hva.fleet.speed import Figure
from hva.fleet.sweep import Side, Sweep
from hva.launch.session import Session
from hva.measure.doubts import receipt_of
from hva.model.facts import RankSlot
from hva.model.fleet import DIRECTIONS, FLOW_ERRORS, GPU_ERRORS, GPU_MEMORY_CHECK, HOST_MEMORY_CHECK, Flow
from hva.model.messages import Job
from hva.model.result import Result
from hva.model.spec import CheckSpec
from hva.runner.execute import DeviceTally
from hva.runner.jobs import check_jobs
from hva.runner.state import Layout

Results = tuple[Result, Result]


class Meetings:
    def __init__(
        self,
        session: Session,
        layout: Layout,
        specs: Mapping[str, CheckSpec],
        slots: Mapping[Port, RankSlot],
        sweep: Sweep,
        tally: DeviceTally,
    ) -> None:
        self._tally = tally
        self._session, self._specs, self._slots, self._sweep = session, specs, slots, sweep
        # Each port's fastest pass, by check.
        self.passes: dict[str, dict[Port, Result]] = {HOST_MEMORY_CHECK: {}, GPU_MEMORY_CHECK: {}}
        # What a port said when it failed with a partner.
        self.reasons: dict[Pair, str] = {}
        rails = {port: rail_at(layout.facts[slot.host], slot) for port, slot in slots.items()}
        rates = Counter((port.rail, rail.port.gbps) for port, rail in rails.items() if rail)
        self._usual_gbps = dict(key for key, _ in reversed(rates.most_common()))

    def hold(self, pairs: Sequence[Pair]) -> None:
        with_gpus = {pair for pair in pairs if pair[0].rail == pair[1].rail and self._sweep.uses_gpus(pair)}
        checks = {pair: GPU_MEMORY_CHECK if pair in with_gpus else HOST_MEMORY_CHECK for pair in pairs}
        results = self._run(checks)
        # A GPU that crashes its rank, or can't be opened, leaves the path unjudged.
        unclear = [pair for pair in pairs if pair in with_gpus and "broken" in map(_flow, results[pair])]
        plain = self._run(dict.fromkeys(unclear, HOST_MEMORY_CHECK))
        for pair in filter(self._is_alive, pairs):
            if pair in plain:
                self._record(pair, HOST_MEMORY_CHECK, plain[pair], with_gpus=results[pair])
            else:
                self._record(pair, checks[pair], results[pair])
        self._sweep.lose({port.host for port, slot in self._slots.items() if slot.host in self._session.lost})

    def _run(self, checks: Mapping[Pair, str]) -> dict[Pair, Results]:
        """Under `--repeat`, a pair's first failure stands."""
        results: dict[Pair, Results] = {}
        pairs = list(checks)
        for _ in range(self._session.settings.repeat):
            done = self._session.run_groups([self._jobs(pair, checks[pair]) for pair in pairs])
            results |= {pair: (one.result, other.result) for pair, (one, other) in zip(pairs, done, strict=True)}
            pairs = [pair for pair in pairs if all(result.outcome == "pass" for result in results[pair])]
        for pair, both in results.items():
            self._tally.add({self._slots[port]: each for port, each in zip(pair, both, strict=True)}, paired=True)
        return results

    def _jobs(self, pair: Pair, check: str) -> list[Job]:
        return check_jobs(self._session, self._specs[check], [(self._slots[pair[0]], self._slots[pair[1]])])[0]

    def _is_alive(self, pair: Pair) -> bool:
        return not any(self._slots[port].host in self._session.lost for port in pair)

    def _record(self, pair: Pair, check: str, results: Results, with_gpus: Results | None = None) -> None:
        """`with_gpus` is how the pair's first try ended, if this is its second, in host memory alone."""
        path_works = all(_flow(result) == "works" for result in results)
        sides = []
        for role, (port, result) in enumerate(zip(pair, results, strict=True)):
            gpu_failed = GPU_ERRORS.get(result.error, ()) if check == GPU_MEMORY_CHECK and path_works else None
            said = result
            if with_gpus and path_works and _flow(with_gpus[role]) not in ("works", "untried"):
                gpu_failed, said = DIRECTIONS, with_gpus[role]
            if said.outcome != "pass":
                self.reasons[port, pair[1 - role]] = said.reason
            if result.outcome == "pass" and path_works:
                kept = self.passes[check].get(port, result)
                self.passes[check][port] = max(result, kept, key=lambda each: [m.median for m in each.metrics])
            sides.append(Side(_flow(result), gpu_failed, self._figure(port, check, result)))
        self._sweep.record(pair, (sides[0], sides[1]))

    def _figure(self, port: Port, check: str, result: Result) -> Figure | None:
        if not result.metrics:
            return None
        rate, receipt = result.metrics[0].median, receipt_of(result.metrics[0])
        if receipt.stand_in:
            return Figure(rate, None)
        # The rail's usual rate, and not the port's own: one that has trained down must meet those that haven't.
        kind = check, receipt.model, receipt.saturates, self._usual_gbps.get(port.rail)
        return Figure(rate, kind, receipt.link.rate if receipt.link and receipt.saturates else None)


def _flow(result: Result) -> Flow:
    if result.outcome == "pass" or result.error in GPU_ERRORS:
        return "works"
    return "untried" if result.failed_by == "partner" else FLOW_ERRORS.get(result.error, "broken")
