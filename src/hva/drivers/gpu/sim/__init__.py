"""A strict simulated GPU below the HIP and CUDA tables. It tests hva, never hardware. See docs/dev/simulator.md."""

from collections.abc import Callable
from functools import cache

from hva.drivers.gpu.sim.library import Simulator
from hva.drivers.gpu.sim.status import Api

__all__ = ["Simulator", "address_of", "simulator"]


@cache
def simulator(api: Api) -> Simulator:
    """Returns this process's simulated library. Like a real one, it is loaded once."""
    return Simulator(api)


def address_of(api: Api) -> Callable[[str], int | None]:
    """Returns the function that a `Table` takes in place of a real library's `address_of`."""
    return simulator(api).address_of
