"""A share of a GPU's free memory, and passes over it that name the words and bits that fail."""

from collections.abc import Callable
from functools import reduce
from operator import or_

from hva.drivers.errors import DriverError
from hva.kit.gpu.buffers import Buffer
from hva.kit.gpu.fixture import Gpu, gpu_name, on_units
from hva.kit.gpu.pattern_kernel import ANYTHING, COUNTERS_SIZE, WORD, Words, WrongWords
from hva.kit.outcomes import Mismatch
from hva.kit.patterns import Content, Pattern
from hva.model.units import GiB, KiB, MiB, format_size

# A function that gives the content of each piece of the memory.
Layout = Callable[[Buffer], Words]

_PIECE = 1 * GiB
_LEAST = 4 * KiB
# The memory of a CPU or a simulator is the host's, so only this much of it counts as free.
_FREE_ON_A_STAND_IN = 64 * MiB
_OUT_OF_MEMORY = ("hipErrorOutOfMemory", "CUDA_ERROR_OUT_OF_MEMORY", "CL_MEM_OBJECT_ALLOCATION_FAILURE")
_WORDS_NAMED = 4


class MemoryUnderTest:
    """Memory that is tested in whole passes, so that caches can't answer for it."""

    def __init__(self, gpu: Gpu, share: float) -> None:
        self._gpu = gpu
        self._pattern_kernel = gpu.pattern_kernel(gpu.alloc(COUNTERS_SIZE).address, gpu.stream().handle)
        self._holds: Layout = lambda piece: ANYTHING
        self._last_write = ""
        free = min(gpu.free_memory(), _FREE_ON_A_STAND_IN) if gpu.stands_in else gpu.free_memory()
        wanted = gpu.trial.size(max(_LEAST, _rounded(int(free * share))))
        self.pieces = _take(gpu, wanted // WORD * WORD)
        self.size = sum(piece.size for piece in self.pieces)
        gpu.trial.note(f"{format_size(self.size)} of the GPU's {gpu.device.memory // MiB} MiB")
        if self.size + WORD <= wanted:
            gpu.trial.note(f"scaled down from {format_size(wanted)}, which did not fit")

    def holding(self, content: Content) -> Layout:
        """Returns a layout in which the content runs on from each piece into the next."""
        layout, offset = {}, 0
        for piece in self.pieces:
            words = Words.of(content.at(offset) if isinstance(content, Pattern) else content)
            if words is None:
                raise ValueError(f"no kernel can make {content!r}")
            layout[piece.address], offset = words, offset + piece.size
        return lambda piece: layout[piece.address]

    def write_and_invert(self, layout: Layout, name: str) -> None:
        """Stores the layout, inverts it upwards and restores it downwards, verifying as it goes (moving inversions)."""
        self.rewrite(layout, name)
        self.rewrite(lambda piece: ~layout(piece), f"inverted {name}")
        self.rewrite(layout, name, downwards=True)

    def rewrite(self, layout: Layout, name: str, downwards: bool = False) -> None:
        """Verifies what the last pass stored, and stores the layout."""
        for piece in reversed(self.pieces) if downwards else self.pieces:
            if damage := self._pattern_kernel.run(
                piece.address, piece.size, self._holds(piece), layout(piece), downwards
            ):
                raise Mismatch(self._describe(damage, piece))
        self._holds, self._last_write = layout, name

    def verify(self) -> None:
        """Verifies the last pass and the guards, and stores nothing."""
        self.rewrite(lambda piece: ANYTHING, "")
        for piece in self.pieces:
            piece.expect_guards(gpu_name(self._gpu))

    def _describe(self, damage: WrongWords, piece: Buffer) -> str:
        samples = damage.samples
        words = [f"{each.address:#x} held {each.seen:016x}, expected {each.expected:016x}" for each in samples]
        bits = _bit_names(reduce(or_, (each.seen ^ each.expected for each in samples), 0))
        units = on_units(self._gpu.api, (each.unit for each in samples))
        return (
            f"memory of {gpu_name(self._gpu)}, holding {self._last_write}: {damage.words} of the {piece.size // WORD} "
            f"words at {piece.address:#x} read wrong{units}, in {bits}: {'; '.join(words[:_WORDS_NAMED])}"
        )


def _bit_names(mask: int) -> str:
    bits = [str(bit) for bit in range(64) if mask >> bit & 1]
    if len(bits) > 8:
        return f"the bits {mask:#018x}"
    return f"bit {bits[0]}" if len(bits) == 1 else f"bits {', '.join(bits)}"


def _rounded(size: int) -> int:
    return size - size % (MiB if size >= MiB else KiB)


def _take(gpu: Gpu, wanted: int) -> list[Buffer]:
    """Allocates in pieces, since free memory need not be contiguous. Another process may take some meanwhile."""
    pieces: list[Buffer] = []
    largest = min(_PIECE, (gpu.limits.max_allocation or 2 * _PIECE) // (2 * WORD) * WORD)
    while wanted:
        size = min(wanted, largest)
        try:
            pieces.append(gpu.alloc(size))
            wanted -= size
        except DriverError as error:
            if error.name not in _OUT_OF_MEMORY or (size <= _LEAST and not pieces):
                raise
            if pieces:
                break
            largest = size // (2 * WORD) * WORD
    return pieces
