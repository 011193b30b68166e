"""The `when` column of a policy."""

import operator
import re
from dataclasses import dataclass
from itertools import zip_longest

from hva.model.environment import Environment
from hva.placement.environment import NIC_KEYS

_OPERATORS = {
    ">=": operator.ge,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
    ">": operator.gt,
    "<": operator.lt,
}
_COMPARISON = re.compile(r"(rocm|cuda|driver|fw|gpu)\s*([<>=!]=|[<>])\s*(\d[\w.+-]{0,63})", re.ASCII | re.IGNORECASE)
_APPLIES = re.compile(r"(!?)\s*applies", re.IGNORECASE)
_NIC = re.compile(r"nic\s*([=!]=)\s*(\w{1,64})", re.ASCII | re.IGNORECASE)
_SYMBOL = re.compile(r"(!?)\s*sym\s*:\s*([\w.+-]{1,200})", re.ASCII | re.IGNORECASE)


@dataclass(frozen=True)
class Term:
    """One term. `subject` is a version's name, `gpu`, `nic`, `sym` or `applies`; `!=` negates the last three."""

    subject: str
    operator: str = "=="
    value: str = ""

    def holds(self, environment: Environment, applies: bool) -> bool:
        if self.subject == "applies":
            return applies == (self.operator == "==")
        if self.subject == "sym":
            return environment.symbols.get(self.value, False) == (self.operator == "==")
        if self.subject == "nic":
            return (environment.vendor == self.value) == (self.operator == "==")
        actual = version_of(self.subject, environment)
        return actual is not None and bool(_OPERATORS[self.operator](compare_versions(actual, self.value), 0))

    def is_unknown(self, environment: Environment) -> bool:
        return self.subject not in ("applies", "sym", "nic") and version_of(self.subject, environment) is None

    def is_unreadable(self, environment: Environment) -> bool:
        """Tells whether the device or runtime is there, and only its version is unknown."""
        there = {
            "rocm": environment.gpu_vendor == "amd" or environment.rocm_path,
            "cuda": environment.gpu_vendor == "nvidia",
            "driver": environment.gpu_count,
            "fw": environment.rdma_devices,
        }
        return self.is_unknown(environment) and bool(there[self.subject])


def parse_when(text: str) -> tuple[Term, ...]:
    """Parses a `when` cell. Raises ValueError."""
    return tuple(_parse_term(" ".join(term.split())) for term in text.split(";") if term.strip())


def _parse_term(text: str) -> Term:
    if match := _APPLIES.fullmatch(text):
        return Term("applies", "!=" if match[1] else "==")
    if match := _SYMBOL.fullmatch(text):
        return Term("sym", "!=" if match[1] else "==", match[2])
    if (match := _NIC.fullmatch(text)) and match[2].lower() in NIC_KEYS:
        return Term("nic", match[1], match[2].lower())
    match = _COMPARISON.fullmatch(text)
    if match and (match[1].lower() != "gpu" or match[3].isdigit()):
        return Term(match[1].lower(), match[2], match[3])
    raise ValueError(
        f"the `when` term {text[:80]!r} is none of: rocm, cuda, driver, fw or gpu with >= <= > < == != and a number; "
        f"nic with == != and one of {', '.join(NIC_KEYS)}; sym:NAME; !sym:NAME; applies; !applies"
    )


def version_of(subject: str, environment: Environment) -> str | None:
    version = {
        "rocm": environment.rocm_version,
        "cuda": environment.cuda_version,
        "driver": environment.driver_version,
        "fw": environment.rdma_devices[0].fw_ver if environment.rdma_devices else None,
        "gpu": str(environment.gpu_count),
    }[subject]
    return version if version and "0" <= version[0] <= "9" else None


def facts_for_when(environment: Environment) -> tuple[object, ...]:
    """Returns all that a term can ask about. Ranks that agree on it get the same rows."""
    versions = (version_of(subject, environment) for subject in ("rocm", "cuda", "driver", "fw", "gpu"))
    there = environment.gpu_vendor, bool(environment.rocm_path), bool(environment.rdma_devices)
    return *versions, *there, environment.vendor, *environment.symbols.items()


def compare_versions(one: str, other: str) -> int:
    """Returns a number below, at or above 0. Each part counts by its leading digits, a missing one as 0: 7.12 > 7.2."""
    pairs = zip_longest(_numbers(one), _numbers(other), fillvalue=0)
    return next((left - right for left, right in pairs if left != right), 0)


def _numbers(version: str) -> list[int]:
    return [int(re.split(r"[^0-9]", part)[0][:64] or 0) for part in version.split(".")]
