"""Writes, reads and atomics between two ranks, and the order in which data and a flag arrive."""

import sys

from hva.kit.check import check
from hva.kit.faults import driver_fault, drop, fail, flip_bit, lie, reorder, shift, shorten
from hva.kit.meter import Meter
from hva.kit.outcomes import expect_equal
from hva.kit.patterns import POISON, ZEROS, Pattern
from hva.kit.peer import Peer
from hva.kit.verbs import HostRegion, Nic, Remote, compare_swap, fetch_add, read, write
from hva.kit.verbs.domain import ATOMIC_ACCESS, USUAL_ACCESS, paired_regions, write_to_peer
from hva.kit.verbs.needs import ATOMICS, READS
from hva.kit.verbs.timers import stream, time_completions
from hva.kit.verbs.work import last_signalled
from hva.model.units import KiB

CATEGORY = "verbs/datapath"
POST = "post_send"
ROUNDS = 8
_TAIL = 64
_OVERTAKEN = [reorder("post_send")]


@check(
    "vat_rdma_write",
    category=CATEGORY,
    catches=[drop(POST), flip_bit(POST), shift(POST), shorten(POST), fail(POST), lie("poll_cq")],
)
def writes_arrive_intact(nic: Nic, peer: Peer, meter: Meter) -> None:
    """Every byte that a collective moves between nodes is an RDMA write."""
    qp = nic.connect(peer)
    for tag, size in enumerate(nic.trial.sizes(64, 4 * KiB, 64 * KiB, 256 * KiB)):
        write_to_peer(nic, qp, peer, size, tag)
        if meter.on:
            stream(nic, peer, meter, "rdma_write.bw", "write", size, nic.region)


@check("vat_rdma_read", category=CATEGORY, needs=[READS], catches=[drop(POST), shift(POST), shorten(POST)])
def reads_arrive_intact(nic: Nic, peer: Peer, meter: Meter) -> None:
    """NCCL reads through the NIC to flush GPUDirect writes."""
    qp = nic.connect(peer)
    for tag, size in enumerate(nic.trial.sizes(8 * KiB, 256 * KiB)):
        ours = nic.region(size, Pattern(tag) if peer.is_target else POISON)
        theirs = peer.exchange(ours.remote)
        if peer.is_initiator:
            qp.run(read(ours, theirs))
        ours.expect(Pattern(tag))
        if meter.wanted and peer.is_initiator and not tag:
            ours.fill(POISON)
            time_completions(meter, "rdma_read.lat", qp, read(ours, theirs))
            ours.expect(Pattern(tag))
    peer.barrier()


@check(
    "vat_rdma_write_with_imm",
    category=CATEGORY,
    catches=[flip_bit(POST), shorten(POST), driver_fault("wrong_immediate", "poll_cq")],
)
def write_with_immediate_tells_the_target(nic: Nic, peer: Peer) -> None:
    """The immediate is how NCCL's receiver learns that a chunk is there, and how large it is."""
    qp, immediate = nic.connect(peer), 0x8A1B2C3D
    ours, theirs = paired_regions(nic, peer, 4 * KiB)
    if peer.is_initiator:
        qp.run(write(ours, theirs, immediate))
    else:
        qp.receive_write(ours.size, immediate).wait()
        ours.expect(Pattern(1))
    peer.barrier()


@check("vat_rdma_write_chain", category=CATEGORY, catches=[drop(POST), shift(POST), reorder(POST)])
def chain_with_one_completion_arrives_whole(nic: Nic, peer: Peer) -> None:
    """A proxy posts several writes in one call, and takes the last one's completion for them all."""
    qp = nic.connect(peer)
    ours, theirs = paired_regions(nic, peer, 32 * KiB)
    if peer.is_initiator:
        qp.run(*last_signalled([write(part, theirs.at(part.address - ours.address)) for part in ours.split(8)]))
    peer.barrier()
    ours.expect(Pattern(1))


