"""A failure under diagnosis, and the experiments that can narrow it down."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hva.diagnose.table import SITE_CODE_FAILED
from hva.model.diagnosis import Observation, Seen
from hva.model.parts import Part, path_between
from hva.model.result import Result
from hva.model.spec import CheckSpec, Unmet, Use
from hva.model.topology import Gid


class Experiment(NamedTuple):
    """The description of an experiment. Its code is in checks/experiments."""

    does: str
    # What can't be the cause if it works.
    rules_out: str = ""
    # It takes both ranks, and the one that it is asked of sends.
    paired: bool = False


EXPERIMENTS = {
    "NIC state": Experiment("runs the host checks that concern NICs"),
    "GPU state": Experiment("runs the host checks that concern GPUs"),
    "port": Experiment("asks again for the port's state, its GID, and how often its link fell", "a port that is down"),
    "loopback": Experiment("writes from the NIC to itself, in host memory", "a NIC that moves no data"),
    "transfer": Experiment(
        "writes 256 B, and then twice as much up to 16 KiB, to the other rank; the target says what arrived",
        "a path that drops all packets of some size, in either direction",
        paired=True,
    ),
    "MTU": Experiment("compares the MTUs that the two ports have now", "MTUs that differ", paired=True),
    "other GID": Experiment("writes with each other kind of GID that both ports have", paired=True),
    "default class": Experiment("writes with traffic class and service level 0", paired=True),
    "retransmission": Experiment("reads the port's counters around spells of writing and of silence", paired=True),
    "GPU memory": Experiment(
        "writes from the NIC into the GPU's memory and out of it, by each advertised route",
        "a NIC that can't reach GPU memory",
    ),
    "ofi port": Experiment("reads again the state of a port that libfabric uses", "a port that is down"),
    "ofi domain": Experiment("opens the port's domain, an endpoint and a region", "a domain that doesn't open"),
    "ofi loopback": Experiment(
        "sends 256 B and 16 KiB between two endpoints of the NIC, in host memory", "a NIC that moves no data"
    ),
    "ofi siblings": Experiment("sends 256 B through each of up to three other NICs of the host"),
    "ofi transfer": Experiment(
        "sends 256 B, and then twice as much up to 16 KiB, to the other rank; the target says what arrived",
        "a path that drops all packets of some size, in either direction",
        paired=True,
    ),
    "ofi GPU memory": Experiment(
        "sends a message into the GPU's memory and out of it, by each route that the plugin could take",
        "a NIC that can't reach GPU memory",
    ),
    "copy": Experiment(
        "copies 4 KiB, then 1 MiB, to the GPU and back", "copies to and from the GPU that hang or come back wrong"
    ),
    "kernel": Experiment("has a kernel copy a pattern", "kernels that don't load or run"),
    "peer copy": Experiment("copies between every two GPUs that are peers", "a bad link between two GPUs"),
}


class Question(NamedTuple):
    """An experiment, and the end that is to run it."""

    experiment: str
    end: int


@dataclass(frozen=True)
class End:
    """A rank's devices, as findings name them."""

    host: str
    nic: str | None = None
    # Its PCI address, or its ordinal.
    gpu: str | None = None
    gid: Gid | None = None
    api: str = ""
    # In a check of libfabric, the provider without its layers.
    provider: str = ""

    @property
    def nic_part(self) -> Part:
        return Part("nic", self.host, self.nic) if self.nic else Part("host", self.host)

    @property
    def gpu_part(self) -> Part:
        return Part("gpu", self.host, self.gpu) if self.gpu else Part("host", self.host)


@dataclass(frozen=True)
class Case:
    """A failed check, with what the experiments have shown so far."""

    spec: CheckSpec
    uses: frozenset[Use]
    # The failures that the rules' triggers look at. The one that came first gives the finding its reason.
    failures: Sequence[Result]
    # One, or the two of a pair. The one that failed first comes first.
    ends: Sequence[End]
    # The need that was broken, so that the check never ran. No experiment could either.
    unmet: Unmet | None = None
    # The ticket of the vendor's bug that the check declares for this failure.
    ticket: str | None = None
    observations: dict[Question, Observation] = field(default_factory=dict)

    @property
    def started(self) -> bool:
        return self.unmet is None

    @property
    def path(self) -> Part:
        return path_between(self.ends[0].nic_part, self.ends[-1].nic_part)


def unstarted_case(spec: CheckSpec, unmet: Unmet, end: End) -> Case:
    """Returns the case of a check that could not start, about the one device whose need is broken."""
    uses = frozenset(spec.uses) & {"gpu", "nic"}
    if unmet.cause == SITE_CODE_FAILED:
        uses = frozenset()
    if len(uses) == 2:
        uses -= {"nic" if unmet.of_the_gpu else "gpu"}
    return Case(spec, uses.union(use for use in spec.uses if use == "ofi"), [unmet.as_result()], [end], unmet)


def observation_of(failure: Result) -> Observation:
    """Returns the observation of an experiment that ended without giving one."""
    seen: Seen = "fails"
    if failure.outcome != "fail" or failure.synth == "missing" or failure.failed_by == "exception":
        seen = "untried"
    elif failure.synth == "timeout":
        seen = "hangs"
    elif failure.failed_by == "call":
        seen = "unroutable" if failure.call == "ibv_modify_qp" else "refused"
    elif failure.failed_by == "comparison" and not failure.error:
        seen = "corrupts"
    return Observation(seen, failure.reason)
