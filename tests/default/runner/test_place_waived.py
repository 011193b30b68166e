"""A rank keeps off a NIC that is known to carry nothing."""

from datetime import date

import pytest
from msgspec.structs import replace

from hva.model.settings import Config, Settings, Waiver
from hva.runner.place import place_ranks
from support.sysfs import node

BROKEN = Waiver(cause="nic-broken", part="n0/mlx5_0", reason="RMA 4711", until=date.max)


def placed(waiver, hosts=("n0",), gpus=4, **flags):
    facts = {host: replace(node(gpus).facts(), name=host) for host in hosts}
    settings = Settings(hosts=hosts, config=Config(waivers=(waiver,)), **flags)
    return [slot.placement for slot in place_ranks(facts, settings)[0].slots]


def test_a_lone_rank_takes_the_next_gpu_and_its_nic_and_still_checks_every_gpu():
    own, *others = placed(BROKEN)
    assert (own.gpu, own.hca, [each.gpu for each in others]) == (1, "mlx5_1", [0, 2, 3])
    assert "n0/mlx5_0" in own.note


def test_the_ranks_of_two_hosts_stay_on_one_rail():
    assert [each.hca for each in placed(BROKEN, ("n0", "n1"), ranks=2, ranks_per_host=1)] == ["mlx5_1", "mlx5_1"]


def test_a_pair_on_one_host_gets_two_sound_nics():
    assert [each.hca for each in placed(BROKEN, ranks=2, ranks_per_host=2)] == ["mlx5_1", "mlx5_2"]


@pytest.mark.parametrize(
    ("waiver", "more"),
    [
        (replace(BROKEN, until=date(2020, 1, 1)), {}),
        (replace(BROKEN, cause="unexpected-firmware"), {}),
        (BROKEN, {"hcas": ("mlx5_0",)}),
        (BROKEN, {"devices": (0,)}),
        (BROKEN, {"gpus": 1}),
    ],
)
def test_nothing_else_moves_a_rank(waiver, more):
    assert placed(waiver, **more)[0].hca == "mlx5_0"
