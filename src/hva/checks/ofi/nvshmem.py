"""The calls with which NVSHMEM reaches another host, and which NCCL's plugin never makes: counters and atomics."""

import sys

from hva.drivers.ofi.constants import AtomicOp
from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit, lie, shift, shorten
from hva.kit.ofi import Flag, HostRegion, Ofi, recv, send, writemsg
from hva.kit.ofi.atomics import FETCH_AND_ADD, Atomic, AtomicCall, advertised
from hva.kit.ofi.needs import ADDS, atomics, offered
from hva.kit.ofi.work import readmsg
from hva.kit.outcomes import expect_equal
from hva.kit.patterns import Pattern
from hva.kit.peer import Peer
from hva.model.units import KiB

CATEGORY = "ofi/rma"
_REQUESTS = 32
# In both halves they hold every pair of bits, and their sum carries out of each half.
_OLD, _OPERAND = 0xF0F0_3C5A_C3A5_FF01, 0x9966_0FF0_AA55_33CC


@check(
    category=CATEGORY,
    needs=[offered("nvshmem")],
    catches=[
        drop("writemsg", nth=7),
        shorten("readmsg"),
        fail("cntr_open"),
        fail("cntr_wait"),
        lie("cntr_read"),
        lie("cntr_readerr"),
    ],
)
def ofi_counter_tells_when_writes_and_reads_are_done(ofi: Ofi, peer: Peer) -> None:
    """NVSHMEM's quiet waits until a counter equals the number of its requests. Their data must then be in place."""
    endpoint = ofi.connect(peer, "nvshmem")
    size = _REQUESTS * KiB
    source, inbox, copy = endpoint.region(size, Pattern(peer.rank)), endpoint.region(size), endpoint.region(size)
    there = peer.exchange(inbox.remote)
    parts = enumerate(source.split(_REQUESTS))
    requests = [endpoint.post(writemsg(part, there.at(n * KiB), Flag.DELIVERY_COMPLETE)) for n, part in parts]
    endpoint.wait_for_count(_REQUESTS)
    peer.barrier()
    inbox.expect(Pattern(1 - peer.rank))
    requests += [endpoint.post(readmsg(part, there.at(n * KiB))) for n, part in enumerate(copy.split(_REQUESTS))]
    endpoint.wait_for_count(2 * _REQUESTS)
    copy.expect(Pattern(peer.rank))
    endpoint.wait(*requests)
    endpoint.counter.expect_no_error()
    peer.barrier()


@check(
    category=CATEGORY,
    needs=[offered("nvshmem")],
    catches=[fail("mr_reg"), flip_bit("send"), drop("readmsg"), shift("readmsg")],
)
def ofi_plainly_registered_memory_takes_messages_and_reads(ofi: Ofi, peer: Peer) -> None:
    """NVSHMEM registers its mailboxes with fi_mr_reg, and flushes by a read from itself, fenced where that exists."""
    endpoint = ofi.connect(peer, "nvshmem")
    ours = endpoint.region(KiB, Pattern(peer.rank), plainly=True)
    theirs, copy = endpoint.region(KiB, plainly=True), endpoint.region(KiB, plainly=True)
    receive = endpoint.post(recv(theirs))
    peer.barrier()
    endpoint.wait(endpoint.post(send(ours)), receive)
    endpoint.connect(endpoint.address)
    endpoint.run(readmsg(copy, theirs.remote, endpoint.domain.offer.caps & Flag.FENCE))
    copy.expect(Pattern(1 - peer.rank))
    peer.barrier()


