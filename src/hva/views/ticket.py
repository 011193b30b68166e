"""A report as a ticket for a vendor: one page of Markdown, which also reads well as plain text."""

import shlex
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from hva.diagnose.table import blames_the_machine
from hva.measure.by_part import Parts
from hva.model.inventory import Card, HostInventory
from hva.model.parts import Part
from hva.model.report import Entry, Report
from hva.model.result import Finding, Result
from hva.views.blocks import Block, Table, code, code_block, escape, render
from hva.views.burn import burn_tables
from hva.views.console import detail, headline
from hva.views.coverage import not_covered_in_brief
from hva.views.fleet import fleet_table
from hva.views.summary import remarks, run_facts, versions
from hva.views.text import first_few

# Further bad parts get a row each.
_MOST_SECTIONS = 20
_MOST_MEMBERS = 4
_MOST_ROWS = 10
_MOST_FAILURES = 3
_PRINTED_LINES = 8
_LONGEST_LINE = 400
_UNKNOWN = "unknown"
_EVIDENCE = {
    "observed": "seen in a test",
    "static": "read from the machine's state",
    "hypothesis": "the fault was seen, and this cause is a guess",
    "refuted": "a test has refuted it",
}

# Whole cards, or other parts.
_Subject = tuple[Part, ...]


class _Outcome(NamedTuple):
    entry: Entry
    result: Result


def as_markdown(report: Report) -> str:
    ticket = _Ticket(report)
    sections = [ticket.section(subject) for subject in list(ticket.bad)[:_MOST_SECTIONS]]
    rest: list[Block] = [
        ticket.cards("more bad parts", list(ticket.bad)[_MOST_SECTIONS:]),
        *map(_first_rows, (ticket.other_findings(), *ticket.other_failures(), fleet_table(report))),
        *map(_first_rows, (*burn_tables(report), versions(report))),
        _first_rows(Table("not covered", ("what",), [(line,) for line in not_covered_in_brief(report)])),
        _the_run(report),
    ]
    command = "\n".join(code_block([shlex.join(report.command)])) if report.command else ""
    pieces = f"## {escape(headline(report))}", render([remarks(report)], "md"), *sections, render(rest, "md"), command
    return "\n\n".join(filter(None, pieces))


