"""Filling and verifying a pattern, against memcpy."""

import ctypes
from collections.abc import Iterator

from benchmarks.timing import figure, interleaved
from hva.kit import patterns
from hva.model.units import MiB

SIZE = 256 * MiB


def figures() -> Iterator[str]:
    buffers = [ctypes.create_string_buffer(SIZE) for _ in range(2)]
    source, target = map(ctypes.addressof, buffers)
    pattern = patterns.Pattern(1)
    fill, memcpy, verify = interleaved(
        lambda: patterns.write(pattern, source, SIZE),
        lambda: ctypes.memmove(target, source, SIZE),
        lambda: patterns.expect(pattern, target, SIZE, "target"),
        rounds=15,
    )
    yield figure(f"pattern fill / memcpy ({SIZE / memcpy / 1e9:.1f} GB/s) at 256 MiB", memcpy / fill, "x", at_least=0.5)
    yield figure("pattern verify / memcpy at 256 MiB", memcpy / verify, "x", at_least=0.5)
