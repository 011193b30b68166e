"""Checks that misbehave on purpose, to test the harness: every way in which one rank or a pair can end."""

import ctypes
import os
import resource
import signal
from pathlib import Path
from typing import NoReturn

from hva.kit.check import check
from hva.kit.outcomes import Mismatch, NoPart, Skip, expect_equal
from hva.kit.peer import Peer
from hva.model.messages import RESULT_DESCRIPTOR

_HANG_LIMIT_S = 2


@check("syn_unclassified", category="synthetic")
@check("syn_na", category="synthetic")
@check("syn_known_failure_pass", category="synthetic")
@check("syn_pass", category="synthetic")
def passes() -> None:
    """Passes, so that what is reported depends on its policy row alone."""


@check("syn_known_failure_fail", category="synthetic")
@check("syn_fail", category="synthetic")
def fails() -> None:
    """Fails, so that what is reported depends on its policy row alone."""
    raise Mismatch("failed on purpose")


@check("syn_skip", category="synthetic")
def skips() -> None:
    """A skip of a MUST_PASS check is a failure."""
    raise Skip("skipped on purpose")


@check("syn_crash_abort", category="synthetic")
def aborts() -> None:
    """SIGABRT is reported as a crash."""
    _leave_no_core()
    os.abort()


@check("syn_crash_segv", category="synthetic")
def reads_address_zero() -> None:
    """SIGSEGV is reported as a crash."""
    _leave_no_core()
    ctypes.string_at(0)


@check("syn_exit_nonzero", category="synthetic")
def exits_with_7() -> None:
    """A non-zero exit is reported as a crash."""
    os._exit(7)


@check("syn_corrupt_result", category="synthetic")
def sends_garbage() -> None:
    """Garbage where the result belongs, and exit 0, are reported as corrupt."""
    os.write(RESULT_DESCRIPTOR, b"status=pass, but this is no result\n")
    os._exit(0)


@check("syn_hang", category="synthetic", timeout_s=_HANG_LIMIT_S)
def hangs() -> NoReturn:
    """A check that blocks is reported as a timeout."""
    while True:
        signal.pause()


@check("syn_hang_ignore_sigterm", category="synthetic", timeout_s=_HANG_LIMIT_S)
def hangs_and_ignores_sigterm() -> None:
    """A timeout goes on to SIGKILL."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    hangs()


@check("syn_spawn_grandchild_hang", category="synthetic", timeout_s=_HANG_LIMIT_S)
def hangs_with_a_child() -> None:
    """A timeout also ends what the check forked. The child's pid goes into the file that ACCEPT_GC_PIDFILE names."""
    if (child := os.fork()) and (pid_file := os.environ.get("ACCEPT_GC_PIDFILE")):
        Path(pid_file).write_text(f"{child}\n")
    hangs()


def _leave_no_core() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


@check("syn2_barrier", category="synthetic")
def ranks_learn_each_others_number(peer: Peer) -> None:
    """The channel that every two-rank check rests on carries values both ways."""
    peer.barrier()
    expect_equal(peer.exchange(peer.rank), 1 - peer.rank, "the other rank's number")


@check("syn2_r0fail_r1pass", category="synthetic")
def only_rank_0_fails(peer: Peer) -> None:
    """A failure and a pass reduce to a failure."""
    peer.barrier()
    if peer.rank == 0:
        raise Mismatch("failed on purpose")


@check("syn2_r0pass_r1passive", category="synthetic")
def only_rank_0_takes_part(peer: Peer) -> None:
    """A pass and a rank that took no part reduce to a pass."""
    if peer.rank == 1:
        raise NoPart


@check("syn2_hang", category="synthetic")
def both_ranks_hang(peer: Peer) -> None:
    """With ACCEPT_SYN_HANG set, both ranks block until a deadline ends them."""
    if not os.environ.get("ACCEPT_SYN_HANG"):
        raise Skip("ACCEPT_SYN_HANG is not set")
    peer.barrier()
    hangs()
