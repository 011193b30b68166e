"""A policy: which checks a platform must pass."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase

from hva.gate.conditions import Term, parse_when
from hva.model.environment import Environment
from hva.model.settings import CheckClass


@dataclass(frozen=True)
class Row:
    pattern: str
    check_class: CheckClass
    when: str = ""
    terms: tuple[Term, ...] = ()
    expected: str = "fail"
    ticket: str = ""
    reason: str = ""
    line: int = 0

    @property
    def prefix(self) -> str:
        """The pattern up to its first wildcard."""
        return re.split(r"[*?\[]", self.pattern, maxsplit=1)[0]

    @property
    def exact(self) -> bool:
        return self.prefix == self.pattern

    def holds(self, environment: Environment, applies: bool = True) -> bool:
        """A version that can't be read must not waive a check, so it satisfies a MUST_PASS row."""
        demands = self.check_class == "must_pass"
        return all(
            term.holds(environment, applies) or (demands and term.is_unreadable(environment)) for term in self.terms
        )


class Policy:
    def __init__(self, rows: Iterable[Row], path: str = "", sha256: str = "") -> None:
        self.rows = tuple(rows)
        self.path, self.sha256 = path, sha256
        self._exact: dict[str, list[Row]] = defaultdict(list)
        self._globs_by_prefix: dict[str, list[Row]] = defaultdict(list)
        for row in self.rows:
            (self._exact if row.exact else self._globs_by_prefix)[row.prefix].append(row)

    def names(self, check_id: str) -> bool:
        """Whether a row gives this very id."""
        return check_id in self._exact

    def rows_for(self, check_id: str) -> list[Row]:
        """The rows that count for a check, in file order: its own, or else the globs with the longest prefix."""
        if check_id in self._exact:
            return self._exact[check_id]
        for length in range(len(check_id), -1, -1):
            globs = self._globs_by_prefix.get(check_id[:length], ())
            if rows := [row for row in globs if fnmatchcase(check_id, row.pattern)]:
                return rows
        return []

    def demanding(self, check_ids: Iterable[str], when: str = "") -> "Policy":
        """The same policy, but these checks must pass wherever no row of theirs holds, and `when` does."""
        last = Row("", "must_pass", when, parse_when(when))
        rows = [replace(row, pattern=name) for name in check_ids for row in (*self.rows_for(name), last)]
        named = {row.pattern for row in rows}
        return Policy([*(row for row in self.rows if row.pattern not in named), *rows], self.path, self.sha256)

    @property
    def symbols(self) -> list[str]:
        """The names that its `sym:` terms ask about."""
        return list(dict.fromkeys(term.value for row in self.rows for term in row.terms if term.subject == "sym"))
