"""Registering host memory, in each of the ways that a collective library does."""

import errno
import mmap
import os
from dataclasses import replace

from hva.drivers.verbs.constants import IBV_ATOMIC_NONE
from hva.drivers.verbs.tables import VERBS
from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit, lie, shift
from hva.kit.meter import Meter
from hva.kit.patterns import POISON, Pattern
from hva.kit.peer import Peer
from hva.kit.trial import Trial
from hva.kit.verbs import Access, Domain, Nic, send, write
from hva.kit.verbs.completions import Cq
from hva.kit.verbs.domain import USUAL_ACCESS, write_locally
from hva.kit.verbs.needs import DMABUF, symbol
from hva.kit.verbs.timers import time_writes_to_peer
from hva.model.units import KiB, MiB

CATEGORY = "verbs/foundation"
IOVA2 = symbol(VERBS, "reg_mr_iova2")
_FAR_AWAY = 0x1234_5678 * mmap.PAGESIZE
_SETUP = ("alloc_pd", "create_cq", "reg_mr", "dereg_mr", "destroy_cq", "dealloc_pd")
_FREES = [fail("dereg_mr"), fail("destroy_cq"), fail("dealloc_pd"), fail("close_device")]


@check("vat_pd_cq_mr", category=CATEGORY, catches=[fail("reg_mr"), lie("reg_mr"), drop("post_send"), *_FREES])
def each_set_of_rights_registers_and_receives(nic: Nic, meter: Meter) -> None:
    """Every connection starts with a protection domain, a completion queue and regions, and must give them back."""
    near, far = nic.loopback()
    extras = [Access(0), Access.REMOTE_WRITE, Access.REMOTE_READ]
    if nic.port.limits.atomic_cap != IBV_ATOMIC_NONE:
        extras.append(Access.REMOTE_WRITE | Access.REMOTE_ATOMIC)
    if VERBS.has("reg_mr_iova2"):
        extras.append(Access.REMOTE_WRITE | Access.RELAXED_ORDERING)
    source = nic.region(64 * KiB, Pattern(0))
    for _ in meter.rounds("verbs_setup.lat", *_SETUP):
        with nic.trial.scope():
            Domain(nic.port).register(source.pointer, source.size)
            Cq(nic.port, depth=256)
    for tag, extra in enumerate(extras, 1):
        target = nic.region(source.size, access=Access.LOCAL_WRITE | extra)
        arrival = far.receive(target)
        near.run(send(source))
        arrival.wait()
        target.expect(Pattern(0))
        if extra & Access.REMOTE_WRITE:
            write_locally(nic, near, target, tag)


@check("vat_relaxed_ordering", category=CATEGORY, needs=[IOVA2], catches=[lie("reg_mr_iova2"), flip_bit("post_send")])
def relaxed_region_holds_the_data_at_completion(nic: Nic, meter: Meter) -> None:
    """NCCL lets PCIe reorder its data's writes. All of them must have landed when the receive completes."""
    near, far = nic.loopback()
    relaxed = USUAL_ACCESS | Access.RELAXED_ORDERING
    source, target = nic.region(64 * KiB, Pattern(1), relaxed), nic.region(64 * KiB, POISON, relaxed)
    for _ in meter.rounds("reg_mr_ro.lat", "reg_mr_iova2", "dereg_mr"):
        nic.free(nic.register(target.pointer, target.size, relaxed).handle)
    arrival = far.receive_write(source.size, immediate=1)
    sent = near.post(write(source, target.remote, immediate=1))
    arrival.wait()
    target.expect(Pattern(1))
    sent.wait()


