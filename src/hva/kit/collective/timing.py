"""Times collectives as nccl-tests does: of fp32, out of place, back to back, and averaged over the ranks."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from statistics import fmean

from msgspec import msgpack, structs

from hva.drivers.call_hooks import spared
from hva.drivers.stopwatch import Stopwatch
from hva.kit.collective.cases import Case
from hva.kit.collective.fixture import Communicator
from hva.kit.collective.links import gather_attachments
from hva.kit.gpu.buffers import Buffer
from hva.kit.gpu.streams import Event
from hva.kit.meter import FEWEST_SAMPLES, Meter, operations_in_a_sample
from hva.kit.outcomes import Mismatch
from hva.kit.patterns import POISON
from hva.measure.collectives import Attachment, Timed, array_size, bottleneck, bus_factor
from hva.model.metric import Receipt, Span
from hva.model.units import GiB, KiB, MiB, format_size

# The calls that come before the first sample. The second lines the ranks up, which a message between them could not.
WARMUP = 2
# The calls of an operation under `--kind func`.
BURST = 8
_BURST_SIZE = 256 * KiB
# The most calls in a sample, which is nccl-tests' number.
_MOST_CALLS = 20
_LATENCY_SIZES = (8, 1 * KiB, 16 * KiB)
_ALL_REDUCE_SIZES = tuple(64 * KiB * 4**step for step in range(8))
_OTHER_SIZES = (256 * KiB, 4 * MiB, 32 * MiB, 256 * MiB)
_LARGEST, _LARGEST_ON_A_STAND_IN = 1 * GiB, 1 * MiB
# A curve ends before the size whose call would take longer, so that a slow network doesn't look like a hang.
_LONGEST_CALL_S = 0.5
# The oracle takes ten times an array's size of host memory, so a larger AllReduce is made of tiles.
_TILED_ABOVE, _TILES = 64 * MiB, 32
_TIMER = "device events, around a loop in C; the mean of the ranks"
_ORACLE = "every element on every rank, after the last timed call"


@dataclass(frozen=True)
class _Timing:
    operation: Timed
    size: int
    calls: int
    # The mean time of a call in each sample.
    seconds: list[float]


def queue_loop(stopwatch: Stopwatch, collective: int, calls: int) -> None:
    """Queues the collective once more, and then `calls` times between each event and the next, all from C.

    The stopwatch has recorded the collective, which is its first so many calls, and then a record of each event.
    """
    one = [*range(collective)]
    order = [*one, collective]
    for event in range(collective + 1, stopwatch.count):
        order += [*one * calls, event]
    stopwatch.play(order)


def verify_bursts(communicator: Communicator) -> None:
    """Queues a burst of each operation at a small size, and compares the result."""
    size, events = communicator.trial.size(_BURST_SIZE), _events(communicator, 2)
    cases = [_case(communicator, operation, size) for operation in _operations(communicator)]
    buffer = communicator.buffer(max(case.extent for case in cases))
    for case in cases:
        work = partial(_queue, communicator, case, buffer, BURST - WARMUP, events)
        communicator.verify(case, buffer, work, f"{BURST} in a row")


def time_collectives(communicator: Communicator, meter: Meter, span: Span) -> None:
    """Times each operation by size, and records the group's figures on its first rank. Nothing under `func`."""
    if not meter.on or communicator.size == 1:  # One rank moves nothing over a link, so it has no bus bandwidth.
        return
    gpu, trial = communicator.gpu, communicator.trial
    wanted = msgpack.encode(gpu.size(_LARGEST_ON_A_STAND_IN if gpu.stands_in else _LARGEST))
    largest = msgpack.decode(communicator.agree(wanted, lambda each: min(each, key=msgpack.decode)), type=int)
    events = _events(communicator, trial.settings.config.perf_samples + 1)
    timings: list[_Timing] = []
    for operation in _operations(communicator):
        with trial.scope():
            timings += _curve(communicator, operation, largest, events)
    if attachments := gather_attachments(communicator):
        for timing in timings:
            _record(meter, span, attachments, timing)
        meter.verified(_ORACLE)


def _operations(communicator: Communicator) -> list[Timed]:
    """Returns those that the library can do here. Among very many ranks, a case is only part of an all-to-all."""
    reductions: list[Timed] = [] if communicator.copies_only else ["all_reduce", "reduce_scatter"]
    operations: list[Timed] = [*reductions, "all_gather", "all_to_all"]
    return [operation for operation in operations if not _case(communicator, operation, 0).distances]


def _case(communicator: Communicator, operation: Timed, size: int) -> Case:
    return Case(operation=operation, size=size, rank=communicator.rank, ranks=communicator.size)


def _events(communicator: Communicator, count: int) -> list[Event]:
    return [communicator.gpu.event(timing=True) for _ in range(count)]


