"""Takes a check's measurements, and keeps those that an oracle has vouched for."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from msgspec.structs import replace

from hva.drivers.call_hooks import CALL_HOOKS
from hva.drivers.stopwatch import Stopwatch
from hva.kit.outcomes import WITNESSES
from hva.kit.provenance import describe_devices, move_near_devices
from hva.kit.trial import Fixture, Trial
from hva.machine.files import Root
from hva.model.metric import Metric, Receipt, Unit

_FEWEST_SAMPLES = 3
_WARMUP = 2
_SAMPLE_S = 0.02


def operations_in_a_sample(seconds_each: float, most: int) -> int:
    """Enough to hide the timer's own cost, and on a slow device few enough to leave time for several samples."""
    return max(1, min(most, round(_SAMPLE_S / seconds_each))) if seconds_each > 0 else most


@dataclass
class _Series:
    unit: Unit
    receipt: Receipt
    samples: list[float] = field(default_factory=list)
    # Empty until a comparison has passed after the last sample.
    oracle: str = ""


class Meter(Fixture):
    """Under `--kind func` it does nothing. Ask for it after the devices, so that it can move to their CPUs.

    A figure counts once an oracle has passed after its last sample: the `expect` of a buffer or a region,
    `expect_equal`, or `verified`. So measure first, then compare. A check that doesn't pass reports no figure.
    """

    measures = True

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        # The same on every rank, so what the ranks say to each other may depend on it.
        self.on = trial.settings.measuring
        self._series: dict[tuple[str, int | None], _Series] = {}
        self._refused = False
        if self.on:
            self._cpus = move_near_devices(trial, Root())
            WITNESSES.append(self.verified)
            trial.defer(self._deliver)
        if trial.busy:
            self.withhold(trial.busy)

    @property
    def wanted(self) -> bool:
        """Whether this rank's figures would be reported."""
        return self.on and not self._refused

    def withhold(self, reason: str) -> None:
        """No figure of this run of the check is reported, taken or still to come. The reason is."""
        if self.wanted:
            self._refused = True
            self.trial.withheld.append(reason)

    def rounds(self, name: str, *ops: str, size: int | None = None) -> Iterator[int]:
        """A loop on one rank whose every turn is timed as by `once`, after a warm-up. It has no turn under `func`."""
        if self.wanted:
            yield from range(_WARMUP)
        for number in self.samples():
            with self.once(name, *ops, size=size, warmup=_WARMUP):
                yield _WARMUP + number

    @contextmanager
    def once(self, name: str, *ops: str, size: int | None = None, warmup: int = 0) -> Iterator[None]:
        """Adds a sample in us/op: the block's time inside the table's operations `ops`, or with none, all its time."""
        if not self.wanted:
            yield
            return
        if ops:
            with Stopwatch(ops).running() as stopwatch:
                yield
            seconds, timer, path = stopwatch.seconds, "the host's clock, in C around each call", stopwatch.symbols
        else:
            earlier, CALL_HOOKS.calls = CALL_HOOKS.calls, set()
            started = time.perf_counter()
            try:
                yield
            finally:
                seconds, path = time.perf_counter() - started, ", ".join(sorted(CALL_HOOKS.calls))
                CALL_HOOKS.calls |= earlier
            timer = "the host's clock, in Python"
        self.record(name, "us/op", [seconds * 1e6], Receipt(timer=timer, path=path, warmup=warmup), size)

    def samples(self) -> Iterator[int]:
        """Counts as many samples as the settings allow and their time holds. None under `func`."""
        config, started = self.trial.settings.config, time.monotonic()
        for number in range(config.perf_samples if self.wanted else 0):
            if number >= _FEWEST_SAMPLES and time.monotonic() - started > config.perf_time_s:
                return
            yield number

    def record(
        self, name: str, unit: Unit, samples: Sequence[float], receipt: Receipt, size: int | None = None
    ) -> None:
        """Adds samples from a timer of the caller's own."""
        if self.wanted:
            series = self._series.setdefault((name, size), _Series(unit, receipt))
            series.samples += samples
            series.oracle = ""

    def record_rates(self, name: str, moved: int, seconds: Sequence[float], receipt: Receipt, size: int) -> None:
        """As `record`, from the seconds that moving `moved` bytes took in each sample."""
        self.record(name, "GB/s", [moved / each / 1e9 if each else 0.0 for each in seconds], receipt, size)

    def verified(self, oracle: str) -> None:
        """Vouches for the samples so far, by a comparison that the kit didn't see: an `assert`, or the other rank's."""
        for series in self._series.values():
            series.oracle = series.oracle or oracle

    def _deliver(self) -> None:
        WITNESSES.remove(self.verified)
        devices = describe_devices(self.trial)
        for (name, size), series in self._series.items() if self.wanted else ():
            try:
                if not series.oracle:
                    raise ValueError(f"no comparison passed after {name} was measured")
                receipt = replace(series.receipt, oracle=series.oracle, cpus=self._cpus, **devices)
                receipt = replace(receipt, device=series.receipt.device or receipt.device)
                self.trial.metrics.append(Metric.of(name, series.unit, series.samples, size, receipt))
            except ValueError as error:
                self.trial.withheld.append(str(error))
