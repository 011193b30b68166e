"""GPU memory is registered and given back while the NIC is at work."""

from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit
from hva.kit.gpu import Gpu
from hva.kit.gpudirect import GpuRegion, gpu_region, reachable
from hva.kit.meter import Meter
from hva.kit.patterns import POISON, Pattern
from hva.kit.verbs import HostRegion, Nic, Qp, Status, write
from hva.kit.verbs.timers import run_timed
from hva.model.gpudirect import CATEGORY
from hva.model.units import KiB

_ROUNDS = 100
# A stand-in is slow, and more rounds would only repeat the same calls.
_STAND_IN_ROUNDS = 3
_SIZE = 132 * KiB
_IN_FLIGHT = 8


@check(
    "vat_gpu_mr_dereg_inflight",
    category=CATEGORY,
    needs=[reachable()],
    catches=[flip_bit("post_send", nth=3), drop("post_send", nth=4), fail("dereg_mr", nth=1), drop("dereg_mr")],
    timeout_s=60,
)
def regions_come_and_go_under_traffic(gpu: Gpu, nic: Nic, meter: Meter) -> None:
    """A job registers and frees its own buffers while others are in use, and an abort frees some that still are."""
    size, qp = gpu.size(_SIZE), nic.loopback()[0]
    source, lasting = nic.region(size), gpu_region(gpu, nic, size)
    for tag in range(_STAND_IN_ROUNDS if gpu.stands_in else _ROUNDS):
        source.fill(Pattern(tag))
        with gpu.trial.scope():
            passing = gpu_region(gpu, nic, size)
            run_timed(meter, "write_during_dereg.lat", qp, write(source, passing.remote))
            passing.expect(Pattern(tag), f"round {tag}'s new region")
            in_flight = qp.post(*[write(source, lasting.remote)] * _IN_FLIGHT)
            nic.free(passing.handle)
        in_flight.wait()
        lasting.expect(Pattern(tag), f"the region that was written while round {tag}'s was freed")
    _withdraw_in_flight(nic, qp, source, lasting)


def _withdraw_in_flight(nic: Nic, qp: Qp, source: HostRegion, target: GpuRegion) -> None:
    """Deregisters a region under writes. Those in flight may end either way; no later one may arrive."""
    racing = qp.post(*[write(source, target.remote).refused(*Status)] * _IN_FLIGHT)
    nic.free(target.handle)
    target.fill(POISON)
    racing.wait()
    # The first queue pair may have failed, and would then send nothing.
    nic.loopback()[0].run(write(source, target.remote).refused(Status.REM_ACCESS_ERR))
    target.expect(POISON, "GPU memory after its deregistration")
