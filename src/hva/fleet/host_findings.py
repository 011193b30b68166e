"""Words the findings of a search among hosts."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from hva.diagnose.blame import RANK_AT_FAULT
from hva.diagnose.causes import collective
from hva.diagnose.table import finding
from hva.fleet.group_tests import GroupTests, Results
from hva.fleet.host_trials import Hosts, Trial, Verdict
from hva.model.hosts import fold_hosts
from hva.model.parts import THE_FABRIC, Part, combination, one_of
from hva.model.result import Finding, Severity, distance_from_the_cause, is_secondary
from hva.model.spec import CheckSpec
from hva.runner.execute import Executor

# Beyond this many bad hosts, a finding names the host and no cause.
_DIAGNOSES = 16
# A larger group is too slow to experiment on, and too long to name host by host.
_FEW_HOSTS = 8


class HostFindings:
    """The findings of one check's search."""

    def __init__(self, executor: Executor, spec: CheckSpec, tests: GroupTests) -> None:
        self._executor, self._layout, self._spec, self._tests = executor, executor.state.layout, spec, tests

    def without_causes(self, verdict: Verdict) -> list[Finding]:
        return self._findings(verdict, {})

    def with_causes(self, verdict: Verdict) -> list[Finding]:
        """Diagnoses the smallest failure of each bad host, and the smallest that none accounts for."""
        trials = [
            *(proof[0] for proof in list(verdict.bad.values())[:_DIAGNOSES]),
            *filter(None, [verdict.unexplained]),
        ]
        lost = self._executor.session.lost
        groups = [each.hosts for each in trials if len(each.hosts) <= _FEW_HOSTS and lost.keys().isdisjoint(each.hosts)]
        # An experiment gets half of a check's limit.
        failures = [(self._tests.hurried(len(group), 2), self._tests.failures[group]) for group in groups]
        return self._findings(verdict, dict(zip(groups, self._executor.diagnosis.explain(failures), strict=True)))

    def of_no_pair(self, hosts: Sequence[str], results: Results) -> Finding:
        part = one_of(map(self._part, hosts)) if len(hosts) <= _FEW_HOSTS else THE_FABRIC
        seen = "they fail together" if len(hosts) == 2 else f"no two of {self._fold(hosts)} passed together"
        summary = f"{seen}, so no healthy partner can show which is at fault: {_reason(results)}"
        return self._finding("hosts-inseparable", part, summary)

    def _findings(self, verdict: Verdict, causes: Mapping[Hosts, Finding | None]) -> list[Finding]:
        findings = [self._of_bad(host, proof, causes.get(proof[0].hosts)) for host, proof in verdict.bad.items()]
        findings += [self._of_slow(host, proof) for host, proof in verdict.slow.items()]
        if trial := verdict.unexplained:
            findings += self._of_nobody(verdict, trial, causes.get(trial.hosts))
        return findings

    def _of_bad(self, host: str, proof: Sequence[Trial], cause: Finding | None) -> Finding:
        """Takes from the cause only what is about this host: its partner has been shown to be healthy."""
        part, size = self._part(host), len(proof[0].hosts)
        partners = self._fold([other for trial in proof for other in trial.partners_of(host)])
        summary = f"{self._spec.id} fails in {len(proof)} groups of {size} or more with it, and passes without it"
        if len(proof[-1].hosts) == 2:
            summary = f"{self._spec.id} fails with each of {partners}, which pass with other hosts"
        on_hosts = [each for each in cause.parts if each.host] if cause else []
        own = [each for each in on_hosts if each.host == part.host]
        if cause is None or (on_hosts and not own):
            reason = _reason(self._tests.failures[proof[0].hosts])
            return self._finding("host-fails-collectives", part, f"{summary}: {reason}")
        if own and own == on_hosts:
            explained = replace(cause, evidence="observed") if cause.cause == RANK_AT_FAULT else cause
        else:
            # A layer keeps its name, so that this is one finding with that of the host's own collectives.
            layers = [each.device for each in cause.parts if each.kind == "fabric" and each != THE_FABRIC]
            own = own or [Part("component", part.host, name) for name in layers] or [part]
            explained = replace(cause, part=str(combination(own)), parts=tuple(own))
        return replace(explained, summary=f"{cause.summary}; {summary}", checks=(self._spec.id,))

    def _of_slow(self, host: str, proof: Sequence[Trial]) -> Finding:
        best = max(proof, key=lambda trial: trial.outcome.rate or 0)
        partners = self._fold([other for trial in proof for other in trial.partners_of(host)])
        summary = f"its bus bandwidth with each of {partners} is at most {best.outcome.rate:.4g} GB/s, "
        summary += f"against {best.slower_than:.4g} in other pairs of hosts"
        severity: Severity = "error" if self._layout.settings.gate_perf else "warning"
        return self._finding("host-slows-collectives", self._part(host), summary, severity)

    def _of_nobody(self, verdict: Verdict, trial: Trial, cause: Finding | None) -> list[Finding]:
        """Words a failure that convicts no host. Its cause keeps its part only if a primitive has shown it."""
        results = self._tests.failures[trial.hosts]
        if not verdict.passed:
            found = self.of_no_pair(verdict.undecided, results)
        elif verdict.undecided:
            summary = f"{self._fold(trial.hosts)} failed together, and no one host accounts for it; "
            summary += f"the rest pass without {self._fold(verdict.undecided)}: {_reason(results)}"
            found = self._finding("collective-fails-between-hosts", THE_FABRIC, summary)
        else:
            summary = f"{self._fold(trial.hosts)} failed together, and passed later: {_reason(results)}"
            found = self._finding("collective-intermittent", THE_FABRIC, summary)
        if cause is None or cause.cause == RANK_AT_FAULT:
            return [found]
        cause = replace(cause, checks=(self._spec.id,))
        if cause.cause not in (each.code for each in collective.CAUSES):
            return [cause, found]
        if any(part.host for part in cause.parts):
            # A layer or the library keeps its name, and loses the host on which it happened to be tried.
            shared = Part("fabric", device=cause.parts[0].device) if cause.parts[0].kind == "component" else THE_FABRIC
            cause = replace(cause, part=str(shared), parts=(shared,))
        # A layer that fails in every pair is all there is to say.
        return [cause, found] if verdict.passed else [cause]

    def _finding(self, code: str, part: Part, summary: str, severity: Severity = "error") -> Finding:
        return replace(finding(code, part, summary, "observed", severity=severity), checks=(self._spec.id,))

    def _part(self, host: str) -> Part:
        return Part("host", self._layout.facts[host].name)

    def _fold(self, hosts: Sequence[str]) -> str:
        return fold_hosts(self._layout.facts[host].name for host in hosts)


def _reason(results: Results) -> str:
    failures = (result for result in results.values() if result.outcome == "fail")
    return min(failures, key=lambda each: (is_secondary(each), distance_from_the_cause(each))).reason
