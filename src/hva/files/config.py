"""Builds the tunables from `--config` and `--set`."""

import re
import sys
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, get_args, get_origin

import msgspec

from hva.files.storage import decode_text, read_input
from hva.files.waivers import DAY_HINT, FORM, waivers_from
from hva.model.errors import UsageError, near_misses
from hva.model.expectations import checked
from hva.model.settings import Config, Waiver

# tomllib's time and memory grow with the square of a key's parts.
_MOST_KEY_PARTS = 32
_TEXT = r""""(?:[^"\\\n]|\\.|\\(?!.))*(?:"|(?![^\n]))|'[^'\n]*(?:'|(?![^\n]))"""
# Dots in a comment or in text are passed over.
_LONG_KEY = re.compile(rf"#.*|{_TEXT}|((?:\.[ \t]*(?:[\w-]+|{_TEXT})[ \t]*){{{_MOST_KEY_PARTS}}})")
_LONGEST_NAME = 300


def load_config(path: str | None, assignments: Sequence[str]) -> Config:
    """Applies the file and then each `key=value` over the defaults. Raises UsageError."""
    if path is None and not assignments:
        return Config()
    values = _read_file(path) if path is not None else {}
    for assignment in assignments:
        name, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise UsageError(f"--set {assignment}: expected key=value")
        if name.startswith("expect.") and name.endswith(">"):
            name, text = name[:-1].strip(), f">={text}"
        value = int(text, 16) if re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}", text) else text
        try:
            _assign(values, name, value, strict=False)
        except ValueError as error:
            raise UsageError(f"--set {assignment}: {error}") from None
    return Config(**values)


def _read_file(path: str) -> dict[str, Any]:
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib

    text = decode_text(read_input(path, "config file"), path)
    if long_key := next((match for match in _LONG_KEY.finditer(text) if match[1]), None):
        raise UsageError(f"{path}:{_line_at(long_key.start(), text)}: a key may have at most {_MOST_KEY_PARTS} parts")
    try:
        settings = list(_flattened(tomllib.loads(text)))
    except (ValueError, RecursionError) as error:
        cause, _, place = str(error).partition(" (at ")
        line = int(at[1]) if (at := re.match(r"line (\d+)", place)) else len(text.splitlines())
        hint = DAY_HINT if re.match(r"\s*until\b", "".join(text.split("\n")[line - 1 : line])) else ""
        raise UsageError(f"{path}:{line}: not TOML: {cause[:200]}{hint}") from None
    values: dict[str, Any] = {}
    for name, value in settings:
        if name == "waivers" and isinstance(value, list):
            values[name] = tuple(_waivers(value, path, text))
            continue
        try:
            _assign(values, name, value, strict=True)
        except ValueError as error:
            raise UsageError(f"{path}:{_line_of(name, text)}: {error}") from None
    return values


def _waivers(tables: Sequence[object], path: str, text: str) -> Iterator[Waiver]:
    for number, table in enumerate(tables):
        try:
            yield from waivers_from(table)
        except ValueError as error:
            headers = list(re.finditer(r"^[ \t]*\[\[[ \t]*waivers[ \t]*\]\]", text, re.M))
            line = _line_at(headers[number].start(), text) if headers[number:] else _line_of("waivers", text)
            raise UsageError(f"{path}:{line}: {error}") from None


def _flattened(table: dict[str, Any], above: str = "") -> Iterator[tuple[str, Any]]:
    """Yields each value under its name for `--set`. TOML reads a dot in a metric's name as a further table."""
    for key, value in table.items():
        name = (above + key)[: _LONGEST_NAME + 1]
        yield from _flattened(value, f"{name}.") if isinstance(value, dict) else [(name, value)]


def _line_of(name: str, text: str) -> int:
    """Returns the line of the setting, or of its member if the setting is a table."""
    start, end = 0, "" if len(name) > _LONGEST_NAME else r"""["']?[ \t]*[=.\]]"""
    for key in name.split(".", 1)[: 1 + _is_table(name.partition(".")[0])]:
        if match := re.compile(rf"""^[ \t\[]*["']?{re.escape(key)}{end}""", re.M).search(text, start):
            start = match.start()
    return _line_at(start, text)


def _line_at(position: int, text: str) -> int:
    return text.count("\n", 0, position) + 1


def _assign(values: dict[str, Any], name: str, value: Any, *, strict: bool) -> None:
    """Sets one setting, or one member of a table. Without `strict`, text may stand for any type.

    Raises ValueError.
    """
    types, (key, dot, member) = _types(), name.partition(".")
    if len(name) > _LONGEST_NAME:
        raise ValueError(f"a setting's name may have at most {_LONGEST_NAME} characters")
    if key not in types:
        raise ValueError(f"unknown setting {key!r}{near_misses(key, types) or '; see docs/reference/settings.md'}")
    if key == "waivers":
        raise ValueError(f"{FORM}, in the file of --config")
    if _is_table(key) != bool(dot):
        raise ValueError(f"{key} " + ("takes one value" if dot else f"is a table; give {key}.NAME a value"))
    kind = types[key]
    if dot:
        names, kind = get_args(kind)
        known = [f"{key}.{each}" for each in get_args(names)]
        if known and name not in known:
            raise ValueError(f"unknown setting {name!r}{near_misses(name, known)}")
        if not known and member in types:
            raise ValueError(f"{member} is a setting of its own; put it above [{key}]")
    if get_origin(kind) is tuple and isinstance(value, str):
        value = [item.strip() for item in value.split(",") if item.strip()]
    try:
        value = checked(member, value) if key == "expect" else msgspec.convert(value, kind, strict=strict)
    except msgspec.ValidationError as error:
        raise ValueError(f"bad value for {name}: {str(error).replace('`', '')}") from None
    if dot:
        values.setdefault(key, {})[member] = value
    else:
        values[key] = value


def _is_table(key: str) -> bool:
    return get_origin(_types().get(key)) is dict


@cache
def _types() -> dict[str, Any]:
    return {field.name: field.type for field in msgspec.structs.fields(Config)}
