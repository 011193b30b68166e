"""Output that is made of lines and tables, as plain text or as Markdown. Text from a report never becomes markup."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, NamedTuple

from hva.views.text import columns, one_line

_MARKUP = re.compile(
    r"""
      [\\`*\[\]<>&|~$!\#@]
    | (?<![^\W_])_ | _(?![^\W_])    # inside a word, an underscore is no emphasis
    | :(?=\S) | (?<=www)\.          # bare links, and :emoji:
    | ^[-+=]+$ | ^\d+[.)]$          # a list, a rule, or the underline of a heading
    """,
    re.VERBOSE | re.IGNORECASE,
)
# What stands between backticks counts as one word.
_WORD = re.compile(r"(?:`[^`]*`|\S)+?(?=[,;:]?(?:\s|$))")


def escape(text: str) -> str:
    """Returns the text on one line, with each word that could be markup in a code span.

    Unlike backslashes, those read well where Markdown isn't rendered, and keep GitHub from linking a mention.
    """
    line = one_line(text).strip()
    return _WORD.sub(lambda word: code(word[0]) if _MARKUP.search(line, *word.span()) else word[0], line)


def code(text: str) -> str:
    """Returns the text on one line, as a code span."""
    line = one_line(text).strip()
    ticks, gap = _more_ticks_than(line), " " * ("`" in line)
    return line and f"{ticks}{gap}{line}{gap}{ticks}"


def code_block(lines: Iterable[str]) -> list[str]:
    shown = list(map(one_line, lines))
    fence = _more_ticks_than("``\n" + "\n".join(shown))
    return [f"{fence}text", *shown, fence]


def _more_ticks_than(text: str) -> str:
    return "`" + max(re.findall("`+", text), key=len, default="")


def markdown_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> list[str]:
    """Returns the lines of a table. Every cell is escaped."""
    cells = ((escape(cell).replace("|", "\\|") for cell in row) for row in (header, *rows))
    lines = [f"| {' | '.join(row)} |" for row in cells]
    return [lines[0], "|---" * len(header) + "|", *lines[1:]]


Format = Literal["text", "md"]


class Table(NamedTuple):
    """A table. Without rows it is not shown, and a column without text is left out."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    # In plain text, each column from this one on gets a line of its own: it holds sentences.
    prose_from: int | None = None

    def without_empty_columns(self) -> "Table":
        kept = [column for column in zip(self.header, *self.rows, strict=True) if any(column[1:])]
        header, *rows = zip(*kept, strict=True) if kept else [()]
        return Table(self.title, header, rows)


# A list is a paragraph's lines.
Block = list[str] | Table


def render(blocks: Iterable[Block], form: Format) -> str:
    shown = (_table(block, form) if isinstance(block, Table) else _lines(block, form) for block in blocks)
    return "\n\n".join("\n".join(lines) for lines in shown if lines)


def _lines(lines: list[str], form: Format) -> list[str]:
    if form == "text":
        return list(map(one_line, lines))
    return [("- " if lines[1:] else "") + escape(line) for line in lines]


def _table(table: Table, form: Format) -> list[str]:
    if not table.rows:
        return []
    if form == "text" and table.prose_from:
        return [f"--- {table.title} ---", *_records(table, table.prose_from)]
    _, header, rows, _ = table.without_empty_columns()
    if form == "md":
        return [f"### {escape(table.title)}", "", *markdown_table(header, rows)]
    return [f"--- {table.title} ---", *columns([list(map(one_line, row)) for row in (header, *rows)])]


def _records(table: Table, first: int) -> Iterator[str]:
    width = max(map(len, table.header[first:]))
    for row in table.rows:
        yield one_line("  ".join(row[:first]))
        fields = zip(table.header[first:], row[first:], strict=True)
        yield from (f"    {name:<{width}}  {one_line(text)}" for name, text in fields if text)
