"""The kinds of memory that a NIC may be given, and the routes by which it gets them."""

from typing import Literal

# The spellings are those of the checks' ids.
Memory = Literal[
    "device", "finegrain", "virtual", "host_default", "host_wc", "host_coherent", "host_noncoherent", "managed"
]
Route = Literal["regmr", "dmabuf_v1", "dmabuf_v2_pcie", "data_direct"]
# `untried`: no check of it ran, because the machine doesn't advertise it or a policy leaves it out.
RouteState = Literal["works", "fails", "untried"]

CATEGORY = "verbs/hip_mixed"
VIRTUAL_MEMORY_CHECK = "vat_vmm_dmabuf_reg_not_regmr"


def id_of(family: str, memory: Memory, route: Route) -> str:
    return f"{family}__{memory}__{route}"


def subject_of(check_id: str) -> tuple[str, str] | None:
    """Returns the memory and the route that a check of the category is about, if it is about one of each."""
    if check_id == VIRTUAL_MEMORY_CHECK:
        return "virtual", "dmabuf_v1"
    _, *subject = check_id.split("__")
    return (subject[0], subject[1]) if len(subject) == 2 else None
