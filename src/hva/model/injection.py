"""The fault to inject into one run of a check, and the trace that the run gives back."""

from typing import Literal

from msgspec import Struct

# The faults of the walk and the sweep. `lose`: this call and all later ones fail, as on a device that is gone.
FaultKind = Literal["fail", "lose", "stall", "drop", "corrupt", "shift"]


class Site(Struct, frozen=True):
    """A driver call, and the chain of source positions that leads to it. The turns of a loop share one."""

    key: int
    op: str
    symbol: str
    # For people: `copies.py:39`.
    place: str
    # The call belongs to the set-up or to the oracle.
    spared: bool = False
    in_child: bool = False

    def __str__(self) -> str:
        return f"{self.symbol} at {self.place}" + (", in a child" if self.in_child else "")


class Injection(Struct, frozen=True, omit_defaults=True):
    """The fault for one rank's run of a check. With no field set, the run has no fault and lists its call sites."""

    # The position of a fault among those that the check declares.
    declared: int | None = None
    # Or a fault for the first call at a site. Without a site the fault is another rank's, and only leaks are traced.
    kind: FaultKind | None = None
    site: Site | None = None


class Trace(Struct, frozen=True):
    """The injector's record of one run. `Result.faults_fired` says how often the fault took effect."""

    # Only a run without a fault lists them.
    sites: tuple[Site, ...] = ()
    # A call was reached for which the fault has no meaning.
    declined: bool = False
    # Why the check may go on without the call that the fault hit.
    fallback: str = ""
    # The check left objects open on purpose, because closing them could hang or crash.
    abandoned: bool = False
    # The driver's objects and the file descriptors that the check left behind.
    leaks: tuple[str, ...] = ()
    leaked_descriptors: tuple[str, ...] = ()
