"""hva: an acceptance suite for the GPU and RDMA primitives that NCCL and RCCL depend on.

The names in `__all__` are the whole public interface. They load on first use, so that `hva --version` stays fast.
"""

TYPE_CHECKING = False  # Importing `typing` for its constant would cost as much as the interpreter's start.
if TYPE_CHECKING:
    from hva.drivers.call_hooks import falls_back
    from hva.kit.check import check
    from hva.kit.faults import drop, fail, flip_bit, shift, shorten, stall
    from hva.kit.gpu import Gpu
    from hva.kit.gpu.needs import runs_on
    from hva.kit.host import Damage, Machine, causes, host_check
    from hva.kit.meter import Meter
    from hva.kit.patterns import POISON, Pattern
    from hva.kit.peer import Peer
    from hva.kit.site import cause, has_program, need
    from hva.kit.verbs import Nic, read, send, write
    from hva.kit.world import HostWorld, World
    from hva.model.metric import Receipt
    from hva.model.units import KiB, MiB

__all__ = [
    "POISON",
    "Damage",
    "Gpu",
    "HostWorld",
    "KiB",
    "Machine",
    "Meter",
    "MiB",
    "Nic",
    "Pattern",
    "Peer",
    "Receipt",
    "World",
    "cause",
    "causes",
    "check",
    "drop",
    "fail",
    "falls_back",
    "flip_bit",
    "has_program",
    "host_check",
    "need",
    "read",
    "runs_on",
    "send",
    "shift",
    "shorten",
    "stall",
    "write",
]
_HOMES = (
    "drivers.call_hooks",
    "kit.site",  # Before the modules that import the `need` of hva's own checks.
    "kit.check",
    "kit.faults",
    "kit.gpu",
    "kit.gpu.needs",
    "kit.host",
    "kit.meter",
    "kit.verbs",  # Before the patterns, which have a `write` of their own.
    "kit.patterns",
    "kit.peer",
    "kit.world",
    "model.units",
)


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'hva' has no attribute {name!r}")
    from importlib import import_module
    from types import ModuleType

    homes = (import_module(f"hva.{home}") for home in _HOMES)
    found = (getattr(home, name) for home in homes if hasattr(home, name))
    # A package may have a submodule of the same name.
    return next(value for value in found if not isinstance(value, ModuleType))
