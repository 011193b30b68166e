"""What a GPU check may need, beyond a GPU."""

from hva.drivers.errors import LibraryError
from hva.drivers.gpu.backend import Api, Feature
from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.peers import peers_of
from hva.kit.needs import Need, lacks_by_design, lacks_hardware, lacks_software, need
from hva.model.spec import Unmet
from hva.placement.scope import devices_of

_NAMES = {"hip": "HIP", "cuda": "CUDA", "opencl": "OpenCL"}
_FEATURES = {
    "mapped": "map host memory",
    "register": "register host memory",
    "managed": "offer managed memory",
}


def runs_on(*apis: Api) -> Need:
    """One of these back ends, real or simulated."""

    @need(f"gpu.api.{'|'.join(apis)}", apis=apis)
    def judge(gpu: Gpu, apis: tuple[Api, ...]) -> Unmet | None:
        names = " and ".join(_NAMES[api] for api in apis)
        return None if gpu.api in apis else _not_in_the_api(gpu, f"no such primitive; it is for {names}")

    return judge


def _not_in_the_api(gpu: Gpu, what: str) -> Unmet:
    """OpenCL is the vendor's own API only on an Intel GPU. Elsewhere it stands in for the one that jobs use."""
    native = gpu.api != "opencl" or {each.vendor for each in gpu.trial.facts.topology.gpus} == {"intel"}
    return (lacks_by_design if native else lacks_hardware)(f"{_NAMES[gpu.api]} has {what}")


hip_or_cuda = runs_on("hip", "cuda")


def feature(name: Feature) -> Need:
    @need(f"gpu.feature.{name}", feature=name)
    def judge(gpu: Gpu, feature: Feature) -> Unmet | None:
        return None if feature in gpu.limits.features else lacks_hardware(f"the device doesn't {_FEATURES[feature]}")

    return judge


def operation(op: str) -> Need:
    """An operation of the tables that a back end may not have, or not in every version."""

    @need(f"gpu.operation.{op}", op=op)
    def judge(gpu: Gpu, op: str) -> Unmet | None:
        table = gpu.backend.table
        if op not in table.entries:
            return _not_in_the_api(gpu, f"no {op.replace('_', ' ')} call")
        if any(table.has(form) for form in table.entries if op in (form, form.partition(".")[0])):
            return None
        return lacks_software(f"the installed library has no {table.entries[op].symbol}")

    return judge


@need("gpu.kernels")
def kernels(gpu: Gpu) -> Unmet | None:
    """HIP compiles on the node. A compiler that is installed and fails is no unmet need: it fails the checks."""
    try:
        gpu.image()
    except LibraryError as error:
        return lacks_software(str(error))
    return None


@need("gpu.peer")
def a_peer(gpu: Gpu) -> Unmet | None:
    if peers_of(gpu):
        return None
    if any(device.exclusive for ordinal, device in enumerate(gpu.runtime.devices) if ordinal != gpu.ordinal):
        return Unmet("withheld", "the other GPUs' compute mode admits one process")
    return no_peer(gpu, "this one")


def no_peer(gpu: Gpu, of: str) -> Unmet:
    if any(device.scope == "withheld" for device in devices_of(gpu.trial.facts)):
        return Unmet("withheld", f"no GPU that we may use is a peer of {of}")
    return lacks_hardware(f"no GPU is a peer of {of}")
