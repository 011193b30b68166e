"""The fourth stage: takes the devices' locks, learns which GPUs other work keeps busy, and judges the checks' needs.

Discovery opens no context on a GPU, and judging a need does, so the locks come between them.
"""

import os
import shlex
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from dataclasses import replace as with_fields
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from hva.agent.loop import Loop
from hva.diagnose.table import SITE_CODE_FAILED, finding
from hva.gate.devices import busy_slots, gpus_used, locks_for, nics_used
from hva.gate.plan import slots_for
from hva.kit.host.fixture import NEEDS_LIVE_MACHINE
from hva.kit.needs import NEEDS
from hva.launch.interrupts import raise_if_interrupted
from hva.launch.session import Session
from hva.model.errors import DeviceInUseError
from hva.model.facts import RankSlot
from hva.model.messages import Claim, Job, JudgeNeed, ReadOccupancy
from hva.model.occupancy import Devices, Grant, Occupancy
from hva.model.parts import Part
from hva.model.result import Result
from hva.model.settings import Config
from hva.model.spec import CheckSpec, Unmet
from hva.runner.jobs import ask_slots
from hva.runner.state import Layout, Remarks
from hva.views.terminal import Terminal

FOLDER_VARIABLE = "HVA_LOCK_DIR"
# The runs whose locks a process may treat as its own. `hva lock run` sets it.
INHERITED_VARIABLE = "HVA_LOCK_HELD"

# The one folder that every user may write on every distribution: /run/lock is root's on some.
_DEFAULT_FOLDER = "/tmp/hva-locks"
_RETRY_S = 0.1
_PURPOSE_LIMIT = 200


@dataclass(frozen=True)
class Reservation:
    # Its slots know which GPUs are busy.
    layout: Layout
    remarks: Remarks
    # The first unmet need of each check, by its id and slot.
    unmet: Mapping[tuple[str, RankSlot], Unmet] = field(default_factory=dict)
    # The checks that were kept off a device in use, and why.
    spared: Mapping[str, str] = field(default_factory=dict)


def wait_for_devices(session: Session, layout: Layout, specs: Sequence[CheckSpec]) -> Reservation:
    """Waits for the locks of the devices that these checks touch. Raises DeviceInUseError."""
    locked = lock_devices(session, layout, specs)
    wanting_idle = [spec for spec in specs if spec.disruptive or (spec.measures and layout.settings.measuring)]
    layout, busy = find_busy_gpus(session, layout, wanting_idle)
    needs = Needs(session)
    unmet = {
        (spec.id, slot): why
        for spec in specs
        for slot, why in needs.of_check(spec, slots_for(spec, layout.slots)).items()
    }
    return Reservation(layout, locked + busy, unmet)


def take_free_devices(
    session: Session, layout: Layout, specs: Sequence[CheckSpec], *, gpus_off_limits: str, nics_off_limits: str
) -> Reservation:
    """Takes the devices that nobody uses, for a run of one rank whose `lock_wait_s` is 0.

    The last two arguments say why every GPU, or every NIC, is to be left alone, if it is. A device in use is withheld,
    and no need is judged on it: that would open a context.
    """
    [(host, facts)] = layout.facts.items()
    locks = RunLocks(session.loop, layout.config, "hva hook")

    def held_by(devices: Devices) -> str:
        try:
            locks.wait(facts.name, devices, partial(_claim_on, session, host))
        except DeviceInUseError:
            return f"another run holds {', '.join(devices.values())}"
        return ""

    gpus = sorted(gpus_used(specs, layout.slots, layout.facts)[host])
    held = {gpu: why for gpu in gpus if (why := gpus_off_limits or held_by(locks_for(facts, [gpu], [])))}
    nics = nics_used(specs, layout.slots, layout.facts, layout.config)[host]
    nics_held = (nics_off_limits or held_by(locks_for(facts, [], nics))) if nics else ""
    layout, busy = find_busy_gpus(session, layout, specs if len(held) < len(gpus) else [])
    all_slots = [replace(slot, busy_gpus=(*held.items(), *slot.busy_gpus)) for slot in layout.slots]

    needs, unmet, spared = Needs(session), {}, {}
    for spec in specs:
        slots = slots_for(spec, all_slots)
        in_use = dict.fromkeys(slots, nics_held) if nics_held and "nic" in spec.parts else busy_slots(spec, slots)
        lacking = needs.of_check(spec, [slot for slot in slots if slot not in in_use])
        lacking |= {slot: Unmet("withheld", why) for slot, why in in_use.items()}
        unmet.update({(spec.id, slot): why for slot, why in lacking.items()})
        if in_use:
            spared[spec.id] = next(iter(in_use.values()))
    remarks = Remarks(warnings=list(dict.fromkeys(locks.warnings))) + busy
    return Reservation(with_fields(layout, slots=all_slots), remarks, unmet, spared)


