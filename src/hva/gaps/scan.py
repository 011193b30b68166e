"""Finds the driver calls in a source tree, a source file or a shared library."""

import mmap
import os
import re
import string
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

from hva.files.storage import decode_text, read_input, valid_utf8
from hva.gaps.libfabric import DELETERS, EFA_TABLES
from hva.gaps.names import API_NAME, base_name, declared, exercised_as, kind_of
from hva.gaps.unscanned import libraries_used
from hva.gaps.wrappers import INNER_NAME, PastingMacro, Wrapped, lines_that_build_names, pasting_macros, unwrap
from hva.model.errors import UsageError
from hva.model.units import MiB

_COMPARISON = re.compile(r"\b(CUDA(?:RT)?_VERSION|HIP_VERSION|ROCM_VERSION)\s*(>=|<=|>|<)\s*(\d{4,9})\b")
_OPPOSITE = {">=": "<", "<": ">=", ">": "<=", "<=": ">"}

_NAME = rf"(?P<name>{INNER_NAME})|[\"'](?P<quoted>{API_NAME})[\"']"
_STRING = r'"(?:[^"\\\n]|\\.)*"'
# What the inline functions of verbs call, and some libraries call themselves.
_VERBS_OPS = ("post_send", "post_recv", "post_srq_recv", "poll_cq", "req_notify_cq")
_C_TOKENS = re.compile(
    r"(?=[/\"'#RCHIchirmebfo])(?:"  # Lets the search pass quickly over all else.
    rf'{_NAME}|//(?:[^\n\\]|\\.)*|/\*.*?(?:\*/|\Z)|R"(?P<fence>\w*)\(.*?\)(?P=fence)"|{_STRING}'
    r"|'(?:[^'\\\n]|\\[^\n][^'\n]{0,8})'"
    r"|#[ \t]*(?P<directive>if|elif|else|endif)(?=(?P<condition>(?:[^\n\\/]|\\.)*))"
    rf"|ops_?(?:->|\.)(?P<member>{'|'.join([*EFA_TABLES, *_VERBS_OPS])})(?=\s*\())",
    re.DOTALL | re.ASCII,
)
_PYTHON_TOKENS = re.compile(
    rf"#[^\n]*|(?P<quotes>'''|\"\"\").*?(?P=quotes)|{_NAME}|{_STRING}|'(?:[^'\\\n]|\\.)*'", re.DOTALL | re.ASCII
)
_ANY_NAME = re.compile(rf"{INNER_NAME}|ops(?:->|\.)", re.ASCII)
_PASTING = re.compile(r'#(?:#|(?<="#)|(?<=" #))')
_OPENING = re.compile(r"\s*\(")
_BODY = re.compile(r"\s*\([^;{}]{0,2000}\)\s*(?:const\s*)?\{")
# The text just before a name: a word that may be a type, a member access, or a macro that takes a function.
_WORD_BEFORE = re.compile(r"\b(\w+)(?:[ \t]+|[ \t]*\*+[ \t]*)$")
_KEYWORD = re.compile(
    "and|assert|await|case|co_await|co_return|defer|do|elif|else|for|from|go|if|in|is|match|not|or|raise|range|return"
    "|switch|throw|while|with|yield"
)
_MACRO_BEFORE = re.compile(r"\bdefine[ \t]+\w+[ \t]+$")
_QUALIFIER = re.compile(r"\b\w+::$")
_CLASS_BEFORE = re.compile(r"\bclass[ \t]+$")
_TYPE_BEFORE = re.compile(r"(?:\b(?:struct|enum|union|new)[ \t]+|[\w*](?<!return)[ \t]*\([ \t]*\*[ \t]*)$")
_IN_MACRO = re.compile(r"\b[A-Z][A-Z0-9_]+\((?:[^();]*,)?\s*$")
_LOOKUP = re.compile(r"(?i:sym|load|proc|entry|resolve|lookup|getattr|import|bind|func)[^;]*$")
_IDENTIFIER = string.ascii_letters + string.digits + "_"

