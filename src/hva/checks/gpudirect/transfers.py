"""Each kind of memory by each route: between two ranks, and from each GPU to itself."""

from itertools import product

from hva.drivers.call_hooks import falls_back
from hva.drivers.errors import DriverError
from hva.kit.check import check
from hva.kit.faults import Fault, drop, fail
from hva.kit.gpu import Gpu
from hva.kit.gpu.needs import runs_on
from hva.kit.gpudirect import GpuRegion, gpu_region, reachable, register
from hva.kit.gpudirect.regions import over
from hva.kit.gpudirect.routes import allocate
from hva.kit.meter import Meter
from hva.kit.patterns import POISON, Pattern
from hva.kit.peer import Peer
from hva.kit.verbs import HostRegion, Nic, Qp, Remote, Work, write
from hva.kit.verbs.timers import time_announced_writes, time_completions
from hva.model.gpudirect import CATEGORY, VIRTUAL_MEMORY_CHECK, Memory, Route, id_of
from hva.model.units import KiB, MiB

POST = "post_send"
SMALL = 4 * KiB
# Beyond a GPU's largest page, and no multiple of any page or MTU.
LARGE = 2 * MiB + 68 * KiB + 4
_MATRIX_MEMORY: tuple[Memory, ...] = (
    "device",
    "host_default",
    "host_wc",
    "host_coherent",
    "host_noncoherent",
    "finegrain",
    "managed",
)
_MATRIX_ROUTES: tuple[Route, ...] = ("regmr", "dmabuf_v1", "dmabuf_v2_pcie")
_LOOPBACK_ROUTES: tuple[Route, ...] = ("regmr", "dmabuf_v1", "data_direct")
_IMMEDIATE = 0x6D720000
# The metric's name for each sending rank.
_METRICS = ("transfer.lat", "alloc_matrix.write_imm")


def _refusal_of(route: Route) -> Fault:
    return fail({"regmr": "reg_mr", "data_direct": "mlx5dv_reg_dmabuf_mr"}.get(route, "reg_dmabuf_mr"))


def memory_crosses_the_fabric(gpu: Gpu, nic: Nic, peer: Peer, meter: Meter, memory: Memory, route: Route) -> None:
    """A collective's buffers lie in such memory on both ranks: one kernel writes what the other rank's kernel reads."""
    qp = nic.connect(peer)
    # A GPU that is nearly full scales its size down.
    large = gpu.size(LARGE)
    for step, size in enumerate((gpu.size(SMALL), min(large, peer.exchange(large)))):
        ours = gpu_region(gpu, nic, size, memory=memory, route=route)
        theirs = peer.exchange(ours.remote)
        for sender in (1, 0):
            tag, as_one = 2 * step + sender, step == 0
            if peer.rank == sender:
                _send(qp, peer, ours, _message(ours, theirs, tag, as_one), tag)
            else:
                _receive(qp, peer, ours, size if as_one else 0, tag)
            if as_one:
                time_announced_writes(meter, _METRICS[sender], qp, peer, sender, ours)


def _message(ours: GpuRegion, theirs: Remote, tag: int, as_one: bool) -> list[Work]:
    """Returns NCCL's requests: a large message is a plain write, followed by an empty one with the immediate."""
    if as_one:
        return [write(ours, theirs, _IMMEDIATE + tag)]
    return [write(ours, theirs).unsignalled(), write((), theirs, _IMMEDIATE + tag)]


def _send(qp: Qp, peer: Peer, ours: GpuRegion, works: list[Work], tag: int) -> None:
    ours.fill(Pattern(tag))
    peer.barrier()
    qp.run(*works)
    peer.barrier()


def _receive(qp: Qp, peer: Peer, ours: GpuRegion, announced: int, tag: int) -> None:
    ours.fill(POISON)
    arrival = qp.receive_write(announced, _IMMEDIATE + tag)
    peer.barrier()
    arrival.wait()
    ours.expect(Pattern(tag))
    peer.barrier()


for _memory, _route in product(_MATRIX_MEMORY, _MATRIX_ROUTES):
    check(
        id_of("vat_hipalloc_x_ibvreg", _memory, _route),
        category=CATEGORY,
        needs=[*([runs_on("hip")] if _memory == "finegrain" else []), reachable(_memory, _route)],
        catches=[_refusal_of(_route), drop(POST, nth=2)],
        given={"memory": _memory, "route": _route},
    )(memory_crosses_the_fabric)


def _in_and_out(qp: Qp, host: HostRegion, region: GpuRegion, tag: int = 1) -> None:
    """Writes to the GPU and from it separately, against host memory, so that a failure names the direction."""
    host.fill(Pattern(tag))
    qp.run(write(host, region.remote))
    region.expect(Pattern(tag), f"what the NIC wrote to {region}")
    region.fill(Pattern(tag + 1))
    qp.run(write(region, host.remote))
    host.expect(Pattern(tag + 1), f"what the NIC read from {region}")


def gpu_reaches_its_nic(gpu: Gpu, nic: Nic, route: Route) -> None:
    """Every GPU of a job sends through its own nearest NIC, and each such path has its own switch and settings."""
    size = gpu.size(LARGE)
    _in_and_out(nic.loopback()[0], nic.region(size), gpu_region(gpu, nic, size, route=route))


for _route in _LOOPBACK_ROUTES:
    check(
        id_of("gpu_loopback", "device", _route),
        category=CATEGORY,
        scope="gpu",
        needs=[*([runs_on("cuda")] if _route == "data_direct" else []), reachable("device", _route)],
        catches=[_refusal_of(_route), drop(POST, nth=1), drop(POST, nth=2)],
        given={"route": _route},
    )(gpu_reaches_its_nic)


@check(
    VIRTUAL_MEMORY_CHECK,
    category=CATEGORY,
    needs=[reachable("virtual", "dmabuf_v1")],
    catches=[fail("dmabuf_export"), _refusal_of("dmabuf_v1"), drop(POST)],
)
def virtual_memory_carries_data_as_a_dmabuf(gpu: Gpu, nic: Nic, meter: Meter) -> None:
    """NCCL and RCCL map their buffers step by step. Plain registration may refuse those, but mustn't spoil them."""
    buffer = allocate(gpu, "virtual", gpu.size(LARGE))
    qp, host = nic.loopback()[0], nic.region(buffer.size)
    with gpu.trial.scope():
        try:
            with falls_back("plain registration may refuse virtual memory"):
                plain = register(gpu, nic, buffer, "virtual", "regmr")
        except DriverError as refusal:
            gpu.trial.note(f"plain registration is refused with {refusal.name}")
        else:
            _in_and_out(qp, host, over(gpu, buffer, plain, "virtual", "regmr"))
            gpu.trial.note("plain registration carries data too")
    region = over(gpu, buffer, register(gpu, nic, buffer, "virtual", "dmabuf_v1"), "virtual", "dmabuf_v1")
    _in_and_out(qp, host, region, tag=3)
    if meter.wanted:
        source, target = host.part(0, gpu.size(SMALL)), region.part(0, gpu.size(SMALL))
        source.fill(Pattern(5))
        time_completions(meter, "vmm.dmabuf.write", qp, write(source, target.remote))
        target.expect(Pattern(5))
