"""The console's view of a report, piece by piece as the run goes."""

from collections.abc import Iterator, Sequence
from itertools import groupby

from hva.model.report import Entry, Node, Report
from hva.model.result import Finding, Result, distance_from_the_cause
from hva.model.telemetry import Progress
from hva.views.blocks import render
from hva.views.burn import burn_tables
from hva.views.coverage import exercised_line, not_covered, not_covered_in_brief
from hva.views.fleet import fleet_lines
from hva.views.performance import performance_lines
from hva.views.progress import LogPace, progress_line
from hva.views.terminal import Span, Terminal
from hva.views.text import first_few

TAGS: dict[str, Span] = {
    "pass": ("[  PASS   ]", "green"),
    "fail": ("[  FAIL   ]", "bold red"),
    "skip": ("[  SKIP   ]", "yellow"),
    "na": ("[   NA    ]", "dim"),
}
CPU_NOTICE = "a CPU was checked, not a GPU: an OpenCL CPU device stood in"
SAVED_NOTICE = "a saved machine was judged from its files: no data was moved on it"
SIMULATOR_NOTICE = "the GPUs were simulated: this run tested hva, not hardware"

_CULPRITS_SHOWN = 3
_RANKS_SHOWN = 16
# About what a healthy run prints besides its rows, and the width at which no row of a pass wraps.
_OTHER_LINES, _WIDE = 24, 120
_FEW_ROWS = 16


