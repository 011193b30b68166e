"""What `hva history` finds, and its JSON form. Times are in UTC."""

from datetime import datetime
from typing import Literal

from msgspec import Struct

from hva.model.parts import Part, PartKind

# `started`: the report gives its time. `name`: a date in its path. `file`: the time at which the file was last changed.
DatedBy = Literal["started", "name", "file"]
# What a trouble's `parts` are. `part`: the one at fault. `together`: parts that were only seen at fault together.
# `place`: the cards that failed in one place, one after another. `each`: parts that have the same trouble.
# `fleet`: the parts whose median has it.
Scope = Literal["part", "together", "place", "each", "fleet"]
Point = tuple[datetime, float]


class Source(Struct, frozen=True, kw_only=True):
    path: str
    time: datetime
    dated_by: DatedBy
    # Why the run ended early.
    stopped: str | None


class PassedOver(Struct, frozen=True):
    path: str
    # It begins with the path.
    message: str


class Subject(Struct, frozen=True, kw_only=True):
    """A part that was followed, in the place where it was last seen. Empty text means unknown."""

    kind: PartKind
    host: str
    device: str
    model: str = ""
    # A part that has neither, or only such as other parts have too, is followed by its place.
    id: str = ""
    serial: str = ""
    # When it was last seen, if a later report of its host lacks it.
    gone_after: datetime | None = None

    def __str__(self) -> str:
        return str(Part(self.kind, self.host, self.device))


class Change(Struct, frozen=True):
    # The first run that has it.
    time: datetime
    # `place`, `card`, `chassis`, `firmware`, `NIC driver`, or a key of the inventory's `versions`.
    what: str
    before: str
    after: str


class Failure(Struct, frozen=True, kw_only=True):
    """All that failed on a part in one run."""

    time: datetime
    report: str
    # Where the part was then.
    place: str
    causes: tuple[str, ...]
    checks: tuple[str, ...]
    summary: str
    waived: bool


class Trouble(Struct, frozen=True, kw_only=True):
    scope: Scope
    parts: tuple[Subject, ...]
    # The first run that shows it, and what changed at about that time.
    since: datetime
    changes: tuple[Change, ...]


class Failing(Trouble, frozen=True, kw_only=True):
    failures: tuple[Failure, ...]
    # The other runs in which one of those checks ran.
    passes: tuple[datetime, ...]


class Slowing(Trouble, frozen=True, kw_only=True):
    check: str
    metric: str
    unit: str
    # The software that did the hardware's work, if any.
    stand_in: str
    shape: Literal["gradual", "step"]
    before: float
    now: float
    # The share of its speed that it has lost beyond what its peers have: in all, and in a week if it is gradual.
    loss: float
    weekly_loss: float | None
    points: tuple[Point, ...]
    # What it would have measured, had it gone with the median of its peers.
    expected: tuple[Point, ...]
    # Its other figures that have fallen.
    others: tuple[str, ...] = ()


class Gathering(Trouble, frozen=True, kw_only=True):
    counter: str
    rise: int
    # The errors since its first reading, summed over reboots.
    points: tuple[Point, ...]
    # Its other counters that keep rising.
    others: tuple[str, ...] = ()


class Move(Struct, frozen=True):
    part: Subject
    time: datetime
    before: str
    after: str


class History(Struct, frozen=True, kw_only=True):
    schema_version: int = 1
    # From the oldest to the newest.
    reports: tuple[Source, ...]
    # The paths of further copies of those.
    copies: tuple[str, ...]
    passed_over: tuple[PassedOver, ...]
    hosts: int
    cards: int
    # The cards that have no unique id or serial.
    cards_by_place: int
    # The cards whose error counters were read often enough to judge.
    cards_with_counters: int
    # The figures of single parts that were measured often enough to judge, and those that were not.
    series: int
    short_series: int
    failing: tuple[Failing, ...]
    slowing: tuple[Slowing, ...]
    gathering: tuple[Gathering, ...]
    moves: tuple[Move, ...]
