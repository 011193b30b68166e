"""Runs the experiments that the rules ask for, side by side."""

from collections.abc import Collection, Sequence
from dataclasses import replace as replace_fields

from msgspec import msgpack
from msgspec.structs import replace

from hva.diagnose.case import EXPERIMENTS, Case, End, Question, observation_of
from hva.diagnose.reasoning import Conclusion, next_step
from hva.launch.session import Session
from hva.model.diagnosis import Observation
from hva.model.facts import RankSlot
from hva.model.messages import Job, JobResult, RunExperiment
from hva.model.providers import core_provider
from hva.model.result import is_secondary
from hva.model.spec import Use
from hva.placement.fabric import all_rails, rail_at
from hva.placement.gids import job_gid
from hva.placement.ofi import domain_at
from hva.runner.state import Layout

_STATES = ("NIC state", "GPU state")


class Experiments:
    """The experiments of one run."""

    def __init__(self, session: Session, layout: Layout) -> None:
        self._session, self._layout = session, layout
        self._remembered: dict[tuple[object, ...], Observation] = {}
        self.limit_s = session.settings.config.experiment_timeout_s * session.settings.config.timeout_scale

    def conclusions(self, cases: Sequence[tuple[Case, Sequence[RankSlot]]]) -> list[Conclusion]:
        """Answers the rules' questions, for all cases at once.

        What failed once isn't tried again, since failing takes long. What worked may have broken since.
        """
        steps = [next_step(case) for case, _ in cases]
        while questions := {number: step for number, step in enumerate(steps) if isinstance(step, Question)}:
            keys, needed = {}, {}
            for number, (name, end) in questions.items():
                slots = cases[number][1]
                asked = [slots[1 - end], slots[end]] if EXPERIMENTS[name].paired else [slots[end]]
                keys[number] = key = (name, slots[end].host) if name in _STATES else (name, *asked)
                if key not in self._remembered:
                    needed[key] = name, asked
            seen = dict(zip(needed, self.observe(list(needed.values())), strict=True))
            for key, observation in seen.items():
                if key[0] in _STATES or observation.seen not in ("works", "erratic"):
                    self._remembered[key] = observation
            for number, question in questions.items():
                case = cases[number][0]
                case.observations[question] = seen.get(keys[number]) or self._remembered[keys[number]]
                steps[number] = next_step(case)
        return [step for step in steps if isinstance(step, Conclusion)]

    def observe(self, experiments: Sequence[tuple[str, Sequence[RankSlot]]]) -> list[Observation]:
        """Runs each experiment on one slot, or on two, of which the second sends. Separate slots work at once."""
        # A library says why it finds no device only the first time that a process asks.
        groups = [
            [Job(slot, RunExperiment(name), self.limit_s, "new" if name in _STATES else "reuse") for slot in slots]
            for name, slots in experiments
        ]
        return list(map(_observed, self.run_in_rounds(groups)))

    def run_in_rounds(self, groups: Sequence[Sequence[Job]]) -> list[list[JobResult]]:
        """Runs groups of jobs. Those that share no worker run at once."""
        done: dict[int, list[JobResult]] = {}
        while len(done) < len(groups):
            due, busy = list[int](), set[tuple[str, int]]()
            for number, jobs in enumerate(groups):
                workers = {(job.slot.host, job.slot.worker_index) for job in jobs}
                if number not in done and busy.isdisjoint(workers):
                    busy |= workers
                    due.append(number)
            done.update(zip(due, self._session.run_groups([groups[number] for number in due]), strict=True))
        return [done[number] for number in range(len(groups))]

    def end_of(self, slot: RankSlot, uses: Collection[Use] = ()) -> End:
        """Returns the slot's devices. For work that uses libfabric, the NIC is that of its domain, such as tcp's."""
        facts, placement = self._layout.facts[slot.host], slot.placement
        own = rail_at(facts, slot)
        end = End(
            host=facts.name,
            nic=str(own) if own else placement.hca,
            gpu=facts.runtime.gpu_name(placement.gpu) if placement.gpu < len(facts.runtime.devices) else None,
            gid=own.port.gid(placement.gid_index) if own and own.port.link_layer == "Ethernet" else None,
            api=self._layout.api,
        )
        if "ofi" in uses and (domain := domain_at(facts, slot)):
            nic = end.nic if domain.nic == placement.hca else domain.nic
            return replace_fields(end, nic=nic, gid=None, provider=core_provider(domain.provider))
        return end

    def on_port(self, port: str, slot: RankSlot) -> RankSlot:
        """Returns the slot, moved to another port of its host."""
        topology = self._layout.facts[slot.host].topology
        for rail in all_rails(topology):
            if str(rail) == port != self.end_of(slot).nic:
                index = gid.index if (gid := job_gid(rail.port, topology.environ)) else -1
                placement = replace(slot.placement, hca=rail.nic.name, port=rail.port.number, gid_index=index)
                return replace(slot, placement=placement)
        return slot


def _observed(done: Sequence[JobResult]) -> Observation:
    if unfinished := [each.result for each in reversed(done) if each.result.outcome != "pass"]:
        return observation_of(min(unfinished, key=is_secondary))
    return msgpack.decode(done[-1].answer, type=Observation)
