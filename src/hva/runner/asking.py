"""Puts a question to workers, and decodes their answers."""

import math
from collections.abc import Sequence
from typing import Any

from msgspec import msgpack

from hva.launch.session import Session
from hva.model.facts import RankSlot
from hva.model.messages import Job, Task


def ask_hosts(
    session: Session,
    task: Task,
    kind: Any,
    *,
    fresh: bool = False,
    only: Sequence[str] | None = None,
    limit_s: float = math.inf,
) -> dict[str, Any]:
    # Slot 0 is the first local rank's, which so inherits a worker that has already loaded the driver.
    slots = [RankSlot(rank=0, host=host, worker_index=0) for host in (session.hosts if only is None else only)]
    answers = zip(slots, ask_slots(session, slots, task, kind, fresh=fresh, limit_s=limit_s), strict=True)
    return {slot.host: answer for slot, answer in answers if slot.host not in session.lost}


def ask_slots(
    session: Session,
    slots: Sequence[RankSlot],
    task: Task,
    kind: Any,
    *,
    fresh: bool = False,
    limit_s: float = math.inf,
) -> list[Any]:
    """Each slot's answer, or the Result of its failure to give one."""
    limit = min(limit_s, session.settings.config.probe_timeout_s)
    jobs = [Job(slot, task, limit, "new" if fresh else "reuse") for slot in slots]
    return [
        msgpack.decode(done.answer, type=kind) if done.result.outcome == "pass" else done.result
        for done in session.run(jobs)
    ]
