"""One row of the table of rules, and the terms that rows are written in."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hva.diagnose.case import Case, End, Question
from hva.model.diagnosis import Seen
from hva.model.result import Evidence, Result
from hva.model.spec import Use

# Follows an experiment's name if the other end is to run it.
BACK = " back"


class Trigger(NamedTuple):
    """The kind of failure that a rule applies to."""

    words: str
    matches: Callable[[Case, Result], bool]


class Condition(NamedTuple):
    words: str
    holds: Callable[[Case, End], bool]


def _is_wrong(case: Case, failure: Result) -> bool:
    return failure.failed_by == "comparison" and not failure.synth


def _is_undelivered(case: Case, failure: Result) -> bool:
    unconnected = failure.call in ("ibv_modify_qp", "ibv_create_ah") or (
        failure.call.startswith("rdma_") and bool(failure.error)
    )
    lost = failure.symptom == "undelivered" or failure.error in ("RETRY_EXC_ERR", "WR_FLUSH_ERR", "TIMEOUT")
    return unconnected or lost or failure.synth == "timeout"


def _may_be_too_long(case: Case, failure: Result) -> bool:
    statuses = ("LOC_LEN_ERR", "REM_INV_REQ_ERR", "WR_FLUSH_ERR", "RETRY_EXC_ERR")
    return failure.symptom == "undelivered" or failure.error in statuses


def _lacks_locked_memory(case: Case, failure: Result) -> bool:
    return failure.call.startswith(("ibv_reg_", "ibv_create_")) and failure.error in ("ENOMEM", "EPERM")


def _is_miscomputed(case: Case, failure: Result) -> bool:
    return _is_wrong(case, failure) and case.spec.category in ("gpu/numerics", "gpu/memtest", "gpu/burn")


def _is_of_virtual_memory(case: Case, failure: Result) -> bool:
    refused = (failure.call, failure.error) == ("hipMemSetAccess", "hipErrorInvalidValue")
    return refused or (_is_wrong(case, failure) and case.spec.id.startswith("growing_reservations"))


def _error_ends_with(*names: str) -> Callable[[Case, Result], bool]:
    """Matches an error whatever its vendor's prefix."""
    return lambda case, failure: failure.error.endswith(names)


ANY = Trigger("any failure", lambda case, failure: True)
UNSTARTED = Trigger("the check can't start", lambda case, failure: not case.started)
EVERY_PORT = Trigger("one of the host's ports fails its loopback", lambda case, failure: bool(failure.failed_ports))
NO_MEMORY = Trigger("ENOMEM or EPERM from a registration or a new queue", _lacks_locked_memory)
NO_GID = Trigger("the port has no usable GID", lambda case, failure: failure.symptom == "no-gid")
LAYERS = Trigger(
    "one port is RoCE and the other InfiniBand", lambda case, failure: failure.symptom == "mixed-link-layers"
)
UNDELIVERED = Trigger("RETRY_EXC_ERR, WR_FLUSH_ERR, a wait in vain, or no connection", _is_undelivered)
TOO_LONG = Trigger("LOC_LEN_ERR, REM_INV_REQ_ERR, WR_FLUSH_ERR or RETRY_EXC_ERR", _may_be_too_long)
WRONG = Trigger("wrong data or a wrong completion", _is_wrong)
STUCK = Trigger("a timeout", lambda case, failure: failure.synth == "timeout" or failure.symptom == "stuck")
ECC = Trigger("an uncorrectable ECC error", _error_ends_with("ECC_UNCORRECTABLE", "ECCNotCorrectable"))
GPU_FULL = Trigger("out of memory", _error_ends_with("OUT_OF_MEMORY", "OutOfMemory", "MEM_OBJECT_ALLOCATION_FAILURE"))
MISCOMPUTED = Trigger("a wrong result in a numerical, memory or burn check", _is_miscomputed)
VMM = Trigger("hipMemSetAccess refuses a valid range, or a new mapping loses data", _is_of_virtual_memory)


def _gid_kinds(case: Case) -> set[bool]:
    return {end.gid.ipv4 for end in case.ends if end.gid}


def _on_other_rails(case: Case, end: End) -> bool:
    ports = (case.observations.get(Question("port", index)) for index in range(len(case.ends)))
    subnets = {port.subnet for port in ports if port and port.subnet}
    return len(subnets) == 2 and len({each.nic for each in case.ends}) == 2


ON_HIP = Condition("on HIP", lambda case, end: end.api == "hip")
ON_CUDA = Condition("on CUDA", lambda case, end: end.api == "cuda")
ROCE_V1 = Condition("the GID is RoCE v1", lambda case, end: end.gid is not None and end.gid.type == "IB/RoCE v1")
LINK_LOCAL = Condition("the GID is link-local", lambda case, end: end.gid is not None and end.gid.link_local)
TWO_FAMILIES = Condition("one GID is IPv4 and the other IPv6", lambda case, end: len(_gid_kinds(case)) == 2)
KNOWN_BUG = Condition("the check cites a vendor's ticket for it", lambda case, end: case.ticket is not None)
OTHER_RAILS = Condition("the NICs differ in name and subnet", _on_other_rails)


@dataclass(frozen=True)
class Rule:
    """A rule holds if the check uses `on`, and every other field matches. Experiments run in the order given.

    `says` may have {here}, {there}, {reason}, {state}, {ticket}, and the first and last experiments' {detail} and
    {last}.
    """

    cause: str
    on: Use
    trigger: Trigger
    seen: Mapping[str, tuple[Seen, ...]] = field(default_factory=dict)
    says: str = "{detail}"
    # The host checks find this very cause on the part. The finding then has their part and their remedy.
    in_state: bool = False
    given: Condition | None = None
    evidence: Evidence = "observed"
    # Within the host, where the part at fault is not the one that the check uses. It may have {ticket}.
    part: str = ""
    # What no later check can use.
    kills: Literal["nic", "gpu", "path"] | None = None
