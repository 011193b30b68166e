"""Judges the rates of briefly loaded parts against their siblings and their links, and names the crippled ones."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.measure.samples import upper_quartile
from hva.model.facts import RankSlot
from hva.model.parts import Part, combination
from hva.model.rate import LEAST_SHARE, Path, Rate
from hva.model.result import Finding, Result

_CAUSES: dict[Path, str] = {
    "memory": "gpu-memory-slow",
    "host link": "host-link-slow",
    "peer link": "peer-link-slow",
    "nic": "nic-slow",
}
_STUCK = "pcie-stuck-at-gen1"


class _Siblings:
    """The usual rate of each kind of part. It is the upper quartile, so that several slow parts hide none."""

    def __init__(self, results: Mapping[RankSlot, Result], healthy: Mapping[RankSlot, Result] | None = None) -> None:
        """Takes one run's results. A proof adds those without its fault, which count as other parts."""
        best: dict[Hashable, dict[Hashable, float]] = {}
        for number, run in enumerate((results, healthy or {})):
            for slot, rate in ((slot, rate) for slot, result in run.items() for rate in result.rates):
                alike, part = best.setdefault(_kind(slot, rate), {}), (number, slot.host, rate.parts)
                alike[part] = max(rate.best, alike.get(part, 0))
        self._usual = {kind: upper_quartile(alike.values()) for kind, alike in best.items() if len(alike) > 1}

    def usual(self, slot: RankSlot, rate: Rate) -> float | None:
        """Returns the GB/s of its siblings; None if it has none."""
        return self._usual.get(_kind(slot, rate))


def _kind(slot: RankSlot, rate: Rate) -> Hashable:
    return rate.path, rate.kind, None if rate.across_hosts else slot.host


class _Shortfall(NamedTuple):
    rate: Rate
    # The GB/s that would do.
    wanted: float
    cause: str
    summary: str


def _shortfall(rate: Rate, usual: float | None) -> _Shortfall | None:
    bounds = {f"its siblings' {usual:.3g} GB/s": usual} if usual else {}
    bounds |= {f"the {rate.link.rate:.3g} GB/s of {rate.link.name}": rate.link.rate} if rate.link else {}
    missed = {words: bound for words, bound in bounds.items() if rate.best < LEAST_SHARE * bound}
    wanted, seen = LEAST_SHARE * max(bounds.values(), default=0), f"{rate.name} carries {rate.best:.3g} GB/s"
    if rate.stuck_at:
        summary = f"{seen}, and the link stays at {rate.stuck_at.name} under load"
        return _Shortfall(rate, max(wanted, rate.stuck_at.rate), _STUCK, summary)
    against = " and of ".join(missed)
    return _Shortfall(rate, wanted, _CAUSES[rate.path], f"{seen}, under a third of {against}") if missed else None


def _shortfalls(slot: RankSlot, result: Result, siblings: _Siblings) -> list[_Shortfall]:
    return [each for rate in result.rates if (each := _shortfall(rate, siblings.usual(slot, rate)))]


def to_try_again(results: Mapping[RankSlot, Result]) -> dict[RankSlot, tuple[tuple[str, float], ...]]:
    """Returns the name of each rate that falls short, with the GB/s that would do."""
    siblings = _Siblings(results)
    short = {slot: _shortfalls(slot, result, siblings) for slot, result in results.items()}
    return {slot: tuple((each.rate.name, each.wanted) for each in own) for slot, own in short.items() if own}


def better_try(first: Result, second: Result) -> Result:
    """Returns the second try, with the better of two rates for each part. Only it says whether a link is stuck.

    If it has found a part busy, and so left its rate out, the check has not covered that part.
    """
    earlier = {rate.name: rate.best for rate in first.rates}
    rates = tuple(replace(rate, best=max(rate.best, earlier.get(rate.name, 0))) for rate in second.rates)
    if first.outcome == "fail":
        return replace(first, rates=rates or first.rates)
    declined = second.outcome == "pass" and len(rates) < len(earlier)
    outcome = "na" if declined else second.outcome
    return replace(second, outcome=outcome, rates=rates, duration_ms=first.duration_ms + second.duration_ms)


