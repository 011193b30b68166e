"""One run of one check in a worker, and the base of what a check may ask for."""

import random
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Protocol, TypeVar, cast

from hva.drivers.call_hooks import CALL_HOOKS, spared
from hva.inject.injector import active_injector
from hva.kit.outcomes import remember
from hva.model.burn import BurnShare
from hva.model.collective import Route
from hva.model.facts import HostFacts, RankSlot
from hva.model.metric import Metric
from hva.model.result import Finding
from hva.model.settings import Settings
from hva.model.spec import GroupKind
from hva.model.telemetry import Readings

if TYPE_CHECKING:
    from hva.kit.needs import Need

T = TypeVar("T")
F = TypeVar("F", bound="Fixture")

_warm: dict[Hashable, tuple[Any, set[str]]] = {}


def warm(key: Hashable, make: Callable[[], T]) -> T:
    """Makes something once in this worker's life, such as a context. No fault touches its making."""
    if key not in _warm:
        earlier, CALL_HOOKS.calls = CALL_HOOKS.calls, set()
        try:
            with spared(), injector.lasting() if (injector := active_injector()) else nullcontext():
                _warm[key] = make(), CALL_HOOKS.calls
        finally:
            CALL_HOOKS.calls = earlier
    made, calls = _warm[key]
    CALL_HOOKS.calls |= calls  # Each check that uses it rests on them.
    return cast(T, made)


def forget_warm(is_gone: Callable[[Hashable], bool]) -> None:
    """Has `warm` make the things under these keys again, since the driver has destroyed them."""
    for key in list(filter(is_gone, _warm)):
        del _warm[key]


class Link(Protocol):
    """The way to the other members of a group. Each message goes to or comes from member 0."""

    # Our index in the group, and how many members it has.
    member: int
    size: int

    def send(self, member: int, payload: bytes) -> None: ...

    def receive(self, member: int, meanwhile: Sequence[Callable[[], object]] = ()) -> bytes:
        """Returns that member's next message. Raises PartnerLost if it has ended, or any member has failed.

        It calls each of `meanwhile` again and again while it waits: every millisecond, if one returns true.
        """

    def receive_any(self, within_s: float) -> tuple[int, bytes] | None:
        """Returns a member and its message, or None if none comes in that time. Raises PartnerLost."""

    def poll(self) -> None:
        """Raises PartnerLost if a member has failed. Never blocks."""


class Death(NamedTuple):
    """How a process has ended: in words, and by which signal if any."""

    words: str = "was lost"
    signal: int = 0


class ChildSpawner(Protocol):
    """The way to processes that have never loaded a driver."""

    def start(self, descriptors: Sequence[int]) -> Callable[[], Death]:
        """Runs `child.serve` with them in a new process. Returns what ends that process and tells how it ended."""


@dataclass
class Trial:
    """One run of one check, and the state that its fixtures share. A check may ask for it too."""

    check_id: str
    settings: Settings
    facts: HostFacts
    slot: RankSlot
    link: Link | None = None
    # What keeps a GPU that the check works on busy, so that no figure would be the hardware's.
    busy: str = ""
    spawner: ChildSpawner | None = None
    # Does as the spawner does, in another worker, for the GPU of this ordinal. None if no worker may be borrowed.
    lender: Callable[[Sequence[int], int], Callable[[], Death]] | None = None
    # The check's time limit.
    limit_s: float = 3600.0
    # On member 0 of a collective: what to call each member's GPU.
    members: Sequence[str] = ()
    suspects: tuple[int, ...] = ()
    # Its part in a burn, and the way of its readings to the launcher, which any thread may use.
    burn: BurnShare | None = None
    send_readings: Callable[[Readings], None] = lambda readings: None
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # What the Meter has delivered, and why it hasn't delivered more.
    metrics: list[Metric] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)
    # The ordinals of the GPUs that it has opened, and the ports, as `mlx5_0:1`.
    gpus: set[int] = field(default_factory=set)
    ports: set[str] = field(default_factory=set)
    route: Route | None = None
    # What must be called while the check waits, for its transfers and its partner's to go on.
    pollers: list[Callable[[], object]] = field(default_factory=list)
    releases: list[Callable[[], object]] = field(default_factory=list)
    _fixtures: dict[type, Any] = field(default_factory=dict)

    def fixture(self, kind: type[F]) -> F:
        """Returns this trial's one instance of a fixture."""
        if kind not in self._fixtures:
            with spared():
                self._fixtures[kind] = kind(self)
        return cast(F, self._fixtures[kind])

    @property
    def parts(self) -> set[str]:
        """Returns the kinds of device that its fixtures stand for."""
        return {fixture.part for fixture in self._fixtures.values() if fixture.part}

    @property
    def group(self) -> GroupKind:
        """Returns the kind of group that its fixtures ask for."""
        return next((fixture.group for fixture in self._fixtures.values() if fixture.group != "rank"), "rank")

    def defer(self, release: Callable[[], object]) -> None:
        """Calls `release` when the check ends, last deferred first. If it raises, the check fails."""
        self.releases.append(release)

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Frees what the block makes as soon as it ends. The first error, the block's or a free's, is raised."""
        earlier, errors = len(self.releases), list[Exception]()
        first_failure = CALL_HOOKS.crash_record.first_failure
        try:
            yield
        except Exception as error:
            remember(error)
            raise
        finally:
            while len(self.releases) > earlier:
                try:
                    self.releases.pop()()
                except Exception as error:
                    errors.append(error)
            CALL_HOOKS.crash_record.first_failure = first_failure  # The check may yet deal with the error.
        if errors:
            raise errors[0]

    def note(self, text: str) -> None:
        """Adds to the detail that is shown beside a passed check."""
        if text not in self.notes:
            self.notes.append(text)

    def size(self, wanted: int) -> int:
        """Returns `wanted`, or `--max-bytes` if that is less."""
        return min(wanted, self.settings.max_bytes or wanted)

    def sizes(self, *wanted: int) -> list[int]:
        """Returns each size under `--max-bytes`, without the repeats that this makes."""
        return list(dict.fromkeys(map(self.size, wanted)))

    def random(self, purpose: str) -> random.Random:
        """Returns a generator that `--seed` repeats."""
        return random.Random(f"{self.settings.seed}/{self.check_id}/{purpose}")

    def heed_partner(self) -> None:
        """Raises PartnerLost if another rank of the group has failed. A long wait calls it now and then."""
        if self.link:
            self.link.poll()


class Fixture:
    """Something that a check asks for by the type of a parameter. It owns what it hands out, through `Trial.defer`."""

    # What every check that asks for it needs.
    needs: ClassVar[tuple["Need", ...]] = ()
    # The kind of device that it stands for: `gpu` or `nic`.
    part: ClassVar[Literal["gpu", "nic"] | None] = None
    # The ranks that run a check together if it asks for this.
    group: ClassVar[GroupKind] = "rank"
    # It works on a saved machine too.
    replayable: ClassVar[bool] = False
    measures: ClassVar[bool] = False

    def __init__(self, trial: Trial) -> None:
        self.trial = trial

    @property
    def device_name(self) -> str:
        """Returns what findings and figures call the device that it stands for; empty if it stands for none."""
        placement = self.trial.slot.placement
        if self.part == "gpu":
            return self.trial.facts.runtime.label(getattr(self, "ordinal", placement.gpu))
        return str(getattr(self, "sysfs", placement.hca)) if self.part else ""
