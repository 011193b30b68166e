"""The data of a collective, what each rank must get, and whose part of it is wrong.

A reduction's result is seeded whole numbers, and each bit of each number comes from one rank. So every partial
sum is exact in any order, the result costs no more for more ranks, and a wrong bit names its rank.
"""

import numpy as np
from numpy.typing import NDArray

from hva.kit import patterns
from hva.kit.collective.cases import BF16, FP32, REDUCTIONS, Case
from hva.kit.collective.verdict import Damage
from hva.kit.patterns import POISON, Pattern

Bytes = NDArray[np.uint8]
Words = NDArray[np.uint32]

# So many wrong bits of a sum must lead to a rank. Fewer may be chance: a bit that flips on the way leads to one too.
_TELLING_BITS = 16
# How many wrong elements are traced, and how many ranks are kept.
_MOST_TRACED = 1 << 16
_MOST_SOURCES = 16


class Oracle:
    """A rank's buffer before and after one case. Each `tag` gives other data, so that an earlier case's can't pass."""

    def __init__(self, case: Case, tag: int) -> None:
        self._case, self._pattern = case, Pattern(tag % patterns.TAGS)
        source, self._expected = self._sums() if case.operation in REDUCTIONS else self._copies()
        self.before: Bytes = np.full(case.extent, POISON.byte, np.uint8)
        if case.contributes:
            self.before[_slice(case.source)] = source

    def damage(self, seen: Bytes) -> Damage | None:
        """Compares every byte of the buffer: the result, the guards, and the source, which must not have changed."""
        case, target = self._case, _slice(self._case.target)
        if not _same(seen[target], self._expected):
            return self._wrong_result(seen[target], self.before[target])
        for around in (slice(target.start), slice(target.stop, None)):
            if not _same(seen[around], self.before[around]):
                offset = (around.start or 0) + int(np.argmax(seen[around] != self.before[around]))
                where = "in its source" if offset in case.source else "outside its buffers"
                return Damage(f"the result is right, and the library wrote {where}")
        return None

    def _wrong_result(self, seen: Bytes, before: Bytes) -> Damage:
        case = self._case
        if np.array_equal(seen, before):
            return Damage("nothing was written", untouched=True)
        kind = np.uint16 if case.datatype.size == 2 else np.uint32
        expected, got = self._expected.view(kind), seen.view(kind)
        wrong = np.flatnonzero(expected != got)
        first, digits = int(wrong[0]), 2 + 2 * case.datatype.size
        text = (
            f"{len(wrong)} of {len(got)} elements wrong, first at {first} "
            f"(expected {expected[first]:#0{digits}x}, saw {got[first]:#0{digits}x})"
        )
        if case.operation in REDUCTIONS:
            traced = wrong[:: 1 + len(wrong) // _MOST_TRACED]
            sources, missing = self._owners(traced, self._numbers(expected[traced]), self._numbers(got[traced]))
        else:
            senders = case.senders
            sources = [senders[block] for block in np.unique(wrong // case.count)]
            missing = bool(np.array_equal(got[wrong], before.view(kind)[wrong]))
        return Damage(text, tuple(sources) if len(sources) <= _MOST_SOURCES else (), missing)

    def _copies(self) -> tuple[Bytes, Bytes]:
        """Returns the source and the result. Each block is cut from its own place in the pattern."""
        case = self._case
        if case.operation in ("all_gather", "broadcast"):
            whole = self._cut([0], case.block * case.blocks)
            return whole[case.rank * case.block :][: case.block] if case.operation == "all_gather" else whole, whole
        sent = [case.rank * case.ranks + receiver for receiver in case.receivers]
        received = [sender * case.ranks + case.rank for sender in case.senders]
        return self._cut(sent, case.block), self._cut(received, case.block)

    def _cut(self, places: list[int], size: int) -> Bytes:
        data = np.empty(len(places) * size, np.uint8)
        for number, place in enumerate(places):
            patterns.write(self._pattern.at(place * size), data.ctypes.data + number * size, size)
        return data

    def _sums(self) -> tuple[Bytes, Bytes]:
        """Returns the source and the result. Bit b of element i comes from rank (i + b) % ranks."""
        case, elements = self._case, self._case.count * self._case.blocks
        # The low bits of a Pattern's words are the same for every tag, and bf16 would have no others.
        sums = np.random.SFC64(self._pattern.key).random_raw(-(-elements // 2)).view(np.uint32)[:elements]
        sums &= np.uint32((1 << case.datatype.exact_bits) - 1)
        masks = np.zeros(case.ranks, np.uint32)
        for bit in range(case.datatype.exact_bits):
            masks[(case.rank - bit) % case.ranks] |= np.uint32(1 << bit)
        ours = np.tile(masks, -(-elements // case.ranks))[:elements]
        ours &= sums
        return self._encode(ours), self._encode(sums[self._first_element :][: case.count])

    @property
    def _first_element(self) -> int:
        """Returns where the rank's result begins in the whole array."""
        return self._case.rank * self._case.count if self._case.operation == "reduce_scatter" else 0

    def _encode(self, numbers: Words) -> Bytes:
        if self._case.datatype not in (FP32, BF16):
            return numbers.view(np.uint8)
        floats = numbers.view(np.int32).astype(np.float32)
        return (floats if self._case.datatype == FP32 else floats.view(np.uint16)[1::2].copy()).view(np.uint8)

    def _numbers(self, elements: NDArray[np.generic]) -> NDArray[np.int64]:
        """Decodes elements; -1 for one that no sum of some of the ranks' inputs can be."""
        datatype = self._case.datatype
        if datatype not in (FP32, BF16):
            return elements.astype(np.int64)
        floats = (elements.astype(np.uint32) << np.uint32(16 if datatype == BF16 else 0)).view(np.float32)
        with np.errstate(invalid="ignore"):
            whole = (floats >= 0) & (floats < 1 << datatype.exact_bits) & (floats == np.floor(floats))
        return np.where(whole, floats, -1).astype(np.int64)

    def _owners(
        self, indices: NDArray[np.intp], expected: NDArray[np.int64], seen: NDArray[np.int64]
    ) -> tuple[list[int], bool]:
        """Returns the ranks that the wrong bits come from, if that is telling, and whether bits are only missing."""
        case = self._case
        if (seen < 0).any():
            return [], False
        wrong, counts = expected ^ seen, np.zeros(case.ranks, np.int64)
        for bit in range(case.datatype.exact_bits):
            owners = (indices[(wrong >> bit & 1) == 1] + self._first_element + bit) % case.ranks
            counts += np.bincount(owners, minlength=case.ranks)
        ranks = np.flatnonzero(counts)
        if len(ranks) and counts[ranks].min() < _TELLING_BITS:
            return [], False
        return [int(rank) for rank in ranks], not (seen & ~expected).any()


def _slice(offsets: range) -> slice:
    return slice(offsets.start, offsets.stop)


def _same(one: Bytes, other: Bytes) -> bool:
    """Compares by whole words where it can, which is several times as fast."""
    kind = np.uint8 if len(one) % 8 else np.uint64
    return np.array_equal(one.view(kind), other.view(kind))