def _curve(communicator: Communicator, operation: Timed, largest: int, events: Sequence[Event]) -> Iterator[_Timing]:
    asked = (*_LATENCY_SIZES, *_ALL_REDUCE_SIZES) if operation == "all_reduce" else _OTHER_SIZES
    rounded = {array_size(operation, min(size, largest), communicator.size) for size in asked}
    cases = [_case(communicator, operation, size) for size in sorted(rounded - {0})]
    if not cases:
        return
    buffer, seconds_a_byte = communicator.buffer(cases[-1].extent), 0.0
    for case in cases:
        if case.size * seconds_a_byte > _LONGEST_CALL_S:
            communicator.trial.note(f"{operation} was too slow to time from {format_size(case.size)} on")
            return
        once_s, calls, samples = _plan(communicator, case, buffer, events)
        seconds_a_byte = once_s / case.size if case.size >= MiB else 0.0
        work = partial(_queue, communicator, case, buffer, calls, events[: samples + 1])
        if operation == "all_reduce" and (case.size > _TILED_ABOVE or case.size == largest >= MiB):
            _verify_in_tiles(communicator, case, buffer, work)
        else:
            communicator.verify(case, buffer, work, "timed")
        ours = msgpack.encode(_seconds(events[: samples + 1], calls))
        yield _Timing(operation, case.size, calls, msgpack.decode(communicator.agree(ours, _mean_of_ranks)))


def _plan(communicator: Communicator, case: Case, buffer: Buffer, events: Sequence[Event]) -> tuple[float, int, int]:
    """Times one call. Returns, on every rank, its seconds, the calls of a sample, and the number of samples."""
    config = communicator.trial.settings.config
    communicator.run(f"warming up {case}", partial(_queue, communicator, case, buffer, 1, events[:2]))

    def decide(values: Sequence[bytes]) -> bytes:
        once_s = fmean(msgpack.decode(each)[0] for each in values)
        calls = operations_in_a_sample(once_s, _MOST_CALLS)
        fitting = int(config.perf_time_s / (calls * once_s)) if once_s > 0 else 0
        return msgpack.encode((once_s, calls, max(FEWEST_SAMPLES, min(fitting, len(events) - 1))))

    plan = communicator.agree(msgpack.encode(_seconds(events[:2], 1)), decide)
    return msgpack.decode(plan, type=tuple[float, int, int])


def _queue(communicator: Communicator, case: Case, buffer: Buffer, calls: int, events: Sequence[Event]) -> None:
    with Stopwatch((case.operation, "group_start", "event_record")).running() as stopwatch:
        communicator.issue(case, buffer)
        collective = stopwatch.count
        for event in events:
            communicator.stream.record(event)
    queue_loop(stopwatch, collective, calls)


def _seconds(events: Sequence[Event], calls: int) -> list[float]:
    return [end.seconds_since(start) / calls for start, end in pairwise(events)]


def _mean_of_ranks(values: Sequence[bytes]) -> bytes:
    return msgpack.encode([fmean(sample) for sample in zip(*map(msgpack.decode, values), strict=True)])


def _verify_in_tiles(communicator: Communicator, case: Case, buffer: Buffer, work: Callable[[], None]) -> None:
    """Verifies an AllReduce whose input repeats a smaller one's: its first tile by the oracle, the rest by the first.

    A tile has an odd number of elements, so that a chunk in the wrong place differs.
    """
    tile, stream = replace(case, size=4 * (case.count // _TILES | 1)), communicator.stream
    starts = range(0, case.size, tile.size)

    def part(whole: Buffer, offsets: range, start: int = 0) -> Buffer:
        return whole.part(offsets.start + start, min(tile.size, case.size - start))

    def spread_and_work() -> None:
        with spared():
            stream.memset(buffer.part(case.target.start, case.size), POISON.byte)
            for source in (part(buffer, case.source, start) for start in starts):
                stream.copy(source, small.part(tile.source.start, source.size))
        work()
        with spared():
            stream.copy(part(small, tile.target), part(buffer, case.target))

    def compare_the_rest() -> None:
        first = part(small, tile.target).read()
        for start in starts[1:]:
            if not first.startswith(part(buffer, case.target, start).read()):
                raise Mismatch(f"{case}, timed: the result is wrong within {format_size(tile.size)} after byte {start}")

    with communicator.trial.scope():
        small = communicator.buffer(tile.extent)
        communicator.verify(tile, small, spread_and_work, f"as the start of a timed {format_size(case.size)}")
        communicator.run(f"comparing {case}", compare_the_rest)


def _record(meter: Meter, span: Span, attachments: Sequence[Attachment], timing: _Timing) -> None:
    """Records AllReduce as `latency`, `algbw` and `busbw`, and the others behind their names."""
    operation, size, ranks = timing.operation, timing.size, len(attachments)
    prefix, hosts = "" if operation == "all_reduce" else f"{operation}.", len({each.host for each in attachments})
    group = f"{ranks} GPUs" + (f" on {hosts} hosts" if hosts > 1 else "")

    def receipt(name: str) -> Receipt:
        return Receipt(
            timer=_TIMER,
            path=str(attachments[0].route),
            warmup=WARMUP,
            operations=timing.calls,
            depth=timing.calls,
            family=f"{name} among {group}",
            span=span,
            device=group,
        )

    if operation == "all_reduce" and size <= _LATENCY_SIZES[-1]:
        meter.record("latency", "us/op", [each * 1e6 for each in timing.seconds], receipt("latency"), size)
        return
    moved, limit = size * bus_factor(operation, ranks), bottleneck(operation, span, attachments)
    link = limit.link_for(moved / max(min(timing.seconds), 1e-9) / 1e9)
    saturates = bool(link) and limit.is_filled_by(size, ranks)
    meter.record_rates(f"{prefix}algbw", size, timing.seconds, receipt(f"{prefix}algbw"), size)
    bus = structs.replace(receipt(f"{prefix}busbw"), link=link, saturates=saturates)
    meter.record_rates(f"{prefix}busbw", moved, timing.seconds, bus, size)
