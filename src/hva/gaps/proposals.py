"""Sets a library's calls against those that checks were recorded making: `proposed_tests.json`."""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import cmp_to_key
from typing import Literal

from msgspec import Struct, field

from hva.gaps.names import GPU_KINDS, Kind, base_name, declared, exercised_as, hip_twin, kind_of
from hva.gaps.scan import CallSite
from hva.gate.conditions import compare_versions

_NEARBY_LINES = 20
_MOST_LISTED = 8
# Advice on what a call's check should verify, by the first of these words that the call's name contains.
_ADVICE = {
    "memcpy|memset|post_|write|copy": "a pattern arrives whole in a poisoned target, and nothing beside it changes",
    "t?(send|recv|inject)": "a pattern arrives whole in a poisoned target, with the completion that is due",
    "launch": "the kernel's output replaces poison, and is there once the wait returns",
    "wait|synchronize|poll|record|event": "work behind it sees all that came before it, even when that is held up",
    "destroy|free|release|close|dereg|dealloc|unmap|unbind": "the object works until then, and nothing leaks",
    "export|import|ipc|handle": "a second process reads and writes the same memory through it",
    "alloc|create|reg|map|open|bind": "what it gives carries real data, and is freed without an error",
    "set|modify": "the new value reads back, and has its effect on real work",
    "get|query|is": "its answer equals a value set beforehand, or that of an independent source",
    "": "it succeeds, and has the effect that the vendor documents",
}


class Proposal(Struct, frozen=True, kw_only=True):
    call: str
    kind: Kind
    status: Literal["COVERED", "PROPOSE"]
    # The call that a check makes for it, and the checks that were recorded making that.
    exercised_as: str
    covered_by: tuple[str, ...] = ()
    # An id for `hva new`.
    id: str
    sites: tuple[str, ...] = ()
    calls_around: tuple[str, ...] = ()
    verify: str = ""
    check_class: str = field(name="class", default="MUST_PASS")
    when: str = "applies"


class Proposals(Struct, frozen=True, kw_only=True):
    format: Literal["hva-gaps-1"] = "hva-gaps-1"
    source: str
    covered: int
    total: int
    # The other libraries that the source uses, whose calls are in no count.
    unscanned: tuple[str, ...] = ()
    items: tuple[Proposal, ...]


def of_kind(sites: Sequence[CallSite], kind: Kind | None) -> list[CallSite]:
    """Selects one API's calls. Under `hip`, CUDA's count as their HIP twins, unless only a CUDA build has them."""
    if kind == "hip":
        sites = [site for site in sites if not _takes_cuda(site)]
        sites = [replace(site, name=hip_twin(site.name), guards=_only(site.guards, "rocm")) for site in sites]
    return [site for site in sites if kind in (None, kind_of(site.name))]


def existing(sites: Sequence[CallSite], known: Collection[str]) -> tuple[list[CallSite], list[str]]:
    """Selects the calls that a check could make, and returns notes on the rest. `known` has those that one has made."""
    real = declared().union(known)
    names = {site.name for site in sites}
    unknown = names - real
    without_driver_call = {name for name in names - unknown if exercised_as(name) not in real}
    reasons = {
        "no header that hva knows has them (a newer one may)": unknown,
        "CUDA's driver has no call for them (they run in a kernel, or in the runtime alone)": without_driver_call,
    }
    notes = [f"left out, as {why}: {', '.join(sorted(each))}" for why, each in reasons.items() if each]
    left_out = unknown | without_driver_call
    return [site for site in sites if site.name not in left_out], notes


def only_for_cuda(sites: Sequence[CallSite]) -> list[str]:
    """Returns the GPU calls that `of_kind` leaves out under `hip`."""
    kept = {site.name for site in of_kind(sites, "hip")}
    return sorted({site.name for site in sites if kind_of(site.name) in GPU_KINDS and hip_twin(site.name) not in kept})


def _takes_cuda(site: CallSite) -> bool:
    """Tells whether only a CUDA build compiles the call. A HIP build takes CUDA's version macros for 0."""
    return any(term.startswith("cuda>") for term in site.guards)


def propose(source: str, sites: Sequence[CallSite], recorded: Mapping[str, Collection[str]]) -> Proposals:
    """Lists each call as covered or proposed. `sites` are in file order; `recorded` has each check's symbols."""
    callers: dict[str, set[str]] = defaultdict(set)
    for check_id, symbols in recorded.items():
        for symbol in symbols:
            callers[base_name(symbol)].add(check_id)
    by_name: dict[str, list[CallSite]] = defaultdict(list)
    around: dict[str, Counter[str]] = defaultdict(Counter)
    for index, site in enumerate(sites):
        by_name[site.name].append(site)
        neighbours = sites[max(index - 2, 0) : index + 3] if site.line else ()
        around[site.name].update(other.name for other in neighbours if _is_near(site, other))
    items = [_item(name, by_name[name], around[name], callers[exercised_as(name)]) for name in sorted(by_name)]
    covered = sum(item.status == "COVERED" for item in items)
    return Proposals(source=source, covered=covered, total=len(items), items=tuple(items))


def _item(name: str, sites: Sequence[CallSite], around: Counter[str], callers: set[str]) -> Proposal:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", name).lower().replace(".", "_")
    return Proposal(
        call=name,
        kind=kind_of(name),
        status="COVERED" if callers else "PROPOSE",
        exercised_as=exercised_as(name),
        covered_by=tuple(sorted(callers)[:_MOST_LISTED]),
        id=f"{words}_works",
        sites=tuple(dict.fromkeys(f"{site.path}:{site.line}" if site.line else site.path for site in sites)),
        calls_around=tuple(other for other, _ in around.most_common(_MOST_LISTED)),
        verify=next(advice for hints, advice in _ADVICE.items() if re.search(f"_({hints})", words)),
        when=";".join([*_when(sites, "rocm" if kind_of(name) == "hip" else "cuda"), "applies"]),
    )


def _when(sites: Sequence[CallSite], subject: str) -> list[str]:
    """Returns the loosest condition under which the library makes the call."""
    guards = [_only(site.guards, subject) if kind_of(site.name) in GPU_KINDS else frozenset() for site in sites]
    terms = set(frozenset.intersection(*guards))
    since = [[term.partition(">=")[2] for term in each if ">=" in term] for each in guards]
    if all(since):
        order = cmp_to_key(compare_versions)
        terms = {term for term in terms if ">=" not in term}
        terms.add(f"{subject}>={min((max(versions, key=order) for versions in since), key=order)}")
    return sorted(terms)


def _only(guards: frozenset[str], subject: str) -> frozenset[str]:
    return frozenset(term for term in guards if term.startswith(subject))


def _is_near(site: CallSite, other: CallSite) -> bool:
    return other.name != site.name and other.path == site.path and abs(other.line - site.line) <= _NEARBY_LINES
