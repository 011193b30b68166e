from hva.drivers.errors import DriverError
from hva.kit.execute import execute
from hva.kit.trial import Trial
from hva.model.facts import HostFacts, RankSlot
from hva.model.settings import Settings


def trial(**settings):
    return Trial("c", Settings(**settings), HostFacts(name="h"), RankSlot(rank=0, host="h", worker_index=0))


def refuse():
    raise DriverError("hipFree", 1, "hipErrorInvalidValue")


def test_resources_are_freed_in_reverse_and_a_failed_free_fails_the_check():
    freed = []

    def body(trial):
        for release in (lambda: freed.append("first"), refuse, lambda: freed.append("last")):
            trial.defer(release)

    result = execute(body, trial())
    assert freed == ["last", "first"]
    assert (result.outcome, result.call) == ("fail", "hipFree")
    assert result.reason == "while freeing: hipFree() failed with hipErrorInvalidValue (1)"


def test_a_checks_own_failure_is_reported_before_that_of_a_free():
    def body(trial):
        trial.defer(refuse)
        raise AssertionError("wrong data")

    assert execute(body, trial()).reason == "wrong data"


def test_max_bytes_scales_sizes_down_without_repeats():
    assert trial(max_bytes=4096).sizes(1, 4096, 65536, 1 << 30) == [1, 4096]
    assert trial().size(1 << 30) == 1 << 30
