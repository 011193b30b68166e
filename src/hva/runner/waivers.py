"""Applies the settings' waivers to what a run has found, on the day that it started."""

from collections.abc import Iterable, Sequence
from datetime import date

from hva.gate.plan import Step
from hva.gate.verdict import merge_findings
from hva.gate.waived_checks import WaivedChecks
from hva.gate.waivers import Waivers
from hva.model.facts import HostFacts
from hva.model.report import Entry
from hva.model.result import Finding
from hva.model.settings import Config
from hva.placement.inventory import inventory_of
from hva.runner.inventory import make_inventory
from hva.runner.state import RunState


def waivers_on(hosts: Iterable[HostFacts], config: Config) -> Waivers:
    """Returns today's waivers, before anything is found or any card's label is read."""
    return Waivers(config.waivers, date.today(), {facts.name: inventory_of(facts, {}) for facts in hosts}, ())


def with_waivers(
    state: RunState, entries: Sequence[Entry], of_the_run: Sequence[Finding]
) -> tuple[list[Entry], list[Finding], tuple[str, ...]]:
    """Returns the entries of the plan's steps, the merged findings, and a note on each waiver that matched none."""
    findings = merge_findings(of_the_run, entries)
    if not state.settings.config.waivers:
        return list(entries), list(findings), ()
    checks = _checks(state, of_the_run, findings)
    judged = [checks.applied(step, entry) for step, entry in zip(state.plan.steps, entries, strict=True)]
    # A failure that is more than its waived findings has gained one.
    known = {(each.part, each.cause) for each in findings}
    gained = [each for each in merge_findings((), judged) if (each.part, each.cause) not in known]
    marked = sorted([*map(checks.waivers.applied, findings), *gained], key=lambda each: each.severity != "error")
    return judged, marked, tuple(checks.waivers.idle())


def as_it_stands(state: RunState, step: Step, entry: Entry) -> Entry:
    """Applies the waivers to one check's entry during the run. A sweep's findings are not known yet."""
    if not (state.settings.config.waivers and entry.gate_fail):
        return entry
    return _checks(state, (), merge_findings(state.remarks.findings, [entry])).applied(step, entry)


def awaits_serials(state: RunState, findings: Sequence[Finding]) -> bool:
    """Tells whether the verdict may change once the cards' labels are read."""
    return bool(state.settings.config.waivers) and _checks(state, (), findings).waivers.may_need_serials()


def _checks(state: RunState, of_the_run: Sequence[Finding], findings: Sequence[Finding]) -> WaivedChecks:
    settings = state.settings
    waivers = Waivers(settings.config.waivers, date.fromtimestamp(state.started), make_inventory(state), findings)
    return WaivedChecks(waivers, state.layout.host_of_rank, settings.strict, of_the_run, state.cluster)
