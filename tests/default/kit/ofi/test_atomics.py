import weakref

from hva.drivers.ofi.constants import AtomicOp
from hva.kit.ofi.atomics import Atomic
from hva.kit.ofi.memory import Region, Remote


def test_the_comparands_descriptor_lives_as_long_as_the_request():
    """efa may read it after the call has returned."""
    word = Region(0x1000, 8, 0xD0, Remote(0x1000, 1))
    work = Atomic("compare_atomicmsg", AtomicOp.CSWAP, 8).work(word.remote, word, word, word)
    descriptors = weakref.ref(work.arguments(0, 0)[2])
    assert descriptors() is not None
    assert descriptors()[0] == word.descriptor
