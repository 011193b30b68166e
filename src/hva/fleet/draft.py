"""A fleet's report, as far as it is known."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from hva.diagnose.parts import either, pieces
from hva.diagnose.table import blames_the_machine, finding
from hva.fleet.odd_ones import odd_ones
from hva.fleet.seating import gpu_at, rail_at
from hva.gate.judge import undelivered
from hva.gate.plan import Step
from hva.gate.policy import Policy
from hva.model.environment import Environment
from hva.model.facts import RankSlot
from hva.model.fleet import PAIR_CHECKS, Fleet
from hva.model.hosts import fold_hosts
from hva.model.report import Entry, Report
from hva.model.result import Finding, Result
from hva.runner.draft import Draft
from hva.runner.policies import platform_keys
from hva.runner.steps import Runs

# An entry keeps this many passes that have nothing more to say.
_PLAIN_PASSES = 64
_UNEXPLAINED = "check-failed"
# The sweep judges these itself, because it knows whose partner was slow.
_JUDGED_BY_THE_SWEEP = ("slower-than-siblings", "slow-for-its-link")


@dataclass
class FleetDraft(Draft):
    fleet: Fleet = field(default_factory=Fleet)
    pairing = False

    def platform(self) -> Environment:
        """That of most hosts: the first may be the one that has lost its devices."""
        alike: dict[tuple[str, ...], list[Environment]] = {}
        for slot, environment in self.survey.environments().items():
            if slot.worker_index == 0:
                alike.setdefault(tuple(platform_keys(environment)), []).append(environment)
        return max(alike.values(), key=len)[0]

    def in_force(self, policy: Policy) -> Policy:
        unnamed = [name for name in PAIR_CHECKS if not policy.rows_for(name)]
        return super().in_force(policy.demanding(unnamed, "applies"))

    def untested(self, reason: str, what: str) -> None:
        self.fleet = replace(self.fleet, untested=self.fleet.untested | {reason: what})

    def with_parts(self, step: Step, runs: Runs) -> Runs:
        """Gives each failure that has none a finding, so that its part is listed and its host excluded."""
        results = dict(runs.worst)
        # A two-rank check fails here only for want of -n 2, which is no part's fault.
        for slot, decision in step.decisions.items() if step.spec.ranks == 1 else ():
            result = results.get(slot) or (undelivered(slot, decision) if decision.unmet_fails else None)
            if result and result.outcome in ("fail", "skip") and decision.check_class == "must_pass":
                facts = self.survey.facts[slot.host]
                errors = [each for each in result.findings if each.severity == "error"]
                named = any(host == facts.name for each in errors for host, _ in pieces(each.part))
                if not named and all(map(blames_the_machine, errors)):
                    present = {"gpu": facts.runtime.devices and gpu_at(facts, slot), "nic": rail_at(facts, slot)}
                    devices = [f"{facts.name}/{present[part]}" for part in step.spec.parts if present[part]]
                    part = either(devices) if devices and step.spec.scope != "host" else facts.name
                    unexplained = finding(_UNEXPLAINED, part, f"{step.spec.id}: {result.reason}", "observed")
                    results[slot] = replace(result, findings=(*result.findings, unexplained))
        return Runs(results, runs.count, runs.failed)

    def heading(self) -> Report:
        return replace(super().heading(), fleet=self.fleet)

    def report(self, stopped: str | None) -> Report:
        report = super().report(stopped)
        allowed = {entry.id for entry in report.tests if entry.status == "fail" and not entry.gate_fail}
        errors = filter(blames_the_machine, report.findings)
        bad = tuple(
            dict.fromkeys(each.part for each in errors if not (each.checks and allowed.issuperset(each.checks)))
        )
        hosts = {*(each.name for each in self.survey.facts.values()), *self.settings.hosts}
        return replace(
            report,
            fleet=replace(
                self.fleet,
                untested=self.fleet.untested | self._run_only_elsewhere(),
                bad_parts=bad,
                exclude=fold_hosts(host for part in bad for host, _ in pieces(part) if host in hosts),
                odd_ones=odd_ones(self.survey),
            ),
        )

    def _run_only_elsewhere(self) -> dict[str, str]:
        """A check's entry says that it was not covered, and not where. The sweep lists the pair checks itself."""
        counts: Counter[tuple[str, str]] = Counter()
        for step in self.plan.steps:
            if step.spec.id not in PAIR_CHECKS and (running := {slot.host for slot in step.slots}):
                idle = ((slot, each) for slot, each in step.decisions.items() if slot.host not in running)
                why = {slot.host: each.unmet.reason for slot, each in idle if each.unmet and not each.unmet_fails}
                counts.update(why.items())
        hosts: dict[str, list[str]] = {}
        for (host, reason), count in counts.items():
            hosts.setdefault(f"{count} check(s) that other hosts run: {reason}", []).append(host)
        return {reason: fold_hosts(names) for reason, names in hosts.items()}

    def _entry(self, step: Step, results: dict[RankSlot, Result]) -> Entry:
        entry = super()._entry(step, results)
        if entry.id in PAIR_CHECKS:
            entry = replace(entry, topology="two_node")
        plain = [
            n for n, each in enumerate(entry.results) if each.outcome == "pass" and not (each.metrics or each.findings)
        ]
        if not (dropped := set(plain[_PLAIN_PASSES:])) and self.settings.ranks <= _PLAIN_PASSES:
            return entry
        kept = tuple(each for n, each in enumerate(entry.results) if n not in dropped)
        ranks = dict.fromkeys(str(each.rank) for each in kept)
        return replace(entry, results=kept, reduced_from={rank: entry.reduced_from[rank] for rank in ranks})

    def _worth_telling(self, findings: Sequence[Finding]) -> Sequence[Finding]:
        return _without_echoes(findings)

    def _speed_findings(self, entries: list[Entry]) -> list[Finding]:
        return [
            each
            for each in super()._speed_findings(entries)
            if not (each.cause in _JUDGED_BY_THE_SWEEP and set(PAIR_CHECKS).issuperset(each.checks))
        ]


def _without_echoes(findings: Sequence[Finding]) -> list[Finding]:
    """A check that failed on a device which is known to be bad says nothing against its other device."""
    alone = [
        (named[0], each) for each in findings if each.severity == "error" and not (named := list(pieces(each.part)))[1:]
    ]
    bad, explained = {piece for piece, _ in alone}, {piece for piece, each in alone if each.cause != _UNEXPLAINED}

    def is_echo(each: Finding) -> bool:
        named = set(pieces(each.part))
        return each.cause == _UNEXPLAINED and any(piece[1] for piece in named & (bad if len(named) > 1 else explained))

    return [each for each in findings if not is_echo(each)]
