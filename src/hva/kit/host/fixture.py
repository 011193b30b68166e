"""A host as its state describes it, whether it is this one or a saved one."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar, Generic, TypeVar, cast, get_args

import msgspec
from msgspec.structs import replace

from hva.diagnose.table import finding
from hva.drivers.call_hooks import falls_back
from hva.files.storage import valid_utf8
from hva.inject.injector import active_injector
from hva.kit.binding import explains_arguments
from hva.kit.outcomes import NotCovered
from hva.kit.trial import Fixture, Trial
from hva.machine import pci
from hva.machine.files import Overlay, Root
from hva.machine.nvlink import nvswitches
from hva.machine.snapshot import Sysroot, answer_path, open_once
from hva.machine.topology import read_topology
from hva.model.errors import UsageError
from hva.model.facts import GpuRuntime, HostFacts
from hva.model.parts import Part, device_part
from hva.model.result import Evidence, Severity
from hva.model.settings import Config
from hva.model.spec import Unmet
from hva.model.topology import PciGpu, RdmaNic
from hva.placement.fabric import NicPort
from hva.placement.rails import Fabric, fabric_of
from hva.placement.scope import Device, devices_of, expected_runtime

T = TypeVar("T")
# What a check may report on: a device or its fixture, the name of any other part, or None for the host itself.
Subject = Part | PciGpu | RdmaNic | NicPort | Fixture | str | None
_USAGE = 'machine.{}("scratch-full", None, "what was seen"), where None is the host'


@dataclass(frozen=True)
class Question(Generic[T]):
    """Something that no file says, so that only the live machine can be asked. A snapshot keeps the answer."""

    name: str
    kind: type[T]
    ask: Callable[["Machine"], T]

    def saved_answer(self, root: Root) -> T | None:
        """Returns the snapshot's answer, if it has one. Raises UsageError if that is damaged."""
        data = root.raw(answer_path(self.name))
        try:
            return None if data is None else msgspec.json.decode(data, type=self.kind)
        except (msgspec.DecodeError, ValueError, RecursionError) as error:
            raise UsageError(f"the snapshot's {answer_path(self.name)} is damaged: {error}") from None


RUNTIME = Question("runtime", GpuRuntime, lambda machine: machine.facts.runtime)


@dataclass(frozen=True)
class Damage:
    """A fault of the host, as what a check would read and be told if the host had it. The host is not touched."""

    files: Overlay = field(default_factory=dict)
    # None unsets a variable.
    environ: Mapping[str, str | None] = field(default_factory=dict)
    answers: Mapping[Question[Any], object] = field(default_factory=dict)


@dataclass(frozen=True)
class Spoiler:
    """The effect of a host check's fault. It gives None on a machine that has no place for the fault."""

    damage_to: Callable[["Machine"], Damage | None]

    def __call__(self, machine: Any) -> Damage | None:
        return self.damage_to(machine)


