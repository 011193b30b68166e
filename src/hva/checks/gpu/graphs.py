"""Graphs, and the calls with which a collective library takes part in its caller's capture."""

from hva.drivers.gpu.hipcuda.driver import OUT
from hva.kit.check import check
from hva.kit.faults import drop, fail, lie
from hva.kit.gpu import Gpu, Stream, indices
from hva.kit.gpu.flags import expect_soon
from hva.kit.gpu.graphs import Graph, capture, capture_info, continue_after
from hva.kit.gpu.linked import linked
from hva.kit.gpu.needs import feature, hip_or_cuda, kernels
from hva.kit.outcomes import expect_equal
from hva.kit.patterns import POISON, Pattern
from hva.model.units import KiB

CATEGORY = "gpu/graph"
_NEEDS = [hip_or_cuda, kernels]
# Before this release, HIP's executable graph holds no reference to its graph's user objects.
_HIP_EXECUTABLES_OWN = (6, 2)


@check(
    "Capture_Dependency_Update_Chain",
    category=CATEGORY,
    needs=_NEEDS,
    catches=[drop("graph_launch", 2), drop("graph_add_edges"), drop("capture_update"), lie("capture_info")],
)
def node_spliced_into_a_capture_keeps_the_chain(gpu: Gpu) -> None:
    """NCCL orders captured collectives by splicing event nodes of its own between the user's kernels."""
    data, stream, event = gpu.alloc(gpu.size(4 * KiB)), gpu.stream(), gpu.event()
    write, add = gpu.kernel("write_indices"), gpu.kernel("add_constant")
    with capture(gpu, stream) as graph:
        stream.launch(write, data, data.words, 0)
        first, spliced = _only_dependency(gpu, stream), graph.add_record(event)
        graph.add_edge(first, spliced)
        continue_after(gpu, stream, spliced)
        stream.launch(add, data, data.words, 100)
        second = _only_dependency(gpu, stream)
    expect_equal(graph.edges(), {(first, spliced), (spliced, second)}, "the set of edges")
    stream.wait()
    data.expect(POISON, "after a capture, which must run nothing")
    executable = graph.instantiate()
    for replay in (1, 2):
        data.fill(POISON)
        executable.launch(stream)
        stream.wait()
        data.expect(indices(data.words, 100), f"replay {replay}")


def _only_dependency(gpu: Gpu, stream: Stream) -> int:
    dependencies = capture_info(gpu, stream).dependencies
    expect_equal(len(dependencies), 1, "the number of nodes that the stream's next one depends on")
    return dependencies[0]


@check(
    "Graph_Capture_AddHostNode",
    category=CATEGORY,
    needs=[*_NEEDS, feature("mapped")],
    catches=[drop("graph_launch", 2), drop("graph_add_host"), drop("launch", 1), drop("launch", 2)],
)
def host_node_runs_in_its_place_at_each_replay(gpu: Gpu) -> None:
    """At each replay of a captured collective, a host node hands its work to the network proxy."""
    size, stream, seen = gpu.size(4 * KiB), gpu.stream(), list[bytes]()
    host, after, write, copy = gpu.pinned(size), gpu.alloc(size), gpu.kernel("write_indices"), gpu.kernel("copy_words")

    def swap() -> None:
        seen.append(host.read())
        host.fill(Pattern(len(seen)))

    with capture(gpu, stream) as graph:
        stream.launch(write, host, host.words, 1)
        continue_after(gpu, stream, graph.add_call(swap, capture_info(gpu, stream).dependencies))
        stream.launch(copy, after, host, host.words)
    executable = graph.instantiate()
    for replay in (1, 2):
        executable.launch(stream)
        stream.wait()
        expect_equal(len(seen), replay, "the number of calls")
        assert seen[-1] == indices(host.words, 1), "the host node ran before the kernel ahead of it had finished"
        after.expect(Pattern(replay), "the kernel behind the host node")