class Console:
    """The console of a run.

    In a pipe or a file each check has a row, which programs read; a terminal folds dull rows. Where there is no live
    line, a burn's progress goes to `log`, apart from the rows.
    """

    def __init__(
        self,
        terminal: Terminal,
        *,
        log: Terminal | None = None,
        quiet: bool = False,
        hide_na: bool = False,
        show_all: bool = False,
    ) -> None:
        self._terminal, self._quiet, self._hide_na = terminal, quiet, hide_na
        self._log, self._pace = log or terminal, LogPace()
        self._brief = terminal.size is not None and not show_all
        self._category: str | None = None
        self._ranks = 1
        # How many parts of its category a pass is folded by; 0 if each has its row.
        self._depth = 0
        self._passes: list[Entry] = []
        self._summaries: dict[tuple[str, str], str] = {}
        # The checks that could not start, by the reason. Only the first has a row.
        self._unstarted: dict[str, list[str]] = {}

    def busy(self, text: str) -> None:
        if not self._quiet:
            self._terminal.busy(text)

    def progress(self, progress: Progress) -> None:
        """Shows how a burn stands. It may be called at any rate."""
        if self._quiet:
            return
        if self._terminal.has_live_line:
            # The checks before the burn have ended, and their folded row shouldn't wait for hours.
            self._show_passes()
            self._terminal.busy(progress_line(progress))
        elif self._pace.is_due(progress):
            self._show_passes()
            self._log.line(progress_line(progress))

    def idle(self) -> None:
        self._show_passes()
        self._terminal.idle()

    def begin(self, report: Report, categories: Sequence[str]) -> None:
        """Prints the heading. `categories` has the category of each check that is to run."""
        if self._brief and (size := self._terminal.size):
            room, headers = 2 * size.lines - _OTHER_LINES, len(list(groupby(categories)))
            rows = len(categories) * max(1, _WIDE / size.columns) + headers
            self._depth = 0 if rows <= max(room, _FEW_ROWS) else 2 if headers <= room else 1
        self._ranks = report.launch.np
        # A large fleet's ranks are in the report alone.
        nodes = () if report.fleet and self._ranks > _RANKS_SHOWN else report.nodes
        for node in nodes:
            self._say(_topology_line(node, report.cpu_stand_in or report.simulated))
        placement_notes = [f"rank {node.rank}: {node.topology.note}" for node in nodes if node.topology.note]
        for warning in report.warnings:
            self._say(("warning: ", "yellow"), warning)
        for note in (*placement_notes, *report.notes):
            self._say(("note: ", "cyan"), note)

    def entry(self, entry: Entry) -> None:
        if (entry.status == "na" and self._hide_na) or (self._brief and entry.status in ("na", "skip")):
            return
        if self._passes and self._group_of(entry) != self._group_of(self._passes[0]):
            self._show_passes()
        if self._depth and entry.status == "pass":
            self._passes.append(entry)
        elif not (self._brief and self._repeats_a_reason(entry)):
            self._show_row(entry)

    def _group_of(self, entry: Entry) -> str:
        parts = entry.category.split("/")
        return "/".join(parts[: self._depth] + ["*"] * (len(parts) > self._depth))

    def _show_passes(self) -> None:
        passes, self._passes = self._passes, []
        if passes:
            took = sum(entry.duration_ms for entry in passes)
            checks = f"{len(passes)} checks" if passes[1:] else passes[0].id
            self._say(TAGS["pass"], f" {self._group_of(passes[0])}  ({checks}, {took:.0f} ms)")

    def _repeats_a_reason(self, entry: Entry) -> bool:
        if entry.status != "fail" or entry.duration_ms or not entry.reason:
            return False
        alike = self._unstarted.setdefault(entry.reason, [])
        alike.append(entry.id)
        return len(alike) > 1

    def _show_row(self, entry: Entry) -> None:
        """Prints a check's row. Its cause is printed at the end, when all the parts that have it are known."""
        if entry.category != self._category and not self._depth:
            self._category = entry.category
            self._say((f"--- {entry.category} ---", "bold"))
        culprits = _culprits(entry)
        told = self._brief and bool(culprits) and not entry.waived and self._is_told_below(culprits[0])
        text = f"{_whereabouts(culprits[0], self._ranks)}see below" if told else detail(entry, self._ranks)
        self._say(TAGS[entry.status], f" {entry.id}  (", text, ")")
        if not entry.gate_fail or told:
            return
        again: dict[str, dict[str, None]] = {}
        for result in (result for result in culprits if result.rerun):
            where = _whereabouts(result, self._ranks).removesuffix(": ")
            again.setdefault(_second_run(result), {}).update({where: None} if where else {})
        for text, places in list(again.items())[:_CULPRITS_SHOWN]:
            self._field("again", f"{first_few(list(places))}: {text}" if places else text)
        self._field("repeat", entry.repeat)

    def _is_told_below(self, failure: Result) -> bool:
        """Tells whether a finding will repeat this reason.

        The report keeps the first summary of each part and cause.
        """
        kept = [self._summaries.setdefault((each.part, each.cause), each.summary) for each in failure.findings]
        return any(summary in failure.reason for summary in kept)

    def end(self, report: Report, report_path: str) -> None:
        for first, *others in self._unstarted.values():
            if others:
                self._say(TAGS["fail"], f" {first_few(others)}  (as {first})")
        if report.kind != "func" and not (report.fleet and self._ranks > _RANKS_SHOWN):
            self._show_block("performance", list(performance_lines(report)))
        for table in burn_tables(report):
            self._show_block(table.title, render([table], "text").split("\n")[1:])
        for group in by_cause(report.findings):
            severity, parts = group[0].grade, ", ".join(each.part for each in group)
            style = "bold red" if severity == "error" else "yellow"
            self._say((f"{severity}: ", style), parts, (f"  [{group[0].cause}]", "dim"))
            for name, text in fields_of(group):
                self._field(name, text)
        for note in report.idle_waivers:
            self._say(("note: ", "cyan"), note)
        self._show_not_covered(report)
        if report.gpudirect:
            self._say(("GPUDirect: ", "cyan"), routes_line(report))
        for label, text in fleet_lines(report):
            self._say((f"{label}: ", "cyan"), text)
        for notice in notices(report):
            self._say(("note: ", "cyan"), (notice, "bold"))
        if exercised := exercised_line(report):
            self._say(("exercised: ", "cyan"), exercised)
        summary, flagged = report.summary, sum(entry.flagged for entry in report.tests)
        self._terminal.line(
            f"report: mode={report.mode} | pass={summary.passed} fail={summary.failed} skip={summary.skipped} "
            f"na={summary.not_applicable} | flagged={flagged} | -> {report_path}"
        )
        self._terminal.line((headline(report), "bold red" if report.failure else "bold green"))

    def _show_block(self, title: str, lines: Sequence[str]) -> None:
        if lines:
            self._say((f"--- {title} ---", "bold"))
        for line in lines:
            self._say(line)

    def _show_not_covered(self, report: Report) -> None:
        in_full = (f"{first_few(names)}: {reason}" for reason, names in not_covered(report).items())
        for line in not_covered_in_brief(report) if self._brief else in_full:
            self._say(("not covered: ", "yellow"), line)
        if self._brief and (self._depth or report.summary.not_applicable or report.summary.skipped):
            self._say(("note: ", "cyan"), "--show-all gives each check a line")

    def _field(self, name: str, text: str | None) -> None:
        if text:
            self._say((f"    {name:<8}", "dim"), text)

    def _say(self, *spans: Span) -> None:
        if not self._quiet:
            self._terminal.line(*spans)


def headline(report: Report) -> str:
    details = "; ".join(filter(None, (report.failure, waived_count(report))))
    return f"ACCEPTANCE: {'FAIL' if report.failure else 'PASS'}" + (f" — {details}" if details else "")


def waived_count(report: Report) -> str:
    count = sum(each.waived for each in report.findings)
    return f"{count} finding(s) waived" if count else ""


def notices(report: Report) -> list[str]:
    """Returns what a reader must know before trusting a PASS."""
    due = {CPU_NOTICE: report.cpu_stand_in, SIMULATOR_NOTICE: report.simulated, SAVED_NOTICE: report.sysroot}
    return [text for text in due if due[text]]


def routes_line(report: Report) -> str:
    """Returns a line such as `regmr works for device, finegrain; dmabuf_v1 fails for device`."""
    groups: dict[str, list[str]] = {}
    for memory, routes in report.gpudirect.items():
        for route, state in routes.items():
            if state != "untried":
                groups.setdefault(f"{route} {state}", []).append(memory)
    return "; ".join(f"{verdict} for {', '.join(kinds)} memory" for verdict, kinds in groups.items())


