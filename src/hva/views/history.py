"""A history in words. The text and the page share them."""

from collections import Counter
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import NamedTuple

from hva.model.history import Failing, Gathering, History, Move, PassedOver, Slowing, Subject, Trouble
from hva.model.hosts import fold_hosts
from hva.views.text import first_few, four_digits, one_line

# Of each section. The JSON has all.
MOST_LINES = 50
_MOST_FILES = 10
_NOUNS = {"gpu": "GPU", "nic": "NIC", "host": "host"}


class Item(NamedTuple):
    trouble: Trouble
    name: str
    headline: str
    details: list[tuple[str, str]]


class Section(NamedTuple):
    key: str
    title: str
    items: list[Item]
    # How many there are, with those that are not shown.
    total: int


def as_text(history: History) -> str:
    lines = [extent(history), *(f"note: {note}" for note in notes(history))]
    for section in sections(history):
        lines += ["", f"--- {section.title} ---"] if section.items else []
        for item in section.items:
            lines += [f"{item.name}: {item.headline}", *(f"    {name:<8} {text}" for name, text in item.details)]
        lines += _more(section.total)
    lines += ["", "--- moved ---"] if history.moves else []
    lines += [
        f"{move_title(move)}: {move.before} -> {move.after}, by {day(move.time)}"
        for move in history.moves[-MOST_LINES:]
    ]
    return "\n".join(map(one_line, [*lines, *_more(len(history.moves)), "", f"history: {tally(history)}"]))


def _more(total: int) -> list[str]:
    return [f"and {total - MOST_LINES} more; --json lists all"] if total > MOST_LINES else []


def day(time: datetime) -> str:
    return time.date().isoformat()


def extent(history: History) -> str:
    first, last = history.reports[0].time, history.reports[-1].time
    parts = f"{history.hosts} host(s) with {history.cards} GPUs and NICs"
    return f"{len(history.reports)} report(s) of {parts}, from {day(first)} to {day(last)}"


def tally(history: History) -> str:
    """Counts the lines of each section. What the reports don't allow to judge is not called healthy."""
    return ", ".join(
        (
            f"{len(history.failing)} failing repeatedly" if history.reports[1:] else "failures not judged",
            f"{len(history.slowing)} slower" if history.series else "speed not judged",
            f"{len(history.gathering)} gathering errors" if history.cards_with_counters else "counters not judged",
            f"{len(history.moves)} moved",
        )
    )


def notes(history: History) -> Iterator[str]:
    dated = Counter(report.dated_by for report in history.reports)
    if dated["name"]:
        yield f"{dated['name']} report(s) give no time, and are ordered by the date in their paths"
    if dated["file"]:
        yield f"{dated['file']} report(s) give no time, and are ordered by when their files were last changed"
    if stopped := sum(report.stopped is not None for report in history.reports):
        yield f"{stopped} run(s) ended early; only the checks that ran count"
    if history.copies:
        yield f"{len(history.copies)} file(s) repeat another report, which counts once"
    if history.passed_over:
        yield f"{len(history.passed_over)} file(s) were passed over"
    if history.cards_by_place:
        yield f"{history.cards_by_place} card(s) have no unique id or serial, and are followed by their place"
    if not history.series:
        yield "speed is judged once a part has been measured in 4 runs, with --kind perf"
    if not history.cards_with_counters:
        yield "error counters are judged once 3 reports have them"


def passed_over(files: Sequence[PassedOver]) -> list[str]:
    """Names the first few. Those that should have been reports come before the pages and logs that lie beside them."""
    ordered = sorted(files, key=lambda each: ".json" not in each.path)
    more = [f"passed over {len(files) - _MOST_FILES} more file(s); --json lists all"] if files[_MOST_FILES:] else []
    return [f"passed over {each.message}" for each in ordered[:_MOST_FILES]] + more


def sections(history: History) -> list[Section]:
    failing, slowing, gathering = history.failing, history.slowing, history.gathering
    return [
        Section("failing", "failing repeatedly", list(map(_failing, failing[:MOST_LINES])), len(failing)),
        Section("slowing", "slower", list(map(_slowing, slowing[:MOST_LINES])), len(slowing)),
        Section("gathering", "gathering errors", list(map(_gathering, gathering[:MOST_LINES])), len(gathering)),
    ]


