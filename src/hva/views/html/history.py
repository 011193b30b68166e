"""A history as one page that needs no network, with a plot for each trouble."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime

from hva.model.history import Failing, Gathering, History, Point, Slowing, Trouble
from hva.views import history as words
from hva.views.history import day
from hva.views.html import template
from hva.views.html.drawings import HEIGHT, WIDTH, round_scale
from hva.views.text import four_digits

_MOST_POINTS = 80
_DATES = 4
_STRIP = 44
# A place in the plot, and what it says when pointed at.
Dot = tuple[float, float, str]


@dataclass
class Plot:
    title: str
    height: int
    dates: list[tuple[float, str]]
    changes: list[tuple[float, str]]
    levels: list[tuple[float, str]] = field(default_factory=list)
    line: list[Dot] = field(default_factory=list)
    expected: list[Dot] = field(default_factory=list)
    passes: list[Dot] = field(default_factory=list)
    failures: list[Dot] = field(default_factory=list)


def as_html(history: History) -> str:
    first, last = history.reports[0].time, history.reports[-1].time
    return template("history.html").render(
        history=history,
        words=words,
        sections=words.sections(history),
        plot_of=lambda trouble: _plot(trouble, first, last),
        WIDTH=WIDTH,
    )


def _plot(trouble: Trouble, first: datetime, last: datetime) -> Plot:
    """Lays a trouble out. All plots of a page have the same axis of time."""

    def x(time: datetime) -> float:
        return WIDTH * ((time - first) / (last - first) if last > first else 0.5)

    ticks = [first + (last - first) * number / (_DATES - 1) for number in range(_DATES)]
    label = day if (last - first).days >= _DATES else lambda time: f"{time:%m-%d %H:%M}"
    changed: dict[datetime, list[str]] = {}
    for change in trouble.changes:
        changed.setdefault(change.time, []).append(change.what)
    dates = [(x(time), label(time)) for time in ticks]
    plot = Plot("", HEIGHT, dates, [(x(time), ", ".join(dict.fromkeys(what))) for time, what in changed.items()][:3])
    match trouble:
        case Failing():
            plot.title, plot.height = "Runs: ✗ failed, ○ passed", _STRIP
            plot.passes = [(x(time), _STRIP - 14, day(time)) for time in trouble.passes[-_MOST_POINTS:]]
            failures = trouble.failures[-_MOST_POINTS:]
            plot.failures = [(x(each.time), _STRIP - 14, f"{day(each.time)}: {each.place}") for each in failures]
        case Slowing():
            plot.title = f"{trouble.metric}, {trouble.unit}" + "; dotted: had it gone with its peers" * bool(
                trouble.expected
            )
            _draw(plot, x, trouble.points, trouble.expected)
        case Gathering():
            plot.title = f"{trouble.counter}, summed over reboots"
            _draw(plot, x, trouble.points, ())
    return plot


def _draw(plot: Plot, x: Callable[[datetime], float], points: Sequence[Point], expected: Sequence[Point]) -> None:
    values = [value for _, value in (*points, *expected)]
    step, _ = round_scale(max(max(values) - min(values), max(values) / 20))
    low, high = math.floor(min(values) / step), math.floor(max(values) / step + 1.3)

    def y(value: float) -> float:
        return HEIGHT * (high - value / step) / (high - low)

    def dots(series: Sequence[Point]) -> list[Dot]:
        kept = series[:: -math.ceil(len(series) / _MOST_POINTS) or 1]
        return sorted((x(time), y(value), f"{day(time)}: {four_digits(value)}") for time, value in kept)

    plot.levels = [(y(number * step), four_digits(number * step)) for number in range(low, high + 1)]
    plot.line, plot.expected = dots(points), dots(expected)