class _Ticket:
    """Sorts a report's findings and results by the card, or other part, that they are about."""

    def __init__(self, report: Report) -> None:
        self._report, self._parts = report, Parts(report)
        self._entries = {entry.id: entry for entry in report.checks}
        self._about: dict[_Subject, list[Finding]] = {}
        for finding in report.findings:
            self._about.setdefault(self._subject(finding), []).append(finding)
        self.bad = {subject: found for subject, found in self._about.items() if any(map(_is_a_fault, found))}
        self._outcomes: dict[Part, list[_Outcome]] = {}
        for entry in report.checks if self.bad else ():
            for result in entry.results:
                for part in self._cards_of(result):
                    self._outcomes.setdefault(part, []).append(_Outcome(entry, result))

    def _whole(self, part: Part) -> Part:
        """Returns the card that a port or a partition is on."""
        card = self._parts.card(part)
        return Part(card.kind, part.host, card.device) if card else self._parts.plain(part)

    def _subject(self, finding: Finding) -> _Subject:
        return tuple(dict.fromkeys(map(self._whole, finding.parts))) or (Part("run", device=finding.part),)

    def _cards_of(self, result: Result) -> list[Part]:
        return [self._whole(leaf) for leaf in self._parts.named(result.rank, result.device).leaves]

    def section(self, subject: _Subject) -> str:
        findings = self.bad[subject]
        blocks = [[f"### {'Bad part' if len(subject) == 1 else 'At fault'}: {code(_short(findings[0].part))}"]]
        if subject[_MOST_MEMBERS:]:
            blocks.append([render([self.cards("its parts", [subject])], "md")])
        else:
            for part in subject:
                fields = _bullets((name, code(text) or _UNKNOWN) for name, text in self._identity(part, findings))
                blocks += [[f"{code(str(part))}:"]] * bool(subject[1:] and fields) + [fields]
        failures = list(self._failures(subject, findings))
        blocks += [["**What was seen**"], _what_was_seen(findings, failures)]
        blocks += [["**Log lines**"], _log_lines(findings, failures)]
        ruled_out = [f"- {escape(text)}" for text in self._ruled_out(subject, failures)]
        blocks += [["**Ruled out**"], ruled_out or ["Nothing: no further test was made on this part."]]
        if commands := list(dict.fromkeys(each.repeat for each in findings if each.repeat and _is_a_fault(each))):
            blocks += [["**To repeat it**"], code_block(commands)]
        return "\n\n".join("\n".join(lines) for lines in blocks if lines)

    def _identity(self, part: Part, findings: Sequence[Finding]) -> Iterator[tuple[str, str]]:
        """Yields what a vendor asks for, even if it is unknown, and whatever else is known."""
        if (host := self._parts.hosts.get(part.host)) is None:
            return
        known_as = (text for each in findings for text in each.serials if text.startswith((f"{part}:", f"{part}/")))
        serial = next((text.partition(": ")[2] for text in known_as), "")
        if card := self._parts.card(part):
            yield "Model", card.model
            yield from _known({"Part number": card.part_number})
            # An older report has a GPU's serial number only in its findings.
            older = serial.removeprefix("serial ") if serial.startswith("serial ") else ""
            yield "Serial number", card.serial or older
            yield from _known({"UUID" if card.kind == "gpu" else "GUID": card.id})
            yield "Slot", card.slot
            yield from _known({"PCI address": card.bdf})
            yield "VBIOS" if card.kind == "gpu" else "Firmware", card.firmware
            yield "Driver", _driver(card, host)
            counters = "; ".join(f"{name}: {count}" for name, count in (card.counters or {}).items())
            yield from _known({"Error counters": counters})
        else:
            yield from _known({"Known as": serial})
        yield "Host", ", ".join(filter(None, (part.host, host.product)))
        yield "Chassis serial", host.chassis_serial
        yield from _known({"Versions": ", ".join(f"{name} {version}" for name, version in host.versions.items())})

    def cards(self, title: str, subjects: Sequence[_Subject]) -> Table:
        rows = []
        for subject in subjects:
            faults = list(filter(_is_a_fault, self.bad[subject]))
            for part in subject:
                host = self._parts.hosts.get(part.host, HostInventory())
                of_card = ("",) * 5
                if card := self._parts.card(part):
                    of_card = card.model, card.serial or card.id, card.slot, card.firmware, _driver(card, host)
                causes = ", ".join(dict.fromkeys(each.cause for each in faults))
                rows.append((str(part), *of_card, host.chassis_serial, causes))
        return Table(title, ("part", "model", "serial", "slot", "firmware", "driver", "chassis serial", "cause"), rows)

    def _failures(self, subject: _Subject, findings: Sequence[Finding]) -> Iterator[_Outcome]:
        """Yields a failure on these parts of each check that met the findings."""
        hosts = {part.host for part in subject}
        for check in dict.fromkeys(check for each in findings for check in each.checks if check in self._entries):
            entry = self._entries[check]
            failed = [
                each
                for each in entry.results
                if each.outcome == "fail" and each.failed_by != "partner" and each.symptom != "blocked"
            ]
            named = (each for each in failed if subject in map(self._subject, each.findings))
            on_it = (
                each
                for each in failed
                if self._parts.host_of(each.rank) in hosts
                and not each.findings
                and not set(self._cards_of(each)).isdisjoint(subject)
            )
            if result := next(named, None) or next(on_it, None):
                yield _Outcome(entry, result)

    def _ruled_out(self, subject: _Subject, failures: Sequence[_Outcome]) -> Iterator[str]:
        yield from dict.fromkeys(text for each in self.bad[subject] for text in each.ruled_out)
        if again := [entry.id for entry, result in failures if self._recurred(subject, result.rerun)]:
            yield f"chance, or an earlier check's damage: {first_few(again)} failed again in a new process"
        [part, *others] = subject
        if others or part.kind not in ("gpu", "nic"):
            return
        for entry, _ in failures:
            passed = (each for each in entry.results if each.outcome == "pass")
            on_the_host = (card for each in passed for card in self._cards_of(each) if card.host == part.host)
            if siblings := [
                card.label for card in dict.fromkeys(on_the_host) if card.kind == part.kind and card != part
            ]:
                yield f"a fault of the whole host: {entry.id} passed on {first_few(siblings)}"
                break
        outcomes = self._outcomes.get(part, ())
        failed = {entry.id for entry, result in outcomes if result.outcome == "fail"}
        passes = dict.fromkeys(entry.id for entry, result in outcomes if result.outcome == "pass")
        if works := [check for check in passes if check not in failed]:
            yield f"a part that never works: it passed {first_few(works)}"

    def _recurred(self, subject: _Subject, rerun: Result | None) -> bool:
        if rerun is None or rerun.outcome != "fail":
            return False
        return not rerun.findings or subject in map(self._subject, rerun.findings)

    def other_findings(self) -> Table:
        rows = [
            (each.grade, _short(each.part), each.cause, _seen(each), each.remedy)
            for subject, findings in self._about.items()
            if subject not in self.bad
            for each in findings
        ]
        return Table("other findings", ("severity", "part", "cause", "what was seen", "remedy"), rows)

    def other_failures(self) -> Iterator[Table]:
        explained = {check for findings in self.bad.values() for each in findings for check in each.checks}
        failed = [each for each in self._report.checks if each.id not in explained]
        groups = {
            "failures that name no bad part": [each for each in failed if each.gate_fail],
            "failures that were allowed": [each for each in failed if each.status == "fail" and not each.gate_fail],
        }
        for title, entries in groups.items():
            rows = [(each.id, _short(detail(each, self._report.launch.np)), each.repeat or "") for each in entries]
            yield Table(title, ("check", "what was seen", "repeat"), rows)


