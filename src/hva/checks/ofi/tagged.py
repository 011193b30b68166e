"""The matching of tagged messages, on which the sendrecv protocol rests."""

import errno
import os

from hva.drivers.ofi.constants import Error
from hva.drivers.ofi.tables import OFI
from hva.kit.check import check
from hva.kit.faults import fail, flip_bit, lie, reorder, shorten
from hva.kit.ofi import Ofi, trecv, tsend
from hva.kit.ofi.needs import offered
from hva.kit.outcomes import expect_equal
from hva.kit.patterns import POISON, Pattern
from hva.kit.peer import Peer
from hva.model.units import KiB

CATEGORY = "ofi/tagged"
NEEDS = [offered("sendrecv")]


@check(category=CATEGORY, needs=NEEDS, catches=[lie("trecv"), flip_bit("tsend", nth=4)])
def ofi_message_finds_the_receive_with_its_tag(ofi: Ofi, peer: Peer) -> None:
    """All of a rank's connections share one endpoint, and only the tag keeps their data apart."""
    endpoint = ofi.connect(peer, "sendrecv")
    highest = endpoint.domain.offer.highest_tag
    tags = [1, 2, highest // 2 + 2, highest, 0x305]
    slots = [endpoint.region(256, POISON if peer.is_target else Pattern(n)) for n in range(len(tags))]
    if peer.is_target:
        works = [*map(trecv, slots[:-1], tags), trecv(slots[-1], tags[-1], ignore=0x0F)]
        receives = list(map(endpoint.post, works))
        peer.barrier()
        endpoint.wait(*receives)
        for n, slot in enumerate(slots):
            slot.expect(Pattern(n), f"the message with the tag {tags[n]:#x}")
    else:
        peer.barrier()
        endpoint.run(*reversed(list(map(tsend, slots, tags))))
    peer.barrier()


@check(category=CATEGORY, needs=NEEDS, catches=[flip_bit("tsend", nth=1), shorten("tsend", nth=3)])
def ofi_message_waits_for_a_late_receive(ofi: Ofi, peer: Peer) -> None:
    """A sender often runs ahead of its receiver, so the provider must hold small and large messages back."""
    endpoint = ofi.connect(peer, "sendrecv")
    sizes = [64, 8, ofi.trial.size(2048 * KiB)]
    regions = [endpoint.region(size, POISON if peer.is_target else Pattern(tag)) for tag, size in enumerate(sizes)]
    sends = [endpoint.post(tsend(region, tag)) for tag, region in enumerate(regions) if peer.is_initiator]
    peer.barrier()
    # Messages are matched in order, so once the second is here the first has surely found no receive.
    for tag in (1, 0, 2) if peer.is_target else ():
        endpoint.run(trecv(regions[tag], tag))
        regions[tag].expect(Pattern(tag))
    endpoint.wait(*sends)
    peer.barrier()


@check(category=CATEGORY, needs=NEEDS, catches=[reorder("tsend"), flip_bit("tsend", nth=64)])
def ofi_messages_with_one_tag_match_in_order(ofi: Ofi, peer: Peer) -> None:
    """A connection's messages all have one tag. EFA's packets overtake each other, and FI_ORDER_SAS must hide that."""
    endpoint = ofi.connect(peer, "sendrecv")
    # Small messages follow large ones, which take another of the provider's paths.
    large, count = ofi.trial.size(96 * KiB), 64
    slots = endpoint.region(count * large).split(count)
    messages = [slot if n % 4 == 0 else slot.part(0, min(64, large)) for n, slot in enumerate(slots)]
    if peer.is_target:
        endpoint.run(*[trecv(slot, 5, message.size) for slot, message in zip(slots, messages, strict=True)])
        for n, message in enumerate(messages):
            message.expect(Pattern(n), f"message {n}")
    else:
        for n, message in enumerate(messages):
            message.fill(Pattern(n))
        endpoint.run(*[tsend(message, 5) for message in messages])
    peer.barrier()


@check(category=CATEGORY, needs=NEEDS, catches=[shorten("tsend"), lie("cq_readerr")])
def ofi_message_that_is_too_long_ends_in_an_error(ofi: Ofi, peer: Peer) -> None:
    """Ranks that disagree on a size must get an error completion, and no write past the end of the buffer."""
    endpoint = ofi.connect(peer, "sendrecv")
    region = endpoint.region(129, POISON if peer.is_target else Pattern(1))
    if peer.is_target:
        receive = endpoint.post(trecv(region.part(0, 128), tag=1).failing(Error.ETRUNC))
        peer.barrier()
        endpoint.wait(receive)
        region.part(128, 1).expect(POISON, "the byte after the buffer")
    else:
        peer.barrier()
        endpoint.run(tsend(region, tag=1))
    peer.barrier()


@check(category=CATEGORY, needs=NEEDS, catches=[fail("cancel"), lie("cq_readerr"), lie("strerror"), flip_bit("tsend")])
def ofi_cancelled_receive_takes_no_message(ofi: Ofi, peer: Peer) -> None:
    """A job learns of a failed request from its error completion, and the queue must go on working after one."""
    endpoint = ofi.connect(peer, "sendrecv")
    cancelled, region = endpoint.region(256), endpoint.region(256, POISON if peer.is_target else Pattern(1))
    endpoint.cancel(endpoint.post(trecv(cancelled, tag=1)))
    expect_equal(OFI.call("strerror", errno.ECANCELED).decode(), os.strerror(errno.ECANCELED), "the error's text")
    peer.barrier()
    endpoint.run(trecv(region, tag=1) if peer.is_target else tsend(region, tag=1))
    if peer.is_target:
        region.expect(Pattern(1))
        cancelled.expect(POISON, "the cancelled receive's buffer")
    peer.barrier()