def _topology_line(node: Node, stand_in: bool) -> str:
    placement = node.topology
    usable = stand_in or any(gpu.hip_ordinal >= 0 for gpu in node.environment.gpu_devices)
    gpu = f"GPU {placement.gpu} ({placement.gpu_source})" if usable else "GPU none"
    hca = f"HCA {placement.hca} ({placement.hca_source})" if placement.hca else "HCA none"
    return f"topology: rank {node.rank} on {node.host}: {gpu}, {hca}"


def detail(entry: Entry, ranks: int) -> str:
    """Returns what follows a check's id on its line."""
    rate = entry.runs and f"failed {round((entry.failure_rate or 0) * entry.runs)} of {entry.runs} runs"
    if entry.status == "pass":
        results = len(entry.results) + (entry.omitted_results or 0)
        gpus = results > ranks and f"on {results} GPUs"
        return "; ".join(part for part in (f"{entry.duration_ms:.0f} ms", gpus, rate, entry.reason) if part)
    culprits = _culprits(entry)
    # The reason names the rank that they waited for.
    if len(culprits) > 1 and culprits[0].failed_by == "partner" and culprits[0].group is None:
        culprits = []
    reason = _whereabouts(culprits[0], ranks) + culprits[0].reason if culprits else entry.reason
    _, *others = dict.fromkeys(_whereabouts(result, ranks).removesuffix(": ") for result in culprits) or [""]
    also = any(others) and f"failed too on {first_few(list(filter(None, others)))}"
    # A note repeats the reason, for the readers that show only the note.
    note = entry.note and entry.note.replace(f": {entry.reason}", "", 1)
    return "; ".join(part for part in (note, rate, reason, also, entry.ticket) if part) or "by policy"


def _culprits(entry: Entry) -> list[Result]:
    """Returns the failed results, without those of ranks that only lost their partner."""
    failures = [result for result in entry.results if result.outcome == "fail"]
    failures = [result for result in failures if not result.waived] or failures
    nearest: dict[str | None, tuple[bool, bool]] = {}
    for result in sorted(failures, key=distance_from_the_cause):
        nearest.setdefault(result.group, distance_from_the_cause(result))
    return [result for result in failures if distance_from_the_cause(result) == nearest[result.group]]


def _whereabouts(result: Result, ranks: int) -> str:
    if result.speaks_for_its_group:
        return f"{result.group}: " if result.group else ""
    where = ", ".join(part for part in (f"rank {result.rank}" if ranks > 1 else "", result.device) if part)
    return f"{where}: " if where else ""


def _second_run(first: Result) -> str:
    second = first.rerun or first
    how = "alone in a fresh process" if first.group is None else "in fresh processes"
    if second.outcome == "pass":
        return f"passed {how}: intermittent, or an earlier check left damage"
    return f"failed {how} too" + ("" if second.reason == first.reason else f": {second.reason}")


# The most lines of one kind under a cause. The report has the rest.
_MOST_LINES = 8


def by_cause(findings: Sequence[Finding]) -> list[list[Finding]]:
    groups: dict[tuple[str, str], list[Finding]] = {}
    for finding in findings:
        groups.setdefault((finding.grade, finding.cause), []).append(finding)
    return list(groups.values())


def fields_of(group: Sequence[Finding]) -> Iterator[tuple[str, str]]:
    """Gives the name and the text of each line under a cause. What the parts have in common is said once."""
    first = group[0]
    yield from _alike("cause", group, [f"{each.evidence}: {each.summary}" for each in group])
    yield from _alike("remedy", group, [each.remedy for each in group])
    marked = [each for each in group if each.waiver]
    yield from _alike("waiver", marked, [str(each.waiver) for each in marked], named=len(marked) < len(group))
    serials = list(dict.fromkeys(serial for each in group for serial in each.serials))
    if first.is_error:
        yield from _capped("device", serials)
    yield "checks", first_few(list(dict.fromkeys(check for each in group for check in each.checks)))
    if first.severity == "error" or first.evidence != "static":
        yield "repeat", first.repeat or ""


def _alike(
    name: str, group: Sequence[Finding], texts: Sequence[str], *, named: bool = False
) -> Iterator[tuple[str, str]]:
    parts: dict[str, list[str]] = {}
    for finding, text in zip(group, texts, strict=True):
        parts.setdefault(text, []).append(finding.part)
    named = named or len(parts) > 1
    yield from _capped(name, [f"{text} ({first_few(own)})" if named else text for text, own in parts.items()])


def _capped(name: str, lines: Sequence[str]) -> Iterator[tuple[str, str]]:
    yield from (("" if number else name, line) for number, line in enumerate(lines[:_MOST_LINES]))
    if len(lines) > _MOST_LINES:
        yield "", f"and {len(lines) - _MOST_LINES} more in the report"
