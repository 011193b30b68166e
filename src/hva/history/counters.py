"""Judges one error counter over many runs and reboots."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import pairwise

from hva.diagnose.counters import ALARMS, of_the_hardware

FEWEST_READINGS = 3
# A counter is gathering errors if it rose between the last readings twice in a row, or so often among so many.
_OFTEN, _LATELY = 3, 8
# Slingshot's link layer replays on healthy cables too, and no limit for that is known.
_WITHOUT_A_LIMIT = ("hni_llr_?x_replay_event",)
_LINK_DOWNS = next(alarm.counters for alarm in ALARMS if alarm.cause == "link-flap")
# A link goes down when its host boots, and again when the driver sets it up.
_DOWNS_OF_A_BOOT = 2


@lru_cache(maxsize=4096)
def tolerated_between_runs(counter: str) -> int | None:
    """Returns how far a healthy part may raise the counter, or None if it says nothing of a part's health."""
    if not of_the_hardware({counter: 1}) or _is_among(counter, _WITHOUT_A_LIMIT):
        return None
    return min((alarm.tolerated for alarm in ALARMS if _is_among(counter, alarm.counters)), default=0)


def _is_among(counter: str, globs: Sequence[str]) -> bool:
    return any(fnmatchcase(counter, glob) for glob in globs)


def rises_of(counter: str, counts: Sequence[int], boots: Sequence[str]) -> list[int]:
    """Returns the errors between each two readings.

    Some counters outlast a boot. One is taken to start from zero only if a boot has been seen to lower it.
    """
    steps = [
        (was, now, one != other) for (was, now), (one, other) in zip(pairwise(counts), pairwise(boots), strict=True)
    ]
    restarts = any(now < was and booted for was, now, booted in steps)
    excused = _DOWNS_OF_A_BOOT if counter in _LINK_DOWNS else 0
    return [
        max((now if now < was or (booted and restarts) else now - was) - excused * (booted or now < was), 0)
        for was, now, booted in steps
    ]


def onset_of(counter: str, rises: Sequence[int]) -> int | None:
    """Returns the first rise of the spell that is still going on, if there is one."""
    tolerated = tolerated_between_runs(counter) or 0
    risen = [index for index, rise in enumerate(rises) if rise > tolerated]
    lately = [index for index in risen if index >= len(rises) - _LATELY]
    if len(lately) < _OFTEN and lately[-2:] != [len(rises) - 2, len(rises) - 1]:
        return None
    return max((later for earlier, later in pairwise(risen) if later - earlier >= _LATELY), default=risen[0])
