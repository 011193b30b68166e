"""The links lead somewhere, and the generated pages are what the code and the records give."""

import re
import runpy
from collections import Counter

import pytest

from hva.gaps.coverage import shipped_records
from support.cli import ROOT
from support.manual import PAGES, anchors_of, links_of, name_of

DOCS = ROOT / "docs"
GENERATED = runpy.run_path(ROOT / "scripts/generate_docs.py")["PAGES"]
EVIDENCE = runpy.run_path(ROOT / "scripts/evidence.py")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_each_link_leads_to_a_file_and_a_heading(page):
    for link in (link for link in links_of(page) if "://" not in link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        assert not anchor or anchor in anchors_of(target), link


def test_the_readme_links_every_page():
    assert set(map(name_of, DOCS.rglob("*.md"))) - set(links_of(ROOT / "README.md")) == set()


def test_the_settings_page_names_every_variable_of_hvas_own():
    source = "".join(file.read_text() for file in (ROOT / "src").rglob("*.py"))
    variables = set(re.findall(r'"((?:HVA|ACCEPT)_[A-Z0-9_]+)"', source))
    page = (DOCS / "reference/settings.md").read_text()
    assert "HVA_LOCK_DIR" in variables
    assert {name for name in variables if f"`{name}`" not in page} == set()


@pytest.mark.parametrize("name", GENERATED)
def test_a_generated_page_is_not_stale(name):
    assert (DOCS / "reference" / name).read_text() == GENERATED[name](), "run `make docs`"


def test_the_inventory_has_one_row_for_each_check_and_no_other():
    inventory = EVIDENCE["PAGE"].read_text().partition(EVIDENCE["HEADING"])[2]
    rows = re.findall(r"^\| `(.+?)` \|", inventory, re.MULTILINE)
    assert Counter(rows) == Counter(check.spec.id for check in EVIDENCE["checks"]())


def test_the_inventory_is_what_the_records_give_whether_or_not_a_check_has_changed_since():
    written, fresh = EVIDENCE["PAGE"].read_text(), EVIDENCE["page"]()
    assert written.replace(EVIDENCE["CHANGED"], "") == fresh.replace(EVIDENCE["CHANGED"], ""), "run `make docs`"


def test_no_record_names_a_check_that_is_gone():
    recorded = {name for record in shipped_records() for name in record.passed}
    assert recorded - {check.spec.id for check in EVIDENCE["checks"]()} == set()
