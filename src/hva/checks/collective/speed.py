"""The speed of the job's own library. Under `--kind func` each operation only makes one short burst."""

from hva.kit.collective.declare import collective_check
from hva.kit.collective.fixture import Communicator, HostCommunicator
from hva.kit.collective.timing import BURST, time_collectives, verify_bursts
from hva.kit.faults import flip_bit, stall
from hva.kit.meter import Meter
from hva.model.metric import Span

_FAULTS = (flip_bit("all_gather", BURST), stall("all_gather"))


def _run(communicator: Communicator, meter: Meter, span: Span) -> None:
    with communicator.trial.scope():
        verify_bursts(communicator)
    time_collectives(communicator, meter, span)
    communicator.judge_route()


@collective_check("host", "collective_speed", catches=_FAULTS)
def host_speed(communicator: HostCommunicator, meter: Meter) -> None:
    """Training queues collectives back to back, and tensor parallelism goes at their pace among a host's GPUs."""
    _run(communicator, meter, "host")


@collective_check("cluster", "collective_speed", catches=_FAULTS)
def cluster_speed(communicator: Communicator, meter: Meter) -> None:
    """Every step of training waits for collectives among all its GPUs, and one slow host or port slows them all."""
    _run(communicator, meter, "cluster")
