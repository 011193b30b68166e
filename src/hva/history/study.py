"""Makes a history of the reports in a ledger."""

from hva.history.counters import FEWEST_READINGS
from hva.history.failing import failing_parts
from hva.history.gathering import gathering_parts, readings_of
from hva.history.ledger import Ledger
from hva.history.slowing import Drift
from hva.history.tracks import Timeline
from hva.model.history import History


def history_of(ledger: Ledger) -> History:
    timeline = Timeline(ledger.runs)
    cards = [track for track in timeline.tracks if track.sightings[0].card]
    drift = Drift(ledger, timeline)
    return History(
        reports=tuple(run.source for run in timeline.runs),
        copies=tuple(ledger.copies),
        passed_over=tuple(ledger.passed_over),
        hosts=len(timeline.last_runs),
        cards=len(cards),
        cards_by_place=sum(not track.known_by for track in cards),
        cards_with_counters=sum(len(readings_of(track)) >= FEWEST_READINGS for track in cards),
        series=drift.series,
        short_series=drift.short_series,
        failing=tuple(failing_parts(timeline)),
        slowing=tuple(drift.slowing_parts()),
        gathering=tuple(gathering_parts(ledger, timeline)),
        moves=tuple(timeline.moves()),
    )
