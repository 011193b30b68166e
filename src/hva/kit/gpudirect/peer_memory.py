"""Whether one NIC takes part in peer memory. The module is the host's, but each NIC's driver must opt in to it."""

import errno

from hva.drivers.call_hooks import spared
from hva.drivers.errors import DriverError
from hva.kit.gpu import Gpu
from hva.kit.gpudirect.memory import allocate
from hva.kit.verbs import Domain
from hva.kit.verbs.needs import NVIDIA
from hva.model.units import KiB
from hva.placement.job_settings import nccl_number


def jobs_prefer_dmabuf(gpu: Gpu) -> bool:
    """Where a NIC has both routes, NCCL takes the dma-buf unless it is told not to. RCCL must be told to."""
    return bool(nccl_number(gpu.trial.facts.topology.environ, "NCCL_DMABUF_ENABLE", int(gpu.api == "cuda")))


def driver_ignores_peer_memory(gpu: Gpu, domain: Domain) -> bool:
    """No file tells, so this tries: such a driver takes the GPU's address for a bad one. NVIDIA's own must take it."""
    if domain.port.limits.vendor_id in NVIDIA:
        return False
    with spared(), gpu.trial.scope():
        buffer = allocate(gpu, "device", 4 * KiB)
        try:
            domain.register(buffer.address, buffer.size)
        except DriverError as error:
            return error.code == errno.EFAULT
    return False
