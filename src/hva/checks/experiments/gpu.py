"""The simplest work that a GPU can be given, alone and with its peers."""

from hva.drivers.errors import LibraryError
from hva.kit.experiments import experiment
from hva.kit.gpu import Gpu
from hva.kit.gpu.pairs import accessible
from hva.kit.gpu.peers import reach
from hva.kit.outcomes import Mismatch
from hva.kit.patterns import Pattern
from hva.model.diagnosis import Observation
from hva.model.parts import device_part
from hva.model.units import KiB, MiB

_SMALL = 4 * KiB


@experiment("copy")
def there_and_back(gpu: Gpu) -> Observation:
    """Copies to the GPU and back, by the calls with which every check fills and reads its buffers."""
    for tag, size in enumerate(gpu.sizes(_SMALL, MiB)):
        gpu.alloc(size, Pattern(tag)).expect(Pattern(tag))
    return Observation("works")


@experiment("kernel")
def a_kernel_copies(gpu: Gpu) -> Observation:
    try:
        kernel = gpu.kernel("copy_words")
    except LibraryError:
        return Observation("untried")
    source, target, stream = gpu.alloc(_SMALL, Pattern(1)), gpu.alloc(_SMALL), gpu.stream()
    stream.launch(kernel, target, source, source.words)
    stream.wait()
    target.expect(Pattern(1))
    return Observation("works")


@experiment("peer copy")
def direct_against_staged(gpu: Gpu) -> Observation:
    pairs = accessible(gpu)
    for tag, (first, second) in enumerate(pairs):
        with gpu.trial.scope():
            one = gpu.other(first)
            other, stream = reach(one, second), one.stream()
            source, target = one.alloc(_SMALL, Pattern(tag)), other.alloc(_SMALL)
            try:
                other.alloc(_SMALL, source.read()).expect(Pattern(tag))
            except Mismatch:
                return Observation("untried")
            stream.copy(target, source)
            stream.wait()
            try:
                target.expect(Pattern(tag))
            except Mismatch as error:
                link = " -> ".join(gpu.runtime.label(each.ordinal) for each in (one, other))
                return Observation("corrupts", str(error), device_part(gpu.trial.facts.name, link))
    return Observation("works" if pairs else "untried")
