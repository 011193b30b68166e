"""Writes the pages that come from the code: the catalogue, the causes and the report's JSON Schema."""

import itertools
from pathlib import Path
from typing import Any

import msgspec

from hva.agent.catalogue import load_builtin
from hva.kit.check import REGISTRY
from hva.model.report import Report
from hva.model.spec import CheckSpec
from hva.views.explanation import causes_page

DOCS = Path(__file__).resolve().parent.parent / "docs/reference"
INTRODUCTION = """\
# Catalogue

Every check, and why a collective library needs it. `gpu/` stands for the back end in use. `hva explain ID` also gives
a check's needs and the faults that it catches, and the [inventory](../dev/evidence.md#inventory) says where each
has run. `make docs` writes this page.
"""


def catalogue() -> str:
    load_builtin()
    specs = sorted((check.spec for check in REGISTRY.values()), key=lambda spec: (spec.category, spec.id))
    parts = [INTRODUCTION]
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
        "two ranks": spec.ranks == 2,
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


PAGES = {"catalogue.md": catalogue, "report.schema.json": report_schema, "causes.md": causes_page}

if __name__ == "__main__":
    for name, make in PAGES.items():
        (DOCS / name).write_text(make())
