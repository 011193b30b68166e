"""The oracle, against collectives that are worked out here by their definitions."""

import random

import numpy as np
import pytest

from hva.kit.collective.cases import BF16, FP32, INT32, REDUCTIONS, SIZES, TITLES, TYPES, Case, cases_of
from hva.kit.collective.oracle import Oracle
from hva.kit.collective.verdict import Damage, Ranks, Status, judge_damage, judge_hang


def add(datatype, one, other):
    if datatype == BF16:
        widen = [(each.view(np.uint16).astype(np.uint32) << 16).view(np.float32) for each in (one, other)]
        return ((widen[0] + widen[1]).view(np.uint32) >> 16).astype(np.uint16).view(np.uint8)
    kind = np.float32 if datatype == FP32 else np.int32
    return (one.view(kind) + other.view(kind)).view(np.uint8)


class Group:
    def __init__(self, operation, ranks, size=4096, tag=1, **form):
        self.cases = [Case(operation=operation, size=size, rank=rank, ranks=ranks, **form) for rank in range(ranks)]
        self.oracles = [Oracle(case, tag) for case in self.cases]
        self.sources = [
            oracle.before[case.source.start : case.source.stop]
            for case, oracle in zip(self.cases, self.oracles, strict=True)
        ]

    def buffers(self):
        """Every rank's buffer after the collective. A sum is taken in a random order."""
        first, count = self.cases[0], len(self.cases)
        blocks = [source.reshape(-1, first.block) for source in self.sources]
        if first.operation in REDUCTIONS:
            total, *others = random.Random(count).sample(self.sources, count)
            for source in others:
                total = add(first.datatype, total, source)
            results = [total] * count if first.operation == "all_reduce" else total.reshape(count, -1)
        elif first.operation == "all_gather":
            results = [np.concatenate(self.sources)] * count
        elif first.operation == "broadcast":
            results = [self.sources[first.root]] * count
        else:
            sent = {
                (case.rank, receiver): blocks[case.rank][number]
                for case in self.cases
                for number, receiver in enumerate(case.receivers)
            }
            results = [np.concatenate([sent[sender, case.rank] for sender in case.senders]) for case in self.cases]
        buffers = [oracle.before.copy() for oracle in self.oracles]
        for case, buffer, result in zip(self.cases, buffers, results, strict=True):
            buffer[case.target.start : case.target.stop] = result
        return buffers

    def verdict(self, buffers):
        damages = {rank: each for rank, oracle in enumerate(self.oracles) if (each := oracle.damage(buffers[rank]))}
        count = len(self.cases)
        return judge_damage(Ranks(count), damages, len(self.cases[0].distances) or count) if damages else None


@pytest.mark.parametrize("operation", TITLES)
@pytest.mark.parametrize("ranks", [1, 2, 3, 8, 37])
def test_a_right_result_passes_in_every_form(operation, ranks):
    for case in cases_of(operation, SIZES[:2], 0, ranks):
        group = Group(operation, ranks, case.size, datatype=case.datatype, in_place=case.in_place, root=case.root)
        assert group.verdict(group.buffers()) is None
        assert len({each.extent for each in group.cases}) == 1


def test_sums_stay_exact_among_more_ranks_than_bf16_can_count():
    group = Group("all_reduce", 600, datatype=BF16)
    assert all(source.any() for source in group.sources)
    assert group.verdict(group.buffers()) is None


def test_a_large_all_to_all_pairs_each_send_with_a_receive():
    cases = [Case(operation="all_to_all", size=4, rank=rank, ranks=300) for rank in range(300)]
    sends = [(case.rank, receiver) for case in cases for receiver in case.receivers]
    assert len(set(sends)) == 300 * 256
    assert set(sends) == {(sender, case.rank) for case in cases for sender in case.senders}


