"""Tells which parts one run found at fault."""

from typing import NamedTuple

from msgspec.structs import replace

from hva.diagnose.table import blames_the_machine
from hva.gate.judge import is_known_failure
from hva.measure.by_part import Parts, whole_card
from hva.measure.outcomes import outcomes_of
from hva.model.parts import Part
from hva.model.report import Entry

_LONGEST_SUMMARY = 300


class Blame(NamedTuple):
    # At least one of them is at fault.
    suspects: tuple[Part, ...]
    # Empty for a failure that no finding explains.
    cause: str
    checks: tuple[str, ...]
    summary: str
    waived: bool


def blame_in(parts: Parts) -> list[Blame]:
    """Goes by the findings, and by the results for a failure that has none. A known failure is no part's fault."""
    known = {entry.id for entry in parts.report.tests if _is_expected(entry)}
    explained: dict[str, set[str]] = {}
    blame = []
    for each in parts.report.findings:
        if not each.is_error or each.evidence == "refuted":
            continue
        for check in each.checks:
            explained.setdefault(check, set()).update(part.host for part in each.parts)
        of_the_machine = blames_the_machine(replace(each, severity="error"))
        if of_the_machine and not (each.checks and known.issuperset(each.checks)):
            suspects = _cards([parts.plain(part) for part in each.parts])
            blame.append(Blame(suspects, each.cause, each.checks, each.summary[:_LONGEST_SUMMARY], each.waived))
    for entry in parts.report.tests:
        if entry.id not in known:
            blame += _unexplained(parts, entry, explained.get(entry.id, set()))
    return [each for each in blame if each.suspects]


def _is_expected(entry: Entry) -> bool:
    excused = entry.check_class == "known_failure" and not (entry.gate_fail or entry.waived)
    return excused or is_known_failure(entry)


def _unexplained(parts: Parts, entry: Entry, explained_hosts: set[str]) -> list[Blame]:
    together = entry.topology == "two_node" or any(result.group is not None for result in entry.results)
    if "" in explained_hosts or (together and explained_hosts):
        return []
    failed = {
        part: outcome.reason[:_LONGEST_SUMMARY]
        for part, outcome in outcomes_of(parts, entry).listed.items()
        if outcome.state == "fail" and outcome.origin == "machine" and part.host not in explained_hosts
    }
    groups = [list(failed)] if together and failed else [[part] for part in failed]
    return [Blame(_cards(group), "", (entry.id,), failed[group[0]], entry.waived) for group in groups]


def _cards(named: list[Part]) -> tuple[Part, ...]:
    return tuple(dict.fromkeys(whole_card(leaf) for part in named for leaf in part.leaves if leaf.kind != "run"))
