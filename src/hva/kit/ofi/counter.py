"""A counter of the reads and writes that an endpoint has completed."""

from hva.drivers.ofi.constants import FI_WAIT_UNSPEC
from hva.drivers.ofi.structs import CntrAttr
from hva.drivers.ofi.tables import call
from hva.kit.ofi.domain import Domain
from hva.kit.outcomes import Mismatch
from hva.model.providers import core_provider

# Each wait that times out leaves a trigger behind on Cassini, so there should be few.
_WAIT_MS = 1000


class Counter:
    def __init__(self, domain: Domain) -> None:
        self.handle = domain.open("cntr_open", "cntr", CntrAttr(wait_obj=FI_WAIT_UNSPEC))
        # efa's wait reports success after five polls, whatever the count.
        self._wakes_early = core_provider(domain.offer.domain.provider) == "efa"

    def has_reached(self, count: int) -> bool:
        """Waits a while for that many completions. Raises Mismatch if the wait ends too soon, or there are more."""
        if call("cntr_wait", self.handle, count, _WAIT_MS):
            return False
        seen = call("cntr_read", self.handle)
        if seen > count or (seen < count and not self._wakes_early):
            text = f"the counter reads {seen} after a wait for {count} requests, which is all that were posted"
            raise Mismatch(text, call="fi_cntr_read", error="WRONG_COUNT")
        return bool(seen == count)

    def expect_no_error(self) -> None:
        if errors := call("cntr_readerr", self.handle):
            text = f"the counter has {errors} error(s), although every request succeeded"
            raise Mismatch(text, call="fi_cntr_readerr", error="WRONG_COUNT")
