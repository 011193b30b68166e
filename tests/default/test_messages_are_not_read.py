"""Messages are for people, so rewording one must not change what hva does.

This finds the direct ways to read one. It doesn't follow a message through a variable, and so misses the two places
that search for a vendor's or the kernel's words: `KnownBug.symptom` and diagnose/limits.py.
"""

import ast
from pathlib import Path

import pytest

import hva

MESSAGES = {"reason", "summary", "detail", "remedy", "part", "verdict_reason", "stopped"}
PARSING = {"startswith", "endswith", "split", "rsplit", "partition", "rpartition", "find", "index", "removeprefix"}
MATCHING = {"search", "match", "fullmatch", "findall", "finditer", "split", "fnmatchcase"}
# The files that may, and why.
ALLOWED = {
    "checks/host/nvidia.py": "looks for CUDA's error names, which older snapshots have only in a reason",
    "hooks/slurm_node.py": "reads the node's reason, which Slurm keeps",
    "prove/walk.py": "checks that a message names the call",
    "views/console.py": "avoids printing the same sentence twice",
}


def is_message(node):
    return isinstance(node, ast.Attribute) and node.attr in MESSAGES


def reads_a_message(node):
    match node:
        case ast.Call(func=ast.Attribute(value=receiver, attr=method), args=arguments) if is_message(receiver):
            return method in PARSING and bool(arguments)
        case ast.Call(func=ast.Attribute(attr=name) | ast.Name(id=name), args=arguments):
            return name in MATCHING and any(map(is_message, arguments))
        case ast.Compare(ops=[ast.In() | ast.NotIn()], comparators=[whole]):
            return is_message(whole)
        case ast.Compare(left=left, comparators=[ast.JoinedStr()]):
            return is_message(left)
    return False


@pytest.mark.parametrize(
    "code", ['a.reason.startswith("x")', '"x" in a.summary', 're.search("x", a.detail)', 'a.part == f"{host}/GPUs"']
)
def test_each_way_of_reading_is_seen(code):
    assert any(map(reads_a_message, ast.walk(ast.parse(code))))


def test_only_the_listed_files_read_a_message():
    root = Path(hva.__file__).parent
    texts = {str(path.relative_to(root)): path.read_text() for path in root.rglob("*.py")}
    likely = (name for name, text in texts.items() if any(f".{word}" in text for word in MESSAGES))
    readers = {name for name in likely if any(map(reads_a_message, ast.walk(ast.parse(texts[name]))))}
    assert readers == ALLOWED.keys()
