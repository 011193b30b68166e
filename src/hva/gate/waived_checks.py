"""Decides which failed checks a waiver lets pass the gate. Each failure must be accounted for; any doubt fails."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.gate.plan import Step
from hva.gate.waivers import Waivers
from hva.model.fleet import PAIR_CHECKS, PAIR_KINDS, Cluster
from hva.model.parts import Part, combination
from hva.model.report import Entry
from hva.model.result import Finding, Result, is_secondary
from hva.model.spec import CheckSpec


@dataclass(frozen=True)
class WaivedChecks:
    waivers: Waivers
    # By rank.
    hosts: Mapping[int, str]
    strict: bool = False
    # The findings of the sweep and of the search among hosts, which no result has.
    of_the_run: Sequence[Finding] = ()
    cluster: Cluster | None = None

    def applied(self, step: Step, entry: Entry) -> Entry:
        """Returns the entry with its waived results marked. It no longer fails the gate if no other is left."""
        if not entry.gate_fail:
            return entry
        spec, shared = step.spec, self._shared_findings(step.spec)
        results = [self._judged(spec, each, bool(shared)) if each.outcome == "fail" else each for each in entry.results]
        results = self._with_partners(spec, results)
        if results == list(entry.results):
            return entry
        entry = replace(entry, results=tuple(results))
        bad = ("fail", "skip", "na") if self.strict else ("fail", "skip")
        if left := [each for each in results if each.outcome in bad and not each.waived]:
            # Its reason and its note may have been those of a waived failure.
            first = min(left, key=is_secondary)
            return entry if entry.flagged else replace(entry, reason=first.reason, note=None)
        if any(each.check_class == "known_failure" for each in step.decisions.values()):
            return entry
        if spec.id in (kind.host_memory for kind in PAIR_KINDS) and not any(each.outcome == "pass" for each in results):
            return replace(entry, note=f"not waived, because no data crossed between any two ports: {entry.reason}")
        first_waived = next(
            each for each in (*(one for each in results for one in each.findings), *shared) if each.waived
        )
        note = f"{first_waived.cause} on {first_waived.part} is {first_waived.waiver}"
        return replace(entry, gate_fail=False, waived=True, note=": ".join(filter(None, (note, entry.reason))))

    def _shared_findings(self, spec: CheckSpec) -> list[Finding]:
        """Returns the findings that account for all failures of a sweep or a search, if each of them is waived."""
        if spec.id in PAIR_CHECKS and spec.group == "scheduled":
            # A host that is blamed as a whole may have ports of both kinds.
            checks = set(next(both for both in zip(*PAIR_KINDS, strict=True) if spec.id in both))
        elif "collective" in spec.uses and self.cluster and self.cluster.passed and not self.cluster.undecided:
            checks = {spec.id} if spec.group in ("all", "scheduled") else set()
        else:
            return []
        errors = [each for each in self.of_the_run if each.severity == "error" and checks.intersection(each.checks)]
        marked = list(map(self.waivers.applied, errors))
        return marked if all(each.waived for each in marked) else []

    def _judged(self, spec: CheckSpec, result: Result, searched: bool) -> Result:
        """Marks a failure's findings, and the failure itself if they are all there is to it."""
        marked = [self.waivers.applied(each) for each in result.findings]
        findings = tuple(new if new.waived else old for old, new in zip(result.findings, marked, strict=True))
        waived, errors = [each for each in findings if each.waived], _errors(findings)
        if not waived:
            took_part = result.group is not None if "collective" in spec.uses else result.failed_by == "comparison"
            return replace(result, waived=True) if searched and took_part and not (errors or _died(result)) else result
        result = replace(result, findings=findings)
        if errors:
            by_findings = result.explained_by == "findings"
            return replace(result, reason=f"{errors[0].part}: {errors[0].summary}") if by_findings else result
        if not (doubt := self._doubt(spec, result, waived)):
            return replace(result, waived=True)
        host = self.hosts[result.rank]
        ports = [Part("nic", host, port) for port in _other_ports(result, waived)]
        reason = f"not waived, because {doubt}: {result.reason}"
        part = combination(ports) if ports else Part("host", host)
        unexplained = finding("check-failed", part, f"{spec.id}: {reason}", "observed")
        return replace(result, reason=reason, findings=(*findings, unexplained))

    def _doubt(self, spec: CheckSpec, result: Result, waived: Sequence[Finding]) -> str | None:
        """Returns why a failure may be more than its waived findings."""
        if _died(result):
            return "it crashed"
        again = result.rerun if result.rerun and result.rerun.outcome == "fail" else result
        if ports := _other_ports(result, waived):
            return f"{', '.join(ports)} failed too"
        if _errors([self.waivers.applied(each) for each in again.findings if not each.waived]):
            return "its second run found another fault"
        if result.varied:
            return "its runs failed in different ways"
        if result.explained_by == "findings":
            return None if again.explained_by == "findings" else "its second run failed in another way"
        if result.explained_by != "diagnosis":
            return "it failed in another way too"
        if _spans_devices(spec) and not result.failed_ports:
            return "it stopped at the waived part, and says nothing of the others"
        return None

    def _with_partners(self, spec: CheckSpec, results: Sequence[Result]) -> list[Result]:
        """Waives the failure of each rank that only lost its partner, if all its group's own failures are waived."""

        def group_of(result: Result) -> str:
            return self.hosts[result.rank] if spec.group == "host" else ""

        def only_waited(result: Result) -> bool:
            return is_secondary(result) and not (_died(result) or _errors(result.findings))

        failures = [each for each in results if each.outcome == "fail"]
        excused = {group_of(each) for each in failures if each.waived and spec.group in ("pair", "host", "all")}
        excused -= {group_of(each) for each in failures if not (each.waived or only_waited(each))}
        return [
            replace(each, waived=True) if each.outcome == "fail" and group_of(each) in excused else each
            for each in results
        ]


def _errors(findings: Sequence[Finding]) -> list[Finding]:
    return [each for each in findings if each.severity == "error"]


def _died(result: Result) -> bool:
    """Tells whether a process crashed or was lost, or the check's code has a bug. No finding excuses that."""
    own = result.synth in ("crash", "corrupt", "missing") or result.unkillable or result.failed_by == "exception"
    return own or bool(result.rerun and _died(result.rerun))


def _other_ports(result: Result, waived: Sequence[Finding]) -> list[str]:
    """Returns the ports that failed in either run, and that no waived finding names."""
    named = {part.device for each in waived for part in each.parts if part.kind == "nic"}
    failed = dict.fromkeys((*result.failed_ports, *(result.rerun.failed_ports if result.rerun else ())))
    return [port for port in failed if named.isdisjoint((port, Part("nic", device=port).nic_name))]


def _spans_devices(spec: CheckSpec) -> bool:
    """Tells whether one result speaks for devices that its first failure keeps the check from reaching."""
    return spec.scope == "host" or spec.group in ("host", "all") or "collective" in spec.uses
