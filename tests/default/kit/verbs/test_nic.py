"""The cases that need no library. The rdma lane makes the others for real."""

import pytest

from hva.kit.trial import Trial
from hva.kit.verbs.nic import USABLE_NIC
from hva.model.facts import HostFacts, RankSlot
from hva.model.settings import Config, Settings
from hva.model.topology import Port, RdmaNic, Topology
from hva.placement.ranks import place

PORTS = (Port(number=1, state="ACTIVE"),)
WITHOUT_UVERBS = RdmaNic(name="mlx5_0", ports=PORTS)


@pytest.mark.parametrize(
    ("nics", "config", "environ", "kind", "words"),
    [
        ([], {}, {}, "hardware", "no RDMA device"),
        (
            [RdmaNic(name="mlx5_0", ports=PORTS, withheld_by="a cgroup")],
            {},
            {},
            "withheld",
            "mlx5_0 is withheld by a cgroup",
        ),
        ([WITHOUT_UVERBS], {"ignore_nics": ("mlx5_*",)}, {}, "withheld", "set to be ignored"),
        ([WITHOUT_UVERBS], {}, {"NCCL_IB_HCA": "bnxt"}, "broken", "NCCL_IB_HCA selects no port of mlx5_0"),
        ([WITHOUT_UVERBS], {}, {}, "broken", "ib_uverbs"),
        ([RdmaNic(name="mlx5_0")], {}, {}, "broken", "sysfs shows no port"),
    ],
)
def test_only_an_absent_or_withheld_nic_is_neutral(nics, config, environ, kind, words):
    facts = HostFacts(name="node", topology=Topology(nics=tuple(nics), environ=environ))
    settings = Settings(config=Config(**config))
    slot = RankSlot(rank=0, host="node", worker_index=0, placement=place(facts, settings, 0))
    unmet = USABLE_NIC.judge(Trial("", settings, facts, slot))
    assert unmet.kind == kind
    assert words in unmet.reason