def move_title(move: Move) -> str:
    return f"{_NOUNS[move.part.kind]} with {_identity(move.part)}"


def _failing(found: Failing) -> Item:
    failures, last = found.failures, found.failures[-1]
    waived, since_then = sum(each.waived for each in failures), sum(time > last.time for time in found.passes)
    headline = f"failed in {len(failures)} of {len(failures) + len(found.passes)} runs since {day(found.since)}"
    headline += f", {waived} of them waived" * bool(waived)
    headline += f"; passed the last {since_then}" if since_then else "; failed the last one"
    places = list(dict.fromkeys(each.place for each in failures))
    days = list(dict.fromkeys(day(each.time) + " (waived)" * each.waived for each in failures))
    details = [("failed", ", ".join(days if len(days) <= 6 else [*days[:2], "...", *days[-3:]]))]
    if found.scope == "place":
        details.append(
            ("suspect", f"{len(found.parts)} cards failed here in turn: check the slot, riser, cable and switch port")
        )
    elif found.scope == "together":
        details.append(("suspect", "they failed together: the fault is in one of them, or between them"))
    elif places != [str(found.parts[0])] and found.scope == "part":
        details.append(("where", first_few(places) + ": the fault went with the part" * (len(places) > 1)))
    details += [
        ("causes", first_few(list(dict.fromkeys(cause for each in failures for cause in each.causes)))),
        ("checks", first_few(list(dict.fromkeys(check for each in failures for check in each.checks)))),
        ("last", f"{last.summary} ({last.report})".lstrip()),
    ]
    item = _item(found, headline, details)
    return item._replace(name=f"the place of {last.place}") if found.scope == "place" else item


def _slowing(found: Slowing) -> Item:
    if found.shape == "step":
        how = f"in one step, since {day(found.since)}"
    else:
        how = f"{f'{found.weekly_loss:.1%} a week' if found.weekly_loss else 'gradually'} since {day(found.since)}"
    figure = f"{found.metric}: {four_digits(found.before)} -> {four_digits(found.now)} {found.unit} ({found.check})"
    in_all = 1 - min(found.before, found.now) / max(found.before, found.now)
    figure += ", with what its peers have lost too" * (in_all - found.loss > 0.02)
    stand_in = f", on {found.stand_in}, which is no hardware" * bool(found.stand_in)
    details = [("figure", _whose(found) + figure), ("also", first_few(found.others))]
    return _item(found, f"{found.loss:.0%} slower, {how}{stand_in}", details)


def _gathering(found: Gathering) -> Item:
    headline = f"{_whose(found)}{found.counter} rose by {found.rise} since {day(found.since)}"
    return _item(found, headline, [("also", first_few(found.others))])


def _whose(trouble: Trouble) -> str:
    return {"fleet": "the median of ", "each": f"on {trouble.parts[0]}, "}.get(trouble.scope, "")


def _item(trouble: Trouble, headline: str, details: list[tuple[str, str]]) -> Item:
    parts = trouble.parts
    if many := trouble.scope in ("fleet", "each") or len(parts) > 4:
        noun = _NOUNS.get(parts[0].kind, "part") if len({part.kind for part in parts}) == 1 else "part"
        name = f"{len(parts)} {noun}s of {fold_hosts(part.host for part in parts if part.host)[:200] or 'the fabric'}"
    else:
        name = " and ".join(map(str, parts))
    cards = (
        [("parts", first_few(parts))] * (trouble.scope != "fleet")
        if many
        else [("part", _card(part)) for part in parts]
    )
    changed = [
        ("changed", f"{each.what} {each.before} -> {each.after}, by {day(each.time)}") for each in trouble.changes
    ]
    return Item(trouble, name, headline, [(label, text) for label, text in (*cards, *details, *changed[:8]) if text])


def _card(part: Subject) -> str:
    gone = f"not seen after {day(part.gone_after)}" if part.gone_after else ""
    return ", ".join(filter(None, (part.model, _identity(part), gone)))


def _identity(part: Subject) -> str:
    known = {"serial": part.serial, "UUID" if part.kind == "gpu" else "GUID": part.id}
    return ", ".join(f"{name} {text}" for name, text in known.items() if text)
