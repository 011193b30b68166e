import re
from importlib import import_module

import hva as package
from support.cli import ROOT

API = (ROOT / "docs/extend/api.md").read_text()
MANUAL = (ROOT / "docs/extend/checks.md").read_text()


def test_the_manual_lists_every_public_name_and_each_resolves():
    table = API.partition("## The public interface")[2].partition("\n## ")[0]
    assert [name for name in package.__all__ if not re.search(rf"`{name}\b", table)] == []
    assert all(getattr(package, name) is not None for name in package.__all__)


def test_each_helper_that_the_manual_lists_is_in_its_module():
    rows = re.findall(r"^\| `(hva\.[\w.]+)` \|(.*?)\|", API, re.MULTILINE)
    listed = [(module, name) for module, names in rows for name in re.findall(r"`(\w+)", names)]
    assert ("hva.kit.child", "Child") in listed
    assert [(module, name) for module, name in listed if not hasattr(import_module(module), name)] == []


def test_the_manuals_examples_pass_and_its_proof_holds(hva):
    plain, on_a_gpu = re.findall(r"```python\n(.*?)```", MANUAL, re.DOTALL)[:2]
    assert hva.site(plain).with_status("pass") == {"my_id"}
    source = hva.write("site.py", on_a_gpu)
    assert hva("prove", "--checks", source, "--filter-category", "gpu/site", "--backend", "sim-hip").code == 0
