"""Takes a check's measurements, keeps those that a comparison has verified, and records where they come from."""

import os
import re
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from msgspec.structs import replace

from hva.drivers.call_hooks import CALL_HOOKS
from hva.drivers.stopwatch import Stopwatch
from hva.kit.binding import explains_arguments
from hva.kit.check import REGISTRY
from hva.kit.figures import USAGE, direction_of, samples_of, validate_labels, validated
from hva.kit.outcomes import WITNESSES
from hva.kit.trial import Fixture, Trial
from hva.machine.files import Root
from hva.model.metric import Metric, Receipt
from hva.model.topology import PciGpu, RdmaNic
from hva.placement.fabric import NicPort

# A device, its fixture, a GPU's ordinal, or a name.
Measured = Fixture | PciGpu | RdmaNic | NicPort | int | str

FEWEST_SAMPLES = 3
_WARMUP = 2
_SAMPLE_S = 0.02
_NO_ORACLE = "none that hva saw; the check passed"


def operations_in_a_sample(seconds_each: float, most: int) -> int:
    """Returns enough operations to hide the timer's cost, yet few enough for several samples on a slow device."""
    return max(1, min(most, round(_SAMPLE_S / seconds_each))) if seconds_each > 0 else most


@dataclass
class _Series:
    unit: str
    receipt: Receipt
    samples: list[float] = field(default_factory=list)
    # Empty until a comparison has passed after the last sample.
    oracle: str = ""