def judged(
    results: Mapping[RankSlot, Result], healthy: Mapping[RankSlot, Result] | None = None
) -> dict[RankSlot, Result]:
    """Turns each result's rates into its outcome and reason. Those that fall short have had their second try.

    A proof makes none, and gives the `healthy` results of its run without the fault.
    """
    siblings, tries = _Siblings(results, healthy), "" if healthy else ", also in a second try alone"
    return {
        slot: replace(_verdict(slot, result, siblings, tries), rates=()) if result.rates else result
        for slot, result in results.items()
    }


def is_crippled(result: Result) -> bool:
    return any(each.cause in (_STUCK, *_CAUSES.values()) for each in result.findings)


def _verdict(slot: RankSlot, result: Result, siblings: _Siblings, tries: str) -> Result:
    short = _shortfalls(slot, result, siblings)
    if result.outcome == "fail":
        slow = (_finding(part, own, tries) for part, own in _by_part(short, result.rates).items()) if short else ()
        return replace(result, findings=(*slow, *result.findings))
    if not short:
        return replace(result, reason="; ".join(filter(None, (*_seen(slot, result.rates, siblings), result.reason))))
    sure = [each for each in short if each.cause == _STUCK or each.rate.independent or not slot.busy_gpus]
    if not sure:
        reason = f"{short[0].summary}; that is not judged, because {slot.busy_gpus[0][1]}"
        return replace(result, outcome="na", reason=reason)
    stuck = [each for each in sure if each.cause == _STUCK]
    found = [_finding(part, own, tries) for part, own in _by_part(stuck or sure, result.rates).items()]
    reason = found[0].summary + (f" (and {len(found) - 1} more part(s))" if found[1:] else "")
    result = replace(result, findings=(*found, *result.findings), explained_by="findings")
    return replace(result, outcome="fail", reason=reason, failed_by="comparison")


def _seen(slot: RankSlot, rates: Sequence[Rate], siblings: _Siblings) -> Iterator[str]:
    """Says what was carried, and what had nothing to be held against."""
    low, high = (f"{choose(rate.best for rate in rates):.3g}" for choose in (min, max))
    yield f"{low} GB/s" if low == high else f"{low} to {high} GB/s"
    if alone := [rate.name for rate in rates if not rate.link and siblings.usual(slot, rate) is None]:
        which = "" if len(alone) == len(rates) else f" of {alone[0]}" + f" and {len(alone) - 1} more" * bool(alone[1:])
        yield f"the speed{which} is not judged: there is no sibling, and no link's rate to hold it against"


def _by_part(short: Sequence[_Shortfall], rates: Sequence[Rate]) -> dict[Part, list[_Shortfall]]:
    """Blames a GPU whose links to all its peers are slow, where it has several and they have better ones."""
    linked = {frozenset(rate.parts) for rate in rates if rate.parts[1:]}
    slow = {frozenset(each.rate.parts) for each in short}
    links_of: dict[Part, set[frozenset[Part]]] = {}
    for pair in linked:
        for gpu in pair:
            links_of.setdefault(gpu, set()).add(pair)
    at_fault = {gpu for gpu, own in links_of.items() if len(own) > 1 and own <= slow}
    blamed: dict[Part, list[_Shortfall]] = {}
    for each in short:
        if len(linked) > 1 and slow == linked:
            parts = [Part("host", each.rate.parts[0].host)]
        else:
            parts = [gpu for gpu in each.rate.parts if gpu in at_fault]
        for part in parts or [combination(sorted(each.rate.parts, key=str))]:
            blamed.setdefault(part, []).append(each)
    return blamed


def _finding(part: Part, short: Sequence[_Shortfall], tries: str) -> Finding:
    worst = min(short, key=lambda each: each.rate.best)
    others = [each.rate.name for each in short if each is not worst]
    more = f"; so does {others[0]}" if len(others) == 1 else f"; so do {len(others)} more links" if others else ""
    return finding(worst.cause, part, worst.summary + tries + more, "observed")
