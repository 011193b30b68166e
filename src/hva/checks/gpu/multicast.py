"""Multicast through an NVSwitch."""

from hva.kit.check import check
from hva.kit.faults import drop, fail, flip_bit
from hva.kit.gpu import Gpu
from hva.kit.gpu.multicast import Multicast, able_to_multicast, multimem_module, two_multicast_gpus
from hva.kit.gpu.refusals import likely_cause
from hva.kit.patterns import GUARD_SIZE, Pattern, render
from hva.model.units import KiB


@check(
    category="gpu/memmgr",
    needs=[two_multicast_gpus],
    catches=[drop("multicast_bind", 2), flip_bit("launch", 2), drop("launch", 3), fail("multicast_unbind")],
    scope="host",
)
def multicast_stores_to_and_sums_over_every_gpu(gpu: Gpu) -> None:
    """NCCL's NVLS all-reduce lets the switch add up every GPU's buffer, and write the result back to all."""
    import numpy as np

    team, size = [gpu.other(ordinal) for ordinal in able_to_multicast(gpu)], gpu.size(256 * KiB)
    with likely_cause(gpu, "fabric-manager-restarted", "NVSwitch"):
        multicast = Multicast(team, size)
    parts = [Pattern(100 + index) for index in range(len(team))]
    total = np.sum([np.frombuffer(render(part, size), np.uint32) for part in parts], axis=0, dtype=np.uint32).tobytes()
    for member in team:
        module, stream, pattern = multimem_module(member), member.stream(), Pattern(member.ordinal)
        own = member.alloc(size, pattern)
        stream.launch(module.kernel("multicast_store"), own, multicast.address, GUARD_SIZE // 4, own.words)
        stream.wait()
        for holder, copy, part in zip(team, multicast.copies, parts, strict=True):
            copy.expect(pattern, f"GPU {member.ordinal}'s multicast store, on GPU {holder.ordinal}")
            copy.fill(part)
        stream.launch(module.kernel("multicast_sum"), own, multicast.address, GUARD_SIZE // 4, own.words)
        stream.wait()
        own.expect(total, f"the sum over all GPUs, on GPU {member.ordinal}")
    gpu.trial.note(f"{len(team)} GPUs")
