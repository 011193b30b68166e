"""Two ranks: a rank that fails, crashes or hangs releases its partner, and the next check runs."""

import pytest

from support.cli import Hva

SOURCE = """
    import os, signal
    from hva import check
    from hva.kit.peer import Peer
    from hva.kit.trial import Trial

    def refuse():
        assert False, "the target refuses"

    def declare(name, rank_0, rank_1, **options):
        @check(name, category="site/x", **options)
        def misbehave(peer: Peer, trial: Trial):
            peer.barrier()
            (rank_0, rank_1)[peer.rank](peer, trial)

        @check(f"after_{name}", category="site/x")
        def talk(peer: Peer):
            assert peer.exchange([peer.rank] * 100_000) == [1 - peer.rank] * 100_000

    def wait(peer, trial):
        peer.barrier()

    def spin(peer, trial):
        while True:
            trial.heed_partner()

    declare("fails", lambda *_: refuse(), wait)
    declare("crashes", wait, lambda *_: os._exit(9))
    declare("hangs", wait, lambda *_: signal.pause(), timeout_s=1)
    declare("leaves", wait, lambda *_: None)
    declare("partner_polls", lambda *_: refuse(), spin)
    declare("partner_is_stuck", lambda *_: refuse(), lambda *_: signal.pause())
    declare("unread", lambda peer, _: peer.send("stale"), lambda *_: None)

    @check(category="site/x")
    def on_each_rank(): ...

    @check(category="site/x", scope="host")
    def once_a_host(): ...
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return Hva(tmp_path_factory.mktemp("pairs")).site(
        SOURCE, "-n", 2, "--set", "kill_grace_s=0.3", "--set", "rerun_failed=false"
    )


@pytest.mark.parametrize(
    ("name", "released", "reason"),
    [
        ("fails", 1, "rank 0 failed: the target refuses"),
        ("crashes", 0, "rank 1 failed: the worker exited with code 9"),
        ("hangs", 0, "rank 1 failed: timeout after 1 s"),
        ("leaves", 0, "rank 1 left the check early"),
        ("partner_polls", 1, "rank 0 failed: the target refuses"),
        ("partner_is_stuck", 1, "rank 0 failed: the target refuses"),
    ],
)
def test_the_partner_is_released_and_names_the_rank_at_fault(run, name, released, reason):
    result = run.checks[name]["results"][released]
    assert (result["failed_by"], result["reason"]) == ("partner", reason)
    assert run.checks[name]["gate_fail"]
    assert run.checks[f"after_{name}"]["status"] == "pass"


def test_the_console_blames_the_rank_at_fault(run):
    assert "[  FAIL   ] hangs  (rank 1: timeout after 1 s)" in run.lines


def test_a_message_that_was_never_read_does_not_reach_the_next_check(run):
    assert {"unread", "after_unread"} <= run.with_status("pass")


def test_a_check_runs_on_each_rank_unless_it_takes_the_whole_host(run):
    assert run.checks["on_each_rank"]["reduced_from"] == {"0": "pass", "1": "pass"}
    assert run.checks["once_a_host"]["reduced_from"] == {"0": "pass", "1": "none"}


@pytest.mark.parametrize("ranks", [1, 3])
def test_two_rank_checks_need_exactly_two_ranks(hva, ranks):
    run = hva("-n", ranks, "--filter", "syn2_*")
    assert (run.code, run.checks) == (1, {})
    assert "note: 4 two-rank check(s) left out: they run only with -n 2" in run.lines
