"""Tells when a limit of hva's own process explains a failure, so that no device is blamed for it."""

import re
from collections.abc import Mapping
from typing import NamedTuple

from hva.diagnose.table import finding
from hva.model.facts import HostFacts
from hva.model.parts import Part
from hva.model.result import Finding, Result
from hva.model.settings import Config
from hva.model.units import GiB, MiB

# The bare name ENOMEM is left out: from verbs it means the memory-lock limit, which is the job's too.
_NO_MEMORY = (
    "OUT_OF_(HOST_)?MEMORY|OutOfMemory|OUT_OF_RESOURCES|ALLOCATION_FAILURE|MemoryError|Cannot allocate memory|"
    "bad_alloc|[Oo]ut of memory|failed to map segment|can't start new thread"
)
# Python gives a refused fork as EAGAIN with no path after it.
_NO_PROCESS = "(?m)^BlockingIOError: .* unavailable$|can't start new thread|pthread_create"


class _Limit(NamedTuple):
    flag: str
    # With the limit's value in place of {}.
    words: str
    # What drivers, libraries and Python say when they reach it.
    symptom: str
    # One above this is too high to be the cause.
    ample: float
    unit: int = 1


_LIMITS = (
    _Limit("-n", "{} open files", "Too many open files|EMFILE", float("inf")),
    _Limit("-t", "{} s of CPU time", "SIGXCPU|died of SIGKILL", 3600),
    # GPU drivers reserve addresses for all the memory of the host and its GPUs.
    _Limit("-v", "{} MiB of address space", _NO_MEMORY, 1024 * GiB, MiB),
    _Limit("-d", "{} MiB of data", _NO_MEMORY, 64 * GiB, MiB),
    _Limit("-f", "files of {} MiB", "File too large|EFBIG|SIGXFSZ", float("inf"), MiB),
    _Limit("-u", "{} processes and threads", _NO_PROCESS, 4096),
)


def limit_reached(limits: Mapping[str, int], text: str) -> str | None:
    """Names the limit that gives errors such as this text, if hva runs under one."""
    for flag, words, symptom, ample, unit in _LIMITS:
        if flag in limits and limits[flag] <= ample and re.search(symptom, text):
            return f"hva itself is limited to {words.format(limits[flag] // unit)} (ulimit {flag})"
    return None


def limit_finding(facts: HostFacts, failure: Result) -> Finding | None:
    # The simulator's memory is files, and it prints why the kernel refused one.
    last_words = failure.output if failure.synth == "crash" or facts.runtime.simulated else ""
    if failure.failed_by == "partner" or not (limit := limit_reached(facts.limits, f"{failure.reason}\n{last_words}")):
        return None
    part = Part("run", device=f"hva on {facts.name}")
    return finding("process-limit", part, f"{limit}, and ran out: {failure.reason}", "hypothesis")


def slow_start(config: Config) -> str:
    return (
        f"hva's own start took longer than probe_timeout_s ({config.probe_timeout_s:g} s), which says nothing of the "
        "devices; raise that setting, or install hva on a faster file system"
    )
