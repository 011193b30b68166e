"""The kit for host checks: `Machine`, and the declarations of such checks and of their faults."""

from collections.abc import Callable, Iterable

from hva.diagnose.table import cause_of
from hva.kit.binding import explains_arguments
from hva.kit.check import Body, check
from hva.kit.faults import Fault
from hva.kit.host.fixture import Damage, Machine, Spoiler
from hva.kit.needs import Need, lacks_hardware, need
from hva.model.spec import Unmet

__all__ = ["Damage", "Machine", "causes", "host_check"]


@explains_arguments('@host_check("site")')
def host_check(
    family: str, *catches: Fault, needs: Iterable[Need] = (), timeout_s: float = 30
) -> Callable[[Body], Body]:
    """Declares a quick check in the category `host/FAMILY` that runs once on each host."""
    if not isinstance(family, str):
        raise TypeError('host_check needs parentheses and a family; write it as @host_check("site")')
    return check(
        category=f"host/{family}", scope="host", level="quick", catches=catches, needs=needs, timeout_s=timeout_s
    )


@explains_arguments('@causes("numa-balancing"), on a fault. `cause` declares a new cause')
def causes(cause: str, *, gates: bool = True) -> Callable[[Callable[[Machine], Damage | None]], Fault]:
    """Makes a fault of a function that says how to damage a machine, or gives None where it can't be done.

    The fault is caught by a new finding of that cause, which must also fail the check if it `gates`.
    """
    if callable(cause):
        raise TypeError('causes needs parentheses and a code; write it as @causes("numa-balancing")')
    cause_of(cause)

    def declare(damage_to: Callable[[Machine], Damage | None]) -> Fault:
        name, spoiler = damage_to.__name__, Spoiler(damage_to)
        place = need(f"a place for {damage_to.__module__}.{name}", spoiler=spoiler)(_has_place)
        return Fault(name, cause, spoiler, caught_by="gating finding" if gates else "finding", needs=(place,))

    return declare


def _has_place(machine: Machine, spoiler: Spoiler) -> Unmet | None:
    return None if spoiler(machine) else lacks_hardware("this machine has no part that could have the fault")
