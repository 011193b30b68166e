"""The `Nic` fixture, and the regions, queue pairs and work requests of a NIC check. See docs/extend/api.md."""

from hva.drivers.verbs.constants import Access, QpState, Status
from hva.kit.verbs.domain import Domain
from hva.kit.verbs.memory import HostRegion, Region, Remote
from hva.kit.verbs.nic import Nic
from hva.kit.verbs.qp import Endpoint, Qp, Shape
from hva.kit.verbs.work import Work, compare_swap, fetch_add, read, send, write

__all__ = [
    "Access",
    "Domain",
    "Endpoint",
    "HostRegion",
    "Nic",
    "Qp",
    "QpState",
    "Region",
    "Remote",
    "Shape",
    "Status",
    "Work",
    "compare_swap",
    "fetch_add",
    "read",
    "send",
    "write",
]