class Meter(Fixture):
    """The fixture that takes measurements. Under `--kind func` it does nothing.

    Ask for it after the devices, so that it can move to their CPUs.

    A figure counts once an oracle has passed after its last sample: the `expect` of a buffer or a region,
    `expect_equal`, or `verified`. So measure first, then compare. A check that doesn't pass reports no figure.
    What a site's check gives to `record` needs no oracle, because hva sees none of another tool's data.
    """

    measures = True

    def __init__(self, trial: Trial) -> None:
        super().__init__(trial)
        # The same on every rank, so what the ranks say to each other may depend on it.
        self.on = trial.settings.measuring
        self._series: dict[tuple[str, int | None, str], _Series] = {}
        self._refused = False
        self._of_the_site = trial.check_id in REGISTRY and REGISTRY[trial.check_id].spec.of_the_site
        if self.on:
            self._cpus = move_near_devices(trial, Root())
            WITNESSES.append(self.verified)
            trial.defer(self._deliver)
        if trial.busy:
            self.withhold(trial.busy)

    @property
    def wanted(self) -> bool:
        """Returns whether this rank's figures would be reported."""
        return self.on and not self._refused

    def withhold(self, reason: str) -> None:
        """Reports the reason in place of all figures of this run of the check, taken or still to come."""
        if self.wanted:
            self._refused = True
            self.trial.withheld.append(reason)

    def rounds(self, name: str, *ops: str, size: int | None = None) -> Iterator[int]:
        """Yields warm-up turns, and then turns that are each timed as by `once`. Yields none under `func`."""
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
        self._add(name, "us/op", [seconds * 1e6], Receipt(timer=timer, path=path, warmup=warmup), size)

    def samples(self) -> Iterator[int]:
        """Counts as many samples as the settings allow and their time holds. None under `func`."""
        config, started = self.trial.settings.config, time.monotonic()
        for number in range(config.perf_samples if self.wanted else 0):
            if number >= FEWEST_SAMPLES and time.monotonic() - started > config.perf_time_s:
                return
            yield number

    @explains_arguments(USAGE)
    def record(
        self,
        name: str,
        unit: str,
        samples: float | Sequence[float],
        receipt: Receipt | None = None,
        size: int | None = None,
        *,
        device: Measured | None = None,
        better: Literal["higher", "lower"] | None = None,
    ) -> None:
        """Adds one sample or several, from another tool or a timer of the caller's own.

        They are of the check's GPU and NIC, or else of its host, unless `device` says otherwise.
        """
        if receipt and isinstance(samples, Sequence) and not self._of_the_site:
            self._add(name, unit, samples, receipt, size)
            return
        validate_labels(name, unit, size)
        values, receipt = samples_of(name, samples, self.wanted), validated(receipt)
        receipt = replace(receipt, higher_is_better=direction_of(unit, better), summary=True)
        named = receipt.device if device is None else _name_of(self.trial, device)
        receipt = replace(receipt, device=named, timer=receipt.timer or "the site's own")
        if values and not self.on:
            self.trial.note("its figures are kept only under --kind perf")
        self._add(name, unit, values, receipt, size, named, _NO_ORACLE)

    def _add(
        self,
        name: str,
        unit: str,
        samples: Sequence[float],
        receipt: Receipt,
        size: int | None,
        device: str = "",
        oracle: str = "",
    ) -> None:
        if self.wanted:
            series = self._series.setdefault((name, size, device), _Series(unit, receipt))
            if series.unit != unit:
                raise ValueError(f"{name} is in {series.unit} already; give the figure in {unit} another name")
            series.samples += samples
            series.oracle = oracle

    def record_rates(self, name: str, moved: float, seconds: Sequence[float], receipt: Receipt, size: int) -> None:
        """Adds samples in GB/s, from the seconds that moving `moved` bytes took in each sample."""
        self.record(name, "GB/s", [moved / each / 1e9 if each else 0.0 for each in seconds], receipt, size)

    def verified(self, oracle: str) -> None:
        """Vouches for the samples so far, by a comparison that the kit didn't see: an `assert`, or the other rank's."""
        for series in self._series.values():
            series.oracle = oracle if series.oracle in ("", _NO_ORACLE) else series.oracle

    def _deliver(self) -> None:
        WITNESSES.remove(self.verified)
        gpu = self.trial.slot.placement.gpu if "gpu" in self.trial.parts else None
        of_the_check = _describe_devices(self.trial, gpu, _nic(self.trial))
        devices_of = Counter(key[:2] for key in self._series)
        for (name, size, device), series in self._series.items() if self.wanted else ():
            devices = _describe_named(self.trial, device) if device else of_the_check
            if series.receipt.summary:
                devices = devices | {"model": series.receipt.model or devices["model"] or "any"}
            label = name
            if device and devices_of[name, size] > 1:  # The flat keys have only names to tell figures apart.
                label += "." + re.sub(r"[^\w-]+", "_", device.removeprefix("device ").lower()).strip("_")
                devices = devices | {"family": series.receipt.family or name}
            try:
                if not series.oracle:
                    hint = "; compare the data, or call meter.verified(what)" * self._of_the_site
                    raise ValueError(f"no comparison passed after {name} was measured{hint}")
                own = {field: told for field in ("device", "stand_in") if (told := getattr(series.receipt, field))}
                receipt = replace(series.receipt, oracle=series.oracle, cpus=self._cpus, **devices | own)
                self.trial.metrics.append(Metric.of(label, series.unit, series.samples, size, receipt))
            except ValueError as error:
                self.trial.withheld.append(str(error))


def pci_gpu(trial: Trial, ordinal: int) -> PciGpu | None:
    """Returns what sysfs says of the GPU with this ordinal."""
    bdf = trial.facts.runtime.devices[ordinal].bdf
    gpus = trial.facts.topology.gpus
    return next((gpu for gpu in gpus if bdf in (gpu.bdf, *(part.bdf for part in gpu.partitions))), None)


def _name_of(trial: Trial, device: Measured) -> str:
    """Returns the device's name in the form that `device_part` reads."""
    runtime = trial.facts.runtime
    match device:
        case Fixture():
            return device.device_name
        case PciGpu():
            return f"GPU {device.bdf}"
        case RdmaNic():
            return device.name
        case NicPort():
            return str(device)
        case str() if trial.facts.topology.nic(device.partition(":")[0]):
            return device
        case str() if address := re.fullmatch(r"GPU (\w+:\w+:\w+\.\d)", device):
            return f"GPU {address[1].lower()}"
        case str() if ordinal := re.fullmatch(r"(?:GPU ?)?(\d+)", device, re.IGNORECASE):
            return _name_of(trial, int(ordinal[1]))
        case str() if device.strip():
            return f"device {' '.join(device.split())}"
        case int() if 0 <= device < len(runtime.devices):
            return runtime.label(device)
    known = f"the number of one of this host's {len(runtime.devices)} GPU(s)"
    raise ValueError(f"device is a Gpu, a Nic, {known}, or a name such as 'mlx5_0' or 'nvme0', not {device!r:.80}")