_SOURCE = re.compile(r".*\.(c|cc|cpp|cxx|cu|cuh|h|hh|hpp|hxx|hip|inc|inl|ipp|go|rs|py|pyx|pxd)(\.in)?", re.IGNORECASE)
_LIBRARY = re.compile(r".*\.so(\.\d+)*")
_LARGEST_SOURCE = 64 * MiB
# A name that a library imports, or looks up with dlsym, is a string of its own in the file.
_STRING_IN_BINARY = re.compile(rb"\0((?!_Z)[A-Za-z_]\w{4,120})(?=\0|@)")


class VersionGuards:
    def __init__(self) -> None:
        # The terms of each open `#if`: those of the present branch, and those that will hold in each later one.
        self._open: list[tuple[list[str], list[str]]] = []

    @property
    def terms(self) -> frozenset[str]:
        """Returns the open conditions, as `when` terms of a policy."""
        return frozenset(term for present, _ in self._open for term in present)

    def follow(self, directive: str, condition: str) -> None:
        earlier = self._open.pop()[1] if self._open and directive.startswith(("el", "endif")) else []
        if directive == "endif":
            return
        # Alternatives and negations promise nothing of any one version.
        comparisons = [] if re.search(r"\|\||!\s*\(", condition) else _COMPARISON.findall(condition)
        alone = len(comparisons) == 1 and "&&" not in condition
        otherwise = [_term(macro, _OPPOSITE[operator], number) for macro, operator, number in comparisons if alone]
        self._open.append(([*earlier, *(_term(*each) for each in comparisons)], [*earlier, *otherwise]))


def _term(macro: str, operator: str, digits: str) -> str:
    number = int(digits)
    if macro == "HIP_VERSION":
        return f"rocm{operator}{number // 10_000_000}.{number // 100_000 % 100}"
    if macro == "ROCM_VERSION":
        return f"rocm{operator}{number // 10_000}.{number // 100 % 100}" + (f".{number % 100}" if number % 100 else "")
    return f"cuda{operator}{number // 1000}.{number % 1000 // 10}"


@dataclass(frozen=True)
class CallSite:
    name: str
    path: str
    # 0 in a binary.
    line: int = 0
    # The `when` terms that the `#if` lines around it amount to.
    guards: frozenset[str] = frozenset()


class Scan(NamedTuple):
    sites: list[CallSite]
    # A note on each thing that was left out.
    notes: list[str]
    # The other libraries that the source uses.
    unscanned: list[str]


class _Use(NamedTuple):
    site: CallSite
    identifier: str = ""
    # False where a function is looked up, or handed to a macro or a table. That counts if it has no plainer call.
    is_call: bool = True


@dataclass
class _Found:
    existing: frozenset[str]
    unwrap: Callable[[str], Wrapped | None]
    uses: list[_Use] = field(default_factory=list)
    # The identifiers that the source itself defines, which so may be no driver's.
    defined: set[str] = field(default_factory=set)
    quoted: set[str] = field(default_factory=set)
    macros: dict[PastingMacro, str] = field(default_factory=dict)
    # The places where a name is put together as the program runs.
    built: list[str] = field(default_factory=list)
    libraries: set[str] = field(default_factory=set)
    unread: list[str] = field(default_factory=list)


def _scan_source(text: str, path: str, found: _Found) -> None:
    found.libraries.update(libraries_used(text, found.libraries))
    found.built += [f"{path}:{line}" for line in lines_that_build_names(text)]
    if _PASTING.search(text):
        found.macros.update(dict.fromkeys(pasting_macros(text), path))
    if not _ANY_NAME.search(text):
        return
    python = path.endswith((".py", ".pyx", ".pxd"))
    guards, line, counted = VersionGuards(), 1, 0
    for token in (_PYTHON_TOKENS if python else _C_TOKENS).finditer(text):
        if token.lastgroup == "condition":
            guards.follow(token["directive"], token["condition"])
        elif token.lastgroup in ("name", "quoted", "member") and (seen := _read(token, text, found, python)):
            role, identifier, name = seen
            if role == "definition":
                found.defined.add(identifier)
            elif role == "text":
                found.quoted.add(name)
            elif role:
                line, counted = line + text.count("\n", counted, token.start()), token.start()
                found.uses.append(_Use(CallSite(name, path, line, guards.terms), identifier, role == "call"))


