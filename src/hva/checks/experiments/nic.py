"""Experiments on a NIC by itself: its port, host memory, and then GPU memory."""

from hva.drivers.errors import DriverError
from hva.drivers.verbs.constants import PortState, name_of
from hva.kit.experiments import experiment
from hva.kit.gpu import Gpu
from hva.kit.gpudirect import advertised_routes, gpu_region
from hva.kit.outcomes import Mismatch
from hva.kit.patterns import Pattern
from hva.kit.verbs import Nic, write
from hva.kit.verbs.domain import write_locally
from hva.machine.files import Root
from hva.machine.network import subnets
from hva.machine.nics import DEVICES, link_downs
from hva.model.diagnosis import Observation
from hva.model.gpudirect import Route
from hva.model.units import KiB

# Several packets at any MTU, and little enough for the lowest usual limit on locked memory.
SIZE = 16 * KiB


@experiment("port")
def port_is_as_it_was(nic: Nic) -> Observation:
    port, state = nic.port, nic.port.attributes.state
    if state != PortState.ACTIVE:
        return Observation("down", f"{port} was ACTIVE when the run began, and is {name_of(PortState, state)} now")
    if (gid := nic.sysfs.port.gid(port.gid_index)) and port.address.gid.hex() != gid.value.replace(":", ""):
        now = str(port.address.ip) if any(port.address.gid) else "empty"
        return Observation("lost its GID", f"GID {gid.index} was {gid.address} when the run began, and is {now} now")
    then, netdev = nic.sysfs.port.link_downs, nic.sysfs.port.netdev if port.ethernet else None
    downs = 0 if then is None else (link_downs(Root(), f"{DEVICES}/{port.device}", port.number, netdev) or 0) - then
    if downs > 0:
        return Observation("flapped", f"the link of {port} has gone down {downs} time(s) since the run began")
    joined = (subnet for subnet, interfaces in (subnets(Root()) or {}).items() if nic.sysfs.port.netdev in interfaces)
    return Observation("works", subnet=min(joined, default=None) if port.ethernet else None)


@experiment("loopback")
def nic_reaches_itself(nic: Nic) -> Observation:
    write_locally(nic, nic.loopback()[0], nic.region(SIZE))
    return Observation("works")


@experiment("GPU memory")
def nic_reaches_the_gpu(gpu: Gpu, nic: Nic) -> Observation:
    routes, errors = advertised_routes(gpu, nic), {}
    for route in routes:
        try:
            _there_and_back(gpu, nic, route)
        except (DriverError, Mismatch) as error:
            errors[route] = error
    if not errors:
        return Observation("works" if routes else "untried")
    failed, first = next(iter(errors.items()))
    if working := [route for route in routes if route not in errors]:
        return Observation("works by one route", f"GPU memory works by {working[0]}, and not by {failed}: {first}")
    # What registers and then fails says more than what is refused.
    raise next((error for error in errors.values() if isinstance(error, Mismatch)), first)


def _there_and_back(gpu: Gpu, nic: Nic, route: Route) -> None:
    qp, on_gpu, back = nic.loopback()[0], gpu_region(gpu, nic, SIZE, route=route), nic.region(SIZE)
    qp.run(write(nic.region(SIZE, Pattern(1)), on_gpu.remote))
    qp.run(write(on_gpu, back.remote))
    back.expect(Pattern(1), "what the NIC wrote to the GPU and read back")
    on_gpu.expect(Pattern(1))
