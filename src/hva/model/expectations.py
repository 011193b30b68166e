"""What `--expect` may say of a host, and how a version that was seen is held against it."""

import re
from itertools import zip_longest
from typing import Literal, NamedTuple, get_args

Count = Literal["gpus", "nics", "rate"]
Versioned = Literal["driver", "cuda", "rocm", "fw", "vbios", "bios", "kernel", "nccl"]
Expectation = Literal[Count, Versioned]
COUNTS: tuple[str, ...] = get_args(Count)
VERSIONED: tuple[str, ...] = get_args(Versioned)
# A host may have cards of several models, so these take a version for each, joined by `|`.
OF_CARDS = ("fw", "vbios")
# How an AMD VBIOS starts. ROCm's release notes leave that out.
AMD_VBIOS = "113-"

_MOST = 10**6
# The fields of 5.14.0-427, after which a distribution adds what it likes.
_OF_A_RELEASE = 4
_VERSION = re.compile(r"(?=.*[0-9])[A-Za-z0-9][\w .+~:/()-]{0,99}", re.ASCII)
_NVIDIA_VBIOS = re.compile(r"[0-9a-f]{2}(\.[0-9a-f]{2}){4}", re.IGNORECASE)
# One field of a version, as its runs of digits and of letters: `4a` is (4, "a").
_Field = tuple[int | str, ...]


class Wanted(NamedTuple):
    version: str
    or_later: bool

    def __str__(self) -> str:
        return self.version + " or later" * self.or_later

    def is_met_by(self, seen: str) -> bool:
        """Compares the fields that it gives, so that 12.4.1 is a 12.4. A version of another form is never later."""
        order = _order(seen, self.version)
        return order == 0 or (self.or_later and order == 1)

    def is_of_the_line_of(self, seen: str) -> bool:
        """Tells whether the two have the same first field, which in some firmware names the chip or the board."""
        return _order(seen, "".join(_split(self.version)[:1])) == 0


def wanted_in(value: str) -> list[Wanted]:
    """Reads a version's entry in the setting `expect`."""
    return [Wanted(each.removeprefix(">=").strip(), each.startswith(">=")) for each in value.split("|")]


def checked(key: str, value: object) -> int | str:
    """Returns an entry of the setting `expect` in its one spelling: 8, `12.4` or `>=570.86`. Raises ValueError."""
    text = str(value).strip()
    if key in COUNTS:
        digits = text.removeprefix(">=").strip()
        if not (re.fullmatch(r"[0-9]{1,9}", digits) and 1 <= int(digits) <= _MOST):
            raise ValueError(f"{key} takes a whole number from 1 to {_MOST}, not {text[:40]!r}")
        return int(digits)
    if not isinstance(value, str):
        raise ValueError(f'{key} takes a version in quotes, such as "6.10" or ">=6.10"')
    wanted = wanted_in("|".join(each.strip() for each in text.split("|")))
    if wanted[1:] and key not in OF_CARDS:
        raise ValueError(f"{key} takes one version")
    for version, _ in wanted:
        if not _VERSION.fullmatch(version) or not (key in ("bios", "vbios") or _split(version)[0][0].isdigit()):
            raise ValueError(f"{version[:40]!r} is no version; give {key}=VERSION, or {key}>=VERSION for a minimum")
    return "|".join(">=" * each.or_later + each.version for each in wanted)


def is_nvidia_vbios(version: str) -> bool:
    return bool(_NVIDIA_VBIOS.fullmatch(version))


def _split(version: str) -> list[str]:
    fields = re.findall(r"[0-9a-z]+", version.lower().removeprefix(AMD_VBIOS))
    return [re.sub(r"^v(?=[0-9])", "", field) for field in fields]


def _fields(version: str, *, hexadecimal: bool) -> list[_Field]:
    return [
        (int(field, 16),)
        if hexadecimal and re.fullmatch(r"[0-9a-f]+", field)
        else tuple(int(run) if run.isdigit() else run for run in re.findall(r"[0-9]{1,99}|[a-z]+", field))
        for field in _split(version)
    ]


def _order(seen: str, wanted: str) -> int | None:
    """Returns 1 if `seen` is later, -1 if earlier, 0 if it starts with `wanted`, and None if they have no order."""
    ours, theirs = (_fields(each, hexadecimal=is_nvidia_vbios(seen)) for each in (seen, wanted))
    if not ours:
        return None
    for position, (one, other) in enumerate(zip_longest(ours[: len(theirs)], theirs, fillvalue=(0,))):
        if one == other:
            continue
        if isinstance(one[0], str) or isinstance(other[0], str):
            # 427.13.el9 is an update of 427.el9. But `U46` and `A47`, or `generic` and `aws`, are different lines.
            if isinstance(one[0], int) and _OF_A_RELEASE <= position < len(ours):
                return 1
            if one[0] != other[0]:
                return None
        return 1 if one > other else -1
    return 0
