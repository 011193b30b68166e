"""Declares a collective check in each of its scopes."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from hva.kit.check import Body, check
from hva.kit.faults import Fault, driver_fault, drop, flip_bit, stall
from hva.kit.needs import Need
from hva.model.metric import Span
from hva.model.spec import Use

_LIMITS_S: dict[Span, float] = {"host": 90, "nics": 180, "cluster": 180}
# A library takes any link between GPUs and any NIC that it finds.
_USES: dict[Span, tuple[Use, ...]] = {"host": (), "nics": ("nic",), "cluster": ("optional nic",)}


def collective_check(
    span: Span,
    name: str,
    *,
    needs: Iterable[Need] = (),
    catches: Iterable[Fault] = (),
    given: Mapping[str, Any] | None = None,
) -> Callable[[Body], Body]:
    """Registers a check as `SPAN_NAME`. It is disruptive: a collective that hangs keeps its GPUs spinning."""
    return check(
        f"{span}_{name}",
        category=f"collective/{span}",
        needs=needs,
        catches=catches,
        timeout_s=_LIMITS_S[span],
        fresh_process=span == "nics",
        disruptive=True,
        scope="gpu",
        uses=("collective", *_USES[span]),
        given=given,
    )


def one_rank_faults(op: str) -> list[Fault]:
    """Returns a dropped, a corrupted, a stale and a stalled collective."""
    return [drop(op), flip_bit(op), driver_fault("stale", op), stall(op)]
