from types import SimpleNamespace

import pytest

from hva.diagnose.case import End
from hva.model.diagnosis import Observation
from hva.model.facts import RankSlot
from hva.runner.loss import loss_findings

SLOTS = [RankSlot(rank=rank, host=f"n{rank}", worker_index=0) for rank in range(200)]
A, B = SLOTS[:2]


def found(seen, ways=((A, B), (B, A))):
    """`seen` gives what the experiment sees, from the target's host."""
    diagnosis = SimpleNamespace(
        end_of=lambda slot: End(slot.host, "nic"),
        observe=lambda experiments: [Observation(seen(target.host)) for _, (target, _) in experiments],
    )
    return [(way, each.part, each.severity) for way, each in loss_findings(diagnosis, ways).items()]


@pytest.mark.parametrize("way", [(A, B), (B, A)])
def test_slight_loss_one_way_does_not_hide_heavy_loss_the_other_way(way):
    seen = {"n0": "retransmits", "n1": "retransmits", way[1].host: "loses many"}
    assert found(seen.get) == [(way, "n0/nic <-> n1/nic", "error")]


@pytest.mark.parametrize(("second", "severities"), [("hangs", ["error"]), ("works", [])])
def test_writes_that_do_not_get_through_count_only_if_they_fail_again(second, severities):
    outcomes = iter(["fails", second])
    assert [severity for *_, severity in found(lambda _: next(outcomes), [(A, B)])] == severities


def test_the_last_of_many_paths_is_tested_too():
    ways = list(zip(SLOTS[::2], SLOTS[1::2], strict=True))
    lossy = found(lambda target: "loses many" if target == "n199" else "works", ways)
    assert lossy == [(ways[-1], "n198/nic <-> n199/nic", "error")]
