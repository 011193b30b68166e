"""All that is known of one failure."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from hva.model.diagnosis import Observation, Seen
from hva.model.result import Result
from hva.model.spec import CheckSpec
from hva.model.topology import Gid

# What a check works on. `path`: the fabric between two NICs. `peers`: the links between a host's GPUs.
Use = Literal["nic", "gpu", "path", "peers", "gpudirect"]


class Experiment(NamedTuple):
    """checks/experiments carries it out."""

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
        "loss of small or large packets in either direction",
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
    "copy": Experiment("copies 4 KiB, then 1 MiB, to the GPU and back", "a GPU that hangs or damages copies"),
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
    gpu: str | None = None
    gid: Gid | None = None
    # The names of all the host's NICs.
    nics: tuple[str, ...] = ()
    api: str = ""

    @property
    def nic_part(self) -> str:
        return f"{self.host}/{self.nic}" if self.nic else self.host

    @property
    def gpu_part(self) -> str:
        return f"{self.host}/{self.gpu}" if self.gpu else self.host


@dataclass(frozen=True)
class Case:
    uses: frozenset[Use]
    # What the rules' symptoms are matched against: see `signature_of`.
    signature: str
    reason: str
    # One, or the two of a pair. The one that failed first comes first.
    ends: Sequence[End]
    # False if a need was broken, so that the check never ran. No experiment could either.
    started: bool = True
    # Of the vendor's bug that the check declares for this symptom.
    ticket: str | None = None
    observations: dict[Question, Observation] = field(default_factory=dict)

    @property
    def path(self) -> str:
        return path_between(*(end.nic_part for end in self.ends))


def path_between(*ports: str) -> str:
    return " <-> ".join(sorted(ports))


def uses_of(spec: CheckSpec) -> frozenset[Use]:
    gpu, nic = "gpu" in spec.parts, "nic" in spec.parts
    used: dict[Use, bool] = {
        "gpu": gpu,
        "nic": nic,
        "path": nic and spec.group == "pair",
        "peers": any(need.startswith(("gpu.peer", "gpu.pairs")) for need in spec.needs),
        "gpudirect": any(need.startswith("gpudirect.") for need in spec.needs),
    }
    return frozenset(use for use in used if used[use])


def sends_data(spec: CheckSpec) -> bool:
    """Only a check that sends can be proven to catch a fault in a send."""
    return any("(post_send" in fault.label for fault in spec.faults)


def signature_of(spec: CheckSpec, failures: Sequence[Result]) -> str:
    """A line for each failure: `HOW CATEGORY ID: CALL ERROR REASON`."""
    return "\n".join(
        f"{each.synth or each.failed_by} {spec.category} {spec.id}: {each.call} {each.error} {each.reason}"
        for each in failures
    )


def observation_of(failure: Result) -> Observation:
    """Of an experiment that ended without saying what it saw."""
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
