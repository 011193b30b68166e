"""A drafted policy as CSV."""

import csv
import io
from collections.abc import Sequence

from hva.gate.authoring import Drafted
from hva.gate.policy import COLUMNS, Row
from hva.model.report import Report
from hva.views.console import notices
from hva.views.text import one_line, spreadsheet_text


def policy_text(drafted: Sequence[Drafted], reports: Sequence[Report]) -> str:
    hosts = dict.fromkeys(node.host for report in reports for node in report.nodes)
    lines = [_comment(f"Drafted from {len(reports)} discovery run(s) on {len(hosts)} host(s).")]
    lines += [_comment(f"Note: {text}.") for text in dict.fromkeys(text for each in reports for text in notices(each))]
    lines += [",".join(COLUMNS), "", "# Checks that these runs didn't have, such as those of a later hva."]
    lines.append(_line(Row("*", "must_pass", "applies")))
    category = None
    for each in drafted:
        if each.category != category:
            category = each.category
            lines += ["", _comment(category)]
        if each.question:
            lines.append(_comment(f"DECIDE: {each.question}"))
            lines.append("# Repair the machine, or make this row a KNOWN_FAILURE with a ticket.")
        lines += map(_line, each.rows)
    return "\n".join(lines)


def _comment(text: str) -> str:
    # After a separator, a spreadsheet would take the rest for a cell of its own.
    return "# " + one_line(text).replace(",", ", ").replace(";", "; ").replace("  ", " ")


def _line(row: Row) -> str:
    cells = [row.pattern, row.check_class.upper(), row.when, "", row.ticket, row.reason]
    text = io.StringIO()
    csv.writer(text, lineterminator="").writerow(spreadsheet_text(one_line(cell)) for cell in cells)
    return text.getvalue().rstrip(",")