def lock_folder(config: Config) -> str:
    return os.path.abspath(config.lock_dir or os.environ.get(FOLDER_VARIABLE) or _DEFAULT_FOLDER)  # noqa: PTH100


class RunLocks:
    """One run's claims. However many hosts it asks, it waits `lock_wait_s` in all."""

    def __init__(self, loop: Loop, config: Config, purpose: str) -> None:
        self._loop, self._config = loop, config
        self._purpose = purpose[:_PURPOSE_LIMIT].encode(errors="replace").decode()
        self._run = os.urandom(8).hex()
        self._inherited = tuple(os.environ.get(INHERITED_VARIABLE, "").split())
        self._waited_s = 0.0
        self.warnings: list[str] = []

    @property
    def child_env(self) -> dict[str, str]:
        """Returns the environment in which another hva shares this run's locks."""
        return {FOLDER_VARIABLE: lock_folder(self._config), INHERITED_VARIABLE: " ".join((*self._inherited, self._run))}

    def wait(self, host: str, devices: Devices, take: Callable[[Claim], Grant]) -> None:
        """Calls `take` until the devices are ours. Raises DeviceInUseError, or InterruptError."""
        if not devices:
            return
        claim = Claim(lock_folder(self._config), devices, self._purpose, self._run, self._inherited)
        limit, announced = self._config.lock_wait_s, False
        while (grant := take(claim)).held_by:
            if self._waited_s >= limit:
                raise DeviceInUseError(f"{host}: {grant.held_by}; gave up after {limit:g} s (--set lock_wait_s)")
            if not announced:
                Terminal(sys.stderr).line(f"hva: waiting up to {limit:g} s on {host}: {grant.held_by}")
                announced = True
            started = time.monotonic()
            self._loop.turn(min(_RETRY_S, limit - self._waited_s))
            self._waited_s += time.monotonic() - started
            raise_if_interrupted(self._loop)
        if grant.trouble:
            self.warnings.append(f"{host}: no device lock, so another run may interfere: {grant.trouble}")


def lock_devices(session: Session, layout: Layout, specs: Sequence[CheckSpec]) -> Remarks:
    """Has each host's supervisor take the locks, which it holds until it ends. Raises DeviceInUseError.

    Every run goes through its hosts in the order of their names, so no two can deadlock.
    """
    if layout.settings.sysroot is not None:
        return Remarks()
    locks = RunLocks(session.loop, layout.config, shlex.join(layout.settings.command))
    gpus = gpus_used(specs, layout.slots, layout.facts)
    nics = nics_used(specs, layout.slots, layout.facts, layout.config)
    for host, facts in sorted(layout.facts.items(), key=lambda item: item[1].name):
        locks.wait(facts.name, locks_for(facts, gpus[host], nics[host]), partial(_claim_on, session, host))
    return Remarks(warnings=locks.warnings)


