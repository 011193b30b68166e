"""The machine that the test double poses as, and how it misbehaves. docs/dev/simulator.md lists the words."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from hva.drivers.errors import LibraryError

VARIABLE = "HVA_SIM_COLLECTIVE"

Fault = Literal["spoil", "hang", "slow"]

_FLAGS = ("ib", "plugin", "no-p2p", "no-gdr", "flood")
_LAYERS = ("p2p", "shm", "nvls", "gdr", "plugin")
_WITH_VALUES = re.compile(
    rf"(spoil|hang|slow)(=({'|'.join(_LAYERS)})|-host=\S+)|version=[0-9]\.[0-9]{{1,2}}\.[0-9]{{1,2}}"
)


@dataclass(frozen=True)
class Words:
    given: tuple[str, ...]

    @classmethod
    def parse(cls, text: str, calls: Collection[str]) -> "Words":
        """Reads the variable's value. Raises LibraryError."""
        given = tuple(word for word in text.split(",") if word)
        crashes = [f"crash={call}" for call in calls]
        for word in given:
            if word not in (*_FLAGS, *crashes) and not _WITH_VALUES.fullmatch(word):
                raise LibraryError(
                    f"{VARIABLE} has {word!r}; it takes {', '.join(_FLAGS)}, version=X.Y.Z, crash=CALL (such as "
                    f"ncclAllReduce), spoil-host=HOST, hang-host=HOST, slow-host=HOST, "
                    f"and spoil=, hang= or slow= with one of {', '.join(_LAYERS)}"
                )
        return cls(given)

    def __contains__(self, word: str) -> bool:
        return word in self.given

    def version(self) -> tuple[int, ...] | None:
        texts = [word.removeprefix("version=") for word in self.given if word.startswith("version=")]
        return tuple(map(int, texts[-1].split("."))) if texts else None

    def has_plugin(self) -> bool:
        return "plugin" in self or self._breaks("plugin")

    def has_nics(self) -> bool:
        return "ib" in self or self.has_plugin() or self._breaks("gdr")

    def strikes(self, fault: Fault, host: str, layers: Collection[str]) -> bool:
        """Tells whether the fault hits what this host sends through these layers."""
        return f"{fault}-host={host}" in self or any(f"{fault}={layer}" in self for layer in layers)

    def _breaks(self, layer: str) -> bool:
        return any(f"{fault}={layer}" in self for fault in ("spoil", "hang", "slow"))
