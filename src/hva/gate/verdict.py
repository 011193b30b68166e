"""The conclusions of a whole run: its verdict, its merged findings, and the GPUDirect routes that work."""

from collections import Counter
from collections.abc import Iterable, Sequence

from msgspec.structs import replace

from hva.diagnose.table import blames_the_machine
from hva.gate.judge import is_known_failure
from hva.model.environment import Environment
from hva.model.gpudirect import CATEGORY, RouteState, subject_of
from hva.model.report import VERDICT_CATEGORY, VERDICT_ID, Entry, Report, Summary
from hva.model.result import Finding, Result

_CAUSES_NAMED = 8


def summarize(entries: Iterable[Entry]) -> Summary:
    counts = Counter(entry.status for entry in entries)
    return Summary(counts["pass"], counts["fail"], counts["skip"], counts["na"])


def why_gate_fails(entries: Sequence[Entry], findings: Sequence[Finding], idle_cause: str) -> str | None:
    """Returns why the gate fails, or None for a PASS. `idle_cause` is the likely reason if no check ran."""
    bad = list(dict.fromkeys(each.part for each in findings if blames_the_machine(each)))
    named = f"; bad part{'s' * (len(bad) - 1)}: {'; '.join(bad)}" if len(bad) in (1, 2) else ""
    errors = [each for each in findings if each.severity == "error"]
    ran_out = next(
        (f"; the waiver for {each.part} ran out after {each.waiver.until}" for each in errors if each.waiver), ""
    )
    if failed := [entry for entry in entries if entry.gate_fail]:
        only_known = not errors and all(map(is_known_failure, failed))
        return f"{len(failed)} test(s) failed the gate{_only_known(failed) if only_known else named}{ran_out}"
    if errors:
        more = f" (and {len(errors) - 1} more)" if errors[1:] else ""
        return f"{errors[0].part}: {errors[0].summary}{more}{'' if bad == [errors[0].part] else named}{ran_out}"
    if not any(_has_run(result) for entry in entries for result in entry.results):
        if waived := next((entry for entry in entries if entry.waived), None):
            return f"no check ran: {waived.reason}"
        causes = Counter(entry.not_covered for entry in entries if entry.not_covered)
        return f"no check ran: {causes.most_common(1)[0][0] if causes else idle_cause}"
    return None


def _has_run(result: Result) -> bool:
    """Tells whether a check was at work. One that a waived fault kept from starting has shown nothing."""
    return result.outcome == "pass" or (result.outcome == "fail" and (not result.waived or result.duration_ms > 0))


def with_verdict_row(report: Report) -> Report:
    """Adds a row to a failed run in which no check fails the gate, for readers that look only at `gate_fail`."""
    if report.failure is None or any(entry.gate_fail for entry in report.tests):
        return report
    errors = [each for each in report.findings if each.severity == "error"]
    causes = "; ".join(f"{each.cause} on {each.part}" for each in errors[:_CAUSES_NAMED])
    row = Entry(
        id=VERDICT_ID,
        category=VERDICT_CATEGORY,
        check_class="must_pass",
        topology="single",
        status="fail",
        reason=f"{report.failure} [{causes}]" if causes else report.failure,
        gate_fail=True,
    )
    tests = (*report.tests, row)
    return replace(report, tests=tests, summary=summarize(tests))


def _only_known(failed: Sequence[Entry]) -> str:
    tickets = ", ".join(dict.fromkeys(entry.ticket or entry.id for entry in failed))
    return f"; only known bugs failed ({tickets}), which --allow-known-failures accepts"


def merge_findings(of_run: Iterable[Finding], entries: Sequence[Entry]) -> tuple[Finding, ...]:
    """Returns one finding for each part and cause, with all the checks that met it.

    Errors come first, the widest ahead.
    """
    of_checks = (
        replace(finding, checks=(*finding.checks, entry.id))
        for entry in entries
        for result in entry.results
        for finding in result.findings
    )
    merged: dict[tuple[str, str, str], Finding] = {}
    known = {entry.id for entry in entries if is_known_failure(entry)}
    for finding in (_excused(each, known) for each in (*of_run, *of_checks)):
        key = (finding.severity, finding.part, finding.cause)
        first = merged.get(key, finding)
        merged[key] = replace(first, checks=tuple(dict.fromkeys((*first.checks, *finding.checks))))
    kept = [
        each for each in merged.values() if each.severity == "error" or ("error", each.part, each.cause) not in merged
    ]
    return tuple(sorted(kept, key=_rank))


def _excused(finding: Finding, known: set[str]) -> Finding:
    """Makes a warning of a finding that explains only known failures.

    Those checks still fail the gate, unless allowed.
    """
    return replace(finding, severity="warning") if finding.checks and known.issuperset(finding.checks) else finding


def _rank(finding: Finding) -> tuple[bool, bool, int]:
    error = finding.severity == "error"
    return not error, finding.cause == "unknown", -len(finding.checks) if error else 0


def are_homogeneous(environments: Iterable[Environment]) -> bool:
    return len({_likeness(environment) for environment in environments}) <= 1


def _likeness(environment: Environment) -> tuple[object, ...]:
    return (
        environment.vendor,
        environment.rocm_version,
        environment.cuda_version,
        environment.driver_version,
        environment.libfabric_version,
        environment.gpu_count,
        environment.gpu_model,
        frozenset(environment.symbols.items()),
        environment.rdma_devices[0].fw_ver if environment.rdma_devices else None,
    )


_WORST_LAST: tuple[RouteState, ...] = ("untried", "works", "fails")


def routes_by_memory(entries: Iterable[Entry]) -> dict[str, dict[str, RouteState]]:
    """Returns the state of each route, by kind of memory.

    A route works if its checks passed wherever they ran. Empty if none was tried.
    """
    table: dict[str, dict[str, RouteState]] = {}
    for entry in entries:
        if entry.category == CATEGORY and (subject := subject_of(entry.id)):
            memory, route = subject
            routes = table.setdefault(memory, {})
            routes[route] = max(routes.get(route, "untried"), _state(entry), key=_WORST_LAST.index)
    return table if any(state != "untried" for routes in table.values() for state in routes.values()) else {}


def _state(entry: Entry) -> RouteState:
    """Returns what a check shows of its route.

    A check that couldn't start, or that an interrupt kept from running, fails without having tried anything.
    """
    if any(result.failed_by or result.synth in ("crash", "timeout", "corrupt") for result in entry.results):
        return "fails"
    outcomes = {result.outcome for result in entry.results}
    return "works" if "pass" in outcomes and "fail" not in outcomes else "untried"
