"""A mistake in a checks file is one line that gives its place."""

import sys

import pytest

from hva.agent.catalogue import load_builtin, load_site
from hva.diagnose.table import SITE_CAUSES
from hva.kit.check import REGISTRY
from hva.kit.mistakes import SITE_FILES
from hva.kit.needs import NEEDS
from hva.model.errors import UsageError
from hva.model.settings import SiteFile

BODY = "\ndef f(): ...\n"
CHECK = "@check(category='site/a')"


@pytest.fixture
def load(tmp_path, monkeypatch):
    load_builtin()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group: ())
    saved = [(each, each.copy()) for each in (REGISTRY, NEEDS, SITE_CAUSES, SITE_FILES)]
    yield lambda *sources: load_site([SiteFile(f"{name}.py", each) for name, each in zip("st", sources, strict=False)])
    sys.modules.pop("our_helper", None)
    for each, copy in saved:
        each.clear()
        each.update(copy)


def after_imports(source):
    return f"from hva import *\n{source}".encode()


def declared(arguments):
    return f"@check(category='site/a', {arguments}){BODY}"


@pytest.mark.parametrize(
    ("source", "line", "words"),
    [
        ("from hva import Recipt", 2, "did you mean Receipt?"),
        ("from hva import Mismatch", 2, "it is in hva.kit.outcomes"),
        ("import hva\nhva.chek", 3, "did you mean check?"),
        (f"del Gpu\n{CHECK}\ndef f(gpu: Gpu): ...", 4, "add `from hva import Gpu`"),
        ("import sys\nsys.exit(0)", 3, "it exits with 0"),
        ("import json\njson.loads('')", 3, "JSONDecodeError"),
        ("@check()" + BODY, 2, "'category'; write it as @check("),
        (CHECK[1:] + BODY, 2, "without an @"),
        (declared("timeout=3"), 2, "did you mean timeout_s?"),
        (declared("timeout_s='3'"), 2, "timeout_s is a number"),
        (declared("needs=['fio']"), 2, 'has_program("fio")'),
        (declared("needs=has_program('fio')"), 2, "needs is a list"),
        (declared("needs=[has_program('fio -v')]"), 2, "with no arguments"),
        (declared("needs=[runs_on('cdua')]"), 2, "'cuda'"),
        (declared("catches=[drop]"), 2, "catches can't have 'drop'"),
        (declared("catches=[drop(3)]"), 2, "a wrong type"),
        (declared("given={'x': 1}"), 2, "no parameter"),
        ("@host_check" + BODY, 2, "needs parentheses"),
        ("@causes('numa-balncing')" + BODY, 2, "did you mean numa-balancing?"),
        (f"{CHECK}\ndef f(m: Machine):\n  if 0: m.error('nope', None, '')", 4, "there is no cause 'nope'"),
        ("cause('port-down', remedy='x')", 2, "hva already has the cause"),
        ("cause('a')", 2, "'remedy'"),
        ("cause('a', remedy='x')\ncause('a', remedy='y')", 3, "already declared"),
        ("@need\ndef n(world: World): ...", 2, "can't ask for a World"),
        ("def make(x): need('n')(lambda: x)\nmake(1); make(1)\nmake(2)", 2, "another need named 'n'"),
    ],
)
def test_a_mistake(load, source, line, words):
    with pytest.raises(UsageError) as refusal:
        load(after_imports(source))
    text = str(refusal.value)
    # Python 3.10 gives a decorator's error the line of its function.
    assert text.startswith((f"s.py:{line}: ", *[f"s.py:{line + 1}: "] * (sys.version_info < (3, 11)))), text
    assert words in text
    assert "\n" not in text


@pytest.mark.parametrize(("helper", "words"), [("\n1 / 0", "ZeroDivisionError"), ("\ndef (", "SyntaxError")])
def test_a_mistake_in_a_module_beside_the_file_gives_both_lines(load, tmp_path, helper, words):
    (tmp_path / "our_helper.py").write_text(helper)
    with pytest.raises(UsageError, match=f"^s.py:4: .*our_helper.py:2: {words}"):
        load(after_imports(f"{CHECK}\ndef f(): ...\nimport our_helper"))
    assert "f" not in REGISTRY
    assert str(tmp_path) not in sys.path


def test_one_file_may_hold_the_causes_of_another(load):
    reports = f"{CHECK}\ndef f(m: Machine): m.error('ours', None, '')"
    load(after_imports(reports), after_imports("cause('ours', remedy='mend it')"))
    assert SITE_CAUSES["ours"].remedy == "mend it"


def test_a_file_with_a_byte_order_mark_and_windows_line_ends_keeps_its_lines(load):
    with pytest.raises(UsageError, match=r"^s.py:3: ValueError: Größe"):
        load("\r\n\r\nraise ValueError('Größe')\r\n".encode("utf-8-sig"))
