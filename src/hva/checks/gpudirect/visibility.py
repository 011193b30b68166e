"""The visibility of a NIC's write to a GPU that is already waiting, or has already read the old data."""

from collections.abc import Callable

from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit
from hva.kit.gpu import Gpu
from hva.kit.gpu.flags import Spinner, expect_woken, set_value, stream_values, wait_value
from hva.kit.gpu.flush import flush_from_a_proxy, host_flush
from hva.kit.gpudirect import GpuRegion, gpu_region, reachable, register, why_unreachable
from hva.kit.gpudirect.routes import pci_tree_of
from hva.kit.meter import Meter
from hva.kit.needs import lacks_hardware, need
from hva.kit.outcomes import NotCovered
from hva.kit.patterns import POISON, ZEROS, Pattern
from hva.kit.peer import Peer
from hva.kit.verbs import Domain, Nic, Qp, Region, Remote, read, write
from hva.kit.verbs.needs import READS
from hva.kit.verbs.nic import why_port_is_unusable
from hva.kit.verbs.port import Port
from hva.kit.verbs.timers import run_timed, time_completions
from hva.kit.waits import poll_until
from hva.model.gpudirect import CATEGORY
from hva.model.spec import Unmet
from hva.model.units import KiB
from hva.placement.fabric import NicPort, fabric_rails, nearest
from hva.placement.gids import job_gid

POST = "post_send"
FLAG_MEMORY = reachable("finegrain")
_PAYLOAD = 132 * KiB
_FLUSHED = 4
# Both halves of the word change.
_RAISED = 0x1_0000_0001
_RAISED_BYTES = _RAISED.to_bytes(8, "little")
# The time for which a stream must go on waiting for a flag that nobody has raised.
_STILL_WAITING_S = 0.02
# AMD lets each of these GPUs use GPUDirect with its own NIC only.
_PAIRED_ONLY = ("gfx1250",)


@check(
    "vat_gpu_read_flush_after_recv",
    category=CATEGORY,
    needs=[FLAG_MEMORY, READS],
    catches=[drop(POST, nth=1), drop(POST, nth=2)],
)
def running_kernel_sees_a_flushed_write(gpu: Gpu, nic: Nic, meter: Meter) -> None:
    """After a receive, NCCL reads the buffer's end back through the NIC, and then tells the kernel that waits."""
    size, flusher = gpu.size(_PAYLOAD), Domain(nic.port)
    (near, far), flush = nic.loopback(), flusher.loopback()[0]
    source, last_word = nic.region(size, Pattern(1)), flusher.region(_FLUSHED)
    target = gpu_region(gpu, nic, size, memory="finegrain")
    target_again = register(gpu, flusher, target.buffer, target.memory, target.route)
    expect_seen = _watch(gpu, target)
    _deliver(near, far, source, target)
    flush.run(read_back := read(last_word, target_again.remote.at(size - _FLUSHED)))
    expect_seen()
    last_word.expect(Pattern(1).at(size - _FLUSHED), "what the flush read")
    if meter.wanted:
        source.fill(Pattern(2))
        time_completions(meter, "gdr.write", near, write(source, target.remote))
        time_completions(meter, "gdr.read_flush", flush, read_back)
        target.expect(Pattern(2), "the target of gdr.write")
        last_word.expect(Pattern(2).at(size - _FLUSHED), "the target of gdr.read_flush")


@check(
    category=CATEGORY,
    needs=[host_flush, FLAG_MEMORY],
    catches=[fail("flush_remote_writes"), drop(POST, nth=1), flip_bit(POST, nth=1)],
)
def running_kernel_sees_a_write_that_the_driver_flushed(gpu: Gpu, nic: Nic) -> None:
    """After a receive, NVSHMEM's proxy and the libfabric plug-in have CUDA flush, and then tell the waiting kernel."""
    size, (near, far) = gpu.size(_PAYLOAD), nic.loopback()
    source, target = nic.region(size, Pattern(1)), gpu_region(gpu, nic, size, memory="finegrain")
    expect_seen = _watch(gpu, target)
    _deliver(near, far, source, target)
    flush_from_a_proxy(gpu)
    expect_seen()


def _watch(gpu: Gpu, target: GpuRegion) -> Callable[[], None]:
    """Starts a kernel that waits. Returns the function that lets it read the target, and expects `Pattern(1)`."""
    seen, go, reader = gpu.alloc(target.size), gpu.pinned(8, ZEROS), Spinner(gpu)
    target.expect(POISON, "the target before the write")
    reader.start(seen, target.buffer, seen.words, go, 1)
    reader.expect_running()

    def expect_seen() -> None:
        set_value(go, 1)
        reader.expect_finished()
        seen.expect(Pattern(1), "what a kernel that ran throughout saw after the flush")

    return expect_seen


def _deliver(near: Qp, far: Qp, source: Region, target: GpuRegion) -> None:
    """Writes the data, and returns once the receiver has its completion."""
    arrival = far.receive_write(0, immediate=source.size)
    near.run(write(source, target.remote).unsignalled(), write((), target.remote, immediate=source.size))
    arrival.wait()