@pytest.mark.parametrize("datatype", TYPES)
@pytest.mark.parametrize("operation", TITLES)
@pytest.mark.parametrize("ranks", [2, 5])
def test_a_stale_contribution_names_its_rank(operation, datatype, ranks):
    for guilty in range(ranks):
        group, earlier = (Group(operation, ranks, tag=tag, datatype=datatype, root=guilty) for tag in (2, 1))
        group.sources[guilty] = earlier.sources[guilty]
        verdict = group.verdict(group.buffers())
        assert verdict.suspects == (guilty,)
        assert f"the data of rank {guilty} is wrong" in verdict.failure


@pytest.mark.parametrize("datatype", TYPES)
@pytest.mark.parametrize("operation", REDUCTIONS)
def test_contributions_that_a_sum_lacks_are_named_as_missing(operation, datatype):
    group = Group(operation, 8, 65536, datatype=datatype)
    for rank in (2, 7):
        group.sources[rank] = np.zeros_like(group.sources[rank])
    verdict = group.verdict(group.buffers())
    assert verdict.suspects == (2, 7)
    assert "is missing on 8 ranks" in verdict.failure


@pytest.mark.parametrize("operation", TITLES)
def test_any_byte_that_one_rank_has_wrong_names_that_rank(operation):
    group = Group(operation, 3, 24)
    buffers = group.buffers()
    for offset in range(len(buffers[1])):
        buffers[1][offset] ^= 1
        assert group.verdict(buffers).suspects == (1,)
        buffers[1][offset] ^= 1


@pytest.mark.parametrize("every", [1024, 1])
def test_a_bit_that_flips_on_the_way_to_all_ranks_names_none(every):
    group = Group("all_reduce", 4, datatype=INT32)
    buffers, target = group.buffers(), group.cases[0].target
    for buffer in buffers:
        buffer[target.start : target.stop : 4 * every] ^= 4
    verdict = group.verdict(buffers)
    assert (verdict.suspects, verdict.failure[:29]) == ((), "every rank got a wrong result")


def test_a_block_that_is_spoilt_half_way_round_a_ring_does_not_name_its_owner():
    group = Group("all_gather", 6)
    buffers = group.buffers()
    for rank in (3, 4, 5):
        buffers[rank][group.cases[rank].target.start] ^= 1
    assert group.verdict(buffers).suspects == ()


@pytest.mark.parametrize("operation", TITLES)
def test_the_cases_have_every_size_type_and_place(operation):
    cases = list(cases_of(operation, SIZES, 0, 8))
    places = {False} if operation in ("all_to_all", "send_receive") else {False, True}
    assert {(case.size, case.in_place) for case in cases} == {(size, place) for size in SIZES for place in places}
    assert {(case.datatype, case.in_place) for case in cases} == {(kind, place) for kind in TYPES for place in places}
    if operation in REDUCTIONS:
        assert {(case.size, case.datatype) for case in cases} == {(size, kind) for size in SIZES for kind in TYPES}


@pytest.mark.parametrize(
    ("states", "suspects", "text"),
    [
        (["waiting", None, "waiting", None], (1, 3), "rank 1 (b), rank 3 (d) never arrived"),
        (["calling", "calling", "calling", None], (3,), "rank 3 (d) never arrived"),
        (["waiting", "done", "calling", "waiting"], (2,), "rank 2 (c) never arrived: the call did not return"),
        (["calling"] * 4, (), "every rank is still inside the library's call"),
        (["waiting"] * 4, (), "every rank arrived, and none finished"),
        (["done", "waiting", "done", "done"], (), "every rank arrived, and rank 1 (b) never finished"),
    ],
)
def test_a_hang_names_only_ranks_that_never_arrived(states, suspects, text):
    verdict = judge_hang(Ranks(4, "abcd"), {rank: Status(state) for rank, state in enumerate(states) if state})
    assert (verdict.suspects, verdict.failure, verdict.hung) == (suspects, text, True)


def test_a_wrong_result_names_no_rank_while_others_have_not_finished():
    assert judge_damage(Ranks(4), {1: Damage("wrong", (0,))}, 4, unfinished=2).suspects == ()
