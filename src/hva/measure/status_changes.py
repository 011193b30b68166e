"""Lists the checks that ended otherwise than in the baselines, on each host and part."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from hva.measure.outcomes import PartOutcome, outcomes_of
from hva.measure.sides import Change, Side, Sides, hosts_of
from hva.model.parts import Part
from hva.model.report import Entry

ABSENT = "absent"
_FAILED = ("blocked", "known", "fail")
_Pick = Callable[..., PartOutcome | None]
# A part, and its outcome before and now. None: the check did not run on it.
_Step = tuple[Part, PartOutcome | None, PartOutcome | None]


class _OnHost(NamedTuple):
    """One run of a check on one host."""

    entry: Entry
    listed: dict[Part, PartOutcome]
    # That of its other parts, if the report says.
    rest: PartOutcome | None


_ByHost = dict[str, list[_OnHost]]


def status_changes(sides: Sides) -> list[Change]:
    """Lists the changes, the regressions first.

    A part's best outcome before counts, and its worst now: one lucky run must not hide a regression.
    """
    earlier, later = _by_check(sides.before), _by_check(sides.after)
    changes = [
        change
        for check in dict.fromkeys([*earlier, *later])
        for change in _of_a_check(sides, check, earlier.get(check, {}), later.get(check, {}))
    ]
    return sorted(changes, key=lambda change: not change.regression)


def absent_hosts(sides: Sides) -> list[Change]:
    """Lists the baselines' hosts that no run has now. One that had failed may have been taken out on purpose."""
    failed = set()
    for run in sides.before.runs if sides.absent else ():
        errors = (each for each in run.report.findings if each.severity == "error")
        failed |= {part.host for each in errors for part in each.parts}
        for entry in (entry for entry in run.report.checks if entry.gate_fail):
            failed |= {part.host for part, each in outcomes_of(run, entry).listed.items() if each.state == "fail"}
    return [
        Change("host", "fail" if host in failed else "pass", ABSENT, host not in failed, part=Part("host", host))
        for host in sides.absent
    ]


def _by_check(side: Side) -> dict[str, _ByHost]:
    checks: dict[str, _ByHost] = {}
    for run in side.runs:
        for entry in run.report.checks:
            listed, rest = outcomes_of(run, entry)
            by_host: dict[str, dict[Part, PartOutcome]] = {host: {} for host in hosts_of(run)}
            for part, outcome in listed.items():
                by_host.setdefault(part.host, {})[part] = outcome
            whole = PartOutcome(entry.status, "" if entry.status == "pass" else entry.reason or "")
            unlisted = whole if entry.status in ("na", "skip") or not listed else None
            for host, own in by_host.items():
                on_host = _OnHost(entry, own, rest or (None if own else unlisted))
                checks.setdefault(entry.id, {}).setdefault(host, []).append(on_host)
    return checks


def _of_a_check(sides: Sides, check: str, earlier: _ByHost, later: _ByHost) -> list[Change]:
    had, has = _states(earlier), _states(later)
    model = _model(earlier) if sides.new else None
    changes = []
    for host in sides.after.latest:
        runs = later.get(host, [])
        steps = _own_steps(host, earlier.get(host, []), runs) if host in sides.common else _steps(host, model, runs)
        for part, before, after in steps:
            was, now = (each.state if each else ABSENT for each in (before, after))
            # Where a part is at fault, those that it held up say nothing more.
            held_up = {was, now} == {"pass", "blocked"} and {"fail", "known"} & (has if now == "blocked" else had)
            if was != now and not held_up:
                waived = after is not None and after.waived
                reason = "waived: " * waived + (after.reason if after else "")
                changes.append(Change(check, was, now, _is_regression(was, now, had) and not waived, reason, part))
    return changes if any(each.regression for each in changes) else [*_as_a_whole(check, earlier, later), *changes]


def _is_regression(was: str, now: str, had: set[str]) -> bool:
    """Judges a part's change. `had` are the check's outcomes on all parts in the baselines."""
    if now == "known":
        return was == "pass" and "known" not in had
    return was == "pass" or (now == "fail" and not had.isdisjoint(("pass", *_FAILED)))


def _as_a_whole(check: str, earlier: _ByHost, later: _ByHost) -> Iterator[Change]:
    """Yields the regression of a check that passed everywhere, if a report doesn't say where it has stopped."""
    if earlier and all(run.entry.status == "pass" for runs in earlier.values() for run in runs):
        entries = (run.entry for runs in later.values() for run in runs if not run.entry.waived)
        if entry := next((entry for entry in entries if entry.status != "pass"), None):
            yield Change(check, "pass", entry.status, True, entry.reason or "")


def _own_steps(host: str, earlier: Sequence[_OnHost], later: Sequence[_OnHost]) -> Iterator[_Step]:
    whole = Part("host", host)
    were, are = ([*dict.fromkeys(part for run in runs for part in run.listed)] for runs in (earlier, later))
    # ROCm's suite names no device.
    if not (were or are) or (were == [whole] and whole not in are):
        yield whole, _pick(min, map(_worst, earlier)), _pick(max, map(_worst, later))
        return
    if are == [whole] and were and whole not in were:
        yield from ((part, _on(min, earlier, part), _on(max, later, whole)) for part in were)
        return
    steps = [(part, _on(min, earlier, part), _on(max, later, part)) for part in dict.fromkeys([*were, *are])]
    # If the check ran on another device than before, that one takes the first's place.
    left = [step for step in steps if not step[2] and step[1] and step[1].state == "pass"]
    for part, before, after in steps:
        if after and not before and left:
            yield part, left.pop(0)[1], after
        elif after or (before and before.state != "pass"):
            yield part, before, after
    yield from left


def _steps(host: str, model: PartOutcome | None, runs: Sequence[_OnHost]) -> Iterator[_Step]:
    """Compares a host with other hosts. They may have had other devices and ranks, so only some changes say much."""
    whole, now = Part("host", host), _pick(max, map(_worst, runs))
    if not runs:
        yield whole, model, None
    elif now and now.state in _FAILED:
        failed_too = model is not None and model.state in _FAILED
        for part in dict.fromkeys(part for run in runs for part in run.listed) or [whole]:
            outcome = _on(max, runs, part)
            if outcome and outcome.state in (("fail",) if failed_too else _FAILED):
                yield part, model, outcome
    elif now and any(now.state == run.entry.status for run in runs):
        yield whole, model, now


def _model(earlier: _ByHost) -> PartOutcome | None:
    """Returns a pass if a whole host has had one, and else the worst outcome."""
    outcomes = [each for runs in earlier.values() for each in map(_worst, runs) if each]
    return next((each for each in outcomes if each.state == "pass"), None) or _pick(max, outcomes)


def _states(by_host: _ByHost) -> set[str]:
    return {
        each.state for runs in by_host.values() for run in runs for each in (*run.listed.values(), run.rest) if each
    }


def _on(pick: _Pick, runs: Sequence[_OnHost], part: Part) -> PartOutcome | None:
    return _pick(pick, (run.listed.get(part, run.rest) for run in runs))


def _worst(run: _OnHost) -> PartOutcome | None:
    return _pick(max, run.listed.values()) or run.rest


def _pick(pick: _Pick, outcomes: Iterable[PartOutcome | None]) -> PartOutcome | None:
    return pick(filter(None, outcomes), key=lambda each: each.badness, default=None)
