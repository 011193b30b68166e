"""Every kind of load at once, for as long as the operator asks."""

import itertools
import threading
import time
from collections.abc import Callable

from hva.drivers.call_hooks import falls_back
from hva.kit.check import check
from hva.kit.faults import drop, flip_bit
from hva.kit.gpu import Gpu
from hva.kit.gpu.fixture import gpu_name
from hva.kit.gpu.memtest import MemoryUnderTest
from hva.kit.gpu.needs import a_peer, kernels
from hva.kit.gpu.peers import peers_of, reach
from hva.kit.patterns import TAGS, Pattern
from hva.kit.verbs import Nic, write
from hva.kit.verbs.nic import USABLE_NIC
from hva.model.units import MiB

# One verified round of a load. Its pattern is new each time, so the last round's data can't pass.
Lap = Callable[[Pattern], object]


@check(
    category="gpu/burn",
    level="burn",
    scope="gpu",
    disruptive=True,
    timeout_s=120,
    needs=[kernels],
    uses=["optional peers", "optional nic"],
    catches=[
        drop("launch"),
        flip_bit("launch"),
        flip_bit("memcpy_peer_async").where(a_peer),
        flip_bit("post_send").where(USABLE_NIC),
    ],
)
def results_stay_right_under_load(gpu: Gpu) -> None:
    """A marginal GPU, link or power supply errs only when hot and busy, as it is all through a training run."""
    loads = {"memory": _memory(gpu), "compute": _compute(gpu)}
    if peers := peers_of(gpu):
        loads[f"copies to GPU {peers[0]}"] = _peer_copies(gpu, peers[0])
    else:
        gpu.trial.note("no peer traffic: no other GPU is a peer")
    with falls_back("the burn goes on without NIC traffic"):
        unmet = USABLE_NIC.judge(gpu.trial)
    if unmet:
        gpu.trial.note(f"no NIC traffic: {unmet.reason}")
    else:
        nic = gpu.trial.fixture(Nic)
        loads[f"RDMA through {nic.sysfs.nic.name}"] = _rdma_loopback(nic)
    laps = side_by_side(loads, gpu.trial.settings.duration_s)
    gpu.trial.note("verified laps: " + ", ".join(f"{name} {count}" for name, count in laps.items()))


def side_by_side(loads: dict[str, Lap], seconds: float) -> dict[str, int]:
    """Runs each load on a thread until the time is up or one fails, and counts the laps. Each does at least one."""
    started, stop = time.monotonic(), threading.Event()
    laps, failures = dict.fromkeys(loads, 0), list[BaseException]()

    def run(name: str) -> None:
        try:
            for number in itertools.count(1):
                loads[name](Pattern(number % TAGS))
                laps[name] = number
                if stop.is_set():
                    return
        except BaseException as error:
            error.args = (f"{name}, lap {laps[name] + 1}, after {time.monotonic() - started:.1f} s: {error}",)
            failures.append(error)
            stop.set()

    threads = [threading.Thread(target=run, args=[name], daemon=True) for name in loads]
    for thread in threads:
        thread.start()
    stop.wait(seconds)
    stop.set()
    for thread in threads:
        thread.join()
    if failures:
        raise failures[0]
    return laps


def _memory(gpu: Gpu) -> Lap:
    """Returns the memory load. It takes half the usual share, since other GPUs' burns put their peer buffers here."""
    memory = MemoryUnderTest(_own(gpu), gpu.trial.settings.config.memtest_share / 2)

    def lap(pattern: Pattern) -> None:
        memory.write_and_invert(memory.holding(pattern), "random bits")
        memory.verify()

    return lap


def _compute(gpu: Gpu) -> Lap:
    """Returns the compute load, with enough rounds that the kernel takes longer than the host's comparison."""
    from hva.kit.gpu.numerics import Replicas, rounded_product

    replicas = Replicas(_own(gpu), rounded_product(gpu, rounds=1 if gpu.stands_in else gpu.size(4 * MiB) // 4096))
    replicas.verify()
    return lambda pattern: replicas.solve()


def _peer_copies(gpu: Gpu, ordinal: int) -> Lap:
    size, stream = gpu.size((4 if gpu.stands_in else 256) * MiB), gpu.stream()
    peer = reach(gpu, ordinal)
    size = peer.size(size)
    source, target = _own(gpu).alloc(size), peer.alloc(size)

    def lap(pattern: Pattern) -> None:
        source.fill(pattern)
        stream.copy(target, source)
        stream.wait()
        target.expect(pattern, f"from {gpu_name(gpu)} to {gpu_name(peer)}")

    return lap


def _rdma_loopback(nic: Nic) -> Lap:
    size = nic.trial.size(1 * MiB)
    (qp, _), source, target = nic.loopback(), nic.region(size), nic.region(size)

    def lap(pattern: Pattern) -> None:
        source.fill(pattern)
        qp.run(write(source, target.remote))
        target.expect(pattern)

    return lap


def _own(gpu: Gpu) -> Gpu:
    """Returns the same GPU, for another thread: the buffers of one `Gpu` share their staging memory."""
    return gpu.other(gpu.ordinal)
