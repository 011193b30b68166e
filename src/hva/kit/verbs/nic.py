"""The rank's NIC."""

from hva.drivers.verbs.tables import call_by_symbol
from hva.kit.trial import Fixture, Trial
from hva.kit.verbs.domain import Domain
from hva.kit.verbs.port import Port
from hva.kit.verbs.usable import USABLE_NIC, rail_of


class Nic(Domain, Fixture):
    """The rank's port, open, with a protection domain on it."""

    needs = (USABLE_NIC,)
    part = "nic"

    def __init__(self, trial: Trial) -> None:
        rail = rail_of(trial)
        if rail is None:
            raise RuntimeError("this check needs a NIC")
        # What sysfs says of it.
        self.rail = rail
        super().__init__(Port(trial, rail.nic.name, rail.port.number, trial.slot.placement.gid_index))

    def call(self, symbol: str, *args: object, returns_pointer: bool = False) -> int:
        """Any function of the verbs libraries, with ctypes values or plain integers as arguments."""
        return call_by_symbol(symbol, args, returns_pointer)
