"""Sees a driver's call behind a library's own name for it: a prefix, a suffix, or a macro that pastes it together."""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass

from hva.gaps.names import API_NAME, base_name, may_be_call

# `Cu`, `Hip` and `Ibv` are how the calls read inside a name in camel case.
INNER_NAME = rf"(?:{API_NAME}|(?:Cu|Cuda|Hip|[Ii]bv)[A-Z]\w*)"
_STARTS = re.compile(rf"(?=({INNER_NAME}))", re.ASCII)
# NCCL keeps a pointer to each verbs function under a name such as `ibv_internal_reg_mr`.
_INTERNAL = re.compile(r"^(ibv|mlx5dv)_internal_")
_SUFFIX = re.compile(r"_?(?:[Ff]n|[Ff]unc|[Pp]tr|[Ww]rap|[Ww]rapper|[Ii]mpl|[Rr]eal|[Dd]yn|[Ll]azy|_p|_)$")
_CAMEL_VERB = re.compile(r"[Ii]bv[A-Z]")
_LONGEST_NAME = 200

# The head of a call's name that a macro joins to a parameter: `ibv_##name`, or `"ibv_" #name` for dlsym.
_PASTES = re.compile(
    r"(?<![A-Za-z0-9])(?P<head>(?:cu|cuda|hip)(?:[A-Z]\w{0,80})?|(?:hsa|ibv|rdma|mlx5dv|efadv|fi)_\w{0,80})"
    r'[ \t]*(?:#|"[ \t]*)#[ \t]*(?P<parameter>\w+)',
    re.ASCII,
)
# The same head in a string that is completed as the program runs: `"ibv_%s"`, `f"cu{name}"` or `"cu" + name`.
_COMPLETED = re.compile(r'"(?:cu|cuda|hip|(?:hsa|ibv|rdma|mlx5dv|efadv|fi)_)(?:%s"|\{\w*\}"|"\)?\s*\+)')
_LOOKS_UP = ("dlsym", "dlvsym", "getattr", "GetProcAddress", "EntryPoint")
_DEFINE = re.compile(r"#[ \t]*define[ \t]+(\w+)\(([^()#]*)\)((?:[^\n\\]|\\\r?.)*)", re.DOTALL | re.ASCII)


@dataclass(frozen=True)
class Wrapped:
    call: str
    # Whether the identifier is the driver's own, with nothing added but a version.
    plain: bool
    # Whether a library may well have chosen the name for something else, as with `rdma_connect` in `our_rdma_connect`.
    doubtful: bool = False


def unwrap(identifier: str, existing: Collection[str]) -> Wrapped | None:
    """Returns the call that an identifier stands for. One that is not among `existing` only looks like a call."""
    lookalike = None
    for start in _STARTS.finditer(identifier[:_LONGEST_NAME]):
        prefix, rest = identifier[: start.start()], start[1]
        glued = prefix[-1:].isalnum() or rest[0].isupper()
        if _CAMEL_VERB.match(rest):
            rest, glued = re.sub(r"\B(?=[A-Z])", "_", rest).lower(), True
        ordinary_word = rest.startswith(("rdma_", "fi_"))
        if glued and ordinary_word:
            continue
        doubtful = glued or (ordinary_word and prefix not in ("", "wrap_", "pfn_"))
        name = base_name(_INTERNAL.sub(r"\1_", rest[0].lower() + rest[1:]))
        if name in existing:
            return Wrapped(name, name == base_name(identifier), doubtful)
        if (shorter := base_name(_SUFFIX.sub("", name))) in existing:
            return Wrapped(shorter, plain=False, doubtful=doubtful or ordinary_word)
        if not doubtful and may_be_call(name):
            lookalike = lookalike or Wrapped(name, name == base_name(identifier))
    return lookalike


@dataclass(frozen=True)
class PastingMacro:
    name: str
    head: str
    # Which of its arguments follows the head.
    position: int

    def calls_in(self, text: str) -> Iterator[tuple[str, int]]:
        """Yields the name that each use makes, and its offset."""
        earlier = r"(?:[^,()]|\([^()]{0,200}\)){0,200}," * self.position
        for use in re.finditer(rf"\b{self.name}\s*\({earlier}\s*(\w+)", text):
            yield base_name(_INTERNAL.sub(r"\1_", self.head + use[1])), use.start()


def pasting_macros(text: str) -> Iterator[PastingMacro]:
    """Yields each macro that makes a call's name from an argument."""
    for define in _DEFINE.finditer(text):
        parameters = re.findall(r"\w+", define[2])
        for paste in _PASTES.finditer(define[3]):
            if paste["parameter"] in parameters:
                yield PastingMacro(define[1], paste["head"], parameters.index(paste["parameter"]))


def lines_that_build_names(text: str) -> list[int]:
    """Returns the lines in which a call's name seems to be put together for a lookup."""
    heads = _COMPLETED.finditer(text) if any(word in text for word in _LOOKS_UP) else ()
    return [text.count("\n", 0, head.start()) + 1 for head in heads]
