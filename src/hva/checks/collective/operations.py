"""Runs each collective through the job's own library, and verifies every element on every rank."""

from functools import partial

from hva.kit.collective.cases import TITLES, TYPES, Case, Operation
from hva.kit.collective.declare import collective_check, one_rank_faults
from hva.kit.collective.fixture import Communicator, HostCommunicator, NicCommunicator
from hva.kit.collective.needs import library_kernels
from hva.kit.collective.timing import time_collectives
from hva.kit.faults import drop, stall
from hva.kit.gpu.buffers import Buffer
from hva.kit.gpu.graphs import Executable, capture
from hva.kit.meter import Meter
from hva.model.units import KiB, MiB

# Real NCCL does these without a kernel, so they run over the simulator too.
_COPIES: tuple[Operation, ...] = ("all_gather", "all_to_all")


def _verify(communicator: Communicator, cases: list[Case]) -> None:
    buffer = communicator.buffer(max(case.extent for case in cases))
    for case in cases:
        communicator.verify(case, buffer)


def host_operation(communicator: HostCommunicator, operation: Operation) -> None:
    """Training does this among a host's GPUs at every step, over NVLink, xGMI, PCIe or shared memory."""
    _verify(communicator, communicator.cases(operation))
    communicator.judge_route()


def cluster_operation(communicator: Communicator, operation: Operation) -> None:
    """Training does this among all its GPUs at every step, and one bad host, port or setting stops them all."""
    _verify(communicator, communicator.cases(operation))
    communicator.judge_route()


for _operation in TITLES:
    for _span, _body in (("host", host_operation), ("cluster", cluster_operation)):
        collective_check(
            _span,  # type: ignore[arg-type]
            _operation,
            needs=[] if _operation in _COPIES else [library_kernels],
            catches=one_rank_faults(_operation),
            given={"operation": _operation},
        )(_body)


@collective_check("nics", "collectives", catches=one_rank_faults("all_gather"))
def collectives_through_the_nics(communicator: NicCommunicator, meter: Meter) -> None:
    """One host can show that the library's network code works, with GPUDirect, before there is a second."""
    operations = dict.fromkeys([*_COPIES, *(() if communicator.copies_only else TITLES)])
    with communicator.trial.scope():
        _verify(communicator, [case for operation in operations for case in communicator.cases(operation)])
    time_collectives(communicator, meter, "nics")
    communicator.judge_route()
    communicator.destroy()


def _replay(communicator: Communicator, case: Case, buffer: Buffer) -> None:
    executables: list[Executable] = []

    def record() -> None:
        with capture(communicator.gpu, communicator.stream) as graph:
            communicator.issue(case, buffer)
        executables.append(graph.instantiate())

    communicator.verify(case, buffer)  # As a framework warms up, which makes the connections.
    communicator.run(f"capturing {case}", record)
    for _ in range(2):
        communicator.verify(case, buffer, partial(executables[0].launch, communicator.stream), "in a graph")


def _replay_each_operation(communicator: Communicator) -> None:
    sizes, rank, ranks = communicator.trial.sizes(64 * KiB, 2 * MiB), communicator.rank, communicator.size
    cases = [
        Case(operation=operation, size=size, datatype=TYPES[(turn + number) % len(TYPES)], rank=rank, ranks=ranks)
        for number, operation in enumerate(TITLES)
        for turn, size in enumerate(sizes)
    ]
    buffer = communicator.buffer(max(case.extent for case in cases))
    for case in cases:
        _replay(communicator, case, buffer)
    communicator.judge_route()


_GRAPH_FAULTS = (drop("graph_launch"), stall("graph_launch", 2))


@collective_check("host", "collective_graph", needs=[library_kernels], catches=_GRAPH_FAULTS)
def host_graph(communicator: HostCommunicator) -> None:
    """Frameworks capture their collectives in a graph, and replay it on new data."""
    _replay_each_operation(communicator)


@collective_check("cluster", "collective_graph", needs=[library_kernels], catches=_GRAPH_FAULTS)
def cluster_graph(communicator: Communicator) -> None:
    """In a graph, the library wakes its network threads by host functions, and registers the caller's memory."""
    _replay_each_operation(communicator)
