"""Writes src/hva/gaps/declared.txt: the name of each function in the vendors' headers that `make toolchain` fetches."""

import re
import textwrap
from pathlib import Path

from hva.gaps.names import API_NAME, DECLARED_FILE, base_name, may_be_call

CACHE = Path(__file__).resolve().parent.parent / ".cache/toolchain"
# libfabric's names are in gaps/libfabric.py, since no package has its newest headers.
HEADERS = (
    "cuda1[23]/*.h",
    "hip[67]/hip/**/*.h",
    "hip[67]/hsa/*.h",
    "rocm/include/hsa/*.h",
    "rdma-core/include/infiniband/*.h",
    "rdma-core/include/rdma/rdma_*.h",
)
_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:[^"\\\n]|\\.)*"', re.DOTALL)
# A name before `(*` is the type that a function pointer returns.
_FUNCTION = re.compile(rf"\b({API_NAME})\s*\((?!\s*\w*\s*\*\s*\w*\s*\)\s*\()")
# A constant's value may start with a parenthesis. cuda.h also declares a few functions under an alias.
_CONSTANT = re.compile(r"#\s*define\s+\w+[ \t]+(?=\()")
_ALIAS = re.compile(r"#\s*define\s+cu[A-Z]\w+[ \t]+(cu[A-Z]\w+)")


def declared() -> list[str]:
    names: set[str] = set()
    for pattern in HEADERS:
        if not (files := list(CACHE.glob(pattern))):
            raise SystemExit(f"{CACHE / pattern} is missing; `make toolchain` fetches it")
        for file in files:
            code = _CONSTANT.sub(";", _COMMENT_OR_STRING.sub(" ", file.read_text(errors="replace")))
            names.update(_FUNCTION.findall(code), _ALIAS.findall(code))
    return sorted({base_name(name) for name in names if may_be_call(name)})


if __name__ == "__main__":
    DECLARED_FILE.write_text(textwrap.fill(" ".join(declared()), 120) + "\n")
