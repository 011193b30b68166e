"""Judges how many packets a port had to send again, from its counters around spells of writing."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from hva.diagnose.counters import in_words, rises
from hva.model.diagnosis import Observation

# A sender's counts of what it had to send again. Those of one row add up; two rows may count the same packet.
# Left out are congestion marks, and a receiver's counts: adaptive routing raises them on a healthy fabric.
_ROWS = (
    ("local_ack_timeout_err", "packet_seq_err"),  # mlx5
    ("roce_adp_retrans",),
    ("to_retransmits", "seq_err_naks_rcvd"),  # bnxt_re
    ("tx_rdma_ack_timeout", "req_rx_pkt_seq_err"),  # ionic
    ("tx_rdma_retx_pkts",),
    ("tcpRetransSegs",),  # irdma
    ("completer_retry_err",),  # rxe
    ("rcvd_seq_err",),
)
RETRANSMISSIONS = tuple(name for row in _ROWS for name in row)
# The packets that a port has sent and received: rxe, ionic, bnxt_re, and InfiniBand's own names.
_TRAFFIC = (
    ("sent_pkts", "rcvd_pkts"),
    ("tx_rdma_ucast_pkts", "rx_rdma_ucast_pkts"),
    ("tx_pkts", "rx_pkts"),
    ("port_xmit_packets", "port_rcv_packets"),
)
# Each is a share of the packets that the writes consist of.
_TOO_MANY = 0.01
# So many standard deviations below it, a count still stands for that share.
_DEVIATIONS = 3
# With fewer packets, a path that loses one in a hundred may by chance lose none.
FEWEST_PACKETS = 1024
# Management packets come and go on an idle port too.
_IDLE = 0.01
_NONE_LOST = 0.0001
# The share of a spell's retransmissions that may be counted only in the rest after it.
_LATE = 0.1

# A port's counters before the writes, after them, and after a rest.
Readings = Sequence[Mapping[str, int]]


class Spell(NamedTuple):
    # How many the writes consist of.
    packets: int
    sender: Readings
    target: Readings


def judge_spells(spells: Sequence[Spell]) -> Observation:
    """Finds loss only if every spell shows it."""
    if not all(sent_again(*spell.sender[:2]) for spell in spells) or all(map(_only_reordered, spells)):
        return Observation("works")
    if any(sent_again(*spell.sender[1:]) > _LATE * sent_again(*spell.sender[:2]) for spell in spells):
        return Observation("untried")
    shares = [sent_again(*spell.sender[:2]) / spell.packets for spell in spells]
    risen = in_words(rises(spells[0].sender[0], spells[-1].sender[-1], RETRANSMISSIONS))
    detail = f"{' and '.join(f'{share:.2%}' for share in shares)} of the packets in {len(spells)} runs; {risen}"
    if any(map(_is_shared, spells)):
        return Observation("retransmits", f"{detail}; other traffic uses these ports too")
    return Observation("loses many" if _are_too_many(spells) else "retransmits", detail)


def _are_too_many(spells: Sequence[Spell]) -> bool:
    """Returns whether the counts fit a path that loses `_TOO_MANY`. By chance, half of such paths' counts are lower."""
    counts = [sent_again(*spell.sender[:2]) for spell in spells]
    expected = _TOO_MANY * sum(spell.packets for spell in spells)
    in_each = all(count >= _TOO_MANY / 4 * spell.packets for count, spell in zip(counts, spells, strict=True))
    return in_each and sum(counts) >= max(expected - _DEVIATIONS * math.sqrt(expected), expected / 2)


def sent_again(before: Mapping[str, int], after: Mapping[str, int]) -> int:
    """Returns how many packets a port sent again, at least: most NICs count the occasions, and not the packets."""
    return max(sum(rises(before, after, row).values()) for row in _ROWS)


def _traffic(before: Mapping[str, int], after: Mapping[str, int]) -> tuple[int, int] | None:
    """Returns the packets sent and received between two readings, if the port counts them."""
    for sent, received in _TRAFFIC:
        if all(name in reading for name in (sent, received) for reading in (before, after)):
            return after[sent] - before[sent], after[received] - before[received]
    return None


def _only_reordered(spell: Spell) -> bool:
    """Returns whether all that either end sent arrived, copies included. A late packet is sent again too."""
    sender, target = _traffic(*spell.sender[:2]), _traffic(*spell.target[:2])
    if not sender or not target or sender[0] <= spell.packets:
        return False
    return abs(sender[0] - target[1]) + abs(target[0] - sender[1]) <= _NONE_LOST * spell.packets


def _is_shared(spell: Spell) -> bool:
    return any(sum(_traffic(*end[1:]) or ()) > _IDLE * spell.packets for end in (spell.sender, spell.target))
