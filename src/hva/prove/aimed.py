"""Runs one check again and again, each time with a blow aimed at one of its calls."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import msgpack

from hva.gate.plan import groups_of
from hva.gate.selection import time_limit
from hva.launch.session import Session
from hva.model.facts import RankSlot
from hva.model.injection import FaultKind, Injection, Site, Trace
from hva.model.messages import RunCheck, WorkerUse
from hva.model.result import Result
from hva.model.spec import CheckSpec
from hva.runner.jobs import check_jobs


@dataclass(frozen=True)
class Target:
    site: Site
    # Which rank of a pair makes the call; None for a check of one rank.
    role: int | None = None

    def __str__(self) -> str:
        return f"{self.site}" + ("" if self.role is None else f", on rank {self.role}")


@dataclass(frozen=True)
class Ending:
    result: Result
    # Empty if the worker died.
    trace: Trace


class Range:
    """A check on its first slot, or its first pair."""

    def __init__(self, session: Session, spec: CheckSpec, slots: Sequence[RankSlot]) -> None:
        self.spec, self.seed = spec, session.settings.seed
        self.limit_s = time_limit(spec, session.settings, session.gpus)
        self._session, self._slots = session, groups_of(spec, slots)[0]
        self._roles: list[int | None] = [None] if spec.group == "rank" else list(range(len(self._slots)))

    def clean(self) -> list[Ending]:
        """A run with no blow. If it fails, its workers are replaced."""
        return self._run([Injection()] * len(self._roles), "reuse", self.limit_s)

    def targets(self, clean: Sequence[Ending]) -> list[Target]:
        return [Target(site, role) for role, each in zip(self._roles, clean, strict=True) for site in each.trace.sites]

    def strike(
        self, blow: FaultKind, target: Target, limit_s: float | None = None, *, keep: bool = True
    ) -> list[Ending]:
        """The struck rank's ending comes first. With `keep`, only a crash or a timeout costs a new worker."""
        # The other rank is only watched for leaks.
        aims = [Injection(kind=blow, site=target.site if role == target.role else None) for role in self._roles]
        endings = self._run(aims, "reuse_after_failure" if keep else "discard_after", limit_s or self.limit_s)
        return [endings.pop(target.role or 0), *endings]

    def renew(self) -> None:
        """Replaces the workers, and lets the new ones load all that the check uses."""
        self._run([Injection()] * len(self._roles), "discard_after", self.limit_s)
        self.clean()

    def _run(self, aims: Sequence[Injection], use: WorkerUse, limit_s: float) -> list[Ending]:
        tasks = [RunCheck(self.spec.id, injection=aim) for aim in aims]
        jobs = check_jobs(self._session, self.spec, [self._slots], use=use, limit_s=limit_s, tasks=tasks)
        return [
            Ending(done.result, msgpack.decode(done.answer, type=Trace) if done.answer else Trace())
            for done in self._session.run_groups(jobs)[0]
        ]
