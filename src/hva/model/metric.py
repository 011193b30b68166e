"""A measured figure, and the receipt that says how it was got."""

import math
import re
from collections.abc import Sequence
from typing import Literal

from msgspec import Struct

from hva.model.units import format_size

# The GPUs of a collective: a host's, a host's through their NICs, or those of several hosts.
Span = Literal["host", "nics", "cluster"]
_DIGITS = 6
# Whether higher is better. A GB is 1e9 bytes. A product of integers is counted in TFLOP/s too.
OWN_UNITS = {"GB/s": True, "TFLOP/s": True, "us/op": False}
_RATE = re.compile(r".+/(s|sec)|[kmgt]?(bps|pps|iops|flops)", re.IGNORECASE)
_TIME = re.compile(r"([nuµμm]?(s|sec|secs)|seconds)(/op)?")


class Link(Struct, frozen=True, omit_defaults=True):
    """The narrowest link of a path, and the GB/s that it is built to carry."""

    name: str
    rate: float
    # The GB/s that one copy can be expected to use, where that is less.
    reach: float | None = None


class Receipt(Struct, frozen=True, kw_only=True, omit_defaults=True):
    timer: str = ""
    # The path that was timed, as read back from the driver or the hardware.
    path: str = ""
    # The operations that were made before the first sample, in each sample, and at once.
    warmup: int = 0
    operations: int = 1
    depth: int = 1
    link: Link | None = None
    # The method and the size are such that a healthy path fills its link.
    saturates: bool = False
    # The most us/op that the check itself allows a healthy device.
    ceiling: float | None = None
    # Metrics of one family and timer are each other's siblings, like the pairs of a peer matrix.
    family: str = ""
    # Set for a collective. Its figure is the whole group's, and only the group's first rank reports it.
    span: Span | None = None

    # Set for a site's figure, whose unit may be any.
    higher_is_better: bool | None = None
    # Each sample is another tool's summary of many operations, so a single one can be judged.
    summary: bool = False

    # The comparison that passed after the last sample.
    oracle: str = ""
    device: str = ""
    # Devices of one model are siblings.
    model: str = ""
    versions: dict[str, str] = {}
    # The CPUs that the measuring thread was kept on; its memory follows them.
    cpus: str = ""
    # A CPU device's threads were kept on the CPU of the thread that timed them.
    one_cpu: bool = False
    # The software that did the hardware's work, if any: then the figure has no physical rate.
    stand_in: str = ""
    # The median that was set aside, if the check was run twice because a figure fell short.
    other_median: float | None = None


class Metric(Struct, frozen=True, kw_only=True, omit_defaults=True):
    name: str
    # The bytes in one operation.
    size: int | None = None
    # Another suite's report may have other units than ours.
    unit: str
    median: float
    min: float
    max: float
    avg: float
    iters: int
    samples: tuple[float, ...] = ()
    # How many of the samples each pass took, in their order, if there were several passes.
    passes: tuple[int, ...] = ()
    # None for one that was read from the flat keys.
    receipt: Receipt | None = None

    @classmethod
    def of(
        cls, name: str, unit: str, samples: Sequence[float], size: int | None = None, receipt: Receipt | None = None
    ) -> "Metric":
        """Raises ValueError if a sample is no measurement, or there is none."""
        if not samples or not all(map(is_measurement, samples)):
            raise ValueError(f"{name} has " + ("a sample that is zero or no number" if samples else "no samples"))
        ordered, middle = sorted(samples), len(samples) // 2
        return cls(
            name=name,
            size=size,
            unit=unit,
            median=_rounded((ordered[middle] + ordered[~middle]) / 2),
            min=_rounded(ordered[0]),
            max=_rounded(ordered[-1]),
            avg=_rounded(math.fsum(samples) / len(samples)),
            iters=len(samples),
            samples=tuple(map(_rounded, samples)),
            receipt=receipt,
        )

    @property
    def size_label(self) -> str:
        """Returns the size as keys spell it, such as `64KiB`; empty if the metric has none."""
        return "" if self.size is None else format_size(self.size, "")

    @property
    def label(self) -> str:
        return f"{self.name}.{self.size_label}" if self.size_label else self.name

    @property
    def higher_is_better(self) -> bool | None:
        """Tells whether a higher value is better; None for an unknown unit."""
        told = self.receipt.higher_is_better if self.receipt else None
        return OWN_UNITS.get(self.unit) if told is None else told


def higher_is_better(unit: str) -> bool | None:
    """Returns True for a rate, False for a time, and None for any other unit."""
    return True if _RATE.fullmatch(unit) else False if _TIME.fullmatch(unit) else None


def is_measurement(value: float) -> bool:
    return math.isfinite(value) and value > 0


def _rounded(value: float) -> float:
    return float(f"{value:.{_DIGITS}g}")