def _describe_named(trial: Trial, name: str) -> dict[str, Any]:
    runtime = trial.facts.runtime
    gpu = next((each for each in range(len(runtime.devices)) if runtime.label(each) == name), None)
    return _describe_devices(trial, gpu, trial.facts.topology.nic(name.partition(":")[0]))


def _describe_devices(trial: Trial, ordinal: int | None, nic: RdmaNic | None) -> dict[str, Any]:
    """Returns the fields of a receipt that say what a figure was measured on."""
    runtime, names, models, stand_ins = trial.facts.runtime, [], [], []
    versions: dict[str, str | None] = {"kernel": trial.facts.topology.kernel}
    if ordinal is not None:
        device, in_sysfs = runtime.devices[ordinal], pci_gpu(trial, ordinal)
        names.append(f"GPU {device.bdf or ordinal}")
        models.append(device.name)
        driver = in_sysfs.driver_version if in_sysfs else None
        versions |= {"rocm": runtime.rocm_version, "cuda": runtime.cuda_version, "driver": driver}
        stand_ins += ["the simulator"] if runtime.simulated else ["a CPU device"] if runtime.cpu else []
    if nic:
        names.append(nic.name)
        models.append(nic.board_id or f"{nic.driver or 'software'} NIC")
        versions["fw"] = nic.fw_ver
        stand_ins += [] if nic.bdf else ["a software NIC"]
    return {
        "device": " + ".join(names),
        "model": " + ".join(models),
        "versions": {name: version for name, version in versions.items() if version},
        "stand_in": " and ".join(stand_ins),
    }


def move_near_devices(trial: Trial, root: Root) -> str:
    """Keeps this thread on the device's NUMA node until the check ends, and says on which CPUs.

    Memory that it touches from now on comes from that node too. It stays where it is if it may use no CPU there.
    """
    device = _nic(trial) or (pci_gpu(trial, trial.slot.placement.gpu) if "gpu" in trial.parts else None)
    return move_to_node(trial, root, device.numa_node) if device else ""


def move_to_node(trial: Trial, root: Root, node: int) -> str:
    """Keeps this thread on a NUMA node until the check or its scope ends, if the node is known."""
    if node < 0:
        return ""
    allowed = os.sched_getaffinity(0)
    near = allowed & _cpus_of(root, node)
    if not near:
        return f"none of NUMA node {node}, which this process may not use"
    os.sched_setaffinity(0, near)
    trial.defer(lambda: os.sched_setaffinity(0, allowed))
    return f"{len(near)} of NUMA node {node}"


def is_far_from(root: Root, node: int) -> bool:
    """Tells whether this process may use none of a NUMA node's CPUs, so that its memory is on another socket."""
    cpus = _cpus_of(root, node)
    return bool(cpus) and cpus.isdisjoint(os.sched_getaffinity(0))


def _cpus_of(root: Root, node: int) -> set[int]:
    return _cpus(root.text(f"/sys/devices/system/node/node{node}/cpulist") or "")


def _nic(trial: Trial) -> RdmaNic | None:
    return trial.facts.topology.nic(trial.slot.placement.hca) if "nic" in trial.parts else None


def _cpus(listing: str) -> set[int]:
    """Parses a list of CPUs, such as `0-3,8`."""
    spans = [span.split("-") for span in listing.split(",") if span.replace("-", "", 1).isdecimal()]
    return {cpu for span in spans if all(span) for cpu in range(int(span[0]), int(span[-1]) + 1)}