def _claim_on(session: Session, host: str, claim: Claim) -> Grant:
    [done] = session.run([_job(session, host, claim)])
    return Grant() if host in session.lost else msgpack.decode(done.answer, type=Grant)


def find_busy_gpus(session: Session, layout: Layout, specs: Sequence[CheckSpec]) -> tuple[Layout, Remarks]:
    """Looks at the GPUs that these checks touch, and returns slots that know which of their host's are busy."""
    if session.settings.sysroot is not None:
        return layout, Remarks()
    asked = {
        host: tuple(sorted(ordinals))
        for host, ordinals in gpus_used(specs, layout.slots, layout.facts).items()
        if ordinals and not layout.facts[host].runtime.cpu and not session.settings.allow_busy
    }
    answers = session.run([_job(session, host, ReadOccupancy(ordinals)) for host, ordinals in asked.items()])
    findings, notes, busy = [], [], {}
    for host, done in zip(asked, answers, strict=True):
        answered = done.result.outcome == "pass"
        occupancy = msgpack.decode(done.answer, type=Occupancy) if answered else Occupancy(unknown=asked[host])
        where = f" of {layout.facts[host].name}" if len(layout.facts) > 1 else ""
        busy[host] = tuple((gpu, f"GPU {gpu}{where} is busy: {load}") for gpu, load in sorted(occupancy.busy.items()))
        for gpu, why in busy[host]:
            found = finding("gpu-busy", Part("gpu", layout.facts[host].name, str(gpu)), why, severity="warning")
            findings.append(replace(found, part=f"GPU {gpu}{where}"))
        if gpus := ", ".join(map(str, occupancy.unknown)):
            cause = "its driver doesn't say" if answered else done.result.reason
            notes.append(f"whether other work uses GPU {gpus}{where} is unknown: {cause}")
    if any(busy.values()):
        layout = with_fields(layout, slots=[replace(slot, busy_gpus=busy.get(slot.host, ())) for slot in layout.slots])
    return layout, Remarks(findings, notes)


def _job(session: Session, host: str, task: Claim | ReadOccupancy) -> Job:
    return Job(RankSlot(rank=0, host=host, worker_index=0), task, session.settings.config.probe_timeout_s, "new")


def _unjudged(task: JudgeNeed, failure: Result) -> Unmet:
    """Returns the need whose judge has failed. The launcher has loaded only hva's own needs."""
    unmet = Unmet.from_failure(f"asking for {task.name}", failure, of_the_gpu=task.of_the_gpu)
    of_the_site = failure.origin == "hva" and task.name not in NEEDS
    return replace(unmet, cause=SITE_CODE_FAILED) if of_the_site else unmet


class Needs:
    """Judges needs on the workers, each at most once on a slot."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._judged: dict[tuple[str, RankSlot], Unmet | None] = {}

    def first_unmet(
        self, names: Sequence[str], slots: Sequence[RankSlot], gpu_needs: Sequence[str] = ()
    ) -> dict[RankSlot, Unmet]:
        """Returns the first need that each slot lacks, if it lacks any."""
        unmet: dict[RankSlot, Unmet] = {}
        for name in names:
            hopeful = [slot for slot in slots if slot not in unmet]
            new = [slot for slot in hopeful if (name, slot) not in self._judged]
            task = JudgeNeed(name, name in gpu_needs)
            for slot, answer in zip(new, ask_slots(self._session, new, task, Unmet | None), strict=True):
                self._judged[name, slot] = _unjudged(task, answer) if isinstance(answer, Result) else answer
            unmet.update({slot: lack for slot in hopeful if (lack := self._judged[name, slot])})
        return unmet

    def of_check(self, spec: CheckSpec, slots: Sequence[RankSlot]) -> dict[RankSlot, Unmet]:
        if self._session.settings.sysroot is not None and not spec.replayable:
            return dict.fromkeys(slots, NEEDS_LIVE_MACHINE)
        return self.first_unmet(spec.needs, slots, spec.gpu_needs)
