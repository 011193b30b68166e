"""Sends, and the receives that they land in."""

from collections import deque

from hva.kit.check import check
from hva.kit.faults import driver_fault, drop, fail, flip_bit, lie, shorten
from hva.kit.patterns import POISON, Pattern
from hva.kit.peer import Peer
from hva.kit.verbs import Nic, Shape, send
from hva.kit.verbs.completions import PostedRequest
from hva.kit.verbs.needs import SRQS
from hva.model.units import KiB

CATEGORY = "verbs/datapath"
POST = "post_send"
WRONG_IMMEDIATE = driver_fault("wrong_immediate", "poll_cq")


@check(category=CATEGORY, catches=[drop(POST), flip_bit(POST), WRONG_IMMEDIATE, fail("post_recv")])
def sends_fill_receives_in_order(nic: Nic, peer: Peer) -> None:
    """Control messages are sends: each takes the oldest receive, fills no more than its length, and says how much."""
    qp, messages = nic.connect(peer), [(100, None), (8 * KiB, 0xFEDC_0001), (3 * KiB, None)]
    slots = [nic.region(8 * KiB, Pattern(tag) if peer.is_initiator else POISON) for tag in range(len(messages))]
    for tag, (slot, (size, immediate)) in enumerate(zip(slots, messages, strict=True)):
        if peer.is_initiator:
            qp.run(send(slot.part(0, size), immediate))
        else:
            qp.receive(slot, size, immediate).wait()
            slot.part(0, size).expect(Pattern(tag))
            slot.part(size, slot.size - size).expect(POISON, f"the receive's room beyond its {size} bytes")
    peer.barrier()


@check(category=CATEGORY, catches=[flip_bit(POST), shorten(POST)])
def gathered_send_is_scattered_in_order(nic: Nic, peer: Peer) -> None:
    """A header and its payload lie in different buffers, and the two ends cut the same message differently."""
    entries = min(3, nic.port.limits.max_sge)
    qp, size = nic.connect(peer, Shape(entries=entries)), 9 * KiB + 5
    starts = ([0, 13, 5 * KiB] if peer.is_initiator else [0, 4 * KiB + 1, 4 * KiB + 2])[:entries]
    spans = list(zip(starts, [*starts[1:], size], strict=True))
    pieces = [nic.region(end - start, Pattern(1, start) if peer.is_initiator else POISON) for start, end in spans]
    (qp.post(send(pieces)) if peer.is_initiator else qp.receive(pieces)).wait()
    peer.barrier()
    for start, piece in zip(starts, pieces, strict=True):
        piece.expect(Pattern(1, start), f"the piece from byte {start} of the message")


@check(category=CATEGORY, catches=[flip_bit(POST, nth=50), WRONG_IMMEDIATE])
def stream_outlasts_its_queues(nic: Nic, peer: Peer) -> None:
    """A connection reuses each queue entry and buffer for as long as the job runs, and the receiver may fall behind."""
    depth, count = 8, 100
    qp = nic.connect(peer, Shape(sends=depth, receives=depth))
    slots, in_flight = nic.region(depth * KiB).split(depth), deque[PostedRequest]()
    for number in range(count + depth):
        slot = slots[number % depth]
        if number >= depth:
            in_flight.popleft().wait()
            slot.expect(Pattern(number - depth), f"message {number - depth}")
        if number < count:
            slot.fill(Pattern(number) if peer.is_initiator else POISON)
            in_flight.append(qp.post(send(slot, number)) if peer.is_initiator else qp.receive(slot, immediate=number))
    peer.barrier()


@check(
    "vat_srq_lifecycle",
    category="verbs/connection",
    needs=[SRQS],
    catches=[flip_bit(POST), lie("poll_cq"), WRONG_IMMEDIATE, fail("destroy_srq")],
)
def shared_queue_serves_several_queue_pairs(nic: Nic) -> None:
    """With one receive queue for all its peers, a process's memory doesn't grow with the size of the job."""
    shape = Shape(srq=nic.srq(depth=16))
    for tag, (near, far) in enumerate([nic.loopback(shape), nic.loopback(shape)], 1):
        target = nic.region(512)
        arrival = far.receive(target, immediate=tag)
        near.run(send(nic.region(512, Pattern(tag)), immediate=tag))
        arrival.wait()
        target.expect(Pattern(tag))
