import pytest

from hva.measure.collectives import Attachment, array_size, bottleneck, bus_factor
from hva.measure.shortfalls import shortfalls_of
from hva.model.collective import Route
from hva.model.metric import Link, Metric, Receipt
from hva.model.result import Result
from hva.model.settings import Config
from hva.model.units import GiB, KiB, MiB

NVLINK, PCIE, PORT = Link("NVLink x18", 478), Link("PCIe 5 x16", 63), Link("a 400 Gb/s port", 50)


def host(name="a", gpus=8, nics=0, direct=NVLINK, port=PORT, within="P2P", gpudirect=True):
    route = Route(transports=(within, "NET") if nics else (within,), gpudirect=gpudirect if nics else None)
    ports = [{f"mlx5_{gpu % nics}:1": port} if nics else {} for gpu in range(gpus)]
    return [Attachment(host=name, route=route, direct=direct, pcie=PCIE, nics=each) for each in ports]


def busbw(value, span="host", size=GiB, ranks=None, operation="all_reduce"):
    ranks = ranks or host()
    limit = bottleneck(operation, span, ranks)
    filled = limit.is_filled_by(size, len(ranks))
    receipt = Receipt(span=span, link=limit.link_for(value), saturates=filled, model="H100", family=str(len(ranks)))
    return Metric.of("busbw", "GB/s", [value] * 3, size, receipt)


def doubted(*groups, **config):
    results = [Result("pass", metrics=each if isinstance(each, tuple) else (each,)) for each in groups]
    return [(doubt.slot, doubt.cause) for doubt in shortfalls_of(results, Config(**config))]


def test_sizes_and_factors_are_those_of_nccl_tests():
    assert [array_size(operation, KiB, 6) for operation in ("all_reduce", "all_gather")] == [1024, 960]
    assert array_size("all_to_all", 64, 8) == 0
    assert [bus_factor(each, 8) for each in ("all_reduce", "reduce_scatter", "all_to_all")] == [1.75, 0.875, 0.875]


@pytest.mark.parametrize(
    ("value", "span", "size", "ranks", "causes"),
    [
        (360, "host", GiB, host(), []),
        (490, "host", GiB, host(), []),  # NVLink SHARP.
        (1500, "host", GiB, host(), ["measurement-implausible"]),
        (150, "host", GiB, host(), ["slow-for-its-link"]),
        (150, "host", 16 * MiB, host(), []),
        (5, "host", GiB, host(direct=None), []),  # A PCIe box.
        (360, "host", GiB, host(direct=None), []),  # NVML is missing.
        (12, "host", GiB, host(within="SHM"), []),
        (47, "nics", GiB, host(nics=8), []),
        (20, "nics", GiB, host(nics=8), ["slow-for-its-link"]),
        (20, "nics", GiB, host(nics=4), []),
        (20, "nics", GiB, host(nics=8, gpudirect=False), []),
        (470, "cluster", GiB, host(nics=8) + host("b", nics=8), []),  # A tree between two hosts.
        (150, "cluster", GiB, host(nics=8) + host("b", nics=8), ["slow-for-its-link"]),
        (90, "cluster", GiB, host(nics=2) + host("b", nics=2), []),
        (20, "cluster", GiB, host(nics=8, direct=None) + host("b", nics=8, direct=None), []),
        (1, "cluster", GiB, host(nics=1, port=None) + host("b", nics=1, port=None), []),  # Sockets.
        (150, "cluster", GiB, [rank for number in range(128) for rank in host(str(number), nics=8)], []),
    ],
)
def test_bus_bandwidth_is_held_only_against_links_that_it_should_fill(value, span, size, ranks, causes):
    assert [cause for _, cause in doubted(busbw(value, span, size, ranks))] == causes


def test_between_hosts_the_link_is_the_ports_of_the_poorest_host():
    ranks = host(nics=8) + host("b", nics=4)
    assert bottleneck("all_reduce", "cluster", ranks).link == Link("4 times a 400 Gb/s port", 200)
    assert bottleneck("all_to_all", "cluster", ranks).link is None


def test_a_host_is_the_sibling_of_those_with_as_many_gpus():
    assert doubted(busbw(470), busbw(350), busbw(475)) == [(1, "slower-than-siblings")]
    assert doubted(busbw(470), busbw(350, ranks=host(gpus=4)), busbw(475)) == []


def test_a_floor_can_name_one_span():
    one, many = busbw(470), busbw(300, "cluster")
    assert doubted(many, floors={"busbw": 400}) == [(0, "slower-than-required")]
    assert doubted(many, floors={"host.busbw": 480}) == []
    assert doubted(one, floors={"host.busbw": 480}) == [(0, "slower-than-required")]
    assert doubted((busbw(100, size=MiB), one), floors={"host.busbw": 400}) == []
    assert doubted((busbw(100, size=MiB), one), floors={"host.busbw.1MiB": 400}) == [(0, "slower-than-required")]


def test_among_many_hosts_a_time_need_not_grow_with_the_size():
    assert doubted((busbw(0.02, "cluster", 64 * KiB), busbw(18, "cluster", 64 * MiB))) == []
