import html
import re

from hypothesis import example, given
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from hva.views.blocks import code, code_block, escape, markdown_table
from hva.views.text import one_line

RENDERER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PIECES = [*"\\`*_{}[]()<>#+-=.!|~&:@,; \xa0\n\ta1", "<img src=x>", "&amp;", "](x)", "1. ", "    ", "```"]


def shown(text):
    return html.escape(one_line(text).strip(), quote=False)


@given(st.lists(st.sampled_from(PIECES)).map("".join))
@example("a_b __c__ _d_")
def test_text_stays_text_in_a_paragraph_and_in_a_cell(text):
    def render(markdown):
        return re.sub("</?code>", "", RENDERER.render(markdown))

    assert render(escape(text)) == (shown(text) and f"<p>{shown(text)}</p>\n")
    assert render(code(text)) == render(escape(text))
    assert render("\n".join(code_block([text, "end"]))).endswith("\nend\n</pre>\n")
    assert f"<td>{shown(text)}</td>\n<td>end</td>" in render("\n".join(markdown_table(["a", "b"], [[text, "end"]])))


def test_bare_links_and_mentions_are_inert_and_ids_stay_readable():
    assert escape("http://x www.x @all") == "`http://x` `www.x` `@all`"
    assert escape("run `a b`, then c") == "run `` `a b` ``, then c"
    assert escape("GPU 0000:16:00.0: lost, -5%") == "GPU `0000:16:00.0`: lost, -5%"
    assert escape("vat_rdma_write: 1.5 GB/s (h2d.sync)") == "vat_rdma_write: 1.5 GB/s (h2d.sync)"
