"""Which pairs of GPUs without peer access are faults."""

from itertools import permutations

from hva.gate.selection import time_limit
from hva.kit.gpu.pairs import nvlinks, pairs_lacking_access, pci_link, peer_pairs
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from hva.model.topology import PciPath


def test_a_gpu_that_has_dropped_off_a_switch_is_unlike_the_others():
    reached = [pair for pair in permutations(range(8), 2) if 5 not in pair]
    [(link, odd)] = pairs_lacking_access(nvlinks(reached, 8), reached).items()
    assert link == "NVSwitch"
    assert odd == [pair for pair in permutations(range(8), 2) if 5 in pair]


def test_a_cube_mesh_in_which_some_pairs_have_no_link_is_healthy():
    reached = [
        (one, other) for one, other in permutations(range(8), 2) if one // 4 == other // 4 or one % 4 == other % 4
    ]
    assert pairs_lacking_access(nvlinks(reached, 8), reached) == {}


def test_pairs_across_sockets_are_compared_only_with_each_other():
    links = {pair: "near" if pair[0] // 2 == pair[1] // 2 else "far" for pair in permutations(range(4), 2)}
    assert pairs_lacking_access(links, [(0, 1), (1, 0), (2, 3), (3, 2)]) == {}
    assert pairs_lacking_access(links, [(0, 1), (1, 0)]) == {"near": [(2, 3), (3, 2)]}


def test_a_link_through_the_cpu_is_unknown_where_numa_nodes_are_hidden():
    hidden, first, second = (PciPath(bandwidth=32.0, numa_node=node) for node in (-1, 0, 1))
    assert pci_link(hidden, hidden) is None
    assert pci_link(first, None) is None
    assert (pci_link(first, first), pci_link(first, second)) == ("PCIe (PHB)", "PCIe (SYS)")


def test_the_pairs_of_64_partitions_each_get_the_time_that_those_of_eight_gpus_do():
    pairs, single = (CheckSpec(id="c", category="gpu/a", uses=uses) for uses in (tuple(peer_pairs.uses), ()))
    assert [time_limit(pairs, Settings(), gpus) for gpus in (2, 8, 64)] == [30, 30, 30 * 64 * 63 / 56]
    assert time_limit(single, Settings(), 64) == 30
