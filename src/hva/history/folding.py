"""Decides which part a trouble of several belongs to, and makes one line of a trouble that many parts share."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from msgspec.structs import replace

from hva.history.tracks import Track
from hva.model.history import Change, Trouble

T = TypeVar("T", bound=Trouble)
Group = tuple[Track, ...]

# Among more suspects than this, being one says nothing against a part.
_MOST_SUSPECTS = 4
_FEWEST_TO_FOLD = 4


def likeliest(suspects: Group, counts: Mapping[Track, int]) -> Group:
    """Returns those that were suspected most often. That clears the changing partners of a bad part."""
    most = max(counts[track] for track in suspects) if len(suspects) <= _MOST_SUSPECTS else 0
    return tuple(sorted({track for track in suspects if counts[track] >= most}, key=lambda track: track.number))


def shared_changes(of_each: Sequence[Iterable[Change]]) -> tuple[Change, ...]:
    """Returns the changes that more than half of the parts had, each at its earliest time."""
    kinds = [{(change.what, change.before, change.after): change for change in changes} for changes in of_each]
    counts = Counter(kind for each in kinds for kind in each)
    shared = (kind for kind, count in counts.items() if 2 * count > len(kinds))
    return tuple(min((each[kind] for each in kinds if kind in each), key=lambda one: one.time) for kind in shared)


def folded(troubles: Iterable[T], likeness: Callable[[T], Hashable]) -> list[T]:
    """Joins the troubles of single parts that are alike. The first stands for them all. None is like nothing."""
    groups: dict[Hashable, list[T]] = {}
    for number, trouble in enumerate(troubles):
        key = likeness(trouble) if trouble.scope in ("part", "together") else None
        groups.setdefault(number if key is None else (key,), []).append(trouble)
    return [each for group in groups.values() for each in (group if len(group) < _FEWEST_TO_FOLD else [_joined(group)])]


def _joined(group: Sequence[T]) -> T:
    return replace(
        group[0],
        scope="each",
        parts=tuple(dict.fromkeys(part for each in group for part in each.parts)),
        since=min(each.since for each in group),
        changes=shared_changes([each.changes for each in group]),
    )
