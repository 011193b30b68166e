"""The table of causes, and the findings that are made from it."""

import importlib
import pkgutil
from functools import cache
from typing import NamedTuple

from hva.diagnose import causes
from hva.model.errors import near_misses
from hva.model.parts import Part
from hva.model.result import Evidence, Finding, Severity

SITE_CODE_FAILED = "site-code-failed"


class Cause(NamedTuple):
    """One row of the table. `code` is a finding's `cause`; sites match on it, so it never changes."""

    code: str
    title: str
    # What a user of NCCL or RCCL sees, in the words that they would search for.
    symptoms: str
    remedy: str
    # If not, it is of the command, its files or hva's process: no part is called bad, and no node is drained.
    of_the_machine: bool = True


class Family(NamedTuple):
    title: str
    causes: tuple[Cause, ...]


# The site's own, in a process that has loaded its code. A finding carries all that others need of its cause.
SITE_CAUSES: dict[str, Cause] = {}


@cache
def families() -> tuple[Family, ...]:
    """Returns a family for each module of `causes`."""
    names = sorted(module.name for module in pkgutil.iter_modules(causes.__path__))
    modules = (importlib.import_module(f"{causes.__name__}.{name}") for name in names)
    return tuple(Family(module.TITLE, module.CAUSES) for module in modules)


@cache
def causes_by_code() -> dict[str, Cause]:
    return {cause.code: cause for family in families() for cause in family.causes}


def cause_of(code: str) -> Cause:
    """Returns a cause of hva's or of the site's. Raises ValueError for any other code."""
    if isinstance(code, str) and (cause := causes_by_code().get(code) or SITE_CAUSES.get(code)):
        return cause
    hint = near_misses(str(code), [*SITE_CAUSES, *causes_by_code()]) or "."
    raise ValueError(f'there is no cause {code!r:.80}{hint} Declare a new one at the top: cause(CODE, remedy="...")')


def finding(
    code: str,
    part: Part,
    summary: str,
    evidence: Evidence = "static",
    *,
    severity: Severity = "error",
    remedy: str | None = None,
    lacking: int | None = None,
) -> Finding:
    """Makes a finding of a cause in the table.

    `summary` is what was seen here. `remedy` replaces the table's, where what was seen allows a more exact one.
    """
    cause = cause_of(code)
    return Finding(
        part=str(part),
        parts=part.leaves,
        cause=code,
        severity=severity,
        evidence=evidence,
        summary=summary,
        remedy=remedy or cause.remedy,
        lacking=lacking,
    )


def blames_the_machine(finding: Finding) -> bool:
    cause = causes_by_code().get(finding.cause)
    return finding.severity == "error" and (cause is None or cause.of_the_machine)