@check(category=CATEGORY, catches=[drop(POST), flip_bit(POST)])
def writes_cross_in_both_directions_at_once(nic: Nic, peer: Peer) -> None:
    """In a ring every NIC sends and receives at the same time, so data and acknowledgements share each direction."""
    qp, size = nic.connect(peer), 256 * KiB
    outgoing, incoming = nic.region(size, Pattern(peer.rank)), nic.region(size)
    theirs = peer.exchange(incoming.remote)
    qp.run(*(write(part, theirs.at(part.address - outgoing.address)) for part in outgoing.split(16)))
    peer.barrier()
    incoming.expect(Pattern(1 - peer.rank))


@check("vat_atomic_fetch_add", category=CATEGORY, needs=[ATOMICS], catches=[drop(POST), flip_bit(POST)])
def fetch_and_add_carries(nic: Nic, peer: Peer) -> None:
    """Signals between GPUs are remote additions. A wrong byte order shows in the carries."""
    qp = nic.connect(peer)
    word, theirs = _paired_words(nic, peer, 255)
    if peer.is_initiator:
        for addend, previous in ((2, 255), (0xFFFF_FFFF, 257)):
            qp.run(fetch_add(word, theirs, addend))
            expect_equal(_value(word), previous, f"the word before adding {addend}")
    peer.barrier()
    if peer.is_target:
        expect_equal(_value(word), 257 + 0xFFFF_FFFF, "the word after both additions")


@check(category=CATEGORY, needs=[ATOMICS], catches=[drop(POST), flip_bit(POST)])
def compare_and_swap_swaps_only_on_a_match(nic: Nic, peer: Peer) -> None:
    """One-sided libraries build their locks on it, so all 64 bits must be compared."""
    qp, old, new = nic.connect(peer), 0x0102_0304_0506_0708, 0xF1F2_F3F4_F5F6_F7F8
    word, theirs = _paired_words(nic, peer, old)
    if peer.is_initiator:
        for guess, offer, previous in ((old ^ 1 << 63, 1, old), (old ^ 1, 2, old), (old, new, old), (old, 3, new)):
            word.fill(POISON)
            qp.run(compare_swap(word, theirs, guess, offer))
            expect_equal(hex(_value(word)), hex(previous), f"the word before it was compared with {guess:#x}")
    peer.barrier()
    if peer.is_target:
        expect_equal(hex(_value(word)), hex(new), "the word at the end")


def _paired_words(nic: Nic, peer: Peer, start: int) -> tuple[HostRegion, Remote]:
    content = start.to_bytes(8, sys.byteorder) if peer.is_target else POISON
    word = nic.region(8, content, ATOMIC_ACCESS)
    return word, peer.exchange(word.remote)


def _value(word: HostRegion) -> int:
    return int.from_bytes(word.read(), sys.byteorder)


@check("data_lands_before_its_flag", category=CATEGORY, needs=[ATOMICS], catches=_OVERTAKEN, given={"in_memory": True})
@check("data_lands_before_its_immediate", category=CATEGORY, catches=_OVERTAKEN, given={"in_memory": False})
def data_lands_first(nic: Nic, peer: Peer, in_memory: bool) -> None:
    """A proxy posts a chunk and its flag together, and the receiver uses the chunk the moment that it sees the flag."""
    qp, data = nic.connect(peer), nic.region(64 * KiB)
    flag = nic.region(8, ZEROS, ATOMIC_ACCESS if in_memory else USUAL_ACCESS)
    their_data, their_flag = peer.exchange(data.remote), peer.exchange(flag.remote)
    for step in range(1, ROUNDS + 1):
        if peer.is_initiator:
            data.fill(Pattern(step))
            # Only these wait for the writes before them. Under adaptive routing a plain write doesn't.
            signal = fetch_add(flag, their_flag, 1) if in_memory else write((), their_flag, immediate=step)
            qp.run(write(data, their_data).unsignalled(), signal)
        else:
            _wait_for_flag(nic, flag, step) if in_memory else qp.receive_write(0, immediate=step).wait()
            # The end arrives last, so it is looked at first.
            what, tail = f"the data of step {step}, when its flag was seen", data.size - _TAIL
            data.part(tail, _TAIL).expect(Pattern(step, tail), f"the end of {what}")
            data.expect(Pattern(step), what)
        peer.barrier()


def _wait_for_flag(nic: Nic, flag: HostRegion, step: int) -> None:
    nic.wait_for(lambda: flag.read() == step.to_bytes(8, sys.byteorder), "the other rank's flag")
