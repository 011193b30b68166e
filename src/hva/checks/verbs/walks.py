"""Sequences that no author chose, and life at the process's limits."""

from hva.kit.check import check
from hva.kit.child import Child, in_child
from hva.kit.faults import drop, fail, flip_bit, shift
from hva.kit.limits import enforce_memory_lock_limit, expect_refusal, no_descriptor_left, room_to_lock
from hva.kit.trial import Trial
from hva.kit.verbs import Nic
from hva.kit.verbs.completions import Cq
from hva.kit.verbs.domain import write_locally
from hva.kit.verbs.walker import NicWalker
from hva.kit.walks import walk_side_by_side
from hva.model.units import KiB, MiB

CATEGORY = "verbs/walks"
_MOVES = 100
_FAULTS = [drop("post_send"), flip_bit("post_send"), shift("post_send"), fail("dereg_mr")]


@check(category=CATEGORY, catches=_FAULTS)
def nic_walk_matches_a_model(nic: Nic) -> None:
    """A job registers and deregisters buffers while others are in flight, at sizes that no fixed check has."""
    NicWalker(nic).walk(_MOVES)


@check(category=CATEGORY, catches=_FAULTS)
def nic_walks_from_two_threads_match_their_models(nic: Nic) -> None:
    """Each communicator has a proxy thread, and all of them share the NIC's context and protection domain."""
    walk_side_by_side([NicWalker(nic, number) for number in range(2)], _MOVES // 2)


def _register_beyond_the_limit(trial: Trial) -> None:
    enforce_memory_lock_limit(needed=6 * MiB)
    nic = trial.fixture(Nic)
    near, _ = nic.loopback()
    with room_to_lock(1 * MiB):
        expect_refusal(nic.trial, lambda: nic.region(2 * MiB), "a registration beyond the memory-lock limit")
        # This region fits only if the refusal gave back the pages that it had pinned.
        write_locally(nic, near, nic.region(256 * KiB), 1)
    write_locally(nic, near, nic.region(2 * MiB).part(2 * MiB - 4 * KiB, 4 * KiB), 2)


def _open_a_channel_beyond_the_limit(nic: Nic) -> None:
    near, _ = nic.loopback()
    with no_descriptor_left():
        expect_refusal(nic.trial, lambda: Cq(nic.port, 16, with_channel=True), "a channel with no descriptor left")
    write_locally(nic, near, nic.region(4 * KiB), 1)
    Cq(nic.port, 16, with_channel=True)


@check(category=CATEGORY, catches=[in_child(fail("reg_mr", 2)), in_child(flip_bit("post_send", 2))])
def registration_recovers_from_the_memory_lock_limit(nic: Nic, child: Child) -> None:
    """A registration cache fills up to the limit. The refusal must be an error that costs nothing afterwards."""
    child.start(_register_beyond_the_limit).finish()


@check(category=CATEGORY, catches=[in_child(fail("create_comp_channel", 2)), in_child(drop("post_send"))])
def nic_recovers_from_the_descriptor_limit(nic: Nic, child: Child) -> None:
    """A large job runs out of descriptors while it connects. The connections that it has must live on."""
    child.start(_open_a_channel_beyond_the_limit).finish()
