"""Reads one `[[waivers]]` table of the settings."""

import re
from datetime import date, datetime

from hva.model.errors import near_misses
from hva.model.settings import Waiver

FORM = "write each waiver as a [[waivers]] table with cause, part, reason and until"
DAY_HINT = "; write a day such as 2027-03-31"
_EXAMPLES = {
    "cause": "a finding's code, such as port-down",
    "part": "the part as the finding names it, such as node7/mlx5_3",
    "reason": "why the site accepts it",
    "until": "its last day, such as 2027-03-31",
}
_LONGEST_TEXT = 500
_WITHOUT_ITS_HOST = re.compile(r"/.*|((GPU|NIC) [\w:.]+|(mlx\d_|bnxt_re|ionic_)[\w:]+)", re.IGNORECASE)
# Virtual functions that were given no GUID all show zeros.
_OF_MANY = re.compile(r".*[*?\[].*|.*/.*,.*/.*|the (fabric|fleet)|(\w+ )?[0:]+", re.IGNORECASE)


def waivers_from(table: object) -> list[Waiver]:
    """Returns a waiver for each cause of the table. Raises ValueError."""
    if not isinstance(table, dict):
        raise ValueError(FORM)
    if key := next((key for key in table if key not in _EXAMPLES), None):
        hint = near_misses(key, _EXAMPLES) or "; it has cause, part, reason and until, and other settings go above it"
        raise ValueError(f"a waiver has no key {key[:80]!r}{hint}")
    listed = table.get("cause")
    causes = [_text(each, "cause") for each in (listed if listed and isinstance(listed, list) else [listed])]
    part, reason = _text(table.get("part"), "part"), _text(table.get("reason"), "reason")
    if _WITHOUT_ITS_HOST.fullmatch(part):
        raise ValueError(f"the part {part!r} lacks its host; write it as HOST/{part.lstrip('/')}")
    if _OF_MANY.fullmatch(part):
        raise ValueError(f"{part!r} may be many parts; a waiver is for one, with no wildcard, range or list")
    return [Waiver(cause=cause, part=part, reason=reason, until=_day(table.get("until"))) for cause in causes]


def _text(value: object, key: str) -> str:
    if not isinstance(value, str) or not value.strip():
        raise ValueError(f"a waiver needs {key}, in quotes: {_EXAMPLES[key]}")
    if len(value) > _LONGEST_TEXT:
        raise ValueError(f"a waiver's {key} may have at most {_LONGEST_TEXT} characters")
    return " ".join(value.split())


def _day(value: object) -> date:
    if isinstance(value, date) and not isinstance(value, datetime):
        return value
    if isinstance(value, str) and re.fullmatch(r"\d{4}-\d\d-\d\d", value.strip(), re.ASCII):
        try:
            return date.fromisoformat(value.strip())
        except ValueError:
            raise ValueError(f"there is no day {value.strip()}") from None
    raise ValueError(f"a waiver needs until: {_EXAMPLES['until']}, with no time of day")