def _read(token: re.Match[str], text: str, found: _Found, python: bool) -> tuple[str | None, str, str] | None:
    """Returns a token's role, its whole identifier, and the call that it stands for."""
    start, end = token.span()
    before = text[max(start - 160, 0) : start]
    if token.lastgroup == "member":
        if (member := token["member"]) in _VERBS_OPS:
            return ("call", "", f"ibv_{member}") if "ibv_" in text else None
        return ("call", "", f"{EFA_TABLES[member]}.{member}") if "fi_efa_" in text else None
    if token.lastgroup == "quoted":
        name = base_name(token["quoted"])
        return ("reference" if _LOOKUP.search(before) else "text", "", name) if name in found.existing else None
    prefix = before[len(before.rstrip(_IDENTIFIER)) :]
    identifier, before = prefix + token["name"], before.removesuffix(prefix)
    if not (wrapped := found.unwrap(identifier)):
        return None
    if _OPENING.match(text, end):
        return _role(before, text, end, python), identifier, wrapped.call
    if _CLASS_BEFORE.search(before):
        return "definition", identifier, wrapped.call
    if identifier in DELETERS:
        return "call", identifier, wrapped.call
    doubtful = wrapped.doubtful and not (before.endswith("(*") and text.startswith(")(", end))
    if wrapped.call not in found.existing or doubtful or _TYPE_BEFORE.search(before):
        return None
    # Variables are named `fi_domain` and `rdma_listen` too.
    variable = identifier.startswith(("fi_", "rdma_")) and not (
        _IN_MACRO.search(before) and text[end : end + 1] in ",)"
    )
    return None if variable else ("reference", identifier, wrapped.call)


def _role(before: str, text: str, end: int, python: bool) -> str | None:
    """Tells what a name before a parenthesis is: a call, a definition, or neither."""
    if before.endswith("::"):
        before = _QUALIFIER.sub("", before)
    word = _WORD_BEFORE.search(before[-80:]) if before.endswith((" ", "\t", "*")) else None
    if word is None or _KEYWORD.fullmatch(word[1]) or _MACRO_BEFORE.search(before):
        return "call"
    # After a type it is a prototype, or a definition.
    defines = word[1] in ("define", "def", "fn", "func", "class") or (not python and _BODY.match(text, end))
    stands_in = "weak" in before  # A stub for a call that older libraries lack.
    return "definition" if defines and not stands_in else None


def scan(path: str, known: Collection[str]) -> Scan:
    """Finds the call sites. `known` has calls that exist, whether or not the headers that hva lists have them."""
    root, existing = Path(path), declared().union(known)
    found = _Found(existing, cache(partial(unwrap, existing=existing)))
    shown = {root: root.name}
    if root.is_dir():
        shown = {file: str(file.relative_to(root)) for file in _files_under(root, found.unread)}
    sources = {file: name for file, name in shown.items() if file == root or _SOURCE.fullmatch(file.name)}
    for file, name in sources.items():
        _scan_file(file, name, found, _scan_source)
    notes = _expand_macros(sources, found)
    # A tree's own build products would only repeat its sources, less exactly.
    for file in [] if found.uses else [file for file in shown if file != root and _LIBRARY.fullmatch(file.name)]:
        _scan_file(file, shown[file], found, _scan_source)

    own = {identifier for identifier in found.defined if _is_own(identifier, found, known)}
    uses = [use for use in found.uses if use.identifier not in own]
    called = {use.site.name for use in uses if use.is_call}
    sites = [use.site for use in uses if use.is_call or use.site.name not in called]
    counted = {site.name for site in sites}
    notes = [*(f"left out {cause}" for cause in dict.fromkeys(found.unread)), *notes]
    if lost := {each for site, each, _ in found.uses if site.name not in counted and site.name in existing}:
        notes.append(f"left out, as the source defines them itself: {', '.join(sorted(lost))}")
    if quoted := found.quoted - counted:
        notes.append(f"left out, as only a string names them: {', '.join(sorted(quoted))}")
    if found.built:
        notes.append(f"left out any call whose name is put together as the program runs: {', '.join(found.built)}")
    if any(kind_of(site.name) == "ofi" and not site.line for site in sites):
        notes.append("most of libfabric's calls are inline, and don't show in a shared library; scan its source")
    return Scan(sites, notes, sorted(found.libraries, key=str.lower))


