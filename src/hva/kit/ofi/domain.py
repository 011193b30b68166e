"""An open fabric and domain."""

import ctypes
import errno
import itertools
from typing import Any

from hva.drivers.call_hooks import CALL_HOOKS
from hva.drivers.errors import DriverError
from hva.drivers.ofi.constants import FI_EFA_FEATURE_OPS
from hva.drivers.ofi.structs import EfaFeatureOps
from hva.drivers.ofi.tables import OFI, attempt, call
from hva.inject.injector import note_abandoned
from hva.kit.ofi.offers import Offer
from hva.kit.trial import Trial


class Domain:
    """A device as one protocol uses it. It stays open for as long as the check runs."""

    def __init__(self, trial: Trial, offer: Offer) -> None:
        self.trial, self.offer, self.info = trial, offer, offer.info
        # For messages: `node7/cxi0`.
        self.name = f"{trial.facts.name}/{offer.domain.nic}"
        # For a provider that leaves the keys of regions to us.
        self.keys = itertools.count(1)
        # After a message that has stopped halfway, tcp refuses to close its endpoint or what that endpoint held.
        self.may_stay_busy = False
        self._is_abandoned = False
        OFI.call("fabric", self.info.fabric_attr, fabric := ctypes.c_void_p(), None)
        self._fabric = fabric.value or 0
        trial.defer(lambda: self.close("fabric", self._fabric))
        call("domain", self._fabric, self.info, domain := ctypes.c_void_p(), None)
        self.handle = domain.value or 0
        trial.defer(lambda: self.close("domain", self.handle))
        if trial.facts.topology.nic(offer.domain.nic):
            trial.ports.add(f"{offer.domain.nic}:1")

    def has_feature(self, name: str) -> bool:
        """Asks for one of EFA's named features. An older release, or another provider, has none."""
        code = attempt("open_ops", self._fabric, FI_EFA_FEATURE_OPS, 0, table := ctypes.c_void_p(), None)
        if code not in (0, errno.ENOSYS, errno.EINVAL):
            raise OFI.error("open_ops", code)
        if code:
            return False
        CALL_HOOKS.calls.add("fi_efa_feature_ops.query")
        return bool(EfaFeatureOps.from_address(table.value or 0).query(name.encode()))

    def open(self, op: str, kind: str, attributes: Any) -> int:
        """Opens a queue or an address vector, until the check ends."""
        call(op, self.handle, attributes, opened := ctypes.c_void_p(), None)
        self.trial.defer(lambda: self.close(kind, opened.value or 0))
        return opened.value or 0

    def abandon(self) -> None:
        """Leaves it and all its objects to the end of the process."""
        self._is_abandoned = True
        note_abandoned()

    def close(self, kind: str, handle: int) -> None:
        """Closes one of its objects, unless the domain has been abandoned."""
        try:
            if not self._is_abandoned:
                call(f"close.{kind}", handle)
        except DriverError as error:
            if not (self.may_stay_busy and error.code == errno.EBUSY):
                raise