def _is_a_fault(finding: Finding) -> bool:
    """A part whose finding is waived still needs its ticket."""
    return blames_the_machine(replace(finding, severity="error") if finding.waived else finding)


def _driver(card: Card, host: HostInventory) -> str:
    return card.driver or (host.versions.get("driver", "") if card.kind == "gpu" else "")


def _known(fields: dict[str, str]) -> Iterator[tuple[str, str]]:
    return ((name, text) for name, text in fields.items() if text)


def _bullets(fields: Iterable[tuple[str, str]]) -> list[str]:
    return [f"- {name}: {text}" for name, text in fields]


def _seen(finding: Finding) -> str:
    return finding.summary + (f" ({finding.waiver})" if finding.waiver else "")


def _what_was_seen(findings: Sequence[Finding], failures: Sequence[_Outcome]) -> list[str]:
    lines = []
    for each in findings:
        kind = "Fault" if _is_a_fault(each) else "Also"
        lines.append(f"- {kind} {code(each.cause)}, {_EVIDENCE[each.evidence]}: {escape(_seen(each))}")
        lines += [f"  - Remedy: {escape(each.remedy)}"] * _is_a_fault(each)
    # A host check's reason is its findings, also those of other parts.
    told = [each for each in failures if not each.entry.category.startswith("host/")]
    said = {each.summary for each in findings}
    told = [each for each in told if each.result.reason not in said]
    lines += [
        f"- Check {code(entry.id)} failed: {escape(_short(result.reason))}" for entry, result in told[:_MOST_FAILURES]
    ]
    if more := [entry.id for entry, _ in told[_MOST_FAILURES:]]:
        lines.append(f"- Failed too: {escape(first_few(more))}")
    return lines


def _log_lines(findings: Sequence[Finding], failures: Sequence[_Outcome]) -> list[str]:
    """Quotes the kernel's lines, and the last that a driver printed in a failed check."""
    logged = list(dict.fromkeys(line for each in findings for line in each.log))
    lines = code_block(logged) if logged else ["The report has no line of the kernel's log about this part."]
    if failure := next((each for each in failures if each.result.output.strip()), None):
        printed = map(_short, failure.result.output.strip().splitlines()[-_PRINTED_LINES:])
        lines += ["", f"The output of {code(failure.entry.id)} ends with:", "", *code_block(printed)]
    return lines


def _the_run(report: Report) -> Table:
    """Leaves out the command, which can't be copied from a table."""
    counts = report.summary
    ran = f"{counts.passed} passed, {counts.failed} failed, {counts.skipped + counts.not_applicable} not run"
    facts = run_facts(replace(report, command=()))
    return facts._replace(rows=[*facts.rows, ("checks", ran)])


def _short(text: str) -> str:
    return text[:_LONGEST_LINE] + " ..." * (len(text) > _LONGEST_LINE)


def _first_rows(table: Table) -> Table:
    if len(table.rows) <= _MOST_ROWS + 1:
        return table
    more = f"and {len(table.rows) - _MOST_ROWS} more in the report", *[""] * (len(table.header) - 1)
    return table._replace(rows=[*table.rows[:_MOST_ROWS], more])