def next_nearest(gpu: Gpu, nic: Nic) -> NicPort | Unmet:
    """Returns the second-nearest NIC to the GPU, among those of the same model as the rank's."""
    path, topology = pci_tree_of(gpu)
    nic_ports = [
        nic_port
        for nic_port in fabric_rails(topology, gpu.trial.settings.config)
        if nic_port.port.active and not nic_port.nic.withheld_by and nic_port.port.gids
        if nic_port.kind == nic.sysfs.kind
    ]
    own = nearest(path, nic_ports)
    if not own:
        return lacks_hardware(f"no NIC is known to be nearest to GPU {gpu.ordinal}")
    others = [nic_port for nic_port in nic_ports if nic_port.nic not in [each.nic for each in own]]
    return next(iter(nearest(path, others) or others), lacks_hardware("no usable NIC is further from the GPU"))


def _domain_on(nic: Nic, nic_port: NicPort) -> Domain:
    gid = job_gid(nic_port.port, nic.trial.facts.topology.environ)
    if str(nic_port) == str(nic.sysfs) or not gid:
        return nic
    return Domain(Port(nic.trial, nic_port.nic.name, nic_port.port.number, gid.index))


@need("gpudirect.another_nic", after=[FLAG_MEMORY], uses=["gpudirect"])
def ANOTHER_NIC(gpu: Gpu, nic: Nic) -> Unmet | None:
    if (gpu.device.arch or "").startswith(_PAIRED_ONLY):
        return lacks_hardware("this GPU has GPUDirect only with the NIC that it is paired with")
    nic_port = next_nearest(gpu, nic)
    if isinstance(nic_port, Unmet):
        return nic_port
    return why_port_is_unusable(gpu.trial, nic_port, 0) or why_unreachable(gpu, _domain_on(nic, nic_port), "finegrain")


def _across(gpu: Gpu, nic: Nic, peer: Peer) -> Domain:
    """Opens the other NIC. The initiator takes the target's rail, since a fabric needn't connect its rails."""
    nic_port = next_nearest(gpu, nic)
    if isinstance(nic_port, Unmet):
        raise NotCovered(nic_port.reason)
    theirs = peer.exchange(str(nic_port))
    if peer.is_initiator:
        ours = fabric_rails(gpu.trial.facts.topology, gpu.trial.settings.config)
        nic_port = next((each for each in ours if str(each) == theirs and each.port.active), nic_port)
    gpu.trial.note(f"through {nic_port}")
    return _domain_on(nic, nic_port)


_WAITS = [stream_values, FLAG_MEMORY]
_SPOILT = [flip_bit(POST, nth=1), flip_bit(POST, nth=2)]


@check(
    "vat_gpu_nic_coherence_streamwait_cross_nic",
    category=CATEGORY,
    needs=[*_WAITS, ANOTHER_NIC],
    catches=_SPOILT,
    timeout_s=60,
    given={"across": True},
)
@check(
    "vat_gpu_nic_coherence_streamwait_put_first",
    category=CATEGORY,
    needs=_WAITS,
    catches=[fail("stream_wait_value"), *_SPOILT],
    timeout_s=60,
)
@check(
    "vat_gpu_nic_coherence_streamwait_wait_first",
    category=CATEGORY,
    needs=_WAITS,
    catches=[drop("stream_wait_value"), *_SPOILT],
    timeout_s=60,
    given={"wait_first": True},
)
def stream_wakes_on_a_remote_write(
    gpu: Gpu, nic: Nic, peer: Peer, meter: Meter, wait_first: bool = False, across: bool = False
) -> None:
    """A one-sided put ends with a signal in GPU memory. No cache may keep its old value from the stream that waits."""
    domain = _across(gpu, nic, peer) if across else nic
    qp, size = domain.connect(peer), gpu.size(_PAYLOAD)
    if peer.is_target:
        _await_put(gpu, domain, peer, meter, size, wait_first)
    else:
        _put(domain, qp, peer, meter, size)
    peer.barrier()
    meter.verified("the target compared the signal and the data")


def _put(domain: Domain, qp: Qp, peer: Peer, meter: Meter, size: int) -> None:
    data, signal = domain.region(size, Pattern(1)), domain.region(8, _RAISED_BYTES)
    their_data, their_signal = peer.receive(tuple[Remote, Remote])
    run_timed(meter, "coherence.nic_put", qp, write(data, their_data), write(signal, their_signal))
    peer.send(True)


def _await_put(gpu: Gpu, domain: Domain, peer: Peer, meter: Meter, size: int, wait_first: bool) -> None:
    data = gpu_region(gpu, domain, size, memory="finegrain")
    signal = gpu_region(gpu, domain, 8, ZEROS, memory="finegrain")
    # Kernels read the old values, so that whatever cache could keep them has them.
    data.expect(POISON, "the data before the put")
    signal.expect(ZEROS, "the signal before the put")
    if wait_first:
        wait_value(signal.stream, signal.buffer, _RAISED)
        assert not poll_until(gpu.trial, signal.stream.done, _STILL_WAITING_S), "the stream didn't wait for its signal"
    peer.send((data.remote, signal.remote))
    if not wait_first:
        peer.receive(bool)
        wait_value(signal.stream, signal.buffer, _RAISED)
    with meter.once("nic_to_gpu_observe.lat"):
        expect_woken(gpu, signal.stream)
    if wait_first:
        peer.receive(bool)
    signal.expect(_RAISED_BYTES, "the signal")
    data.expect(Pattern(1))
