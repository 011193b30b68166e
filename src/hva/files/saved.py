"""Opens a saved report: one of ours, or one of ROCm's suite, which lacks the keys that we add."""

import json
import re
from typing import Any

import msgspec
from msgspec.structs import replace

from hva.files.storage import decode_text, read_input, valid_utf8
from hva.model.environment import unpack_nodes
from hva.model.errors import UsageError
from hva.model.parts import Part, device_part
from hva.model.report import SCHEMA_VERSION, Report
from hva.model.result import Finding, Result
from hva.model.units import GiB

REPORT_LIMIT = 1 * GiB
_VERSION = re.compile(r"([0-9]{1,9})\.([0-9]{1,9})(?:\.[0-9]+)*")


def read_report(path: str) -> Report:
    """Raises UsageError, with the file and the cause, for anything but a whole report of a schema that we know."""
    return parse_report(read_input(path, "report", REPORT_LIMIT), path)


def parse_report(data: bytes, path: str) -> Report:
    document = _parse(decode_text(data, path), path)
    if not isinstance(document, dict) or None in (document.get("schema_version"), document.get("tests")):
        raise UsageError(f"{path}: not a report of hva or of ROCm's suite: it needs `schema_version` and `tests`")
    version = str(document["schema_version"])
    if (number := _version_number(version)) is None:
        raise UsageError(f"{path}: not a report: its schema_version is {version[:40]!r}")
    if number > (_version_number(SCHEMA_VERSION) or ()):
        raise UsageError(f"{path}: its schema is {version}, and this hva reads up to {SCHEMA_VERSION}; update hva")
    try:
        report = msgspec.convert({**unpack_nodes(_tidy(document)), "schema_version": version}, Report)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path}: not a valid report: {str(error).replace('`', '')[:200]}") from None
    seen: set[str] = set()
    for entry in report.tests:
        if entry.id in seen:
            raise UsageError(f"{path}: not a valid report: it lists {entry.id} twice")
        seen.add(entry.id)
    return with_typed_parts(report)


def with_typed_parts(report: Report) -> Report:
    """Gives `parts` to the findings of a report that was saved before they had any."""
    hosts = {*report.launch.hosts, *(node.host for node in report.nodes)}

    def migrated(findings: tuple[Finding, ...]) -> tuple[Finding, ...]:
        return tuple(each if each.parts else replace(each, parts=_parts_in(each.part, hosts)) for each in findings)

    def of_result(result: Result) -> Result:
        if not (result.findings or result.rerun):
            return result
        return replace(result, findings=migrated(result.findings), rerun=result.rerun and of_result(result.rerun))

    tests = tuple(replace(entry, results=tuple(map(of_result, entry.results))) for entry in report.tests)
    return replace(report, findings=migrated(report.findings), tests=tests)


def _parts_in(text: str, hosts: set[str]) -> tuple[Part, ...]:
    """Parses the text of an old finding's part. A device without a host belongs to the one before it."""
    parts, host = list[Part](), ""
    for piece in re.split(r", | and | <-> ", text):
        first, _, device = piece.partition("/")
        word, _, name = piece.partition(" ")
        device = device if first in hosts else piece
        if first in hosts:
            host = first
        elif word in ("switch", "rail"):
            parts.append(Part("switch" if word == "switch" else "rail", device=name))
            continue
        elif piece in ("the fabric", "the fleet"):
            parts.append(Part("fabric", device=piece))
            continue
        # The text doesn't tell a NIC from another component, except by the form of its name.
        is_nic = re.fullmatch(r"[a-z]\w*\d\w*(:\d+)?|.* \+ .*", device)
        parts += device_part(host, device, "nic" if is_nic else "component" if host else "run").leaves
    return tuple(parts)


def _parse(text: str, path: str) -> object:
    """Parses JSON with the standard library, which unlike msgspec takes the `NaN` that other writers leave."""
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        if not text.strip():
            raise UsageError(f"{path}: the report is empty") from None
        if text.lstrip().startswith("{") and _stops_midway(error):
            raise UsageError(f"{path}:{error.lineno}: the report is truncated") from None
        raise UsageError(f"{path}:{error.lineno}: not a report: not JSON ({error.msg})") from None
    except (ValueError, RecursionError):
        raise UsageError(f"{path}: not a report: it is nested too deeply, or holds a number that is too long") from None


def _stops_midway(error: json.JSONDecodeError) -> bool:
    """Tells whether nothing follows the error but the start of one more value."""
    rest = error.doc[error.pos :].strip()
    return error.msg.startswith("Unterminated string") or re.fullmatch(r"[\w.+\\-]*", rest) is not None


def _version_number(text: str) -> tuple[int, ...] | None:
    match = _VERSION.fullmatch(text)
    return tuple(map(int, match.groups())) if match else None


def _tidy(value: Any) -> Any:
    """Drops nulls, so that an unknown value is its key's default, and mends text that could not be printed."""
    if isinstance(value, dict):
        return {_tidy(key): _tidy(_as_text(key, each)) for key, each in value.items() if each is not None}
    if isinstance(value, list):
        return [_tidy(each) for each in value]
    return valid_utf8(value) if isinstance(value, str) and not value.isascii() else value


def _as_text(key: str, value: object) -> object:
    """Turns a NIC's numeric ids into text. The schema doesn't say which of the two they are."""
    return hex(value) if key in ("vendor_id", "vendor_part_id") and isinstance(value, int) else value
