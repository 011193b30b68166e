"""Helps to write a policy: drafts one from discovery runs, waiving no failure, and finds rows that have no effect."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from hva.gate.conditions import Term
from hva.gate.policy import Policy, Row
from hva.model.report import Entry, Report
from hva.model.spec import CheckSpec

CATCH_ALL = "*,MUST_PASS,applies"
# The ids that ROCm's suite has too. hva's own are the names of functions.
_OF_ROCMS_SUITE = re.compile(r"[A-Z]|vat_")


@dataclass(frozen=True)
class Drafted:
    """A check's rows, and what a person must decide about them."""

    category: str
    rows: tuple[Row, ...]
    question: str | None = None


def draft(reports: Sequence[Report]) -> Iterator[Drafted]:
    seen: dict[str, list[Entry]] = {}
    for entry in (entry for report in reports for entry in report.checks):
        seen.setdefault(entry.id, []).append(entry)
    return map(_draft_one, sorted(seen.values(), key=lambda entries: entries[0].category))


def _draft_one(entries: Sequence[Entry]) -> Drafted:
    first = entries[0]
    where_it_applies = Row(first.id, "must_pass", "applies")
    if failed := [entry for entry in entries if entry.status == "fail"]:
        question = f"it failed in {len(failed)} of {len(entries)} run(s): {failed[0].reason or failed[0].note}"
        return Drafted(first.category, (Row(first.id, "must_pass", ticket=failed[0].ticket or ""),), question)
    if all(entry.status == "pass" for entry in entries):
        return Drafted(first.category, (Row(first.id, "must_pass"),))
    # A withheld or busy device says nothing of the platform, and neither does a need that only some hosts lack.
    passed_somewhere = any(result.outcome == "pass" for entry in entries for result in entry.results)
    if passed_somewhere or any(entry.unmet not in ("hardware", "software") for entry in entries):
        return Drafted(first.category, (where_it_applies,))
    # Under any other `when` the row would outlive its cause, and hide a device that is there and broken.
    reason = first.not_covered or first.reason or ""
    lacking = Row(first.id, "na" if first.unmet == "hardware" else "skip", "!applies", reason=reason)
    return Drafted(first.category, (lacking, where_it_applies))


def lacks_only_our_checks(policy: Policy, specs: Sequence[CheckSpec]) -> bool:
    """Tells whether a policy lists all of these checks that ROCm's suite has, and leaves out some that hva added."""
    ours = [spec for spec in specs if not (spec.of_the_site or spec.synthetic)]
    listed = [bool(policy.rows_for(spec.id)) for spec in ours if _OF_ROCMS_SUITE.match(spec.id)]
    return bool(listed) and all(listed) and not all(policy.rows_for(spec.id) for spec in ours)


def idle_rows(policy: Policy, check_ids: Sequence[str]) -> list[str]:
    """Returns a warning for each row that matches no check, or that other rows always come before."""
    reachable: set[Row] = set()
    for check_id in check_ids:
        earlier: list[set[Term]] = []
        for row in policy.rows_for(check_id):
            if not any(terms <= set(row.terms) for terms in earlier):
                reachable.add(row)
                earlier.append(set(row.terms))
    return [
        f"{policy.path}:{row.line}: {row.pattern} "
        + ("can never be reached" if any(fnmatchcase(name, row.pattern) for name in check_ids) else "matches no check")
        for row in policy.rows
        if row not in reachable
    ]
