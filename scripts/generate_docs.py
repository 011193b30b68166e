"""Writes the pages that come from the code: the commands, the catalogue, the causes and the report's JSON Schema."""

import argparse
import itertools
from importlib import import_module
from pathlib import Path
from typing import Any

import msgspec

from hva.agent.catalogue import load_builtin
from hva.cli import COMMANDS
from hva.cli.parser import HelpWanted
from hva.kit.check import REGISTRY
from hva.model.report import Report
from hva.model.spec import CheckSpec
from hva.views.explanation import causes_page

DOCS = Path(__file__).resolve().parent.parent / "docs/reference"
# The commands whose first word selects a parser of its own.
ACTIONS = {"lock": ("status", "run")}
COMMANDS_INTRODUCTION = """\
# Commands

Every command and flag of hva. `--help` prints the same for one command. `make docs` writes this page from the parsers.

## Exit codes

These hold for every command, unless its section says otherwise.

| Code | Meaning |
|---|---|
| 0 | The gate passed, or the command did its work |
| 1 | The gate failed, or the command was interrupted |
| 2 | A flag, policy, settings file or checks file is wrong, or a filter matches no check |
| 3 | An output can't be written |
| 4 | A host couldn't be reached or was lost, the wait for a device ran out, or hva itself couldn't start |
"""
CATALOGUE_INTRODUCTION = """\
# Catalogue

Every check, and why a collective library needs it. `gpu/` stands for the back end in use. `hva explain ID` also gives
a check's needs and the faults that it catches, and the [inventory](../dev/evidence.md#inventory) says where each
has run. `make docs` writes this page.
"""


def commands() -> str:
    of_a_run = set(_flag_rows(_parser("run")).values())
    index = "".join(f"| [`hva {name}`](#hva-{name}) | {purpose} |\n" for name, purpose in COMMANDS.items())
    parts = [
        COMMANDS_INTRODUCTION,
        f"## Index\n\n| Command | Use it to |\n|---|---|\n| [`hva`](#hva) | run the checks |\n{index}",
        _command("hva", _parser("run"), set()),
        _command("hva --worker", _parser("worker"), of_a_run),
    ]
    for name in COMMANDS:
        for words in [[name], *([name, action] for action in ACTIONS.get(name, ()))]:
            parts.append(_command(" ".join(["hva", *words]), _parser(*words), of_a_run))
    return "\n".join(parts)


def _parser(command: str, *words: str) -> argparse.ArgumentParser:
    try:
        import_module(f"hva.cli.{command}").main([*words, "--help"])
    except HelpWanted as wanted:
        return wanted.parser
    raise RuntimeError(f"hva {command} has no help")


def _command(title: str, parser: argparse.ArgumentParser, of_a_run: set[str]) -> str:
    """Returns a command's section. A flag that means what it does in a run is only named."""
    # The index already lists the other commands.
    epilog = [part for part in (parser.epilog or "").split("\n\n") if not part.startswith("other commands")]
    text = "\n\n".join(filter(None, [parser.format_usage().strip(), parser.description, *epilog]))
    rows = _flag_rows(parser)
    parts = [f"## {title}\n\n```text\n{text}\n```\n"]
    if own := [row for row in rows.values() if row not in of_a_run]:
        parts.append(f"| Argument | Meaning |\n|---|---|\n{''.join(own)}")
    if shared := [f"`{flag}`" for flag, row in rows.items() if row in of_a_run]:
        parts.append(f"These flags of [a run](#hva) also apply: {', '.join(shared)}.\n")
    return "\n".join(parts)


def _flag_rows(parser: argparse.ArgumentParser) -> dict[str, str]:
    """Returns a table row for each argument, by its first spelling."""
    rows = {}
    for action in (action for group in parser._action_groups for action in group._group_actions):
        if action.dest == "help" or action.help == argparse.SUPPRESS:
            continue
        value = "" if action.nargs == 0 else str(action.metavar or action.dest.upper())
        spellings = [f"`{flag} {value}".rstrip() + "`" for flag in action.option_strings] or [f"`{value}`"]
        cells = ", ".join(spellings), parser._get_formatter()._expand_help(action) if action.help else ""
        name = (action.option_strings or [value])[0]
        rows[name] = "| " + " | ".join(cell.replace("|", "\\|") for cell in cells) + " |\n"
    return rows


def catalogue() -> str:
    load_builtin()
    specs = sorted((check.spec for check in REGISTRY.values()), key=lambda spec: (spec.category, spec.id))
    parts = [CATALOGUE_INTRODUCTION]
    for category, in_category in itertools.groupby(specs, lambda spec: spec.category):
        families: dict[tuple[str, str], list[str]] = {}
        for spec in in_category:
            families.setdefault((" ".join(spec.purpose.partition("\n\n")[0].split()), _traits(spec)), []).append(
                spec.id
            )
        rows = [f"| `{'`, `'.join(ids)}` | {purpose} | {traits} |\n" for (purpose, traits), ids in families.items()]
        parts.append(f"## {category}\n\n| Check | Why | Runs |\n|---|---|---|\n{''.join(rows)}")
    return "\n".join(parts)


def _traits(spec: CheckSpec) -> str:
    traits = {
        spec.level: spec.level != "standard",
        "two ranks": spec.group == "pair",
        "every GPU": spec.scope == "gpu",
        "disruptive": spec.disruptive,
        "measures": spec.measures,
    }
    return ", ".join(name for name, holds in traits.items() if holds)


def report_schema() -> str:
    schema: dict[str, Any] = {"$schema": "https://json-schema.org/draft/2020-12/schema", **msgspec.json.schema(Report)}
    # A fleet's report gives an index into `environments`.
    node = schema["$defs"]["Node"]["properties"]
    node["environment"] = {"anyOf": [node["environment"], {"type": "integer"}]}
    return msgspec.json.format(msgspec.json.encode(schema), indent=1).decode() + "\n"


PAGES = {
    "commands.md": commands,
    "catalogue.md": catalogue,
    "report.schema.json": report_schema,
    "causes.md": causes_page,
}

if __name__ == "__main__":
    for name, make in PAGES.items():
        (DOCS / name).write_text(make())
