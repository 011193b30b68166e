"""A report as one page that needs no network. Status is always in words or signs too, never in colour alone."""

from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined, Template

from hva.model.hosts import fold_hosts
from hva.model.report import Report
from hva.views.burn import burn_tables
from hva.views.console import detail, notices, waived_count
from hva.views.fleet import fleet_table, with_serials
from hva.views.html import plots
from hva.views.html.drawings import bandwidth_charts, bus_charts, node_pictures
from hva.views.html.grids import Marks, bandwidth_grid, compute_grid, fleet_grid, peer_grids
from hva.views.summary import left_out, run_facts, versions
from hva.views.text import one_line

SIGNS = {"pass": "✓", "fail": "✗", "skip": "!", "na": "-", "warning": "!", "error": "✗", "": ""}
# A fleet has thousands of results for a check, and may have as many findings. The report keeps them all.
MOST_RESULTS = 8
MOST_FINDINGS = 200


def as_html(report: Report) -> str:
    marks = Marks(report)
    return template("page.html").render(
        report=report,
        hosts=fold_hosts(node.host for node in report.nodes),
        notices=notices(report),
        waived=waived_count(report),
        detail=lambda entry: detail(entry, report.launch.np),
        with_serials=with_serials,
        pictures=node_pictures(report, marks),
        bus_charts=bus_charts(report),
        charts=bandwidth_charts(report),
        grids=[*fleet_grid(report, marks), *bandwidth_grid(report, marks), *peer_grids(report), *compute_grid(report)],
        sections=[fleet_table(report), left_out(report), versions(report), run_facts(report)],
        burn_tables=burn_tables(report),
        sheets=plots.burn_sheets(report),
        PLOT=plots,
        SIGNS=SIGNS,
        MOST_RESULTS=MOST_RESULTS,
        MOST_FINDINGS=MOST_FINDINGS,
    )


def template(name: str) -> Template:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template(name)


def _printable(value: object) -> object:
    """Spells control characters out. What a macro has rendered is left alone."""
    if type(value) is str and not value.isprintable():
        return "\n".join(map(one_line, value.split("\n")))
    return round(value, 1) if isinstance(value, float) else value
