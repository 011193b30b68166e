"""The row of a failed collective, from its ranks' results."""

from types import SimpleNamespace

from hva.gate.judge import judge
from hva.gate.plan import Decision, Step
from hva.model.facts import Placement, RankSlot
from hva.model.messages import JobResult
from hva.model.result import Result
from hva.model.settings import Settings
from hva.model.spec import CheckSpec
from hva.runner.jobs import run_check
from hva.views.console import detail

SPEC = CheckSpec(id="sum", category="collective/host", uses=("gpu", "collective"), parts=("gpu",), group="host")
REMOTE = Result("fail", "a peer has gone", failed_by="call", error="ncclRemoteError")
WRONG = Result("fail", "the data of rank 2 is wrong", failed_by="comparison", suspects=(2,))
TOLD = Result("fail", WRONG.reason, failed_by="partner", suspects=(2,))


def row(*hosts):
    """Takes the results of each host's GPUs."""
    names = tuple(f"n{number}" for number in range(len(hosts)))
    settings = Settings(hosts=names, ranks=len(hosts), ranks_per_host=1)
    slots = [
        RankSlot(rank=rank, host=names[rank], worker_index=gpu, placement=Placement(gpu=gpu))
        for rank, results in enumerate(hosts)
        for gpu in range(len(results))
    ]
    answers = [[JobResult(0, each) for each in results] for results in hosts]
    session = SimpleNamespace(settings=settings, gpus=3, run_groups=lambda jobs: answers)
    step = Step(SPEC, dict.fromkeys(slots, Decision("must_pass")))
    return detail(judge(step, run_check(session, SPEC, slots), settings, "cuda"), settings.ranks)


def test_a_rank_whose_call_fails_or_crashes_is_shown_and_not_the_peers_that_lost_it():
    refused = Result("fail", "it refused", failed_by="call", error="ncclUnhandledCudaError")
    assert row([REMOTE, REMOTE, refused]) == "GPU 2: it refused"
    assert row([REMOTE, Result("fail", "it died", synth="crash"), REMOTE]) == "GPU 1: it died"
    assert row([REMOTE, REMOTE]) == "GPU 0: a peer has gone; failed too on GPU 1"


def test_the_rank_that_only_saw_anothers_wrong_data_is_not_put_in_front_of_it():
    assert row([WRONG, TOLD, WRONG]) == WRONG.reason


def test_among_several_hosts_a_groups_failure_names_its_host():
    healthy, bad = [Result("pass")] * 3, [WRONG, TOLD, WRONG]
    assert row(healthy, bad, bad) == f"n1: {WRONG.reason}; failed too on n2"
