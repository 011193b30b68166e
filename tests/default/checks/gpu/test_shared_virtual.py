"""Free memory is the whole GPU's figure, and other users move it."""

import itertools

import pytest

from hva.checks.gpu.shared_virtual import released_memory_comes_back
from hva.kit.faults import drop
from hva.kit.gpu import Gpu
from hva.kit.gpu.room import fitting
from hva.kit.gpu.virtual import Vmm
from hva.model.units import GiB, MiB
from support.gpu import on_gpu


def beside_a_neighbour(monkeypatch, taken_in_cycle, fault=None):
    """The check's result while another process holds `taken_in_cycle(n)` bytes during its nth cycle."""
    cycles, taken, create, free_memory = itertools.count(), [0], Vmm.create, Gpu.free_memory

    def create_after_the_neighbour(vmm, size):
        taken[0] = taken_in_cycle(next(cycles))
        return create(vmm, size)

    monkeypatch.setattr(Vmm, "create", create_after_the_neighbour)
    monkeypatch.setattr(Gpu, "free_memory", lambda gpu: free_memory(gpu) - taken[0])
    monkeypatch.setattr("hva.checks.gpu.shared_virtual.fitting", lambda *args, least, **options: least)
    return on_gpu("sim-cuda", released_memory_comes_back, fault)


def test_a_neighbour_that_allocates_meanwhile_is_not_taken_for_a_leak(monkeypatch):
    assert beside_a_neighbour(monkeypatch, lambda cycle: 500 * MiB * (cycle > 2)).outcome == "pass"


def test_a_neighbour_that_never_rests_leaves_the_check_not_covered(monkeypatch):
    assert beside_a_neighbour(monkeypatch, lambda cycle: 500 * MiB * (cycle % 2)).outcome == "na"


def test_a_neighbour_that_frees_meanwhile_does_not_turn_a_leak_into_a_pass(monkeypatch):
    assert beside_a_neighbour(monkeypatch, lambda cycle: 500 * MiB * (cycle < 2), drop("vmm_release")).outcome != "pass"


def test_a_figure_that_ignores_our_memory_is_no_pass(monkeypatch):
    monkeypatch.setattr(Gpu, "free_memory", lambda gpu: GiB)
    assert beside_a_neighbour(monkeypatch, lambda cycle: 0).outcome == "na"


@pytest.mark.parametrize(("free", "size", "note"), [(GiB, 2 * MiB, ""), (40 * MiB, MiB // 2, "scaled down to 512 KiB")])
def test_many_buffers_are_scaled_to_a_full_gpu_and_the_result_says_so(monkeypatch, free, size, note):
    monkeypatch.setattr(Gpu, "free_memory", lambda gpu: free)
    sizes = []
    result = on_gpu("sim-hip", lambda gpu: sizes.append(fitting(gpu, 2 * MiB, copies=32)))
    assert sizes == [size]
    assert result.reason.partition(":")[0] == note