class Machine(Fixture):
    """A check reads the host through this alone, and so works on a saved host too."""

    replayable = True
    # The checks of a worker all ask about the same host.
    _last_fabric: ClassVar[tuple[HostFacts, Config, Fabric] | None] = None

    def __init__(self, trial: Trial, saved: Sysroot | None = None) -> None:
        super().__init__(trial)
        self.live = saved is None and trial.settings.sysroot is None
        self.root = (saved or open_once(trial.settings.sysroot)).root
        self.facts: HostFacts = trial.facts
        self.config = trial.settings.config
        self._answers: dict[Question[Any], object] = {}
        injector = active_injector()
        effect = injector.fault.effect if injector and injector.fault else None
        if injector and isinstance(effect, Spoiler) and (damage := effect(self)):
            self._suffer(damage)
            injector.fired += 1

    @cached_property
    def devices(self) -> list[Device]:
        return devices_of(self.facts)

    @cached_property
    def fabric(self) -> Fabric:
        last = Machine._last_fabric
        if not (last and last[0] is self.facts and last[1] == self.config):
            last = Machine._last_fabric = self.facts, self.config, fabric_of(self.facts, self.config)
        return last[2]

    @cached_property
    def nvswitches(self) -> list[str]:
        """Returns the PCI addresses of the host's NVSwitches."""
        return nvswitches(self.root)

    @property
    def environ(self) -> Mapping[str, str]:
        return self.facts.topology.environ

    def gpus(self, vendor: str | None = None) -> list[PciGpu]:
        """Returns the real GPUs that aren't withheld, each once however it is partitioned."""
        ours = {device.gpu.bdf: device.gpu for device in self.devices if device.gpu and not device.withheld_by}
        return [gpu for gpu in ours.values() if vendor in (None, gpu.vendor)]

    def rails(self) -> list[NicPort]:
        """Returns the devices' ports that a job may take: ACTIVE, and not withheld."""
        return [rail for rail in self.ports() if rail.port.active]

    def ports(self) -> list[NicPort]:
        """Returns those of `rails`, and those that are down. tcp's and shm's have no state for a check to read."""
        return [rail for rail in self.fabric.ports if not (rail.nic.withheld_by or rail.nic.deviceless)]

    def needs_rail(self, rail: NicPort) -> bool:
        """Tells whether jobs depend on this port. A fault of any other at most warns."""
        return self.fabric.needs(rail)

    def function(self, device: PciGpu | RdmaNic) -> pci.Function | None:
        return pci.function_above(self.root, f"{pci.DEVICES}/{device.bdf}") if device.bdf else None

    def ask(self, question: Question[T]) -> T:
        """Returns the host's answer. Raises NotCovered on a saved machine that has none."""
        if question not in self._answers:
            with falls_back("an error is part of the answer"):
                answer = question.ask(self) if self.live else question.saved_answer(self.root)
            if answer is None:
                raise NotCovered(NEEDS_LIVE_MACHINE.reason)
            self._answers[question] = answer
        return cast(T, self._answers[question])

    def require(self, value: T | None, otherwise: str) -> T:
        """Returns the value, or raises NotCovered if it is empty. Having nothing to look at is no pass."""
        if value:
            return value
        topology = self.facts.topology
        has_devices = topology.gpus or not all(nic.deviceless for nic in topology.nics)
        raise NotCovered(otherwise if has_devices else "the host has no GPU and no RDMA device")

    def require_seen(self, unseen: Iterable[Subject], what: str) -> None:
        """Raises NotCovered if any part is unseen.

        Call it last: the other parts' findings stand, and an error still fails.
        """
        if names := list(dict.fromkeys(self.part_of(each).label or self.facts.name for each in unseen)):
            more = f" and {len(names) - 1} more" if names[1:] else ""
            raise NotCovered(f"{what} is unknown for {names[0]}{more}")

    @explains_arguments(_USAGE.format("error"))
    def error(self, cause: str, part: Subject, summary: str, evidence: Evidence = "static") -> None:
        """Reports a part as surely broken, which fails the check. With no part, it is the host itself."""
        self.report(cause, part, summary, evidence, sure=True)

    @explains_arguments(_USAGE.format("warn"))
    def warn(self, cause: str, part: Subject, summary: str, evidence: Evidence = "static") -> None:
        self.report(cause, part, summary, evidence, sure=False)

    def report(
        self,
        cause: str,
        part: Subject,
        summary: str,
        evidence: Evidence = "static",
        *,
        sure: bool,
        remedy: str | None = None,
    ) -> None:
        """Reports an error if `sure`, and else a warning.

        `remedy` replaces the cause's own, where what was seen allows a more exact one.
        """
        if not isinstance(summary, str) or evidence not in get_args(Evidence):
            raise TypeError(f"a finding's summary is text, and its evidence one of {get_args(Evidence)}")
        if isinstance(part, Fixture) and part.part and evidence == "static":
            evidence = "observed"
        severity: Severity = "error" if sure else "warning"
        found = finding(cause, self.part_of(part), valid_utf8(summary), evidence, severity=severity, remedy=remedy)
        self.trial.findings.append(found)

    def report_lack(self, cause: str, part: Subject, summary: str, lacking: int, *, sure: bool = True) -> None:
        """Reports that the host has too few devices, and how many it lacks."""
        severity: Severity = "error" if sure else "warning"
        self.trial.findings.append(finding(cause, self.part_of(part), summary, severity=severity, lacking=lacking))

    def part_of(self, subject: Subject) -> Part:
        host = self.facts.name
        match subject:
            case Part():
                return subject
            case PciGpu():
                return Part("gpu", host, subject.bdf)
            case RdmaNic():
                return Part("nic", host, subject.name)
            case NicPort():
                return Part("nic", host, str(subject))
            case Fixture():
                return device_part(host, subject.device_name)
        name = str(subject or "")
        return device_part(host, name, "nic" if self.facts.topology.nic(name.partition(":")[0]) else "component")

    def note(self, text: str) -> None:
        self.trial.note(text)

    def _suffer(self, damage: Damage) -> None:
        self.root = self.root.changed(damage.files)
        environ = {name: value for name, value in {**self.environ, **damage.environ}.items() if value is not None}
        runtime = cast(GpuRuntime, damage.answers.get(RUNTIME, self.facts.runtime))
        self.facts = replace(self.facts, topology=read_topology(self.root, environ), runtime=runtime)
        self._answers.update(damage.answers)
        for derived in ("devices", "fabric", "nvswitches"):
            vars(self).pop(derived, None)


# Of the kind that neither a policy nor --strict turns into a failure.
NEEDS_LIVE_MACHINE = Unmet("withheld", "it needs the live machine")


def saved_runtime(machine: Machine) -> GpuRuntime:
    """Returns what the runtime listed when the snapshot was taken; for a bare tree, what a healthy one would list."""
    runtime = RUNTIME.saved_answer(machine.root) or expected_runtime(machine.facts.topology)
    if runtime.devices or runtime.problem:
        return runtime
    return replace(runtime, problem=Unmet("hardware", "the saved machine shows no GPU that a runtime would list"))
