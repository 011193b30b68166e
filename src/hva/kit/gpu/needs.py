"""A GPU's capabilities, and the needs that a check can declare on them."""

import ctypes

from hva.drivers.call_hooks import falls_back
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
    """Requires one of these back ends, real or simulated."""
    if not apis or not all(isinstance(api, str) and api in _NAMES for api in apis):
        raise ValueError(f"runs_on takes one or more of {', '.join(map(repr, _NAMES))}, not {apis!r}")

    @need(f"gpu.api.{'|'.join(apis)}", apis=apis)
    def judge(gpu: Gpu, apis: tuple[Api, ...]) -> Unmet | None:
        names = " and ".join(_NAMES[api] for api in apis)
        return None if gpu.api in apis else _not_in_the_api(gpu, f"no such primitive; it is for {names}")

    return judge


def _not_in_the_api(gpu: Gpu, what: str) -> Unmet:
    """Reports a call that the API lacks. That is by design, except where OpenCL stands in for the API of jobs."""
    native = gpu.api != "opencl" or {each.vendor for each in gpu.trial.facts.topology.gpus} == {"intel"}
    return (lacks_by_design if native else lacks_hardware)(f"{_NAMES[gpu.api]} has {what}")


hip_or_cuda = runs_on("hip", "cuda")


def feature(name: Feature) -> Need:
    @need(f"gpu.feature.{name}", feature=name)
    def judge(gpu: Gpu, feature: Feature) -> Unmet | None:
        return None if feature in gpu.limits.features else lacks_hardware(f"the device doesn't {_FEATURES[feature]}")

    return judge


def operation(op: str) -> Need:
    """Requires an operation of the tables that some back ends or versions lack."""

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
    """Requires the kernels' code, which HIP compiles on the node. An installed compiler that fails is a failure."""
    try:
        gpu.image()
    except LibraryError as error:
        return lacks_software(str(error))
    return None


@need("gpu.peer", uses=["peers"])
def a_peer(gpu: Gpu) -> Unmet | None:
    if peers_of(gpu):
        return None
    if any(device.exclusive for ordinal, device in enumerate(gpu.runtime.devices) if ordinal != gpu.ordinal):
        return Unmet("withheld", "the other GPUs' compute mode allows only one process")
    return no_peer(gpu, "this one")


def no_peer(gpu: Gpu, of: str) -> Unmet:
    if any(device.scope == "withheld" for device in devices_of(gpu.trial.facts)):
        return Unmet("withheld", f"no usable GPU is a peer of {of}")
    return lacks_hardware(f"no GPU is a peer of {of}")


def refusal(gpu: Gpu, op: str, *args: object, among: tuple[str, ...]) -> str | None:
    """Makes a call that may be refused with one of these errors. Gives that error's name, or None for success."""
    context, driver = gpu.context, gpu.context.driver
    code = context.attempt(op, *args)
    if not code:
        return None
    if code not in [driver[key] for key in among if driver.knows(key)]:
        raise driver.table.error(op, code, args)
    if gpu.api == "hip":
        with falls_back("it is read only so that HIP doesn't keep it for whoever asks next"):
            context.attempt("last_error")
    return driver.error_name(code)


def capability(gpu: Gpu, key: str, ordinal: int | None = None) -> int | None:
    """Returns a device attribute, or None if this vendor or the installed release has no such attribute."""
    driver, value = gpu.context.driver, ctypes.c_int()
    if not driver.knows(key):
        return None
    device = driver.device(gpu.ordinal if ordinal is None else ordinal)
    unknown = refusal(gpu, "device_attribute", ctypes.pointer(value), driver[key], device, among=("invalid_value",))
    return None if unknown else value.value


def unless_advertised(gpu: Gpu, key: str, what: str) -> Unmet | None:
    value = capability(gpu, key)
    if value is None:
        return lacks_software(f"{gpu.api.upper()} {'.'.join(map(str, gpu.context.driver.version))} has no {what}")
    # AMD's compute GPUs have had no image units since gfx940.
    lacks = lacks_by_design if (gpu.api, key) == ("hip", "has_textures") else lacks_hardware
    return None if value else lacks(f"the device has no {what}")


def advertises(key: str, what: str, *after: Need) -> Need:
    """Requires a device attribute to be set. `what` completes "the device has no"."""
    return need(f"gpu.{key}", after=[hip_or_cuda, *after], key=key, what=what)(unless_advertised)


@need("gpu.second_process", after=[hip_or_cuda], uses=["second process"])
def a_second_process(gpu: Gpu) -> Unmet | None:
    return Unmet("withheld", "the GPU's compute mode allows only one process") if gpu.device.exclusive else None