@check(
    "ofi_atomics_change_only_their_word",
    category=CATEGORY,
    needs=[atomics("atomicmsg")],
    catches=[flip_bit("atomicmsg"), shift("atomicmsg"), fail("atomicmsg")],
    given={"call": "atomicmsg"},
)
@check(
    "ofi_fetching_atomics_return_the_old_value",
    category=CATEGORY,
    needs=[atomics("fetch_atomicmsg")],
    catches=[flip_bit("fetch_atomicmsg"), shift("fetch_atomicmsg"), lie("fetch_atomicmsg")],
    given={"call": "fetch_atomicmsg"},
)
@check(
    "ofi_compare_and_swap_swaps_only_an_equal_word",
    category=CATEGORY,
    needs=[atomics("compare_atomicmsg")],
    catches=[flip_bit("compare_atomicmsg"), shift("compare_atomicmsg"), lie("compare_atomicmsg")],
    given={"call": "compare_atomicmsg"},
)
def atomics_give_their_results(ofi: Ofi, peer: Peer, call: AtomicCall) -> None:
    """NVSHMEM's signals, counters and locks are atomics on 32 and 64 bits, where the provider has those."""
    endpoint = ofi.connect(peer, "nvshmem")
    ours = advertised(endpoint.domain, call)
    theirs = peer.exchange(list(map(str, ours)), list[str])
    cases = [(each, True) for each in ours if str(each) in theirs]
    assert cases, f"the two ranks' providers have no operation of fi_{call} in common"
    cases += [(each, False) for each, _ in cases if each.op == AtomicOp.CSWAP]
    # Each case has 16 bytes of each region, and uses the first 4 or 8.
    words, operands, compared, fetched = (endpoint.region(16 * len(cases), Pattern(tag)) for tag in range(4))
    for n, (atomic, equal) in enumerate(cases):
        _store(words, n, atomic, _OLD)
        _store(operands, n, atomic, _OPERAND)
        _store(compared, n, atomic, _OLD if equal else _OLD ^ 1 << 8 * atomic.size - 1)
    before, unfetched, there = words.read(), fetched.read(), peer.exchange(words.remote)
    for n, (atomic, _) in enumerate(cases):
        operand, old, comparand = (each.part(16 * n, atomic.size) for each in (operands, fetched, compared))
        endpoint.run(atomic.work(there.at(16 * n), operand, old, comparand if atomic.op == AtomicOp.CSWAP else None))
    peer.barrier()
    for n, (atomic, equal) in enumerate(cases):
        _expect(words, n, atomic, atomic.result(_OLD, _OPERAND) if equal else _OLD, before, "the word")
        if call != "atomicmsg":
            _expect(fetched, n, atomic, _OLD, unfetched, "the fetched value")
    ofi.trial.note(f"{len(cases)} cases")


@check(
    category=CATEGORY,
    needs=[ADDS],
    catches=[flip_bit("fetch_atomicmsg", nth=9), lie("fetch_atomicmsg", nth=20)],
)
def ofi_atomics_in_flight_together_lose_no_update(ofi: Ofi, peer: Peer) -> None:
    """Senders claim slots of a queue by fetching and adding, many at a time. Each must get a slot of its own."""
    endpoint = ofi.connect(peer, "nvshmem")
    word, ones, tickets = endpoint.region(8, bytes(8)), endpoint.region(8 * _REQUESTS), endpoint.region(8 * _REQUESTS)
    ones.fill(_bytes(1, 8) * _REQUESTS)
    there = peer.exchange(word.remote)
    pairs = zip(ones.split(_REQUESTS), tickets.split(_REQUESTS), strict=True)
    endpoint.run(*[FETCH_AND_ADD.work(there, one, ticket) for one, ticket in pairs])
    expect_equal(sorted(memoryview(tickets.read()).cast("Q")), list(range(_REQUESTS)), "the fetched values")
    peer.barrier()
    expect_equal(int.from_bytes(word.read(), sys.byteorder), _REQUESTS, "the sum")


def _bytes(value: int, size: int) -> bytes:
    return (value % (1 << 8 * size)).to_bytes(size, sys.byteorder)


def _store(region: HostRegion, slot: int, atomic: Atomic, value: int) -> None:
    region.part(16 * slot, atomic.size).fill(_bytes(value, atomic.size))


def _expect(region: HostRegion, slot: int, atomic: Atomic, value: int, before: bytes, what: str) -> None:
    """Compares a slot's word with the value, and the rest of the slot with what it held before."""
    wanted = _bytes(value, atomic.size) + before[16 * slot + atomic.size : 16 * (slot + 1)]
    region.part(16 * slot, 16).expect(wanted, f"{what} of {atomic}")
