"""The data that a check puts into memory, and the comparison that says what a difference from it looks like."""

import ctypes
import hashlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from hva.drivers.native import native
from hva.kit.outcomes import ORACLES, Mismatch, passed
from hva.model.units import MiB, format_size

# A pattern's words are numbered key + (tag << TAG_SHIFT) + offset / 8, so no two tags or offsets share one.
TAG_SHIFT = 40
TAGS = 1 << 20

# The bytes on each side of a buffer. It keeps the alignment that the vendors' allocators promise.
GUARD_SIZE = 256

_CHUNK = 1 * MiB
_SAMPLE = 256
_WORD = (1 << 64) - 1
_UNSTRIDE = pow(0x9E3779B97F4A7C15, -1, 1 << 64)  # The inverse of STRIDE in native.c.
_guards = itertools.cycle(range(0xC1, 0xFF))
_run_key = 0


def reseed(seed: int, check_id: str) -> None:
    """Gives each check of each run its own patterns, so that data left by another can't pass."""
    global _run_key  # noqa: PLW0603
    _run_key = int.from_bytes(hashlib.blake2b(f"{seed}/{check_id}".encode(), digest_size=8).digest(), "little")


@dataclass(frozen=True)
class Pattern:
    """Bytes that depend on the run's seed, the check, `tag` and the offset. None of them is POISON.

    All ranks get the same bytes for the same tag.
    """

    tag: int
    start: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.tag < TAGS:
            raise ValueError(f"a pattern's tag is 0 to {TAGS - 1}, not {self.tag}")

    @property
    def key(self) -> int:
        return (_run_key + (self.tag << TAG_SHIFT)) % (1 << 64)

    def at(self, offset: int) -> "Pattern":
        """Returns the same pattern, from `offset` on."""
        return Pattern(self.tag, self.start + offset)


@dataclass(frozen=True)
class Fill:
    """One byte, repeated."""

    byte: int


POISON = Fill(0xA5)
ZEROS = Fill(0)

Content = Pattern | Fill | bytes


def write(content: Content, address: int, size: int) -> None:
    """Puts the content into host memory."""
    if isinstance(content, Pattern):
        native().hva_pattern_fill(address, size, content.key, content.start)
    elif isinstance(content, Fill):
        ctypes.memset(address, content.byte, size)
    else:
        require_size(content, size)
        ctypes.memmove(address, content, size)


def render(content: Content, size: int, offset: int = 0) -> bytes:
    """Returns `size` bytes of the content, from `offset` on."""
    if isinstance(content, bytes):
        return content[offset : offset + size]
    buffer = ctypes.create_string_buffer(size)
    write(content.at(offset) if isinstance(content, Pattern) else content, ctypes.addressof(buffer), size)
    return buffer.raw


def require_size(content: Content, size: int) -> None:
    if isinstance(content, bytes) and len(content) != size:
        raise ValueError(f"{len(content)} bytes of content for {size} bytes of memory")


def next_guard() -> Fill:
    """Returns the fill around a new buffer. Neighbours differ, or a copy that overruns both ends would go unseen."""
    return Fill(next(_guards))


def expect(content: Content, address: int, size: int, what: str) -> None:
    """Raises Mismatch unless the memory holds the content. `what` names the memory in the message."""
    require_size(content, size)
    if isinstance(content, Pattern) and native().hva_pattern_find(address, size, content.key, content.start) == size:
        passed(what, "a seeded pattern")
        return
    count, first, last = 0, size, 0
    for offset, wrong in _wrong_chunks(content, address, size):
        count += len(wrong) - wrong.count(0)
        first = min(first, offset + len(wrong) - len(wrong.lstrip(b"\0")))
        last = offset + len(wrong.rstrip(b"\0")) - 1
    if count:
        seen = ctypes.string_at(address + first, min(last + 1 - first, _SAMPLE))
        expected = render(content, len(seen), first)
        where = f"at offset {first}" if count == 1 else f"between offsets {first} and {last}"
        raise Mismatch(
            f"{what}: {count} of {size} bytes wrong {where} "
            f"(expected {expected[:8].hex()}, saw {seen[:8].hex()}): {_resemblance(content, first, expected, seen)}"
        )
    passed(what, "bytes computed on the host")


def expect_guards(guard: Fill, before: bytes, after: bytes, what: str) -> None:
    """Raises Mismatch if a write strayed into the bytes on either side of a buffer."""
    intact = bytes([guard.byte])
    if reach := len(after.rstrip(intact)):
        raise Mismatch(f"{what}: overrun, written up to {format_size(reach)} past its end")
    if reach := len(before.lstrip(intact)):
        raise Mismatch(f"{what}: overrun, written up to {format_size(reach)} before its start")
    ORACLES.add("guard bytes")


def _wrong_chunks(content: Content, address: int, size: int) -> Iterator[tuple[int, bytes]]:
    """Yields the offset of each chunk that differs, and seen XOR expected."""
    for offset in range(0, size, _CHUNK):
        seen = ctypes.string_at(address + offset, min(_CHUNK, size - offset))
        expected = render(content, len(seen), offset)
        if seen != expected:
            yield offset, _xor(seen, expected).to_bytes(len(seen), "little")


def _xor(one: bytes, other: bytes) -> int:
    return int.from_bytes(one, "little") ^ int.from_bytes(other, "little")


def _resemblance(content: Content, first: int, expected: bytes, seen: bytes) -> str:
    if set(seen) == {POISON.byte}:
        return "a short write, the poison is still there" if first else "never written, the poison is still there"
    if (bits := _xor(expected, seen).bit_count()) <= 2:
        return "a flipped bit" if bits == 1 else "flipped bits"
    if not any(seen):
        return "zeros"
    origin = _origin(seen)
    if origin is None:
        return "garbage"
    tag, offset = origin
    if isinstance(content, Pattern) and tag == content.tag:
        return f"misplaced data, which belongs at offset {offset - content.start}"
    return f"stale data, from this check's pattern {tag}" if tag < TAGS else "stale data, from another check or run"


def _origin(seen: bytes) -> tuple[int, int] | None:
    """Returns the tag and offset of the pattern that these bytes were cut from, if two adjacent words agree."""
    for position in range(len(seen) - 15):
        number, following = (_word_number(seen[at : at + 8]) for at in (position, position + 8))
        if following == number + 1:
            return number >> TAG_SHIFT, number % (1 << TAG_SHIFT) * 8 - position
    return None


def _word_number(word: bytes) -> int:
    scrambled = int.from_bytes(word, "little")
    return ((scrambled ^ scrambled >> 32) * _UNSTRIDE - Pattern(0).key) & _WORD
