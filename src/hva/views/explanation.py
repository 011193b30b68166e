"""A check or a cause in words: for `hva explain`, and as the manual's page of causes."""

from collections.abc import Sequence
from textwrap import fill

from hva.diagnose.case import EXPERIMENTS
from hva.diagnose.layers import LAYERS
from hva.diagnose.ofi_rules import ALL_RULES
from hva.diagnose.rules import Rule
from hva.diagnose.table import Cause, families
from hva.model.spec import CheckSpec

_WIDTH = 120
_SCOPES = {"rank": "on each rank", "gpu": "on each GPU", "host": "once on each host"}
_GROUPS = {"host": ", with the others of its host", "all": ", with all others"}
_CAUGHT = {"call": "the call's error", "comparison": "a comparison", "timeout": "its time limit"}
_USES = {"nic": "NIC", "gpu": "GPU", "path": "two NICs", "peers": "peer GPUs", "gpudirect": "NIC and GPU"}


def explain_check(spec: CheckSpec) -> list[str]:
    manner = [
        "on two ranks (-n 2)" if spec.group == "pair" else _SCOPES[spec.scope] + _GROUPS.get(spec.group, ""),
        f"from --level {spec.level}",
        f"for at most {spec.timeout_s:g} s",
        *(["in a process of its own"] if spec.fresh_process else []),
        *(f"with {name}={value}" for name, value in spec.env),
        *(["last, and only on an idle GPU"] if spec.disruptive else []),
    ]
    faults = [f"{each.label}, by {_CAUGHT.get(each.caught_by, f'a {each.caught_by}')}" for each in spec.faults]
    return [
        f"{spec.id}  [{spec.category}]",
        *_field("why", [" ".join(spec.purpose.split()) or "its author doesn't say"]),
        *_field("runs", [", ".join(manner)]),
        *_field("needs", [", ".join(spec.needs) or "nothing"]),
        *_field("catches", faults or ["it declares no fault"]),
        *_field("bugs", [f"{bug.ticket} on {bug.backend}" for bug in spec.known_bugs]),
        *_field("prove", [f"hva prove {'-n 2 ' if spec.group == 'pair' else ''}--filter {spec.id}"] if faults else []),
    ]


def explain_cause(cause: Cause, catalogue: Sequence[CheckSpec]) -> list[str]:
    finders = [spec.id for spec in catalogue if any(f"({cause.code})" in fault.label for fault in spec.faults)]
    rules = [": ".join(filter(None, _terms(rule))) for rule in ALL_RULES if rule.cause == cause.code]
    return [
        f"{cause.code}: {cause.title}",
        *_field("symptoms", [cause.symptoms] if cause.symptoms else []),
        *_field("remedy", [cause.remedy]),
        *_field("checks", finders),
        *_field("rules", rules),
    ]


def causes_page() -> str:
    lines = [
        "# Causes",
        "",
        "Every cause that hva can name, by the code in a finding's `cause`. `hva explain CODE` prints the same.",
        "[Failures](../guide/failures.md) says how hva finds the cause. `make docs` writes this page.",
    ]
    for family in families():
        rows = [(f"`{each.code}`", each.title, each.symptoms, each.remedy) for each in family.causes]
        lines += ["", f"## {family.title}", "", *_table(("Code", "Cause", "Symptoms", "Remedy"), rows)]
    experiments = [(name, each.does) for name, each in EXPERIMENTS.items()]
    lines += ["", "## The experiments", "", *_table(("Experiment", "It"), experiments)]
    rules = [(*_terms(rule), f"`{rule.cause}`", rule.evidence, rule.kills or "") for rule in ALL_RULES]
    header = ("The check uses", "Symptom", "And", "Cause", "Evidence", "Dead")
    lines += ["", "## The rules", "", "The first that holds names the cause.", "", *_table(header, rules)]
    layers = [(each.name, f"`{each.setting}`", f"`{each.cause}`") for each in LAYERS]
    lead = "A failed collective that no rule explains runs again without each layer that it may have used, in turn."
    lines += ["", "## The layers of a collective", "", lead, "", *_table(("Layer", "Setting", "Cause"), layers)]
    return "\n".join(lines) + "\n"


def _terms(rule: Rule) -> tuple[str, str, str]:
    terms = [f"{name} {' or '.join(seen)}" for name, seen in rule.seen.items()]
    terms += [rule.given.words] if rule.given else []
    terms += ["the host checks find it"] if rule.in_state else []
    return _USES[rule.on], rule.trigger.words, "; ".join(terms)


def _field(name: str, items: Sequence[str]) -> list[str]:
    indents = [f"    {name:<10}", *[" " * 14] * len(items)]
    return [
        fill(item, _WIDTH, initial_indent=indent, subsequent_indent=" " * 14, break_on_hyphens=False)
        for item, indent in zip(items, indents, strict=False)
    ]


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Formats a table. The cells are hva's own Markdown, so they are not escaped."""
    return [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
