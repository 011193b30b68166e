"""Graphs, and the streams whose work goes into one instead of running."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from hva.drivers.gpu.sim.driver import Driver
from hva.drivers.gpu.sim.resources import Operation, Resource, Stream, Work
from hva.drivers.gpu.sim.status import Status, require

# Puts a node's work on a stream behind these operations, at each launch.
Step = Callable[[Stream, list[Operation]], Operation]


@dataclass(eq=False, kw_only=True)
class Node(Resource):
    step: Step
    after: list["Node"]
    owned_by_caller: bool = False


@dataclass(eq=False, kw_only=True)
class Graph(Resource):
    nodes: list[Node] = field(default_factory=list)
    # One for each reference that it holds to a user object.
    objects: list[Resource] = field(default_factory=list)

    def add(self, driver: Driver, step: Step, after: Iterable[Node]) -> Node:
        self.nodes.append(driver.add(Node(context=None, step=step, after=list(after))))
        return self.nodes[-1]


def step_of(driver: Driver, work: Work) -> Step:
    return lambda stream, after: driver.scheduler.enqueue(stream, work, after)


@dataclass(eq=False)
class Capture:
    driver: Driver
    graph: Graph
    origin: Stream
    # The nodes that each captured stream's next node will depend on.
    dependencies: dict[Stream, list[Node]] = field(default_factory=dict)
    ended: bool = False

    def join(self, stream: Stream, nodes: Iterable[Node] = ()) -> None:
        require(not self.ended, "the event's capture has ended")
        require(
            not stream.capture or stream in self.dependencies,
            "this would merge two captures",
            Status.STREAM_CAPTURE_MERGE,
        )
        self.dependencies[stream] = list(dict.fromkeys([*self.dependencies.get(stream, ()), *nodes]))
        self.driver.state(Captures)[stream] = self
        stream.capture = partial(self._take, stream)

    def end(self) -> None:
        """Ends the capture. Every other stream must have joined the one that began it."""
        self.ended = True
        for stream in self.dependencies:
            stream.capture = None
            del self.driver.state(Captures)[stream]
        joined, nodes = set(), list(self.dependencies[self.origin])
        while nodes:
            if (node := nodes.pop()) not in joined:
                joined.add(node)
                nodes += node.after
        loose = [node for dependencies in self.dependencies.values() for node in dependencies if node not in joined]
        require(not loose, "a stream has not joined the one that began", Status.STREAM_CAPTURE_UNJOINED)

    def _take(self, stream: Stream, work: Work) -> Operation:
        self.dependencies[stream] = [self.graph.add(self.driver, step_of(self.driver, work), self.dependencies[stream])]
        return Operation(work, stream, 0, [], done=True)


class Captures(dict[Stream, Capture]):
    """The captures in progress."""
