"""Collects all that the host checks read and ask, so that they give the same findings on the snapshot."""

from contextlib import suppress

from msgspec.structs import replace

from hva.agent import catalogue
from hva.agent.cards import read_cards, read_nic_labels
from hva.kit.check import REGISTRY
from hva.kit.host import Machine
from hva.kit.host.fixture import saved_runtime
from hva.kit.host.questions import QUESTIONS
from hva.kit.outcomes import NotCovered
from hva.kit.trial import Trial
from hva.launch.interrupts import interruptible
from hva.launch.session import Session
from hva.machine.files import Overlay
from hva.machine.snapshot import Sysroot, answer_path
from hva.machine.topology import host_name, read_topology
from hva.model.facts import HostFacts, RankSlot
from hva.model.messages import AskMachine
from hva.model.result import Result
from hva.model.settings import Config, Settings
from hva.runner.discover import discover
from hva.runner.jobs import ask_hosts

# A replay may be told of another fabric than NCCL_IB_HCA names.
_EVERY_NIC = Settings(config=Config(nics=("*",)))


def live_answers() -> tuple[Overlay, list[str]]:
    """Returns the answers as a snapshot's files, and why any is absent. Workers ask, as a driver may hang."""
    answers, failures = {}, []
    with interruptible() as loop, Session(loop, _EVERY_NIC) as session:
        discover(session)
        for name in QUESTIONS:
            (answer,) = ask_hosts(session, AskMachine(name), bytes).values()
            if isinstance(answer, Result):
                failures.append(f"the snapshot has no answer for {name}: {answer.reason}")
            else:
                answers[answer_path(name)] = answer
    return answers, failures


def read_as_the_checks_do(saved: Sysroot) -> HostFacts:
    """Runs each host check for the sake of what a recording root then has seen."""
    catalogue.load_builtin()
    facts = HostFacts(name=host_name(saved.root), topology=read_topology(*saved))
    read_cards(saved.root, facts)
    read_nic_labels(saved.root, facts)
    for name in QUESTIONS:
        saved.root.raw(answer_path(name))
    for settings in (Settings(), _EVERY_NIC):
        trial = Trial("", settings, facts, RankSlot(rank=0, host=facts.name, worker_index=0))
        trial.facts = replace(facts, runtime=saved_runtime(Machine(trial, saved)))
        for check in REGISTRY.values():
            if check.spec.replayable:
                with suppress(NotCovered):
                    check.body.function(Machine(trial, saved))
    return facts