def _is_own(identifier: str, found: _Found, known: Collection[str]) -> bool:
    """Tells whether a function that the source defines is neither a wrapper nor a copy of a driver's inline one."""
    wrapped = found.unwrap(identifier)
    if wrapped is None or wrapped.doubtful or wrapped.call not in found.existing:
        return True
    return wrapped.plain and identifier.startswith(("fi_", "rdma_")) and exercised_as(wrapped.call) not in known


def _expand_macros(sources: dict[Path, str], found: _Found) -> list[str]:
    """Counts the calls whose names a macro pastes together, and returns a note on the macros that gave none."""
    unresolved = dict(found.macros)

    def expand(text: str, path: str, _: _Found) -> None:
        code = _C_TOKENS.sub(_without_comment, text) if any(macro.name in text for macro in found.macros) else ""
        for macro in found.macros:
            line, counted = 1, 0
            for name, offset in macro.calls_in(code):
                line, counted = line + code.count("\n", counted, offset), offset
                if name in found.existing:
                    found.uses.append(_Use(CallSite(name, path, line)))
                    unresolved.pop(macro, None)

    for file, name in sources.items() if found.macros else ():
        _scan_file(file, name, found, expand)
    macros = sorted({f"{macro.name} ({path})" for macro, path in unresolved.items()})
    return [f"left out any call whose name these macros paste together: {', '.join(macros)}"] if macros else []


def _without_comment(token: re.Match[str]) -> str:
    return "\n" * token[0].count("\n") if token[0].startswith("/") else token[0]


def _files_under(root: Path, unread: list[str]) -> Iterator[Path]:
    """Yields each regular file once, through links too."""
    seen: set[str] = set()

    def is_new(entry: Path) -> bool:
        real = os.path.realpath(entry)
        new = real not in seen
        seen.add(real)
        return new

    is_new(root)
    for folder, folders, names in os.walk(root, onerror=lambda error: unread.append(str(error)), followlinks=True):
        folders[:] = [name for name in sorted(folders) if name != ".git" and is_new(Path(folder, name))]
        files = (Path(folder, name) for name in sorted(names))
        yield from (file for file in files if os.path.isfile(file) and is_new(file))  # noqa: PTH113 - never raises


def _scan_file(file: Path, shown: str, found: _Found, scan_text: Callable[[str, str, _Found], None]) -> None:
    shown = valid_utf8(shown)
    try:
        with file.open("rb") as stream:
            if stream.read(4) == b"\x7fELF":
                with mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ) as image:
                    _scan_binary({name.decode() for name in _STRING_IN_BINARY.findall(image)}, shown, found)
                return
        scan_text(decode_text(read_input(str(file), "source file", _LARGEST_SOURCE), shown), shown, found)
    except OSError as error:
        found.unread.append(f"{shown}: {error.strerror}")
    except UsageError as error:
        found.unread.append(str(error))


def _scan_binary(strings: set[str], shown: str, found: _Found) -> None:
    found.libraries.update(libraries_used("\0".join(["", *strings, ""]), found.libraries))
    wrapped = (found.unwrap(each) for each in strings if _ANY_NAME.search(each))
    names = {each.call for each in wrapped if each and not each.doubtful}
    # libfabric's types are named like its calls.
    calls = sorted(name for name in names if name in found.existing or kind_of(name) != "ofi")
    found.uses += [_Use(CallSite(name, shown)) for name in calls]
