"""Holds a run against what was asked of it. What was not done is a finding; what the user left out, a gap."""

from collections.abc import Iterator, Mapping, Sequence
from fnmatch import fnmatchcase

from hva.diagnose.table import finding
from hva.gate.conditions import facts_for_when
from hva.gate.plan import Plan, Step
from hva.gate.policy import Policy, Row
from hva.gate.selection import passes_filters, within_level
from hva.model.environment import Environment
from hva.model.errors import near_misses
from hva.model.facts import HostFacts, RankSlot
from hva.model.parts import Part, device_part
from hva.model.report import Entry, Gap
from hva.model.result import Finding
from hva.model.settings import Settings
from hva.model.spec import CheckSpec

# Looking for a near miss takes milliseconds, and a wrong policy file may have thousands of ids.
_MOST_ROWS_NAMED, _MOST_IDS_MATCHED = 20, 1000
# How alike two ids are that differ by a slip of the finger.
_TYPO = 0.9


def missing_checks(
    policy: Policy, catalogue: Sequence[CheckSpec], environments: Sequence[Environment], settings: Settings
) -> tuple[list[Finding], list[Gap]]:
    """Returns an error for each id that must pass and that no check has, and a gap of the other MUST_PASS rows that
    match none: globs, rows whose `when` is false here, and ids that a filter may have left out.
    """
    ids = dict.fromkeys(spec.id for spec in catalogue)
    idle = {row.pattern: row for row in policy.rows if row.check_class == "must_pass" and not _matches_any(row, ids)}
    if settings.filter_id is not None:
        idle = {name: row for name, row in idle.items() if row.exact and fnmatchcase(name, settings.filter_id)}
    unlike = {facts_for_when(each): each for each in environments}.values()
    findings: list[Finding] = []
    for number, name in enumerate([name for name, row in idle.items() if row.exact]):
        deciding = (next((row for row in policy.rows_for(name) if row.holds(each)), None) for each in unlike)
        row = next((row for row in deciding if row and row.check_class == "must_pass"), None)
        likely = catalogue if number < _MOST_IDS_MATCHED else ()
        if row and len(findings) < _MOST_ROWS_NAMED and _is_within_filters(name, likely, settings):
            summary = f"{name} must pass, and no check has that id{near_misses(name, ids)}"
            findings.append(finding("check-missing", Part("run", device=f"{policy.path}:{row.line}"), summary))
            del idle[name]
    return findings, [
        Gap("rows", tuple(idle), "the policy's row matches no check; give --checks, or correct it")
    ] * bool(idle)


def _is_within_filters(name: str, catalogue: Sequence[CheckSpec], settings: Settings) -> bool:
    """Tells whether the filters would select a missing check.

    A check that isn't there has no category. A mistyped id is taken to have that of the check that was meant.
    """
    if settings.filter_class not in (None, "must_pass"):
        return False
    if not (settings.filter_category or "").strip("*"):
        return True
    from difflib import get_close_matches

    chosen = [spec.id for spec in catalogue if passes_filters(spec, settings)]
    return bool(get_close_matches(name[:200], chosen, n=1, cutoff=_TYPO))


def _matches_any(row: Row, ids: Mapping[str, None]) -> bool:
    if row.exact:
        return row.pattern in ids
    prefix = row.prefix
    return any(name.startswith(prefix) and fnmatchcase(name, row.pattern) for name in ids)


def unburnt(plan: Plan, entries: Sequence[Entry], hosts: Mapping[int, str]) -> list[Finding]:
    """Returns a finding for each device that a burn had to leave alone.

    `entries` go with the steps; `hosts` are by rank.
    """
    burns = [(step, entry) for step, entry in zip(plan.steps, entries, strict=True) if step.spec.level == "burn"]
    left = {part: why for step, entry in burns for part, why in _left_alone(step, entry, hosts)}
    if burns and not left and not any(each.outcome in ("pass", "fail") for _, entry in burns for each in entry.results):
        left[Part("run", device="--level burn")] = burns[0][1].reason or "the policy leaves the burn out"
    return [finding("not-burnt", part, f"not burnt: {why}") for part, why in left.items()]


def _left_alone(step: Step, entry: Entry, hosts: Mapping[int, str]) -> Iterator[tuple[Part, str]]:
    for result in entry.results:
        if result.outcome == "na":
            yield device_part(hosts[result.rank], result.device), result.reason
    for slot, decision in step.decisions.items():
        if decision.unmet and decision.unmet.kind == "software" and not decision.unmet_fails:
            yield Part("host", hosts[slot.rank]), decision.unmet.reason


def unused_nics(plan: Plan, facts: Mapping[str, HostFacts], settings: Settings) -> list[Finding]:
    """Returns a finding for each NIC that --hca names and no check can use. A filter may ask only for what it lacks."""
    steps = [step for step in plan.steps if "nic" in step.spec.parts and settings.sysroot is None]
    decisions = [(slot, each) for step in steps for slot, each in step.decisions.items()]
    tried = {(slot.host, slot.placement.hca) for slot, each in decisions if each.runs or each.unmet_fails}
    unused: dict[RankSlot, str] = {}
    for slot, decision in decisions:
        named = slot.placement.hca_source == "user" and (slot.host, slot.placement.hca) not in tried
        if named and decision.unmet and (decision.unmet.kind == "withheld" or not settings.filtered):
            unused.setdefault(slot, decision.unmet.reason)
    return [
        finding(
            "request-unmet", Part("nic", facts[slot.host].name, slot.placement.hca or ""), f"no check can use it: {why}"
        )
        for slot, why in unused.items()
    ]


def gaps_of_flags(settings: Settings) -> list[Gap]:
    """Returns what is left out whatever the machine has."""
    config, idle = settings.config, settings.hosts[len(settings.hosts_with_ranks) :]
    bounds = (*(f"floors.{name}" for name in config.floors), *(f"ceilings.{name}" for name in config.ceilings))
    gaps = [
        Gap(
            "hosts",
            idle,
            f"-n {settings.ranks} leaves no rank there; give -n {len(settings.hosts) * settings.ranks_per_host}",
        ),
        Gap("bounds", () if settings.measuring else bounds, "not applied, as nothing is measured; give --kind perf"),
    ]
    return [gap for gap in gaps if gap.names]


def gaps_of_plan(plan: Plan, catalogue: Sequence[CheckSpec], policy: Policy | None, settings: Settings) -> list[Gap]:
    above = [spec for spec in catalogue if not within_level(spec, settings) and passes_filters(spec, settings)]
    site = tuple(spec.id for spec in above if spec.of_the_site and spec.level == "standard")
    named = tuple(
        spec.id
        for spec in above
        if policy and spec.id not in site
        if any(row.exact and row.check_class == "must_pass" for row in policy.rows_for(spec.id))
    )
    no_burn = settings.level == "burn" and not any(step.spec.level == "burn" for step in plan.steps)
    gaps = [
        Gap("pairs", plan.unpaired, "they need exactly two ranks; run hva -n 2 -hosts A,B"),
        Gap("site", site, 'the quick level runs only the checks that declare level="quick"'),
        Gap("level", named, f"the policy names them, and --level {settings.level} leaves them out"),
        Gap("burn", ("the burn",) * no_burn, "a filter leaves it out"),
    ]
    return [gap for gap in gaps if gap.names]
