"""Reads the manual's pages."""

import re
from itertools import pairwise

from markdown_it import MarkdownIt

from support.cli import ROOT

PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md"), *ROOT.glob("skills/*/*.md")])


def name_of(page):
    return str(page.relative_to(ROOT))


def tokens_of(page):
    return MarkdownIt("commonmark").enable("table").parse(page.read_text())


def blocks_of(page, *languages):
    """An indented block has the language ``""``."""
    blocks = [token for token in tokens_of(page) if token.type in ("fence", "code_block")]
    return [block.content for block in blocks if block.info in languages]


def links_of(page):
    inline = [child for token in tokens_of(page) for child in token.children or ()]
    return [each.attrGet("href") or each.attrGet("src") for each in inline if each.type in ("link_open", "image")]


def anchors_of(page):
    """As GitHub makes them."""
    titles = [text.content for start, text in pairwise(tokens_of(page)) if start.type == "heading_open"]
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}
