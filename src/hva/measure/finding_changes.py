"""Lists the findings that are new since the baselines, and those that are gone."""

from collections.abc import Iterable, Iterator, Sequence

from msgspec.structs import replace

from hva.measure.by_part import Parts
from hva.measure.sides import Change, Side, Sides
from hva.measure.status_changes import ABSENT
from hva.model.parts import Part
from hva.model.result import Finding

# From best to worst.
_GRADES = (ABSENT, "warning", "waived", "error")
# The worst grade by cause and part. A finding about many parts stands for each, so it is not new for losing one.
_Grades = dict[tuple[str, Part], str]


def finding_changes(sides: Sides, statuses: Sequence[Change]) -> list[Change]:
    """Lists the changes, the regressions first. A finding is new unless some baseline has it."""
    earlier, later = _grades(sides.before), _grades(sides.after)
    of_all = _of_every_host(earlier, len(sides.before.latest))
    regressed = {change.subject for change in statuses if change.regression}
    undiagnosed = not _has_findings(sides.before)
    changes: dict[tuple[str, Part], Change] = {}
    for finding, part in _findings(sides.after):
        key, now = (finding.cause, part), finding.grade
        was = earlier.get(key, ABSENT)
        if part.host and part.host not in sides.before.latest:
            was = of_all.get((finding.cause, replace(part, host="")), ABSENT)
        if now == later[key] and now != was:
            # ROCm's suite has no findings, so beside its reports one may only explain a failure that is not new.
            explains = finding.checks and regressed.isdisjoint(finding.checks) and undiagnosed
            changes.setdefault(
                key, Change(finding.cause, was, now, now == "error" and not explains, finding.summary, part)
            )
    for finding, part in _findings(sides.before) if _has_findings(sides.after) else ():
        if (key := (finding.cause, part)) not in later and (not part.host or part.host in sides.common):
            changes.setdefault(key, Change(finding.cause, earlier[key], ABSENT, False, finding.summary, part))
    return sorted(changes.values(), key=lambda change: (not change.regression, -_GRADES.index(change.after)))


def _has_findings(side: Side) -> bool:
    return any(run.report.verdict or run.report.findings for run in side.runs)


def _findings(side: Side) -> Iterator[tuple[Finding, Part]]:
    return ((each, part) for run in side.runs for each in run.report.findings for part in _parts(run, each))


def _parts(run: Parts, finding: Finding) -> Iterable[Part]:
    return map(run.plain, finding.parts) if finding.parts else [Part("run", device=finding.part)]


def _grades(side: Side) -> _Grades:
    grades: _Grades = {}
    for finding, part in _findings(side):
        key = finding.cause, part
        grades[key] = max(grades.get(key, ABSENT), finding.grade, key=_GRADES.index)
    return grades


def _of_every_host(grades: _Grades, hosts: int) -> _Grades:
    """Returns the findings that all hosts have, with no host in their parts."""
    found: dict[tuple[str, Part], list[str]] = {}
    for (cause, part), grade in grades.items():
        if part.host:
            found.setdefault((cause, replace(part, host="")), []).append(grade)
    return {key: min(each, key=_GRADES.index) for key, each in found.items() if len(each) >= hosts}
