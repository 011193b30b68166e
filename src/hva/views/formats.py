"""Every form that a report can be given. Each one's library is imported only when it is asked for."""

from importlib import import_module

from hva.model.report import Report

# The module of this package, and its function from a report to text.
FORMATS = {
    "text": ("summary", "as_text"),
    "md": ("ticket", "as_markdown"),
    "html": ("html", "as_html"),
    "junit": ("junit", "as_junit"),
    "prometheus": ("prometheus", "as_prometheus"),
}


def render(report: Report, name: str) -> bytes:
    module, function = FORMATS[name]
    text: str = getattr(import_module(f"hva.views.{module}"), function)(report)
    return text.encode(errors="replace")
