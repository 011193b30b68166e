from types import SimpleNamespace

from hva.model.diagnosis import Observation
from hva.model.facts import RankSlot
from hva.runner.loss import loss_findings

A, B, C, D = (RankSlot(rank=rank, host=host, worker_index=0) for rank, host in enumerate("abcd"))
RING = [(A, B), (B, C), (C, D), (D, A)]


def blamed(seen, pairs=RING, suspects="abcd"):
    """`seen` gives what the experiment sees, from the target's host and the sender's."""
    diagnosis = SimpleNamespace(
        end_of=lambda slot: SimpleNamespace(nic_part=slot.host),
        observe=lambda name, slots: Observation(seen(*(slot.host for slot in slots))),
    )
    findings = loss_findings(diagnosis, pairs, dict.fromkeys(suspects, 0.02), "{} and {}".format)
    return [(each.part, each.severity) for each in findings]


def test_a_port_that_loses_what_two_partners_send_is_blamed_alone():
    assert blamed(lambda target, sender: "loses many" if target == "c" else "works") == [("c", "error")]


def test_one_lossy_path_is_laid_to_both_its_ends():
    assert blamed(lambda *ends: "loses many" if ends == ("b", "c") else "works") == [("b and c", "error")]


def test_slight_loss_one_way_does_not_hide_heavy_loss_the_other_way():
    for lossy in "ab":
        seen = {"a": "retransmits", "b": "retransmits", lossy: "loses many"}
        assert blamed(lambda target, sender, seen=seen: seen[target], [(A, B)]) == [("a and b", "error")]


def test_writes_that_do_not_get_through_count_only_if_they_fail_again():
    for second, found in (("hangs", [("a and b", "error")]), ("works", [])):
        outcomes = iter(["fails", second])
        assert blamed(lambda *ends, outcomes=outcomes: next(outcomes), [(A, B)], suspects="a") == found


def test_the_ends_of_a_lossy_path_are_tried_with_partners_that_lost_nothing_by_chance():
    assert blamed(lambda target, sender: "loses many" if target == "c" else "works", suspects="b") == [("c", "error")]
