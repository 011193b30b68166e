"""The other GPUs that a GPU can access directly, on HIP and CUDA."""

from hva.drivers.gpu.hipcuda.driver import OUT
from hva.kit.gpu.fixture import Gpu


def can_access(gpu: Gpu, one: int, other: int) -> bool:
    """Asks the driver whether one GPU of this host can access another. It takes no context on either."""
    driver = gpu.context.driver
    return bool(driver.get("peer_query", OUT, driver.device(one), driver.device(other)))


def peers_of(gpu: Gpu) -> list[int]:
    """Returns the ordinals that this GPU can access, starting behind its own so that ranks spread out.

    One that admits a single process is left out: it is its own worker's.
    """
    if gpu.api == "opencl":
        return []
    count = len(gpu.runtime.devices)
    behind = [(gpu.ordinal + step) % count for step in range(1, count)]
    others = [other for other in behind if not gpu.runtime.devices[other].exclusive]
    return [other for other in others if can_access(gpu, gpu.ordinal, other)]


def reach(gpu: Gpu, ordinal: int) -> Gpu:
    """Enables peer access until the check ends, and returns the other GPU."""
    peer = gpu.other(ordinal)
    gpu.context.call("peer_enable", peer.context.handle, 0)
    gpu.defer(lambda: gpu.context.call("peer_disable", peer.context.handle))
    return peer