@check("vat_reg_mr_latency", category=CATEGORY, catches=[fail("reg_mr"), fail("dereg_mr"), shift("post_send")])
def regions_of_each_size_are_mapped_to_their_end(nic: Nic, meter: Meter) -> None:
    """Buffers are registered whole, so the memory-lock limit and the NIC's page tables must reach that far."""
    near, _ = nic.loopback()
    for size in nic.trial.sizes(4 * KiB, 64 * KiB, 1 * MiB, 16 * MiB):
        region, piece = nic.region(size), min(size, 2 * KiB)
        for _ in meter.rounds("reg_mr.lat", "reg_mr", "dereg_mr", size=size):
            nic.free(region.handle)
            region = replace(region, **vars(nic.register(region.pointer, size)))
        for tag, offset in enumerate((0, (size - piece) // 2, size - piece)):
            write_locally(nic, near, region.part(offset, piece), tag)
        nic.free(region.handle)


@check("vat_reg_mr_iova2", category="verbs/datapath", needs=[IOVA2], catches=[shift("reg_mr_iova2"), drop("post_send")])
def region_is_reached_by_its_iova(nic: Nic, peer: Peer, meter: Meter) -> None:
    """A region may be known by an address that is not its own, as one over a dma-buf always is."""
    qp = nic.connect(peer)
    ours = nic.region(16 * KiB, iova=_FAR_AWAY) if peer.is_target else nic.region(16 * KiB, Pattern(1))
    theirs = peer.exchange(ours.remote)
    if peer.is_initiator:
        qp.run(write(ours, theirs))
    peer.barrier()
    ours.expect(Pattern(1))
    time_writes_to_peer(meter, "rdma_write_iova2.lat", qp, peer, ours, write(ours, theirs))


@check(category=CATEGORY, needs=[symbol(VERBS, "reg_mr_iova")], catches=[shift("reg_mr_iova"), drop("post_send")])
def region_is_reached_by_another_mappings_address(nic: Nic) -> None:
    """NVSHMEM registers a buffer by its own address, under the one that it has in the symmetric heap."""
    pages, heap = nic.region(16 * KiB), nic.region(16 * KiB, Pattern(2))
    handle = VERBS.call("reg_mr_iova", nic.pd, pages.pointer, pages.size, heap.address, USUAL_ACCESS)
    alias = nic.adopt(handle, heap.address, pages.size)
    near, _ = nic.loopback()
    near.run(write(nic.region(pages.size, Pattern(1)), alias.remote))
    pages.expect(Pattern(1))
    heap.expect(Pattern(2), "the memory that really lies at that address")


class ForkSafeNic(Nic):
    """A NIC that is opened after `ibv_fork_init`, which counts only before the process's first use of a device."""

    def __init__(self, trial: Trial) -> None:
        VERBS.call("fork_init")
        super().__init__(trial)


@check("vat_fork_init", category=CATEGORY, fresh_process=True, catches=[drop("post_send"), flip_bit("post_send")])
def regions_survive_a_fork(nic: ForkSafeNic) -> None:
    """Data loaders fork. If the parent's next store then moved it to a copied page, the NIC would keep the old one."""
    near, _ = nic.loopback()
    source, target = nic.region(64 * KiB, Pattern(1)), nic.region(64 * KiB, Pattern(2))
    _fork_an_idle_child(nic.trial)
    source.fill(Pattern(3))
    target.fill(POISON)
    near.run(write(source, target.remote))
    target.expect(Pattern(3))


def _fork_an_idle_child(trial: Trial) -> None:
    """Forks a child that only keeps its share of our pages until the check ends."""
    reading, writing = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.close(writing)
            os.read(reading, 1)
        finally:
            os._exit(0)
    os.close(reading)
    trial.defer(lambda: os.waitpid(child, 0))
    trial.defer(lambda: os.close(writing))


@check(category=CATEGORY, needs=[DMABUF], catches=[fail("reg_dmabuf_mr")])
def dmabuf_probe_is_refused_for_its_descriptor(nic: Nic) -> None:
    """NCCL registers the descriptor -1 at start-up, and reads from the error whether the driver takes dma-bufs."""
    code = VERBS.attempt("reg_dmabuf_mr", nic.pd, 0, mmap.PAGESIZE, 0, -1, 0)
    assert code, "a region was registered over the descriptor -1"
    if code not in (errno.EBADF, errno.EINVAL):
        raise VERBS.error("reg_dmabuf_mr", code)
