"""A site's checks of two ranks run in a sweep, and a failure is put on the rank that has it."""

import pytest

from support.cli import Hva
from support.fleet import errors_of

SOURCE = """
    from hva import Peer, check
    from hva.kit.trial import Trial

    def declare(name, fails):
        @check(name, category="site/x")
        def pair(peer: Peer, trial: Trial):
            ours = int(trial.facts.name[-1])
            theirs = peer.exchange(ours)
            assert not fails(ours, theirs, peer.rank), "no answer"
            peer.barrier()

    declare("healthy", lambda ours, theirs, role: ours == theirs)
    declare("dead", lambda ours, theirs, role: ours == 2)
    declare("seen_by_its_partners", lambda ours, theirs, role: theirs == 3)
    declare("as_initiator", lambda ours, theirs, role: (ours, role) == (1, 1))
    declare("together", lambda ours, theirs, role: (ours, theirs) == (2, 3))
"""


@pytest.fixture(scope="module", params=[("fleet", 5), ("-n", 3, 3)])
def run(request, tmp_path_factory):
    *flags, hosts = request.param
    hva = Hva(tmp_path_factory.mktemp("site-pairs"))
    return hva(
        *flags,
        "--checks",
        hva.write("site.py", SOURCE),
        "--filter-category",
        "site/*",
        "-hosts",
        f"127.0.0.[1-{hosts}]",
    )


def failed_ranks(run, name):
    return {int(rank) for rank, outcome in run.checks[name]["reduced_from"].items() if outcome != "pass"}


def test_every_rank_runs_it_with_a_partner_on_another_host(run):
    assert (run.checks["healthy"]["status"], failed_ranks(run, "healthy")) == ("pass", set()), run


def test_only_the_ranks_at_fault_fail(run):
    names = "dead", "seen_by_its_partners", "as_initiator", "together"
    assert [failed_ranks(run, name) for name in names] == [{1}, {2}, {0}, {1, 2}]
    parts = {"127.0.0.1", "127.0.0.2", "127.0.0.3", "127.0.0.2 and 127.0.0.3"}
    assert errors_of(run) == {(part, "check-failed") for part in parts}
