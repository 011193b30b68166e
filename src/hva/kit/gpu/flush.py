"""CUDA's flush of the writes that a NIC has made to the GPU's memory."""

from concurrent.futures import ThreadPoolExecutor

from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.needs import advertises, capability, runs_on
from hva.kit.needs import lacks_hardware, need
from hva.model.spec import Unmet


@need("gpu.host_flush", after=[runs_on("cuda"), advertises("has_gpudirect", "GPUDirect RDMA")])
def host_flush(gpu: Gpu) -> Unmet | None:
    offered = (capability(gpu, "flush_options") or 0) & gpu.context.driver["flush_by_host"]
    return None if offered else lacks_hardware("the device doesn't let the host flush a NIC's writes")


def flush_from_a_proxy(gpu: Gpu) -> None:
    """Makes the writes that have arrived visible to this GPU. Another thread makes the call, as in a job."""
    context, driver = gpu.context, gpu.context.driver
    with ThreadPoolExecutor(1) as proxy:
        proxy.submit(
            context.call, "flush_remote_writes", driver["flush_current_context"], driver["flush_to_owner"]
        ).result()