@check(
    category=CATEGORY,
    needs=_NEEDS,
    catches=[lie("capture_status", 1), lie("capture_status", 2), drop("stream_wait_event", 1), drop("graph_launch")],
)
def capture_follows_events_to_another_stream_and_back(gpu: Gpu) -> None:
    """A collective forks from the user's capturing stream to one of its own, and must find that it is capturing."""
    data, user, own, forked, joined = gpu.alloc(gpu.size(4 * KiB)), gpu.stream(), gpu.stream(), gpu.event(), gpu.event()
    write, add = gpu.kernel("write_indices"), gpu.kernel("add_constant")
    _expect_status(gpu, own, "not_capturing")
    with capture(gpu, user) as graph:
        user.launch(write, data, data.words, 0)
        user.record(forked)
        own.wait_for(forked)
        _expect_status(gpu, own, "capturing")
        expect_equal(capture_info(gpu, own), capture_info(gpu, user), "the capture on the second stream")
        own.launch(add, data, data.words, 1)
        own.record(joined)
        user.wait_for(joined)
        user.launch(add, data, data.words, 2)
    _expect_status(gpu, own, "not_capturing")
    graph.instantiate().launch(user)
    user.wait()
    data.expect(indices(data.words, 3))


def _expect_status(gpu: Gpu, stream: Stream, status: str) -> None:
    context = gpu.context
    expect_equal(context.get("capture_status", stream.handle, OUT), context.driver[status], "the capture status")


@check(
    category=CATEGORY,
    needs=_NEEDS,
    catches=[drop("event_record"), drop("event_wait"), drop("graph_launch"), drop("graph_add_kernel")],
)
def event_nodes_order_a_kernel_node_with_outside_work(gpu: Gpu) -> None:
    """RCCL serialises replays and ordinary collectives of one communicator by a wait node and a record node."""
    size, producer, stream = gpu.size(4 * KiB), gpu.stream(), gpu.stream()
    data, seen, written, copied, graph = gpu.alloc(size), gpu.alloc(size), gpu.event(), gpu.event(), Graph(gpu)
    write, waited = gpu.kernel("write_indices"), graph.add_wait(written)
    kernel = graph.add_kernel(linked(gpu, "copy_words"), seen, data, data.words, after=[waited])
    graph.add_record(copied, [kernel])
    executable = graph.instantiate()
    pause = producer.pause()
    producer.launch(write, data, data.words, 1)
    producer.record(written)
    executable.launch(stream)
    copied.wait()
    assert pause.seconds is not None, "the graph's last event is complete before the work that its first node waits for"
    seen.expect(indices(seen.words, 1), "what the kernel node read")


@check(
    category=CATEGORY, needs=_NEEDS, catches=[drop("object_create"), fail("graph_retain_object"), drop("graph_launch")]
)
def user_object_lives_as_long_as_its_graph_can_run(gpu: Gpu) -> None:
    """A captured collective's plan is freed by this destructor: too early corrupts a replay, and never leaks it."""
    data, stream, write = gpu.alloc(gpu.size(4 * KiB)), gpu.stream(), gpu.kernel("write_indices")
    destroyed: list[None] = []
    with capture(gpu, stream) as graph:
        graph.own(lambda: destroyed.append(None))
        stream.launch(write, data, data.words, 1)
    executable = graph.instantiate()
    if gpu.api == "cuda" or gpu.context.driver.version >= _HIP_EXECUTABLES_OWN:
        graph.destroy()
    executable.launch(stream)
    stream.wait()
    data.expect(indices(data.words, 1))
    assert not destroyed, "the user object was destroyed while its graph could still be launched"
    executable.destroy()
    graph.destroy()
    expect_soon(gpu, lambda: destroyed, "the user object of a destroyed graph still lives")
    expect_equal(len(destroyed), 1, "the number of calls of the destructor")
