"""Whom rank 0 names when the check's time is up. The tests play the clock, and two ranks that say nothing."""

from types import SimpleNamespace

import pytest

from hva.kit.collective import roll_call
from hva.kit.collective.verdict import Status


@pytest.mark.parametrize(("begins_s", "suspects"), [(10, (1, 2)), (83.8, ()), (85, ())])
def test_silent_ranks_are_named_only_if_the_step_gave_them_time_to_speak(monkeypatch, begins_s, suspects):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr(roll_call, "time", SimpleNamespace(monotonic=lambda: clock.now))

    def receive_any(within_s):
        clock.now += 0.05

    link = SimpleNamespace(member=0, size=3, send=lambda member, payload: None, receive_any=receive_any)
    steps = roll_call.RollCall(SimpleNamespace(link=link, members=(), limit_s=90))
    clock.now = begins_s
    verdict = steps.settle(lambda: Status("waiting"))
    assert (verdict.hung, verdict.suspects, "never arrived" in verdict.failure) == (True, suspects, bool(suspects))
