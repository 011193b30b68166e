"""A random walk over a GPU's memory, streams and events, beside a model of it in plain bytes."""

import struct
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from hva.kit.gpu.buffers import Buffer, with_guards
from hva.kit.gpu.fixture import Gpu
from hva.kit.patterns import render
from hva.kit.walks import Span, Walker
from hva.model.units import KiB

# A word, a vector, a cache line, a block of threads, a page, and where runtimes change their way of copying.
_EDGES = (4, 16, 128, 1 * KiB, 4 * KiB, 16 * KiB, 64 * KiB)
_LARGEST = 256 * KiB
_STREAMS = 3
_MOST_BUFFERS = 6
_WORD = 4


@dataclass
class _Block:
    buffer: Buffer
    # The buffer's content once all queued work is done.
    model: bytearray
    # The stream that touched it last, and how much had been queued there by then.
    stream: int = 0
    position: int = 0
    # The ranges that were written since the buffer was last verified.
    unseen: list[Span] = field(default_factory=list)


class GpuWalker(Walker):
    """A walk that waits only where two streams, or a stream and the host, share a buffer, so each wait is needed.

    No result is overwritten or freed before it has been verified.
    """

    def __init__(self, gpu: Gpu, number: int = 0) -> None:
        super().__init__(gpu.trial, number)
        # Another thread's walker must not share our staging memory.
        self._gpu = gpu.other(gpu.ordinal)
        self._streams = [gpu.stream() for _ in range(_STREAMS)]
        self._events = [gpu.event() for _ in range(_STREAMS)]
        self._add = gpu.kernel("add_constant")
        self._largest = gpu.size(_LARGEST)
        self._blocks: dict[int, _Block] = {}
        self._made = 0
        self._freed: set[int] = set()
        # Vector clocks of each stream and of the host: how much of each stream's work is sure to precede their next.
        self._clocks = [[0] * _STREAMS for _ in range(_STREAMS)]
        self._host_clock = [0] * _STREAMS

    def moves(self) -> Mapping[Callable[[], None], int]:
        if len(self._on_device()) < 2:
            return {self._allocate: 1}
        room = len(self._blocks) < _MOST_BUFFERS
        return {self._allocate: 3 * room, self._free: 1, self._copy: 8, self._fill: 3, self._launch: 5}

    def finish(self) -> None:
        for number in self._blocks:
            self._verify(number)

    def _on_device(self) -> list[int]:
        return [number for number, block in self._blocks.items() if not block.buffer.on_host]

    def _allocate(self) -> None:
        gpu, pattern = self._gpu, self.pattern()
        size = max(_WORD, self.edge(_EDGES[3:], self._largest))
        pinned = len(self._on_device()) >= 2 and self.dice.random() < 0.5
        number = self._made = self._made + 1
        self.log(f"allocate b{number}, {size} B {'pinned' if pinned else 'on the device'}")
        base = (gpu.backend.alloc_pinned if pinned else gpu.backend.alloc)(with_guards(size))
        release = gpu.backend.free_pinned if pinned else gpu.backend.free

        def free_at_the_end(base: int) -> None:
            if number not in self._freed:
                release(base)

        buffer = gpu.adopt("pinned" if pinned else "device", base, size, pattern, free_at_the_end)
        self._blocks[number] = _Block(buffer, bytearray(render(pattern, size)))

    def _free(self) -> None:
        number = self.dice.choice(list(self._blocks))
        self._verify(number)
        self.log(f"free b{number}")
        buffer, backend = self._blocks.pop(number).buffer, self._gpu.backend
        self._freed.add(number)
        (backend.free_pinned if buffer.on_host else backend.free)(buffer.base)

    def _copy(self) -> None:
        first = self.dice.choice(self._on_device())
        pair = [first, self.dice.choice([number for number in self._blocks if number != first])]
        self.dice.shuffle(pair)
        size = self.edge(_EDGES, min(self._blocks[number].buffer.size for number in pair))
        target, source = (self.span(number, self._blocks[number].buffer.size, size) for number in pair)
        stream = self._ordered(target, source, overwrites=True)
        self.log(f"copy {source} to {target} on s{stream}")
        self._streams[stream].copy(self._part(target), self._part(source))
        self._blocks[target.buffer].model[target.slice] = self._blocks[source.buffer].model[source.slice]

    def _fill(self) -> None:
        target, byte = self._device_span(1), self.dice.randrange(256)
        stream = self._ordered(target, overwrites=True)
        self.log(f"fill {target} with {byte:#04x} on s{stream}")
        self._streams[stream].memset(self._part(target), byte)
        self._blocks[target.buffer].model[target.slice] = bytes([byte]) * target.size

    def _launch(self) -> None:
        target, addend = self._device_span(_WORD), self.dice.randrange(1, 1 << 32)
        stream = self._ordered(target, overwrites=False)
        self.log(f"launch += {addend:#x} over {target} on s{stream}")
        self._streams[stream].launch(self._add, self._part(target), target.size // _WORD, addend)
        model, layout = self._blocks[target.buffer].model, f"<{target.size // _WORD}I"
        words = struct.unpack_from(layout, model, target.offset)
        struct.pack_into(layout, model, target.offset, *[(word + addend) & 0xFFFF_FFFF for word in words])

    def _device_span(self, unit: int) -> Span:
        number = self.dice.choice(self._on_device())
        room = self._blocks[number].buffer.size
        return self.span(number, room, self.edge(_EDGES, room, unit), unit)

    def _part(self, span: Span) -> Buffer:
        return self._blocks[span.buffer].buffer.part(span.offset, span.size)

    def _ordered(self, target: Span, *sources: Span, overwrites: bool) -> int:
        """Picks a stream for the next work, and puts it behind all earlier work on these buffers."""
        stream = self.dice.randrange(_STREAMS)
        if overwrites and any(map(target.overlaps, self._blocks[target.buffer].unseen)):
            self._verify(target.buffer)
        blocks = [self._blocks[span.buffer] for span in (target, *sources)]
        for block in blocks:
            if max(self._clocks[stream][block.stream], self._host_clock[block.stream]) < block.position:
                event = self._record(block.stream)
                self.log(f"s{stream} waits for e{event}")
                self._streams[stream].wait_for(self._events[event])
                self._clocks[stream] = list(map(max, self._clocks[stream], self._clocks[block.stream]))
        self._clocks[stream][stream] += 1
        for block in blocks:
            block.stream, block.position = stream, self._clocks[stream][stream]
        blocks[0].unseen.append(target)
        return stream

    def _record(self, stream: int) -> int:
        """Records a random event. Any will do: a wait that is already queued keeps the record that it saw."""
        event = self.dice.randrange(len(self._events))
        self.log(f"record e{event} on s{stream}")
        self._streams[stream].record(self._events[event])
        return event

    def _verify(self, number: int) -> None:
        block = self._blocks[number]
        if self._host_clock[block.stream] < block.position:
            if self.dice.random() < 0.5:
                self.log(f"wait for s{block.stream}")
                self._streams[block.stream].wait()
            else:
                event = self._record(block.stream)
                self.log(f"wait for e{event}")
                self._events[event].wait()
            self._host_clock = list(map(max, self._host_clock, self._clocks[block.stream]))
        self.log(f"verify b{number}")
        block.buffer.expect(bytes(block.model), f"b{number}")
        block.unseen.clear()
