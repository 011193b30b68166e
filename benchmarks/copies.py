"""A copy on the OpenCL CPU device, as hva times it and as pyopencl's profiling events do."""

import itertools
from collections.abc import Callable, Iterator
from statistics import median

from benchmarks.timing import in_turns, ratio_figure
from hva.drivers.gpu.detect import detect
from hva.kit.execute import execute
from hva.kit.gpu import Buffer, Gpu
from hva.kit.gpu.timers import time_queued
from hva.kit.meter import Meter
from hva.kit.patterns import Pattern
from hva.kit.trial import Trial
from hva.model.facts import HostFacts, RankSlot
from hva.model.metric import Receipt
from hva.model.settings import Config, Settings
from hva.model.topology import Topology
from hva.model.units import MiB

SIZE, SAMPLES, ROUNDS = 256 * MiB, 3, 60


def figures() -> Iterator[str]:
    facts = HostFacts(name="here", runtime=detect("opencl", True, Topology()))
    theirs: list[float] = []

    def body(trial: Trial) -> None:
        gpu, meter, numbers = trial.fixture(Gpu), trial.fixture(Meter), itertools.count()
        source, target = gpu.alloc(SIZE, Pattern(1)), gpu.alloc(SIZE)

        def through_hva() -> float:
            time_queued(
                gpu, meter, f"round{next(numbers)}", lambda stream: stream.copy(target, source), SIZE, Receipt()
            )
            return 0.0  # The figures come out once the data has been compared.

        theirs.extend(in_turns(through_hva, _pyopencl_timer(target, source), rounds=ROUNDS)[1])
        target.expect(Pattern(1))

    settings = Settings(kind="perf", config=Config(perf_samples=SAMPLES))
    result = execute(body, Trial("copy", settings, facts, RankSlot(rank=0, host="here", worker_index=0)))
    assert result.metrics, result
    ours = [metric.median for metric in result.metrics[1:]]
    what = f"256 MiB copy, hva / pyopencl ({median(theirs):.1f} GB/s)"
    yield ratio_figure(what, ours, theirs, at_least=0.95, at_most=1.05)


def _pyopencl_timer(target: Buffer, source: Buffer) -> Callable[[], float]:
    """On hva's own buffers: where its pages happen to lie moves a copy's rate by more than the target allows."""
    import pyopencl as cl

    into, out_of = (each.backend._memory.place(each.address) for each in (target, source))
    buffers = [cl.MemoryObject.from_int_ptr(place.buffer) for place in (into, out_of)]
    queue = cl.CommandQueue(buffers[0].context, properties=cl.command_queue_properties.PROFILING_ENABLE)
    extent = {"byte_count": SIZE, "dst_offset": into.offset, "src_offset": out_of.offset}

    def rate() -> float:
        copies = [cl.enqueue_copy(queue, *buffers, **extent) for _ in range(1 + SAMPLES)]
        queue.finish()
        return median(SIZE / (copy.profile.end - copy.profile.start) for copy in copies[1:])

    return rate
