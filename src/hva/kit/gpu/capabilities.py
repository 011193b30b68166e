"""What a HIP or CUDA device says that it can do."""

import ctypes

from hva.drivers.call_hooks import falls_back
from hva.kit.gpu.fixture import Gpu
from hva.kit.gpu.needs import hip_or_cuda
from hva.kit.needs import Need, lacks_by_design, lacks_hardware, lacks_software, need
from hva.model.spec import Unmet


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
    """A device attribute, or None if this vendor or the installed release has no such attribute."""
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
    """The need for a device attribute to be set. `what` completes "the device has no"."""
    return need(f"gpu.{key}", after=[hip_or_cuda, *after], key=key, what=what)(unless_advertised)
