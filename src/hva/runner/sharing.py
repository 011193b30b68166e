"""Makes room for a run on a shared machine: takes its devices' locks, and learns which GPUs other work keeps busy.

Both come after the survey, which opens no context, and before any need is judged, which does.
"""

import shlex
from collections.abc import Sequence
from functools import partial

from msgspec import msgpack
from msgspec.structs import replace

from hva.agent.loop import Loop
from hva.diagnose.table import finding
from hva.gate.sharing import gpus_used, locks_for, nics_used
from hva.launch.session import Session
from hva.model.facts import RankSlot
from hva.model.messages import Claim, Job, ReadOccupancy
from hva.model.occupancy import Grant, Occupancy
from hva.model.result import Finding
from hva.model.spec import CheckSpec
from hva.runner.survey import Survey
from hva.runner.turns import Turn


def lock_devices(loop: Loop, session: Session, survey: Survey, specs: Sequence[CheckSpec]) -> list[str]:
    """Each host's supervisor holds the locks until it ends. Returns warnings, and raises DeviceInUseError.

    Every run goes through its hosts in the order of their names, so no two can deadlock.
    """
    if session.settings.sysroot is not None:
        return []
    config = session.settings.config
    turn = Turn(loop, config, shlex.join(session.settings.command))
    gpus, nics = gpus_used(specs, survey.slots, survey.facts), nics_used(specs, survey.slots, survey.facts, config)
    for host, facts in sorted(survey.facts.items(), key=lambda item: item[1].name):
        turn.wait(facts.name, locks_for(facts, gpus[host], nics[host]), partial(claim_on, session, host))
    return turn.warnings


def claim_on(session: Session, host: str, claim: Claim) -> Grant:
    [done] = session.run([_job(session, host, claim)])
    return Grant() if host in session.lost else msgpack.decode(done.answer, type=Grant)


def find_busy_gpus(session: Session, survey: Survey, specs: Sequence[CheckSpec]) -> list[Finding]:
    """Looks at the GPUs that these checks touch, and tells each slot which of its host's are busy."""
    if session.settings.sysroot is not None:
        return []
    asked = {
        host: tuple(sorted(ordinals))
        for host, ordinals in gpus_used(specs, survey.slots, survey.facts).items()
        if ordinals and not survey.facts[host].runtime.cpu and not session.settings.allow_busy
    }
    answers = session.run([_job(session, host, ReadOccupancy(ordinals)) for host, ordinals in asked.items()])
    findings, busy = [], {}
    for host, done in zip(asked, answers, strict=True):
        answered = done.result.outcome == "pass"
        occupancy = msgpack.decode(done.answer, type=Occupancy) if answered else Occupancy(unknown=asked[host])
        where = f" of {survey.facts[host].name}" if len(survey.facts) > 1 else ""
        busy[host] = tuple((gpu, f"GPU {gpu}{where} is busy: {load}") for gpu, load in sorted(occupancy.busy.items()))
        findings += [finding("gpu-busy", f"GPU {gpu}{where}", why, severity="warning") for gpu, why in busy[host]]
        if gpus := ", ".join(map(str, occupancy.unknown)):
            cause = "its driver doesn't say" if answered else done.result.reason
            survey.notes.append(f"whether other work uses GPU {gpus}{where} is unknown: {cause}")
    survey.slots = [replace(slot, busy_gpus=busy.get(slot.host, ())) for slot in survey.slots]
    return findings


def _job(session: Session, host: str, task: Claim | ReadOccupancy) -> Job:
    return Job(RankSlot(rank=0, host=host, worker_index=0), task, session.settings.config.probe_timeout_s, "new")
