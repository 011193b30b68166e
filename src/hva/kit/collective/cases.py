"""The cases of a collective check: which operation, how large, and where its data lies on a rank."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle, product
from typing import Literal, NamedTuple

from hva.kit.patterns import GUARD_SIZE
from hva.model.units import KiB, MiB, format_size, round_up

Operation = Literal["all_reduce", "all_gather", "reduce_scatter", "broadcast", "all_to_all", "send_receive"]


class DataType(NamedTuple):
    name: str
    constant: str
    size: int
    # Every whole number of so many bits is exact in it.
    exact_bits: int


FP32, BF16, INT32 = TYPES = (
    DataType("fp32", "ncclFloat32", 4, 24),
    DataType("bf16", "ncclBfloat16", 2, 8),
    DataType("int32", "ncclInt32", 4, 32),
)
TITLES: dict[Operation, str] = {
    "all_reduce": "AllReduce",
    "all_gather": "AllGather",
    "reduce_scatter": "ReduceScatter",
    "broadcast": "Broadcast",
    "all_to_all": "all-to-all",
    "send_receive": "send and receive",
}
REDUCTIONS = ("all_reduce", "reduce_scatter")
# The library changes from its protocol LL to LL128 and then to Simple at sizes that depend on the machine, so these
# rise by about 8 at a time. The first is large enough to show whose data is wrong. Some end in part of a vector.
SIZES = (4 * KiB, 4, 24 * KiB + 12, 128 * KiB, 1 * MiB + 36, 8 * MiB, 64 * MiB)
# Among more ranks than a host has, the changes come later.
SIZE_FOR_MANY = 256 * MiB
# Up to this size, a reduction runs in every type both in place and out of place.
_ALL_FORMS_UP_TO = 2 * MiB
# Each connection takes GPU memory and time, so a rank of a larger all-to-all exchanges with this many others.
_MOST_PEERS = 256


@dataclass(frozen=True, kw_only=True)
class Case:
    """One collective, as one rank sees it. Its data lies in one buffer, each part between guard bytes."""

    operation: Operation
    # The bytes of the whole array, before rounding to whole elements for each rank.
    size: int
    datatype: DataType = FP32
    in_place: bool = False
    rank: int
    ranks: int
    root: int = 0

    def __str__(self) -> str:
        size = format_size(self.block * self.blocks)
        return f"{TITLES[self.operation]} of {size} of {self.datatype.name}" + ", in place" * self.in_place

    @cached_property
    def distances(self) -> Sequence[int]:
        """Returns how many ranks ahead the target of each send is, or nothing if the case is no such exchange."""
        if self.operation == "send_receive":
            return [0, *(1 << power for power in range((self.ranks - 1).bit_length()))]
        if self.operation == "all_to_all" and self.ranks > _MOST_PEERS:
            return [number * self.ranks // _MOST_PEERS for number in range(_MOST_PEERS)]
        return ()

    @property
    def receivers(self) -> Sequence[int]:
        """Returns the rank that each block of the source goes to, where blocks have different ones."""
        return [(self.rank + distance) % self.ranks for distance in self.distances] or range(self.ranks)

    @property
    def senders(self) -> Sequence[int]:
        """Returns the rank that each block of the target comes from, unless the case is a reduction."""
        if self.operation == "broadcast":
            return [self.root]
        return [(self.rank - distance) % self.ranks for distance in self.distances] or range(self.ranks)

    @property
    def blocks(self) -> int:
        return 1 if self.operation in ("all_reduce", "broadcast") else len(self.distances) or self.ranks

    @property
    def count(self) -> int:
        """Returns the elements of a block, which is the count that the library's call takes."""
        return max(1, self.size // self.blocks // self.datatype.size)

    @property
    def block(self) -> int:
        return self.count * self.datatype.size

    @property
    def source(self) -> range:
        """Returns the offsets of what the rank passes in."""
        if self.operation == "all_gather":
            return self._span(self.rank * self.block * self.in_place, self.block)
        return self._span(0, self.block * self.blocks)

    @property
    def target(self) -> range:
        """Returns the offsets of what the rank gets."""
        start = 0 if self.in_place else round_up(len(self.source), GUARD_SIZE) + GUARD_SIZE
        if self.operation == "reduce_scatter":
            return self._span(start + self.rank * self.block * self.in_place, self.block)
        return self._span(start, self.block * self.blocks)

    @property
    def extent(self) -> int:
        """Returns the size of the buffer, which is the same on every rank."""
        return max(self.source.stop, self.target.stop) + GUARD_SIZE

    @property
    def contributes(self) -> bool:
        return self.operation != "broadcast" or self.rank == self.root

    @staticmethod
    def _span(offset: int, size: int) -> range:
        return range(GUARD_SIZE + offset, GUARD_SIZE + offset + size)


def cases_of(operation: Operation, sizes: Sequence[int], rank: int, ranks: int) -> Iterator[Case]:
    """Yields each size in place and out of place, where the operation has both, and every type.

    The first two cases differ at most in their place, which a proof relies on. Only a reduction looks at the type.
    """
    places = (False, False) if operation in ("all_to_all", "send_receive") else (False, True)
    for number, size in enumerate(sizes):
        if number == 0 or (operation in REDUCTIONS and size <= _ALL_FORMS_UP_TO):
            forms = list(product(TYPES, places))
        elif operation in REDUCTIONS:
            forms = list(zip(TYPES, cycle(places[:: -1 if number % 2 else 1])))
        else:
            forms = [(TYPES[(number + turn) % len(TYPES)], place) for turn, place in enumerate(dict.fromkeys(places))]
        root = number * max(1, ranks // len(sizes)) % ranks
        for datatype, in_place in forms:
            yield Case(
                operation=operation, size=size, datatype=datatype, in_place=in_place, rank=rank, ranks=ranks, root=root
            )
